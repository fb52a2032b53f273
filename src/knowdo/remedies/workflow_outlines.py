"""Reduces an episode to an outline: which tools were called, and where each argument came from.

An outline holds none of the episode's values, so it can be stored without keeping users' data.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from knowdo.core.seeds import derive_seed
from knowdo.core.types import Json
from knowdo.data.workflows import ARGUMENT_PATTERN, TOOL_PATTERN

_MAX_ARGUMENTS, _MAX_LEAVES, _MAX_WORDS, _MAX_CHARS = 16, 2000, 48, 50_000
_SHORT_VALUE = 3  # words
_LETTERS = re.compile(r"[^\W\d_]+")
_HASHED = re.compile(r"k[0-9]{8}")
_PLAIN_WORD = re.compile(r"(?<![^\s(])[^\W\d_]{3,20}(?=[.,;:!?)]*(?:\s|$))")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "about all also and any are been but can could did does for from had has have her his how its just "
        "like may need not now our out please she should some than thank thanks that the their them then "
        "there these they this want was were what when which who will with would yes you your",
    )
)


@dataclass(frozen=True)
class SuccessfulCall:
    """A tool call that worked, with its arguments and its result."""

    user_text: str
    """What the user said since the call before."""
    tool: str
    arguments: Json
    result: str


class ArgumentOutline(NamedTuple):
    """An argument without its value. It is stored as a JSON array, so the order of the fields is fixed."""

    name: str
    value: int
    """A number for the value. Equal values in one episode get the same number."""
    source: int | None
    """The index of the call whose result first held the value, or None if it came from elsewhere."""


class CallOutline(NamedTuple):
    """A call, or a run of calls to one tool. It is stored as a JSON array, like its arguments."""

    tool: str
    arguments: tuple[ArgumentOutline, ...]
    repeated: bool = False


@dataclass(frozen=True)
class Outline:
    """An episode's calls, without their values."""

    task: int
    """Identifies the task, so that several episodes of one task count once."""
    moves: tuple[CallOutline, ...]
    marks: tuple[int, ...]
    """Hashes of the request's plain words. A word is stored as text only once it has recurred."""

    @property
    def tools(self) -> tuple[str, ...]:
        """The names of the tools, in the order of the calls."""
        return tuple(move.tool for move in self.moves)


def word_hash(word: str) -> int:
    """A 24-bit hash of a word. A keyword from `hashed_keyword` gives the hash of its word."""
    return int(word[1:]) if _HASHED.fullmatch(word) else derive_seed("word", word) % 2**24


def hashed_keyword(word: str) -> str:
    """A keyword that stands for a word without revealing it."""
    return f"k{word_hash(word):08}"


def with_hashes(text: str) -> str:
    """The text followed by the hashed keyword of each word, so that a search also finds those."""
    return " ".join([text, *map(hashed_keyword, _LETTERS.findall(text.lower()))])


def task_id(calls: Sequence[SuccessfulCall]) -> int:
    """A task id from the first two calls, so that a retry or a longer conversation is the same task."""
    return derive_seed(*(ascii((call.user_text, call.tool, call.arguments)) for call in calls[:2])) % 2**32


def outline(task: int, calls: Sequence[SuccessfulCall]) -> Outline:
    """The outline of an episode. Consecutive calls to one tool are merged, unless one feeds the next."""
    moves: list[CallOutline] = []
    texts: list[tuple[int | None, str]] = []
    numbers: dict[object, int] = {}
    for call in calls:
        texts.append((None, call.user_text[:_MAX_CHARS].casefold()))
        if not re.fullmatch(TOOL_PATTERN, call.tool) or call.tool != " ".join(call.tool.split()):
            continue
        arguments = []
        for name in sorted(name for name in call.arguments if re.fullmatch(ARGUMENT_PATTERN, name))[
            :_MAX_ARGUMENTS
        ]:
            leaves = tuple(leaf for leaf in _leaves(call.arguments[name]) if len(leaf) > 1)
            sources = [at for leaf in leaves[:_MAX_ARGUMENTS] if (at := _source(leaf, texts)) is not None]
            number = numbers.setdefault(leaves or object(), len(numbers))
            arguments.append(ArgumentOutline(name, number, max(sources, default=None)))
        fed = any(argument.source == len(moves) - 1 for argument in arguments)
        if not moves or moves[-1].tool != call.tool or fed:
            moves.append(CallOutline(call.tool, tuple(arguments)))
        elif moves[-1].arguments != tuple(arguments):
            moves[-1] = moves[-1]._replace(repeated=True)
        texts.append((len(moves) - 1, "\n".join(_leaves(_parse_result(call.result), keys=True))))
    return Outline(task, tuple(moves), tuple(sorted(map(word_hash, plain_words(calls)))))


def _source(leaf: str, texts: Iterable[tuple[int | None, str]]) -> int | None:
    """The index of the call whose result first holds this value. None if the user said it first."""
    whole = rf"(?<![a-z0-9_]){re.escape(leaf)}(?![a-z0-9_])"
    return next((at for at, text in texts if leaf in text and re.search(whole, text)), None)


def _parse_result(result: str) -> Any:
    try:
        return json.loads(result)
    except (ValueError, RecursionError):
        return result


def _leaves(value: Any, keys: bool = False) -> Iterator[str]:
    """The strings and numbers inside a JSON value, as lower-case text."""
    pending = [value]
    for _ in range(_MAX_LEAVES):
        if not pending:
            return
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*(item if keys else ()), *item.values()]
        elif isinstance(item, list):
            pending += item
        elif item is not None and not isinstance(item, bool):
            yield str(item)[:_MAX_CHARS].strip().casefold()


def _values(calls: Sequence[SuccessfulCall]) -> Iterator[list[str]]:
    """The words of each value that was passed or returned."""
    for call in calls:
        for part in (call.arguments, _parse_result(call.result)):
            yield from map(_LETTERS.findall, _leaves(part))


def value_words(calls: Sequence[SuccessfulCall]) -> set[str]:
    """The words of short values such as names and labels, which must never become keywords."""
    return {word for words in _values(calls) if len(words) <= _SHORT_VALUE for word in words}


def plain_words(calls: Sequence[SuccessfulCall]) -> list[str]:
    """The user's words that cannot be values: lower case, all letters, and in no argument or result."""
    words = _PLAIN_WORD.findall(" ".join(call.user_text for call in calls)[:_MAX_CHARS])
    excluded = _STOP_WORDS.union(*_values(calls))
    plain = [word for word in dict.fromkeys(words) if word.islower() and word.casefold() not in excluded]
    return plain[:_MAX_WORDS]
