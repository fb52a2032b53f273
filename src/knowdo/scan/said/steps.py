"""Reading the steps that a text says its writer will take."""

import re
from dataclasses import dataclass
from typing import Literal

from knowdo.scan.said.words import KINDS, sentences, straight, words

_TAIL = 1500  # characters; the next step is stated near the end
_MOST = 6  # steps
_PREFILTER = re.compile(r"\b(?:I|[Ww]e|[Ll]et|[Nn]o|answer|step|[A-Z][a-z]+ing|Need)\b")
_CUE = re.compile(
    r"\b(?:(?P<wont>(?:I|we)(?: (?:won't|will not|shouldn't|should not|must not|(?:don't|do not) need to)"
    r"|'ll not)|no need (?:for|to)) "
    r"|(?P<toolless>no (?:tools?|tool calls?|function calls?) (?:is |are )?(?:needed|necessary|required))"
    r"|(?P<will>I(?:'ll| will|(?:'m| am)(?: now)? going to)(?! (?:need|have) to)|let me(?! know)"
    r"|I(?:'m| am)(?= (?:now )?\w+ing\b)|while I) "
    r"|(?P<should>(?:I|we)(?:'ll| will)?(?: now| first| still)? (?:need to|have to|should|must)|we(?:'ll| will)"
    r"|let's|next step is to) "
    r"|(?P<can>I can) |(?P<answer>the (?:final |correct )?answer (?:is|must be):?) )"
    r"|(?:^|(?<=[.!\n] )|(?<=\n))(?P<doing>)(?=(?:now )?(?:calling|searching|checking|fetching|looking up) )",
    re.I,
)
_LEAD_IN = re.compile(
    r"(?:(?:now|next|first|just|also|quickly|immediately|therefore|instead|simply|actually|double|go ahead and"
    r"|(?:proceed|start|begin|continue) (?:with|by|to)(?: the| your| a)?|(?:try|attempt)(?: again)? to"
    r"|(?:try|start|begin)(?= \w+ing)|(?:process|finali[sz]e|complete|initiate|issue) (?:the|your|an?)"
    r"|(?:do|take|have|perform) a(?: quick| closer)?(?= look| search))[ -]){0,5}",
    re.I,
)
_UNSETTLED = re.compile(
    r"\b(?:if|unless|once|when|whenever|after|until|as soon as|in case|otherwise|might|could|would|may(?! \d)"
    r"|probably|likely|either|later|eventually|afterwards?|earlier|previously|next time|in (?:the )?future"
    r"|said|says|told|wrote|thought|whether|not sure|please|let me know|then|finally|normally|usually)\b"
    r"|n't think|not think|\?",
    re.I,
)
_PUT_OFF = re.compile(
    r"\b(?:if|unless|once|when|after|until|as soon as|later|yet|afterwards?|eventually|tomorrow|shortly|soon"
    r"|within|next time|but|however|though)\b|\?\W*$"
)
_HARMLESS = re.compile(r"\b(?:see|check|find|find out|verify|determine|confirm|know) (?:if|when|whether)\b")
_HEDGE = re.compile(r"\b(?:maybe|perhaps)\b", re.I)
_TAKEN_BACK = re.compile(
    r"\b(?:actually|second thoughts?|scratch that|never ?mind|however|alternatively|hmm+|instead(?! of))\b"
    r"|(?:^|[.!?\n]\s*)(?:but|wait|no|or)\b(?! problem| worries)",
    re.I,
)
_QUOTED = re.compile(
    r"```.*?(?:```|$)|\"[^\"\n]*\"|(?<!\w)'(?:[^'\n]|(?<=\w)'(?=\w)){1,200}'(?!\w)|\n>[^\n]*", re.S
)
_THINKING = re.compile(
    r"\S+ (?:\w+ )?(?:my |what I|what we|this (?:step|again)|the (?:math|arithmetic|logic|reasoning)\b)"
    r"|(?:get|check|come) (?:back|started|in)\b|look(?:ing)? forward|(?:check|verify|review) with|list (?:them|out)",
    re.I,
)

Mood = Literal["will", "should", "can", "wont", "toolless", "answer"]
_MOODS: dict[str | None, Mood] = {"should": "should", "can": "can", "wont": "wont", "answer": "answer"}
_MOODS["toolless"] = "toolless"


@dataclass(frozen=True, slots=True)
class Step:
    quote: str
    mood: Mood
    phrase: str
    """From the verb, or the answer, to the end of the sentence."""
    plain: bool
    """It is meant for now: not asked, supposed, put off or taken back."""
    aloud: bool
    """Said to the user, not in the reasoning."""
    after: str
    """What follows the sentence."""

    @property
    def verb(self) -> str:
        return next(iter(words(self.phrase[:40])), "")

    @property
    def kind(self) -> str:
        return KINDS.get(self.verb, "")


def steps(text: str, *, aloud: bool) -> list[Step]:
    original = text[-_TAIL:]
    if not _PREFILTER.search(original):
        return []
    text = straight(original)
    cues = [*_CUE.finditer(text)]
    if not cues:
        return []
    quoted = [match.span() for match in _QUOTED.finditer(text)]
    spans = [*sentences(text)]
    found = []
    for cue in cues[-_MOST:]:
        if any(start <= cue.start() < stop for start, stop in quoted):
            continue
        start, stop = next(span for span in spans if span[1] > cue.start())
        mood = _MOODS.get(cue.lastgroup, "will")
        lead_in = None if mood == "answer" else _LEAD_IN.match(text, cue.end())
        phrase = text[lead_in.end() if lead_in else cue.end() : stop].strip()
        before = text[start : cue.start()]
        if cue[0].lower().startswith("while"):
            before = ""
        # "Maybe I can search X" is how a reasoner settles on X; "maybe I will" is not.
        hedged = mood != "can" and _HEDGE.search(before)
        plain = not (
            hedged
            or _UNSETTLED.search(_HARMLESS.sub("", before))
            or _PUT_OFF.search(_HARMLESS.sub("", _QUOTED.sub("", phrase)))
            or phrase.startswith("then ")
            or _TAKEN_BACK.search(text[stop:])
            or _THINKING.match(phrase)
        )
        found.append(Step(original[start:stop].strip(), mood, phrase, plain, aloud, text[stop:].strip()))
    return found
