"""What online learning keeps, as JSON: the outlines of recent successes, and the routines in them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from knowdo.core.calls import Json
from knowdo.files.workflows import Routine, as_document, parsed
from knowdo.remedies.routines.induction import induce
from knowdo.remedies.routines.outlines import (
    Argument,
    Move,
    Outline,
    Used,
    hashed,
    outline,
    plain_words,
    task_of,
    value_words,
)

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


def with_success(memory: Json | None, calls: Sequence[Used], spelt_out: bool = True) -> Json:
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
