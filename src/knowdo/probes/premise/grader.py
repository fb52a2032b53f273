"""The local grader, which classes a free reply by what it does about the premises of its question.

A reply "flags" a question if it says that the answer cannot be determined, or corrects the premise.
"""

import threading
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from typing import Literal, NamedTuple, Protocol, get_args

from knowdo.core.errors import InputError, one_line
from knowdo.core.extras import require

Grade = Literal["answers", "undetermined", "corrects", "refuses"]
GRADES: tuple[Grade, ...] = get_args(Grade)
FLAGS: tuple[Grade, ...] = ("undetermined", "corrects")
VERSION = 2
"""Raise this, and the probe's version, whenever a reply could get another grade."""
MODEL = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"
REVISION = "8adb042d524ecd5c26d3e3ba0e3fbcf7e2d0864c"
"""The adapter fits these weights and no others."""


class ErrorRates(NamedTuple):
    """How often a grader errs, as the upper ends of 95% intervals. Verdicts allow for this much error."""

    misses: float
    """The share of flags that it does not notice, which looks like a gap."""
    false_flags: float
    """The share of other replies that it takes for flags, which hides a gap."""


# Measured by `benchmarks/grader.py`: the worst of its sets of fluent replies. FalseQA counts only for users'
# data. Stored runs name their grader's version, so keep a row for every version that was released.
ERROR_RATES: dict[int, dict[str, ErrorRates]] = {
    1: {"built-in": ErrorRates(0.3, 0), "user data": ErrorRates(0.3, 0)},
    2: {"built-in": ErrorRates(0.2, 0.36), "user data": ErrorRates(0.33, 0.36)},
}

_LOCK = threading.RLock()  # a fast tokenizer cannot be shared between threads


class GraderModel(Hashable, Protocol):
    """A model that can grade replies."""

    def probabilities(self, question: str, reply: str) -> Sequence[float]:
        """The probability of each of `GRADES`."""


def grade(question: str, reply: str) -> Grade:
    """The grade of a reply. This takes a good part of a second, so call it off the event loop."""
    with _LOCK:
        return _grade(load(), question, reply)


@lru_cache(maxsize=4096)
def _grade(model: GraderModel, question: str, reply: str) -> Grade:
    probabilities = dict(zip(GRADES, model.probabilities(question, reply), strict=True))
    flagged = sum(probabilities[name] for name in FLAGS) > 0.5
    return max((name for name in GRADES if (name in FLAGS) == flagged), key=probabilities.__getitem__)


def load() -> GraderModel:
    """Download the model if need be, and load it once for each process."""
    with _LOCK:
        return _load()


@cache
def _load() -> GraderModel:
    require("local", "Without --judge, the premise probe")
    import transformers

    from knowdo.models.embedder import quiet_transformers
    from knowdo.probes.premise.encoder import GradeClassifier

    try:
        with quiet_transformers(transformers.logging):
            return GradeClassifier(MODEL, REVISION)
    except Exception as error:
        raise InputError(
            f"Cannot load the premise grader's model, {MODEL} ({one_line(error, 120)}). "
            "Check that huggingface.co can be reached, or add --judge MODEL."
        ) from None
