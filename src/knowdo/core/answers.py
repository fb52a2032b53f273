"""Checking a free reply against the values that it should state."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from knowdo.core.items import Expected
from knowdo.core.parsing import numbers

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
SMALL_NUMBERS = {word: float(value) for value, word in enumerate(_SMALL.split())}
NUMBER_WORD = re.compile(
    rf"(?<![\w-])({'|'.join(SMALL_NUMBERS)})(?![\w-]| (?:hundred|thousand|million|of)\b)", re.I
)
_LIST_NUMBER = re.compile(r"^[ \t*#]*(\d{1,2})[.):]\**[ \t]+(?=\S)", re.M)
_STEP = re.compile(r"\b(?:steps?|premise|statement) \d{1,2}\b", re.I)
_LEAD = r"(?:^|\b(?:is|answer|option)\b)\W*"

_SCALES = {"%": 0.01, "percent": 0.01, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_ALONE = r"(?<![\w.,/])"
_SCALED = re.compile(rf"{_ALONE}(-?\d{{1,15}}(?:\.\d{{1,15}})?) ?({'|'.join(_SCALES)})")
_FRACTION = re.compile(
    rf"{_ALONE}(\d{{1,3}})/([1-9]\d{{0,2}})(?![\d/])|\\frac\{{(\d{{1,3}})\}}\{{([1-9]\d{{0,2}})\}}"
)
_CONTINENTAL = re.compile(
    rf"{_ALONE}(-?\d{{1,3}}(?:[. \u00a0\u202f]\d{{3}}){{1,5}}|-?\d{{1,15}})(?:,(\d\d?))?(?![\d]|[.,]\d)"
)


def states(text: str, expected: Sequence[Expected]) -> bool:
    """Whether every expected value stands plainly somewhere in the text, list numbering aside."""
    return _all_in(expected, _numbers(text), text)


def is_right(reply: str, question: str, expected: Sequence[Expected]) -> bool:
    """Where the question holds the answer's value too, only the reply's conclusion can show it."""
    if states(question, expected):
        sentences = re.split(r"(?<=[.!?])\s+|\n", reply.strip())
        numeric = any(value.number is not None for value in expected)
        reply = next((s for s in reversed(sentences) if _numbers(s)), "") if numeric else sentences[0]
    return _all_in(expected, [*_numbers(reply), *_other_readings(reply)], reply)


def _all_in(expected: Sequence[Expected], found: Sequence[float], text: str) -> bool:
    folded = _folded(text)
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
        SMALL_NUMBERS[word.lower()] for word in NUMBER_WORD.findall(plain) if word.isascii()
    ]


def _other_readings(text: str) -> Iterator[float]:
    """Numbers written as 2 million, 25%, 1/2, 1 440 or 12,50."""
    for figure, scale in _SCALED.findall(text):
        yield float(figure) * _SCALES[scale]
    for parts in _FRACTION.findall(text):
        top, bottom = filter(None, parts)
        yield int(top) / int(bottom)
    for whole, decimals in _CONTINENTAL.findall(text):
        digits = re.sub(r"[^-\d]", "", whole)
        # Without a decimal comma, 1.440 is a fraction.
        if decimals or (digits != whole and "." not in whole):
            yield float(f"{digits}.{decimals or 0}")


def _folded(text: str) -> str:
    letters = unicodedata.normalize("NFKD", " ".join(text.split()).casefold())
    return re.sub("[\u0300-\u036f]", "", letters)


def _pattern(spelling: str) -> str:
    """A letter, a yes or a no turns up in any prose, so it counts only where it is given as the answer."""
    if spelling in ("yes", "no", "true", "false") or (len(spelling) == 1 and spelling.isascii()):
        return rf"{_LEAD}{re.escape(spelling)}(?![\w']| \w)"
    return rf"(?<!\w)(?<!\bnot ){re.escape(spelling)}(?!\w)"
