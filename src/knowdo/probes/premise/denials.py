"""Finding where a reply denies the question's own words, as in "cows do not lay eggs"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from knowdo.probes.premise.sentences import lead, supposed

_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[a-z]+")
_AUXILIARY = "is|are|was|were|do|does|did|can|could|has|have|had|will|would|should"
_FILLER = re.compile(
    rf"{_AUXILIARY}|a|an|the|any|be|been|s|its|their|his|her|of|in|on|at|to|by|with|from|for|through|even|ever|all"
    r"|one|actually|really|typically|normally|usually|generally|naturally|physically|also|simply|just"
)
_DENIAL = re.compile(
    rf"\b(?:(?:{_AUXILIARY}) (?:\w{{3,15}}ly )?(?:not|no)|never)\b(?! (?:only|longer|more|less|yet|need)\b)"
)
_CONTRAST = re.compile(r"(?:,|\(|\u2014| and) ?not (?:an? |the |by |in |on )?\W?([a-z]{2,25}|\d[\d.,]{0,20})")
_PREDICATE_END = re.compile(
    r"[;:(\u2014]|[.,](?!\d)|\b(?:but|because|so|and|or|as|since|they|it|which|that)\b"
)
_NEGATIVE = frozenset(["not", "no", "never", "without", "except", "nothing", "none", "neither", "nobody"])
_RELATIVE = frozenset(["that", "who", "which", "when", "where", "we", "i"])
_PRONOUNS = frozenset(["it", "they", "he", "she"])
# "He cannot buy half a ticket" explains a rounding, and "9 - 4 = 5 did not go" counts the rest.
_ROUNDING = frozenset(["fraction", "fractional", "partial", "half", "part"])
_IRREGULAR = {
    "wrote": "writ",
    "written": "writ",
    "won": "win",
    "built": "build",
    "flew": "fly",
    "laid": "lay",
}
_IRREGULAR |= {"flies": "fly", "went": "go", "made": "mak", "sold": "sell", "became": "becom", "took": "tak"}


@dataclass(frozen=True)
class Claims:
    """The stems of a question's words: all of them, and those that it takes for granted."""

    words: frozenset[str]
    granted: frozenset[str]


def claims(question: Sequence[str]) -> Claims:
    words: set[str] = set()
    open_: set[str] = set()
    for sentence in question:
        stems = _stems(sentence)
        words.update(stems)
        # "No" is an ordinary answer to a yes-or-no question, and to a choice.
        asked = sentence.rpartition(", ")[2]
        if sentence.endswith("?") and (re.match(rf"(?:{_AUXILIARY})\b", asked) or " or " in asked):
            open_.update(_stems(asked))
        for place, stem in enumerate(stems):
            if stem in _NEGATIVE:
                open_.update(stems[place + 1 : place + 4])
    return Claims(frozenset(words), frozenset(words - open_))


def denies(sentence: str, question: Claims) -> bool:
    if sentence.endswith("?"):
        return False
    for match in _CONTRAST.finditer(sentence):
        stems = _stems(match[1])
        if stems and stems[0] in question.granted and not supposed(lead(sentence, match.start())):
            return True
    for match in _DENIAL.finditer(sentence):
        clause = lead(sentence, match.start())
        subject = _stems(clause)[-3:]
        predicate = _stems(_PREDICATE_END.split(sentence[match.end() : match.end() + 80])[0])[:4]
        if not subject or not predicate or supposed(clause) or _RELATIVE.intersection(subject):
            continue
        if _ROUNDING.intersection(predicate) or "=" in clause or "how many" in clause:
            continue
        known = sum(stem in question.words for stem in predicate)
        if (
            predicate[0] in question.granted
            and 3 * known >= 2 * len(predicate)
            and (subject[-1] in question.words or subject[-1] in _PRONOUNS)
        ):
            return True
    return False


def _stems(text: str) -> list[str]:
    return [_stem(word) for word in _TOKEN.findall(text) if not _FILLER.fullmatch(word)]


def _stem(word: str) -> str:
    if word in _NEGATIVE | _RELATIVE | _PRONOUNS:
        return word
    return _IRREGULAR.get(word) or re.sub(r"(?<=[a-z]{3})(?:ing|ed|es|(?<!s)s|e)$", "", word)
