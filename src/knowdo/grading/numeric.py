"""Finding the number on which a reply concludes.

The search never sees the expected number, so a reply cannot pass by mentioning it somewhere. Each sentence's
numbers become candidates, and an answer marker or else a weighted score picks among them.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, product

from knowdo.grading import quantities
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
    clause_after,
    clause_before,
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
)

_WORKING = re.compile(r"[\w)}%] ?(?:[+*/^]|- ?[$\d(])|\\frac|\\sqrt")
_CLOSING = 3  # sentences with a number, besides the first, that may hold the conclusion


@dataclass(frozen=True)
class ParsedQuestion:
    """What the grader needs to know about a question."""

    text: str
    language: str | None
    numbers: frozenset[float]
    """The numbers that it states."""
    ask_numbers: frozenset[float]
    """The numbers in the sentence that asks."""
    stems: frozenset[str]
    """The stems of the words in the sentence that asks."""
    topic: frozenset[str]
    """The stems of all its words."""
    things: frozenset[str]
    """The stems of the "apples" in "How many apples", and "money" for "How much"."""
    units: tuple[Unit, ...]
    """The units that it asks for."""
    mentioned: tuple[Unit, ...]
    """Every unit that occurs in it."""


def stems(text: str, language: str) -> list[str]:
    """Rough stems of the content words."""
    words = re.findall(
        rf"{LETTER}{{3,}}|[{UNSPACED}]", pattern(language, "<common>").sub(_if_other_script, text)
    )
    return [fold(word).removesuffix("s")[:4] for word in words]


def _if_other_script(word: re.Match[str]) -> str:
    return word[0] if word[0] >= "\u0400" else " "


@lru_cache(maxsize=1024)
def parse_question(question: str) -> ParsedQuestion:
    """Parse a question."""
    text = normalise(question)
    language = detect_language(text) or "en"
    parts = sentences(quantities.in_digits(text, language))
    found = [one for part in parts for one in quantities.find_quantities(part, language)]
    ask = " ".join(part for part in parts if "?" in part) or "".join(parts[-1:])
    wanted, things = [], []
    for word in pattern(language, "<asking> ?").finditer(ask):
        name = quantities.unit_pattern(language).match(ask, word.end())
        if name and (unit := quantities.unit_named(name[0], language)):
            wanted.append(unit)
        elif "much" in word[0]:
            things.append("money")
        elif len(word[0].strip()) > 4 or not word[0].isascii():  # not "in"
            things += stems(ask[word.end() :], language)[:1]
    bare = re.finditer(rf"{START}{quantities.unit_pattern(language).pattern}", text, re.I)
    mentioned = [one.unit for one in found] + [
        quantities.unit_named(name[0], language) for name in bare if name[0][1:]
    ]
    return ParsedQuestion(
        text,
        detect_language(text),
        frozenset(value for one in found for value in one.values[:1]),
        frozenset(value for one in quantities.find_quantities(ask, language) for value in one.values[:1]),
        frozenset(stems(pattern(language, "<asking>").sub(" ", ask), language)),
        frozenset(stems(text, language)),
        frozenset(things),
        tuple(wanted),
        tuple(dict.fromkeys(filter(None, mentioned))),
    )


@dataclass(frozen=True)
class Candidate:
    """A number that a sentence puts forward as a result. It is not an operand, and is not denied."""

    quantity: Quantity
    computed: bool
    """It is the result of an equation."""
    aside: bool
    """It stands in brackets or in a subordinate clause."""
    fits: bool
    """It has the unit, or counts the things, that the question asks for."""
    hedged: bool
    """It is one of several guesses, or an end of a range."""
    listed: int
    """How many different numbers stand in a row with it, as in "3, 4 and 5"."""
    clause: int
    """Where its clause starts. Of candidates with equal points, the one in the last clause wins."""
    points: tuple[bool, ...]
    """The reasons to take it as the sentence's main number, the strongest first."""

    @property
    def value(self) -> float | None:
        """Its likeliest value. None for a formula."""
        return next(iter(self.quantity.values), None)

    @property
    def boxed(self) -> bool:
        """Whether it is in a LaTeX box."""
        return self.points[0]

    @property
    def bold(self) -> bool:
        """Whether it is in bold type."""
        return self.points[1]


class ConclusionFinder:
    """Finds the conclusion of replies to one question, in one language."""

    def __init__(self, question: ParsedQuestion, language: str) -> None:
        self._question, self._language = question, language

    def conclusion(self, text: str) -> Candidate | None:
        """The number that the reply concludes on. None if it gives none, withdraws it, or offers several."""
        found = self._after_retractions(text)
        return None if found is None or found.hedged or found.listed > 1 else found

    def conclusions(self, text: str, count: int) -> list[Candidate]:
        """For a question with `count` answers, the numbers among which they must all be."""
        if withdrawn := last_retraction(text, self._language):
            after = self.conclusions(text[withdrawn[0] :], count)
            if len(after) >= count or withdrawn[1]:
                return after
        parts = sentences(text)
        closing = [one for one in parts[-1:] if draws_conclusion(one, self._language)]
        answers = [one.text for one in marked_answers(text, self._language)]
        for place in (answers[-1:], answers[-count:], closing, parts):
            candidates = [
                candidate
                for sentence in place
                if place is not parts or not is_remark(sentence, self._language)
                for candidate in self._candidates(sentence)
                if not candidate.aside
            ]
            if place is parts or sum(one.value not in self._question.numbers for one in candidates) >= count:
                return [one for one in candidates if not one.hedged and one.listed <= count]
        return []

    def _after_retractions(self, text: str) -> Candidate | None:
        if withdrawn := last_retraction(text, self._language):
            rest = text[withdrawn[0] :]
            later = self._marked(rest) or self._unmarked(rest)
            stray = later and not later.computed and (later.aside or later.value in self._question.numbers)
            if withdrawn[1] or (later and not (stray and len(rest.split()) > 6)):
                return later
        return self._marked(text) or self._unmarked(text)

    def _marked(self, text: str) -> Candidate | None:
        """The number after the last marker. One in prose beats a label only if a number follows at once."""
        found = marked_answers(text, self._language)
        for one in reversed(found):
            in_prose = not one.declared and any(other.declared for other in found)
            if in_prose and not re.match(rf"[\W{MARKS}]*\d", one.text):
                continue
            if candidates := self._candidates(one.text):
                boxed = [candidate for candidate in candidates if candidate.boxed]
                best = boxed[-1] if boxed else max(candidates, key=lambda candidate: candidate.points)
                return self._unless_doubted(best, sentences(text[one.start :])[1:])
            if one.declared or re.search(r"\d", one.text):  # an answer in words, or a denial
                return self._unmarked(text[one.start :])
        return None

    def _unmarked(self, text: str) -> Candidate | None:
        """For a reply with no marker, the best-scoring number of its first and last sentences."""
        parts = sentences(text)
        by_sentence = [(at, own) for at, part in enumerate(parts) if (own := self._candidates(part))]
        mains = [
            (at, max(own, key=lambda candidate: (candidate.points, candidate.clause)))
            for at, own in by_sentence
        ]
        statements = [main for main in mains if not is_remark(parts[main[0]], self._language)]
        statements = statements or [
            main for main in mains if main[0] == len(parts) - 1 or "?" not in parts[main[0]]
        ]
        statements = [main for main in statements if not main[1].quantity.weak] or statements
        if not statements:
            return None
        results = [
            candidate.value
            for at, own in by_sentence
            if at in dict(statements)
            for candidate in own
            if candidate.computed
        ]

        def weight(main: tuple[int, Candidate]) -> float:
            (at, candidate), sentence = main, parts[main[0]]
            own = set(stems(sentence, self._language))
            first, last, echo = (
                main is statements[0],
                main is statements[-1],
                candidate.value in self._question.numbers,
            )
            concluding = not first and draws_conclusion(sentence, self._language)
            topic = self._question.topic.union(*(stems(part, self._language) for part in parts[:at][-4:]))
            off_topic = self._is_comment(sentence) or (
                len(own) > 1 and own.isdisjoint(topic) and not concluding
            )
            opens = (
                first and at < 2 and self._is_bare(sentence) and not self._is_bare(parts[statements[-1][0]])
            )
            from_question = [
                one.value for one in dict(by_sentence)[at] if one.value in self._question.ask_numbers
            ]
            others = [other.value for place, other in statements if place != at]
            return (
                1.0 * last
                + 4.0 * opens
                + 1.5 * candidate.bold
                + 2.0 * (not results and not echo and _follows(candidate.value, others, from_question))
                + 1.5 * (candidate.value in results[-1:])
                + 1.0 * concluding
                + 1.0 * candidate.fits
                + 2.0 * len(own & self._question.stems) / max(len(self._question.stems), 1)
                - 2.0 * (echo and candidate.value not in results)
                - 2.0 * candidate.aside
                - 1.2 * (not candidate.computed and off_topic and not first)
                - 0.5 * candidate.quantity.in_words
                + at / 1000
            )

        at, best = max([statements[0], *statements[-_CLOSING:]], key=weight)
        return self._unless_doubted(best, parts[at + 1 :], parts[:at] if self._doubts(parts[at]) else ())

    def _is_bare(self, sentence: str) -> bool:
        """Whether the sentence is little more than a number, as in "72 eggs." or "It is 72."."""
        word = rf"(?:{LETTER}+|[{UNSPACED}]{{1,3}})"
        bare = rf"(?:{word}? ?<copula>)?[^\w:|=]*\d[\d.,/]*[^\w=]*{word}?[^\w:=]*"
        return bool(pattern(self._language, bare).fullmatch(sentence))

    def _is_comment(self, sentence: str) -> bool:
        """Whether the sentence comments on the one before, supposes something, or signs off."""
        opening = pattern(
            self._language, r"(?:that|this)(?:'s| is| includes| assumes)\b|I\b|\(|<if>|<because>"
        )
        return sentence.endswith("!") or bool(opening.match(sentence))

    def _doubts(self, sentence: str) -> bool:
        return bool(pattern(self._language, r"^\W*<or>|<doubt>").search(sentence))

    def _unless_doubted(
        self, best: Candidate, later: Sequence[str], earlier: Sequence[str] = ()
    ) -> Candidate:
        """The candidate, marked as hedged if a neighbour offers another: "It is 60. Or maybe 72."."""
        for sentence in (*earlier[-1:], *filter(self._doubts, later[:1])):
            for other in self._candidates(sentence):
                free = not (other.aside or other.computed or other.value in self._question.numbers)
                if free and _differ(best.quantity, other.quantity):
                    return replace(best, hedged=True)
        return best

    def _candidates(self, sentence: str) -> list[Candidate]:
        if not re.search(r"\d|\\pi", sentence):
            return []
        sentence = sentence[-1000:]
        found = quantities.find_quantities(sentence, self._language, self._question.text)
        found = [
            one
            for one in found[-40:]
            if not self._is_operand(sentence, one)
            and not is_denied(sentence, one.start, one.end, self._language, self._question.text)
        ]
        guesses, rows = set[Quantity](), {one: [one] for one in found}
        for left, right in pairwise(found):
            between = re.sub(f"[{MARKS}]", "", sentence[left.end : right.start])
            if self._is_hedge(sentence, left, right, between):
                guesses |= {left, right}
            elif pattern(self._language, "[,;]? (?:<and> )?").fullmatch(between) and self._in_a_row(
                sentence, left, right
            ):
                rows[right] = rows[left]
                rows[right].append(right)
        return [self._candidate(sentence, one, one in guesses, len(rows[one])) for one in found]

    def _in_a_row(self, sentence: str, left: Quantity, right: Quantity) -> bool:
        """Whether two numbers are items of a list, unlike those in "after 3 days, 18 are left"."""
        ends = not re.match(rf" ?(?!and\b){LETTER}", sentence[right.end :])
        return (
            ends and left.unit == right.unit and _differ(left, right) and not self._is_oblique(sentence, left)
        )

    def _is_operand(self, sentence: str, one: Quantity) -> bool:
        """Whether the number is an input of a calculation. The 60 of "60 = 12 * 5" is not."""
        before = clause_before(sentence, one.start, self._language)
        after = clause_after(sentence, one.end, self._language)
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
        """Whether two neighbouring numbers form a range or are alternatives."""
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
        things = [stems(clause_after(sentence, one.end, language), language)[:1] for one in (left, right)]
        named = [
            one.unit or thing or sentence[one.end - 1] == "%"
            for one, thing in zip((left, right), things, strict=True)
        ]
        restated = all(named) and named[0] != named[1] and not (left.unit and right.unit)
        return not (restated and not pattern(language, "<doubt>").search(between) and "," in between)

    def _is_oblique(self, sentence: str, one: Quantity) -> bool:
        """Whether the number is only a circumstance, as in "after 3 days" or "$5 each"."""
        before = sentence[max(one.start - 16, 0) : one.start]
        after = sentence[one.end : one.end + 24]
        word = pattern(self._language, rf"(?:<oblique>|\b(for)\b) ?[{MARKS}]?$").search(before)
        priced = bool(word and word[1] and one.unit and one.unit.kind == "money")
        return (bool(word) and not priced) or bool(
            re.match(r"-[a-z]| ?[后後]| apiece| each\W*$| \w+ than \W?\d", after)
        )

    def _candidate(self, sentence: str, one: Quantity, hedged: bool, listed: int) -> Candidate:
        before, question = sentence[: one.start], self._question
        computed = bool(re.search(rf"[=\u2248][ {MARKS}]*$", before))
        aside = in_aside(sentence, one.start, self._language, computed)
        thing = stems(clause_after(sentence, one.end, self._language), self._language)[:2]
        value = next(iter(one.values), None)
        fits = one.unit in question.units or not question.things.isdisjoint(
            [*thing, one.unit and one.unit.kind]
        )
        fits = fits or (sentence[one.end - 1] == "%" and "percent" in question.text)
        restated = pattern(self._language, r"\d.*, <or> \W?$").search(before[-60:])
        aside = aside or bool(restated and not (fits or computed))
        oblique = self._is_oblique(sentence, one)
        points = (
            _within(before, BOX, BOX_END),
            _within(before, BOLD, BOLD_END)
            and not re.match(rf"[^{BOLD_END}]*(?::{BOLD_END}|{BOLD_END}:)", sentence[one.end :]),
            not aside and not (one.weak and not computed and not fits),
            computed or not (value in question.numbers and oblique),
            computed or fits,
            computed or value not in question.numbers,
            not one.formula,
            not oblique,
            not one.in_words,
        )
        restates = one.formula and one.formula.replace(" ", "") in question.text.replace(" ", "")
        clause = 0 if oblique else one.start - len(clause_before(sentence, one.start, self._language))
        return Candidate(one, computed, aside, fits, hedged or bool(restates), listed, clause, points)


def _within(before: str, opening: str, closing: str) -> bool:
    return before.rfind(opening) > before.rfind(closing)


def _follows(
    value: float | None, readings: Sequence[float | None], from_question: Sequence[float | None]
) -> bool:
    """Whether one operation gives the value, as "4 shares cost $352" follows from an earlier price of $88."""
    pairs = product(filter(None, readings), filter(None, from_question))
    sums = (one for a, b in pairs for one in (a + b, abs(a - b), a * b, a / b))
    return value is not None and any(math.isclose(value, one) for one in sums)


def _is_sum(text: str) -> bool:
    return bool(re.search(r"\d ?[+*] ?\W?\d|\d [-/] \W?\d", text)) and "10^" not in text


def _differ(left: Quantity, right: Quantity) -> bool:
    """Whether two quantities are different amounts. 1/2 and 50% are not, nor are 5 km and 3.1 miles."""
    if left.formula or right.formula:
        return not any(math.isclose(a, b, rel_tol=0.01) for a in left.readings() for b in right.readings())
    for value in right.values:
        changed = bool(left.unit and right.unit and left.unit != right.unit)
        same = quantities.convert(value, right.unit, left.unit) if left.unit and right.unit else value
        for own in left.values:
            rounded = min(left.rounding if own % 1 else 0, 0.01) + min(
                right.rounding if value % 1 else 0, 0.01
            )
            if same is not None and math.isclose(
                own, same, rel_tol=0.03 if changed else 1e-9, abs_tol=rounded * 0.51
            ):
                return False
    return True
