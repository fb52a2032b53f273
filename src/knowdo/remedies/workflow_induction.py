"""Inducing routines from the runs of tool calls that recur in successful episodes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise

from knowdo.core.types import Json
from knowdo.data.workflows import LONGEST_TEXT, Routine, Step, as_document, inlined, parsed
from knowdo.remedies.workflow_outlines import (
    Argument,
    Move,
    Outline,
    SuccessfulCall,
    hashed,
    mark,
    outline,
    plain_words,
    task_of,
    value_words,
)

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


RECURS = 2  # tasks
_RARE = 0.01  # of the tasks
_OFTEN = 0.25  # of a routine's examples
_MOST_KEYWORDS = 12

Steps = tuple[Step, ...]
Link = tuple[int, str | None]
"""An earlier step, and which of its arguments; None for its result."""


def induce(outlines: Sequence[Outline], words: Iterable[str]) -> list[Routine]:
    """Only `words` can become keywords."""
    least = max(RECURS, math.ceil(_RARE * len({outline.task for outline in outlines})))
    spelt = {mark(word): word for word in sorted(words)}
    everywhere = _shares(outlines)
    routines: dict[Run, Routine] = {}
    for pattern in patterns(outlines, least):
        steps, calls = _nested(pattern, _calls(pattern, outlines), routines)
        ends = (re.sub(r"\W+", "_", tool)[:32] for tool in (pattern.tools[0], pattern.tools[-1]))
        name = _unused("-to-".join(ends), [routine.name for routine in routines.values()])
        keywords = _keywords(pattern, outlines, everywhere, spelt)
        routines[pattern.tools] = Routine(name, steps, calls, keywords)
    return list(routines.values())


def _unused(name: str, taken: Collection[str]) -> str:
    return next(one for n in count(1) if (one := name if n == 1 else f"{name}_{n}") not in taken)


def _calls(pattern: Pattern, outlines: Sequence[Outline]) -> Steps:
    """A step has the arguments, and an argument the origin, that at least half of the examples give it."""
    examples = [(at, outlines[e].moves[at : at + len(pattern.tools)]) for e, at in pattern.places]
    variables: dict[Link, str] = {}
    gives: list[set[str]] = [set() for _ in pattern.tools]
    steps = []
    for at, tool in enumerate(pattern.tools):
        links: dict[str, list[Link | None]] = {}
        for start, moves in examples:
            for argument in moves[at].arguments:
                links.setdefault(argument.name, []).append(_link(argument, moves[:at], start))
        for name, found in sorted(links.items()):
            if 2 * len(found) < len(examples):
                continue
            votes = Counter(link for link in found if link)
            link = next((link for link, n in votes.most_common(1) if 2 * n >= len(found)), None)
            fresh = _unused(re.sub(r"\W+", "_", name), variables.values())
            variables[at, name] = variables.get(link, fresh) if link else fresh
            if link and link[1] is None:
                gives[link[0]].add(fresh)
        arguments = tuple((str(name), f"{{{v}}}") for (step, name), v in variables.items() if step == at)
        repeated = sum(moves[at].repeated for _, moves in examples) >= _OFTEN * len(examples)
        steps.append(Step(tool, arguments, repeated=repeated))
    return tuple(_fitted(replace(step, gives=tuple(sorted(gives[at])))) for at, step in enumerate(steps))


def _fitted(step: Step) -> Step:
    while len(str(step)) > LONGEST_TEXT:
        step = replace(step, arguments=step.arguments[:-1], gives=step.gives[:-1])
    return step


def _link(argument: Argument, before: Sequence[Move], start: int) -> Link | None:
    for at, move in enumerate(before):
        same = [earlier.name for earlier in move.arguments if earlier.value == argument.value]
        if same:
            return at, argument.name if argument.name in same else same[0]
    inside = argument.source is not None and argument.source >= start
    return ((argument.source or 0) - start, None) if inside else None


def _nested(pattern: Pattern, calls: Steps, routines: Mapping[Run, Routine]) -> tuple[Steps, Steps]:
    """Its steps, and the calls that they come to."""
    steps, written = list[Step](), list[Step]()
    for part in pattern.parts:
        window = calls[len(written) : len(written) + len(part)]
        use = _use(routines[part], window) if part in routines else None
        steps += [use] if use else window
        written += inlined(use, routines[part].calls) if use else window
    return tuple(steps), tuple(written)


def _use(inner: Routine, window: Steps) -> Step | None:
    """The step that stands for these calls; None if their data flows otherwise than the routine's."""
    window = tuple(
        replace(call, repeated=call.repeated or own.repeated)
        for own, call in zip(inner.calls, window, strict=True)
    )
    names = {
        own.strip("{}"): outer
        for mine, theirs in zip(inner.calls, window, strict=True)
        for (_, own), (_, outer) in zip(mine.arguments, theirs.arguments, strict=False)
        if own != outer
    }
    step = Step(inner.name, tuple(names.items()), window[-1].gives, nested=True)
    return step if inlined(step, inner.calls) == window and len(str(step)) <= LONGEST_TEXT else None


def _tasks(outlines: Iterable[Outline]) -> dict[int, set[int]]:
    marks: dict[int, set[int]] = {}
    for one in outlines:
        marks.setdefault(one.task, set()).update(one.marks)
    return marks


def _shares(outlines: Sequence[Outline]) -> dict[int, float]:
    tasks = _tasks(outlines)
    counts = Counter(one for marks in tasks.values() for one in marks)
    return {one: n / len(tasks) for one, n in counts.items() if n >= RECURS}


def _keywords(
    pattern: Pattern, outlines: Sequence[Outline], everywhere: Mapping[int, float], spelt: Mapping[int, str]
) -> tuple[str, ...]:
    """The words that recur in its requests, those that set it apart first."""

    def holders(places: Sequence[Place]) -> list[Outline]:
        return [outlines[episode] for episode, _ in places]

    alone = holders(pattern.alone)
    shares = _shares(alone if len(_tasks(alone)) >= RECURS else holders(pattern.places))
    ranked = sorted(
        (everywhere[one] - share, spelt[one])
        for one, share in shares.items()
        if share >= _OFTEN and one in spelt
    )
    return tuple(word for _, word in ranked[:_MOST_KEYWORDS])


KEY = "learned"
_MOST_OUTLINES, _MOST_ALIKE, _MOST_MOVES = 64, 6, 24


def routines_in(memory: Json | None) -> tuple[Routine, ...]:
    return parsed(memory["workflows"], "What workflow-memory learned") if memory else ()


def keywords_in(memory: Json | None) -> set[str]:
    return {word for routine in routines_in(memory) for word in routine.keywords}


def outlines_in(memory: Json | None) -> list[Outline]:
    return [
        Outline(
            task,
            tuple(Move(tool, tuple(Argument(*one) for one in given), again) for tool, given, again in moves),
            tuple(marks),
        )
        for task, moves, marks in (memory["outlines"] if memory else ())
    ]


def with_success(memory: Json | None, calls: Sequence[SuccessfulCall], spelt_out: bool = True) -> Json:
    """Few episodes with the same tools are kept, so that a common task does not crowd out the rare ones."""
    new = outline(task_of(calls), calls)
    earlier = [one for one in outlines_in(memory) if one.task != new.task]
    kept, alike = [], Counter[tuple[str, ...]]()
    for one in reversed([*earlier, replace(new, moves=new.moves[:_MOST_MOVES])]):
        alike[one.tools] += 1
        if alike[one.tools] <= _MOST_ALIKE:
            kept.append(one)
    kept = kept[:_MOST_OUTLINES][::-1]
    values = value_words(calls)
    words = keywords_in(memory).union(plain_words(calls)) - values - set(map(hashed, values))
    return {
        "outlines": [[one.task, one.moves, one.marks] for one in kept],
        "workflows": as_document(induce(kept, words if spelt_out else map(hashed, words))),
    }
