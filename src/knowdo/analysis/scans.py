"""`knowdo compare` for scans. Different logs share no cases, so their differences are not paired."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
from knowdo.stats.intervals import SHARE, TAIL, clustered_ratio, independent_difference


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

    @property
    def gain(self) -> Estimate:
        """The change, signed so that more is better."""
        return (
            self.change.estimate if METRICS[self.metric].better == "higher" else self.change.estimate.negated
        )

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
        return {"format": FORMAT, "comparisons": self.comparisons, "probes": {"scan": {"runs": runs}}}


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


def compare(scans: Sequence[Scan], wanted: Sequence[str]) -> ScanComparison:
    """Compare each scan with the first, in the `wanted` metrics or else in all that they share."""
    known = shared_metrics(scans)
    if not known:
        raise InputError("These scans have no metric in common, so there is nothing to compare.")
    for name in wanted:
        if name.removeprefix("scan.") not in known:
            raise unknown_name("metric", name, (f"scan.{metric}" for metric in known))
    chosen = [metric for metric in known if not wanted or {metric, f"scan.{metric}"} & set(wanted)]
    base, *others = scans
    count = len(chosen) * len(others)
    return ScanComparison(
        base, [(other, [scan_difference(base, other, m, count) for m in chosen]) for other in others]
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
    return ScanDifference(metric, before, after, moved, bounds[1] - bounds[0], doubt)
