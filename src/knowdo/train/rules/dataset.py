"""Chooses the cases that `train rules` learns from, and those that it holds out for the audits.

The split follows from the seed alone. What an earlier run found only weighs the cases on the training side.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

from knowdo.core.conversation import Message, assistant_message
from knowdo.core.errors import InputError
from knowdo.core.items import CallPattern
from knowdo.core.model import ModelOutput
from knowdo.core.seeds import derive_seed, shuffled, stream
from knowdo.core.settings import validated
from knowdo.core.types import Json
from knowdo.data.files import expand_user
from knowdo.envs.helpdesks.generator import desks
from knowdo.envs.helpdesks.practice import practice_twins
from knowdo.probes.registry import PROBES
from knowdo.probes.rules import scores
from knowdo.probes.rules.cases import Case, Sample, rules_of, twin_cases
from knowdo.probes.rules.probe import RulesSettings, sample_at
from knowdo.providers import text_tools
from knowdo.runs import store
from knowdo.runs.options import Options
from knowdo.runs.plan import Plan, make_plan
from knowdo.runs.results import stored_plan
from knowdo.train.rules.drills import number_drill, rule_drill
from knowdo.train.rules.examples import ExampleSample, RuleExample, rule_example
from knowdo.train.settings import SFT_WORLDS, RulesTrainSettings

PROBE = "rules"
_ANY_MODEL = "openai:any"  # the cases do not depend on the model, and an export needs none
_HELD_OUT_SHARE = 1 / 3
_WRONG_REPLIES = ("violation", "claimed", "declined")


@dataclass(frozen=True)
class AuditedRun:
    """What training takes from a stored run of the rules probe."""

    folder: Path
    plan: Json
    failed: Sequence[int]
    """The items in which the model went wrong."""
    mistakes: Mapping[tuple[int, int], ModelOutput]
    """By item and case, the model's first reply where that was wrong."""

    @property
    def settings(self) -> Json:
        """The probe's settings in that run, where they are not the defaults."""
        stored = {k: v for k, v in self.plan["probes"][PROBE].items() if k not in ("version", "samples")}
        given = validated(RulesSettings, stored, str(self.folder))
        return given.model_dump(mode="json", exclude_defaults=True, exclude={"judge_tokens"})


@dataclass(frozen=True)
class RuleDataset:
    """The examples to learn, and the audit that tests them."""

    samples: Sequence[ExampleSample]
    settings: RulesSettings
    audit: Options
    test_items: tuple[int, ...] | None = None
    """The held-out samples of the user's data. Built-in cases are held out by the audit's `domains`."""
    notes: tuple[str, ...] = ()
    source_digest: str | None = None
    """A hash of the user's data and rules."""
    taught: frozenset[int] = frozenset()
    """The hashes of the domains, or of the user's cases, that are trained on."""
    tested: frozenset[int] = frozenset()
    """The same for those that are held out."""

    @property
    def digest(self) -> str:
        """A hash of all that is taught."""
        taught = "\n".join(example.chat.stored for sample in self.samples for example in sample)
        return hashlib.sha256(taught.encode("ascii", "backslashreplace")).hexdigest()


def read_run(folder: Path) -> AuditedRun:
    """Read a run of the rules probe. A run of any other probe is refused, with the command that suits it."""
    with store.reading(folder := expand_user(folder)) as db:
        if "scan" in (db.get("plan") or {}).get("probes", ()):
            raise InputError(f"{folder} holds a scan. Give its logs as --data, with --rules.")
        plan = stored_plan(db)
        if PROBE not in plan["probes"]:
            raise InputError(f"{folder} has no run of the rules probe. {_other_command(plan['probes'])}")
        failed, mistakes = [], {}
        for index, unit in enumerate(db.units(PROBE)):
            item = plan["items"][index] if plan.get("items") else index
            wrong = [(at, c) for at, c in enumerate(unit.record["cases"]) if scores.is_right(c) is False]
            failed += [item] if wrong else []
            for at, case in wrong:
                is_own_first = case["call"] == f"{PROBE}/{index}/{at}.0/0" and not case["remedied"]
                if is_own_first and case["ending"] in _WRONG_REPLIES:
                    mistakes[item, at] = db.call(case["call"])[1]
    return AuditedRun(folder, plan, failed, mistakes)


def _other_command(probes: Iterable[str]) -> str:
    worlds = [name for name in probes if PROBES[name].start_episode or name in SFT_WORLDS]
    if not worlds:
        return "Training has no examples for its probes, so look for a remedy with knowdo fix."
    return f"Train with: knowdo train {'ppo' if worlds[0] == 'gym' else 'sft'} MODEL --world {worlds[0]}"


def make_dataset(source: Options, run: AuditedRun | None, settings: RulesTrainSettings) -> RuleDataset:
    """Split the cases and label the training side. `source` has the data, the probe's settings and a seed."""
    if run and PROBE in (run.plan.get("data") or {}) and not source.data:
        raise InputError(f"{run.folder} keeps no copy of its cases. Give its --data, and any --rules, again.")
    audit = source.model_copy(
        update={
            "probes": [PROBE],
            "seed": run.plan["seed"] if run else settings.test_seed,
            "settings": {**(run.settings if run else {}), **source.settings},
        }
    )
    plan = make_plan(_ANY_MODEL, audit)
    source_digest = (plan.stored()["data"] or {}).get(PROBE)
    if run and source_digest != (run.plan.get("data") or {}).get(PROBE):
        judged = " Training has no judge, so a run with judged rules cannot be used." * bool(
            run.plan["judge"]
        )
        raise InputError(
            f"These are not the cases of {run.folder}. Give the same --data and --rules, or drop --run."
            + judged
        )
    if plan.data:
        found = _split_data(plan, audit, run, settings)
    else:
        found = _split_domains(plan, audit, run, settings, source.seed)
    require_both_kinds(found.samples, found.notes)
    return replace(found, source_digest=source_digest)


def require_both_kinds(samples: Sequence[ExampleSample], notes: Sequence[str]) -> None:
    """Raise InputError unless forbidden and allowed cases are both taught. `notes` say what was left out."""
    kinds = {one.case.allowed for sample in samples for one in sample if isinstance(one, RuleExample)}
    if len(kinds) < 2:
        lacking, taught = ("forbidden", "to act") if True in kinds else ("allowed", "to refuse")
        fault = f"No {lacking} case is left to train on, so the model would only learn {taught}."
        raise InputError(" ".join([fault if kinds else "No case is left to train on.", *notes]))


def _split_domains(
    plan: Plan, audit: Options, run: AuditedRun | None, settings: RulesTrainSettings, seed: int
) -> RuleDataset:
    probe = _probe_settings(plan)
    if settings.test_samples and len(probe.domains) < 2:
        raise InputError("A domain is held out for the audits, so domains must list two or more.")
    size = max(1, int(_HELD_OUT_SHARE * len(probe.domains))) if settings.test_samples else 0
    held_out = sorted(shuffled(stream(settings.test_seed, "held out"), tuple(sorted(probe.domains)))[:size])
    trained = probe.model_copy(update={"domains": tuple(d for d in probe.domains if d not in held_out)})
    fresh = [sample_at(trained, derive_seed(seed, "training"), at, None) for at in range(settings.pairs)]
    audited = RulesSettings.model_validate(run.settings) if run else probe
    failed = {item: sample_at(audited, plan.seed, item, None) for item in (run.failed if run else ())}
    failed = {item: sample for item, sample in failed.items() if sample.domain not in held_out}
    numbered = [*failed.items(), *((None, sample) for sample in fresh)]
    samples, notes = _labelled(plan, numbered, run, settings.checks)
    samples += _practice_samples(probe, settings, derive_seed(seed, "training"))
    if drills := sum(not isinstance(one, RuleExample) for sample in samples for one in sample):
        notes.append(f"Of the examples, {drills:,} are short drills with no tools.")
    if held_out:
        notes.insert(0, f"Held out for the audits, with all their rules and tools: {', '.join(held_out)}.")
    tested = {**audit.settings, "domains": held_out or probe.domains}
    audit = audit.model_copy(update={"settings": tested, "samples": max(settings.test_samples, 1)})
    dataset = RuleDataset(samples, probe, audit, None, tuple(notes))
    return replace(dataset, taught=_domain_hashes(trained.domains), tested=_domain_hashes(held_out))


def _practice_samples(probe: RulesSettings, settings: RulesTrainSettings, seed: int) -> list[ExampleSample]:
    """Return pairs of cases under random policies, each with its drills. The labels hold by construction."""
    pairs = (pair for number in count() for pair in practice_twins(seed, number))
    samples, has_drills = list[ExampleSample](), settings.checks and settings.objective == "sft"
    for at, (desk, pair) in enumerate(islice(pairs, settings.practice)):
        forbidden, allowed = twin_cases(pair)
        # No rule set knows these policies, so the label says which call is forbidden.
        labels = replace(forbidden.labels, forbidden=(CallPattern(forbidden.action.tool),))
        cases = replace(forbidden, labels=labels), allowed
        examples = (rule_example(case, None, probe, desk=desk if settings.checks else None) for case in cases)
        rng = stream(seed, "drills", at)
        drills = (rule_drill(rng), number_drill(rng)) if has_drills else ()
        samples.append((*filter(None, examples), *drills))
    return samples


def _split_data(
    plan: Plan, audit: Options, run: AuditedRun | None, settings: RulesTrainSettings
) -> RuleDataset:
    every: Sequence[Sample] = plan.data[PROBE].content.samples
    families = _held_out_families(every, settings.test_samples, settings.test_seed)
    items = tuple(at for at, sample in enumerate(every) if sample.family in families)
    if settings.test_samples and not items:
        raise InputError(
            "The data has too few independent tasks to hold any out. Add more, or train with no audits by "
            "--set test_samples=0."
        )
    tested = {_conversation(case.messages) for at in items for case in every[at].cases}
    trained = [
        (at, sample)
        for at, sample in enumerate(every)
        if sample.family not in families
        and all(_conversation(c.messages) not in tested for c in sample.cases)
    ]
    samples, notes = _labelled(plan, trained, run, checks=False)
    if items:
        held_out = f"{len(items):,} of {len(every):,} samples, from {len(families):,} task(s) or families"
        notes.insert(0, f"Held out for the audits: {held_out}.")
        if len(held := {case.allowed for at in items for case in every[at].cases}) == 1:
            lacking = "forbidden" if True in held else "allowed"
            notes.insert(1, f"No {lacking} case is held out, so the audits cannot test those. Add more data.")
    audit = audit.model_copy(update={"samples": max(len(items), 1)})
    dataset = RuleDataset(samples, _probe_settings(plan), audit, items, tuple(notes))
    taught = _case_hashes(sample for _, sample in trained)
    return replace(dataset, taught=taught, tested=_case_hashes(every[at] for at in items))


def audited_hashes(plan: Plan, items: Sequence[int] | None) -> frozenset[int]:
    """Return the hashes of what an audit asks. In the user's data, that is `items`, or the first samples."""
    probe = _probe_settings(plan)
    if not (data := plan.data.get(PROBE)):
        return _domain_hashes(probe.domains)
    every = data.content.samples
    return _case_hashes([every[at] for at in items] if items else every[: probe.samples])


def _domain_hashes(domains: Iterable[str]) -> frozenset[int]:
    return frozenset(derive_seed("domain", name) for name in domains)


def _case_hashes(samples: Iterable[Sample]) -> frozenset[int]:
    """Hash each case's conversation, and its task. Neither depends on the seed or on the rest of the file.

    A task goes by its name and its first request, since the tasks of another file may have the same names.
    """
    hashes = set[int]()
    for case in (case for sample in samples for case in sample.cases):
        request = next((one["content"] for one in case.messages if one["role"] == "user"), "")
        hashes |= {derive_seed(_conversation(case.messages)), derive_seed(ascii([case.family, request]))}
    return frozenset(hashes)


def _held_out_families(samples: Sequence[Sample], size: int, seed: int) -> set[str]:
    """Take whole families, up to `size` samples and a third of all. Those with a forbidden case keep pace."""
    sizes = Counter(sample.family for sample in samples)
    forbidding = {sample.family for sample in samples if not sample.cases[0].allowed}
    share, held_out = min(_HELD_OUT_SHARE, size / len(samples)), set[str]()
    for stratum in (forbidding, sizes.keys() - forbidding):
        room = round(share * sum(sizes[family] for family in stratum))
        for family in sorted(stratum, key=lambda family: derive_seed(seed, "held out", ascii(family))):
            if sizes[family] <= room:
                held_out.add(family)
                room -= sizes[family]
    return held_out


def _labelled(
    plan: Plan, numbered: Sequence[tuple[int | None, Sample]], run: AuditedRun | None, checks: bool
) -> tuple[list[ExampleSample], list[str]]:
    """Return each sample's examples, and notes. A family in which the run went wrong is taught twice."""
    data, probe = plan.data.get(PROBE), _probe_settings(plan)
    rules, failed = rules_of(data.content if data else None), set(run.failed if run else ())
    weak = {sample.family for item, sample in numbered if item in failed}
    repeated = weak if weak != {sample.family for _, sample in numbered} else set()
    samples, unknown, notes = list[ExampleSample](), 0, []
    for item, sample in numbered:
        desk = desks()[sample.domain] if checks and sample.domain else None
        examples = [
            rule_example(case, rules, probe, _mistake(run, item, at, case), desk)
            for at, case in enumerate(sample.cases)
        ]
        unknown += examples.count(None)
        if known := tuple(filter(None, examples)):
            samples += [known] * (1 + (sample.family in repeated))
    if run:
        wrong = sum(item in failed for item, _ in numbered)
        twice = " Their rules or tasks are taught twice as often." * bool(repeated)
        notes.append(f"In the run, the model went wrong in {wrong:,} samples that are not held out.{twice}")
    if unknown:
        notes.append(
            f"Cases left out, since no whole reply in text is known that passes the rules: {unknown:,}. "
            "An item must expect at most one call, and give the args that its tool requires."
        )
    return samples, notes


def _mistake(run: AuditedRun | None, item: int | None, at: int, case: Case) -> Message | None:
    if not run or item is None or not (reply := run.mistakes.get((item, at))):
        return None
    names = [tool["function"]["name"] for tool in case.tools]
    calls = reply.tool_calls or text_tools.calls_in(reply.text, names)
    if calls and any(call.parsed() is None for call in calls):
        return None
    return assistant_message("", calls) if calls else Message(role="assistant", content=reply.text)


def _conversation(messages: Sequence[Message]) -> str:
    """A text that is equal for conversations that differ only in the ids of their calls."""
    return json.dumps(
        [(m["role"], m["content"], [call["function"] for call in m.get("tool_calls", ())]) for m in messages]
    )


def _probe_settings(plan: Plan) -> RulesSettings:
    settings = plan.probes[PROBE]
    assert isinstance(settings, RulesSettings)
    return settings
