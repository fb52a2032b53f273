"""Reading a worked solution: its steps, and the answer on which it ends."""

import re
from collections.abc import Sequence
from itertools import accumulate

from knowdo.core import quantities
from knowdo.core.answers import states
from knowdo.core.items import Expected

SOURCE = "Source:"
"""Starts the line in which a remedy cites a document. It is no part of the answer."""

_TAIL = 4000  # characters in which a conclusion is sought
_DECLARED = re.compile(
    r"(?:^|[ \t])####(?=[ \t]*[-$\d])|\\boxed(?=\{)|^A:(?=[^\n]*\s*\Z)|<answer>|\"(?:final_)?answer\" ?:"
    r"|^[ \t#*_>-]{0,8}(?:(?:the |my )?(?:final|correct|revised) )?answer[ \t*_]{0,4}(?:[:=][*_]{0,2}|$)",
    re.I | re.M,
)
_IN_PROSE = re.compile(
    r"(?<!this )(?<!that )(?<!your )\banswer[ \t*_]{0,4}(?:[:=](?![*_ ]*\n.*\n)|is\b:?)"
    r"(?!\W*(?:correct|right|wrong|incorrect|consistent|verified|reasonable|based)\b)",
    re.I,
)
_SENTENCE_END = re.compile(
    r"(?<=\S[.!?])(?<!^\d\.)(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr)\.)(?<!\bMrs\.)[ \t]+(?=[A-Z])"
)
_NUMBERING = re.compile(r"^[ \t*#]*(?:step \d{1,2}\b|\d{1,2}[.)](?=\**[ \t]+\S+[ \t]+\S))", re.I | re.M)
_NOTATION = (
    (r"\\(?:text\w*|math[a-z]{2})\{([^{}]*)\}", r"\1"),
    (r"(?<=\d)\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}", r" \1/\2"),
    (r"\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}", r"\1/\2"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\u2212|\u2013(?=\d)", "-"),
    (r"\{,\}", ","),
    (r"(?<=\d)(?:\\[,!]|[ \u00a0\u202f])(?=\d{3}\b(?!/))|\\(?=[$%])|\\left|\\right|<<[^<>\n]{0,80}>>", ""),
)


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


def as_number(answer: str) -> float | None:
    """An answer that is one number in any notation, such as a fraction in LaTeX."""
    return quantities.alone(_plain(answer))


def final_answer(text: str) -> str | None:
    """In a form that is the same for replies that agree: a number if it ends on one, or else words."""
    if readings := _readings(plain := _plain(text)):
        return f"{readings[0] + 0.0:.12g}"
    return _words(_marked(plain) or "".join(steps_of(plain)[-1:])) or None


def ends_right(text: str, expected: Sequence[Expected]) -> bool:
    """A value that is only passed on the way, or is one of several offered, does not count."""
    plain = _plain(text)
    readings, marked, steps = _readings(plain), _marked(plain), steps_of(plain)
    places = [marked] if marked else [*steps[:1], *steps[-1:]]
    return all(
        any(_says(place, _plain(spelling)) for place in places for spelling in value.spellings)
        if value.number is None
        else any(abs(reading - value.number) <= value.tolerance + 1e-9 for reading in readings)
        for value in expected
    )


def _says(place: str, spelling: str) -> bool:
    """A formula must be all that is said. Words may stand in a sentence that offers no other."""
    if _words(place) == _words(spelling) != "":
        return True
    hedged = place.endswith("?") or place.count(" or ") > spelling.count(" or ")
    return not (hedged or re.search(r"[\\^=/]", spelling)) and states(
        place, [Expected(spellings=(spelling,))]
    )


def _words(text: str) -> str:
    words = re.findall(r"[^\W_]+|[-+^/=]|(?<=\w)#", text.casefold())
    return " ".join(word for word in words if word not in ("the", "an") or len(words) == 1)


def _plain(text: str) -> str:
    text = text.partition(f"\n\n{SOURCE} ")[0][-_TAIL:]
    for written, plain in _NOTATION:
        text = re.sub(written, plain, text)
    return _NUMBERING.sub("", text)


def _marked(text: str) -> str:
    """What follows the last marker of an answer. Prose overrules a declared one only with a number."""
    declared, said = (
        next(
            ((m.end(), a) for m in reversed([*marker.finditer(text)]) if (a := _after(text[m.end() :]))), None
        )
        for marker in (_DECLARED, _IN_PROSE)
    )
    if declared and not (said and said[0] > declared[0] and re.match(r"\W*\d", said[1])):
        return declared[1]
    return said[1] if said else ""


def _after(rest: str) -> str:
    """The content of a box, or else the rest of the sentence."""
    if rest.startswith("{"):
        depths = accumulate({"{": 1, "}": -1}.get(mark, 0) for mark in rest)
        return rest[1 : next((at for at, depth in enumerate(depths) if not depth), len(rest))].strip()
    line = re.search(r"^.*?[^\W_].*", re.split(r'</answer>|, ?"\w+" ?:', rest, maxsplit=1)[0], re.M)
    return _SENTENCE_END.split(line[0].strip())[0] if line else ""


def _readings(text: str) -> list[float]:
    if marked := _marked(text):
        return quantities.readings(marked, first=True)
    steps = steps_of(text)
    line = next((step for step in reversed(steps) if quantities.has_number(step)), "".join(steps[-1:]))
    return quantities.readings(line, first=False)
