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
_LIST_NUMBER = re.compile(r"^[ \t*#]*(?:step )?\d{1,2}[.):]\**[ \t]+(?=\S)", re.I | re.M)


def states(text: str, expected: Sequence[Expected]) -> bool:
    """Whether every expected value stands somewhere in the text, list numbering aside."""
    plain = _LIST_NUMBER.sub("", text).replace("{,}", ",")
    found = numbers(plain) + [_WORDS[word.lower()] for word in _WORD.findall(plain) if word.isascii()]
    folded = " ".join(text.split()).casefold()
    return all(_among(value, found) or _spelt(value, folded) for value in expected)


def _among(value: Expected, found: Sequence[float]) -> bool:
    return value.number is not None and any(abs(n - value.number) <= value.tolerance + 1e-9 for n in found)


def _spelt(value: Expected, folded: str) -> bool:
    patterns = (re.escape(" ".join(spelling.split()).casefold()) for spelling in value.spellings)
    return any(re.search(rf"(?<!\w){pattern}(?!\w)", folded) for pattern in patterns)
