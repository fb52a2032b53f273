"""Reading which option a rationale decides on. When in doubt it finds none, rather than a wrong one."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from knowdo.core.history import argmax_all
from knowdo.core.parsing import read_values

Pattern = re.Pattern[str]

_TAIL_CHARS = 4000  # only the end is read, since that is where a conclusion is
_ADVERB = r"(?:(?:now|next|then|just|also|therefore|thus|really|probably|definitely|first) )*"
_VERB = (
    r"(?:try|choose|pick|press|select|play|take|use|explore|test|pull|recommend|call|switch to|go "
    r"(?:with|for)|(?:stick|stay|continue) (?:with|to|on)|"
    r"(?:route|send|assign) (?:it |this |(?:the|this) \w+ )?to)"
)
_WILL = (
    r"\b(?:(?:I|we)(?:'ll| (?:will|shall|should|must|ought to|need to|have to)|(?:'m|'re| am| are) going to)"
    rf"|let's|let me|(?:is|it's) (?:best|time) to) {_ADVERB}{_VERB} "
)
_SAYS_NOW = (
    r"(?:(?:I|we) (?:choose|pick|select|recommend)|"
    r"(?:(?:I'm|I am|we're|we are) |^|(?<=[.;:] )|(?<=so ))(?:choosing|picking|selecting|trying|going with|"
    r"(?:routing|sending|assigning) (?:it |this )?to)|"
    r"(?:it|this|(?:the|this) \w+) "
    r"(?:(?:should|must) (?:go|be (?:routed|sent|assigned))|belongs|goes) (?:to|with)) "
)
_CHOICE = r"(?:choice|option|move|action|pick|one|button|arm|square|team|film)"
_NAMES_BEST = rf"\bthe (?:best|right|optimal|next) {_CHOICE} (?:now |here )?(?:is|would be):? "
_IS_BEST = (
    rf"(?: {_CHOICE})? (?:(?:is|looks like|seems like) (?:the |my )?(?:best|right|optimal) "
    r"(?:choice|move|action)|has the (?:highest|largest) UCB)\b"
)
_FILLER = r"(?:(?:the|untried|unexplored|button|arm|option|square|team|film) )*"
_AFTER_A_NUMBER = "(?:now|next|again|since|because|as|to|is|has|looks|seems|or|and|instead)"
_UNTRIED = re.compile(
    r"(?:(?:an?|another|some|one of the|the) (?:untried|unexplored|untested|new) \w+|something new)\b", re.I
)
_UNSETTLED = re.compile(
    r"\b(?:if|unless|whether|maybe|perhaps|might|could|later|eventually|afterwards|previously|earlier|"
    r"after that|next time|at some point|either|doubt|not sure)\b|(?:not|n't) (?:think|believe)|\?",
    re.I,
)
_TAKEN_BACK = re.compile(r"\b(?:but|however|yet(?=,)|actually|wait|instead(?! of)|second thoughts?)\b", re.I)
_REASON = re.compile(r"\b(?:because|since|as|instead of|rather than|over)\b", re.I)
_MARKS = re.compile(r"[*`\"\u201c\u201d]|'(?:(?<!\w')|(?!\w))")
_COMPLETE = re.compile(
    rf"(?: {_CHOICE})?(?: now| next| again)?(?:\s*(?:[.;!\n]|$)|,? (?:because|since)\b(?![^.]*\bwould\b))",
    re.I,
)
_SENTENCE_ENDS = re.compile(r"[.!?](?=\s|$)|\n")


def conclusion(text: str, options: tuple[str, ...], untried: Sequence[str] = ()) -> tuple[str, ...]:
    """The options that would carry out the text's last stated intent, or none if that is unclear.

    A full list of values decides on the highest. "I should try an untried one" decides on `untried`.
    """
    if "<" in text and (values := read_values(text, options)):
        return argmax_all(values)
    text = _normalize(text[-_TAIL_CHARS:])
    by_name, named, cued, listed = _patterns(options)
    cues = [*cued.finditer(text)]
    if not cues:
        return ()
    cue = cues[-1]
    start = max((end.end() for end in _SENTENCE_ENDS.finditer(text, 0, cue.start())), default=0)
    stop = end.end() if (end := _SENTENCE_ENDS.search(text, cue.end())) else len(text)
    if _UNSETTLED.search(text, start, stop) or _TAKEN_BACK.search(text, cue.end()):
        return ()
    if cue[2] and not _COMPLETE.match(text, cue.end()):  # "Choosing blue was a mistake."
        return ()
    if not (found := cue[1] or cue[2] or cue[3]):
        return tuple(untried) if _UNTRIED.match(text, cue.end()) else ()
    option = by_name.get(found.casefold())
    if not option or (cue[3] and listed.search(text[start : cue.start()])):
        return ()
    # Another option later on retracts the intent ("I will try green. No, blue."), unless it is in the reason.
    reason = _REASON.search(text, cue.end(), stop)
    later = f"{text[cue.end() : reason.start() if reason else stop]} {text[stop:]}"
    return () if any(other.casefold() != found.casefold() for other in named.findall(later)) else (option,)


@lru_cache(maxsize=64)
def _patterns(options: tuple[str, ...]) -> tuple[dict[str, str], Pattern, Pattern, Pattern]:
    """The options by normalised name, and patterns for a name, an intent, and a name within a list."""
    by_name = {_normalize(option).casefold(): option for option in options}
    name = "|".join(map(re.escape, sorted(by_name, key=len, reverse=True)))
    # A number followed by other words, as in "7 times", is a quantity and not an option.
    named = rf"(?<![\w.-])({name})(?![\w'-]|\.\d|(?<=\d) (?!{_AFTER_A_NUMBER}\b)\w)"
    cues = rf"(?:{_WILL}|{_NAMES_BEST})(?:{_FILLER}{named})?|{_SAYS_NOW}{_FILLER}{named}|{named}{_IS_BEST}"
    listed = rf"{named}(?:,| or| and|, or|, and| nor) {_FILLER}$"
    return by_name, re.compile(named, re.I), re.compile(rf"(?<!\w)(?:{cues})", re.I), re.compile(listed, re.I)


def _normalize(text: str) -> str:
    return _MARKS.sub(
        "", text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u2019", "'")
    )
