"""Writing the recurring runs of calls as routines, with variables and the words that find them."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from knowdo.files.workflows import LONGEST_TEXT, Routine, Step, inlined
from knowdo.remedies.routines.grammar import Pattern, Place, Run, patterns
from knowdo.remedies.routines.outlines import Argument, Move, Outline, mark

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
    for outline in outlines:
        marks.setdefault(outline.task, set()).update(outline.marks)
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
