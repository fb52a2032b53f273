"""A user's conversations as lessons, and a user's logged choices as states."""

from collections.abc import Sequence
from typing import TypeVar

from knowdo.core.agent import Choice, Situation
from knowdo.core.seeds import stream
from knowdo.files.items.chats import Conversation, Logged
from knowdo.files.items.solutions import Marked
from knowdo.train.lessons.lesson import Lesson
from knowdo.train.settings import LogSettings

T = TypeVar("T", Conversation, Logged, Marked)
_MOST_HELD = 0.2


def split(rows: Sequence[T], wanted: int, seed: int) -> tuple[list[T], list[T]]:
    """Rows to train on, and rows held out. Rows that open alike go to one side, and count once as a test."""
    alike: dict[str, list[T]] = {}
    for row in rows:
        alike.setdefault(_opening(row), []).append(row)
    groups = list(alike.values())
    held, room = set[int](), int(_MOST_HELD * len(rows))
    for at in stream(seed, "held out").permutation(len(groups)).tolist():
        if len(held) < wanted and len(groups[at]) <= room:
            held.add(at)
            room -= len(groups[at])
    kept = [row for at, group in enumerate(groups) if at not in held for row in group]
    return kept, [groups[at][0] for at in sorted(held)]


def _opening(row: Conversation | Logged | Marked) -> str:
    if isinstance(row, Marked):
        return row.family
    return repr(row.messages[: row.taught[0]] if isinstance(row, Conversation) else row.messages)


def held_note(rows: int, kept: int, wanted: int) -> tuple[str, ...]:
    if kept < rows:
        return (f"Held out for testing: {rows - kept:,} of {rows:,} rows. test_samples=0 uses them all.",)
    return ("There are too few different prompts, so none is held out for testing.",) if wanted else ()


def replies(conversation: Conversation) -> list[Lesson]:
    """Each reply follows its own prompt, since a template may rewrite the earlier turns in a later one."""
    messages = conversation.messages
    return [
        Lesson(messages[:at], messages[at]["content"], place=conversation.place) for at in conversation.taught
    ]


def asked(row: Logged, settings: LogSettings) -> Situation:
    how = "Think briefly, then end with" if settings.cot else "Reply only with"
    rule = f'The options are: {", ".join(row.options)}. {how} "ACTION: X", where X is one option.'
    *before, last = row.messages
    messages = (*before, {**last, "content": f"{last['content']}\n\n{rule}"})
    return Situation(messages, Choice(row.options), (), settings.cot, settings.max_tokens)
