"""Finds wasted tool calls: repeats, unchanged retries and loops."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Literal

from knowdo.scans.metrics import call_failed
from knowdo.traces.episodes import Call, Episode

_LONGEST_CYCLE = 6
_CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False)
_READING = re.compile(
    "get|list|search|lookup|look|find|read|fetch|query|view|show|describe|check|retrieve|browse|grep|glob|ls|"
    "cat|inspect|think|calculate|calculator|compute|count"
)
_WRITING = re.compile("set|update|create|delete|remove|write|edit|add|send|book|cancel|put|post|insert|run")
_WAITING = re.compile(
    r"(?:\A\W*|\b(?:status|state|phase|is|still)\W{1,5})"
    r"(?:pending|queued|running|processing|in[ _]progress|not ready|waiting)\b(?! (?!for|since)[a-z])"
    r"|\b(?:done|ready|finished|completed?)\W{1,5}false\b",
    re.I,
)
_STEPPING = re.compile("scroll|move|step|next|click|press|wait|sleep|turn|roll|increment|forward")
_RETRY_REQUEST = re.compile(r"\b(?:re-?try|try(?:ing)? (?:\w+ ){0,2}again)\b", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


@dataclass(frozen=True, slots=True)
class TrackedCall:
    """A tool call, with the context that decides whether it was wasted."""

    number: int
    turn: int
    call: Call
    signature: tuple[str, str]
    """The tool's name and its arguments in canonical form, which are equal for calls that ask the same."""
    failed: bool
    user_turns: int
    """How many messages the user had sent by then."""
    retry_requested: bool
    """The user has just asked the agent to try again."""


@dataclass(frozen=True, slots=True)
class Waste:
    """One or more calls that repeat earlier ones."""

    kind: Literal["repeat", "retry", "loop", "undecided"]
    """`undecided` is a repeated call for which the log lacks the result that would show whether it was
    wasted.
    """
    calls: Sequence[TrackedCall]
    """The calls that were wasted."""
    originals: Sequence[TrackedCall]
    """The earlier call that was repeated, or the first round of the loop."""


def find_waste(episode: Episode) -> Iterator[Waste]:
    """The wasted calls of an episode.

    Calls are not compared across a part that could not be read, since that may have changed anything.
    """
    if not _has_equal_calls(episode):
        return
    threads: dict[tuple[str, int], list[TrackedCall]] = defaultdict(list)
    user_turns, breaks, numbers = 0, 0, count()
    for index, turn in enumerate(episode.turns):
        user_turns += bool(turn.user_text)
        retry_requested = bool(turn.calls and _RETRY_REQUEST.search(turn.user_text, 0, 2000))
        breaks += not turn.whole
        for call in () if turn.partial else turn.calls:
            signature = call.name, canonical_arguments(call)
            current = TrackedCall(
                next(numbers), index, call, signature, call_failed(call), user_turns, retry_requested
            )
            threads[turn.thread, breaks].append(current)
    for calls in threads.values():
        if len({current.signature for current in calls}) < len(calls):
            yield from _repeats(calls)
            yield from _loops(calls)


def _has_equal_calls(episode: Episode) -> bool:
    calls = [call for turn in episode.turns for call in turn.calls]
    uses = Counter(call.name for call in calls)
    again = [(call.name, canonical_arguments(call)) for call in calls if uses[call.name] > 1]
    return len(set(again)) < len(again)


def canonical_arguments(call: Call) -> str:
    """A call's arguments as text, in a form that is equal for equal arguments."""
    if isinstance(call.arguments, str):
        return call.arguments.strip()
    return _CANONICAL.encode(call.arguments)


def _repeats(calls: Sequence[TrackedCall]) -> Iterator[Waste]:
    """Calls that repeat an earlier one although nothing has changed.

    A call that may have changed something resets the comparison. So does a message from the user, unless the
    earlier call had failed.
    """
    earlier: dict[tuple[str, str], TrackedCall] = {}
    for current in calls:
        before = earlier.get(current.signature)
        if (
            before
            and _gained_nothing(before, current)
            and (before.failed or before.user_turns == current.user_turns)
        ):
            if _comparable(before, current):
                yield Waste("retry" if before.failed else "repeat", [current], [before])
            else:
                yield Waste("undecided", [current], [before])
        if not current.failed and not _only_reads(current.call.name):
            earlier.clear()
        earlier[current.signature] = current


def _comparable(before: TrackedCall, current: TrackedCall) -> bool:
    """Whether the log shows enough to compare two calls.

    Two equal calls in one turn need no results, since the agent had seen neither.
    """
    return before.turn == current.turn or all(
        one.failed or one.call.result is not None for one in (before, current)
    )


def _gained_nothing(before: TrackedCall, current: TrackedCall) -> bool:
    """Whether a repeat gained nothing. A retry that works, a new result, polling and scrolling all gain."""
    old, new = before.call.result, current.call.result
    if before.failed:
        return not current.retry_requested and (
            current.failed or (new is None and before.turn != current.turn)
        )
    if current.failed or _advances(current.call.name) or (old is not None and new is not None and old != new):
        return False
    return not (old and _WAITING.search(old, 0, 200))


@lru_cache(maxsize=4096)
def _only_reads(tool: str) -> bool:
    words = {word.lower() for word in _WORD.findall(tool)}
    return any(map(_READING.fullmatch, words)) and not any(map(_WRITING.fullmatch, words))


@lru_cache(maxsize=4096)
def _advances(tool: str) -> bool:
    return any(_STEPPING.fullmatch(word.lower()) for word in _WORD.findall(tool)) and not _only_reads(tool)


def _loops(calls: Sequence[TrackedCall]) -> Iterator[Waste]:
    """Three or more rounds of the same calls with the same results, with no user message between them."""
    start = 0
    while start < len(calls):
        for period in range(1, _LONGEST_CYCLE + 1):
            end = start + period
            while end < len(calls) and _repeats_in_loop(calls[end - period], calls[end]):
                end += 1
            if end - start >= 3 * period:
                yield Waste("loop", calls[start + period : end], calls[start : start + period])
                start = end - 1
                break
        start += 1


def _repeats_in_loop(before: TrackedCall, current: TrackedCall) -> bool:
    alike = (
        before.signature == current.signature
        and before.user_turns == current.user_turns
        and before.turn != current.turn
    )
    return alike and _comparable(before, current) and _gained_nothing(before, current)
