"""Finds the rows of a decision table that only sum up others: totals, subtotals and averages.

A label proves nothing, since an option may be named "total". The row's figures have to bear it out, and
where they do so beyond doubt, the label may be in any language.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache

import numpy as np

from knowdo.data.tables.grid import total_word
from knowdo.data.tables.rows import Row
from knowdo.scans.metrics import Ints, Numbers
from knowdo.stats.intervals import Floats

_FOOTER = 8  # rows at the end of a table that may be a footer
_FEWEST, _FEWEST_WITHOUT_WORD = 2, 8  # rows that a total must cover, with and without a word such as "total"
_DIGIT = re.compile(r"\d")
_USUAL = 0.9


class TotalRows:
    """Finds the rows of totals in one table. It sees the rows as they are read, and decides at the end."""

    def __init__(self) -> None:
        self._rows_by_word: dict[str, list[int]] = defaultdict(list)
        self._word, self._count = lru_cache(4096)(total_word), 0

    def add(self, rows: Sequence[Row], actions: Sequence[object]) -> None:
        """Note the rows whose action, or else first filled cell, has a word such as "total"."""
        for at, (row, action) in enumerate(zip(rows, actions, strict=True), self._count):
            word = self._word(action) if type(action) is str else ""
            if not word and type(first := next(filter(None, row.cells.values()), None)) is str:
                # Ids and times are too many to look up, and in a row that has an action they are not labels.
                word = "" if action and _DIGIT.search(first) else self._word(first)
            if word:
                self._rows_by_word[word].append(at)
        self._count += len(rows)

    def mask(self, columns: Mapping[str, Numbers]) -> Numbers:
        """A mask of the rows that are totals."""
        table = _TotalsTest(columns, [np.array(rows) for rows in self._rows_by_word.values()])
        for _ in range(2):  # a total may add up only once the subtotals are out
            before = table.found.sum()
            for rows in table.suspects():
                if len(rows) and table.sums_up(rows):
                    table.found[rows] = True
            if table.found.sum() == before:
                break
        return table.found


class _TotalsTest:
    def __init__(self, columns: Mapping[str, Numbers], groups: Sequence[Ints]) -> None:
        self._action, self._reward, self._groups = columns["action"], columns["reward"], groups
        self.found, self._has_total_word = np.zeros((2, len(self._action)), bool)
        for rows in groups:
            self._has_total_word[rows] = True
        keys = columns["episode"] > 0, np.isfinite(columns["time"])
        self._keys = [has for has in keys if has.sum() >= _USUAL * max((~self._has_total_word).sum(), 1)]

    def suspects(self) -> Iterator[Ints]:
        """Groups of rows to test: first those that share a label, and then single rows at the
        table's ends.
        """
        count = len(self._action)
        ends = [0, *range(max(count - _FOOTER, 1), count)]
        labelled = (np.flatnonzero(self._action == code) for code in dict.fromkeys(self._action[ends]))
        for rows in (*self._groups, *labelled):
            if 1 < len(rows) <= count / 2:
                yield rows[~self.found[rows]]
        singles = {*ends, *(int(rows[0]) for rows in self._groups if len(rows) == 1)}
        yield from (np.array([at]) for at in sorted(singles) if not self.found[at])
        yield np.flatnonzero(self._has_total_word & (self._action == 0) & ~self.found)

    def sums_up(self, rows: Ints) -> bool:
        """Whether these rows are totals of others."""
        has_word = bool(self._has_total_word[rows].all())
        if has_word and (not self._action[rows].any() or any(not has[rows].any() for has in self._keys)):
            return True
        code = self._action[rows[0]]
        if not has_word and code and (self._action[~self.found] == code).sum() > len(rows):
            return False  # elsewhere its label is an option
        others = ~self.found & np.isfinite(self._reward)
        others[rows] = False
        plain = others & ~self._has_total_word
        above = others & (np.arange(len(others)) < rows[-1])
        if any(self._adds_up(rows, mask, has_word) for mask in (others, plain, above)):
            return True
        if len(rows) > 1:
            return False
        at = int(rows[0])
        if has_word:
            return self._stands_apart(at, self._reward[plain])
        return self._continues_footer(at, self._reward[above])

    def _adds_up(self, rows: Ints, others: Numbers, has_word: bool) -> bool:
        """Whether each is the sum, count or mean of its block or the table, and one is no plausible
        reward.
        """
        values, usual = self._reward[rows], self._reward[others]
        if not len(usual) or not np.isfinite(values).all():
            return False
        odd = (values % 1 != 0) & (has_word or not (usual % 1).any())
        large = np.abs(values) > np.abs(usual).max() * (1 if has_word else 2)
        if not (odd | large).any():
            return False
        edges = np.concatenate([[0], np.cumsum(others)[rows], [len(usual)]])
        running = np.concatenate([[0], np.cumsum(usual)])
        counts, sums, slack = np.diff(edges), np.diff(running[edges]), _rounding(values)
        slack = slack if has_word else np.minimum(slack, 0.005)
        blocks = [(counts[:-1], sums[:-1]), (np.array(len(usual)), running[-1])]
        blocks += [(counts[1:], sums[1:])] * (has_word or len(rows) > 1)  # each stands above its block
        for count, total in blocks:
            enough = np.all(count >= 1) and np.max(count) >= (_FEWEST if has_word else _FEWEST_WITHOUT_WORD)
            if enough and large.any() and ((np.abs(total - values) <= slack) | (count == values)).all():
                return True
            if enough and odd.any() and (np.abs(total / count - values) <= slack).all():
                return True
        return False

    def _stands_apart(self, at: int, usual: Floats) -> bool:
        """Whether the row has a unique label, is below all the choices, and has a blank or implausible
        figure.
        """
        if not (self._has_total_word | self.found)[at:].all() or (self._action == self._action[at]).sum() > 1:
            return False
        if self.found[at - 1] or self.found[at + 1 :].any():
            return True
        if not np.isfinite(value := self._reward[at]):
            return not self._keys and len(self._action) > _FEWEST
        return _is_implausible(value, usual)

    def _continues_footer(self, at: int, usual: Floats) -> bool:
        """Whether the row follows a total, has no choice after it, and has an implausible figure."""
        if not (at and self.found[at - 1]) or np.isin(self._action[at:], self._action[:at]).any():
            return False
        return bool(np.isfinite(self._reward[at])) and _is_implausible(self._reward[at], usual)


def _is_implausible(value: float, usual: Floats) -> bool:
    if len(usual) < _FEWEST:
        return False
    return bool(abs(value) > 2 * np.abs(usual).max() > 0 or (value % 1 and not (usual % 1).any()))


def _rounding(values: Floats) -> Floats:
    """How far each value may be from what it was rounded from. A whole number is taken to be exact."""
    places = (Decimal(str(value)).as_tuple().exponent for value in values.tolist())
    return np.where(values % 1, [0.5 * 10.0 ** int(place) for place in places], 0) + 1e-9 * (1 + abs(values))
