"""Where the rewards of a history changed, so that what an option paid before says nothing of it now."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from knowdo.scans.choices.histories import Histories
from knowdo.scans.choices.log import Log
from knowdo.scans.tally import Ints, Numbers
from knowdo.stats.intervals import Floats

_YES_OR_NO, _AMOUNTS = 9.0, 12.0
"""Twice the log likelihood ratio that shows a change. It is lenient: a change mostly spares an agent."""
_BEFORE = 3  # rewards
_MOST = 8  # changes in a history


@dataclass(frozen=True)
class Changes:
    """By history."""

    start: Ints
    """The step from which its rewards were steady."""
    fallen: Ints
    """The option whose fall was the last change, or 0."""


def is_binary(log: Log) -> bool:
    return bool(np.isin(log.reward[~np.isnan(log.reward)], (0, 1)).all())


def changes(log: Log, found: Histories) -> Changes:
    """Binary segmentation of each option's own rewards, which goes on only in the later part."""
    start, fallen = np.zeros((2, len(found.sizes)), np.int64)
    rows, binary = found.order[~np.isnan(log.reward[found.order])], is_binary(log)
    cells = found.of * len(log.action.names) + log.action.codes
    rows = rows[np.argsort(cells[rows], kind="stable")]
    for _ in range(_MOST):
        if not len(rows):
            break
        at, fell = _splits(log.reward[rows], cells[rows], binary)
        order = np.argsort(found.step[rows[at]], kind="stable")  # the latest of a history is written last
        turns = rows[at[order]]
        start[found.of[turns]] = found.step[turns]
        fallen[found.of[turns]] = log.action.codes[turns] * fell[order]
        rows = rows[np.isin(found.of[rows], found.of[turns]) & (found.step[rows] >= start[found.of[rows]])]
    return Changes(start, fallen)


def _splits(rewards: Floats, cells: Ints, binary: bool) -> tuple[Ints, Numbers]:
    """For each cell whose mean changes, the first reward after the change, and whether it fell."""
    firsts = np.flatnonzero(np.diff(cells, prepend=-1))
    sizes = np.diff(firsts, append=len(cells))
    of = np.repeat(np.arange(len(firsts)), sizes)
    running = np.cumsum(rewards) - rewards
    n, total = sizes[of], np.add.reduceat(rewards, firsts)[of]
    before, early = np.arange(len(cells)) - firsts[of], running - running[firsts][of]
    drop = early / np.maximum(before, 1) - (total - early) / (n - before)
    if binary:
        score = 2 * (_fit(early, before) + _fit(total - early, n - before) - _fit(total, n)) / _YES_OR_NO
    else:
        # Successive differences give the noise, whatever the mean does meanwhile.
        squares = np.add.reduceat(np.diff(rewards, prepend=0) ** 2 / 2 * (before > 0), firsts)
        pooled = squares.sum() / max(len(cells) - len(firsts), 1)
        variance = np.maximum(squares / np.maximum(sizes - 1, 1), pooled)[of] + 1e-12
        score = drop**2 * before * (n - before) / n / variance / _AMOUNTS
    score[before < _BEFORE] = 0
    at = np.flatnonzero((score > 1) & (score == np.maximum.reduceat(score, firsts)[of]))
    return at, drop[at] > 0


def _fit(wins: Floats, count: Ints) -> Floats:
    rate = wins / np.maximum(count, 1)
    return np.asarray(special.xlogy(wins, rate) + special.xlogy(count - wins, 1 - rate))
