"""Reading what a model knows from its scores, where its yes-or-no answers are merely biased.

A small model may answer Yes to everything and still give Yes a higher probability where Yes is right. Its
answers are then read again, with the threshold moved until Yes is as common as it should be. This uses the
share of questions whose answer is Yes and no single question's label, so it cannot make up knowledge.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from knowdo.core.agent import Decision

_TINY = 1e-300
_FEWEST = 12  # answers; with fewer, a bias cannot be told from the luck of the draw
_MOST_UNSCORED = 0.1


@dataclass(frozen=True)
class Calibration:
    """The threshold for one wording of a question."""

    wording: str
    threshold: float
    sameness: float
    """The share of its answers that were the model's usual one."""

    def read(self, stated: bool | None, score: float | None) -> bool | None:
        """The calibrated answer. One with no score stays as it was stated."""
        return stated if stated is None or score is None else score > self.threshold

    @property
    def sentence(self) -> str:
        """What the report says about it."""
        return (
            f"In the {self.wording} wording it gave the same answer {self.sameness:.0%} of the time, so its "
            "knowing was measured by scored, calibrated answers, which can differ from those that it stated."
        )


def log_odds(word: str, decision: Decision) -> float | None:
    """How much likelier the model found this answer than the other; None if it gave no probabilities."""
    if not decision.probabilities:
        return None
    others = sum(share for answer, share in decision.probabilities.items() if answer != word)
    return math.log(max(decision.probabilities.get(word, 0.0), _TINY)) - math.log(max(others, _TINY))


def calibrate(wording: str, answers: Sequence[tuple[bool | None, float | None, bool]]) -> Calibration | None:
    """A calibration from rows of (stated answer, its log-odds, right answer), or None if none is called for.

    One is called for where the model gives an answer less than half as often as that answer is right,
    and its scores can mend that.
    """
    read = [(stated, score, right) for stated, score, right in answers if stated is not None]
    scores = sorted((score for _, score, _ in read if score is not None), reverse=True)
    if len(read) < _FEWEST or len(scores) < (1 - _MOST_UNSCORED) * len(read):
        return None
    wanted = sum(right for *_, right in read) / len(read)
    given = sum(stated for stated, *_ in read) / len(read)
    if not _is_biased(given, wanted):
        return None
    threshold = scores[min(round(wanted * len(scores)), len(scores) - 1)]
    if _is_biased(sum(score > threshold for score in scores) / len(scores), wanted):
        return None  # most of its scores are equal
    return Calibration(wording, threshold, max(given, 1 - given))


def _is_biased(given: float, wanted: float) -> bool:
    return given < wanted / 2 or 1 - given < (1 - wanted) / 2
