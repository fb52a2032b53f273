"""A summary's figures as rows."""

from collections.abc import Iterator
from typing import Any

from knowdo.core.types import Json

COLUMNS = ("probe", "of", "metric", "value", "low", "high", "n", "chance")
_SILENT = ("metrics", "differences", "points", "runs", "stacks")
_NAMES = ("run", "stack", "kind", "name", "value")


def rows(summary: Json) -> Iterator[tuple[Any, ...]]:
    """Every figure, wherever it stands. `of` is the way to it, and is empty for a probe's own metrics."""
    for probe, found in summary.get("probes", {}).items():
        yield from _rows(probe, found, ())
    yield from _rows("", {key: found for key, found in summary.items() if key != "probes"}, ())


def _rows(probe: str, found: Any, way: tuple[str, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(found, list):
        for at, one in enumerate(found):
            names = (one.get(key) for key in _NAMES) if isinstance(one, dict) else ()
            yield from _rows(probe, one, (*way, next((n for n in names if isinstance(n, str)), str(at))))
    elif isinstance(found, dict):
        if way and found.keys() >= {"value", "low", "high", "n"}:
            yield probe, "/".join(way[:-1]), way[-1], *(found.get(column) for column in COLUMNS[3:])
        for key, one in found.items():
            yield from _rows(probe, one, way if key in _SILENT else (*way, key))
