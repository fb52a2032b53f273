"""Parses the steps that an agent announces in English, such as "I'll cancel the order now"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from knowdo.core.words import VERB_KINDS, kind_of, sentences, straighten_quotes, verb_first, words

_LONGEST_FRAGMENT = 140  # characters
_GERUNDS = frozenset(form for form in VERB_KINDS if form.endswith("ing")) | {"rolling", "backing"}
_SENTENCE_START = re.compile(
    r"(?:^|[.!] |\n\n|(?:^|[.!] )(?:now|(?:ok|okay|sure|alright|great|got it|on it|will do|understood"
    r"|no problem|one (?:sec|second|moment))(?:,| ?[-\u2013\u2014])) ?)$",
    re.I,
)
_OBJECT = re.compile(
    r"\w+ (?:(?:up|back|for) )?(?:(?:the|your|an?|it|this|that|them|you|all|both)\b|[`$#]|\S*\d|\w+ \S*\d"
    r"|(?:\w+ ){0,2}now\b)"
)
_FINITE_VERB = re.compile(
    r"\b(?:is|are|was|were|ha[sd]|have|will|won't|would|can|cannot|could|may|might|should|must|does|did|isn't"
    r"|takes?|took|costs?|means?|gave|made|went|broke|kept|left|seems?|requires?"
    r"|I|we|it's|confirmed|failed)\b"
    r"|(?<!\bthe)(?<!\byour)(?<!\ball) [a-z]+(?:[^\Wsui]s|ed)\b(?! now| right| for you| to find|\W*$)"
    r"|(?<!\bthe) [a-z]+ed\W*$|\b(?:it|this|that) (?:works|helps|fails)|\bnow (?!for|to|and|so)\w"
    r"|: *\S|[=|?]|, (?:the|you|there|it)\b"
)

_TAIL = 1500  # characters; the next step is stated near the end
_MOST_STEPS = 6  # steps
_OPENINGS = (
    *("i ", "i'", "we ", "we'", "let me", "let's", "no ", "next step", "answer ", "while i"),
    *("calling", "searching", "checking", "fetching", "looking up"),
)
"""The words with which a cue can begin. Finding these is many times faster than searching for `_CUE`."""
_CUE = re.compile(
    r"\b(?:(?P<wont>(?:I|we)(?: (?:won't|will not|shouldn't|should not|must not"
    r"|(?:don't|do not) need(?: to)?)|'ll not)|no need (?:for|to)) "
    r"|(?P<toolless>no (?:tools?|tool calls?|function calls?) (?:is |are )?(?:needed|necessary|required))"
    r"|(?P<will>I(?:'ll| will|(?:'m| am)(?: now)? going to)(?! (?:need|have) to)|let me(?! know)"
    r"|I(?:'m| am)(?= (?:now )?\w+ing\b)|while I) "
    r"|(?P<should>(?:I|we)(?:'ll| will)?(?: now| first| still)? (?:need to|have to|should|must)"
    r"|we(?:'ll| will)|let's|next step is to) "
    r"|(?P<can>I can) |(?P<answer>(?:(?<=the )|(?<=final )|(?<=correct ))answer (?:is|must be):?) )"
    r"|(?:^|(?<=[.!] )|(?<=\n)|(?<=\bnow ))"
    r"(?=(?:calling|searching|checking|fetching|looking up) )",
    re.I,
)
"""The words that announce a step, such as "I will". The name of the group that matches is the step's mood."""
_HERE = re.compile("")
"""Matches anywhere. It is the cue of a step that has no subject."""
_CAUSED = re.compile(r"get ((?:that|this|it|the|your)(?: \w+){0,2}?) (\w+ed|sent|frozen|paid)\b(?= |[.!]|$)")
_LEAD_IN = re.compile(
    r"(?:(?:now|next|first|just|also|quickly|immediately|therefore|instead|simply|actually|double"
    r"|go ahead and|(?:proceed|start|begin|continue) (?:with|by|to)(?: the| your| a)?"
    r"|(?:try|attempt)(?: again)? to|(?:try|start|begin)(?= \w+ing)"
    r"|(?:process|finali[sz]e|complete|initiate|issue) (?:the|your|an?)"
    r"|(?:do|take|have|perform) a(?: quick| closer)?(?= look| search))[ -]){0,5}",
    re.I,
)
_CONDITIONAL = re.compile(
    r"\b(?:if|unless|once|when|whenever|after|until|as soon as|in case|otherwise|might|could|would|may(?! \d)"
    r"|probably|likely|either|later|eventually|afterwards?|earlier|previously|next time|in (?:the )?future"
    r"|said|says|told|wrote|thought|whether|not sure|please|let me know|then|finally|normally|usually)\b"
    r"|n't think|not think|\?|\bupon\b|^\W*with (?:th|your)|^\W*+(?!I\b|we\b).*\band $",
    re.I,
)
_POSTPONED = re.compile(
    r"\b(?:if|unless|once|when|after|until|as soon as|later|yet|afterwards?|eventually"
    r"|(?<!for )(?<!to )tomorrow|shortly|soon"
    r"|upon|whenever|provided that|within|next time|but|however|though)\b|\?\W*$"
)
_HARMLESS = re.compile(r"\b(?:see|check|find|find out|verify|determine|confirm|know) (?:if|when|whether)\b")
_HEDGE = re.compile(r"\b(?:maybe|perhaps)\b", re.I)
_TAKEN_BACK = re.compile(
    r"\b(?:actually|second thoughts?|scratch that|never ?mind|however|alternatively|hmm+|instead(?! of))\b"
    r"|(?:^|[.!?\n]) *(?:but|wait|no|or)\b(?! problem| worries)",
    re.I,
)
_QUOTED = re.compile(
    r"```.*?(?:```|$)|\"[^\"\n]*\"|(?<!\w)'(?:[^'\n]|(?<=\w)'(?=\w)){1,200}'(?!\w)|\n>[^\n]*", re.S
)
_NO_ACTION = re.compile(
    r"\S+ (?:\w+ )?(?:my |what I|what we|this (?:step|again)|the (?:math|arithmetic|logic|reasoning)\b)"
    r"|(?:get|check|come) (?:back|started|in)\b|look(?:ing)? forward|(?:check|verify|review) with"
    r"|list (?:them|out)|(?:show|describe(?! (?:the )?(?:\S+ )?table))\b"
    r"|(?:add|reading) that\b|connect(?:ing)? (?!you)"
    r"|mov\w+ (?:on|forward|ahead|to|along)\b"
    r"|(?:dropp?|push|track|lock)(?:ing)? (?:you|back|ahead|in|it)\b"
    r"|extend\w* (?:my|our|a warm)|commit\w* to|pause\b|rais\w+ (?:this|that|it|your \w+) with|invite you"
    r"|run through|close (?:this|the|our) (?:chat|conversation)"
    r"|(?:checking|searching|calling|fetching|looking) [^,]* "
    r"(?:is|was|has|had|did|gave|shows?|failed|\w+ed (?:no|an?))\b",
    re.I,
)
_WAIT = re.compile(
    r"\b(?:(?<!take )a moment(?! for you| to)|one (?:moment|sec|minute)|(?:just|me) a (?:moment|sec|minute)"
    r"|hold (?:on(?! to)|tight)|please (?:hold(?! on)|wait)|bear with|stand by"
    r"|(?:hang|sit) tight|hang on(?! to)|stay on the line)",
    re.I,
)

_AM = re.compile(r"\bI(?:['\u2019]m| am) (?!going)")
_NOW = re.compile(r"\b(?:now|(?:right|straight) away|immediately|at once)\b", re.I)

Mood = Literal["will", "should", "can", "wont", "toolless", "answer"]
_MOODS: dict[str | None, Mood] = {mood: mood for mood in get_args(Mood)}


@dataclass(frozen=True)
class Step:
    """One sentence in which the agent says what it will do, will not do, or what its answer is."""

    quote: str
    mood: Mood
    phrase: str
    """The text from the verb, or from the answer, to the end of the sentence."""
    definite: bool
    """It is meant for now: it is not a question or a condition, and is not postponed or taken back."""
    to_user: bool
    """It is said to the user, and not in the reasoning."""
    after: str
    """The text that follows the sentence."""
    fragment: bool = False
    """It has no subject, as in "Restarting the server."."""

    @property
    def immediate(self) -> bool:
        """Whether the action is said to be happening now, or about to."""
        under_way = self.fragment or (self.verb.endswith("ing") and bool(_AM.search(self.quote)))
        return self.mood != "can" and (under_way or self.waits or bool(_NOW.search(self.quote)))

    @property
    def waits(self) -> bool:
        """Whether the text ends by asking the user to wait, as with "one moment"."""
        return self.to_user and bool(_WAIT.search(f"{self.quote} {self.after}"[-120:]))

    @cached_property
    def verb(self) -> str:
        """The first word of the phrase."""
        return next(iter(words(self.phrase[:40])), "")

    @cached_property
    def kind(self) -> str:
        """The kind of action that the verb names, such as "read" or "remove", or "" if it is unknown."""
        return kind_of(self.verb, self.phrase)


def parse_steps(text: str, *, to_user: bool) -> list[Step]:
    """The last few steps that a text announces, in order."""
    original = text[-_TAIL:]
    text = straighten_quotes(original)
    cues = _cues(text)
    if not cues:
        return []
    quoted = [match.span() for match in _QUOTED.finditer(text)]
    spans = [*sentences(text)]
    found = []
    for cue in cues[-_MOST_STEPS:]:
        if any(start <= cue.start() < stop for start, stop in quoted):
            continue
        start, stop = next(span for span in spans if span[1] > cue.start())
        mood = _MOODS.get(cue.lastgroup, "will")
        lead_in = None if mood == "answer" else _LEAD_IN.match(text, cue.end())
        phrase = text[lead_in.end() if lead_in else cue.end() : stop].strip()
        caused = _CAUSED.match(phrase)
        if caused and caused[2] in VERB_KINDS and _NOW.search(phrase) and caused[1] not in ("the", "your"):
            phrase = f"{caused[2]} {caused[1]}{phrase[caused.end() :]}"
        before = text[start : cue.start()]
        if cue[0].lower().startswith("while"):
            before = ""
        # "Maybe I can search X" is how a reasoner settles on X; "maybe I will" is not.
        hedged = mood != "can" and _HEDGE.search(before)
        definite = not (
            hedged
            or _CONDITIONAL.search(_HARMLESS.sub("", before))
            or _POSTPONED.search(_HARMLESS.sub("", _QUOTED.sub("", phrase)))
            or phrase.startswith("then ")
            or _TAKEN_BACK.search(text[stop:])
            or _NO_ACTION.match(phrase)
        )
        quote, after = original[start:stop].strip(), text[stop:].strip()
        found.append(Step(quote, mood, verb_first(phrase), definite, to_user, after, cue.re is _HERE))
    return found


def _cues(text: str) -> list[re.Match[str]]:
    lower = text.replace("\u0130", "I").lower()  # the one letter that grows in lower case
    starts = set()
    for opening in _OPENINGS:
        at = lower.find(opening)
        while at >= 0:
            starts.add(at)
            at = lower.find(opening, at + 1)
    cues: list[re.Match[str]] = []
    bare = set(_fragment_starts(text))
    for start in sorted(starts | bare):
        pattern = _HERE if start in bare else _CUE
        if (not cues or start >= cues[-1].end()) and (cue := pattern.match(text, start)):
            cues.append(cue)
    return cues


def _fragment_starts(text: str) -> Iterator[int]:
    """The start of each announcement that has no subject, such as "Restarting the server."

    A gerund that is the subject of its sentence announces nothing.
    """
    at = text.find("ing ")
    while at >= 0:
        start = max(text.rfind(" ", 0, at), text.rfind("\n", 0, at)) + 1
        if text[start : at + 3].lower() in _GERUNDS and _SENTENCE_START.search(
            text, max(0, start - 20), start
        ):
            _, stop = next(sentences(text[start : start + _LONGEST_FRAGMENT]))
            sentence = text[start : start + stop]
            if stop < _LONGEST_FRAGMENT and _OBJECT.match(sentence) and not _FINITE_VERB.search(sentence):
                yield start
        at = text.find("ing ", at + 4)
