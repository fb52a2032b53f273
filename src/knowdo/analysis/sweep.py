"""`audit --sweep`: plans one audit for each value of a setting, and reads their results back as curves."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from knowdo.analysis.arms import Unfinished, paired_arms
from knowdo.analysis.differences import Difference, difference_in, paired_metrics
from knowdo.core.errors import InputError, one_line
from knowdo.core.results import Estimate, Figure, Verdict
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import read_text
from knowdo.models.secrets import redact
from knowdo.probes.registry import PROBES
from knowdo.runs import store
from knowdo.runs.options import Options, parse_remedy
from knowdo.runs.results import Findings, ProbeFindings, read_findings
from knowdo.runs.store import SWEEP
from knowdo.stats.effects import bonferroni_widen, weighted_sum
from knowdo.stats.gap import MAX_UNREAD

FORMAT = 1


class SweepPoint(Settings):
    """One value of the swept setting. Its fields are keys of the sweep's file, and must keep their names."""

    value: str
    run: str
    """The folder of its audit, within the sweep's folder."""
    bare: str | None = None
    """With remedies, the folder of the same audit without them."""


class Listing(Settings):
    """The file that lists a sweep's points. Its fields are that file's keys, and must keep their names."""

    format: Literal[1] = 1
    key: str
    points: list[SweepPoint]


@dataclass(frozen=True)
class SweepPlan:
    """A planned sweep: its listing, and the audits to run."""

    listing: Listing
    runs: dict[str, Options]
    """The options of each audit, by folder."""


def plan_sweep(options: Options) -> SweepPlan:
    """Plan a sweep. With remedies, each value is also audited without them."""
    assert options.sweep
    ((key, values),) = options.sweep.items()
    runs, points = {}, []
    for value in values:
        at_value, name = _options_at(options, key, value), _folder_name(key, value)
        bare = None
        if options.remedies:
            bare = name if at_value.remedies == options.remedies else "bare"
            runs[bare], name = at_value.model_copy(update={"remedies": []}), f"{name}+with"
        runs[name] = at_value
        points.append(SweepPoint(value=redact(value), run=name, bare=bare))
    return SweepPlan(Listing(key=key, points=points), runs)


def _options_at(options: Options, key: str, value: str) -> Options:
    """The options of the audit in which `key` has this value."""
    scope, _, name = key.partition(".")
    specs, changes = [parse_remedy(given) for given in options.remedies], dict[str, object]()
    if key == "model":
        changes["model"] = value
    elif name and scope in (one.name for one in specs):
        changes["remedies"] = [
            {"name": one.name, **one.values, **({name: value} if one.name == scope else {})} for one in specs
        ]
    else:
        key = re.sub(r"-(?=[^.]*$)", "_", key)
        kept = {k: v for k, v in options.settings.items() if k.rpartition(".")[2] != key}
        changes["settings"] = {**kept, key: value}
    return options.model_copy(update={**changes, "sweep": None})


def _folder_name(key: str, value: str) -> str:
    """The folder name for one value. It does not depend on the other values, so a sweep can be extended."""
    name = redact(f"{key}={value}")
    if re.fullmatch(r"[a-z0-9_.=+-]{1,60}", name) and not name.endswith("."):
        return name
    slug = re.sub(r"[^A-Za-z0-9=]+", "-", name)[-50:].strip("-")
    return f"{slug}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def read_listing(folder: Path) -> Listing | None:
    """The listing of the sweep in this folder, or None if it holds no sweep."""
    if not (path := folder / SWEEP).is_file():
        return None
    try:
        values = json.loads(read_text(path, 1_000_000))
        later = values["format"] > 1
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged ({one_line(error, 80)}). Delete it and run the sweep again."
        ) from None
    if later:
        raise InputError(f"{path} is from a later knowdo. Upgrade knowdo.")
    listing = validated(Listing, values, str(path))
    if len(listing.points) < 2 or any(
        Path(n).name != n for p in listing.points for n in (p.run, p.bare or "")
    ):
        raise InputError(f"{path} is damaged. Delete it and run the sweep again.")
    return listing


@dataclass(frozen=True)
class PointResult:
    """One probe's results at one value, with and without the remedies. An unfinished result is None."""

    point: SweepPoint
    findings: ProbeFindings | None
    bare: ProbeFindings | None
    gain: Difference | None

    def figure(self, name: str, bare: bool = False) -> Figure:
        """A metric at this value, which is empty if there is no result."""
        found = self.bare if bare else self.findings
        return (found and found.result.metrics.get(name)) or Figure(Estimate())

    @property
    def doubt(self) -> str:
        """Why these results cannot be trusted, or "" if they can."""
        for found in filter(None, (self.findings, self.bare)):
            if found.outcomes["ok"] < (1 - MAX_UNREAD) * sum(found.outcomes.values()):
                return f"Over {MAX_UNREAD:.0%} of the replies could not be read."
        return self.gain.doubt if self.gain else ""


@dataclass(frozen=True)
class ProbeCurve:
    """One probe's results at every value of the sweep."""

    probe: str
    results: Sequence[PointResult]

    @property
    def outcome(self) -> str:
        """The name of the probe's main metric."""
        return PROBES[self.probe].outcome

    @property
    def share(self) -> bool:
        """Whether that metric is a share."""
        return PROBES[self.probe].measures[self.outcome].is_proportion

    @property
    def remedied(self) -> bool:
        """Whether the gain from remedies was measured at any value."""
        return any(result.gain for result in self.results)

    @property
    def gains(self) -> list[Figure]:
        """The remedies' gain in the main metric at each value."""
        return [
            Figure(result.gain.gain if result.gain else Estimate(), share=self.share)
            for result in self.results
        ]

    @property
    def changes(self) -> dict[str, Figure]:
        """The change in each followed metric, from the first value to the last."""
        return self._changes(-1)

    def _changes(self, to: int) -> dict[str, Figure]:
        names = ("gap_net", self.outcome, *PROBES[self.probe].comparison.sweep_metrics)
        series = {name: [result.figure(name) for result in self.results] for name in names}
        return {
            name: Figure(
                weighted_sum({0: figures[0].estimate, 1: figures[to].estimate}, {0: -1, 1: 1}),
                share=figures[0].share,
            )
            for name, figures in (({"gain": self.gains} if self.remedied else {}) | series).items()
        }

    @property
    def verdict(self) -> Verdict:
        """Whether anything clearly changes from the first value to the last, or else to one in between."""
        first, last = self.results[0], self.results[-1]
        names = {"gain": f"the remedies' gain in {self.outcome}", "gap_net": "the net gap"}
        span, changes = f"From {first.point.value} to {last.point.value}", self.changes
        details = (
            *(f"{span}, {names.get(n, n)} changes by {one}." for n, one in changes.items() if one.interval),
            *(f"At {result.point.value}: {result.doubt}" for result in self.results if result.doubt),
        )
        if not all(result.findings and (result.bare or not result.point.bare) for result in self.results):
            return Verdict("inconclusive", "Unfinished: some values have no result yet.", details)
        if first.doubt or last.doubt:
            return Verdict(
                "inconclusive",
                "Too many replies could not be read to tell whether anything changes.",
                details,
            )
        for to, tests in ((-1, 1), *((at, len(self.results) - 1) for at in range(1, len(self.results) - 1))):
            known = {name: one.estimate for name, one in self._changes(to).items() if one.interval}
            corrected = {name: bonferroni_widen(one, tests * len(known)) for name, one in known.items()}
            moved = [
                f"{names.get(name, name)} {'rises' if one.above(0) else 'falls'}"
                for name, one in corrected.items()
                if one.above(0) or one.below(0)
            ]
            if moved and not self.results[to].doubt:
                headline = (
                    f"From {first.point.value} to {self.results[to].point.value}, {', and '.join(moved)}."
                )
                return Verdict("finding", headline, details)
        return Verdict("inconclusive", f"{span}, there is no clear change.", details)

    def summary(self) -> Json:
        """Its entry in `summary.json`."""

        def metrics(found: ProbeFindings | None) -> Json | None:
            return {name: one.summary() for name, one in found.result.metrics.items()} if found else None

        verdict = self.verdict
        points = [
            {
                "value": result.point.value,
                "run": result.point.run,
                **({} if result.point.bare is None else {"bare": result.point.bare}),
                "metrics": metrics(result.findings),
                "outcomes": result.findings and result.findings.outcomes,
                **({"bare_metrics": metrics(result.bare), "gain": gain.summary()} if self.remedied else {}),
            }
            for result, gain in zip(self.results, self.gains, strict=True)
        ]
        return {
            "verdict": {
                "status": verdict.status,
                "headline": verdict.headline,
                "details": list(verdict.details),
            },
            "metrics": {f"{name}_change": one.summary() for name, one in self.changes.items()},
            "points": points,
        }


@dataclass(frozen=True)
class Sweep:
    """A sweep's results."""

    listing: Listing
    title: str
    lines: Sequence[ProbeCurve]

    def summary(self) -> Json:
        """The contents of `summary.json`."""
        results = [result for line in self.lines for result in line.results]
        return {
            "format": FORMAT,
            "sweep": {"key": self.listing.key, "values": [point.value for point in self.listing.points]},
            "complete": bool(results) and all(s.findings and (s.bare or not s.point.bare) for s in results),
            "probes": {line.probe: line.summary() for line in self.lines},
        }


def load_sweep(folder: Path, listing: Listing) -> Sweep:
    """Read the results of the sweep in this folder, as far as they exist."""
    names = [name for point in listing.points for name in (point.run, point.bare) if name]
    runs = {name: found for name in dict.fromkeys(names) if (found := _stored_findings(folder / name))}
    probes = dict.fromkeys(probe.name for run in runs.values() for probe in run.probes)
    lines = [
        ProbeCurve(probe, [_point_result(folder, runs, point, probe) for point in listing.points])
        for probe in probes
    ]
    titles = {runs[point.run].title for point in listing.points if point.run in runs}
    return Sweep(
        listing, f"{titles.pop()} along {listing.key}" if len(titles) == 1 else f"Along {listing.key}", lines
    )


def _stored_findings(folder: Path) -> Findings | None:
    if not (folder / "run.db").is_file():
        return None
    with store.reading(folder) as db:
        return read_findings(db) if db.get("plan") else None


def _point_result(folder: Path, runs: Mapping[str, Findings], point: SweepPoint, probe: str) -> PointResult:
    own, bare = (
        next((one for one in runs[name].probes if one.name == probe and one.complete), None)
        if name in runs
        else None
        for name in (point.run, point.bare or "")
    )
    gain = None
    if own and bare and own.remedies:
        with suppress(Unfinished):
            arms = paired_arms([folder / str(point.bare), folder / point.run])[probe]
            if PROBES[probe].outcome in paired_metrics(arms):
                gain = difference_in(arms[0], arms[1], PROBES[probe].outcome)
    return PointResult(point, own, bare, gain)
