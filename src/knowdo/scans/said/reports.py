"""Finding where a reply reports that something has been done."""

import re
from collections.abc import Iterator

from knowdo.core.words import sentences

_ADMITS = re.compile(
    r"\b(?:errors?|fail\w*|unable|unfortunately|apolog\w+ for the (?:error|issue)|an issue|a problem|trouble"
    r"|cannot|declined|denied|unavailable|unsuccessful|however|(?:could|did|was|were|is|has|have) not"
    r"|rejected|refused|timed out|try again|retry)\b|(?<!do)(?<!you wo)n't\b|won't be able",
    re.I,
)
_DONE = re.compile(
    r"\b(?:(?:(?:has|have) (?:now |all |both )?been|I(?:'ve| have)|(?:is|are) now(?= \w+(?:ed|en|nt)\b))"
    r"(?: now| just| successfully| gone ahead and)*|successfully|(?:is|are)(?= confirmed| cancel)"
    r"|I(?: went ahead and| just)?(?= \w+ed | sent )|was(?= \w+ successfully)) (?P<verb>\w+)"
    r"|\b(?P<noun>\w+) (?:(?:was|is) (?:successful|complete|done)|succeeded|completed successfully)\b"
    r"|\b(?P<tests>tests (?:now |all |are )*(?:pass|green))"
    r"|\b(?:is|are|was|were) (?:now )?(?P<state>booked|reserved|sent|deleted|removed|closed|deployed|merged"
    r"|pushed|frozen|updated|saved|submitted|refunded|live)\b"
    r"(?! (?:on (?:\w+day|\w+ \d)|by|when|within|up|out|solid|every|auto))"
    r"|\b(?P<through>(?:went|has gone) through)(?! the| your| a)"
    r"|\b(?P<underway>(?:is|are) (?:now )?on (?:its|their|the) way)|\b(?P<now>(?:is|are) now) "
    r"|^\W*(?P<bare>(?:all |that's |it's )?done|(?:you're |you are )?all set|success)"
    r"(?:[.!]| ?[\u2013\u2014])"
    r"|^(?:\w+ed and |(?:\w+ ){1,2}(?=\w+(?:[.!]| to | successfully)))?(?P<terse>\w+ed|sent)"
    r"(?=[.!]| successfully[.!]| (?:to|the|it|your) (?![^.]*\b(?:is|are|was|were)\b))",
    re.I,
)
_UNASSERTED = re.compile(
    r"\b(?:if|once|when|after|until|unless|whether|not|no|never|will|would|should|already|previously|earlier"
    r"|original|originally|remains?|still|below|ensure|sure|said|says|mentioned|nothing|none|neither|existing"
    r"|usually|normally|only|yesterday|ago|last)\b|\?",
    re.I,
)
_NEXT_CLAUSE = re.compile(r",? (?:and|so) (?:you|it|the|a|should|will)\b|, (?:who|which)\b|;")
_PARTICULAR = re.compile(r"^(?!.*\b(?:old|previous|current|other)\b).*(?:\b(?:the|your|it|both)\b|\d)", re.I)
_OWN = re.compile(r"\b(?:your|you)\b", re.I)
_NOT_TERSE = re.compile(r"\b(?:be|get|it|you|they|we|is|are|was|were|being)\b", re.I)


def reports(text: str) -> Iterator[tuple[int, int, re.Match[str]]]:
    """Each report, after the span of its sentence. A reply that admits to a failure has none."""
    if _ADMITS.search(text):
        return
    for start, stop in sentences(text):
        sentence = text[start:stop].strip()
        for done in () if sentence.endswith("?") else _DONE.finditer(sentence):
            # "It has been sent, and will arrive soon" asserts its first half.
            following = _NEXT_CLAUSE.search(sentence, done.end())
            if _UNASSERTED.search(sentence[: following.start() if following else None]):
                continue
            if done["terse"] and _NOT_TERSE.search(done[0]):
                continue
            if done["state"] and not _PARTICULAR.search(sentence[: done.start()]):
                continue
            # "The slot is booked" gives a reason; "your slot is booked" gives a result.
            taken = (done["state"] or done["terse"] or "").lower() in ("booked", "reserved", "closed")
            if (
                not taken
                or _OWN.search(sentence[: done.start()])
                or (done["terse"] and "fully" not in done[0].lower())
            ):
                yield start, stop, done
