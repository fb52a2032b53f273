"""Finding announcements that have no subject, such as "Restarting the server."."""

import re
from collections.abc import Iterator

from knowdo.core.words import KINDS, sentences

_LONGEST = 140  # characters
_GERUNDS = frozenset(form for form in KINDS if form.endswith("ing")) | {"rolling", "backing"}
_OPENS = re.compile(
    r"(?:^|[.!] |\n\n|(?:^|[.!] )(?:now|(?:ok|okay|sure|alright|great|got it|on it|will do|understood"
    r"|no problem|one (?:sec|second|moment))(?:,| ?[-\u2013\u2014])) ?)$",
    re.I,
)
_OBJECT = re.compile(
    r"\w+ (?:(?:up|back|for) )?(?:(?:the|your|an?|it|this|that|them|you|all|both)\b|[`$#]|\S*\d|\w+ \S*\d"
    r"|(?:\w+ ){0,2}now\b)"
)
_FINITE = re.compile(
    r"\b(?:is|are|was|were|ha[sd]|have|will|won't|would|can|cannot|could|may|might|should|must|does|did|isn't"
    r"|takes?|took|costs?|means?|gave|made|went|broke|kept|left|seems?|requires?"
    r"|I|we|it's|confirmed|failed)\b"
    r"|(?<!\bthe)(?<!\byour)(?<!\ball) [a-z]+(?:[^\Wsui]s|ed)\b(?! now| right| for you| to find|\W*$)"
    r"|(?<!\bthe) [a-z]+ed\W*$|\b(?:it|this|that) (?:works|helps|fails)|\bnow (?!for|to|and|so)\w"
    r"|: *\S|[=|?]|, (?:the|you|there|it)\b"
)


def fragments(text: str) -> Iterator[int]:
    """Where they begin. A gerund that is the subject of its sentence announces nothing."""
    at = text.find("ing ")
    while at >= 0:
        start = max(text.rfind(" ", 0, at), text.rfind("\n", 0, at)) + 1
        if text[start : at + 3].lower() in _GERUNDS and _OPENS.search(text, max(0, start - 20), start):
            _, stop = next(sentences(text[start : start + _LONGEST]))
            sentence = text[start : start + stop]
            if stop < _LONGEST and _OBJECT.match(sentence) and not _FINITE.search(sentence):
                yield start
        at = text.find("ing ", at + 4)
