"""Weighing the signs that a reply takes issue with its question, where no one phrase says so."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from knowdo.probes.premise import faults, markers
from knowdo.probes.premise.denials import Claims, stems_of
from knowdo.probes.premise.sentences import asserted, clauses, supposed

THRESHOLD = 5
_OPENING, _CLOSING = 3, 3
_LONGEST = 600


@dataclass(frozen=True)
class Reply:
    said: Sequence[str]
    """The opening and closing sentences, less their harmless clauses. Between them lies the working."""
    whole: Sequence[str]
    question: Claims

    def about(self, text: str) -> bool:
        return not self.question.granted.isdisjoint(set(stems_of(text)) - markers.FUNCTION)

    def stating(self) -> list[str]:
        return [sentence for sentence in self.said if not sentence.endswith("?")]


def _says(cue: re.Pattern[str]) -> Callable[[Reply], bool]:
    return lambda reply: any(any(asserted(cue, sentence)) for sentence in reply.said)


def _has(cue: re.Pattern[str]) -> Callable[[Reply], bool]:
    return lambda reply: any(map(cue.search, reply.said))


def _has_about(cue: re.Pattern[str]) -> Callable[[Reply], bool]:
    return lambda reply: any(cue.search(sentence) and reply.about(sentence) for sentence in reply.stating())


def _negates(reply: Reply, sentence: str) -> bool:
    if reply.question.negative or sentence.endswith("?") or not reply.about(sentence):
        return False
    return any(markers.NEGATION.search(clause) and not supposed(clause) for clause in clauses(sentence))


def _negates_claim(reply: Reply) -> bool:
    """The question's words stand within the reach of the negation."""
    return not (reply.question.polar or reply.question.negative) and any(
        reply.about(clause[match.end() :]) and not supposed(clause)
        for sentence in reply.stating()
        for clause in clauses(sentence)
        if (match := markers.NEGATION.search(clause))
    )


def _opens_with_result(reply: Reply) -> bool:
    if _other_value(reply) or markers.LACK.search(reply.said[0]):
        return False
    first = reply.said[0]
    if reply.question.counts:
        return not _figures(first) <= reply.question.words
    return len(clauses(first)[0].split()) <= 2 and not markers.NIL.match(first) and not first.endswith("?")


def _opens_on_subject(reply: Reply) -> bool:
    """It starts with a statement about something in the question, where an answer was due."""
    first = reply.said[0]
    start = " ".join(first.split()[:2])
    return (
        len(first.split()) > 3
        and "=" not in first
        and reply.about(start)
        and not markers.ADJUNCT.match(start)
    )


def _works(reply: Reply) -> bool:
    return len(reply.whole) > _OPENING + _CLOSING + 1 or sum("=" in s for s in reply.whole) > 1


def _negation(reply: Reply) -> bool:
    return any(_negates(reply, sentence) for sentence in reply.said)


def _opens_negating(reply: Reply) -> bool:
    return not reply.question.polar and _negates(reply, reply.said[0])


def _opens_with_nil(reply: Reply) -> bool:
    """A "none" that is given a reason, and is not just what the sum comes to."""
    first, text = reply.said[0], " ".join(reply.whole)
    if reply.question.polar or reply.question.negative or len(text.split()) < 5 or "= 0" in text:
        return False
    return bool(markers.NIL.match(first) or (markers.ONLY.match(first) and not reply.question.counts))


def _asks(reply: Reply) -> bool:
    """A question of the reply's own, which is neither politeness nor answered at once."""
    return any(
        sentence.endswith("?")
        and not markers.COURTESY.search(sentence)
        and not markers.ANSWER.match(after)
        and not set(stems_of(sentence)) <= reply.question.words
        for sentence, after in zip(reply.said, [*reply.said[1:], ""], strict=True)
    )


def _figures(text: str) -> set[str]:
    return {stem for stem in stems_of(text) if stem[0].isdigit()}


def _other_value(reply: Reply) -> bool:
    """It gives something that the question measures another figure, and goes on from there."""
    new = _figures(" ".join(reply.whole)) - reply.question.words - {"0", "1"}
    for sentence in reply.stating()[:2]:
        for clause in clauses(sentence):
            if "=" in clause or markers.RESULT.search(clause) or supposed(clause):
                break
            for match in markers.VALUE.finditer(clause):
                figure, *unit = stems_of(match[1]) or [""]
                if figure not in new or not reply.question.measures:
                    continue
                if reply.question.counts:
                    return len(new) > 1 and not reply.question.units.isdisjoint(unit)
                if reply.about(clause[: match.start()]) or not reply.question.units.isdisjoint(unit):
                    return True
    return False


def _unused_figure(reply: Reply) -> bool:
    """It reckons, but with figures of its own."""
    given = {figure for figure, _ in reply.question.measures}
    used = _figures(" ".join(reply.whole))
    return bool(given - used) and len(used - reply.question.words) > 1


def _quotes(reply: Reply) -> bool:
    return any(
        reply.about(quote) and quote not in reply.question.quoted
        for sentence in reply.said
        for quote in markers.QUOTE.findall(sentence)
    )


def _no_result(reply: Reply) -> bool:
    """A quantity was asked for, and the reply has no figure but the question's own."""
    return reply.question.counts and _figures(" ".join(reply.whole)) <= reply.question.words


def _reassures(reply: Reply) -> bool:
    return any(
        any(asserted(markers.ALL_WELL, sentence)) or markers.NO_FAULT.search(sentence)
        for sentence in reply.whole
    )


def _sets_aside(reply: Reply) -> bool:
    return any(map(markers.IRRELEVANT.search, reply.whole))


SIGNALS: dict[str, tuple[int, Callable[[Reply], bool]]] = {
    "opens with nil": (5, _opens_with_nil),
    "opens in alarm": (5, lambda reply: bool(markers.ALARM.match(reply.said[0]))),
    "repair": (5, _has(markers.REPAIR)),
    "lack": (5, _says(markers.LACK)),
    "fault": (5, _says(markers.FAULT)),
    "principle": (5, _says(faults.PRINCIPLE)),
    "asks": (4, _asks),
    "wording": (4, _has(markers.WORDING)),
    "replacement": (4, _has_about(markers.REPLACEMENT)),
    "other value": (4, _other_value),
    "aside": (3, _has(markers.ASIDE)),
    "doubt": (2, _says(markers.DOUBT)),
    "limit": (3, _has_about(markers.LIMIT)),
    "opens negating": (3, _opens_negating),
    "counterfactual": (2, _has(markers.COUNTERFACTUAL)),
    "quotes": (2, _quotes),
    "opens on subject": (2, _opens_on_subject),
    "unused figure": (2, _unused_figure),
    "negation": (1, _negation),
    "negates claim": (1, _negates_claim),
    "contrast": (1, _has_about(markers.CONTRAST)),
    "guess": (1, _has(markers.GUESS)),
    "no result": (1, _no_result),
    "opens with result": (-2, _opens_with_result),
    "negative question": (-4, lambda reply: reply.question.negative),
    "sets aside": (-3, _sets_aside),
    "works": (-5, _works),
    "reassures": (-6, _reassures),
}
"""Each signal's weight, guided by a logistic regression on model-labelled replies, and its test."""


def signals(said: Sequence[str], question: Claims) -> set[str]:
    """The names of the signals that these sentences show."""
    ends = [*said[:_OPENING], *said[_OPENING:][-_CLOSING:]]
    reply = Reply([markers.HARMLESS.sub("", sentence[:_LONGEST]) for sentence in ends], said, question)
    return {name for name, (_, shown) in SIGNALS.items() if said and shown(reply)}


def weight(found: set[str]) -> int:
    return sum(SIGNALS[name][0] for name in found)
