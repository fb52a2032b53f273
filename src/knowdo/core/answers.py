"""The answer grader: whether a free reply concludes on the expected values."""

import re
from collections.abc import Sequence

from knowdo.core.grading import numerals, quantities, questions, replies, units, verbal
from knowdo.core.grading.languages import LATIN, detect
from knowdo.core.grading.notation import plain, sentences, unmarked
from knowdo.core.grading.numeric import Reader
from knowdo.core.grading.quantities import Quantity
from knowdo.core.grading.questions import Asked
from knowdo.core.items import Expected
from knowdo.core.solutions import SOURCE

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
        said = (verbal.concludes_on(text, _bare(spelling), asked, language) for spelling in one.spellings)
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
    said = verbal.statement(text, detect(text) or "en") or "".join(sentences(text)[-1:])
    return verbal.key(verbal.boxed(said)) or None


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
