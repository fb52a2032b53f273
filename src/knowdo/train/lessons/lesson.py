"""A reply to be learned, and the order in which a fixed set of them is taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

from knowdo.core.agent import Situation
from knowdo.core.calls import Json
from knowdo.core.seeds import stream

T = TypeVar("T")


@dataclass(frozen=True)
class Lesson:
    messages: tuple[Json, ...]
    reply: str
    options: Mapping[str, float] = field(default_factory=dict)
    """Where the reply is `MARKER: option` and no more, the weight of each option as its label."""
    ended: bool = True
    """The reply is whole, and was not cut by a budget."""
    place: str = ""
    """Where it is in the user's file."""
    echo: tuple[str, float] | None = None
    """The end of the last message, if the model is to learn to write that too, and each token's weight."""

    @property
    def chat(self) -> Json:
        return {"messages": [*self.messages, {"role": "assistant", "content": self.reply}]}


def one_word(situation: Situation, weights: Mapping[str, float]) -> Lesson:
    """The answer to a remedy's own question."""
    kept = {word: weight for word, weight in weights.items() if weight}
    return Lesson(situation.messages, f"Answer: {max(kept, key=kept.__getitem__)}", kept)


def batch_of(items: Sequence[T], size: int, seed: int, step: int) -> list[T]:
    """A step's items. Each pass over the set takes every item once, in a new order."""
    size = min(size, len(items))
    places = (divmod(at, len(items)) for at in range(step * size, (step + 1) * size))
    return [items[_order(seed, lap, len(items))[at]] for lap, at in places]


@lru_cache(maxsize=2)
def _order(seed: int, lap: int, size: int) -> list[int]:
    return list(stream(seed, "order", lap).permutation(size).tolist())
