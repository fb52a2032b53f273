"""Flattens a summary into rows, one for each figure, for a data frame."""

from collections.abc import Iterator
from typing import Any

from knowdo.core.types import Json

COLUMNS = ("probe", "of", "metric", "value", "low", "high", "n", "chance")
_UNNAMED_KEYS = ("metrics", "differences", "points", "runs", "stacks")
"""Keys that are left out of a path."""
_NAME_KEYS = ("run", "stack", "kind", "name", "value")
"""Keys that name an element of a list."""


def rows(summary: Json) -> Iterator[tuple[Any, ...]]:
    """A row for each figure at any depth.

    `of` is the path to it, which is empty for a probe's own metrics.
    """
    for probe, found in summary.get("probes", {}).items():
        yield from _rows(probe, found, ())
    yield from _rows("", {key: found for key, found in summary.items() if key != "probes"}, ())


def _rows(probe: str, found: Any, path: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(found, list):
        for at, child in enumerate(found):
            names = (child.get(key) for key in _NAME_KEYS) if isinstance(child, dict) else ()
            yield from _rows(probe, child, (*path, next((n for n in names if isinstance(n, str)), str(at))))
    elif isinstance(found, dict):
        if path and found.keys() >= {"value", "low", "high", "n"}:
            yield probe, "/".join(path[:-1]), path[-1], *(found.get(column) for column in COLUMNS[3:])
        for key, child in found.items():
            yield from _rows(probe, child, path if key in _UNNAMED_KEYS else (*path, key))
