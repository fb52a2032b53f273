"""An episode with its values taken out: which tools were called, and where each argument came from."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from knowdo.core.seeds import derive_seed
from knowdo.core.types import Json
from knowdo.data.workflows import ARGUMENT, TOOL

_MOST_ARGUMENTS, _MOST_LEAVES, _MOST_WORDS, _LONGEST_TEXT = 16, 2000, 48, 50_000
_SHORT_VALUE = 3  # words
_LETTERS = re.compile(r"[^\W\d_]+")
_HASHED = re.compile(r"k[0-9]{8}")
_PLAIN_WORD = re.compile(r"(?<![^\s(])[^\W\d_]{3,20}(?=[.,;:!?)]*(?:\s|$))")
_FILLER = frozenset(
    re.findall(
        r"\w+",
        "about all also and any are been but can could did does for from had has have her his how its just "
        "like may need not now our out please she should some than thank thanks that the their them then "
        "there these they this want was were what when which who will with would yes you your",
    )
)


@dataclass(frozen=True)
class SuccessfulCall:
    """A call that worked, values and all."""

    user_text: str
    """What the user said since the call before."""
    tool: str
    arguments: Json
    result: str


class Argument(NamedTuple):
    name: str
    value: int
    """Equal values of one episode have equal numbers."""
    source: int | None
    """The move in whose result the value first stood."""


class Move(NamedTuple):
    tool: str
    arguments: tuple[Argument, ...]
    repeated: bool = False


@dataclass(frozen=True)
class Outline:
    task: int
    """Episodes of one task count once."""
    moves: tuple[Move, ...]
    marks: tuple[int, ...]
    """Of the request's plain words. A word is spelt out only once it has recurred."""

    @property
    def tools(self) -> tuple[str, ...]:
        return tuple(move.tool for move in self.moves)


def mark(word: str) -> int:
    return int(word[1:]) if _HASHED.fullmatch(word) else derive_seed("word", word) % 2**24


def hashed(word: str) -> str:
    """A keyword that does not spell the word out, and has the same mark."""
    return f"k{mark(word):08}"


def with_hashes(text: str) -> str:
    """So that a search for the text also finds the hashed keywords of its words."""
    return " ".join([text, *map(hashed, _LETTERS.findall(text.lower()))])


def task_of(calls: Sequence[SuccessfulCall]) -> int:
    """Episodes that open alike are one task, so a retry or a conversation that goes on is no recurrence."""
    return derive_seed(*(ascii((call.user_text, call.tool, call.arguments)) for call in calls[:2])) % 2**32


def outline(task: int, calls: Sequence[SuccessfulCall]) -> Outline:
    """Calls of one tool in a row are one move, unless each feeds the next."""
    moves: list[Move] = []
    texts: list[tuple[int | None, str]] = []
    numbers: dict[object, int] = {}
    for call in calls:
        texts.append((None, call.user_text[:_LONGEST_TEXT].casefold()))
        if not re.fullmatch(TOOL, call.tool) or call.tool != " ".join(call.tool.split()):
            continue
        arguments = []
        for name in sorted(name for name in call.arguments if re.fullmatch(ARGUMENT, name))[:_MOST_ARGUMENTS]:
            leaves = tuple(leaf for leaf in _leaves(call.arguments[name]) if len(leaf) > 1)
            sources = [at for leaf in leaves[:_MOST_ARGUMENTS] if (at := _source(leaf, texts)) is not None]
            number = numbers.setdefault(leaves or object(), len(numbers))
            arguments.append(Argument(name, number, max(sources, default=None)))
        fed = any(argument.source == len(moves) - 1 for argument in arguments)
        if not moves or moves[-1].tool != call.tool or fed:
            moves.append(Move(call.tool, tuple(arguments)))
        elif moves[-1].arguments != tuple(arguments):
            moves[-1] = moves[-1]._replace(repeated=True)
        texts.append((len(moves) - 1, "\n".join(_leaves(_decoded(call.result), keys=True))))
    return Outline(task, tuple(moves), tuple(sorted(map(mark, plain_words(calls)))))


def _source(leaf: str, texts: Iterable[tuple[int | None, str]]) -> int | None:
    whole = rf"(?<![a-z0-9_]){re.escape(leaf)}(?![a-z0-9_])"
    return next((at for at, text in texts if leaf in text and re.search(whole, text)), None)


def _decoded(result: str) -> Any:
    try:
        return json.loads(result)
    except (ValueError, RecursionError):
        return result


def _leaves(value: Any, keys: bool = False) -> Iterator[str]:
    pending = [value]
    for _ in range(_MOST_LEAVES):
        if not pending:
            return
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*(item if keys else ()), *item.values()]
        elif isinstance(item, list):
            pending += item
        elif item is not None and not isinstance(item, bool):
            yield str(item)[:_LONGEST_TEXT].strip().casefold()


def _values(calls: Sequence[SuccessfulCall]) -> Iterator[list[str]]:
    """The words of each value that was passed or returned."""
    for call in calls:
        for part in (call.arguments, _decoded(call.result)):
            yield from map(_LETTERS.findall, _leaves(part))


def value_words(calls: Sequence[SuccessfulCall]) -> set[str]:
    """Those of names and labels, which are values wherever they stand. Prose is left out."""
    return {word for words in _values(calls) if len(words) <= _SHORT_VALUE for word in words}


def plain_words(calls: Sequence[SuccessfulCall]) -> list[str]:
    """The user's words that can be no value: in lower case, all letters, and in no argument or result."""
    said = _PLAIN_WORD.findall(" ".join(call.user_text for call in calls)[:_LONGEST_TEXT])
    barred = _FILLER.union(*_values(calls))
    plain = [word for word in dict.fromkeys(said) if word.islower() and word.casefold() not in barred]
    return plain[:_MOST_WORDS]
