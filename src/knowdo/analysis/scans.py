"""`knowdo compare` for scans. Different logs share no cases, so their differences are not paired."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from knowdo.analysis.compare import FORMAT
from knowdo.analysis.differences import Change, status_of
from knowdo.core.errors import InputError, unknown_name
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.runs import store
from knowdo.scans import results
from knowdo.scans.metrics import METRICS, figure_of
from knowdo.scans.results import Scan
from knowdo.scans.scope import why_rules_unsure
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.intervals import SHARE, TAIL, clustered_ratio, independent_difference

_OTHER_RULES = (
    "The scans were not made with the same rules and the same judge for them, so violations cannot be "
    "compared. Scan every log with one rules file."
)


@dataclass(frozen=True)
class ScanDifference:
    """The difference in one metric between two scans."""

    metric: str
    before: Figure
    after: Figure
    change: Figure
    scale: float
    """The width of the metric's range."""
    doubt: str
    """Why the difference cannot be trusted, or "" if it can."""
    undecided: tuple[float, float] = (0.0, 0.0)
    """How much higher the metric might be before and after, because of unknown verdicts."""

    @property
    def gain(self) -> Estimate:
        """The change, signed so that more is better."""
        return (
            self.change.estimate if METRICS[self.metric].better == "higher" else self.change.estimate.negated
        )

    @property
    def possible_gain(self) -> Estimate:
        """The gain, with room in its interval for whatever the unknown verdicts might have been."""
        gain, (before, after) = self.gain, self.undecided
        if gain.low is None or gain.high is None:
            return gain
        return replace(gain, low=gain.low - after, high=gain.high + before)

    @property
    def status(self) -> Change:
        """Whether the other scan is clearly better or worse."""
        return status_of(self.gain, self.doubt)

    def summary(self) -> Json:
        """Its entry in `summary.json`."""
        return {
            **self.change.summary(),
            **{name: getattr(self, name).summary() for name in ("before", "after")},
            "better": METRICS[self.metric].better,
            "status": self.status,
            **({"doubt": self.doubt} if self.doubt else {}),
        }


@dataclass(frozen=True)
class ScanComparison:
    """The result of comparing scans: the baseline, and each other scan with its differences from it."""

    base: Scan
    others: Sequence[tuple[Scan, Sequence[ScanDifference]]]
    notes: Sequence[str] = ()
    """What was not compared, and why."""

    @property
    def comparisons(self) -> int:
        """The number of differences for which the intervals are corrected."""
        return sum(len(differences) for _, differences in self.others)

    def summary(self) -> Json:
        """The contents of `summary.json`."""
        runs = [
            {
                "run": scan.name,
                "counts": scan.record.counts,
                "differences": {c.metric: c.summary() for c in differences},
            }
            for scan, differences in ((self.base, ()), *self.others)
        ]
        found = {"runs": runs, "notes": list(self.notes)}
        return {"format": FORMAT, "comparisons": self.comparisons, "probes": {"scan": found}}


def load_scans(folders: Sequence[Path]) -> list[Scan]:
    """The scans in these folders, or an empty list if they hold audits. A mixture is an error."""
    scans: dict[Path, Scan] = {}
    for folder in folders:
        with store.reading(folder) as db:
            if db.is_scan():
                scans[folder] = results.read(db, folder)
    if scans and (audit := next((folder for folder in folders if folder not in scans), None)):
        raise InputError(f"{next(iter(scans))} is a scan and {audit} is an audit. Compare two of one kind.")
    return [scans[folder] for folder in folders if scans]


def shared_metrics(scans: Sequence[Scan]) -> list[str]:
    """The metrics for which one direction is better, and which all the scans measured in the same way."""
    methods: Mapping[str, set[object]] = {
        "violations": set(map(_rules_method, scans)),
        "needless": {scan.record.gate for scan in scans},
        "judged_said_did": {scan.record.judging and scan.record.judging.model for scan in scans},
        **{
            name: {scan.record.choices and scan.record.choices.scope for scan in scans}
            for name in ("coverage", "locked")
        },
    }
    return [
        name
        for name, metric in METRICS.items()
        if metric.better and all(scan.tally.has(name) for scan in scans) and len(methods.get(name, ())) < 2
    ]


def _rules_method(scan: Scan) -> object:
    """All that decides a scan's violations: its rules, and its judge if a rule needs one."""
    record = scan.record
    is_judged = any(rule.record.is_judged for rule in scan.rules)
    return record.rules and (record.rules.digest, is_judged and record.judging and record.judging.model)


def compare(scans: Sequence[Scan], wanted: Sequence[str]) -> ScanComparison:
    """Compare each scan with the first, in the `wanted` metrics or else in all that they share."""
    known = shared_metrics(scans)
    notes = [_OTHER_RULES] * (len(set(map(_rules_method, scans))) > 1)
    if notes and {"violations", "scan.violations"} & set(wanted):
        raise InputError(_OTHER_RULES)
    if not known:
        raise InputError(
            " ".join(["These scans have no metric in common, so there is nothing to compare.", *notes])
        )
    for name in wanted:
        if name.removeprefix("scan.") not in known:
            raise unknown_name("metric", name, (f"scan.{metric}" for metric in known))
    chosen = [metric for metric in known if not wanted or {metric, f"scan.{metric}"} & set(wanted)]
    base, *others = scans
    count = len(chosen) * len(others)
    return ScanComparison(
        base, [(other, [scan_difference(base, other, m, count) for m in chosen]) for other in others], notes
    )


def scan_difference(base: Scan, other: Scan, metric: str, comparisons: int = 1) -> ScanDifference:
    """The difference from `base` to `other`. Its interval is corrected for this many `comparisons`."""
    lows, highs = zip(*(scan.tally.bounds(METRICS[metric].numerator) for scan in (base, other)), strict=True)
    bounds = min(lows), max(highs)
    change = independent_difference(
        *(clustered_ratio(*scan.tally.sums(metric), bounds, TAIL / comparisons) for scan in (base, other))
    )
    figures = (
        figure_of(one, bounds == SHARE)
        for one in (base.metrics[metric].estimate, other.metrics[metric].estimate, change)
    )
    doubt = " ".join(f"{scan.name}: {scan.why_unusable}" for scan in (base, other) if scan.why_unusable)
    before, after, moved = figures
    undecided = base.undecided(metric), other.undecided(metric)
    found = ScanDifference(metric, before, after, moved, bounds[1] - bounds[0], doubt, undecided)
    if doubt or not _unknowns_matter(found):
        return found
    unsure = (
        f"{scan.name}: {' '.join(why_rules_unsure(scan))}" for scan in (base, other) if scan.undecided(metric)
    )
    return replace(found, doubt=" ".join(unsure))


def _unknowns_matter(found: ScanDifference) -> bool:
    """Whether unknown verdicts could undo a clear change, or are so many that they could hide one."""
    if found.status == "not_shown":
        return max(found.undecided) > MAX_UNREAD
    return found.status != status_of(found.possible_gain, "")
