"""How old rewards give way to new ones."""

import math

from knowdo.core.history import Spread

_RECENT, _FEWEST = 20, 8
_ERRORS = 3.0
"""Standard errors by which an option's latest rewards must differ from all of them."""


def with_reward(overall: Spread, recent: Spread, reward: float) -> tuple[Spread, Spread]:
    """An option's rewards, and its latest. Once the two disagree, only the latest count."""
    one = Spread(1, reward)
    if recent.count >= _RECENT:
        recent = Spread(_RECENT - 1, recent.mean, recent.scatter * (_RECENT - 1) / recent.count)
    overall, recent = overall.joined(one), recent.joined(one)
    return recent if _changed(overall, recent) else overall, recent


def _changed(overall: Spread, recent: Spread) -> bool:
    """The larger variance is taken, so that a few rare rewards close together are no change."""
    if recent.count < _FEWEST or overall.count < 2 * _RECENT:
        return False
    variance = max(overall.scatter / overall.count, recent.scatter / recent.count)
    far = abs(recent.mean - overall.mean) > _ERRORS * math.sqrt(variance / recent.count)
    return far and not math.isclose(recent.mean, overall.mean)
