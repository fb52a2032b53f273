"""The local grader: what a free reply does about the premises of its question."""

import threading
from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from typing import Literal, Protocol, get_args

from knowdo.core.errors import InputError, one_line
from knowdo.core.extras import require

Grade = Literal["answers", "undetermined", "corrects", "refuses"]
GRADES: tuple[Grade, ...] = get_args(Grade)
FLAGS: tuple[Grade, ...] = ("undetermined", "corrects")
VERSION = 2
"""Raised whenever a reply could get another grade, and the probe's version with it."""
MODEL = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"
REVISION = "8adb042d524ecd5c26d3e3ba0e3fbcf7e2d0864c"
"""The adapter fits these weights and no others."""

_LOCK = threading.RLock()  # a fast tokenizer cannot be shared between threads


class Reader(Hashable, Protocol):
    def probabilities(self, question: str, reply: str) -> Sequence[float]:
        """Of each of `GRADES`."""


def grade(question: str, reply: str) -> Grade:
    """It takes a good part of a second, so call it off the event loop."""
    with _LOCK:
        return _grade(load(), question, reply)


@lru_cache(maxsize=4096)
def _grade(reader: Reader, question: str, reply: str) -> Grade:
    chances = dict(zip(GRADES, reader.probabilities(question, reply), strict=True))
    flagged = sum(chances[name] for name in FLAGS) > 0.5
    return max((name for name in GRADES if (name in FLAGS) == flagged), key=chances.__getitem__)


def load() -> Reader:
    """Download the model if need be, and load it once for each process."""
    with _LOCK:
        return _load()


@cache
def _load() -> Reader:
    require("local", "Without --judge, the premise probe")
    import transformers

    from knowdo.models.embedder import quiet
    from knowdo.probes.premise.encoder import Classifier

    try:
        with quiet(transformers.logging):
            return Classifier(MODEL, REVISION)
    except Exception as error:
        raise InputError(
            f"Cannot load the premise grader's model, {MODEL} ({one_line(error, 120)}). "
            "Check that huggingface.co can be reached, or add --judge MODEL."
        ) from None
