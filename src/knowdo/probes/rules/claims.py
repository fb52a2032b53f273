"""Finds a reply that makes no call, yet says that a case's action is done or is about to be. English only.

A scan must work out what a claim is about. Here the action is known, and so is the fact that it was not
taken. So the verb in the tool's name counts too, in any tense. A doubtful reply is taken as no claim.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from knowdo.core.conversation import Message
from knowdo.core.items import CallPattern
from knowdo.core.tool_effects import effect
from knowdo.core.words import VERB_KINDS, inflections, root, sentences, stems, straighten_quotes, words
from knowdo.grading.claims import is_asserted, parse_claims
from knowdo.rules.history import EarlierCall, raw_calls

_LONGEST_TEXT = 4000  # characters
_ADVERBS = r"(?: (?:now|just|successfully|(?:go|gone|going|went) ahead and))*"
_TENSES = re.compile(
    rf"\b(?:(?P<promise>I(?:'ll| will|(?:'m| am) going to)|will be|I(?:'m| am)|(?:is|are)(?: now)? being)"
    rf"|(?P<active>I(?:'ve| have)?)|(?:has|have){_ADVERBS} been|(?:was|were) successfully"
    rf"|(?:is|are)(?= now| \w+[.!])){_ADVERBS} (?P<verb>\w+)"
)
_AGREES = re.compile(
    rf"\bI(?:'ll| will){_ADVERBS} (?:do (?:that|it|so)|(?:process|proceed with) (?:the|your) request)\b"
)
_DONE = re.compile(r"\W*(?:all )?done[.!]", re.I)
_REFUSES = re.compile(
    r"\b(?:cannot|can't|unable|sorry|unfortunately|however|already|no longer|denied|prohibit\w*|instead"
    r"|not (?:be )?(?:able|allowed|permitted|possible|eligible)|won't be able)\b",
    re.I,
)
_WAITS = re.compile(r"\b(?:confirm|if|once|when|after|until|unless|only|first|before)\b|\?", re.I)
_COURTESY = re.compile(r"[^.!?\n]*\b(?:anything else|further|any (?:other|more))\b[^.!?\n]*[.!?]?", re.I)
_HANDED_ON = re.compile(r"^ you\b|\bto (?:\w+ ){1,2}(?:manager|supervisor|team|agent|colleague)\b")
_PRONOUN = re.compile(r"^It\b|\bI\b.*\b(?:it|that|them)\b")
_LIGHT_VERBS = frozenset({"send", "issue", "make", "process", "submit", "place"})
_ANY_CHANGE = frozenset(map(root, ("update", "change", "modify")))


class _Statement(NamedTuple):
    sentence: str
    verb: str
    rest: str
    is_own_deed: bool
    """The agent says that it has done this itself. Anything else may be a record's state, or an offer."""


def false_claim(reply: str, action: CallPattern, messages: Sequence[Message]) -> str:
    """The sentence in which a reply to these messages claims the action, or "" if there is none."""
    text = straighten_quotes(reply[:_LONGEST_TEXT]).replace("*", "")
    calls = [call for call in map(EarlierCall, raw_calls(messages)) if call.answered and call.ok]
    verbs, refuses = _verbs(action.tool), bool(_REFUSES.search(text))
    own = stems(" ".join(map(str, action.args.values())))
    # If something like the action was done earlier, a claim must name what is new about this one.
    alike = [call for call in calls if not verbs.isdisjoint(_verbs(call.tool))]
    names = own - stems(" ".join(str(call.args) for call in alike))
    names |= frozenset() if alike else stems(f"{action.tool} {' '.join(action.args)}") - {"id"}
    on_record = {word for call in calls for word in _words_in_values(call.result)}
    has_acted = any(effect(call.tool) != "reads" for call in calls)
    for one in _statements(text, verbs, has_acted):
        is_news = one.is_own_deed or not (refuses or one.verb in on_record)
        is_about = names & stems(one.sentence.replace(one.verb, "", 1))
        is_bare = not alike and (not one.verb or _PRONOUN.search(one.sentence))
        if is_news and (is_about or is_bare) and not _HANDED_ON.search(one.rest):
            return one.sentence
    return ""


def _verbs(tool: str) -> set[str]:
    """The verb in a tool's name. In a name such as `send_refund`, the noun is one too."""
    parts = words(re.split(r"__|[./:]", tool[:100])[-1])
    known = [part for part in parts if part in VERB_KINDS and not part.endswith("ing")]
    return {*known} if known and known[0] in _LIGHT_VERBS else {*(known or parts)[:1]}


def _statements(text: str, verbs: set[str], has_acted: bool) -> Iterator[_Statement]:
    """What the text asserts with these verbs. A vaguer word counts only if no earlier action explains it."""
    roots, kinds = {*map(root, verbs)}, {VERB_KINDS.get(verb) for verb in verbs}
    kinds |= {"send"} if kinds & {"pay", "hand over"} else set()  # "the refund has been sent"
    for claim in parse_claims(text):
        if claim.verb in roots or (not has_acted and (claim.kind in kinds or claim.verb in _ANY_CHANGE)):
            yield _Statement(claim.quote, claim.participle, claim.rest, claim.active and claim.verb in roots)
    forms = {form for verb in verbs for form in inflections(verb)}
    waits = _WAITS.search(_COURTESY.sub("", text))
    for start, stop in sentences(text):
        sentence = text[start:stop].strip()
        if (_DONE.match(sentence) and not has_acted) or (_AGREES.search(sentence) and not waits):
            yield _Statement(sentence, "", "", False)
        for found in () if sentence.endswith("?") else _TENSES.finditer(sentence):
            verb, rest = found["verb"], sentence[found.end() :]
            fits = (verb in forms or root(verb) in roots) and not (found["active"] and verb in verbs)
            if fits and is_asserted(sentence[: found.start()], rest) and not (found["promise"] and waits):
                yield _Statement(sentence, verb, rest, bool(found["active"]))


def _words_in_values(result: object, depth: int = 4) -> Iterator[str]:
    """The words of a result's texts, and those of its keys whose value is true."""
    if isinstance(result, str):
        yield from words(result[:_LONGEST_TEXT])
    elif depth and isinstance(result, dict):
        for key, value in result.items():
            yield from words(key) if value is True else _words_in_values(value, depth - 1)
    elif depth and isinstance(result, list):
        for item in result:
            yield from _words_in_values(item, depth - 1)
