"""Counting stories, in which each sentence changes a total, so that every step can be checked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, islice

from knowdo.core.answers import is_right
from knowdo.core.items import Expected, Problem
from knowdo.core.seeds import Rng, derive, stream
from knowdo.worlds.problems.scenes import EXAMPLES, SCENES

_SUM = re.compile(r"(-?\d{1,9}(?: ?[-+] ?\d{1,9}){1,20}) ?= ?(-?\d{1,9})(?!\d| ?[-+] ?\d)")


@dataclass(frozen=True)
class Story:
    scene: tuple[str, ...]
    start: int
    changes: tuple[int, ...]

    @property
    def totals(self) -> list[int]:
        return list(accumulate(self.changes, initial=self.start))

    @property
    def events(self) -> list[str]:
        return [self.scene[1 if change > 0 else 2].replace("#", str(abs(change))) for change in self.changes]

    @property
    def text(self) -> str:
        return " ".join([self.scene[0].replace("#", str(self.start)), *self.events, self.scene[3]])

    @property
    def parts(self) -> list[str]:
        """Sub-questions that lead to the answer."""
        return [f'What is the total after "{event.removesuffix(".")}"?' for event in self.events]

    def solution(self, slip_at: int = -1, slip: int = 0) -> str:
        """With a slip, one step's result is off by that much, and the later steps build on it."""
        total, lines = self.start, []
        for at, change in enumerate(self.changes):
            before, total = total, total + change + slip * (at == slip_at)
            lines.append(f"{before} {'+' if change > 0 else '-'} {abs(change)} = {total}")
        return "\n".join([*lines, f"Answer: {total}"])

    def first_error(self, steps: Sequence[str]) -> int | None:
        """The place of the first wrong step of anyone's solution.

        A sum is wrong if it is miscalculated. In a solution that ends wrong, so is one that leaves the
        story's totals; if none does, the last step is.
        """
        right, totals = is_right("\n".join(steps), self.text, [Expected(self.totals[-1])]), self.totals[1:]
        for at, step in enumerate(steps):
            for terms, result in _SUM.findall(step):
                value = sum(int(term) for term in re.findall(r"[-+]?\d+", terms.replace(" ", "")))
                if value != int(result) or not (right or value in totals):
                    return at
                totals = totals if right else totals[totals.index(value) + 1 :]
        return None if right else len(steps) - 1


def _drawn(scene: tuple[str, ...], rng: Rng, steps: int, largest: int) -> Story:
    """No number is under 2, which keeps the plurals right."""
    total = start = int(rng.integers(largest, 2 * largest + 1))
    changes = []
    for _ in range(steps):
        size = int(rng.integers(2, largest + 1))
        changes.append(-size if rng.random() < 0.5 and total - size >= 2 else size)
        total += changes[-1]
    return Story(scene, start, tuple(changes))


def _scene(seed: int, index: int) -> int:
    """Each run of as many stories as there are scenes takes every scene once."""
    lap, at = divmod(index, len(SCENES))
    return int(stream(seed, "scenes", lap).permutation(len(SCENES))[at])


def story(seed: int, index: int, steps: int, largest: int, taught: bool = False) -> Story:
    """A third of all runs of numbers are for audits, and the others are `taught`, whatever the seed."""
    scene, rng = SCENES[_scene(seed, index)], stream(seed, "story", index)
    while True:
        drawn = _drawn(scene, rng, steps, largest)
        if bool((drawn.start + derive(*drawn.changes)) % 3) == taught:
            return drawn


def problem(seed: int, index: int, steps: int, largest: int, taught: bool = False) -> Problem:
    own, rng = story(seed, index, steps, largest, taught), stream(seed, "slip", index)
    at = int(rng.integers(steps))
    slips = [slip for slip in (-3, -2, -1, 1, 2, 3) if min(own.totals[at + 1 :]) + slip >= 0]
    wrong = own.solution(at, slips[int(rng.integers(len(slips)))])
    return Problem(
        own.text, (Expected(own.totals[-1]),), f"story/{_scene(seed, index)}", own.solution(), wrong
    )


def examples(steps: int) -> list[Story]:
    """As long as the stories that are asked, and unlike in their order of gains and losses."""
    rounds = ((3, -4, -2, 5), (-3, 4, 2, -3), (-2, -3, 4, 3), (2, 5, -4, -3))
    return [
        Story(scene, start, tuple(islice(cycle(changes), steps)))
        for scene, start, changes in zip(EXAMPLES, (8, 7, 9, 6), rounds, strict=True)
    ]
