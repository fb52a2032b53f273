"""Comparing runs with a baseline, with intervals that hold for all the differences at once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from knowdo.analysis.arms import UNREAD, Arm, Spending, paired, unshared
from knowdo.analysis.differences import Difference, compared, differ, metrics_of
from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.results import tidy
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.runs import store
from knowdo.runs.resume import outdated

Prices = Mapping[str, tuple[float, float]]
"""Of a million input and a million output tokens, by model. Under "" is that of any other model."""


def prices(given: str | Sequence[str] | None, models: Iterable[str]) -> Prices:
    found, known = {}, set(models)
    for text in [given] if isinstance(given, str) else given or ():
        model, _, pair = (part.strip() for part in str(text).rpartition("="))
        try:
            read, written = (float(number.strip().lstrip("$")) for number in pair.split(","))
            if not all(0 <= price < math.inf for price in (read, written)):
                raise ValueError
        except ValueError:
            raise InputError(
                f"Cannot read --price {one_line(text, 80)!r}. Write IN,OUT or MODEL=IN,OUT, such as 0.15,0.6."
            ) from None
        if model and model not in known:
            raise unknown_name("model in --price", model, known)
        found[model] = read, written
    return found


def money(spending: Spending, prices: Prices) -> float | None:
    """None unless every model that was called has a price. Cached input is priced like any other."""
    total = 0.0
    for model, (read, written) in spending.tokens.items():
        if (price := prices.get(model, prices.get(""))) is None:
            return None
        total += (read * price[0] + written * price[1]) / 1e6
    return total if prices else None


def cost_summary(spending: Spending, prices: Prices) -> Json:
    return {
        "calls": tidy(spending.calls),
        "input_tokens": tidy(sum(read for read, _ in spending.tokens.values())),
        "output_tokens": tidy(sum(written for _, written in spending.tokens.values())),
        "estimated": spending.estimated,
        "seconds": round(spending.seconds, 3),
        "money": tidy(money(spending, prices)),
    }


FORMAT = 1


@dataclass(frozen=True)
class Side:
    arm: Arm
    differences: tuple[Difference, ...]
    """From the baseline, which itself has none."""

    def summary(self, prices: Prices) -> Json:
        own = self.arm.own_share
        return {
            "model": self.arm.plan["model"],
            "remedies": self.arm.plan.get("remedies") or {},
            "differences": {difference.metric: difference.summary() for difference in self.differences},
            "own_share": own and own.summary(),
            "cost": cost_summary(self.arm.spending, prices),
        }


@dataclass(frozen=True)
class Comparison:
    probes: Mapping[str, Sequence[Side]]
    """The baseline is first."""
    comparisons: int
    prices: Prices
    left_out: Mapping[str, str]
    """The probes that could not be compared, and why."""
    outdated: Mapping[str, str]
    """The runs whose agent has changed since, and how that is known."""

    def summary(self) -> Json:
        return {
            "format": FORMAT,
            "comparisons": self.comparisons,
            "left_out": dict(self.left_out),
            "outdated": dict(self.outdated),
            "probes": {
                probe: {
                    "samples": len(sides[0].arm.units),
                    "runs": [{"run": side.arm.name, **side.summary(self.prices)} for side in sides],
                }
                for probe, sides in self.probes.items()
            },
        }


def compare(folders: Sequence[Path], wanted: Sequence[str], priced: str | Sequence[str] | None) -> Comparison:
    arms = paired(folders)
    read = {probe: own for probe, own in arms.items() if metrics_of(own)}
    known = [(probe, metric) for probe, own in read.items() for metric in compared(own)]
    left_out = {probe: "No reply in it could be read." for probe in arms if probe not in read} | {
        probe: f"It is missing from {' and '.join(map(str, lacking))}."
        for probe, lacking in unshared(folders).items()
    }
    if not known:
        raise InputError("No reply in these runs could be read, so there is nothing to compare.")
    if wanted:  # one that is named is shown even where the runs are equal in it
        rest = ((p, m) for p, own in read.items() for m in PROBES[p].unpaired if m in own[0].figures)
        known = list(dict.fromkeys([*known, *rest, *((probe, UNREAD) for probe in read)]))
    for name in wanted:
        if not any(name in (metric, f"{probe}.{metric}") for probe, metric in known):
            raise unknown_name("metric", name, map(".".join, known))
    chosen = [(p, metric) for p, metric in known if not wanted or {metric, f"{p}.{metric}"} & set(wanted)]
    count = len(chosen) * (len(folders) - 1)
    probes = {}
    for probe, (base, *others) in arms.items():
        if metrics := [metric for own, metric in chosen if own == probe]:
            sides = [Side(other, tuple(differ(base, other, m, count) for m in metrics)) for other in others]
            probes[probe] = [Side(base, ()), *sides]
    models = {m for own in arms.values() for one in own for m in (one.plan["model"], *one.spending.tokens)}
    return Comparison(probes, count, prices(priced, models), {} if wanted else left_out, _outdated(folders))


def _outdated(folders: Sequence[Path]) -> dict[str, str]:
    found = {}
    for folder in folders:
        with store.reading(folder) as db:
            if why := outdated(db):
                found[str(folder)] = why
    return found
