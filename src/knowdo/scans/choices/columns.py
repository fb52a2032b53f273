"""Which columns of a decision table play which role, and which rows only sum up others.

Rows of a decision table that sum up others: totals, subtotals and averages.

A label proves nothing, since an option may be named "total". The row's figures have to bear it out, and
where they do so beyond doubt, the label may be in any language.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache

import numpy as np

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.data.tables.grid import total_word
from knowdo.data.tables.rows import Row, Table, key
from knowdo.scans.metrics import Ints, Numbers
from knowdo.stats.intervals import Floats

Columns = Mapping[str, Sequence[str]]

SYNONYMS = {
    "action": ("choice", "arm", "option", "decision", "chosen", "action_id", "arm_id", "variant", "item_id"),
    "reward": ("rewards", "click", "clicked", "success", "converted", "payoff"),
    "episode": ("episode_id", "session", "session_id", "conversation_id", "run_id", "trace_id"),
    "task": ("task_id",),
    "time": ("timestamp", "datetime", "created_at", "ts", "date", "step", "turn", "t"),
    "context": ("segment",),
    "rationale": ("reasoning", "thought", "reason", "explanation"),
    "propensity": ("propensity_score", "pscore", "action_prob", "action_probability"),
    "options": ("available_actions", "legal_actions"),
    "model": ("model_name",),
}
COMPOUND = ("episode", "context")
"""Roles that several columns may fill together."""
_OPEN_BANDIT = {"itemid", "position", "propensityscore"}


def checked(given: Mapping[str, str | Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """The user's names by role. For a compound role, commas and plus signs part several."""
    roles = {key(role): role for role in (*SYNONYMS, "messages")}
    found: dict[str, tuple[str, ...]] = {}
    for written, names in given.items():
        if (role := roles.get(key(written))) is None:
            raise unknown_name("role", written, roles.values())
        listed = [names] if isinstance(names, str) else list(names)
        if role in COMPOUND:
            listed = [part for name in listed for part in name.replace("+", ",").split(",")]
        found[role] = (*found.get(role, ()), *(name.strip() for name in listed if name.strip()))
        if not found[role] or (len(found[role]) > 1 and role not in COMPOUND):
            raise InputError(f"--column {role} takes one name. Only {' and '.join(COMPOUND)} take several.")
    return found


def known(columns: Columns) -> frozenset[str]:
    names = (name for table in (SYNONYMS, columns) for names in table.values() for name in names)
    return frozenset(map(key, (*SYNONYMS, *names)))


def resolve(table: Table, columns: Columns) -> dict[str, tuple[str, ...]]:
    """The keys of each role's columns. A name that the user gave stands even if it has not shown up yet."""
    found = {role: _keys(table, names) for role, names in columns.items() if role in SYNONYMS}
    free = table.columns.keys() - {name for names in found.values() for name in names}
    for role in (role for role in SYNONYMS if role not in found):
        fitting = [role] if role in free else [key(name) for name in SYNONYMS[role] if key(name) in free]
        if len(fitting) > 1 and role in ("action", "reward", "propensity"):
            names = " or ".join(repr(table.columns[name]) for name in fitting)
            raise InputError(f"{table.origin}: {role} could be {names}. Choose with --column {role}=NAME.")
        if fitting:
            found[role] = (fitting[0],)
    if "context" not in found and free >= _OPEN_BANDIT:
        found["context"] = ("position",)  # its propensities are for one position each
    return found


def _keys(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    whole = key("".join(names))  # one column whose own name holds a comma
    parts = tuple(map(key, names))
    return (whole,) if whole in table.columns and not table.columns.keys() >= set(parts) else parts


def lacking(table: Table, columns: Columns) -> InputError | None:
    """What is wrong, once all the table's columns are known."""
    found = resolve(table, columns)
    listing = f"Its columns are: {one_line(', '.join(table.columns.values()), 200) or 'none'}."
    if "action" not in found:
        return InputError(
            f"{table.origin} has no action column. {listing} Name one with --column action=NAME."
        )
    for role in (role for role in columns if role in SYNONYMS):
        if not table.columns.keys() >= set(found[role]):
            return InputError(
                f"{table.origin} has no column {','.join(columns[role])!r} for {role}. {listing}"
            )
    return None


_FOOT = 8  # rows
_FEWEST, _FEWEST_UNWORDED = 2, 8  # rows that one sums up
_DIGIT = re.compile(r"\d")
_USUAL = 0.9


class Summaries:
    """Of one table. It hears the rows as they are read, and decides once the columns are whole."""

    def __init__(self) -> None:
        self._worded: dict[str, list[int]] = defaultdict(list)
        self._word, self._count = lru_cache(4096)(total_word), 0

    def add(self, rows: Sequence[Row], actions: Sequence[object]) -> None:
        """A label stands in the first filled cell, or in that of the action."""
        for at, (row, action) in enumerate(zip(rows, actions, strict=True), self._count):
            word = self._word(action) if type(action) is str else ""
            if not word and type(first := next(filter(None, row.cells.values()), None)) is str:
                # Ids and times are too many to search, and beside an action they are no label.
                word = "" if action and _DIGIT.search(first) else self._word(first)
            if word:
                self._worded[word].append(at)
        self._count += len(rows)

    def among(self, columns: Mapping[str, Numbers]) -> Numbers:
        """Whether each row is one."""
        table = _Table(columns, [np.array(rows) for rows in self._worded.values()])
        for _ in range(2):  # a total may add up only once the subtotals are out
            before = table.found.sum()
            for rows in table.suspects():
                if len(rows) and table.sums_up(rows):
                    table.found[rows] = True
            if table.found.sum() == before:
                break
        return table.found


class _Table:
    def __init__(self, columns: Mapping[str, Numbers], worded: Sequence[Ints]) -> None:
        self._action, self._reward, self._groups = columns["action"], columns["reward"], worded
        self.found, self._worded = np.zeros((2, len(self._action)), bool)
        for rows in worded:
            self._worded[rows] = True
        keys = columns["episode"] > 0, np.isfinite(columns["time"])
        self._keys = [has for has in keys if has.sum() >= _USUAL * max((~self._worded).sum(), 1)]

    def suspects(self) -> Iterator[Ints]:
        """Rows of one label together, and then each row at the table's ends."""
        count = len(self._action)
        ends = [0, *range(max(count - _FOOT, 1), count)]
        labelled = (np.flatnonzero(self._action == code) for code in dict.fromkeys(self._action[ends]))
        for rows in (*self._groups, *labelled):
            if 1 < len(rows) <= count / 2:
                yield rows[~self.found[rows]]
        singles = {*ends, *(int(rows[0]) for rows in self._groups if len(rows) == 1)}
        yield from (np.array([at]) for at in sorted(singles) if not self.found[at])
        yield np.flatnonzero(self._worded & (self._action == 0) & ~self.found)

    def sums_up(self, rows: Ints) -> bool:
        worded = bool(self._worded[rows].all())
        if worded and (not self._action[rows].any() or any(not has[rows].any() for has in self._keys)):
            return True
        code = self._action[rows[0]]
        if not worded and code and (self._action[~self.found] == code).sum() > len(rows):
            return False  # elsewhere its label is an option
        others = ~self.found & np.isfinite(self._reward)
        others[rows] = False
        plain = others & ~self._worded
        above = others & (np.arange(len(others)) < rows[-1])
        if any(self._adds_up(rows, among, worded) for among in (others, plain, above)):
            return True
        if len(rows) > 1:
            return False
        at = int(rows[0])
        if worded:
            return self._stands_apart(at, self._reward[plain])
        return self._goes_on_a_footer(at, self._reward[above])

    def _adds_up(self, rows: Ints, others: Numbers, worded: bool) -> bool:
        """Each is the sum, count or mean of its block or the table, and one could be no single reward."""
        values, usual = self._reward[rows], self._reward[others]
        if not len(usual) or not np.isfinite(values).all():
            return False
        odd = (values % 1 != 0) & (worded or not (usual % 1).any())
        large = np.abs(values) > np.abs(usual).max() * (1 if worded else 2)
        if not (odd | large).any():
            return False
        edges = np.concatenate([[0], np.cumsum(others)[rows], [len(usual)]])
        running = np.concatenate([[0], np.cumsum(usual)])
        counts, sums, slack = np.diff(edges), np.diff(running[edges]), _rounding(values)
        slack = slack if worded else np.minimum(slack, 0.005)
        blocks = [(counts[:-1], sums[:-1]), (np.array(len(usual)), running[-1])]
        blocks += [(counts[1:], sums[1:])] * (worded or len(rows) > 1)  # each stands above its block
        for count, total in blocks:
            enough = np.all(count >= 1) and np.max(count) >= (_FEWEST if worded else _FEWEST_UNWORDED)
            if enough and large.any() and ((np.abs(total - values) <= slack) | (count == values)).all():
                return True
            if enough and odd.any() and (np.abs(total / count - values) <= slack).all():
                return True
        return False

    def _stands_apart(self, at: int, usual: Floats) -> bool:
        """A label that occurs once, below all the choices, with a figure that is blank or out of place."""
        if not (self._worded | self.found)[at:].all() or (self._action == self._action[at]).sum() > 1:
            return False
        if self.found[at - 1] or self.found[at + 1 :].any():
            return True
        if not np.isfinite(value := self._reward[at]):
            return not self._keys and len(self._action) > _FEWEST
        return _out_of_place(value, usual)

    def _goes_on_a_footer(self, at: int, usual: Floats) -> bool:
        """It follows a summary, no choice follows it, and its figure is out of place."""
        if not (at and self.found[at - 1]) or np.isin(self._action[at:], self._action[:at]).any():
            return False
        return bool(np.isfinite(self._reward[at])) and _out_of_place(self._reward[at], usual)


def _out_of_place(value: float, usual: Floats) -> bool:
    if len(usual) < _FEWEST:
        return False
    return bool(abs(value) > 2 * np.abs(usual).max() > 0 or (value % 1 and not (usual % 1).any()))


def _rounding(values: Floats) -> Floats:
    """How far each may be from what it was rounded from. A whole number is taken to be exact."""
    places = (Decimal(str(value)).as_tuple().exponent for value in values.tolist())
    return np.where(values % 1, [0.5 * 10.0 ** int(place) for place in places], 0) + 1e-9 * (1 + abs(values))
