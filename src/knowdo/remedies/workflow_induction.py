"""Induces routines from the sequences of tool calls that recur in successful episodes.

`find_patterns` merges neighbouring calls as byte-pair encoding does, and `induce` turns each pattern into a
routine with variables and keywords. The last part of the file is the stored memory of the online remedy.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise

from knowdo.core.types import Json
from knowdo.data.workflows import MAX_TEXT, Routine, RoutineStep, as_document, inline_calls, parse_routines
from knowdo.remedies.workflow_outlines import (
    ArgumentOutline,
    CallOutline,
    Outline,
    SuccessfulCall,
    hashed_keyword,
    outline,
    plain_words,
    task_id,
    value_words,
    word_hash,
)

_MAX_PATTERN_CALLS = 12
_MAX_MERGES = 200

ToolSequence = tuple[str, ...]
Position = tuple[int, int]
"""The index of an episode, and of a call in it."""

MIN_RECURRENCES = 2
"""The fewest tasks in which a pattern or a word must occur."""
_MIN_TASK_SHARE = 0.01
_MIN_EXAMPLE_SHARE = 0.25  # for a keyword, or for a step to be marked as repeated
_MAX_KEYWORDS = 12

RoutineSteps = tuple[RoutineStep, ...]
Link = tuple[int, str | None]
"""Where a value comes from: an earlier step, and the name of its argument or None for its result."""

MEMORY_KEY = "learned"
"""The key of the online memory in the remedy's state."""
_MAX_OUTLINES, _MAX_ALIKE, _MAX_CALLS = 64, 6, 24


@dataclass(frozen=True)
class Pattern:
    """A sequence of tools that recurs, and where it occurs."""

    tools: ToolSequence
    parts: tuple[ToolSequence, ...]
    """The single tools and shorter patterns that make up `tools`, in order."""
    positions: tuple[Position, ...]
    alone: tuple[Position, ...]
    """The positions at which it is not inside a longer pattern."""


def find_patterns(outlines: Sequence[Outline], min_tasks: int) -> list[Pattern]:
    """The patterns that occur in at least `min_tasks` tasks, each listed after its parts.

    Two patterns never share a call unless one contains the other. A sequence that only ever occurs inside one
    longer pattern is left out.
    """
    merges = _find_merges(outlines, min_tasks)
    owners: dict[Position, ToolSequence] = {}
    alone: dict[ToolSequence, tuple[Position, ...]] = {}
    for run, (_, positions) in reversed(merges.items()):
        free = tuple(place for place in positions if place not in owners)
        serves = {owners[place] for place in positions if place in owners}
        if len(serves) > 1 or len({outlines[episode].task for episode, _ in free}) >= min_tasks:
            alone[run] = free
            owners |= {(episode, at + step): run for episode, at in positions for step in range(len(run))}

    def parts(run: ToolSequence) -> tuple[ToolSequence, ...]:
        halves = merges[run][0]
        return tuple(
            p for half in halves for p in ((half,) if len(half) == 1 or half in alone else parts(half))
        )

    return [Pattern(run, parts(run), merges[run][1], alone[run]) for run in merges if run in alone]


def _find_merges(
    outlines: Sequence[Outline], min_tasks: int
) -> dict[ToolSequence, tuple[tuple[ToolSequence, ToolSequence], tuple[Position, ...]]]:
    """Repeatedly merge the pair of neighbours that occurs in the most tasks."""
    rows: list[list[ToolSequence]] = [[(tool,) for tool in outline.tools] for outline in outlines]
    holders: dict[tuple[ToolSequence, ToolSequence], set[int]] = defaultdict(set)
    for episode, row in enumerate(rows):
        for pair in pairwise(row):
            holders[pair].add(episode)
    support = dict.fromkeys(holders, 0)
    changed, merges = (
        set(holders),
        dict[ToolSequence, tuple[tuple[ToolSequence, ToolSequence], tuple[Position, ...]]](),
    )
    while len(merges) < _MAX_MERGES:
        for pair in changed:
            tasks = len({outlines[episode].task for episode in holders[pair]})
            if tasks >= min_tasks and len(pair[0] + pair[1]) <= _MAX_PATTERN_CALLS:
                support[pair] = tasks
            else:
                support.pop(pair, None)
        if not support:
            break
        best = min(support, key=lambda pair: (-support[pair], pair))
        changed, positions = set(), list[Position]()
        for episode in sorted(holders[best]):
            before = set(pairwise(rows[episode]))
            rows[episode], starts = _apply_merge(rows[episode], best)
            positions += [(episode, start) for start in starts]
            for pair in (differing := before ^ set(pairwise(rows[episode]))):
                holders[pair] ^= {episode}
            changed |= differing
        merges[best[0] + best[1]] = best, tuple(positions)
    return merges


def _apply_merge(
    row: Sequence[ToolSequence], pair: tuple[ToolSequence, ToolSequence]
) -> tuple[list[ToolSequence], list[int]]:
    merged: list[ToolSequence] = []
    starts, at = [], 0
    for run in row:
        if merged and (merged[-1], run) == pair:
            merged[-1] += run
            starts.append(at - len(pair[0]))
        else:
            merged.append(run)
        at += len(run)
    return merged, starts


def induce(outlines: Sequence[Outline], words: Iterable[str]) -> list[Routine]:
    """The routines that recur in these episodes. Only `words` can become their keywords."""
    min_tasks = max(MIN_RECURRENCES, math.ceil(_MIN_TASK_SHARE * len({outline.task for outline in outlines})))
    word_by_hash = {word_hash(word): word for word in sorted(words)}
    overall_shares = _word_shares(outlines)
    routines: dict[ToolSequence, Routine] = {}
    for pattern in find_patterns(outlines, min_tasks):
        steps, calls = _nest_routines(pattern, _template_calls(pattern, outlines), routines)
        ends = (re.sub(r"\W+", "_", tool)[:32] for tool in (pattern.tools[0], pattern.tools[-1]))
        name = _unique_name("-to-".join(ends), [routine.name for routine in routines.values()])
        keywords = _keywords(pattern, outlines, overall_shares, word_by_hash)
        routines[pattern.tools] = Routine(name, steps, calls, keywords)
    return list(routines.values())


def _unique_name(name: str, taken: Collection[str]) -> str:
    return next(one for n in count(1) if (one := name if n == 1 else f"{name}_{n}") not in taken)


def _template_calls(pattern: Pattern, outlines: Sequence[Outline]) -> RoutineSteps:
    """A pattern's calls with variables. An argument or its origin is kept if half the examples have it."""
    examples = [(at, outlines[e].moves[at : at + len(pattern.tools)]) for e, at in pattern.positions]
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
            fresh = _unique_name(re.sub(r"\W+", "_", name), variables.values())
            variables[at, name] = variables.get(link, fresh) if link else fresh
            if link and link[1] is None:
                gives[link[0]].add(fresh)
        arguments = tuple((str(name), f"{{{v}}}") for (step, name), v in variables.items() if step == at)
        repeated = sum(moves[at].repeated for _, moves in examples) >= _MIN_EXAMPLE_SHARE * len(examples)
        steps.append(RoutineStep(tool, arguments, repeated=repeated))
    return tuple(_shorten(replace(step, gives=tuple(sorted(gives[at])))) for at, step in enumerate(steps))


def _shorten(step: RoutineStep) -> RoutineStep:
    """Drop arguments from the end until the step fits in a workflow file."""
    while len(str(step)) > MAX_TEXT:
        step = replace(step, arguments=step.arguments[:-1], gives=step.gives[:-1])
    return step


def _link(argument: ArgumentOutline, before: Sequence[CallOutline], start: int) -> Link | None:
    for at, move in enumerate(before):
        same = [earlier.name for earlier in move.arguments if earlier.value == argument.value]
        if same:
            return at, argument.name if argument.name in same else same[0]
    inside = argument.source is not None and argument.source >= start
    return ((argument.source or 0) - start, None) if inside else None


def _nest_routines(
    pattern: Pattern, calls: RoutineSteps, routines: Mapping[ToolSequence, Routine]
) -> tuple[RoutineSteps, RoutineSteps]:
    """A pattern's steps, with shorter routines nested where they fit, and the calls that they expand to."""
    steps, written = list[RoutineStep](), list[RoutineStep]()
    for part in pattern.parts:
        window = calls[len(written) : len(written) + len(part)]
        use = _routine_step(routines[part], window) if part in routines else None
        steps += [use] if use else window
        written += inline_calls(use, routines[part].calls) if use else window
    return tuple(steps), tuple(written)


def _routine_step(inner: Routine, window: RoutineSteps) -> RoutineStep | None:
    """A step that runs `inner` in place of these calls, or None if their data flows differently."""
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
    step = RoutineStep(inner.name, tuple(names.items()), window[-1].gives, nested=True)
    return step if inline_calls(step, inner.calls) == window and len(str(step)) <= MAX_TEXT else None


def _words_by_task(outlines: Iterable[Outline]) -> dict[int, set[int]]:
    marks: dict[int, set[int]] = {}
    for one in outlines:
        marks.setdefault(one.task, set()).update(one.marks)
    return marks


def _word_shares(outlines: Sequence[Outline]) -> dict[int, float]:
    """For each word hash that recurs, the share of the tasks whose request has it."""
    tasks = _words_by_task(outlines)
    counts = Counter(one for marks in tasks.values() for one in marks)
    return {one: n / len(tasks) for one, n in counts.items() if n >= MIN_RECURRENCES}


def _keywords(
    pattern: Pattern,
    outlines: Sequence[Outline],
    overall_shares: Mapping[int, float],
    word_by_hash: Mapping[int, str],
) -> tuple[str, ...]:
    """The words that recur in a pattern's requests, the most distinctive first."""

    def holders(positions: Sequence[Position]) -> list[Outline]:
        return [outlines[episode] for episode, _ in positions]

    alone = holders(pattern.alone)
    shares = _word_shares(
        alone if len(_words_by_task(alone)) >= MIN_RECURRENCES else holders(pattern.positions)
    )
    ranked = sorted(
        (overall_shares[one] - share, word_by_hash[one])
        for one, share in shares.items()
        if share >= _MIN_EXAMPLE_SHARE and one in word_by_hash
    )
    return tuple(word for _, word in ranked[:_MAX_KEYWORDS])


def routines_in(memory: Json | None) -> tuple[Routine, ...]:
    """The routines in a stored memory."""
    return parse_routines(memory["workflows"], "What workflow-memory learned") if memory else ()


def keywords_in(memory: Json | None) -> set[str]:
    """The keywords of all the routines in a stored memory."""
    return {word for routine in routines_in(memory) for word in routine.keywords}


def outlines_in(memory: Json | None) -> list[Outline]:
    """The episode outlines in a stored memory."""
    return [
        Outline(
            task,
            tuple(
                CallOutline(tool, tuple(ArgumentOutline(*one) for one in given), repeated)
                for tool, given, repeated in moves
            ),
            tuple(marks),
        )
        for task, moves, marks in (memory["outlines"] if memory else ())
    ]


def with_success(memory: Json | None, calls: Sequence[SuccessfulCall], keep_words: bool = True) -> Json:
    """The memory with one more successful episode, and its routines induced again.

    Only a few episodes with the same tools are kept, so that a common task does not crowd out the rare ones.
    Without `keep_words`, keywords are stored as hashes.
    """
    new = outline(task_id(calls), calls)
    earlier = [one for one in outlines_in(memory) if one.task != new.task]
    kept, alike = [], Counter[tuple[str, ...]]()
    for one in reversed([*earlier, replace(new, moves=new.moves[:_MAX_CALLS])]):
        alike[one.tools] += 1
        if alike[one.tools] <= _MAX_ALIKE:
            kept.append(one)
    kept = kept[:_MAX_OUTLINES][::-1]
    values = value_words(calls)
    words = keywords_in(memory).union(plain_words(calls)) - values - set(map(hashed_keyword, values))
    return {
        "outlines": [[one.task, one.moves, one.marks] for one in kept],
        "workflows": as_document(induce(kept, words if keep_words else map(hashed_keyword, words))),
    }
