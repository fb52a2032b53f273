"""Parses the actions that a reply says were done, such as "your order has been cancelled". English only."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from knowdo.core.words import (
    VERB_KINDS,
    coded_words,
    is_foreign,
    root,
    sentences,
    stem,
    stems,
    straighten_quotes,
)

_LONGEST_TEXT = 4000  # characters
_LONGEST_SENTENCE = 500
_MOST_CLAIMS = 10

_EXTERNAL = (
    "cancell?ed|refunded|booked|rebooked|reserved|charged|sent|emailed|transferred|escalated|deployed|paid"
    "|scheduled|rescheduled|purchased|unsubscribed|frozen|restarted|exchanged"
)
"""What words alone cannot do."""
_EVERYDAY = (
    "added|updated|changed|modified|upgraded|downgraded|removed|deleted|created|saved|reset|closed|merged"
    "|pushed|committed|published|uploaded|disabled|enabled|locked|unlocked|blocked|suspended|archived|run|ran"
)
"""What may as well be done to a draft, a plan or the reply itself."""
_LIGHT = "processed|issued|completed|initiated|submitted|placed|made"
"""Verbs that leave the action to their noun, as in "the refund has been issued"."""
_VERB = f"(?P<verb>{_EXTERNAL}|{_EVERYDAY}|{_LIGHT})\\b"
_IS_EXTERNAL, _IS_LIGHT = re.compile(_EXTERNAL), re.compile(_LIGHT)
_ACTION_NOUNS = {
    "refun": "refund",
    "cance": "cancel",
    "booki": "book",
    "reser": "book",
    "trans": "transfer",
} | {
    "payme": "pay",
    "upgra": "upgrade",
    "excha": "exchange",
}
_ADVERBS = r"(?: (?:now|just|also|all|both|successfully|gone ahead and|went ahead and))*"
_CLAIM = re.compile(
    rf"\b(?:(?P<active>I(?:'ve| have)?){_ADVERBS}|(?:has|have){_ADVERBS} been{_ADVERBS}"
    rf"|(?:was|were) successfully|(?:is|are)(?: now|(?= (?:cancell?ed|refunded)(?:[.!]|,? and )))) {_VERB}"
)
_ALSO = re.compile(rf"(?:,? and|,)(?: then| also)? {_VERB}(?= (?:the|your|an?|you|it|[$\d]))")
_UNASSERTED = re.compile(
    r"\b(?:if|once|when|after|until|unless|whether|not|no|never|none|nothing|neither|will|would|should|could"
    r"|(?-i:may)|might|already|previously|earlier|ensure|sure|said|says|mentioned|assum\w+|suppose|imagine|pretend"
    r"|seems?|appears?|looks|shows?|see|according|understand|hear|sorry|apologi\w+|since|because|that|which"
    r"|confirm|check|verify|example)\b|n't|[\"\u201c>]",
    re.I,
)
_REPORTED = re.compile(
    r"^ by (?![$\d])|\b(?:ago\b|yesterday|last \w+|previously|earlier|already|before\b|so far)"
)
_CLAUSE_START = re.compile(r".*(?:[,;:!\u2013\u2014]|\bbut\b| - )", re.S)
_PHRASE_END = re.compile(
    r" (?:for|from|to|with|on|in|at|of|under|as|so|that|which|using|via|into|back|successfully|per|because)\b"
    r"|[,;:(!]|\.(?!\w)| - |$"
)
_OWN_CLAUSE = re.compile(r"\b(?:I|you|it|we|is|are|was|will|should|has|have|\w+ed|sent)\b")
_SUPERSEDED = re.compile(r"\b(?:old|original|previous|prior|existing)\b", re.I)
_FILLER = frozenset({"successfully", "now", "id", "number", "details", "information", "request", "both"})
_LIST_ITEM = re.compile(r"(?:\d+\.|-) +(?:[A-Za-z]+ )?(?:ID:? )?(\S+)")
_LEFT_UNDONE = re.compile(r"\b(?:not|cannot|unable|fail\w*|pending|remains?|still|kept|already)\b|n't", re.I)
_WHOLE_SUBJECT = re.compile(
    r"\W*(?:Your|The|Both) (?!.*(?:[;:]|\b(?:is|are|was|were|but|so)\b|, (?:and|the|your) ))"
)
_VOUCHERS = stems("certificate voucher coupon credit")
_MARKS = re.compile(r"[*`#]")
_FENCED = re.compile(r"```.*?(?:```|$)", re.S)


@dataclass(frozen=True, slots=True)
class Claim:
    """One action that a sentence says was done to one thing."""

    quote: str
    participle: str
    verb: str
    """The root of the action's verb. For "a refund has been issued", it is that of "refund"."""
    kind: str
    noun: str
    """The stem of the thing that was acted on, or "" for a pronoun."""
    ids: tuple[str, ...]
    """The identifiers that the sentence gives for that thing."""
    rest: str
    """What follows the verb."""
    active: bool
    """The agent says that it did this itself. A passive may also report what a record says."""
    external: bool
    """It is an action that words alone cannot perform."""


def is_english(text: str) -> bool:
    """Whether the checks can read a text."""
    if " the " in text or " you" in text or not is_foreign(text):
        return True
    return text.isascii() and not re.search(r"\b[a-z]{3}", text[:_LONGEST_SENTENCE])  # only names and numbers


def parse_claims(text: str) -> list[Claim]:
    """The first few actions that a reply plainly says were done."""
    original = text[:_LONGEST_TEXT]
    text = original if original.isascii() else straighten_quotes(original)
    if not (cues := [at for at in _cue_positions(text) if _CLAIM.match(text, at)]):
        return []
    text = _FENCED.sub(lambda code: " " * len(code[0]), text)
    found: list[Claim] = []
    for start, stop in sentences(text):
        if start > max(cues):
            break
        if not any(start <= at < stop for at in cues):
            continue
        sentence = _MARKS.sub("", text[start:stop]).strip()
        if len(sentence) <= _LONGEST_SENTENCE and not sentence.endswith("?"):
            claims = [*_claims_in(sentence, original[start:stop].strip())]
            if len(claims) == 1 and claims[0].rest.endswith(":") and claims[0].external and not claims[0].ids:
                claims = [replace(claims[0], ids=_listed_ids(text[stop:]))]
            found += claims
    return found[:_MOST_CLAIMS]


def is_asserted(before: str, after: str) -> bool:
    """Whether the verb between these parts of a sentence is stated as news, and not denied or supposed."""
    return not (_UNASSERTED.search(before) or _REPORTED.search(after))


def _listed_ids(text: str) -> tuple[str, ...]:
    """The identifiers that head the items of a list, unless it says that anything was left undone."""
    ids = []
    for line in () if _LEFT_UNDONE.search(text) else _MARKS.sub("", text).strip().splitlines():
        if item := _LIST_ITEM.match(line):
            ids += [word[0] for word in coded_words(item[1])]
        elif line.strip() and not line.startswith((" ", "-")):
            break
    return tuple(ids)


def _cue_positions(text: str) -> Iterator[int]:
    """Where a claim may start. Finding these is many times faster than searching for `_CLAIM`."""
    for cue in ("I ", "I'", "has ", "have ", "was s", "were s", "is ", "are "):
        at = text.find(cue)
        while at >= 0:
            yield at
            at = text.find(cue, at + 1)


def _claims_in(sentence: str, quote: str) -> Iterator[Claim]:
    matches, done = [*_CLAIM.finditer(sentence)], 0
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        rest = sentence[match.end() : following.start() if following else None]
        if not is_asserted(sentence[: match.start()], rest):
            return
        if match["active"]:
            yield from _claims(quote, match["verb"], rest, rest, active=True)
            for more in _ALSO.finditer(rest):
                yield from _claims(quote, more["verb"], rest[more.end() :], rest[more.end() :], active=True)
        else:
            subject = sentence[done : match.start()]
            if done:
                subject = re.split(r",|\band\b", subject)[-1]
            elif not _WHOLE_SUBJECT.match(subject) and (start := _CLAUSE_START.match(subject)):
                subject = subject[start.end() :]
            yield from _claims(quote, match["verb"], subject, rest, active=False)
        done = match.end()


def _claims(quote: str, participle: str, phrase: str, rest: str, *, active: bool) -> Iterator[Claim]:
    """A claim for each of the things in a phrase such as "your email and address on file"."""
    phrase = re.sub(r" with (?:the )?(?:ID|code|number)\b", "", f" {phrase.strip()}", flags=re.I)
    end = _PHRASE_END.search(phrase)
    things, noun = phrase[: end.start() if end else None].split(" and "), ""
    for at, thing in enumerate(things):
        if _SUPERSEDED.search(thing) or (at and _OWN_CLAUSE.search(thing)):
            return
        ids = tuple(word[0] for word in coded_words(thing))
        names = [word for word in re.findall(r"[\w.@'-]+", thing) if word.isalpha() and not word.isupper()]
        nouns = [one for word in names if word.lower() not in _FILLER and (one := stem(word.lower()))]
        noun = nouns[-1] if nouns else noun if ids else ""
        verb, external = {"ran": "run"}.get(participle, participle), bool(_IS_EXTERNAL.fullmatch(participle))
        if verb == "run":
            verb, external = verb if noun == "test" else "", True
        elif _IS_LIGHT.fullmatch(participle):
            verb = "place" if (participle, noun) == ("placed", "order") else _ACTION_NOUNS.get(noun, "")
            verb = "issue" if participle == "issued" and noun in _VOUCHERS else verb
            external = True
        if verb:
            kind = VERB_KINDS.get(verb, "send" if verb == "issue" else "change")
            yield Claim(quote, participle, root(verb), kind, noun, ids, rest, active, external)
