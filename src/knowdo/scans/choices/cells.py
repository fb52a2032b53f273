"""Whole columns of cells as numbers, times or labels. Plain cells are read in bulk."""

import json
import math
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from knowdo.files.tables import cells, numbers
from knowdo.files.tables.rows import CLASH, Origin, Row
from knowdo.scans.choices import times
from knowdo.scans.logs.values import outcome
from knowdo.scans.tally import Coder, Ints
from knowdo.stats.intervals import Floats

UNREAD = math.inf
"""Stands for a cell that holds something else. A blank one is NaN."""

Reader = Callable[[Row, Any], float]


class Values:
    """One column of one table. Odd cells wait until the whole column shows how they are meant."""

    def __init__(self, role: str, origin: Origin) -> None:
        self._role, self._origin = role, origin
        self._parts: list[Floats | list[Any]] = []
        self.odd: dict[int, Any] = {}
        """After `read`, the cells that could not be read, by index."""

    def add(self, chunk: list[Any]) -> None:
        plain = _plain(chunk, self._origin)
        if plain is None and self._role == "time":
            plain = times.iso(chunk)
        self._parts.append([*map(_hashable, chunk)] if plain is None else plain)

    def read(self, lines: Ints) -> Floats:
        distinct = dict.fromkeys(cell for part in self._parts if isinstance(part, list) for cell in part)
        filled = [cell for cell in distinct if not cells.absent(cell)]
        reader = times.reader(filled) if self._role == "time" else _number_reader(filled, self._role)
        found = dict.fromkeys(distinct.keys() - filled, math.nan)
        values, start = np.empty(len(lines)), 0
        for part in self._parts:
            if isinstance(part, list):
                for at, cell in enumerate(part, start):
                    if cell not in found:
                        found[cell] = reader(Row(self._origin, int(lines[at]), {}), cell)
            read = np.array([found[cell] for cell in part]) if isinstance(part, list) else part
            values[start : start + len(part)] = read
            self.odd |= {start + at: part[at] for at in np.flatnonzero(np.abs(read) > 1e100).tolist()}
            start += len(part)
        return values


def _plain(chunk: list[Any], origin: Origin) -> Floats | None:
    if origin.separator == ";" and any("." in cell for cell in chunk if cell):
        return None  # 1.234 may be a thousand here
    with suppress(ValueError, TypeError, OverflowError):
        found = np.array([None if cell == "" else cell for cell in chunk] if "" in chunk else chunk, float)
        return found if found.ndim == 1 else None
    return None


def _hashable(cell: Any) -> Any:
    if cell is CLASH:
        return "two columns of one name"
    return json.dumps(cell, sort_keys=True) if isinstance(cell, dict | list) else cell


def _number_reader(filled: Sequence[Any], role: str) -> Reader:
    mark = numbers.decimal_mark(filled)

    def read(row: Row, cell: Any) -> float:
        # A propensity is never in the thousands, so its one mark is the decimal one.
        value = numbers.number(row, cell, "," if role == "propensity" and "," in str(cell) else mark, role)
        if value is not None:
            return value / 100 if "%" in str(cell) else value
        return UNREAD if (value := outcome(cells.as_text(cell))) is None else value

    return read


class Labeller:
    """Numbers a column's cells. With `loose`, spellings that differ in case or spacing are one."""

    def __init__(self, loose: bool, most: int = 2**31) -> None:
        self._loose, self._seen, self._coder = loose, dict[Any, int](), Coder(most)
        self.names = [""]

    def codes(self, chunk: Sequence[Any]) -> Ints:
        try:
            distinct = dict.fromkeys(chunk)
        except TypeError:
            distinct = dict.fromkeys(chunk := [*map(_hashable, chunk)])
        if len(self._seen) > 100_000:
            self._seen.clear()
        for cell in distinct:
            if cell not in self._seen:
                self._seen[cell] = self.code(label(cell))
        return np.fromiter(map(self._seen.__getitem__, chunk), np.int32, len(chunk))

    def code(self, name: str) -> int:
        code = self._coder[_folded(name) if self._loose else name]
        if code == len(self.names):
            self.names.append(name if code <= self._coder.most else "(others)")
        return code


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".") or name


def label(cell: Any) -> str:
    text = cells.as_text(None if cell is CLASH else _hashable(cell))
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text  # as data frames write ids
