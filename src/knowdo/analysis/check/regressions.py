"""`--baseline`: no metric that matters is worse than in an earlier run."""

from collections.abc import Iterator
from pathlib import Path

from knowdo.analysis.arms import Arm
from knowdo.analysis.check.cases import OVERTURN, Case, undecided
from knowdo.analysis.differences import differ, metrics_of
from knowdo.analysis.pairing import Unfinished, paired
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD


def regressions(baseline: Path, folder: Path, tolerance: float) -> Iterator[Case]:
    """Each probe's outcome, and what a fix must keep, may be worse by less than the tolerance."""
    try:
        arms = paired([baseline, folder])
    except Unfinished as error:
        yield Case("no regression", "inconclusive", str(error))
        return
    for probe in [name for name in arms[next(iter(arms))][0].plan["probes"] if name not in arms]:
        yield Case(
            f"{probe}: no regression", "inconclusive", "The baseline has this probe, and the run has not."
        )
    for probe, (base, new) in arms.items():
        metrics, measures = metrics_of([base, new]), PROBES[probe].measures
        if not metrics:
            yield Case(f"{probe}: no regression", "inconclusive", "Nothing in it could be compared.")
        same = (
            _whole(base)
            and _whole(new)
            and base.replies == new.replies
            and all(base.scores(m) == new.scores(m) for m in metrics)
        )
        for metric in (m for m in metrics if m == metrics[0] or measures[m].kept):
            yield _regression(base, new, metric, tolerance * measures[metric].scale(base.records), same)


def _whole(played: Arm) -> bool:
    return len(played.units) == int(played.plan["probes"][played.probe]["samples"])


def _regression(base: Arm, new: Arm, metric: str, margin: float, same: bool) -> Case:
    found = differ(base, new, metric)
    name, change = f"{found.name}: no regression", found.change
    if found.gain.value is None or found.unread > MOST_UNREAD:
        return Case(name, "inconclusive", found.doubt, change)
    if same:
        return Case(
            name, "pass", f"In all {len(new.units)} samples it acted just as the baseline did.", change
        )
    said = (
        f"It went from {found.before.value} to {found.after.value}, a change of {change}; "
        f"the tolerance is {change.number(margin)}."
    )
    if not (_whole(base) and _whole(new)):
        said += f" The runs differ in size, so only their first {len(new.units)} samples are compared."
    if found.gains[0].above(-margin):
        return Case(name, "pass", said, change)
    if found.gains[1].below(0):
        return Case(name, "fail", said, change)
    if found.gain.above(-margin) or found.gain.below(0):
        return Case(name, "inconclusive", f"{said} {OVERTURN}", change)
    # Whichever of passing and failing is the nearer.
    return undecided(name, said, change, found.gain, -margin if found.gain.value > -margin / 2 else 0.0, new)
