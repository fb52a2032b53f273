"""Reading reasoning, actions and numbers out of a model's text."""

import re
from collections.abc import Sequence

_THINK = "think|thinking|thought"
_OPEN = re.compile(rf"<(?:{_THINK})>", re.I)
_CLOSE = re.compile(rf"</(?:{_THINK})>", re.I)

_NUMBER = (
    r"[-+\u2212]?[$\u20ac\u00a3]?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
)
_ANY_NUMBER = re.compile(rf"(?<![\w.]){_NUMBER}")
_ONE_NUMBER = re.compile(_NUMBER)

_MARKS = r"""*_`$"'\u2018\u2019\u201c\u201d"""
_LEAD = re.compile(
    rf"\s+|[{_MARKS}\[(<{{]|\\(?:boxed|text\w*|mathrm)\{{|\\[(\[]|(?:the|press|button|arm|option)\s", re.I
)
_WORD_GOES_ON = re.compile(r"[^\W_]|[-_.'][^\W_]")
_TRAIL = rf"[ \t{_MARKS}\])>}}]*"
_ALTERNATIVE = re.compile(rf"{_TRAIL}(?:[/|]|,? ?(?:or|and)\b|,)", re.I)
_CLAUSE_ENDS = re.compile(rf"{_TRAIL}(?:$|[\n.,/|]|or\b|and\b)", re.I)
_NOTHING_MORE = re.compile(rf"(?:[\s.!{_MARKS}\])>}}])*$")
_MAX_LEADS = 12


def split_reasoning(text: str) -> tuple[str, str]:
    """Part inline thinking from the answer: (reasoning, answer).

    Either tag may be missing. A chat template can open the thought inside the prompt, and a token
    limit can cut it before it closes; a thought that never closes holds no answer.
    """
    thoughts, answer, at = [], [], 0
    opened, closed = _OPEN.search(text), _CLOSE.search(text)
    if closed and (not opened or closed.start() < opened.start()):
        thoughts.append(text[: closed.start()])
        at = closed.end()
    while opened := _OPEN.search(text, at):
        answer.append(text[at : opened.start()])
        closed = _CLOSE.search(text, opened.end())
        thoughts.append(text[opened.end() : closed.start() if closed else None])
        at = closed.end() if closed else len(text)
    answer.append(text[at:])
    return "\n".join(thought.strip() for thought in thoughts).strip(), "".join(answer).strip()


def open_thought(text: str) -> str | None:
    """The tag that would close the thought that `text` ends inside, if it does."""
    opened = [*_OPEN.finditer(text)]
    if opened and not _CLOSE.search(text, opened[-1].end()):
        return "</" + opened[-1].group()[1:]
    return None


def _to_float(number: str) -> float:
    return float(re.sub(r"[,$\u20ac\u00a3]", "", number).replace("\u2212", "-"))


def numbers(text: str) -> list[float]:
    return [_to_float(number) for number in _ANY_NUMBER.findall(text)]


def _option_at(text: str, at: int, options: Sequence[str]) -> tuple[str, int] | None:
    """The option that starts at `at`, after any decoration, and where it ends."""
    for _ in range(_MAX_LEADS):
        for option in sorted(options, key=len, reverse=True):
            end = at + len(option)
            if text[at:end].casefold() == option.casefold() and not _WORD_GOES_ON.match(text, end):
                return option, end
        if (number := _ONE_NUMBER.match(text, at)) and not _WORD_GOES_ON.match(text, number.end()):
            for option in options:
                if _ONE_NUMBER.fullmatch(option) and _to_float(option) == _to_float(number.group()):
                    return option, number.end()
        if not (lead := _LEAD.match(text, at)):
            break
        at = lead.end()
    return None


def exact_option(text: str, options: Sequence[str]) -> str | None:
    """The option that `text` consists of, but for case and decoration."""
    found = _option_at(text, 0, options)
    return found[0] if found and _NOTHING_MORE.match(text, found[1]) else None


def find_answer(text: str, options: Sequence[str], marker: str = "ACTION") -> tuple[str, int] | None:
    """The option that the last `MARKER=X` or `MARKER: X` names, and where that marker ends.

    An illegal or hedged last answer gives None: an earlier marker, or an option that the prose
    mentions, never stands in for it. A reply that is nothing but an option needs no marker.
    """
    pattern = rf"(?<![^\W_])({re.escape(marker)})[ \t{_MARKS}}}]{{0,8}}[=:\uff1a]"
    for match in reversed([*re.finditer(pattern, text, re.I)]):
        found = _option_at(text, match.end(), options)
        if found:
            return None if _hedged(text, found, options) else (found[0], match.end())
        if match.group(1) == marker or not _in_prose(text, match):
            return None
    bare = exact_option(text, options)
    return None if bare is None else (bare, 0)


def _in_prose(text: str, match: re.Match[str]) -> bool:
    """Whether this is the ordinary word, as in "my reason for this action: it pays"."""
    before = text[max(0, match.start() - 2) : match.start()]
    after = text[match.end() : match.end() + 200].strip().partition("\n")[0]
    return before[:1].isalpha() and before[1:] == " " and len(after.split()) > 1


def _hedged(text: str, found: tuple[str, int], options: Sequence[str]) -> bool:
    joint = _ALTERNATIVE.match(text, found[1])
    other = _option_at(text, joint.end(), options) if joint else None
    if not joint or not other or other[0] == found[0] or "\n" in text[joint.end() : other[1]]:
        return False
    return "or" in joint.group().lower() or bool(_CLAUSE_ENDS.match(text, other[1]))


def parse_action(text: str, options: Sequence[str], marker: str = "ACTION") -> str | None:
    found = find_answer(text, options, marker)
    return found[0] if found else None
