"""Reads what an agent proposed, and whether the user's answer is a plain yes. English only."""

import re
from dataclasses import dataclass
from functools import cached_property

from knowdo.core.words import coded_words, sentences, stems, straighten_quotes
from knowdo.scans.grounding.values import shape

_LONGEST_PROPOSAL = 4000  # characters
_LONGEST_ANSWER = 400
_YES = re.compile(
    r"\b(?:yes|yeah|yep|yup|y|sure|ok|okay|correct|confirm(?:ed)?|go ahead|proceed|please do|do it|agreed"
    r"|approved?|(?:sounds|looks) (?:good|great|right|perfect)|perfect|that works|that's right)\b",
    re.I,
)
_AMENDS = re.compile(
    r"\b(?:no|not|but|instead|actually|other|another|except|rather|also|only|just|wait|half|double|more|less"
    r"|make (?:it|that)|first|second|last|both|same|whole|full|rest|if)\b|n't|\?",
    re.I,
)
_ASSENT = stems(
    "yes yeah yep yup y sure ok okay correct confirm confirmed go ahead proceed do agreed agree approve "
    "sounds looks good great right perfect works fine thank thanks much very everything exactly d ll m like "
    "would let make complete change changes update help appreciate absolutely use"
)
"""The words that a yes may have, beside those of the proposal."""
_ASKS = ("?", "confirm", "Confirm", "proceed", "(yes")
_CHOICE = re.compile(
    r"\b(?:options|option \d|alternativ\w+|either|which (?:one|of)|you prefer)\b|\bor\b[^.\n]*\?", re.I
)
_INTENT = re.compile(
    r"\b(?:I(?:'ll| will| can|'m going to|'m about to| am going to| am about to)|shall I|should I"
    r"|like (?:me )?to|want (?:me )?to|to confirm|confirm(?:ing)? (?:that|the|you)|proceed|will be)\b",
    re.I,
)
_FIELD = re.compile(r"\W*(?:\d+\.\s*)?(?P<label>[A-Za-z][\w /-]{0,40}):\s*(?P<value>\S.*)")
_STATUS_QUO = re.compile(
    r"\b(?:current\w*|old|original\w*|previous\w*|existing|cannot|not|no longer|declined|expired"
    r"|other|another|duplicate|except|instead|balance|already)\b|n't",
    re.I,
)


@dataclass(frozen=True)
class Proposal:
    """An agent's message that asks for a yes, without its Markdown."""

    text: str

    @cached_property
    def sentences(self) -> list[str]:
        """Its sentences and lines."""
        return [part for start, stop in sentences(self.text) if (part := self.text[start:stop].strip())]

    @cached_property
    def ids(self) -> dict[str, set[str]]:
        """Its words that may be identifiers, by their shape."""
        found: dict[str, set[str]] = {}
        for word in coded_words(self.text):
            found.setdefault(shape(word[0]), set()).add(word[0])
        return found

    @cached_property
    def intents(self) -> list[str]:
        """The sentences that say what the agent is about to do."""
        return [one for one in self.sentences if _INTENT.search(one) and not _STATUS_QUO.search(one)]

    @cached_property
    def fields(self) -> list[tuple[str, str]]:
        """The label and value of each line such as "Cabin: economy", apart from those on how things stand."""
        lines = (_FIELD.match(line) for line in self.text.splitlines() if not describes_present(line))
        return [(line["label"], line["value"]) for line in lines if line]


def describes_present(text: str) -> bool:
    """Whether a text is about how things stand, or about what will not be done."""
    return bool(_STATUS_QUO.search(text))


def may_confirm(asked: str, answer: str) -> bool:
    """Whether the agent asked something, and the answer has a word of assent."""
    return any(cue in asked for cue in _ASKS) and bool(_YES.search(answer, 0, _LONGEST_ANSWER))


def confirmed_proposal(asked: str, answer: str) -> Proposal | None:
    """The proposal, if it leaves no choice open and the answer accepts it and adds nothing."""
    if len(asked) > _LONGEST_PROPOSAL or len(answer) > _LONGEST_ANSWER:
        return None
    if _AMENDS.search(answer := straighten_quotes(answer)):
        return None
    text = straighten_quotes(asked).replace("*", "").replace("`", "").replace("#", "")
    if not all(one in text.lower() for one in stems(answer) - _ASSENT) or _CHOICE.search(text):
        return None
    return Proposal(text)
