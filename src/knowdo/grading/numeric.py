"""Finding the number on which a reply concludes, without sight of the expected one.

The number on which a reply concludes. It is chosen without sight of the expected one.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, product

from knowdo.grading import quantities
from knowdo.grading import quantities as numerals
from knowdo.grading import quantities as units
from knowdo.grading import text as replies
from knowdo.grading.quantities import Quantity, Unit
from knowdo.grading.text import (
    BOLD,
    BOLD_END,
    BOX,
    BOX_END,
    LETTER,
    MARKS,
    START,
    UNSPACED,
    detect,
    folded,
    pattern,
    plain,
    sentences,
)


@dataclass(frozen=True)
class Asked:
    text: str
    language: str | None
    given: frozenset[float]
    posed: frozenset[float]
    """Those of them that are in the sentence that asks."""
    stems: frozenset[str]
    """Of the words in the sentence that asks."""
    topic: frozenset[str]
    """The stems of all its words."""
    things: frozenset[str]
    """The stems of the "apples" in "How many apples", and "money" for "How much"."""
    units: tuple[Unit, ...]
    """Those that it asks for."""
    mentioned: tuple[Unit, ...]


def stems(text: str, language: str) -> list[str]:
    """Rough ones, of the words that carry meaning."""
    own = re.findall(
        rf"{LETTER}{{3,}}|[{UNSPACED}]", pattern(language, "<common>").sub(_if_other_script, text)
    )
    return [folded(word).removesuffix("s")[:4] for word in own]


def _if_other_script(word: re.Match[str]) -> str:
    return word[0] if word[0] >= "\u0400" else " "


@lru_cache(maxsize=1024)
def read(question: str) -> Asked:
    text = plain(question)
    language = detect(text) or "en"
    parts = sentences(numerals.in_digits(text, language))
    found = [one for part in parts for one in quantities.find(part, language)]
    ask = " ".join(part for part in parts if "?" in part) or "".join(parts[-1:])
    wanted, things = [], []
    for word in pattern(language, "<asking> ?").finditer(ask):
        name = units.named(language).match(ask, word.end())
        if name and (unit := units.unit(name[0], language)):
            wanted.append(unit)
        elif "much" in word[0]:
            things.append("money")
        elif len(word[0].strip()) > 4 or not word[0].isascii():  # not "in"
            things += stems(ask[word.end() :], language)[:1]
    bare = re.finditer(rf"{START}{units.named(language).pattern}", text, re.I)
    mentioned = [one.unit for one in found] + [units.unit(name[0], language) for name in bare if name[0][1:]]
    return Asked(
        text,
        detect(text),
        frozenset(value for one in found for value in one.values[:1]),
        frozenset(value for one in quantities.find(ask, language) for value in one.values[:1]),
        frozenset(stems(pattern(language, "<asking>").sub(" ", ask), language)),
        frozenset(stems(text, language)),
        frozenset(things),
        tuple(wanted),
        tuple(dict.fromkeys(filter(None, mentioned))),
    )


_WORKING = re.compile(r"[\w)}%] ?(?:[+*/^]|- ?[$\d(])|\\frac|\\sqrt")
_CLOSING = 3  # sentences with a number, besides the first, that may hold the conclusion


@dataclass(frozen=True)
class Offer:
    """A number that a sentence puts forward: not an operand, and not denied."""

    quantity: Quantity
    computed: bool
    """It is the result of an equation."""
    aside: bool
    fits: bool
    """It has the unit, or counts the things, that the question asks for."""
    hedged: bool
    listed: int
    """How many different numbers stand in a row with it, as in "3, 4 and 5"."""
    clause: int
    """Where its clause starts; of equal claims, that of the last clause wins."""
    points: tuple[bool, ...]
    """Its claim to be the sentence's main number, the weightiest reason first."""

    @property
    def value(self) -> float | None:
        return next(iter(self.quantity.values), None)

    @property
    def boxed(self) -> bool:
        return self.points[0]

    @property
    def bold(self) -> bool:
        return self.points[1]


class Reader:
    """Reads replies to one question in one language."""

    def __init__(self, asked: Asked, language: str) -> None:
        self._asked, self._language = asked, language

    def conclusion(self, text: str) -> Offer | None:
        """None if the reply gives no number, withdraws it, or offers several."""
        found = self._standing(text)
        return None if found is None or found.hedged or found.listed > 1 else found

    def conclusions(self, text: str, count: int) -> list[Offer]:
        """For a question with several answers: the numbers among which they all must be."""
        if retraction := replies.retraction(text, self._language):
            after = self.conclusions(text[retraction[0] :], count)
            if len(after) >= count or retraction[1]:
                return after
        parts = sentences(text)
        closing = [one for one in parts[-1:] if replies.draws_conclusion(one, self._language)]
        marked = [one.text for one in replies.marked(text, self._language)]
        for place in (marked[-1:], marked[-count:], closing, parts):
            offers = [
                offer
                for sentence in place
                if place is not parts or not replies.is_remark(sentence, self._language)
                for offer in self._offers(sentence)
                if not offer.aside
            ]
            if place is parts or sum(one.value not in self._asked.given for one in offers) >= count:
                return [one for one in offers if not one.hedged and one.listed <= count]
        return []

    def _standing(self, text: str) -> Offer | None:
        if retraction := replies.retraction(text, self._language):
            rest = text[retraction[0] :]
            later = self._marked(rest) or self._unmarked(rest)
            stray = later and not later.computed and (later.aside or later.value in self._asked.given)
            if retraction[1] or (later and not (stray and len(rest.split()) > 6)):
                return later
        return self._marked(text) or self._unmarked(text)

    def _marked(self, text: str) -> Offer | None:
        """What follows the last marker. Prose overrules a declared answer only by opening with a number."""
        found = replies.marked(text, self._language)
        for one in reversed(found):
            in_prose = not one.declared and any(other.declared for other in found)
            if in_prose and not re.match(rf"[\W{MARKS}]*\d", one.text):
                continue
            if offers := self._offers(one.text):
                boxed = [offer for offer in offers if offer.boxed]
                best = boxed[-1] if boxed else max(offers, key=lambda offer: offer.points)
                return self._unless_doubted(best, sentences(text[one.start :])[1:])
            if one.declared or re.search(r"\d", one.text):  # an answer in words, or a denial
                return self._unmarked(text[one.start :])
        return None

    def _unmarked(self, text: str) -> Offer | None:
        parts = sentences(text)
        offered = [(at, own) for at, part in enumerate(parts) if (own := self._offers(part))]
        mains = [(at, max(own, key=lambda offer: (offer.points, offer.clause))) for at, own in offered]
        said = [main for main in mains if not replies.is_remark(parts[main[0]], self._language)]
        said = said or [main for main in mains if main[0] == len(parts) - 1 or "?" not in parts[main[0]]]
        said = [main for main in said if not main[1].quantity.faint] or said
        if not said:
            return None
        results = [offer.value for at, own in offered if at in dict(said) for offer in own if offer.computed]

        def weight(main: tuple[int, Offer]) -> float:
            (at, offer), sentence = main, parts[main[0]]
            own = set(stems(sentence, self._language))
            first, last, echo = main is said[0], main is said[-1], offer.value in self._asked.given
            drawn = not first and replies.draws_conclusion(sentence, self._language)
            topic = self._asked.topic.union(*(stems(part, self._language) for part in parts[:at][-4:]))
            beside = self._comments(sentence) or (len(own) > 1 and own.isdisjoint(topic) and not drawn)
            opens = first and at < 2 and self._is_bare(sentence) and not self._is_bare(parts[said[-1][0]])
            posed = [one.value for one in dict(offered)[at] if one.value in self._asked.posed]
            others = [other.value for place, other in said if place != at]
            return (
                1.0 * last
                + 4.0 * opens
                + 1.5 * offer.bold
                + 2.0 * (not results and not echo and _follows(offer.value, others, posed))
                + 1.5 * (offer.value in results[-1:])
                + 1.0 * drawn
                + 1.0 * offer.fits
                + 2.0 * len(own & self._asked.stems) / max(len(self._asked.stems), 1)
                - 2.0 * (echo and offer.value not in results)
                - 2.0 * offer.aside
                - 1.2 * (not offer.computed and beside and not first)
                - 0.5 * offer.quantity.spelt
                + at / 1000
            )

        at, best = max([said[0], *said[-_CLOSING:]], key=weight)
        return self._unless_doubted(best, parts[at + 1 :], parts[:at] if self._doubts(parts[at]) else ())

    def _is_bare(self, sentence: str) -> bool:
        """As "72 eggs." or "It is 72."."""
        word = rf"(?:{LETTER}+|[{UNSPACED}]{{1,3}})"
        bare = rf"(?:{word}? ?<copula>)?[^\w:|=]*\d[\d.,/]*[^\w=]*{word}?[^\w:=]*"
        return bool(pattern(self._language, bare).fullmatch(sentence))

    def _comments(self, sentence: str) -> bool:
        """It speaks of the sentence before, supposes something, or is a parting word."""
        opening = pattern(
            self._language, r"(?:that|this)(?:'s| is| includes| assumes)\b|I\b|\(|<if>|<because>"
        )
        return sentence.endswith("!") or bool(opening.match(sentence))

    def _doubts(self, sentence: str) -> bool:
        return bool(pattern(self._language, r"^\W*<or>|<doubt>").search(sentence))

    def _unless_doubted(self, best: Offer, later: Sequence[str], earlier: Sequence[str] = ()) -> Offer:
        """As in "It is 60. Or maybe 72."."""
        for sentence in (*earlier[-1:], *filter(self._doubts, later[:1])):
            for other in self._offers(sentence):
                free = not (other.aside or other.computed or other.value in self._asked.given)
                if free and _differ(best.quantity, other.quantity):
                    return replace(best, hedged=True)
        return best

    def _offers(self, sentence: str) -> list[Offer]:
        if not re.search(r"\d|\\pi", sentence):
            return []
        sentence = sentence[-1000:]
        found = quantities.find(sentence, self._language, self._asked.text)
        found = [
            one
            for one in found[-40:]
            if not self._is_operand(sentence, one)
            and not replies.denied(sentence, one.start, one.end, self._language, self._asked.text)
        ]
        hedged, rows = set[Quantity](), {one: [one] for one in found}
        for left, right in pairwise(found):
            between = re.sub(f"[{MARKS}]", "", sentence[left.end : right.start])
            if self._is_hedge(sentence, left, right, between):
                hedged |= {left, right}
            elif pattern(self._language, "[,;]? (?:<and> )?").fullmatch(between) and self._in_a_row(
                sentence, left, right
            ):
                rows[right] = rows[left]
                rows[right].append(right)
        return [self._offer(sentence, one, one in hedged, len(rows[one])) for one in found]

    def _in_a_row(self, sentence: str, left: Quantity, right: Quantity) -> bool:
        """Not "after 3 days, 18 are left"."""
        ends = not re.match(rf" ?(?!and\b){LETTER}", sentence[right.end :])
        return (
            ends and left.unit == right.unit and _differ(left, right) and not self._is_oblique(sentence, left)
        )

    def _is_operand(self, sentence: str, one: Quantity) -> bool:
        """Left of an equals sign, but for the 60 of "60 = 12 * 5"; or in the working to its right."""
        before = replies.clause_before(sentence, one.start, self._language)
        after = replies.clause_after(sentence, one.end, self._language)
        if _within(before, BOX, BOX_END) and "=" not in after.partition(BOX_END)[0]:
            return False
        if before.count("(") <= before.count(")") and not re.search(r"[-+*/] ?\(", after):
            after = re.sub(r" \([^()]*=[^()]*\)?", "", after)
        own, *sides = re.split("[=\u2248]", after)
        if sides:
            worked = one.formula or _WORKING.search(f"{before.rpartition('=')[2]}0{own}")
            return bool(worked or not _is_sum(sides[-1])) and bool(re.search(r"\d", sides[-1]))
        left, equals, right = before.rpartition("=")
        explains = (
            one.formula and _is_sum(one.formula) and re.search(r"\d\W*$", left) and not _WORKING.search(left)
        )
        return bool(equals and (explains or (_WORKING.search(right) and re.search(r"[+*/] ?$", right))))

    def _is_hedge(self, sentence: str, left: Quantity, right: Quantity, between: str) -> bool:
        language = self._language
        if "=" in between or not _differ(left, right):
            return False
        if pattern(language, r" ?[-~] ?| to | bis | ?[到至か] ?").fullmatch(between):
            return not re.search(r"\bfrom \W?$", sentence[: left.start], re.I)
        if re.search(r"\b(?:between|zwischen|entre|tra|между) \W?$", sentence[: left.start], re.I):
            return bool(pattern(language, " <and> ").fullmatch(between))
        if not pattern(language, r"[^.;]{0,32}(?:<or>|<doubt>)\W*(?:[\w']+\W+){0,3}").fullmatch(between):
            return False
        # "48 eggs, or 4 boxes" says one thing twice.
        things = [
            stems(replies.clause_after(sentence, one.end, language), language)[:1] for one in (left, right)
        ]
        named = [
            one.unit or thing or sentence[one.end - 1] == "%"
            for one, thing in zip((left, right), things, strict=True)
        ]
        restated = all(named) and named[0] != named[1] and not (left.unit and right.unit)
        return not (restated and not pattern(language, "<doubt>").search(between) and "," in between)

    def _is_oblique(self, sentence: str, one: Quantity) -> bool:
        before = sentence[max(one.start - 16, 0) : one.start]
        after = sentence[one.end : one.end + 24]
        word = pattern(self._language, rf"(?:<oblique>|\b(for)\b) ?[{MARKS}]?$").search(before)
        priced = bool(word and word[1] and one.unit and one.unit.kind == "money")
        return (bool(word) and not priced) or bool(
            re.match(r"-[a-z]| ?[后後]| apiece| each\W*$| \w+ than \W?\d", after)
        )

    def _offer(self, sentence: str, one: Quantity, hedged: bool, listed: int) -> Offer:
        before, asked = sentence[: one.start], self._asked
        computed = bool(re.search(rf"[=\u2248][ {MARKS}]*$", before))
        aside = replies.in_aside(sentence, one.start, self._language, computed)
        thing = stems(replies.clause_after(sentence, one.end, self._language), self._language)[:2]
        value = next(iter(one.values), None)
        fits = one.unit in asked.units or not asked.things.isdisjoint([*thing, one.unit and one.unit.kind])
        fits = fits or (sentence[one.end - 1] == "%" and "percent" in asked.text)
        restated = pattern(self._language, r"\d.*, <or> \W?$").search(before[-60:])
        aside = aside or bool(restated and not (fits or computed))
        oblique = self._is_oblique(sentence, one)
        points = (
            _within(before, BOX, BOX_END),
            _within(before, BOLD, BOLD_END)
            and not re.match(rf"[^{BOLD_END}]*(?::{BOLD_END}|{BOLD_END}:)", sentence[one.end :]),
            not aside and not (one.faint and not computed and not fits),
            computed or not (value in asked.given and oblique),
            computed or fits,
            computed or value not in asked.given,
            not one.formula,
            not oblique,
            not one.spelt,
        )
        restates = one.formula and one.formula.replace(" ", "") in asked.text.replace(" ", "")
        clause = 0 if oblique else one.start - len(replies.clause_before(sentence, one.start, self._language))
        return Offer(one, computed, aside, fits, hedged or bool(restates), listed, clause, points)


def _within(before: str, opening: str, closing: str) -> bool:
    return before.rfind(opening) > before.rfind(closing)


def _follows(value: float | None, readings: Sequence[float | None], posed: Sequence[float | None]) -> bool:
    """Whether one sum gives it, as "4 shares cost $352" follows from a price of $88 in another sentence."""
    pairs = product(filter(None, readings), filter(None, posed))
    sums = (one for a, b in pairs for one in (a + b, abs(a - b), a * b, a / b))
    return value is not None and any(math.isclose(value, one) for one in sums)


def _is_sum(text: str) -> bool:
    return bool(re.search(r"\d ?[+*] ?\W?\d|\d [-/] \W?\d", text)) and "10^" not in text


def _differ(left: Quantity, right: Quantity) -> bool:
    """Not so for 1/2 and 50%, or for 5 km and 3.1 miles."""
    if left.formula or right.formula:
        return not any(math.isclose(a, b, rel_tol=0.01) for a in left.readings() for b in right.readings())
    for value in right.values:
        changed = bool(left.unit and right.unit and left.unit != right.unit)
        same = units.converted(value, right.unit, left.unit) if left.unit and right.unit else value
        for own in left.values:
            rounded = min(left.rounding if own % 1 else 0, 0.01) + min(
                right.rounding if value % 1 else 0, 0.01
            )
            if same is not None and math.isclose(
                own, same, rel_tol=0.03 if changed else 1e-9, abs_tol=rounded * 0.51
            ):
                return False
    return True
