"""A sweep's points, the file that lists them, and its figures."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from knowdo.analysis.arms import Unfinished, paired
from knowdo.analysis.differences import Difference, differ, metrics_of
from knowdo.core.errors import InputError, one_line
from knowdo.core.results import Estimate, Figure, Verdict
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.data.files import read_text
from knowdo.models.secrets import redact
from knowdo.probes.registry import PROBES
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.runs import store
from knowdo.runs.options import Options, spec
from knowdo.runs.results import Findings, ProbeFindings, findings
from knowdo.runs.store import SWEEP
from knowdo.stats.effects import combined, widened


class Point(Settings):
    value: str
    run: str
    """Its folder, within the sweep's."""
    bare: str | None = None
    """With remedies, the folder of the same audit without them."""


class Listing(Settings):
    format: Literal[1] = 1
    key: str
    points: list[Point]


@dataclass(frozen=True)
class Swept:
    listing: Listing
    runs: dict[str, Options]
    """By folder."""


def swept(options: Options) -> Swept:
    assert options.sweep
    ((key, values),) = options.sweep.items()
    runs, points = {}, []
    for value in values:
        own, name = _at(options, key, value), _folder(key, value)
        bare = None
        if options.remedies:
            bare = name if own.remedies == options.remedies else "bare"
            runs[bare], name = own.model_copy(update={"remedies": []}), f"{name}+with"
        runs[name] = own
        points.append(Point(value=redact(value), run=name, bare=bare))
    return Swept(Listing(key=key, points=points), runs)


def _at(options: Options, key: str, value: str) -> Options:
    scope, _, name = key.partition(".")
    specs, changes = [spec(given) for given in options.remedies], dict[str, object]()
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


def _folder(key: str, value: str) -> str:
    """It does not depend on the other values, so a sweep can be extended."""
    name = redact(f"{key}={value}")
    if re.fullmatch(r"[a-z0-9_.=+-]{1,60}", name) and not name.endswith("."):
        return name
    slug = re.sub(r"[^A-Za-z0-9=]+", "-", name)[-50:].strip("-")
    return f"{slug}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"


def read_listing(folder: Path) -> Listing | None:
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


FORMAT = 1


@dataclass(frozen=True)
class Stop:
    """One probe at one value. What is not finished is None."""

    point: Point
    own: ProbeFindings | None
    bare: ProbeFindings | None
    gain: Difference | None

    def figure(self, name: str, bare: bool = False) -> Figure:
        found = self.bare if bare else self.own
        return (found and found.result.metrics.get(name)) or Figure(Estimate())

    @property
    def doubt(self) -> str:
        for found in filter(None, (self.own, self.bare)):
            if found.outcomes["ok"] < (1 - MOST_UNREAD) * sum(found.outcomes.values()):
                return f"Over {MOST_UNREAD:.0%} of the replies could not be read."
        return self.gain.doubt if self.gain else ""


@dataclass(frozen=True)
class Line:
    """One probe along the sweep."""

    probe: str
    stops: Sequence[Stop]

    @property
    def outcome(self) -> str:
        return PROBES[self.probe].outcome

    @property
    def share(self) -> bool:
        return PROBES[self.probe].measures[self.outcome].share

    @property
    def remedied(self) -> bool:
        return any(stop.gain for stop in self.stops)

    @property
    def gains(self) -> list[Figure]:
        return [Figure(stop.gain.gain if stop.gain else Estimate(), share=self.share) for stop in self.stops]

    @property
    def changes(self) -> dict[str, Figure]:
        """From the first value to the last."""
        return self._changes(-1)

    def _changes(self, to: int) -> dict[str, Figure]:
        names = ("gap_net", self.outcome, *PROBES[self.probe].watched)
        series = {name: [stop.figure(name) for stop in self.stops] for name in names}
        return {
            name: Figure(
                combined({0: own[0].estimate, 1: own[to].estimate}, {0: -1, 1: 1}), share=own[0].share
            )
            for name, own in (({"gain": self.gains} if self.remedied else {}) | series).items()
        }

    @property
    def verdict(self) -> Verdict:
        first, last = self.stops[0], self.stops[-1]
        names = {"gain": f"the remedies' gain in {self.outcome}", "gap_net": "the net gap"}
        span, changes = f"From {first.point.value} to {last.point.value}", self.changes
        details = (
            *(f"{span}, {names.get(n, n)} changes by {one}." for n, one in changes.items() if one.interval),
            *(f"At {stop.point.value}: {stop.doubt}" for stop in self.stops if stop.doubt),
        )
        if not all(stop.own and (stop.bare or not stop.point.bare) for stop in self.stops):
            return Verdict("inconclusive", "Unfinished: some values have no result yet.", details)
        if first.doubt or last.doubt:
            return Verdict(
                "inconclusive",
                "Too many replies could not be read to tell whether anything changes.",
                details,
            )
        for to, tests in ((-1, 1), *((at, len(self.stops) - 1) for at in range(1, len(self.stops) - 1))):
            known = {name: one.estimate for name, one in self._changes(to).items() if one.interval}
            joint = {name: widened(one, tests * len(known)) for name, one in known.items()}
            moved = [
                f"{names.get(name, name)} {'rises' if one.above(0) else 'falls'}"
                for name, one in joint.items()
                if one.above(0) or one.below(0)
            ]
            if moved and not self.stops[to].doubt:
                headline = (
                    f"From {first.point.value} to {self.stops[to].point.value}, {', and '.join(moved)}."
                )
                return Verdict("finding", headline, details)
        return Verdict("inconclusive", f"{span}, there is no clear change.", details)

    def summary(self) -> Json:
        def metrics(found: ProbeFindings | None) -> Json | None:
            return {name: one.summary() for name, one in found.result.metrics.items()} if found else None

        verdict = self.verdict
        points = [
            {
                "value": stop.point.value,
                "run": stop.point.run,
                **({} if stop.point.bare is None else {"bare": stop.point.bare}),
                "metrics": metrics(stop.own),
                "outcomes": stop.own and stop.own.outcomes,
                **({"bare_metrics": metrics(stop.bare), "gain": gain.summary()} if self.remedied else {}),
            }
            for stop, gain in zip(self.stops, self.gains, strict=True)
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
    listing: Listing
    title: str
    lines: Sequence[Line]

    def summary(self) -> Json:
        stops = [stop for line in self.lines for stop in line.stops]
        return {
            "format": FORMAT,
            "sweep": {"key": self.listing.key, "values": [point.value for point in self.listing.points]},
            "complete": bool(stops) and all(s.own and (s.bare or not s.point.bare) for s in stops),
            "probes": {line.probe: line.summary() for line in self.lines},
        }


def loaded(folder: Path, listing: Listing) -> Sweep:
    names = [name for point in listing.points for name in (point.run, point.bare) if name]
    runs = {name: found for name in dict.fromkeys(names) if (found := _stored(folder / name))}
    probes = dict.fromkeys(probe.name for run in runs.values() for probe in run.probes)
    lines = [Line(probe, [_stop(folder, runs, point, probe) for point in listing.points]) for probe in probes]
    titles = {runs[point.run].title for point in listing.points if point.run in runs}
    return Sweep(
        listing, f"{titles.pop()} along {listing.key}" if len(titles) == 1 else f"Along {listing.key}", lines
    )


def _stored(folder: Path) -> Findings | None:
    if not (folder / "run.db").is_file():
        return None
    with store.reading(folder) as db:
        return findings(db) if db.get("plan") else None


def _stop(folder: Path, runs: Mapping[str, Findings], point: Point, probe: str) -> Stop:
    own, bare = (
        next((one for one in runs[name].probes if one.name == probe and one.complete), None)
        if name in runs
        else None
        for name in (point.run, point.bare or "")
    )
    gain = None
    if own and bare and own.remedies:
        with suppress(Unfinished):
            arms = paired([folder / str(point.bare), folder / point.run])[probe]
            if PROBES[probe].outcome in metrics_of(arms):
                gain = differ(arms[0], arms[1], PROBES[probe].outcome)
    return Stop(point, own, bare, gain)
