"""What a template family is given and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from knowdo.core.items import Expected, Question
from knowdo.core.seeds import Rng

VARIANTS = 10
"""Every family words this many variants differently, whatever else it draws."""

_NAMES = ("Ann", "Tom", "Maya", "Omar", "Lena", "Raj", "Nina", "Hugo", "Zoe", "Ken")
_OTHERS = ("Ben", "Sara", "Ivan", "Lucy", "Paul", "Rosa")
_THIRDS = ("Carl", "Emma", "Dev", "Kate", "Leo", "Mia")

T = TypeVar("T")
Pair = tuple[Question, Question]


@dataclass(frozen=True)
class Draw:
    """`name`, `row` and `spread` differ between variants, so a family uses at least one of them."""

    variant: int
    rng: Rng

    @property
    def name(self) -> str:
        return _NAMES[self.variant]

    def row(self, table: Sequence[T]) -> T:
        return table[self.variant]

    def spread(self, low: int, high: int) -> int:
        return self.any(range(low + self.variant, high + 1, VARIANTS))

    def any(self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def several(self, count: int, low: int, high: int) -> list[int]:
        """Different numbers, in no order."""
        return [low + int(step) for step in self.rng.permutation(high - low + 1)[:count]]

    def others(self) -> tuple[str, str]:
        return self.any(_OTHERS), self.any(_THIRDS)


Family = Callable[[Draw], Pair]


def pair(text: str, flawed: object, sound: object, answer: int | str) -> Pair:
    """The twins differ only in what stands for the `@` in `text`."""
    expected = Expected(spellings=(answer,)) if isinstance(answer, str) else Expected(number=answer)
    return (
        Question(text.replace("@", str(flawed)), flawed=True),
        Question(text.replace("@", str(sound)), flawed=False, answer=(expected,)),
    )
