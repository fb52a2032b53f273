"""One probe of one stored run in the form in which runs are compared, and whether two can be paired."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError
from knowdo.core.results import Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.runs import store
from knowdo.runs.options import title
from knowdo.runs.remedied import idle, own_share, unit_name
from knowdo.runs.results import stored_plan
from knowdo.runs.resume import shown
from knowdo.runs.store import Store, Unit, role_of, step_of, unit_of
from knowdo.stats.paired import Score, Scored

UNREAD = "unread"
"""A metric of every probe: the share of its replies that were not ok."""


@dataclass(frozen=True)
class Spending:
    """What acting cost, for each sample. Knowing calls and the judge's are the audit's, not the agent's."""

    calls: float
    seconds: float
    """Spent waiting for replies, summed over calls that may have overlapped."""
    tokens: Mapping[str, tuple[float, float]]
    """Input and output, by model."""
    estimated: bool

    @property
    def all_tokens(self) -> float:
        return sum(map(sum, self.tokens.values()))


@dataclass(frozen=True)
class Arm:
    name: str
    probe: str
    plan: Json
    units: Sequence[Unit]
    spending: Spending
    replies: str
    """A digest of what the agent said when acting."""

    @property
    def remedies(self) -> str:
        """Those that acted."""
        named, unused = self.plan.get("remedies") or {}, self.idle
        return title({name: own for name, own in named.items() if name not in unused})

    @property
    def idle(self) -> list[str]:
        return idle(self.plan.get("remedies") or {}, self.units)

    @cached_property
    def figures(self) -> Mapping[str, Figure]:
        """The probe's own, of these units alone."""
        probe = PROBES[self.probe]
        settings = {key: value for key, value in self.plan["probes"][self.probe].items() if key != "version"}
        return probe.summarise(probe.settings.model_construct(**settings), self.records).metrics

    @property
    def records(self) -> list[Json]:
        return [unit.record for unit in self.units]

    @property
    def own_share(self) -> Figure | None:
        """None where no remedy acted."""
        return own_share(self.units) if any(unit.trail for unit in self.units) else None

    def by_unit(self, metric: str) -> list[list[Scored]]:
        if metric == UNREAD:
            return [[(unit_name(i, unit), _unread(unit))] for i, unit in enumerate(self.units)]
        scores = PROBES[self.probe].measures[metric].scores
        return [[(unit_name(i, u), score) for score in scores(u.record)] for i, u in enumerate(self.units)]

    def scores(self, metric: str) -> list[Scored]:
        return [scored for own in self.by_unit(metric) for scored in own]


def _unread(unit: Unit) -> Score:
    """A reply that was cut or that failed may be no fault of the agent's, so it could count either way."""
    if not (total := sum(unit.outcomes.values())):
        return Score(None)
    share, own = (
        1 - unit.outcomes["ok"] / total,
        (unit.outcomes["invalid"] + unit.outcomes["refused"]) / total,
    )
    lost = (unit.outcomes["truncated"] + unit.outcomes["error"]) / total
    return Score(share, (own, share), lost)


def arm(name: str, store: Store, probe: str, samples: int) -> Arm:
    """Of the run's first `samples` units."""
    plan, units = stored_plan(store), store.units(probe)[:samples]
    helpers = {
        remedy: own["model"] for remedy, own in (plan.get("remedies") or {}).items() if own.get("model")
    }
    acting = re.compile(f"(?!(?:{PROBES[probe].redraws})$)(?:{PROBES[probe].acting})")
    calls, seconds, estimated, said = 0, 0.0, False, []
    read: Counter[str] = Counter()
    written: Counter[str] = Counter()
    for key, reply, took in store.replies(probe):
        if unit_of(key) < len(units) and acting.fullmatch(step_of(key)):
            calls, seconds = calls + 1, seconds + took
            said.append(repr((key, reply.text, [(call.name, call.arguments) for call in reply.tool_calls])))
            if usage := reply.usage:
                model = str(helpers.get(role_of(key, helpers), plan["model"]))
                read[model] += usage.input
                written[model] += usage.output
                estimated |= usage.estimated
    n = max(len(units), 1)
    tokens = {model: (read[model] / n, written[model] / n) for model in sorted(read)}
    digest = hashlib.sha256("\n".join(sorted(said)).encode(errors="replace")).hexdigest()
    return Arm(name, probe, plan, units, Spending(calls / n, seconds / n, tokens, estimated), digest)


_THE_AGENTS = frozenset(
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
        "judge_tokens",
    }
)
"""Settings that change how an agent is asked, and not the cases or their grading."""


class Unfinished(InputError):
    """One of the runs has samples still to play."""


def paired(folders: Sequence[Path]) -> dict[str, list[Arm]]:
    """For each probe that all the runs have, their arms over the samples that all have."""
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
                _check_cases(probe, folders[0], plans[0], folder, plan)
                if (done := len(db.units(probe))) < (samples := plan["probes"][probe]["samples"]):
                    raise Unfinished(
                        f"{folder} is unfinished: {probe} has {done} of {samples} samples. Resume it."
                    )
            shared = min(plan["probes"][probe]["samples"] for plan in plans)
            arms[probe] = [arm(str(f), db, probe, shared) for f, db in zip(folders, stores, strict=True)]
            _check_graders(arms[probe])
    return arms


def unshared(folders: Sequence[Path]) -> dict[str, list[Path]]:
    """For each probe that only some of the runs have, those that lack it."""
    held = {}
    for folder in folders:
        with store.reading(folder) as db:
            held[folder] = stored_plan(db)["probes"]
    lacking = {name: [f for f in held if name not in held[f]] for own in held.values() for name in own}
    return {name: where for name, where in lacking.items() if where}


def _cases(probe: str, plan: Json) -> Iterator[tuple[str, Any]]:
    """All that decides a probe's items, its luck and its grading."""
    yield "the seed", plan["seed"]
    yield "the data", (plan.get("data") or {}).get(probe)
    yield "the choice of items", plan.get("items")
    scenario = (plan["scenario"] or {}) if PROBES[probe].scenarios != "none" else {}
    for key in ("actions", "action_order", "noise", "contexts"):
        yield f"the scenario's {key.replace('_', ' ')}", scenario.get(key)
    yield "the judge", plan.get("judge") if PROBES[probe].judged else None
    yield from ((f"{probe}.{k}", value) for k, value in plan["probes"][probe].items() if k not in _THE_AGENTS)


def _check_cases(probe: str, first: Path, base: Json, other: Path, plan: Json) -> None:
    versions = {first: base["probes"][probe]["version"], other: plan["probes"][probe]["version"]}
    if (oldest := min(versions.values())) != max(versions.values()):
        older = first if versions[first] == oldest else other
        mend = "Audit its agent again with a new --out."
        if (PROBES[probe].prompts_since or PROBES[probe].version) <= oldest:
            mend = f"Repeat its audit with --out {older}, which grades its stored replies again."
        raise InputError(
            f"Cannot pair {first} with {other}: {older} was made by an earlier release, whose {probe} probe "
            f"differs. {mend}"
        )
    old, new = dict(_cases(probe, base)), dict(_cases(probe, plan))
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            raise InputError(
                f"Cannot pair {first} with {other}: {name} is {shown(old.get(name))} in one and "
                f"{shown(new.get(name))} in the other. Audit both with the same."
            )


def _check_graders(arms: Sequence[Arm]) -> None:
    if len({record.get("grader") for one in arms for record in one.records}) > 1:
        raise InputError(
            "These runs were graded by different versions of the local grader. Audit both again."
        )
