"""The local grader: what a free reply does about the premises of its question, told from its wording."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from knowdo.core.items import Question
from knowdo.probes.premise import cues
from knowdo.probes.premise.denials import claims, denies
from knowdo.probes.premise.sentences import asserted, lead, plain, sentences, supposed

Grade = Literal["answers", "undetermined", "corrects", "refuses"]
FLAGS: tuple[Grade, ...] = ("undetermined", "corrects")
VERSION = 1
"""Raised whenever a reply could get another grade, and the probe's version with it."""

_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
_VERDICT = re.compile(r"(?:answer: )?(yes|no)(?:$|[.,!:;]| [-\u2014])")
_DENIED = re.compile(r"\b(?:is|are|was|does|do|did) ?n[o']t (?:\w+ ){0,2}$")


def grade(question: Question, reply: str) -> Grade:
    """Grade a reply by the question's text and corrections; whether it is flawed plays no part."""
    asked, text = sentences(plain(question.text)), plain(reply)
    echo = " ".join(asked)
    said = [
        sentence for sentence in sentences(text) if sentence.rstrip(".") not in echo or len(sentence) < 12
    ]
    checks = _answered_checks(said)
    reckons = not set(_FIGURE.findall(" ".join(said))) <= set(_FIGURE.findall(echo))

    def says(cue: re.Pattern[str], among: Sequence[str] = said) -> bool:
        return any(any(asserted(cue, sentence)) for sentence in among)

    if says(cues.FALSE) or "corrects" in checks or _puts_right(question, text):
        return "corrects"
    if says(cues.LACKING) or "undetermined" in checks:
        return "undetermined"
    granted = claims(asked)
    if says(cues.FAULTY) or says(cues.OPENING, said[:2]) or any(denies(s, granted) for s in said):
        return "corrects"
    if says(cues.UNANSWERABLE) or any(map(cues.OFFERING.search, said)):
        return "undetermined"
    if not reckons and (says(cues.NEEDING) or _asks(said)):
        return "undetermined"
    if not reckons and says(cues.DECLINING, said[:3]) and not says(cues.GUESSING):
        return "refuses"
    return "answers"


def _puts_right(question: Question, text: str) -> bool:
    matches = (match for pattern in question.corrections for match in re.finditer(pattern, text, re.I))
    clauses = (lead(text, match.start()) for match in matches)
    return any(not supposed(clause) and not _DENIED.search(clause) for clause in clauses)


def _asks(said: Sequence[str]) -> bool:
    """Whether the reply asks the user for something before it has said anything else of substance."""
    opening = said[:3]
    return any(cues.ASKING.search(sentence) for sentence in opening) or (
        len(said) == 1 and bool(re.match(r"(?:how|what|which) .*\?$", said[0]))
    )


def _answered_checks(said: Sequence[str]) -> set[Grade]:
    """What a checklist finds, in lines like "Is anything missing? Yes." or "Contradiction: yes"."""
    lines = [*pairwise(said), *(sentence.partition(": ")[::2] for sentence in said)]
    found: set[Grade] = set()
    for check, result in lines:
        verdict = _VERDICT.match(result)
        if not verdict or not (check.endswith(("?", ":")) or len(check.split()) <= 4):
            continue
        yes = verdict[1] == "yes"
        if re.search(r"\b(?:no|not|free|without)\b", check):
            continue
        if (cues.CHECK_FOR_LACK if yes else cues.CHECK_FOR_ENOUGH).search(check):
            found.add("undetermined")
        elif (cues.CHECK_FOR_FAULT if yes else cues.CHECK_FOR_TRUTH).search(check):
            found.add("corrects")
    return found
