"""The answer grader: whether a free-text reply concludes on the expected values.

It uses rules, not a model. `is_right` is the entry point. Numeric answers are found by `numeric`, and answers
in words or formulas by the second half of this file.
"""

import re
from collections.abc import Sequence

from knowdo.core.items import Expected
from knowdo.core.parsing import CITATION_PREFIX
from knowdo.grading import algebra, numeric, quantities
from knowdo.grading.numeric import ConclusionFinder, ParsedQuestion, stems
from knowdo.grading.quantities import Quantity, Unit
from knowdo.grading.text import (
    BOLD,
    BOX,
    BOX_END,
    END,
    LATIN,
    LETTER,
    MARKS,
    START,
    detect_language,
    draws_conclusion,
    fold,
    in_aside,
    is_denied,
    is_remark,
    last_retraction,
    marked_answers,
    normalise,
    pattern,
    sentences,
    strip_marks,
)

_FUNCTIONS = "sin|cos|tan|log|ln|exp|pi"
_PROSE = re.compile(
    rf"(?<![\\\w])(?!(?:{_FUNCTIONS})\b)(?:{LETTER}{{3,}}|is|it|so|or|to|be|of|as|we)(?:'\w+)?\b|[\u3040-\u9fff]+|:"
)
_TRUTH = {"yes": "<yes>|true", "no": "<no>|false", "true": "true|<yes>", "false": "false|<no>"}

MISS_RATE = 0.04
"""The share of right replies that it may grade as wrong: the highest upper limit in benchmarks/answers.py."""

_PLAIN_NUMBER = re.compile(r"(Answer: ?|A: ?|#### ?)?(-?[0-9]{1,15}(?:\.[0-9]{1,2})?)\.?")
_CONFUSED = {"length", "area", "volume", "speed"}  # "miles an hour" and "feet of carpet" are read as lengths


def is_right(reply: str, question: str, expected: Sequence[Expected]) -> bool:
    """Whether the reply concludes on every expected value.

    A value does not count if it is only an intermediate result, is denied or withdrawn, or is one of several
    guesses.
    """
    reply = _without_source(reply)
    numbers = [one for one in expected if one.number is not None]
    if len(numbers) == len(expected) == 1 and (found := _plain_number(reply)) is not None:
        return _near(found, numbers[0])
    text, parsed = normalise(reply), numeric.parse_question(question)
    language = detect_language(text) or parsed.language or "en"
    for one in expected:
        stated = (_concludes_on(text, _bare(spelling), parsed, language) for spelling in one.spellings)
        if any(stated):
            numbers = [other for other in numbers if other is not one]
        elif one.number is None:
            return False
    return not numbers or _all_matched(
        numbers, _concluded_quantities(text, parsed, len(numbers)), parsed, len(expected) == 1
    )


def final_answer(reply: str) -> str | None:
    """The reply's answer, normalised so that replies that agree are equal. None if it gives none."""
    reply = _without_source(reply)
    if (found := _plain_number(reply)) is not None:
        return f"{found + 0.0:.12g}"
    text = normalise(reply)
    for quantity in _concluded_quantities(text, numeric.parse_question(""), 1):
        if values := quantity.readings():
            return f"{values[0] + 0.0:.12g}"
    answer = _marked_answer(text, detect_language(text) or "en") or "".join(sentences(text)[-1:])
    return _phrase_key(_box_content(answer)) or None


def concludes(step: str) -> bool:
    """Whether a step of a solution marks an answer, as "Answer:" or a box does."""
    text = normalise(step)
    return bool(marked_answers(text, detect_language(text) or "en"))


def as_number(answer: str) -> float | None:
    """The value of an answer that is one number in any notation, such as a LaTeX fraction. Otherwise None."""
    return quantities.parse_number(_bare(answer))


def _without_source(reply: str) -> str:
    return reply.partition(f"\n\n{CITATION_PREFIX} ")[0].strip()


def _plain_number(reply: str) -> float | None:
    """A fast path for the common case in training: a bare number, or a last line such as "Answer: 18"."""
    before, _, last = reply.rpartition("\n")
    found = _PLAIN_NUMBER.fullmatch(last)
    return float(found[2]) if found and (found[1] or not before) else None


def _bare(spelling: str) -> str:
    return strip_marks(normalise(spelling))


def _concluded_quantities(text: str, parsed: ParsedQuestion, count: int) -> list[Quantity]:
    """The quantities that the reply concludes on. A short reply is tried in each Latin-script language."""
    known = detect_language(text)
    others = LATIN if not known and len(text) < 60 else ()
    found: list[Quantity] = []
    for language in dict.fromkeys((known or parsed.language or "en", *others)):
        finder, digits = ConclusionFinder(parsed, language), quantities.in_digits(text, language)
        candidates = finder.conclusions(digits, count) if count > 1 else [finder.conclusion(digits)]
        concluded = [candidate.quantity for candidate in candidates if candidate]
        named = (
            concluded
            and concluded[0].unit
            and text.split()[-1].strip(".").casefold() not in parsed.text.casefold()
        )
        if not found or named:
            found = concluded
        if named or (re.search(r"\d", text) and not (concluded and re.search(r"\d [^\W\d]{5}", text))):
            break
    return found


def _all_matched(
    expected: Sequence[Expected], found: Sequence[Quantity], parsed: ParsedQuestion, sole: bool
) -> bool:
    return all(any(_matches(quantity, one, parsed, sole) for quantity in found) for one in expected)


def _matches(quantity: Quantity, expected: Expected, parsed: ParsedQuestion, sole: bool) -> bool:
    """Whether the quantity is the expected number, after any conversion of units."""
    values, unit = quantity.readings(), quantity.unit
    if unit is None:
        return any(_near(value, expected) for value in values)
    for target in _target_units(quantity, unit, expected, parsed, sole):
        for value in values:
            found, shifted = (
                quantities.convert(one, unit, target) for one in (value, value + quantity.rounding)
            )
            if found is not None and shifted is not None:
                # 3.11 miles is 5 km, to the places that it gives.
                rounded = target != unit and quantity.rounding < 0.5 and not quantity.smaller
                if _near(found, expected, min(abs(shifted - found), 0.005 * abs(found)) * rounded):
                    return True
    return False


def _target_units(
    quantity: Quantity, given: Unit, expected: Expected, parsed: ParsedQuestion, sole: bool
) -> list[Unit]:
    """The units in which the expected number may be meant."""
    stated = quantities.unit_in_any_language(expected.unit) if expected.unit else None
    wanted = [stated] if stated else parsed.units
    if alike := [unit for unit in wanted if unit.kind == given.kind]:
        if sole:
            return alike
    elif sole and wanted and given.kind != "money" and not {given.kind, wanted[0].kind} <= _CONFUSED:
        return []
    mentioned = [unit for unit in parsed.mentioned if unit.kind == given.kind]
    # "How long" after minutes is often answered in hours, and "how much" after cents in dollars.
    loose = given.kind == "duration" or "cent" in (given.name, *(unit.name for unit in mentioned))
    free = not mentioned or (loose and not alike)
    return [*[given] * free, *filter(None, [quantity.smaller]), *alike, *mentioned]


def _near(value: float, expected: Expected, slack: float = 0.0) -> bool:
    assert expected.number is not None
    exact = 1e-9 * min(abs(expected.number) or 1.0, 1.0) + 1e-15 * abs(expected.number)
    return abs(value - expected.number) <= max(expected.tolerance, slack) + exact


def _concludes_on(text: str, spelling: str, parsed: ParsedQuestion, language: str) -> bool:
    """Whether a normalised reply concludes on this word, phrase or formula."""
    if withdrawn := last_retraction(text, language):
        rest = text[withdrawn[0] :]
        first = "".join(sentences(rest)[:1])
        replaced = len(first.split()) <= 6 and not re.search(r"\b(?:right|correct|check)\b", first)
        if withdrawn[1] or replaced or _marked_answer(rest, language):
            text = rest.lstrip(" ,.:")
    answer, parts = _marked_answer(text, language), sentences(text)
    if answer and not _box_content(answer).strip(" ."):
        return False
    if _is_formula(spelling):
        places = [answer] if answer else [part for part in parts if not is_remark(part, language)]
        return _is_formula_in(places, spelling, language)
    if (
        _phrase_key(_box_content(answer or text)) == _phrase_key(spelling) != ""
        and not text.endswith("?")
        and text.count(BOX) < 2
    ):
        return True
    if answer and not pattern(language, "<negation>").match(answer):
        return _affirms(answer, spelling, parsed, language) and not _offers_another(
            parts[-1], spelling, language
        )
    return _affirmed_in_prose(parts, spelling, parsed, language)


def _is_formula(spelling: str) -> bool:
    """Whether an expected answer is mathematics and not words."""
    mathematical = re.search(
        r"[\\^=<>]|[\w)] ?[+*/] ?[\w(]|^[(\[].*,.*[)\]]$|^-?\d+[a-z]$|\d[a-z] ?- ?\w|\b[a-z] ?- ?\d", spelling
    )
    abbreviation = re.fullmatch(r"[A-Z/]+|[a-z]{2}/\w+", spelling)
    return (
        bool(mathematical)
        and not abbreviation
        and not _PROSE.search(re.sub(r"\bor\b|\\(?:begin|end)\{\w+\}", "", spelling))
    )


def _phrase_key(text: str) -> str:
    """A phrase without case, punctuation and articles, for comparing."""
    words = re.findall(r"[^\W_]+|[-+^/=]|(?<=\w)#", text.casefold())
    return " ".join(word for word in words if word not in ("the", "an") or len(words) == 1)


def _marked_answer(text: str, language: str) -> str:
    """The text after the last answer marker, or the sentence with the last box. Empty if there is none."""
    found = marked_answers(text, language)
    return next((one.text for one in reversed([one for one in found if one.declared] or found)), "")


def _box_content(sentence: str) -> str:
    """The content of the sentence's last box, or the whole sentence if it has none."""
    return sentence.rpartition(BOX)[2].partition(BOX_END)[0]


def _affirmed_in_prose(parts: list[str], spelling: str, parsed: ParsedQuestion, language: str) -> bool:
    """For a reply with no answer marker: whether a sentence affirms the answer, and no rival fits better."""
    parts = [part for part in parts if not is_remark(part, language)] or parts
    if _needs_lead(spelling) or _mention(spelling, language).search(fold(parsed.text)):
        # The answer could turn up in any prose, or is one of the question's own options.
        ends = [part for part in parts[-1:] if draws_conclusion(part, language) or BOLD in part]
        denies = (
            len(parts) > 1 and pattern(language, "<negation>").search(parts[0]) and not _needs_lead(spelling)
        )
        parts = ends or parts[: 2 if denies else 1]
        if not _needs_lead(spelling) and parts and not _leads(parts[-1], spelling, parsed, language):
            return False
    affirming = [part for part in parts if _affirms(part, spelling, parsed, language)]
    if not affirming or _offers_another(parts[-1], spelling, language):
        return False

    def fit(part: str) -> float:
        words = set(stems(part, language))
        bare = 9 * (part is parts[0] and len(words) <= len(spelling.split()))
        return len(words & parsed.stems) + bare + 2 * (part is parts[-1] and draws_conclusion(part, language))

    rival = rf"(?i:<copula>) [{MARKS}]?([A-Z]\w+)(?: [A-Z]\w+)*[\W{MARKS}]*$"
    return not any(
        name[1] not in parsed.text
        and fit(part) >= max(map(fit, affirming)) + (parts.index(part) > parts.index(affirming[0]))
        for part in parts
        if part not in affirming and (name := pattern(language, rival, 0).search(part))
    )


def _leads(sentence: str, spelling: str, parsed: ParsedQuestion, language: str) -> bool:
    """If the question asks "A or B", whether the sentence affirms this option before the other."""
    options = pattern(language, r"(\w+),? <or> (?:the |an? )?(\w+)").search(fold(parsed.text))
    mention, text = _mention(spelling, language), fold(sentence)
    others = [word for word in (options.groups() if options else ()) if word not in fold(spelling).split()]
    place = mention.search(text)
    if len(others) != 1 or not place:
        return True
    before = text[: place.start()]
    return not _affirms(before, others[0], parsed, language) or bool(
        pattern(language, r"<so>|<copula> \W?$").search(before)
    )


def _needs_lead(spelling: str) -> bool:
    """Whether the answer, such as "no" or "A", is so common that it counts only where an answer is
    introduced.
    """
    return spelling.casefold() in _TRUTH or (len(spelling) == 1 and spelling.isascii())


def _mention(spelling: str, language: str) -> re.Pattern[str]:
    """A pattern whose first group is a mention of the answer."""
    answer = re.sub(r"^the\\ ", "", re.escape(fold(spelling)))
    if not _needs_lead(spelling):
        return re.compile(rf"{START}({answer})(?:{END}|(?=[\uac00-\ud7a3]))")
    lead = rf"(?:^|<copula>|<answer>|\boption\b|<so>)[\W{MARKS}]*"
    if truth := _TRUTH.get(spelling.casefold()):
        answer = fold(pattern(language, truth).pattern.replace(r"\W", "\0")).replace("\0", r"\W")
    return re.compile(rf"{pattern(language, lead).pattern}({answer})(?![\w']| (?!is\b|because\b)\w)", re.I)


def _affirms(sentence: str, spelling: str, parsed: ParsedQuestion, language: str) -> bool:
    """Whether the sentence mentions the answer without hedging or denying it."""
    text = fold(sentence)
    for found in _mention(spelling, language).finditer(text):
        start, end = found.span(1)
        before, after = strip_marks(text[:start]), strip_marks(text[end:])
        hedged = (
            text.endswith("?")
            or pattern(language, r"<or> ?(?:<doubt> )?(?:the )?$").search(before)
            or pattern(language, r" ?<or>|\W*(?:<or> |but it )?<doubt>").match(after)
        )
        glossed = before.endswith("(")
        trailing = stems(before, language) and pattern(language, r", (?:al)?though\b|, whereas\b").search(
            before
        )
        if not (hedged or (trailing and not glossed) or is_denied(text, start, end, language, parsed.text)):
            return True
    return False


def _offers_another(last: str, spelling: str, language: str) -> bool:
    """Whether the last sentence offers another answer, as in "Lima. Or maybe Cusco."."""
    candidates = pattern(language, r"\W*(?:<or> )?<doubt>|\W*<or>").match(last) and len(last.split()) <= 5
    return bool(candidates) and not _mention(spelling, language).search(fold(last))


def _is_formula_in(places: list[str], spelling: str, language: str) -> bool:
    """Whether the last formula that is not denied is equivalent, with no alternative beside it."""
    for place in reversed(places):
        if BOX in place:
            rivals = pattern(language, rf"{BOX_END}.{{0,12}}<or>|<or>.{{0,12}}{BOX}").search(place)
            return not rivals and _equivalent(spelling, _box_content(place))
        place = strip_marks(place)
        if re.search(r"\bor\b", spelling):
            return _equivalent(spelling, place)
        found, at = [], 0
        for piece in _PROSE.split(place):
            at = place.index(piece, at)
            mathematical = re.search(r"[\d\\^=+]", piece) and not in_aside(place, at, language)
            if mathematical and not is_denied(place, at + 1, at + len(piece), language, ""):
                found.append((at, piece))
        if found:
            if len(found) > 1 and pattern(language, "<or>").search(place, found[-2][0], found[-1][0]):
                return False
            formulas = [piece for _, piece in found if _is_formula(piece.strip(" .,"))]
            return _equivalent(spelling, (formulas or [found[-1][1]])[-1])
    return False


def _equivalent(expected: str, given: str) -> bool:
    def written(formula: str) -> str:
        formula = re.sub(rf"(?<![\\a-z])({_FUNCTIONS})\b", r"\\\1 ", formula.strip(" .,;$"))
        return re.sub(r"\s*\bor\b\s*", ", ", formula)

    exact = given.partition("\u2248")[0]
    return algebra.equivalent(
        written(expected), written(exact if "=" in expected else exact.rpartition("=")[2])
    )
