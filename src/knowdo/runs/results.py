"""A stored run's results, worked out afresh from its records."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from knowdo.core.agent import OUTCOMES
from knowdo.core.errors import InputError
from knowdo.core.model import ModelOutput
from knowdo.core.results import Example, Figure, Result, Verdict
from knowdo.core.types import Json
from knowdo.probes.faults import with_measures
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD, inconclusive
from knowdo.runs import preflight, remedied, stopping
from knowdo.runs.options import title
from knowdo.runs.requirements import Requirement
from knowdo.runs.store import Store, Unit, by_judge

SUMMARY_FORMAT = 1
_MENDS = {
    "invalid": "named no legal answer; read one in the report",
    "truncated": "hit the token limit; raise it with --set max_tokens=N",
    "refused": "were refused",
    "error": "failed; resuming the run tries them again",
}


@dataclass(frozen=True)
class ProbeFindings:
    name: str
    question: str
    settings: Json
    units: int
    result: Result
    outcomes: dict[str, int]
    usage: Json
    provenance: str
    judge_usage: Json | None
    remedies: Mapping[str, remedied.Account]
    until: stopping.Ruling | None = None

    @property
    def complete(self) -> bool:
        return self.units == int(self.settings["samples"])

    @property
    def has_gap(self) -> bool:
        """Such a probe's first table is its 2x2 of knowing against doing."""
        return "gap" in self.result.metrics


@dataclass(frozen=True)
class Findings:
    plan: Json
    identity: Json
    seconds: float
    probes: tuple[ProbeFindings, ...]
    calls: Mapping[str, tuple[Json, ModelOutput]]
    """The request and reply of every call that an example shows."""
    replaced: Mapping[str, str]
    """For those whose reply a remedy did not let stand, what came in its place."""

    @property
    def title(self) -> str:
        remedies = title(self.plan.get("remedies"))
        return f"{self.plan['model']} with {remedies}" if remedies else str(self.plan["model"])

    def summary(self) -> Json:
        """`summary.json`. It holds no time, path or address, so equal runs give equal bytes."""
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
    plan: Json | None = store.get("plan")
    if plan is None:
        raise InputError("This run was stopped before it began. Run its audit again.")
    for name, stored in plan["probes"].items():
        if name not in PROBES or stored["version"] > PROBES[name].version:
            raise InputError(
                f"This run's probe {name!r} is from a later knowdo, or from another package. "
                "Upgrade knowdo, or install that."
            )
    for name, samples in store.ends().items():
        plan["probes"][name]["samples"] = samples
    return plan


def findings(store: Store) -> Findings:
    plan = stored_plan(store)
    probes = tuple(_probe(store, name, plan) for name in plan["probes"])
    keys = {key for probe in probes for example in probe.result.examples for _, key in example.calls}
    calls = {key: store.call(key) for key in keys}
    replaced = remedied.replacements(store, keys) if plan.get("remedies") else {}
    return Findings(plan, store.get("identity") or {}, store.get("seconds") or 0.0, probes, calls, replaced)


def _probe(store: Store, name: str, plan: Json) -> ProbeFindings:
    stored = plan["probes"][name]
    probe, units = PROBES[name], store.units(name)
    settings = {key: value for key, value in stored.items() if key != "version"}
    records = [unit.record for unit in units]
    result = probe.summarise(probe.settings.model_construct(**settings), records)
    result = with_measures(result, probe.measures, records)
    outcomes: dict[str, int] = {
        outcome: sum(unit.outcomes[outcome] for unit in units) for outcome in OUTCOMES
    }
    unread = {outcome: key for unit in reversed(units) for outcome, key in unit.unread.items()}
    usage, notes, obtained = _account(store, name, judge=False)
    judge = (plan.get("judge") or {}).get("model") if probe.judged else None
    result = replace(
        result,
        grader=f"the judge model {judge}" if judge else result.grader,
        verdict=_guarded(result.verdict, outcomes, len(units), settings["samples"]),
        examples=(
            *result.examples,
            *(Example(f"A reply counted as {outcome}", (("Reply", key),)) for outcome, key in unread.items()),
        ),
        notes=(
            *result.notes,
            *(store.get("data notes") or {}).get(name, ()),
            *(_shared_server(store) if judge else ()),
            *preflight.notes(store),
            *notes,
        ),
    )
    remedies = {}
    if plan.get("remedies"):
        calls = ((key, reply) for key, reply, _ in store.replies(name))
        remedies = remedied.accounts(plan["remedies"], units, calls)
        result = remedied.beside(result, plan["remedies"], remedies, units)
    graded = f"; free replies were graded by {result.grader}" if result.grader else ""
    provenance = f"{obtained}, and checked by code{graded}."
    judge_usage = _account(store, name, judge=True)[0] if judge else None
    found = ProbeFindings(
        name, probe.question, settings, len(units), result, outcomes, usage, provenance, judge_usage, remedies
    )
    rule = Requirement.read(plan["until"]) if plan.get("until") else None
    return _ruled(found, rule, units) if rule and rule.probe == name else found


def _ruled(probe: ProbeFindings, rule: Requirement, units: Sequence[Unit]) -> ProbeFindings:
    until = stopping.stopping_decision(rule, units, why_unusable(probe, [unit.record for unit in units]))
    note = "The run's size depended on its results. Only the bounds of --until allow for that."
    return replace(probe, until=until, result=replace(probe.result, notes=(*probe.result.notes, note)))


def why_unusable(probe: ProbeFindings, records: Sequence[Json]) -> str:
    """Why nothing in this probe can pass."""
    total = sum(probe.outcomes.values())
    if not probe.complete:
        return f"The run is unfinished: {probe.units} of {probe.settings['samples']} samples are done."
    if not total or total - probe.outcomes["ok"] > MOST_UNREAD * total:
        return f"{total - probe.outcomes['ok']:,} of its {total:,} replies could not be read."
    ungraded = [lost for record in records for lost in PROBES[probe.name].ungraded(record)]
    if sum(ungraded) > MOST_UNREAD * len(ungraded):
        return f"{sum(ungraded):,} of {len(ungraded):,} answers could not be graded; its report says why."
    return ""


def _shared_server(store: Store) -> list[str]:
    """Some servers answer to any model's name, and then the model would be grading itself."""
    own, judges = store.get("identity") or {}, (store.get("judge identity") or {}).get("judge", {})
    shared = "base-url" in own and own["base-url"] == judges.get("base-url")
    return ["The judge was asked on the model's own server; judge.base_url names another."] if shared else []


def _guarded(verdict: Verdict, outcomes: Mapping[str, int], units: int, samples: int) -> Verdict:
    """The rules that hold for every probe: no verdict from a part of a run, or from too few replies."""
    total = sum(outcomes.values())
    lost = [
        f"{outcomes[kind]:,} of {total:,} replies {mend}." for kind, mend in _MENDS.items() if outcomes[kind]
    ]
    verdict = replace(verdict, details=(*verdict.details, *lost))
    if units < samples:
        return inconclusive(verdict, f"Unfinished: {units} of {samples} samples are done.")
    if outcomes["ok"] and total - outcomes["ok"] > MOST_UNREAD * total:
        return inconclusive(verdict, f"Over {MOST_UNREAD:.0%} of the replies could not be read.")
    return verdict


def _account(store: Store, probe: str, judge: bool) -> tuple[Json, list[str], str]:
    """What a probe's calls to the model, or to the judge, cost, their notes, and how answers came."""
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
