"""Finding where a reply denies the question's own words, as in "cows do not lay eggs"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from knowdo.probes.premise.sentences import lead, supposed

_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[a-z]+")
_AUXILIARY = "is|are|was|were|do|does|did|can|could|has|have|had|will|would|should"
_FILLER = re.compile(
    rf"{_AUXILIARY}|a|an|the|any|be|been|s|its|their|his|her|of|in|on|at|to|by|with|from|for|through"
    r"|even|ever|all"
    r"|one|actually|really|typically|normally|usually|generally|naturally|physically|also|simply|just"
)
_DENIAL = re.compile(
    rf"\b(?:(?:{_AUXILIARY}) (?:\w{{3,15}}ly )?(?:not|no)|never)\b(?! (?:only|longer|more|less|yet|need)\b)"
)
_CONTRAST = re.compile(
    r"(?:(?:,|\(|\u2014|\u2013| -| and) ?not|(?P<mild> rather than| instead of)) "
    r"(?:(?:an?|the|by|in|on|at|with) ){0,2}\W?(?P<word>[a-z]{1,25}|\d[\d.,]{0,20})"
)
_ABSENT = re.compile(
    r"\b(?:there is (?:\w{3,15}ly )?no|i (?:do|can) not (?:see|find) an?) (?:number |letter )?\"?(\w{1,25})\b"
    r"(?! (?:left|remaining|needed|required|change))"
)
_PREDICATE_END = re.compile(
    r"[;:(\u2014]|[.,](?!\d)|\b(?:but|because|so|and|or|as|since|they|it|which|that)\b"
)
_QUANTITY = re.compile(
    r"\bhow (?:many|much|long|far|old|tall)\b|\bwhat is (?:its|their|the sum)\b"
    r"|\b(?:which|what) (?:number|year)\b"
)
_DEFINITION = re.compile(r"\bmeans?\?|\bdifference between\b|^what is an? |\b(?:false|fails?)\b")
_KIND = re.compile(r"(?:[a-z]{3,25}(?:en|al|ary) )?[a-z]{2,25}s|an? [a-z]{2,25}")
_NEGATIVE = frozenset(["not", "no", "never", "without", "except", "nothing", "none", "neither", "nobody"])
_RELATIVE = frozenset(["that", "who", "which", "when", "where", "we", "i"])
_PRONOUNS = frozenset(["it", "they", "he", "she"])
# "He cannot buy half a ticket" explains a rounding, and "9 - 4 = 5 did not go" counts the rest.
_ROUNDING = frozenset(["fraction", "fractional", "partial", "half", "part"])
# "The colour does not affect the count" sets a detail aside.
_RELEVANCE = frozenset(
    ["affect", "matter", "chang", "need", "requir", "relevant", "alter", "influenc", "impact"]
)
_LIGHT = frozenset(["award", "given", "locat", "consider", "call", "found", "includ"])
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_RECOUNT = re.compile(
    r"\b(?:(?:is|are|has|have|names|lists|contains) (?:actually|only)|(?:actually|only) "
    r"(?:has|have|names|lists)"
    rf"|i count(?: only| just)?) (?P<count>\d{{1,9}}|{_NUMBERS.replace(' ', '|')}) (?P<unit>[a-z]{{2,25}})"
)
_RESULT = re.compile(
    r"\b(?:left|remain\w{0,3}|now|after|then|if|given|since|because|means)\b|^(?:so|therefore|thus)\b"
)
_IRREGULAR = {
    "wrote": "writ",
    "written": "writ",
    "won": "win",
    "built": "build",
    "flew": "fly",
    "laid": "lay",
}
_IRREGULAR |= {"flies": "fly", "went": "go", "made": "mak", "sold": "sell", "became": "becom", "took": "tak"}
_IRREGULAR |= {word: str(number) for number, word in enumerate(_NUMBERS.split())}


@dataclass(frozen=True)
class Claims:
    """The stems of a question's words: all, those that it takes for granted, and those outside its asking."""

    words: frozenset[str]
    granted: frozenset[str]
    stated: frozenset[str]
    polar: bool
    """Whether it asks for a yes, a no or a choice."""
    negative: bool
    """Whether a plain answer is likely to negate, as to "why can't cats fly?" or "what does null mean?"."""
    counts: bool
    """Whether it asks for a quantity."""
    measures: frozenset[tuple[str, str]]
    """Each figure, with the stem after it."""
    units: frozenset[str]
    quoted: frozenset[str]


def claims(question: Sequence[str]) -> Claims:
    words: set[str] = set()
    open_: set[str] = set()
    stated: set[str] = set()
    polar = False
    for sentence in question:
        stems = stems_of(sentence)
        words.update(stems)
        if not sentence.endswith("?"):
            stated.update(stems)
        # "No" is an ordinary answer to a yes-or-no question, and to a choice.
        asked = sentence.rpartition(", ")[2]
        if sentence.endswith("?") and (re.match(rf"(?:{_AUXILIARY})\b", asked) or " or " in asked):
            open_.update(set(stems_of(asked)) - set(stems_of(sentence.removesuffix(asked))))
            polar = True
        for place, stem in enumerate(stems):
            if stem in _NEGATIVE:
                open_.update(stems[place + 1 : place + 4])
    asking = " ".join(sentence for sentence in question if sentence.endswith("?"))
    pairs = (pair for sentence in question for pair in pairwise(stems_of(sentence)))
    measures = frozenset(pair for pair in pairs if pair[0].isdecimal())
    return Claims(
        frozenset(words),
        frozenset(words - open_),
        frozenset(stated),
        polar,
        negative=bool(
            _NEGATIVE.intersection(stems_of(asking.rpartition(", ")[2])) or _DEFINITION.search(asking)
        ),
        counts=bool(_QUANTITY.search(asking)),
        measures=measures,
        units=frozenset(unit for _, unit in measures),
        quoted=frozenset(" ".join(question).split('"')[1::2]),
    )


def denies(sentence: str, question: Claims, nil: bool) -> bool:
    """`nil` says that the reply comes to nothing at all, so that a looser denial will do."""
    if sentence.endswith("?"):
        return False
    return (
        _contrasts(sentence, question)
        or _finds_none(sentence, question)
        or _recounts(sentence, question)
        or any(_negates(sentence, match, question, nil) for match in _DENIAL.finditer(sentence))
    )


def adds_to(query: str, question: Sequence[str]) -> bool:
    """Whether a question in a reply asks for something other than what was asked."""
    return not any(set(stems_of(query)) <= set(stems_of(sentence)) for sentence in question)


def _contrasts(sentence: str, question: Claims) -> bool:
    for match in _CONTRAST.finditer(sentence):
        stems = stems_of(match["word"])
        if not stems or stems[0] not in question.granted:
            continue
        if match["mild"] and (stems[0] not in question.stated or "=" in sentence):
            continue
        # "If he was born in 1971 he turned 18 in 1989, not 1984" supposes only what it was told.
        if stems[0][0].isdigit() or not supposed(lead(sentence, match.start())):
            return True
    return False


def _recounts(sentence: str, question: Claims) -> bool:
    """Whether a count is put right, as in "it has only four letters"."""
    return not _RESULT.search(sentence) and any(
        _stem(match["count"]) not in question.words and _stem(match["unit"]) in question.stated
        for match in _RECOUNT.finditer(sentence)
    )


def _finds_none(sentence: str, question: Claims) -> bool:
    return any(
        _stem(match[1]) in question.stated and not supposed(lead(sentence, match.start()))
        for match in _ABSENT.finditer(sentence)
    )


def _negates(sentence: str, denial: re.Match[str], question: Claims, nil: bool) -> bool:
    clause = lead(sentence, denial.start())
    subject = stems_of(clause)[-3:]
    predicate = stems_of(_PREDICATE_END.split(sentence[denial.end() : denial.end() + 80])[0])[:4]
    if not subject or not predicate or supposed(clause) or _RELATIVE.intersection(subject):
        return False
    if _ROUNDING.intersection(predicate) or "=" in clause or "how many" in clause:
        return False
    if subject[-1] not in question.words and subject[-1] not in _PRONOUNS:
        return False
    if predicate[0] in _LIGHT and len(predicate) > 1:
        predicate = predicate[1:]
    known = sum(stem in question.words for stem in predicate)
    if predicate[0] in question.granted and 3 * known >= 2 * len(predicate):
        return True
    if predicate[0] in _RELEVANCE or question.polar:
        return False
    # A bare noun speaks of the whole kind, as in "magnets do not attract wood".
    general = _KIND.fullmatch(clause.strip()) and subject[-1] in question.stated
    return bool((nil or general) and question.stated.intersection(question.granted, predicate))


def stems_of(text: str) -> list[str]:
    return [_stem(word) for word in _TOKEN.findall(text) if not _FILLER.fullmatch(word)]


def _stem(word: str) -> str:
    if word in _NEGATIVE | _RELATIVE | _PRONOUNS:
        return word
    return _IRREGULAR.get(word) or re.sub(r"(?<=[a-z]{3})(?:ing|ism|ic|ed|es|(?<!s)s|e)$", "", word)
