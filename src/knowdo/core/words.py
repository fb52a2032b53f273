"""Words, stems and kinds of verb, for matching what an agent says with the names of its tools."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

_VERBS = {
    "read": "get retrieve fetch read view open list load pull access examine inspect review check verify "
    "look lookup search find query locate grep glob browse show describe explore retrieval grab track",
    "compute": "calculate compute recalculate convert calculator calculation",
    "create": "create book reserve schedule place add register insert rebook purchase buy",
    "change": "update modify change edit upgrade downgrade adjust set replace rename reschedule write fix "
    "patch save exchange reset modification move postpone extend raise lower bump increase decrease "
    "scale enable disable freeze unfreeze lock unlock block suspend pause commit merge revert rollback",
    "remove": "cancel delete remove close terminate unsubscribe cancellation deletion removal drop purge "
    "wipe erase revoke void archive",
    "pay": "refund pay charge reimburse",
    "send": "send email notify post submit publish push upload invite",
    "hand over": "transfer escalate route assign forward handoff connect escalation reassign",
    "run": "run execute rerun deploy restart install redeploy reboot backup",
}
_FIGURATIVE = frozenset(
    re.findall(r"\w+", "drop track grab push raise lower bump block lock pause extend move invite archive")
)
"""Verbs that are often only a figure of speech, so they count as an intent only if a tool fits them."""
READ_KINDS = frozenset({"read", "compute"})
"""The kinds of verb that change nothing."""
ACTING = frozenset(verb for kind, verbs in _VERBS.items() if kind not in READ_KINDS for verb in verbs.split())
"""The verbs of every other kind."""
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the of to for in on at by with from and or is are was be it its this that these those i we you "
        "your my our his her their them me us s as so now next first then again instead please all any tool",
    )
)
_NUMBER_NAMES = re.findall(r"\w+", "zero one two three four five six seven eight nine ten eleven twelve")
_DIGITS = {name: str(number) for number, name in enumerate(_NUMBER_NAMES)}
_WORD = re.compile(r"[^\W_]+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ACCENT = re.compile(r"[\u0300-\u036f]|(?<=\d),(?=\d{3})")
_TOKEN = re.compile(r"\w(?:[\w.@+-]*\w)?")
_CODED_WORD = re.compile(r"[\d@]")
_LETTERS = re.compile(r"[^\W\d_]+")
_COMMON_ENGLISH = frozenset(
    re.findall(
        r"\w+",
        "the you your have been not it and to that this with could can cannot we they there be are were at "
        "from but now please sorry failed unable successfully done ll didn couldn wasn what how which",
    )
)
_LANGUAGE_SAMPLE = 400  # characters
_FEWEST_WORDS = 3  # words
_SENTENCE_END = re.compile(  # Starting with a set of characters makes the search several times as fast.
    r"[.!?\n](?:(?<=\n)|(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Jr|Mt|vs)\.)(?<!\bMrs\.)(?<!\be\.g\.)(?<!\bi\.e\.)"
    r"[\"\u201d)*]*(?=\s))"
)


def inflections(verb: str) -> set[str]:
    """The forms that a regular verb may have, and some that it does not."""
    root = verb.removesuffix("e")
    doubled = verb + verb[-1]
    return {verb, f"{root}ing", f"{root}ed", f"{doubled}ing", f"{doubled}ed", f"{verb[:-1]}ied"}


_ROOTS = {form: verb for verbs in _VERBS.values() for verb in verbs.split() for form in inflections(verb)}
_ROOTS |= {"sent": "send", "paid": "pay", "frozen": "freeze", "deletion": "delete", "removal": "remove"}
VERB_KINDS = {
    form: kind for kind, verbs in _VERBS.items() for verb in verbs.split() for form in inflections(verb)
}
"""The kind of action that each form of a verb stands for."""
VERB_KINDS |= {"sent": "send", "paid": "pay", "written": "change", "wrote": "change", "bought": "create"}
VERB_KINDS |= {"frozen": "change", "ran": "run"}
_PHRASAL = re.compile(r"(roll|back)(?:ing|ed)? ((?:\w+ ){0,3}?)(back|up)\b ?", re.I)
_OPENS_A_CASE = re.compile(
    r"(?:open|fil|rais|log)(?:e|g?ing|g?ed)? (?:an? (?:\w+ )?|new )?"
    r"(?:ticket|case|dispute|claim|incident|issue|pull request|pr)\b(?! #?\w*-?\d)",
    re.I,
)
_MOVES_MONEY = re.compile(
    r"(?:transfer|wir|mov)\w* (?:the |your )?(?:[$\u20ac\u00a3\d]|funds|money|balance)", re.I
)


def verb_first(phrase: str) -> str:
    """Join a leading phrasal verb into one word, as in a tool's name: "roll it back" to "rollback it"."""
    if match := _PHRASAL.match(phrase):
        joined = (match[1] + match[3]).lower()
        return f"{joined} {match[2]}{phrase[match.end() :]}" if joined in VERB_KINDS else phrase
    return phrase


def kind_of(verb: str, phrase: str) -> str:
    """The kind of action that a verb stands for in this phrase. To open a ticket, say, is to create it."""
    if _OPENS_A_CASE.match(phrase):
        return "create"
    return "pay" if _MOVES_MONEY.match(phrase) else VERB_KINDS.get(verb, "")


def is_figurative(verb: str) -> bool:
    """Whether the verb is often only a figure of speech."""
    return _ROOTS.get(verb) in _FIGURATIVE


def root(verb: str) -> str:
    """A stem that is the same for every regular form of a verb, and for its noun."""
    return _ROOTS.get(verb, verb)[:6].removesuffix("e")


def words(text: str) -> list[str]:
    """The words of a text, in lower case and without accents. An identifier is split into its parts."""
    if text.isascii() and "," not in text:
        return _WORD.findall(_CAMEL_CASE.sub(" ", text).lower())
    return _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", _CAMEL_CASE.sub(" ", text))).lower())


@lru_cache(maxsize=512)  # a turn asks for the stems of the same few phrases many times
def stems(text: str) -> frozenset[str]:
    """The stems of the text's words, without stop words."""
    return frozenset(_stem(word) for word in words(text) if word not in _STOP_WORDS)


def stem(word: str) -> str:
    """The stem of one word, or "" for a stop word."""
    return next(iter(stems(word)), "")


def _stem(word: str) -> str:
    if not word.isalpha():
        return word
    return _DIGITS.get(word) or (word.removesuffix("s").removesuffix("e")[:5] if len(word) > 3 else word)


def coded_words(text: str) -> list[re.Match[str]]:
    """The words of a text that may be identifiers: those with a digit, and email addresses."""
    return [word for word in _TOKEN.finditer(text) if not word[0].isalpha() and _CODED_WORD.search(word[0])]


def sentences(text: str) -> Iterator[tuple[int, int]]:
    """The start and end position of each sentence."""
    start = 0
    for end in _SENTENCE_END.finditer(text):
        yield start, end.end()
        start = end.end()
    yield start, len(text)


def straighten_quotes(text: str) -> str:
    """The text with straight quotation marks. Positions are kept, so that the original can be quoted."""
    return text.replace("\u2019", "'").replace("\u2018", "'").replace("\u201c", '"').replace("\u201d", '"')


def is_foreign(text: str) -> bool:
    """Whether a text is not English: it has no common English word, and is in another script or not short."""
    found = _LETTERS.findall(text[:_LANGUAGE_SAMPLE].lower())
    if any(word in _COMMON_ENGLISH or word in VERB_KINDS for word in found):
        return False
    return len(found) >= _FEWEST_WORDS or not all(map(str.isascii, found))
