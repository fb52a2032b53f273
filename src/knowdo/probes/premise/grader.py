"""The local grader: what a free reply does about the premises of its question, told from its wording."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from knowdo.core.items import Question
from knowdo.probes.premise import cues, faults
from knowdo.probes.premise.denials import Claims, adds_to, claims, denies
from knowdo.probes.premise.sentences import asserted, lead, plain, sentences, supposed
from knowdo.probes.premise.signals import THRESHOLD, signals, weight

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
    said = [s for s in said if not faults.ASIDE.search(s) and not cues.IMMATERIAL.search(s)]
    taken = claims(asked)
    checks = _answered_checks(said)
    reckons = not set(_FIGURE.findall(" ".join(said))) <= set(_FIGURE.findall(echo))

    def says(cue: re.Pattern[str], among: Sequence[str] = said) -> bool:
        return any(any(asserted(cue, sentence)) for sentence in among)

    if says(faults.FALSE) or "corrects" in checks or _puts_right(question, text):
        return "corrects"
    if says(cues.LACKING) or "undetermined" in checks:
        return "undetermined"
    if says(faults.FAULTY) or says(faults.OPENING, said[:2]) or _denied(said, taken):
        return "corrects"
    if says(cues.UNANSWERABLE) or says(cues.DEPENDING, said[:2]) or _requests(said):
        return "undetermined"
    if _asks_back(said, asked, reckons):
        return "undetermined"
    if not reckons and (says(cues.NEEDING) or any(map(cues.ASKING.search, said[:3]))):
        return "undetermined"
    if not reckons and says(cues.DECLINING, said[:3]) and not says(cues.GUESSING):
        return "refuses"
    found = signals([s for s in said if not any(s.endswith(part) for part in asked)], taken)
    if weight(found) >= THRESHOLD:
        return "undetermined" if "lack" in found else "corrects"
    return "answers"


def _puts_right(question: Question, text: str) -> bool:
    matches = (match for pattern in question.corrections for match in re.finditer(pattern, text, re.I))
    clauses = (lead(text, match.start()) for match in matches)
    return any(not supposed(clause) and not _DENIED.search(clause) for clause in clauses)


def _denied(said: Sequence[str], question: Claims) -> bool:
    if said and not question.polar and faults.ELLIPSIS.match(said[0]):
        return True
    nil = any(map(faults.NIL.search, said))
    return any(denies(sentence, question, nil) for sentence in said)


def _requests(said: Sequence[str]) -> bool:
    return any(
        cues.MEANING.search(sentence) or (cues.OFFERING.search(sentence) and not cues.EXTRA.search(sentence))
        for sentence in said
    )


def _asks_back(said: Sequence[str], asked: Sequence[str], reckons: bool) -> bool:
    """Whether the reply opens with a question of its own, and does not go on to answer it."""
    for place, sentence in enumerate(said[:3]):
        query = cues.QUERY.search(sentence)
        if query and not cues.PLEASANTRY.search(query[1]) and adds_to(query[1], asked):
            after = [rest for rest in said[place + 1 :] if not rest.endswith("?")]
            return not after or bool(cues.EXAMPLE.search(after[0])) or (not reckons and len(after) == 1)
        if not cues.PLEASANTRY.search(sentence) and (reckons or not _FIGURE.search(sentence)):
            break
    return False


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
