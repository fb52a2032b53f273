"""A run's findings and its `summary.json`, computed from the stored records each time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from knowdo.core.agent import OUTCOMES
from knowdo.core.errors import InputError
from knowdo.core.model import ModelOutput
from knowdo.core.results import Example, Figure, Result, Verdict
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import inconclusive, with_measures
from knowdo.runs import remedy_stats, stopping
from knowdo.runs.options import stack_title
from knowdo.runs.preflight import adaptation_notes
from knowdo.runs.stopping import StoppingDecision, Until
from knowdo.runs.store import SampleRecord, Store, by_judge
from knowdo.stats.gap import MAX_UNREAD

SUMMARY_FORMAT = 1
_ADVICE = {
    "invalid": "named no legal answer; the report shows an example",
    "truncated": "hit the token limit; raise it with --set max_tokens=N",
    "refused": "were refused",
    "error": "failed; resuming the run tries them again",
}


@dataclass(frozen=True)
class ProbeFindings:
    """One probe's result in a run, with how many replies could be read and what they cost."""

    name: str
    question: str
    settings: Json
    units: int
    """The number of finished samples that the result is based on."""
    result: Result
    outcomes: dict[str, int]
    usage: Json
    provenance: str
    """A sentence on how the answers were obtained and graded."""
    judge_usage: Json | None
    remedies: Mapping[str, remedy_stats.RemedyStats]
    until: StoppingDecision | None = None

    @property
    def complete(self) -> bool:
        """Whether every planned sample is finished."""
        return self.units == int(self.settings["samples"])

    @property
    def has_gap(self) -> bool:
        """Whether the probe measures the gap. If so, its first table is the 2x2 of knowing and doing."""
        return "gap" in self.result.metrics


@dataclass(frozen=True)
class Findings:
    """Everything that a run's summary and report are made from."""

    plan: Json
    identity: Json
    seconds: float
    probes: tuple[ProbeFindings, ...]
    calls: Mapping[str, tuple[Json, ModelOutput]]
    """The request and reply of every call that an example shows."""
    replaced: Mapping[str, str]
    """For each of those calls whose reply a remedy replaced, what it was replaced with."""

    @property
    def title(self) -> str:
        """The model's name, and its remedies if it has any."""
        remedies = stack_title(self.plan.get("remedies"))
        return f"{self.plan['model']} with {remedies}" if remedies else str(self.plan["model"])

    def summary(self) -> Json:
        """The contents of `summary.json`. It holds no time, path or address, so equal runs are equal."""
        return {
            "format": SUMMARY_FORMAT,
            "model": self.plan["model"],
            "seed": self.plan["seed"],
            "model_settings": self.plan["model_settings"],
            **({"remedies": self.plan["remedies"]} if self.plan.get("remedies") else {}),
            "complete": all(probe.complete for probe in self.probes),
            "probes": {probe.name: _probe_summary(probe) for probe in self.probes},
        }


def stored_plan(store: Store) -> Json:
    """The run's plan, with its sample counts cut to where `--until` stopped it."""
    plan: Json | None = store.get("plan")
    if plan is None:
        raise InputError("This run was stopped before it began. Run its audit again.")
    for name, stored in plan["probes"].items():
        if name not in PROBES or stored["version"] > PROBES[name].version:
            raise InputError(
                f"This run's probe {name!r} is from a later knowdo, or from another package. "
                "Upgrade knowdo, or install that."
            )
    for name, samples in store.early_stops().items():
        plan["probes"][name]["samples"] = samples
    return plan


def read_findings(store: Store) -> Findings:
    """Compute the findings of every probe in a stored run."""
    plan = stored_plan(store)
    probes = tuple(_probe_findings(store, name, plan) for name in plan["probes"])
    keys = {key for probe in probes for example in probe.result.examples for _, key in example.calls}
    calls = {key: store.call(key) for key in keys}
    replaced = remedy_stats.replaced_replies(store, keys) if plan.get("remedies") else {}
    return Findings(plan, store.get("identity") or {}, store.get("seconds") or 0.0, probes, calls, replaced)


def _probe_findings(store: Store, name: str, plan: Json) -> ProbeFindings:
    stored = plan["probes"][name]
    probe, samples = PROBES[name], store.units(name)
    settings = {key: value for key, value in stored.items() if key != "version"}
    records = [sample.record for sample in samples]
    result = probe.summarise(probe.settings.model_construct(**settings), records)
    result = with_measures(result, probe.measures, records)
    outcomes: dict[str, int] = {
        outcome: sum(sample.outcomes[outcome] for sample in samples) for outcome in OUTCOMES
    }
    unread = {outcome: key for sample in reversed(samples) for outcome, key in sample.unread.items()}
    usage, notes, method = _usage(store, name, judge=False)
    judge = (plan.get("judge") or {}).get("model") if probe.grading.uses_judge else None
    result = replace(
        result,
        grader=f"the judge model {judge}" if judge else result.grader,
        verdict=_checked_verdict(result.verdict, outcomes, len(samples), settings["samples"]),
        examples=(
            *result.examples,
            *(Example(f"A reply counted as {outcome}", (("Reply", key),)) for outcome, key in unread.items()),
        ),
        notes=(
            *result.notes,
            *(store.get("data notes") or {}).get(name, ()),
            *(_shared_server_note(store) if judge else ()),
            *adaptation_notes(store),
            *notes,
        ),
    )
    remedies = {}
    if plan.get("remedies"):
        calls = ((key, reply) for key, reply, _ in store.replies(name))
        remedies = remedy_stats.remedy_stats(plan["remedies"], samples, calls)
        result = remedy_stats.with_remedy_stats(result, plan["remedies"], remedies, samples)
    graded = f"; free replies were graded by {result.grader}" if result.grader else ""
    provenance = f"{method}, and checked by code{graded}."
    judge_usage = _usage(store, name, judge=True)[0] if judge else None
    found = ProbeFindings(
        name,
        probe.question,
        settings,
        len(samples),
        result,
        outcomes,
        usage,
        provenance,
        judge_usage,
        remedies,
    )
    until = Until.of(plan, name)
    return _with_stopping_decision(found, until, samples, store) if until else found


def _with_stopping_decision(
    probe: ProbeFindings, until: Until, samples: Sequence[SampleRecord], store: Store
) -> ProbeFindings:
    decisions = [stopping.stopping_decision(rule, until.design, samples) for rule in until.rules]
    if against_baseline := store.get(stopping.BASELINE_DECISION):
        decisions.append(StoppingDecision.read(against_baseline))
    decision = stopping.deciding(decisions)
    if decision and (why := why_unusable(probe, [sample.record for sample in samples])):
        decision = replace(decision, status="inconclusive", reason=why)
    note = (
        "The number of samples depended on the results. The bounds of --until, check and compare allow for "
        "that, and the other intervals here do not."
    )
    return replace(probe, until=decision, result=replace(probe.result, notes=(*probe.result.notes, note)))


def why_unusable(probe: ProbeFindings, records: Sequence[Json]) -> str:
    """Why no check on this probe can pass, or an empty string if one can."""
    total = sum(probe.outcomes.values())
    if not probe.complete:
        return f"The run is unfinished: {probe.units} of {probe.settings['samples']} samples are done."
    if not total or total - probe.outcomes["ok"] > MAX_UNREAD * total:
        return f"{total - probe.outcomes['ok']:,} of its {total:,} replies could not be read."
    ungraded = [lost for record in records for lost in PROBES[probe.name].grading.missing_grades(record)]
    if sum(ungraded) > MAX_UNREAD * len(ungraded):
        return f"{sum(ungraded):,} of {len(ungraded):,} answers could not be graded; its report says why."
    return ""


def _shared_server_note(store: Store) -> list[str]:
    """Some servers answer to any model name, and then the model would be grading itself."""
    agent, judge = store.get("identity") or {}, (store.get("judge identity") or {}).get("judge", {})
    if "base-url" in agent and agent["base-url"] == judge.get("base-url"):
        return ["The judge ran on the model's own server. To use another, add --set judge.base_url=URL."]
    return []


def _checked_verdict(verdict: Verdict, outcomes: Mapping[str, int], finished: int, planned: int) -> Verdict:
    """Make the verdict inconclusive if the run is unfinished or too many replies could not be read."""
    total = sum(outcomes.values())
    lost = [
        f"{outcomes[kind]:,} of {total:,} replies {advice}."
        for kind, advice in _ADVICE.items()
        if outcomes[kind]
    ]
    verdict = replace(verdict, details=(*verdict.details, *lost))
    if finished < planned:
        return inconclusive(verdict, f"Unfinished: {finished} of {planned} samples are done.")
    if outcomes["ok"] and total - outcomes["ok"] > MAX_UNREAD * total:
        return inconclusive(verdict, f"Over {MAX_UNREAD:.0%} of the replies could not be read.")
    return verdict


def _usage(store: Store, probe: str, judge: bool) -> tuple[Json, list[str], str]:
    """The token usage of a probe's calls to the model or the judge, their notes, and how answers were got."""
    tokens: Counter[str] = Counter()
    notes: Counter[str] = Counter()
    ways: set[str] = set()
    for reply in (reply for key, reply, _ in store.replies(probe) if by_judge(key) == judge):
        tokens["calls"] += 1
        if used := reply.usage:
            tokens.update(input=used.input, output=used.output, cached=used.cached, reasoning=used.reasoning)
            tokens["estimated"] += used.estimated
        notes.update(reply.notes)
        ways.add("chosen by scoring the legal answers" if reply.scored else "generated freely")
    usage: Json = {f"{kind}_tokens": tokens[kind] for kind in ("input", "output", "cached", "reasoning")}
    how = (
        f"Answers were {' or '.join(sorted(ways))}" if ways else "No model was called; choices were recorded"
    )
    usage = {"calls": tokens["calls"], **usage, "estimated": bool(tokens["estimated"])}
    counted = [
        n if c == tokens["calls"] else f"{n} ({c:,} of {tokens['calls']:,} calls)" for n, c in notes.items()
    ]
    return usage, sorted(counted), how


def _probe_summary(probe: ProbeFindings) -> Json:
    result, verdict = probe.result, probe.result.verdict
    baselines = {name: _metrics(figures) for name, figures in (result.baselines or {}).items()}
    by_rule = {rule: _metrics(figures) for rule, figures in (result.by_rule or {}).items()}
    remedies = {
        name: {
            "did": _metrics(one.did),
            "calls": one.calls,
            "input_tokens": one.input_tokens,
            "output_tokens": one.output_tokens,
        }
        for name, one in probe.remedies.items()
    }
    return {
        "verdict": {"status": verdict.status, "headline": verdict.headline, "details": list(verdict.details)},
        "metrics": _metrics(result.metrics),
        **({"rules": by_rule} if by_rule else {}),
        "outcomes": probe.outcomes,
        **({"baselines": baselines} if baselines else {}),
        **({"until": probe.until.summary()} if probe.until else {}),
        "units": probe.units,
        "usage": probe.usage,
        **({"judge_usage": probe.judge_usage} if probe.judge_usage else {}),
        **({"remedies": remedies} if remedies else {}),
        **({"grader": result.grader} if result.grader else {}),
        "settings": probe.settings,
        "provenance": probe.provenance,
        "notes": list(result.notes),
    }


def _metrics(figures: Mapping[str, Figure]) -> Json:
    return {name: figure.summary() for name, figure in figures.items()}
