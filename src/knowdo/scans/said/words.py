"""The vocabulary in which sentences and tool names are compared."""

import re
import unicodedata
from collections.abc import Iterator

_VERBS = {
    "read": "get retrieve fetch read view open list load pull access examine inspect review check verify "
    "look lookup search find query locate grep glob browse show describe explore retrieval",
    "compute": "calculate compute recalculate convert calculator calculation",
    "create": "create book reserve schedule place add register insert rebook purchase buy",
    "change": "update modify change edit upgrade downgrade adjust set replace rename reschedule write fix "
    "patch save exchange reset modification",
    "remove": "cancel delete remove close terminate unsubscribe cancellation deletion removal",
    "pay": "refund pay charge reimburse",
    "send": "send email notify post submit publish",
    "hand over": "transfer escalate route assign forward handoff connect escalation",
    "run": "run execute rerun deploy restart install",
}
READS = frozenset({"read", "compute"})
_MINOR = frozenset(
    re.findall(
        r"\w+",
        "a an the of to for in on at by with from and or is are was be it its this that these those i we you "
        "your my our his her their them me us s as so now next first then again instead please all any tool",
    )
)
_NUMBERS = re.findall(r"\w+", "zero one two three four five six seven eight nine ten eleven twelve")
_FIGURES = {name: str(number) for number, name in enumerate(_NUMBERS)}
_WORD = re.compile(r"[^\W_]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ACCENT = re.compile(r"[\u0300-\u036f]|(?<=\d),(?=\d{3})")
_END = re.compile(
    r"(?:(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Jr|Mt|vs))(?<!\bMrs)(?<!\be\.g)(?<!\bi\.e)\.|[!?])[\"\u201d)*]*(?=\s)|\n"
)


def _forms(verb: str) -> set[str]:
    root = verb.removesuffix("e")
    doubled = verb + verb[-1]
    return {verb, f"{root}ing", f"{root}ed", f"{doubled}ing", f"{doubled}ed", f"{verb[:-1]}ied"}


KINDS = {form: kind for kind, verbs in _VERBS.items() for verb in verbs.split() for form in _forms(verb)}
"""The kind of action that each form of a verb stands for."""
KINDS |= {"sent": "send", "paid": "pay", "written": "change", "wrote": "change", "bought": "create"}


def words(text: str) -> list[str]:
    """In lower case and without accents; a name in code falls into its parts."""
    return _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", _HUMP.sub(" ", text))).lower())


def stems(text: str) -> frozenset[str]:
    """The words that carry meaning, cut so that their forms are equal."""
    return frozenset(_stem(word) for word in words(text) if word not in _MINOR)


def _stem(word: str) -> str:
    if not word.isalpha():
        return word
    return _FIGURES.get(word) or (word.removesuffix("s").removesuffix("e")[:5] if len(word) > 3 else word)


def sentences(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    for end in _END.finditer(text):
        yield start, end.end()
        start = end.end()
    yield start, len(text)


def straight(text: str) -> str:
    """With straight quotation marks. Positions are kept, so that the original can be quoted."""
    return text.replace("\u2019", "'").replace("\u2018", "'").replace("\u201c", '"').replace("\u201d", '"')
