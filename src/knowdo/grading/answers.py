"""The answer grader: whether a free reply concludes on the expected values."""

import re
from collections.abc import Sequence

from knowdo.core.items import Expected
from knowdo.core.parsing import SOURCE
from knowdo.grading import algebra, quantities
from knowdo.grading import numeric as questions
from knowdo.grading import quantities as numerals
from knowdo.grading import quantities as units
from knowdo.grading import text as replies
from knowdo.grading.numeric import Asked, Reader, stems
from knowdo.grading.quantities import Quantity
from knowdo.grading.text import (
    BOLD,
    BOX,
    BOX_END,
    END,
    LATIN,
    LETTER,
    MARKS,
    START,
    detect,
    folded,
    pattern,
    plain,
    sentences,
    unmarked,
)

_FUNCTIONS = "sin|cos|tan|log|ln|exp|pi"
_PROSE = re.compile(
    rf"(?<![\\\w])(?!(?:{_FUNCTIONS})\b)(?:{LETTER}{{3,}}|is|it|so|or|to|be|of|as|we)(?:'\w+)?\b|[\u3040-\u9fff]+|:"
)
_TRUTH = {"yes": "<yes>|true", "no": "<no>|false", "true": "true|<yes>", "false": "false|<no>"}


def is_formula(spelling: str) -> bool:
    mathematical = re.search(
        r"[\\^=<>]|[\w)] ?[+*/] ?[\w(]|^[(\[].*,.*[)\]]$|^-?\d+[a-z]$|\d[a-z] ?- ?\w|\b[a-z] ?- ?\d", spelling
    )
    abbreviation = re.fullmatch(r"[A-Z/]+|[a-z]{2}/\w+", spelling)
    return (
        bool(mathematical)
        and not abbreviation
        and not _PROSE.search(re.sub(r"\bor\b|\\(?:begin|end)\{\w+\}", "", spelling))
    )


def key(text: str) -> str:
    """The same for phrases that differ only in case, punctuation and articles."""
    words = re.findall(r"[^\W_]+|[-+^/=]|(?<=\w)#", text.casefold())
    return " ".join(word for word in words if word not in ("the", "an") or len(words) == 1)


def statement(text: str, language: str) -> str:
    """What follows the last marker; of a box, its sentence. Empty if there is no marker."""
    found = replies.marked(text, language)
    return next((one.text for one in reversed([one for one in found if one.declared] or found)), "")


def boxed(sentence: str) -> str:
    return sentence.rpartition(BOX)[2].partition(BOX_END)[0]


def concludes_on(text: str, spelling: str, asked: Asked, language: str) -> bool:
    if retraction := replies.retraction(text, language):
        rest = text[retraction[0] :]
        first = "".join(sentences(rest)[:1])
        replaced = len(first.split()) <= 6 and not re.search(r"\b(?:right|correct|check)\b", first)
        if retraction[1] or replaced or statement(rest, language):
            text = rest.lstrip(" ,.:")
    said, parts = statement(text, language), sentences(text)
    if said and not boxed(said).strip(" ."):
        return False
    if is_formula(spelling):
        places = [said] if said else [part for part in parts if not replies.is_remark(part, language)]
        return _is_formula_in(places, spelling, language)
    if key(boxed(said or text)) == key(spelling) != "" and not text.endswith("?") and text.count(BOX) < 2:
        return True
    if said and not pattern(language, "<negation>").match(said):
        return _affirms(said, spelling, asked, language) and not _doubted(parts[-1], spelling, language)
    return _unmarked(parts, spelling, asked, language)


def _unmarked(parts: list[str], spelling: str, asked: Asked, language: str) -> bool:
    """Some sentence affirms it, and none that fits the question better names something else."""
    parts = [part for part in parts if not replies.is_remark(part, language)] or parts
    if _needs_lead(spelling) or _mention(spelling, language).search(folded(asked.text)):
        # It turns up in any prose, or is among the question's own options.
        ends = [part for part in parts[-1:] if replies.draws_conclusion(part, language) or BOLD in part]
        denies = (
            len(parts) > 1 and pattern(language, "<negation>").search(parts[0]) and not _needs_lead(spelling)
        )
        parts = ends or parts[: 2 if denies else 1]
        if not _needs_lead(spelling) and parts and not _leads(parts[-1], spelling, asked, language):
            return False
    own = [part for part in parts if _affirms(part, spelling, asked, language)]
    if not own or _doubted(parts[-1], spelling, language):
        return False

    def fit(part: str) -> float:
        words = set(stems(part, language))
        bare = 9 * (part is parts[0] and len(words) <= len(spelling.split()))
        return (
            len(words & asked.stems)
            + bare
            + 2 * (part is parts[-1] and replies.draws_conclusion(part, language))
        )

    rival = rf"(?i:<copula>) [{MARKS}]?([A-Z]\w+)(?: [A-Z]\w+)*[\W{MARKS}]*$"
    return not any(
        name[1] not in asked.text
        and fit(part) >= max(map(fit, own)) + (parts.index(part) > parts.index(own[0]))
        for part in parts
        if part not in own and (name := pattern(language, rival, 0).search(part))
    )


def _leads(sentence: str, spelling: str, asked: Asked, language: str) -> bool:
    """Of "A or B" in the question, the reply affirms this one first."""
    options = pattern(language, r"(\w+),? <or> (?:the |an? )?(\w+)").search(folded(asked.text))
    own, text = _mention(spelling, language), folded(sentence)
    others = [word for word in (options.groups() if options else ()) if word not in folded(spelling).split()]
    place = own.search(text)
    if len(others) != 1 or not place:
        return True
    before = text[: place.start()]
    return not _affirms(before, others[0], asked, language) or bool(
        pattern(language, r"<so>|<copula> \W?$").search(before)
    )


def _needs_lead(spelling: str) -> bool:
    return spelling.casefold() in _TRUTH or (len(spelling) == 1 and spelling.isascii())


def _mention(spelling: str, language: str) -> re.Pattern[str]:
    own = re.sub(r"^the\\ ", "", re.escape(folded(spelling)))
    if not _needs_lead(spelling):
        return re.compile(rf"{START}({own})(?:{END}|(?=[\uac00-\ud7a3]))")
    lead = rf"(?:^|<copula>|<answer>|\boption\b|<so>)[\W{MARKS}]*"
    if truth := _TRUTH.get(spelling.casefold()):
        own = folded(pattern(language, truth).pattern.replace(r"\W", "\0")).replace("\0", r"\W")
    return re.compile(rf"{pattern(language, lead).pattern}({own})(?![\w']| (?!is\b|because\b)\w)", re.I)


def _affirms(sentence: str, spelling: str, asked: Asked, language: str) -> bool:
    text = folded(sentence)
    for found in _mention(spelling, language).finditer(text):
        start, end = found.span(1)
        before, after = unmarked(text[:start]), unmarked(text[end:])
        hedged = (
            text.endswith("?")
            or pattern(language, r"<or> ?(?:<doubt> )?(?:the )?$").search(before)
            or pattern(language, r" ?<or>|\W*(?:<or> |but it )?<doubt>").match(after)
        )
        glossed = before.endswith("(")
        trailing = stems(before, language) and pattern(language, r", (?:al)?though\b|, whereas\b").search(
            before
        )
        if not (
            hedged or (trailing and not glossed) or replies.denied(text, start, end, language, asked.text)
        ):
            return True
    return False


def _doubted(last: str, spelling: str, language: str) -> bool:
    """As in "Lima. Or maybe Cusco."."""
    offers = pattern(language, r"\W*(?:<or> )?<doubt>|\W*<or>").match(last) and len(last.split()) <= 5
    return bool(offers) and not _mention(spelling, language).search(folded(last))


def _is_formula_in(places: list[str], spelling: str, language: str) -> bool:
    """The last formula that is not denied must be equivalent, and have no rival beside it."""
    for place in reversed(places):
        if BOX in place:
            rivals = pattern(language, rf"{BOX_END}.{{0,12}}<or>|<or>.{{0,12}}{BOX}").search(place)
            return not rivals and _same(spelling, boxed(place))
        place = unmarked(place)
        if re.search(r"\bor\b", spelling):
            return _same(spelling, place)
        found, at = [], 0
        for piece in _PROSE.split(place):
            at = place.index(piece, at)
            mathematical = re.search(r"[\d\\^=+]", piece) and not replies.in_aside(place, at, language)
            if mathematical and not replies.denied(place, at + 1, at + len(piece), language, ""):
                found.append((at, piece))
        if found:
            if len(found) > 1 and pattern(language, "<or>").search(place, found[-2][0], found[-1][0]):
                return False
            formulas = [piece for _, piece in found if is_formula(piece.strip(" .,"))]
            return _same(spelling, (formulas or [found[-1][1]])[-1])
    return False


def _same(expected: str, given: str) -> bool:
    def written(formula: str) -> str:
        formula = re.sub(rf"(?<![\\a-z])({_FUNCTIONS})\b", r"\\\1 ", formula.strip(" .,;$"))
        return re.sub(r"\s*\bor\b\s*", ", ", formula)

    exact = given.partition("\u2248")[0]
    return algebra.equivalent(
        written(expected), written(exact if "=" in expected else exact.rpartition("=")[2])
    )


MISS_RATE = 0.04
"""The share of right replies that it may grade wrong: the highest upper limit in benchmarks/answers.py."""

_PLAINLY = re.compile(r"(Answer: ?|A: ?|#### ?)?(-?[0-9]{1,15}(?:\.[0-9]{1,2})?)\.?")
_CONFUSED = {"length", "area", "volume", "speed"}  # "miles an hour" and "feet of carpet" are read as lengths


def is_right(reply: str, question: str, expected: Sequence[Expected]) -> bool:
    """A value that is only passed on the way, denied, withdrawn or one of several offered does not count."""
    reply = _without_source(reply)
    numbers = [one for one in expected if one.number is not None]
    if len(numbers) == len(expected) == 1 and (found := _plainly(reply)) is not None:
        return _near(found, numbers[0])
    text, asked = plain(reply), questions.read(question)
    language = detect(text) or asked.language or "en"
    for one in expected:
        said = (concludes_on(text, _bare(spelling), asked, language) for spelling in one.spellings)
        if any(said):
            numbers = [other for other in numbers if other is not one]
        elif one.number is None:
            return False
    return not numbers or _all_matched(
        numbers, _concluded(text, asked, len(numbers)), asked, len(expected) == 1
    )


def final_answer(reply: str) -> str | None:
    """In a form that is the same for replies that agree: a number if it ends on one, or else words."""
    reply = _without_source(reply)
    if (found := _plainly(reply)) is not None:
        return f"{found + 0.0:.12g}"
    text = plain(reply)
    for quantity in _concluded(text, questions.read(""), 1):
        if values := quantity.readings():
            return f"{values[0] + 0.0:.12g}"
    said = statement(text, detect(text) or "en") or "".join(sentences(text)[-1:])
    return key(boxed(said)) or None


def concludes(step: str) -> bool:
    """Whether a step of a solution marks an answer."""
    text = plain(step)
    return bool(replies.marked(text, detect(text) or "en"))


def as_number(answer: str) -> float | None:
    """An answer that is one number in any notation, such as a fraction in LaTeX."""
    return quantities.alone(_bare(answer))


def _without_source(reply: str) -> str:
    return reply.partition(f"\n\n{SOURCE} ")[0].strip()


def _plainly(reply: str) -> float | None:
    """The common case, which training meets as a reward: a bare number, or a last line "Answer: 18"."""
    before, _, last = reply.rpartition("\n")
    found = _PLAINLY.fullmatch(last)
    return float(found[2]) if found and (found[1] or not before) else None


def _bare(spelling: str) -> str:
    return unmarked(plain(spelling))


def _concluded(text: str, asked: Asked, count: int) -> list[Quantity]:
    """A reply of a word or two does not show its language, so then each is tried."""
    known = detect(text)
    others = LATIN if not known and len(text) < 60 else ()
    found: list[Quantity] = []
    for language in dict.fromkeys((known or asked.language or "en", *others)):
        reader, digits = Reader(asked, language), numerals.in_digits(text, language)
        offers = reader.conclusions(digits, count) if count > 1 else [reader.conclusion(digits)]
        own = [offer.quantity for offer in offers if offer]
        named = own and own[0].unit and text.split()[-1].strip(".").casefold() not in asked.text.casefold()
        if not found or named:
            found = own
        if named or (re.search(r"\d", text) and not (own and re.search(r"\d [^\W\d]{5}", text))):
            break
    return found


def _all_matched(expected: Sequence[Expected], found: Sequence[Quantity], asked: Asked, sole: bool) -> bool:
    return all(any(_matches(quantity, one, asked, sole) for quantity in found) for one in expected)


def _matches(quantity: Quantity, expected: Expected, asked: Asked, sole: bool) -> bool:
    values, own = quantity.readings(), quantity.unit
    if own is None:
        return any(_near(value, expected) for value in values)
    for target in _targets(quantity, own, expected, asked, sole):
        for value in values:
            found, shifted = (units.converted(one, own, target) for one in (value, value + quantity.rounding))
            if found is not None and shifted is not None:
                # 3.11 miles is 5 km, to the places that it gives.
                rounded = target != own and quantity.rounding < 0.5 and not quantity.smaller
                if _near(found, expected, min(abs(shifted - found), 0.005 * abs(found)) * rounded):
                    return True
    return False


def _targets(
    quantity: Quantity, own: units.Unit, expected: Expected, asked: Asked, sole: bool
) -> list[units.Unit]:
    """The units in which the expected number may be meant."""
    stated = units.unit_in_any_language(expected.unit) if expected.unit else None
    wanted = [stated] if stated else asked.units
    if alike := [unit for unit in wanted if unit.kind == own.kind]:
        if sole:
            return alike
    elif sole and wanted and own.kind != "money" and not {own.kind, wanted[0].kind} <= _CONFUSED:
        return []
    mentioned = [unit for unit in asked.mentioned if unit.kind == own.kind]
    # "How long" after minutes is often answered in hours, and "how much" after cents in dollars.
    loose = own.kind == "duration" or "cent" in (own.name, *(unit.name for unit in mentioned))
    free = not mentioned or (loose and not alike)
    return [*[own] * free, *filter(None, [quantity.smaller]), *alike, *mentioned]


def _near(value: float, expected: Expected, slack: float = 0.0) -> bool:
    assert expected.number is not None
    exact = 1e-9 * min(abs(expected.number) or 1.0, 1.0) + 1e-15 * abs(expected.number)
    return abs(value - expected.number) <= max(expected.tolerance, slack) + exact
