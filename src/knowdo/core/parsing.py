"""Reading options, UCB values, numbers and solution steps out of a model's text."""

import math
import re
import unicodedata
from collections.abc import Sequence

from knowdo.core.items import Expected

YES_NO = ("Yes", "No")
UCB_TAG = "ucb_values"
"""The tag around the block in which a model lists its UCB values."""
CITATION_PREFIX = "Source:"
"""The start of the line in which a remedy cites a document. That line is not part of the answer."""

_NUMBER = (
    r"[-+\u2212]?[$\u20ac\u00a3]?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
)
_ANY_NUMBER = re.compile(rf"(?<![\w.]){_NUMBER}")
_ONE_NUMBER = re.compile(_NUMBER)

# Reading an option.
_MARKS = r"""*_`$"'\u2018\u2019\u201c\u201d"""
_DECORATION = re.compile(
    rf"\s+|[{_MARKS}\[(<{{#]|\\(?:boxed|text\w*|mathrm)\{{|\\[(\[]|(?:the|press|button|arm|option|square)\s",
    re.I,
)
_WORD_GOES_ON = re.compile(r"[^\W_]|[-_.'][^\W_]|[#+]")
_TRAILING = rf"[ \t{_MARKS}\])>}}]*"
_NOUN = r"(?: (?:button|arm|option|team)\b)?"
_CLAUSE_ENDS = re.compile(
    rf"{_TRAILING}{_NOUN}(?:$|[\n.,;:!(\u2013\u2014]|- |(?:because|since|as|to|for)\b)", re.I
)
_NOTHING_MORE = re.compile(rf"{_NOUN}[\s.!{_MARKS}\])>}}]*$", re.I)
_REASONS = "because|since|as|not|rather than|instead of|row|it neither|it does not"
_EXPLAINS = re.compile(
    rf"{_TRAILING}{_NOUN}(?:[.!]\s|[,(]? ?(?:{_REASONS})\b)",
    re.I,
)
_RETRACTS = re.compile(r"\b(?:no,? wait|actually|on second thoughts?)\b", re.I)
_DECIDES = re.compile(r"\b(?:final|my|next|chosen|correct|corrected|revised|so|wait|actually) $", re.I)
_AFTER_A_WORD = re.compile(r"[^\W_] $")
_YES_NO = re.compile(
    rf"(?:[\s{_MARKS}\[(<#{{]|\\(?:boxed|text\w*))*(yes|no)(?!{_TRAILING}(?:/|,? (?:or|and) (?:yes|no)\b))"
    rf"(?={_TRAILING}(?:$|[\n.,;:!(\u2013\u2014\u2600-\u27bf]|- |(?:because|since|as|it|the|this|you|i)\b))",
    re.I,
)
_RETRACTION_CHARS = 300  # how far after an answer a change of mind is looked for
_MAX_DECORATIONS = 12


# Reading a block of UCB values.
_VALUES_START, _VALUES_END = (
    re.compile(rf"<{UCB_TAG}>", re.I),
    re.compile(rf"</{UCB_TAG}>|ACTION\s*[:=]", re.I),
)
_INFINITE = re.compile(r"\binf(?:inity|inite|ty)?\b|\u221e", re.I)
_REMARK = re.compile(r"(?<=[\w*$\u221e])[ \t]{1,9}(?:\([^()\n]*\)|(?:#|//).*)")
_OTHER_QUANTITY = re.compile(r"\b(?!ucb|value)[a-z]+\W*$", re.I)
_UNFINISHED = re.compile(r"\d\)*\s*[-+*/^]\s*[\w(.]|sqrt|\u221a|\bln\b|\bnan\b|undefined", re.I)
_ENTRY_PREFIX = re.compile(r"^[\s{|]*(?:[-*\u2022]\s+|\d+[.)]\s+)?(?:UCB[\s_]*)?", re.I)
_MAX_ENTRY_CHARS = 1000

# Splitting a solution into steps, and finding the values that a text states.
_SENTENCE_END = re.compile(
    r"(?<=\S[.!?])(?<!^\d\.)(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr)\.)(?<!\bMrs\.)[ \t]+(?=[A-Z])"
)
_NUMBER_NAMES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_SMALL_NUMBERS = {word: float(value) for value, word in enumerate(_NUMBER_NAMES.split())}
_NUMBER_WORD = re.compile(
    rf"(?<![\w-])({'|'.join(_SMALL_NUMBERS)})(?![\w-]| (?:hundred|thousand|million|of)\b)", re.I
)
_LIST_NUMBER = re.compile(r"^[ \t*#]*(\d{1,2})[.):]\**[ \t]+(?=\S)", re.M)
_STEP = re.compile(r"\b(?:steps?|premise|statement) \d{1,2}\b", re.I)
_ANSWER_CUE = r"(?:^|\b(?:is|answer|option)\b)\W*"


def _to_float(number: str) -> float:
    return float(re.sub(r"[,$\u20ac\u00a3]", "", number).replace("\u2212", "-"))


def numbers(text: str) -> list[float]:
    """Every number that is written in digits, in order."""
    return [_to_float(number) for number in _ANY_NUMBER.findall(text)]


def _option_at(text: str, at: int, options: Sequence[str]) -> tuple[str, int] | None:
    """The option that starts at `at`, after any decoration, and where it ends."""
    for _ in range(_MAX_DECORATIONS):
        for option in sorted(options, key=len, reverse=True):
            end = at + len(option)
            if text[at:end].casefold() == option.casefold() and not _WORD_GOES_ON.match(text, end):
                return option, end
        if (number := _ONE_NUMBER.match(text, at)) and not _WORD_GOES_ON.match(text, number.end()):
            for option in options:
                if _ONE_NUMBER.fullmatch(option) and _to_float(option) == _to_float(number.group()):
                    return option, number.end()
        if not (decoration := _DECORATION.match(text, at)):
            break
        at = decoration.end()
    return None


def exact_option(text: str, options: Sequence[str]) -> str | None:
    """The option that `text` consists of, ignoring case and decoration such as quotes or bold."""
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
    return (found[0], start) if found and _is_final_answer(text, start, found, options) else None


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


def _is_final_answer(text: str, start: int, found: tuple[str, int], options: Sequence[str]) -> bool:
    """Whether the option is the answer, and not a word of a sentence or the first of several."""
    option, end = found
    rest = text[end : end + _RETRACTION_CHARS].partition("\n")[0]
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
    """The option that `find_answer` reads, or None."""
    found = find_answer(text, options, marker)
    return found[0] if found else None


def parse_answer(text: str, options: Sequence[str], marker: str) -> str | None:
    """Like `parse_action`, but an answer to a question may also be a sentence, or follow `ACTION`."""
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
    """Read Yes or No. Both are everyday words, so a later one is explanation and not a second answer."""
    marked = [
        *re.finditer(rf"(?<![^\W_])(?:{marker}|(?-i:ACTION))[ \t{_MARKS}]{{0,8}}[=:\uff1a]", text, re.I)
    ]
    found = _YES_NO.match(text, marked[-1].end() if marked else 0)
    if found is None or _RETRACTS.search(
        text[found.start(1) : found.end() + _RETRACTION_CHARS].partition("\n")[0]
    ):
        return None
    return found[1].capitalize()


def read_values(text: str, options: tuple[str, ...]) -> dict[str, float] | None:
    """Each option's value in the last block of UCB values, or None unless all have a finished value."""
    opened = [*_VALUES_START.finditer(text)]
    if not opened:
        return None
    values = {}
    block = _REMARK.sub("", _VALUES_END.split(text[opened[-1].end() :], maxsplit=1)[0])
    names = "|".join(map(re.escape, options))
    for entry in re.split(
        rf"\n|[,;](?=\W{{0,9}}(?:UCB\W?|button )?(?:{names})\W{{0,4}}[:=])", block, flags=re.I
    ):
        entry = _ENTRY_PREFIX.sub("", entry) if len(entry) <= _MAX_ENTRY_CHARS else ""
        for separator in re.finditer(r"[:=|]", entry):
            option = exact_option(re.sub(r"\s+button\b", "", entry[: separator.start()]), options)
            if option is not None:
                values[option] = _final_value(entry[separator.end() :])
                break
    read = {option: value for option, value in values.items() if value is not None}
    return read if len(read) == len(options) else None


def _final_value(working: str) -> float | None:
    """The result of a calculation, which must be one number or involve infinity."""
    if infinite := _INFINITE.search(working):
        return -math.inf if working[: infinite.start()].endswith("-") else math.inf
    *steps, result = re.split(r"=|\u2248|~|->", working)
    if steps and _OTHER_QUANTITY.search(steps[-1].replace(")", "0")):  # as in "1.2, n=3"
        return None
    found = numbers(result)
    return found[0] if len(found) == 1 and not _UNFINISHED.search(result) else None


def split_steps(text: str, most: int | None = None) -> tuple[str, ...]:
    """Split a solution into lines, or a single line into sentences. Steps are joined to keep to `most`."""
    steps = [line.strip() for line in text.splitlines() if re.search(r"[^\W_]", line)]
    steps = _SENTENCE_END.split(steps[0]) if len(steps) == 1 else steps
    count = min(len(steps), most or len(steps))
    return tuple(
        "\n".join(steps[len(steps) * at // count : len(steps) * (at + 1) // count]) for at in range(count)
    )


def states_values(text: str, expected: Sequence[Expected]) -> bool:
    """Whether every expected value appears somewhere in the text, ignoring the numbering of lists.

    Task generators use this to keep an answer out of its question, so a change here changes the items that
    they generate. It grades no reply.
    """
    found, folded = _stated_numbers(text), _fold(text)
    return all(
        (value.number is not None and any(abs(n - value.number) <= value.tolerance + 1e-9 for n in found))
        or any(re.search(_spelling_pattern(_fold(spelling)), folded) for spelling in value.spellings)
        for value in expected
    )


def _stated_numbers(text: str) -> list[float]:
    plain = _STEP.sub("", text).replace("{,}", ",")
    if len(_LIST_NUMBER.findall(plain)) > 1:  # a lone "21. That is..." is an answer
        plain = _LIST_NUMBER.sub("", plain)
    return numbers(plain) + [
        _SMALL_NUMBERS[word.lower()] for word in _NUMBER_WORD.findall(plain) if word.isascii()
    ]


def _fold(text: str) -> str:
    letters = unicodedata.normalize("NFKD", " ".join(text.split()).casefold())
    return re.sub("[\u0300-\u036f]", "", letters)


def _spelling_pattern(spelling: str) -> str:
    """A letter, a yes or a no can appear in any prose, so it counts only where it is given as the answer."""
    if spelling in ("yes", "no", "true", "false") or (len(spelling) == 1 and spelling.isascii()):
        return rf"{_ANSWER_CUE}{re.escape(spelling)}(?![\w']| \w)"
    return rf"(?<!\w)(?<!\bnot ){re.escape(spelling)}(?!\w)"
