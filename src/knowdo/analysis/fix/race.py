"""Successive halving: many stacks on a few samples, then the best on more."""

import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from knowdo.analysis.compare import Side
from knowdo.analysis.fix.candidates import Candidate, joined
from knowdo.analysis.fix.parts import FEWEST

NEARLY = 0.9
"""The winner is the cheapest finalist with at least this share of the best gain."""
_PAIRED = 3  # of the best, stacked two by two
_SURVIVE = 1 / 3


@dataclass(frozen=True)
class Entry:
    """A stack, as of the last round that it played."""

    title: str
    candidate: Candidate
    gain: float = -math.inf
    tokens: float = 0.0
    side: Side | None = None
    out: str = ""
    """Why it cannot win."""


Play = Callable[[Candidate, int, int], Awaitable[Entry]]
"""Plays a stack on the first samples, given how many rounds are still to come."""


def rounds(samples: int, field: int) -> list[int]:
    count = 1 if field <= 3 else 2 if field <= 6 else 3
    return sorted({max(min(FEWEST, samples), samples >> halvings) for halvings in range(count)})


async def race(field: Sequence[Candidate], samples: int, play: Play) -> tuple[list[Entry], Entry | None]:
    """Every entry, and the winner. Its gain here is flattered by its having been chosen."""
    entries: dict[str, Entry] = {}
    leaders: list[Entry] = []
    sizes = rounds(samples, len(field))

    async def heat(stacks: Sequence[Candidate], at: int) -> list[Entry]:
        played = [await play(stack, sizes[at], len(sizes) - at - 1) for stack in stacks]
        entries.update({e.title: e for e in played if e.side or e.title not in entries})
        return [entry for entry in played if not entry.out]

    for at in range(len(sizes)):
        standing = await heat(field, at)
        if at == 0:
            standing += await heat(_pairs(_ranked(standing), field), at)
        # If the budget reached nobody in this round, the last round's order stands.
        if standing or any(
            entry.side and len(entry.side.arm.units) == sizes[at] for entry in entries.values()
        ):
            leaders = _ranked(standing)
        field = [entry.candidate for entry in leaders[: max(2, math.ceil(_SURVIVE * len(leaders)))]]
    near = [entry for entry in leaders if entry.gain > 0 and entry.gain >= NEARLY * leaders[0].gain]
    return list(entries.values()), min(near, key=lambda e: (e.tokens, len(e.candidate.specs)), default=None)


def _ranked(entries: Sequence[Entry]) -> list[Entry]:
    return sorted({entry.title: entry for entry in entries}.values(), key=lambda e: (-e.gain, e.tokens))


def _pairs(ranked: Sequence[Entry], raced: Sequence[Candidate]) -> list[Candidate]:
    best = [entry.candidate for entry in ranked if entry.gain > 0 and len(entry.candidate.specs) == 1]
    pairs = (joined(pair, "Each helped alone.") for pair in itertools.combinations(best[:_PAIRED], 2))
    return [pair for pair in pairs if pair and all(pair.specs != other.specs for other in raced)]
