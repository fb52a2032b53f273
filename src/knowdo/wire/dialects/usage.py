"""Adding up usage in a provider's own shape, whatever fields it has."""

from copy import deepcopy
from typing import Any

from knowdo.core.calls import Json


def summed(first: Json, second: Json) -> Json:
    """Numbers add at any depth. What `first` lacks or has as null comes from `second`; the rest stays."""
    return {**first, **{name: _sum(first.get(name), value) for name, value in second.items()}}


def add_to(holder: Any, extra: Json) -> bool:
    """Adds to the `usage` in `holder`, if it has one."""
    if not isinstance(holder, dict) or not isinstance(holder.get("usage"), dict):
        return False
    holder["usage"] = summed(holder["usage"], extra)
    return True


def _sum(own: Any, extra: Any) -> Any:
    if own is None:
        return deepcopy(extra)
    if isinstance(own, dict) and isinstance(extra, dict):
        return summed(own, extra)
    return own + extra if type(own) in (int, float) and type(extra) in (int, float) else own
