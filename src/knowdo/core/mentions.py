"""Whether a value stands anywhere in a text. Worlds use it to keep an answer out of its question.

It grades no reply. A change to it changes the items that are generated.
"""

import re
import unicodedata
from collections.abc import Sequence

from knowdo.core.items import Expected
from knowdo.core.parsing import numbers

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_SMALL_NUMBERS = {word: float(value) for value, word in enumerate(_SMALL.split())}
_NUMBER_WORD = re.compile(
    rf"(?<![\w-])({'|'.join(_SMALL_NUMBERS)})(?![\w-]| (?:hundred|thousand|million|of)\b)", re.I
)
_LIST_NUMBER = re.compile(r"^[ \t*#]*(\d{1,2})[.):]\**[ \t]+(?=\S)", re.M)
_STEP = re.compile(r"\b(?:steps?|premise|statement) \d{1,2}\b", re.I)
_LEAD = r"(?:^|\b(?:is|answer|option)\b)\W*"


def states(text: str, expected: Sequence[Expected]) -> bool:
    """Whether every expected value stands plainly somewhere in the text, list numbering aside."""
    found, folded = _numbers(text), _folded(text)
    return all(
        (value.number is not None and any(abs(n - value.number) <= value.tolerance + 1e-9 for n in found))
        or any(re.search(_pattern(_folded(spelling)), folded) for spelling in value.spellings)
        for value in expected
    )


def _numbers(text: str) -> list[float]:
    plain = _STEP.sub("", text).replace("{,}", ",")
    if len(_LIST_NUMBER.findall(plain)) > 1:  # a lone "21. That is..." is an answer
        plain = _LIST_NUMBER.sub("", plain)
    return numbers(plain) + [
        _SMALL_NUMBERS[word.lower()] for word in _NUMBER_WORD.findall(plain) if word.isascii()
    ]


def _folded(text: str) -> str:
    letters = unicodedata.normalize("NFKD", " ".join(text.split()).casefold())
    return re.sub("[\u0300-\u036f]", "", letters)


def _pattern(spelling: str) -> str:
    """A letter, a yes or a no turns up in any prose, so it counts only where it is given as the answer."""
    if spelling in ("yes", "no", "true", "false") or (len(spelling) == 1 and spelling.isascii()):
        return rf"{_LEAD}{re.escape(spelling)}(?![\w']| \w)"
    return rf"(?<!\w)(?<!\bnot ){re.escape(spelling)}(?!\w)"
