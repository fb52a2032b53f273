"""Money, from the prices that the user gives."""

import math
from collections.abc import Iterable, Mapping, Sequence

from knowdo.analysis.arms import Spending
from knowdo.core.calls import Json
from knowdo.core.errors import InputError, one_line, unknown
from knowdo.core.results import tidy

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
            raise unknown("model in --price", model, known)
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
