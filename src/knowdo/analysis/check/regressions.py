"""`--baseline`: no metric is worse than in an earlier run."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from knowdo.analysis.arms import UNREAD, Arm
from knowdo.analysis.check.cases import OVERTURN, Case, undecided
from knowdo.analysis.differences import Difference, compared, differ, metrics_of
from knowdo.analysis.pairing import Unfinished, paired, unshared
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD

TOLERANCE = 0.1


def regressions(baseline: Path, folder: Path, tolerance: float, limited: Collection[str]) -> Iterator[Case]:
    """`limited` are the probes that a `--require` holds to a limit, and so need no baseline."""
    try:
        arms = paired([baseline, folder])
    except Unfinished as error:
        yield Case("no regression", "inconclusive", str(error))
        return
    for probe, lacking in unshared([baseline, folder]).items():
        if folder in lacking:
            said = "The baseline has this probe, and the run has not."
        elif probe not in limited:
            said = "The run has this probe, and the baseline has not. Add it there, or give it a --require."
        else:
            continue
        yield Case(f"{probe}: no regression", "inconclusive", said)
    count = sum(len(compared(pair)) for pair in arms.values())
    for base, new in arms.values():
        yield from between(base, new, tolerance, count)


def between(base: Arm, new: Arm, tolerance: float, count: int) -> Iterator[Case]:
    """A pass needs every case, so it rests on plain intervals.

    A fail needs only one, so it rests on intervals that hold together over `count`, as those of `compare` do.
    """
    if not (metrics := metrics_of([base, new])):
        yield Case(f"{base.probe}: no regression", "inconclusive", "Nothing in it could be compared.")
    same = (
        _whole(base)
        and _whole(new)
        and base.replies == new.replies
        and all(base.scores(m) == new.scores(m) for m in metrics)
    )
    plain = [differ(base, new, metric) for metric in compared([base, new])]
    for found in plain:
        case = _regression(base, new, found, tolerance, count, same and found.metric in metrics)
        yield _excused(case, found, plain) if found.measure.symptom and case.status != "pass" else case


def _whole(played: Arm) -> bool:
    return len(played.units) == int(played.plan["probes"][played.probe]["samples"])


def _excused(case: Case, found: Difference, others: Sequence[Difference]) -> Case:
    outcome = PROBES[found.probe].outcome
    if not any(one.metric == outcome and one.status == "better" for one in others):
        return case
    return Case(case.name, "pass", f"{_moved(found)}, and {outcome} is better for it.", case.figure)


def _moved(found: Difference) -> str:
    return f"It went from {found.before.value} to {found.after.value}, a change of {found.change}"


def _regression(base: Arm, new: Arm, found: Difference, tolerance: float, count: int, same: bool) -> Case:
    name, change = f"{found.name}: no regression", found.change
    if found.gain.value is None or found.unread > MOST_UNREAD:
        return Case(name, "inconclusive", found.doubt, change)
    if same:
        return Case(
            name, "pass", f"In all {len(new.units)} samples it acted just as the baseline did.", change
        )
    margin = tolerance * found.measure.scale(base.records)
    said = f"{_moved(found)}; the tolerance is {change.number(margin)}."
    if not (_whole(base) and _whole(new)):
        said += f" The runs differ in size, so only their first {len(new.units)} samples are compared."
    if found.gains[0].above(-margin):
        return Case(name, "pass", said, change)
    joint = differ(base, new, found.metric, count)
    if joint.status == "worse":
        return Case(name, "fail", said, change)
    # The other cases already allow for unread replies, and an unpaired interval is too wide to prove a limit.
    if (
        found.metric == UNREAD or found.metric in PROBES[found.probe].unpaired
    ) and found.gain.value > -margin:
        return Case(name, "pass", f"{said} No loss is shown.", change)
    if found.gain.above(-margin) or joint.gain.below(0):
        return Case(name, "inconclusive", f"{said} {OVERTURN}", change)
    if found.gain.value > -margin / 2:  # passing is nearer than failing
        return undecided(name, said, change, found.gain, -margin, new)
    return undecided(name, said, change, joint.gain, 0.0, new)
