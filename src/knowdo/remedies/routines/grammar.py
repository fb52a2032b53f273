"""Finding the runs of tools that recur, and the runs within them, by merging pairs as Re-Pair does."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from knowdo.remedies.routines.outlines import Outline

LONGEST = 12  # calls
_MOST_MERGES = 200

Run = tuple[str, ...]
Place = tuple[int, int]
"""An episode, and a move in it."""


@dataclass(frozen=True)
class Pattern:
    tools: Run
    parts: tuple[Run, ...]
    """Single tools and shorter patterns, which in a row are `tools`."""
    places: tuple[Place, ...]
    alone: tuple[Place, ...]
    """Where it is not inside a longer pattern."""


def patterns(outlines: Sequence[Outline], least: int) -> list[Pattern]:
    """Each stands in at least `least` tasks, and comes after its parts. Two never share a call, unless one
    holds the other. A run that only ever serves one longer pattern is no pattern of its own."""
    merges = _merges(outlines, least)
    owners: dict[Place, Run] = {}
    alone: dict[Run, tuple[Place, ...]] = {}
    for run, (_, places) in reversed(merges.items()):
        free = tuple(place for place in places if place not in owners)
        serves = {owners[place] for place in places if place in owners}
        if len(serves) > 1 or len({outlines[episode].task for episode, _ in free}) >= least:
            alone[run] = free
            owners |= {(episode, at + step): run for episode, at in places for step in range(len(run))}

    def parts(run: Run) -> tuple[Run, ...]:
        halves = merges[run][0]
        return tuple(
            p for half in halves for p in ((half,) if len(half) == 1 or half in alone else parts(half))
        )

    return [Pattern(run, parts(run), merges[run][1], alone[run]) for run in merges if run in alone]


def _merges(outlines: Sequence[Outline], least: int) -> dict[Run, tuple[tuple[Run, Run], tuple[Place, ...]]]:
    """Again and again, the neighbours that stand together in most tasks become one."""
    rows: list[list[Run]] = [[(tool,) for tool in outline.tools] for outline in outlines]
    holders: dict[tuple[Run, Run], set[int]] = defaultdict(set)
    for episode, row in enumerate(rows):
        for pair in pairwise(row):
            holders[pair].add(episode)
    support = dict.fromkeys(holders, 0)
    changed, merges = set(holders), dict[Run, tuple[tuple[Run, Run], tuple[Place, ...]]]()
    while len(merges) < _MOST_MERGES:
        for pair in changed:
            tasks = len({outlines[episode].task for episode in holders[pair]})
            if tasks >= least and len(pair[0] + pair[1]) <= LONGEST:
                support[pair] = tasks
            else:
                support.pop(pair, None)
        if not support:
            break
        best = min(support, key=lambda pair: (-support[pair], pair))
        changed, places = set(), list[Place]()
        for episode in sorted(holders[best]):
            before = set(pairwise(rows[episode]))
            rows[episode], starts = _merged(rows[episode], best)
            places += [(episode, start) for start in starts]
            for pair in (differing := before ^ set(pairwise(rows[episode]))):
                holders[pair] ^= {episode}
            changed |= differing
        merges[best[0] + best[1]] = best, tuple(places)
    return merges


def _merged(row: Sequence[Run], pair: tuple[Run, Run]) -> tuple[list[Run], list[int]]:
    merged: list[Run] = []
    starts, at = [], 0
    for run in row:
        if merged and (merged[-1], run) == pair:
            merged[-1] += run
            starts.append(at - len(pair[0]))
        else:
            merged.append(run)
        at += len(run)
    return merged, starts
