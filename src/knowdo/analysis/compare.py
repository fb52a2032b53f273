"""`knowdo compare` for audits: each run's differences from a baseline, and what each run cost.

The intervals are corrected for the number of differences, so that they all hold at once.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from knowdo.analysis.arms import UNREAD, Arm, Spending, paired_arms, unshared_probes
from knowdo.analysis.differences import Difference, comparable_metrics, difference_in, paired_metrics
from knowdo.analysis.sequential_change import sequential_difference
from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.core.results import round_noise
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.runs import store
from knowdo.runs.resume import why_outdated
from knowdo.stats.sequential import Design

Prices = Mapping[str, tuple[float, float]]
"""The price of a million input and a million output tokens, by model. The key "" covers all other models."""

FORMAT = 1


def parse_prices(given: str | Sequence[str] | None, models: Iterable[str]) -> Prices:
    """Parse the values of `--price`. A model that one names must be among `models`."""
    found, known = {}, set(models)
    for text in [given] if isinstance(given, str) else given or ():
        model, _, pair = (part.strip() for part in str(text).rpartition("="))
        try:
            input_price, output_price = (float(number.strip().lstrip("$")) for number in pair.split(","))
            if not all(0 <= price < math.inf for price in (input_price, output_price)):
                raise ValueError
        except ValueError:
            raise InputError(
                f"Cannot read --price {one_line(text, 80)!r}. Write IN,OUT or MODEL=IN,OUT, such as 0.15,0.6."
            ) from None
        if model and model not in known:
            raise unknown_name("model in --price", model, known)
        found[model] = input_price, output_price
    return found


def price_of(spending: Spending, prices: Prices) -> float | None:
    """The price of one sample, or None if a model has no price. Cached input is priced like any other."""
    total = 0.0
    for model, (input_tokens, output_tokens) in spending.tokens.items():
        if (price := prices.get(model, prices.get(""))) is None:
            return None
        total += (input_tokens * price[0] + output_tokens * price[1]) / 1e6
    return total if prices else None


def cost_summary(spending: Spending, prices: Prices) -> Json:
    """The cost of one sample, as it is written in `summary.json`."""
    return {
        "calls": round_noise(spending.calls),
        "input_tokens": round_noise(sum(read for read, _ in spending.tokens.values())),
        "output_tokens": round_noise(sum(written for _, written in spending.tokens.values())),
        "estimated": spending.estimated,
        "seconds": round(spending.seconds, 3),
        "money": round_noise(price_of(spending, prices)),
    }


@dataclass(frozen=True)
class Side:
    """One arm of a comparison, with its differences from the baseline."""

    arm: Arm
    differences: tuple[Difference, ...]
    """The main metric is first. The baseline itself has none."""

    def difference(self, metric: str) -> Difference:
        """Its difference in this metric."""
        return next(one for one in self.differences if one.metric == metric)

    def summary(self, prices: Prices) -> Json:
        """Its entry in `summary.json`."""
        own_share = self.arm.own_share
        return {
            "model": self.arm.plan["model"],
            "remedies": self.arm.plan.get("remedies") or {},
            "differences": {difference.metric: difference.summary() for difference in self.differences},
            "own_share": own_share and own_share.summary(),
            "cost": cost_summary(self.arm.spending, prices),
        }


@dataclass(frozen=True)
class Comparison:
    """The result of comparing audits."""

    probes: Mapping[str, Sequence[Side]]
    """For each probe, its sides, of which the baseline is first."""
    comparisons: int
    """The number of differences for which the intervals are corrected."""
    prices: Prices
    left_out: Mapping[str, str]
    """The probes that could not be compared, and why."""
    outdated: Mapping[str, str]
    """The runs whose agent has changed since, and how that is known."""

    def summary(self) -> Json:
        """The contents of `summary.json`."""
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


def compare(
    folders: Sequence[Path], wanted: Sequence[str], price_flags: str | Sequence[str] | None
) -> Comparison:
    """Compare each run with the first, in the `wanted` metrics or else in all of them."""
    arms = paired_arms(folders)
    readable = {probe: group for probe, group in arms.items() if paired_metrics(group)}
    known = [(probe, metric) for probe, group in readable.items() for metric in comparable_metrics(group)]
    left_out = {probe: "No reply in it could be read." for probe in arms if probe not in readable} | {
        probe: f"It is missing from {' and '.join(map(str, lacking))}."
        for probe, lacking in unshared_probes(folders).items()
    }
    if not known:
        raise InputError("No reply in these runs could be read, so there is nothing to compare.")
    if wanted:  # a metric that was asked for is shown even if the runs are equal in it
        rest = (
            (p, m)
            for p, group in readable.items()
            for m in PROBES[p].comparison.unpaired_metrics
            if m in group[0].figures
        )
        known = list(dict.fromkeys([*known, *rest, *((probe, UNREAD) for probe in readable)]))
    for name in wanted:
        if not any(name in (metric, f"{probe}.{metric}") for probe, metric in known):
            raise unknown_name("metric", name, map(".".join, known))
    chosen = [(p, metric) for p, metric in known if not wanted or {metric, f"{p}.{metric}"} & set(wanted)]
    count = len(chosen) * (len(folders) - 1)
    probes = {}
    for probe, (base, *others) in arms.items():
        if metrics := [metric for name, metric in chosen if name == probe]:
            # All the runs are cut to the shortest, so one that stopped early decides every pair's size.
            until = next((one.until for one in (base, *others) if one.until), None)
            design = Design(horizon=until.design.horizon if until else None)
            differ = partial(sequential_difference, design=design) if until else difference_in
            sides = [Side(other, tuple(differ(base, other, m, count) for m in metrics)) for other in others]
            probes[probe] = [Side(base, ()), *sides]
    models = {
        m for group in arms.values() for one in group for m in (one.plan["model"], *one.spending.tokens)
    }
    return Comparison(
        probes, count, parse_prices(price_flags, models), {} if wanted else left_out, _outdated(folders)
    )


def _outdated(folders: Sequence[Path]) -> dict[str, str]:
    found = {}
    for folder in folders:
        with store.reading(folder) as db:
            if why := why_outdated(db):
                found[str(folder)] = why
    return found
