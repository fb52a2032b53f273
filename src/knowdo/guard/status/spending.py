"""What an episode takes, guarded and in the hold-out. A remedy can change how many requests that is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from knowdo.core.results import Estimate
from knowdo.guard.status.trial import Contrast, Sides, contrast
from knowdo.guard.status.window import Mask, Window
from knowdo.probes.verdicts import MOST_UNREAD
from knowdo.stats.intervals import TAIL, Bounds, Floats

_UNEVEN = 0.01  # by which the sides' shares without usage must surely differ to matter


@dataclass(frozen=True)
class Spending:
    costs: Mapping[str, Contrast]
    """Of an episode: `tool_calls`, `calls`, `tokens`, `seconds` and `money`."""
    sure: Mapping[str, int]
    """The signs of the differences that hold when all are tried together."""
    added: Mapping[str, Estimate]
    """The `calls` and `tokens` of an episode that went on replies that the client did not get."""
    unmetered: Contrast
    comparable: bool
    """Enough usage is known, and evenly enough, to compare tokens and money."""
    length: Contrast
    """Requests in an episode."""


def spending(window: Window, compared: Sides, price: tuple[float, float] | None) -> Spending:
    numbers, ended = window.numbers, compared.only(window.ended)
    read, written = numbers["input_tokens"], numbers["output_tokens"]
    columns = {
        "tool_calls": numbers["tool_calls"],
        "calls": numbers["calls"],
        "tokens": read + written,
        "seconds": numbers["seconds"],
        "money": (read * price[0] + written * price[1]) / 1e6 if price else np.full(len(window), np.nan),
    }
    columns = {name: window.summed(values, ended.either) for name, values in columns.items()}
    unknown = window.summed(np.isnan(read + written), ended.either)
    unmetered = contrast(window, ended, np.minimum(unknown, 1))
    uneven = unmetered.difference.above(_UNEVEN) or unmetered.difference.below(-_UNEVEN)
    comparable = not uneven and max(unmetered.guarded.value or 0, unmetered.holdout.value or 0) <= MOST_UNREAD
    costs, sure = {}, {}
    for name, values in columns.items():
        bounds = _bounds(values, ended.either)
        costs[name] = contrast(window, ended, values, bounds)
        if name in ("tokens", "money") and not comparable:
            costs[name] = replace(costs[name], difference=Estimate())
        elif costs[name].sign and (sign := contrast(window, ended, values, bounds, TAIL / len(columns)).sign):
            sure[name] = sign
    extra = {name: window.summed(numbers[f"added_{name}"], ended.guarded) for name in ("calls", "tokens")}
    added = {
        name: window.mean(own, ended.guarded, _bounds(own, ended.guarded)) for name, own in extra.items()
    }
    return Spending(costs, sure, added, unmetered, comparable, _length(window, compared))


def _length(window: Window, compared: Sides) -> Contrast:
    lengths = window.summed(np.ones(len(window)), compared.either & window.names["episode"].given)
    return contrast(window, compared, lengths, _bounds(lengths, compared.either))


def _bounds(values: Floats, among: Mask) -> Bounds:
    return 0.0, float(np.nanmax(values[among], initial=0.0)) or 1.0
