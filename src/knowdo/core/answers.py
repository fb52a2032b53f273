"""Checking a free reply against the values that it should state."""

import re
from collections.abc import Sequence

from knowdo.core.items import Expected
from knowdo.core.parsing import numbers

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_WORDS = {word: float(value) for value, word in enumerate(_SMALL.split())}
_WORD = re.compile(rf"(?<![\w-])({'|'.join(_WORDS)})(?![\w-]| (?:hundred|thousand|million|of)\b)", re.I)
_LIST_NUMBER = re.compile(r"^[ \t*#]*(\d{1,2})[.):]\**[ \t]+(?=\S)", re.M)
_STEP = re.compile(r"\b(?:steps?|premise|statement) \d{1,2}\b", re.I)
_LEAD = r"(?:^|\b(?:is|answer|option)\b)\W*"


def states(text: str, expected: Sequence[Expected]) -> bool:
    """Whether every expected value stands somewhere in the text, list numbering aside."""
    found, folded = _numbers(text), " ".join(text.split()).casefold()
    return all(_among(value, found) or _spelt(value, folded) for value in expected)


def is_right(reply: str, question: str, expected: Sequence[Expected]) -> bool:
    """Where the question holds the answer's value too, only the reply's conclusion can show it."""
    if states(question, expected):
        sentences = re.split(r"(?<=[.!?])\s+|\n", reply.strip())
        numeric = any(value.number is not None for value in expected)
        reply = next((s for s in reversed(sentences) if _numbers(s)), "") if numeric else sentences[0]
    return states(reply, expected)


def _numbers(text: str) -> list[float]:
    plain = _STEP.sub("", text).replace("{,}", ",")
    if len(_LIST_NUMBER.findall(plain)) > 1:  # a lone "21. That is..." is an answer
        plain = _LIST_NUMBER.sub("", plain)
    return numbers(plain) + [_WORDS[word.lower()] for word in _WORD.findall(plain) if word.isascii()]


def _among(value: Expected, found: Sequence[float]) -> bool:
    return value.number is not None and any(abs(n - value.number) <= value.tolerance + 1e-9 for n in found)


def _spelt(value: Expected, folded: str) -> bool:
    return any(
        re.search(_pattern(" ".join(spelling.split()).casefold()), folded) for spelling in value.spellings
    )


def _pattern(spelling: str) -> str:
    """A letter, a yes or a no turns up in any prose, so it counts only where it is given as the answer."""
    if spelling in ("yes", "no", "true", "false") or (len(spelling) == 1 and spelling.isascii()):
        return rf"{_LEAD}{re.escape(spelling)}(?![\w']| \w)"
    return rf"(?<!\w){re.escape(spelling)}(?!\w)"
