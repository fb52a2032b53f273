"""Reading a worked solution: its steps, and the answer on which it ends."""

import math
import re
from collections.abc import Sequence

from knowdo.core.answers import SMALL_NUMBERS, states
from knowdo.core.items import Expected

SOURCE = "Source:"
"""Starts the line in which a remedy cites a document. It is no part of the answer."""

_TAIL = 4000  # characters in which a conclusion is sought
_MARKER = re.compile(
    r"(?:^|[ \t])####(?=[ \t]*[-$\d])|\\boxed(?=\{)|^A:|\banswer[ \t*_]{0,4}(?::|=|is\b:?)", re.I | re.M
)
_FIGURE = r"\d{1,3}(?:,\d{3}){1,9}(?!\d)(?:\.\d{1,15})?|\d{1,30}(?:\.\d{1,15})?|\.\d{1,15}"
_SCALES = {"%": 0.01, "percent": 0.01, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_NUMBER = re.compile(
    rf"(?<![\w.^])(?P<sign>(?<![)%])-)?[$\u20ac\u00a3]?(?P<top>{_FIGURE})(?!\d)(?:/(?P<bottom>[1-9]\d{{0,8}}))?"
    rf"(?: ?(?P<scale>{'|'.join(_SCALES)}))?",
    re.I,
)
_WORD = re.compile(rf"(?<![\w-])({'|'.join(SMALL_NUMBERS)})(?![\w-]| (?:hundred|thousand|million|of)\b)")
_SENTENCE_END = re.compile(r"(?<=\S[.!?])(?<!^\d\.)[ \t]+(?=[A-Z])")
_NUMBERING = re.compile(r"^[ \t*#]*(?:step \d{1,2}\b|\d{1,2}[.)](?=\**[ \t]+\S+[ \t]+\S))", re.I | re.M)


def steps_of(text: str, most: int | None = None) -> tuple[str, ...]:
    """Its lines, or the sentences of a lone line. Beyond `most`, neighbours are joined."""
    steps = [line.strip() for line in text.splitlines() if re.search(r"[^\W_]", line)]
    steps = _SENTENCE_END.split(steps[0]) if len(steps) == 1 else steps
    count = min(len(steps), most or len(steps))
    return tuple(
        "\n".join(steps[len(steps) * at // count : len(steps) * (at + 1) // count]) for at in range(count)
    )


def concludes(step: str) -> bool:
    return bool(_marked(_plain(step)))


def final_answer(text: str) -> str | None:
    """In a form that is the same for replies that agree: a number if it ends on one, or else words."""
    if readings := _readings(plain := _plain(text)):
        return f"{readings[0] + 0.0:.12g}"
    words = re.findall(r"[^\W_]+", (_marked(plain) or "".join(steps_of(plain)[-1:])).casefold())
    return " ".join(word for word in words if word not in ("the", "an") or len(words) == 1) or None


def ends_right(text: str, expected: Sequence[Expected]) -> bool:
    """A value that is only passed on the way, or is one of several offered, does not count."""
    plain = _plain(text)
    readings, marked, steps = _readings(plain), _marked(plain), steps_of(plain)
    places = [marked] if marked else [*steps[:1], *steps[-1:]]
    return all(
        any(states(place, [value]) for place in places)
        if value.number is None
        else any(abs(reading - value.number) <= value.tolerance + 1e-9 for reading in readings)
        for value in expected
    )


def _plain(text: str) -> str:
    text = text.partition(f"\n\n{SOURCE} ")[0][-_TAIL:].replace("\u2212", "-")
    text = re.sub(r"\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}", r"\1/\2", text).replace("{,}", ",")
    text = re.sub(r"(?<=\d)(?:\\[,!]|[\u00a0\u202f])(?=\d{3})|\\(?=[$%])|<<[^<>\n]{0,80}>>", "", text)
    return _NUMBERING.sub("", text)


def _marked(text: str) -> str:
    """What follows the last marker of an answer, up to the end of its sentence."""
    for marker in reversed([*_MARKER.finditer(text)]):
        rest = text[marker.end() :]
        if rest.startswith("{"):
            rest = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", rest).partition("}")[0]
        line = next(iter(steps_of(rest)), "")
        # "The answer is correct" is a remark on the answer before it.
        if line and not re.match(r"(?i)\W*(?:correct|right|wrong|incorrect|consistent|verified)\b", line):
            return _SENTENCE_END.split(line)[0]
    return ""


def _readings(text: str) -> list[float]:
    """The number on which the text ends, and what else it could mean, as 25% may be 25 or 0.25."""
    if marked := _marked(text):
        result = marked.rpartition("=")[2]
        found = _numbers(result)
        hedged = len(found) > 1 and re.match(r"\W*or\b", result[found[0].end() :])
        return _values(found[0]) if found and not hedged else []
    line = next((step for step in reversed(steps_of(text)) if _NUMBER.search(step)), text)
    bold = [number for part in re.findall(r"\*\*([^*]+)\*\*", line) for number in _NUMBER.finditer(part)]
    found = bold or _numbers(line)
    return _values(found[-1]) if found else []


def _numbers(text: str) -> list[re.Match[str]]:
    spelt = _WORD.sub(lambda word: f"{SMALL_NUMBERS[word[1]]:g}", text.lower())
    return [*_NUMBER.finditer(text)] or [*_NUMBER.finditer(spelt)]


def _values(number: re.Match[str]) -> list[float]:
    value = float(number["top"].replace(",", "")) / int(number["bottom"] or 1)
    value = math.copysign(value, -1 if number["sign"] else 1)
    scale = _SCALES.get((number["scale"] or "").lower(), 1.0)
    return [value * scale, value] if scale > 1 else [value, value * scale]
