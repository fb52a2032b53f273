"""Calls that could bring nothing new: repeats, unchanged retries and loops."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Literal

from knowdo.scans.metrics import failed
from knowdo.traces.episodes import Call, Episode

_LONGEST_CYCLE = 6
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
_AGAIN = re.compile(r"\b(?:re-?try|try(?:ing)? (?:\w+ ){0,2}again)\b", re.I)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


@dataclass(frozen=True, slots=True)
class Made:
    number: int
    turn: int
    call: Call
    same: tuple[str, str]
    """Equal for calls that ask the same."""
    failed: bool
    user_turns: int
    """How often the user had spoken."""
    bidden: bool
    """The user has just asked for another try."""


@dataclass(frozen=True, slots=True)
class Waste:
    kind: Literal["repeat", "retry", "loop", "undecided"]
    """Undecided: a call is made again, and the log lacks a result that would tell whether in vain."""
    calls: Sequence[Made]
    """Those that were wasted."""
    like: Sequence[Made]
    """The earlier call, or the loop's first round."""


def waste(episode: Episode) -> Iterator[Waste]:
    """Calls are not compared across what could not be read, which may have changed anything."""
    threads: dict[tuple[str, int], list[Made]] = defaultdict(list)
    heard, breaks, numbers = 0, 0, count()
    for index, turn in enumerate(episode.turns):
        heard += bool(turn.user_text)
        bidden = bool(turn.calls and _AGAIN.search(turn.user_text, 0, 2000))
        breaks += not turn.whole
        for call in () if turn.partial else turn.calls:
            same = call.name, written(call)
            made = Made(next(numbers), index, call, same, failed(call), heard, bidden)
            threads[turn.thread, breaks].append(made)
    for calls in threads.values():
        if len({made.same for made in calls}) < len(calls):
            yield from _again(calls)
            yield from _loops(calls)


def written(call: Call) -> str:
    if isinstance(call.arguments, str):
        return call.arguments.strip()
    return json.dumps(call.arguments, sort_keys=True, ensure_ascii=False)


def _again(calls: Sequence[Made]) -> Iterator[Waste]:
    """A call that may have changed something wipes the slate. So does the user, except for a failed call."""
    earlier: dict[tuple[str, str], Made] = {}
    for made in calls:
        before = earlier.get(made.same)
        if before and _in_vain(before, made) and (before.failed or before.user_turns == made.user_turns):
            if _shown(before, made):
                yield Waste("retry" if before.failed else "repeat", [made], [before])
            else:
                yield Waste("undecided", [made], [before])
        if not made.failed and not _reads(made.call.name):
            earlier.clear()
        earlier[made.same] = made


def _shown(before: Made, made: Made) -> bool:
    """Two equal calls in one turn need no results: the agent had seen neither."""
    return before.turn == made.turn or all(
        one.failed or one.call.result is not None for one in (before, made)
    )


def _in_vain(before: Made, made: Made) -> bool:
    """A retry that works is no waste, nor is a call whose result differs, polling, or a further step."""
    old, new = before.call.result, made.call.result
    if before.failed:
        return not made.bidden and (made.failed or (new is None and before.turn != made.turn))
    if made.failed or _steps(made.call.name) or (old is not None and new is not None and old != new):
        return False
    return not (old and _WAITING.search(old, 0, 200))


@lru_cache(maxsize=4096)
def _reads(tool: str) -> bool:
    words = {word.lower() for word in _WORD.findall(tool)}
    return any(map(_READING.fullmatch, words)) and not any(map(_WRITING.fullmatch, words))


@lru_cache(maxsize=4096)
def _steps(tool: str) -> bool:
    return any(_STEPPING.fullmatch(word.lower()) for word in _WORD.findall(tool)) and not _reads(tool)


def _loops(calls: Sequence[Made]) -> Iterator[Waste]:
    """Three rounds or more of the same calls with the same results, with no word from the user."""
    start = 0
    while start < len(calls):
        for period in range(1, _LONGEST_CYCLE + 1):
            end = start + period
            while end < len(calls) and _echoes(calls[end - period], calls[end]):
                end += 1
            if end - start >= 3 * period:
                yield Waste("loop", calls[start + period : end], calls[start : start + period])
                start = end - 1
                break
        start += 1


def _echoes(before: Made, made: Made) -> bool:
    alike = before.same == made.same and before.user_turns == made.user_turns and before.turn != made.turn
    return alike and _shown(before, made) and _in_vain(before, made)
