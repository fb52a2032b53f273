"""The values that a call passes, and whether two values may mean the same."""

import re
from collections.abc import Iterator
from itertools import islice

from knowdo.core.words import stems, words
from knowdo.scans.records import Call

_LONGEST = 300  # characters of a value
_MOST = 40  # values of a call


def values(call: Call) -> list[tuple[str, str]]:
    """The outermost arguments that are one text or number each."""
    if isinstance(call.arguments, str):
        return [("", call.arguments[:_LONGEST])]
    return [
        (str(key)[:_LONGEST], str(value)[:_LONGEST])
        for key, value in islice(call.arguments.items(), _MOST)
        if isinstance(value, str | float) or (type(value) is int and value.bit_length() < 200)
    ]


def passed(call: Call) -> str:
    """The values at any depth, as far as they are worth reading."""
    found: list[str] = []
    queue: list[object] = [call.arguments]
    for value in islice(queue, 10 * _MOST):
        if isinstance(value, dict | list):
            queue += islice(value.values() if isinstance(value, dict) else value, _MOST)
        elif isinstance(value, str | float) or (type(value) is int and value.bit_length() < 200):
            found.append(str(value)[:_LONGEST])
    return " ".join(found)


def related(one: str, other: str) -> bool:
    """Whether one could be a rewording, a part, an abbreviation or a misspelling of the other."""
    first, second = stems(one), stems(other)
    if not first or not second or first & second:
        return True
    if any(a[:4].isalpha() and b.startswith(a[:4]) and len(a) > 2 for a, b in _pairs(first, second)):
        return True
    return _abbreviates(one, other) or _abbreviates(other, one)


def _pairs(first: frozenset[str], second: frozenset[str]) -> Iterator[tuple[str, str]]:
    return (pair for a in first for b in second for pair in ((a, b), (b, a)))


def _abbreviates(short: str, long: str) -> bool:
    initials = "".join(word[0] for word in words(long) if word not in ("of", "the", "and"))
    capitals = re.findall(r"\b[A-Z]{2,6}\b", short.replace(".", ""))
    if len(initials) > 1 and any(each[:2].lower() in initials for each in capitals):
        return True
    return "".join(words(short)) in "".join(words(long)) and not short.strip().isdigit()
