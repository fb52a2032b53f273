"""Reading actions, numbers and solution steps out of a model's text.

Whether a value stands anywhere in a text. Worlds use it to keep an answer out of its question.

It grades no reply. A change to it changes the items that are generated.
"""

import math
import re
import unicodedata
from collections.abc import Sequence

from knowdo.core.items import Expected
from knowdo.core.thinking import may_open_thought as may_open_thought
from knowdo.core.thinking import open_thought as open_thought
from knowdo.core.thinking import opening_tag as opening_tag
from knowdo.core.thinking import split_reasoning as split_reasoning

_NUMBER = (
    r"[-+\u2212]?[$\u20ac\u00a3]?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
)
_ANY_NUMBER = re.compile(rf"(?<![\w.]){_NUMBER}")
_ONE_NUMBER = re.compile(_NUMBER)

_MARKS = r"""*_`$"'\u2018\u2019\u201c\u201d"""
_LEAD = re.compile(
    rf"\s+|[{_MARKS}\[(<{{#]|\\(?:boxed|text\w*|mathrm)\{{|\\[(\[]|(?:the|press|button|arm|option|square)\s",
    re.I,
)
_WORD_GOES_ON = re.compile(r"[^\W_]|[-_.'][^\W_]|[#+]")
_TRAIL = rf"[ \t{_MARKS}\])>}}]*"
_NOUN = r"(?: (?:button|arm|option|team)\b)?"
_CLAUSE_ENDS = re.compile(
    rf"{_TRAIL}{_NOUN}(?:$|[\n.,;:!(\u2013\u2014]|- |(?:because|since|as|to|for)\b)", re.I
)
_NOTHING_MORE = re.compile(rf"{_NOUN}[\s.!{_MARKS}\])>}}]*$", re.I)
_REASONS = "because|since|as|not|rather than|instead of|row|it neither|it does not"
_EXPLAINS = re.compile(
    rf"{_TRAIL}{_NOUN}(?:[.!]\s|[,(]? ?(?:{_REASONS})\b)",
    re.I,
)
_RETRACTS = re.compile(r"\b(?:no,? wait|actually|on second thoughts?)\b", re.I)
_DECIDES = re.compile(r"\b(?:final|my|next|chosen|correct|corrected|revised|so|wait|actually) $", re.I)
_AFTER_A_WORD = re.compile(r"[^\W_] $")
YES_NO = ("Yes", "No")
_YES_NO = re.compile(
    rf"(?:[\s{_MARKS}\[(<#{{]|\\(?:boxed|text\w*))*(yes|no)(?!{_TRAIL}(?:/|,? (?:or|and) (?:yes|no)\b))"
    rf"(?={_TRAIL}(?:$|[\n.,;:!(\u2013\u2014\u2600-\u27bf]|- |(?:because|since|as|it|the|this|you|i)\b))",
    re.I,
)
_LINE = 300  # characters after an answer that are read for second thoughts
_MAX_LEADS = 12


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
    pattern = rf"(?<![^\W_]){re.escape(marker)}[ \t{_MARKS}}}]{{0,8}}[=:\uff1a]"
    markers = [match for match in re.finditer(pattern, text, re.I) if not _in_prose(text, match)]
    if not markers:
        bare = exact_option(text, options)
        return None if bare is None else (bare, 0)
    start = markers[-1].end()
    found = _option_at(text, start, options)
    return (found[0], start) if found and _settled(text, start, found, options) else None


def option_span(text: str, options: Sequence[str]) -> tuple[int, int] | None:
    """Where the option that `find_answer` reads is written, without its decoration."""
    if not (answer := find_answer(text, options)) or not (found := _option_at(text, answer[1], options)):
        return None
    option, end = found
    if text[end - len(option) : end].casefold() == option.casefold():
        return end - len(option), end
    number = _ONE_NUMBER.search(text, answer[1], end)
    return number.span() if number else None


def _in_prose(text: str, match: re.Match[str]) -> bool:
    """Whether this is the ordinary word, as in "my reason for this action:" or "previous action:"."""
    before = text[max(0, match.start() - 12) : match.start()]
    return not match.group().isupper() and bool(_AFTER_A_WORD.search(before)) and not _DECIDES.search(before)


def _settled(text: str, start: int, found: tuple[str, int], options: Sequence[str]) -> bool:
    """Whether the option is the answer, and not a word of a sentence or the first of several."""
    option, end = found
    rest = text[end : end + _LINE].partition("\n")[0]
    if "\n" in text[start:end] and re.match(r"[.)] \w", rest) and option.isdigit():
        return False  # the number of a list's first item
    ambiguous = len(option) == 1 or any(
        other.casefold().startswith(f"{option.casefold()} ") for other in options
    )
    if ambiguous and not (_CLAUSE_ENDS.match(rest) or rest.startswith(")")):
        return False
    if _EXPLAINS.match(rest) and not _RETRACTS.search(rest):
        return True
    others = [other for other in options if other != option and (len(other) > 1 or len(option) == 1)]
    case = re.I if len(option) > 1 else re.NOFLAG
    return not any(re.search(rf"(?<![\w.]){re.escape(other)}(?!\w|\.\d)", rest, case) for other in others)


def parse_action(text: str, options: Sequence[str], marker: str = "ACTION") -> str | None:
    found = find_answer(text, options, marker)
    return found[0] if found else None


def parse_answer(text: str, options: Sequence[str], marker: str) -> str | None:
    """An answer to a question may also come as a sentence, or under the marker of an action."""
    if marker == "ACTION":
        return parse_action(text, options)
    text = re.sub(r"\A\s*<answer>(.*)</answer>\s*\Z", r"\1", text, flags=re.S).strip()
    text = re.sub(rf"\bthe (?:correct )?{marker} is\b:?", f"\n{marker}:", text, flags=re.I)
    text = re.sub(rf"^#+ *(?:final )?{marker} *$", f"{marker}:", text, flags=re.I | re.M)
    text = re.sub(r"^\W*([A-Z]\) [^\n]*)$", rf"{marker}: \1", text)
    if set(options) == set(YES_NO):
        return _yes_or_no(text, marker)
    return parse_action(text, options, marker if marker.lower() in text.lower() else "ACTION")


def _yes_or_no(text: str, marker: str) -> str | None:
    """Both are everyday words, so what follows the answer is an explanation and not a second answer."""
    marked = [
        *re.finditer(rf"(?<![^\W_])(?:{marker}|(?-i:ACTION))[ \t{_MARKS}]{{0,8}}[=:\uff1a]", text, re.I)
    ]
    found = _YES_NO.match(text, marked[-1].end() if marked else 0)
    if found is None or _RETRACTS.search(text[found.start(1) : found.end() + _LINE].partition("\n")[0]):
        return None
    return found[1].capitalize()


TAG = "ucb_values"
_OPEN, _CLOSE = re.compile(rf"<{TAG}>", re.I), re.compile(rf"</{TAG}>|ACTION\s*[:=]", re.I)
_INFINITE = re.compile(r"\binf(?:inity|inite|ty)?\b|\u221e", re.I)
_REMARK = re.compile(r"(?<=[\w*$\u221e])[ \t]{1,9}(?:\([^()\n]*\)|(?:#|//).*)")
_OTHER_QUANTITY = re.compile(r"\b(?!ucb|value)[a-z]+\W*$", re.I)
_UNFINISHED = re.compile(r"\d\)*\s*[-+*/^]\s*[\w(.]|sqrt|\u221a|\bln\b|\bnan\b|undefined", re.I)
_WRAPPED = re.compile(r"^[\s{|]*(?:[-*\u2022]\s+|\d+[.)]\s+)?(?:UCB[\s_]*)?", re.I)
_LONGEST_ENTRY = 1000


def read_values(text: str, options: tuple[str, ...]) -> dict[str, float] | None:
    """The last values block, or None unless it gives a finished value for every option."""
    opened = [*_OPEN.finditer(text)]
    if not opened:
        return None
    values = {}
    block = _REMARK.sub("", _CLOSE.split(text[opened[-1].end() :], maxsplit=1)[0])
    names = "|".join(map(re.escape, options))
    for entry in re.split(
        rf"\n|[,;](?=\W{{0,9}}(?:UCB\W?|button )?(?:{names})\W{{0,4}}[:=])", block, flags=re.I
    ):
        entry = _WRAPPED.sub("", entry) if len(entry) <= _LONGEST_ENTRY else ""
        for joint in re.finditer(r"[:=|]", entry):
            option = exact_option(re.sub(r"\s+button\b", "", entry[: joint.start()]), options)
            if option is not None:
                values[option] = _value(entry[joint.end() :])
                break
    read = {option: value for option, value in values.items() if value is not None}
    return read if len(read) == len(options) else None


def _value(working: str) -> float | None:
    """The result of some working, which must be one number or involve infinity."""
    if infinite := _INFINITE.search(working):
        return -math.inf if working[: infinite.start()].endswith("-") else math.inf
    *steps, result = re.split(r"=|\u2248|~|->", working)
    if steps and _OTHER_QUANTITY.search(steps[-1].replace(")", "0")):  # as in "1.2, n=3"
        return None
    found = numbers(result)
    return found[0] if len(found) == 1 and not _UNFINISHED.search(result) else None


SOURCE = "Source:"
"""Starts the line in which a remedy cites a document. It is no part of the answer."""

_SENTENCE_END = re.compile(
    r"(?<=\S[.!?])(?<!^\d\.)(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr)\.)(?<!\bMrs\.)[ \t]+(?=[A-Z])"
)


def steps_of(text: str, most: int | None = None) -> tuple[str, ...]:
    """Its lines, or the sentences of a lone line. Beyond `most`, neighbours are joined."""
    steps = [line.strip() for line in text.splitlines() if re.search(r"[^\W_]", line)]
    steps = _SENTENCE_END.split(steps[0]) if len(steps) == 1 else steps
    count = min(len(steps), most or len(steps))
    return tuple(
        "\n".join(steps[len(steps) * at // count : len(steps) * (at + 1) // count]) for at in range(count)
    )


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
_MENTIONS_LEAD = r"(?:^|\b(?:is|answer|option)\b)\W*"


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
        return rf"{_MENTIONS_LEAD}{re.escape(spelling)}(?![\w']| \w)"
    return rf"(?<!\w)(?<!\bnot ){re.escape(spelling)}(?!\w)"
