"""Loads runs as the arms of a comparison, and checks that they can be paired item by item.

An arm is one probe of one stored run.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError
from knowdo.core.results import Figure
from knowdo.core.types import Json
from knowdo.probes.base import Measure
from knowdo.probes.registry import PROBES
from knowdo.runs import store
from knowdo.runs.options import stack_title
from knowdo.runs.remedy_stats import family_or_index, idle_remedies, own_share
from knowdo.runs.results import stored_plan
from knowdo.runs.resume import format_setting
from knowdo.runs.stopping import Until
from knowdo.runs.store import SampleRecord, Store, role_of, sample_index_of, step_of
from knowdo.stats.paired import Score, Scored

UNREAD = "unread"
"""A metric that every probe has: the share of its replies that could not be read."""

_AGENT_SETTINGS = frozenset(
    {
        "samples",
        "cot",
        "max_tokens",
        "system",
        "window",
        "legal",
        "protocol",
        "rounds",
        "draws",
        "answers",
        "judge_tokens",
    }
)
"""The settings in which paired runs may differ: they change how the agent is asked, not the cases."""


@dataclass(frozen=True)
class Spending:
    """The mean cost of acting in one sample. The audit's knowing questions and its judge are left out."""

    calls: float
    seconds: float
    """The time spent waiting for replies, summed over calls that may have overlapped."""
    tokens: Mapping[str, tuple[float, float]]
    """Input and output tokens, by model."""
    estimated: bool

    @property
    def all_tokens(self) -> float:
        """The input and output tokens of all models together."""
        return sum(map(sum, self.tokens.values()))


@dataclass(frozen=True)
class Arm:
    """One probe of one stored run: its plan, its samples (`units`) and their cost."""

    name: str
    probe: str
    plan: Json
    units: Sequence[SampleRecord]
    spending: Spending
    replies: str
    """A digest of the agent's replies when it acted, which tells whether two runs behaved identically."""
    added_measures: Mapping[str, Measure] = field(default_factory=dict)
    """Metrics that an analysis has added to the probe's, or put in their place."""

    @property
    def measures(self) -> Mapping[str, Measure]:
        """The metrics that have a score for each item."""
        return {**PROBES[self.probe].measures, **self.added_measures}

    @property
    def until(self) -> Until | None:
        """How the run could stop this probe early, or None if its number of samples was fixed."""
        return Until.of(self.plan, self.probe)

    @property
    def remedies(self) -> str:
        """The title of the remedies that acted."""
        named, unused = self.plan.get("remedies") or {}, self.idle
        return stack_title({name: settings for name, settings in named.items() if name not in unused})

    @property
    def idle(self) -> list[str]:
        """The remedies that never acted."""
        return idle_remedies(self.plan.get("remedies") or {}, self.units)

    @cached_property
    def figures(self) -> Mapping[str, Figure]:
        """The probe's metrics, computed from these samples alone."""
        probe = PROBES[self.probe]
        settings = {key: value for key, value in self.plan["probes"][self.probe].items() if key != "version"}
        return probe.summarise(probe.settings.model_construct(**settings), self.records).metrics

    @property
    def records(self) -> list[Json]:
        """The probe's record of each sample."""
        return [unit.record for unit in self.units]

    @property
    def own_share(self) -> Figure | None:
        """The share of the decisions that the agent made itself, or None if no remedy acted."""
        return own_share(self.units) if any(unit.remedy_log for unit in self.units) else None

    def by_unit(self, metric: str) -> list[list[Scored]]:
        """The metric's item scores, grouped by sample."""
        if metric == UNREAD:
            return [[(family_or_index(i, unit), unread_score(unit))] for i, unit in enumerate(self.units)]
        scores = self.measures[metric].scores
        return [
            [(family_or_index(i, u), score) for score in scores(u.record)] for i, u in enumerate(self.units)
        ]

    def scores(self, metric: str) -> list[Scored]:
        """The metric's item scores in one list, each with the name of its independent unit."""
        return [scored for scores in self.by_unit(metric) for scored in scores]


def unread_score(unit: SampleRecord) -> Score:
    """A sample's share of unreadable replies. One that was cut off or failed may not be the agent's fault."""
    if not (total := sum(unit.outcomes.values())):
        return Score(None)
    share, agents_fault = (
        1 - unit.outcomes["ok"] / total,
        (unit.outcomes["invalid"] + unit.outcomes["refused"]) / total,
    )
    not_agents_fault = (unit.outcomes["truncated"] + unit.outcomes["error"]) / total
    return Score(share, (agents_fault, share), not_agents_fault)


def load_arm(name: str, store: Store, probe: str, samples: int) -> Arm:
    """The arm made of the first `samples` samples of one probe in a run."""
    plan, units = stored_plan(store), store.units(probe)[:samples]
    helpers = {
        remedy: settings["model"]
        for remedy, settings in (plan.get("remedies") or {}).items()
        if settings.get("model")
    }
    acting = re.compile(PROBES[probe].agent_steps.without_repeats)
    calls, seconds, estimated, replies = 0, 0.0, False, []
    input_tokens: Counter[str] = Counter()
    output_tokens: Counter[str] = Counter()
    for key, reply, duration in store.replies(probe):
        if sample_index_of(key) < len(units) and acting.fullmatch(step_of(key)):
            calls, seconds = calls + 1, seconds + duration
            replies.append(
                repr((key, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]))
            )
            if usage := reply.usage:
                model = str(helpers.get(role_of(key, helpers), plan["model"]))
                input_tokens[model] += usage.input
                output_tokens[model] += usage.output
                estimated |= usage.estimated
    n = max(len(units), 1)
    tokens = {model: (input_tokens[model] / n, output_tokens[model] / n) for model in sorted(input_tokens)}
    digest = hashlib.sha256("\n".join(sorted(replies)).encode(errors="replace")).hexdigest()
    return Arm(name, probe, plan, units, Spending(calls / n, seconds / n, tokens, estimated), digest)


class Unfinished(InputError):
    """One of the runs has samples that are still to be run."""


def paired_arms(folders: Sequence[Path]) -> dict[str, list[Arm]]:
    """For each probe that all the runs have, their arms over the samples that all of them have.

    Raises InputError if the runs differ in their cases or in how those were graded.
    """
    with ExitStack() as stack:
        stores = [stack.enter_context(store.reading(folder)) for folder in folders]
        plans = [stored_plan(db) for db in stores]
        probes = [name for name in plans[0]["probes"] if all(name in plan["probes"] for plan in plans)]
        if not probes:
            held = "; ".join(f"{f} has {', '.join(p['probes'])}" for f, p in zip(folders, plans, strict=True))
            raise InputError(f"These runs have no probe in common: {held}.")
        arms = {}
        for probe in probes:
            for folder, db, plan in zip(folders, stores, plans, strict=True):
                check_cases(probe, folders[0], plans[0], folder, plan)
                if (done := len(db.units(probe))) < (samples := plan["probes"][probe]["samples"]):
                    raise Unfinished(
                        f"{folder} is unfinished: {probe} has {done} of {samples} samples. Resume it."
                    )
            shared = min(plan["probes"][probe]["samples"] for plan in plans)
            arms[probe] = [load_arm(str(f), db, probe, shared) for f, db in zip(folders, stores, strict=True)]
            _check_graders(arms[probe])
    return arms


def unshared_probes(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """For each probe that only some of the runs have, the runs that lack it."""
    probes_of = {}
    for folder in folders:
        with store.reading(folder) as db:
            probes_of[folder] = stored_plan(db)["probes"]
    lacking = {
        name: [f for f in probes_of if name not in probes_of[f]]
        for probes in probes_of.values()
        for name in probes
    }
    return {name: where for name, where in lacking.items() if where}


def _case_settings(probe: str, plan: Json) -> Iterator[tuple[str, Any]]:
    """Everything that decides a probe's items, its random draws and its grading, each with a name
    for errors.
    """
    yield "the seed", plan["seed"]
    what = "the digest of the rules file and the logs" if probe == "rules" else "the data"
    yield what, (plan.get("data") or {}).get(probe)
    yield "the choice of items", plan.get("items")
    scenario = (plan["scenario"] or {}) if PROBES[probe].scenario_kind else {}
    for key in ("actions", "action_order", "noise", "contexts"):
        yield f"the scenario's {key.replace('_', ' ')}", scenario.get(key)
    yield "the judge", plan.get("judge") if PROBES[probe].grading.uses_judge else None
    yield from (
        (f"{probe}.{k}", value) for k, value in plan["probes"][probe].items() if k not in _AGENT_SETTINGS
    )


def check_cases(probe: str, first: Path, base: Json, other: Path | str, plan: Json) -> None:
    """Raise InputError unless the two stored plans give a probe the same cases, graded in the same way."""
    versions = {first: base["probes"][probe]["version"], other: plan["probes"][probe]["version"]}
    if (oldest := min(versions.values())) != max(versions.values()):
        older = first if versions[first] == oldest else other
        advice = "Audit its agent again with a new --out."
        if (PROBES[probe].resume.prompts_since or PROBES[probe].version) <= oldest:
            advice = f"Repeat its audit with --out {older}, which grades its stored replies again."
        raise InputError(
            f"Cannot pair {first} with {other}: {older} was made by an earlier release, whose {probe} probe "
            f"differs. {advice}"
        )
    old, new = dict(_case_settings(probe, base)), dict(_case_settings(probe, plan))
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            raise InputError(
                f"Cannot pair {first} with {other}: {name} is {format_setting(old.get(name))} in one and "
                f"{format_setting(new.get(name))} in the other. Audit both with the same."
            )


def _check_graders(arms: Sequence[Arm]) -> None:
    if len({record.get("grader") for one in arms for record in one.records}) > 1:
        raise InputError(
            "These runs were graded by different versions of the local grader. Audit both again."
        )
