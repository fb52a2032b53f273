"""Whether runs met the same items with the same luck, and so can be paired."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from knowdo.analysis.arms import Arm, arm
from knowdo.core.calls import Json
from knowdo.core.errors import InputError
from knowdo.probes.registry import PROBES
from knowdo.runs import store
from knowdo.runs.findings import stored_plan
from knowdo.runs.resume import shown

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
