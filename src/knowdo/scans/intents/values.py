"""The values that a call passes, that a step names, and that a conversation had established."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from knowdo.core.words import READS, root, stems, words
from knowdo.scans.intents.steps import Step
from knowdo.scans.intents.tools import tool
from knowdo.scans.metrics import failed
from knowdo.traces.episodes import Call, Turn

_LONGEST = 300  # characters of a value
_MOST = 40  # values of a call


def values(call: Call) -> list[tuple[str, str]]:
    """The outermost arguments that are one text or number each."""
    if isinstance(call.arguments, str):
        return [("", call.arguments[:_LONGEST])]
    return [
        (str(key)[:_LONGEST], str(value)[:_LONGEST])
        for key, value in islice(call.arguments.items(), _MOST)
        if isinstance(value, str | float) or (type(value) is int and value.bit_length() < 200)
    ]


def passed(call: Call) -> str:
    """The values at any depth, as far as they are worth reading."""
    found: list[str] = []
    queue: list[object] = [call.arguments]
    for value in islice(queue, 10 * _MOST):
        if isinstance(value, dict | list):
            queue += islice(value.values() if isinstance(value, dict) else value, _MOST)
        elif isinstance(value, str | float) or (type(value) is int and value.bit_length() < 200):
            found.append(str(value)[:_LONGEST])
    return " ".join(found)


def related(one: str, other: str) -> bool:
    """Whether one could be a rewording, a part, an abbreviation or a misspelling of the other."""
    first, second = stems(one), stems(other)
    if not first or not second or first & second:
        return True
    if any(a[:4].isalpha() and b.startswith(a[:4]) and len(a) > 2 for a, b in _pairs(first, second)):
        return True
    return _abbreviates(one, other) or _abbreviates(other, one)


def _pairs(first: frozenset[str], second: frozenset[str]) -> Iterator[tuple[str, str]]:
    return (pair for a in first for b in second for pair in ((a, b), (b, a)))


def _abbreviates(short: str, long: str) -> bool:
    initials = "".join(word[0] for word in words(long) if word not in ("of", "the", "and"))
    capitals = re.findall(r"\b[A-Z]{2,6}\b", short.replace(".", ""))
    if len(initials) > 1 and any(each[:2].lower() in initials for each in capitals):
        return True
    return "".join(words(short)) in "".join(words(long)) and not short.strip().isdigit()


_REACH = 60  # turns
_PAST_LONGEST = 20_000  # characters of a result
_ID = re.compile(r"\b(?:(?=[\w-]{0,40}\d)[\w-]{3,40}|[A-Z]{5,10})\b")
_ANY_RECORD = stems("details info information data id")


@dataclass(frozen=True, slots=True)
class Past:
    turns: Sequence[Turn]
    at: int

    def _calls(self) -> list[Call]:
        return [call for turn in self.turns[max(0, self.at - _REACH) : self.at] for call in turn.calls[:10]]

    def holds(self, value: str) -> bool:
        """Whether the user or a tool has given the value."""
        heard = [turn.user_text for turn in self.turns[max(0, self.at - _REACH) : self.at + 1]]
        texts = [*heard, *(call.result or "" for call in self._calls())]
        return any(value.lower() in text[:_PAST_LONGEST].lower() for text in texts)

    def follows_up(self, said: str, call: Call, *, by_id: bool = False) -> bool:
        """Whether the call is a read that takes its facts from the fetched record of a thing spoken of."""
        facts = [word for word in words(passed(call)) if len(word) > 2][:40]
        if tool(call.name).kind not in READS or not facts:
            return False
        ids, things = set(_ID.findall(said)), stems(said) - _ANY_RECORD
        for earlier in self._calls():
            identified = ids.intersection(_ID.findall(passed(earlier)))
            if (identified or (not by_id and tool(earlier.name).things & things)) and not failed(earlier):
                record = f"{passed(earlier)} {(earlier.result or '')[:_PAST_LONGEST]}".lower()
                if earlier.result and 2 * sum(fact in record for fact in facts) >= len(facts):
                    return True
        return False


_EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")
_VERSION = re.compile(r"(?<![\w.])v?(\d+\.\d+\.\d+)(?!\.?\w)")
_CLOCK = re.compile(r"\b(?:at|for|to) ((\d\d?)(?::(\d\d))? ?([ap])\.?m\b)", re.I)
_ZONE = re.compile(r"\b(?:[A-Z]{1,3}[SDME]T|UTC|[ECMP]T|time|Eastern|Pacific|Central|Mountain)\b|\w/[A-Z]")
_LOCAL_TIME = re.compile(r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d(?::00)?")
_SCALES = (
    ("production prod live", "staging stage", "development dev"),
    ("low lowest", "high highest urgent critical"),
    ("celsius metric", "fahrenheit imperial"),
    ("usd dollars", "eur euros", "gbp pounds", "jpy yen"),
    ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"),
)
"""Settings that exclude each other, each with its synonyms."""
_SETTINGS = {word: (scale, each) for scale in _SCALES for each in scale for word in each.split()}
_SOURCE = re.compile(r"from|source|origin|old|current|base|previous|sender|reply|b?cc")
_RESOURCE = re.compile(r"(table|branch|service|database|channel|bucket|repo|cluster|container)(?:_name)?")
_PERSON = re.compile(r"to|recipient|assignee|payee")
_DESCRIBES = stems(
    "same main right correct relevant new old other whole entire full current remote local default target "
    "source first last next latest previous original base parent feature release upstream primary "
    "appropriate broken slow bad stuck down dead large big small backend web"
)
_ADJECTIVE = ("ed", "ing", "est", "ty", "thy", "ky", "ic", "al", "ive", "ous", "ful", "able", "ant")
_ROLES = "Finance|Billing|Sales|Support|Legal|Marketing|Engineering|Account|Security|Operations|Mom|Mum|Dad"
_RELATIVE = frozenset(map(root, ("add", "remove", "drop", "increase", "decrease", "extend", "cancel")))


def by_shape(step: Step, key: str, value: str, everything: str) -> str:
    """An address, version, time, setting or count that is not among all that the turn passes."""
    phrase = step.phrase
    if _SOURCE.match(key):
        return ""
    if _EMAIL.fullmatch(value):
        named = [m[0] for m in _EMAIL.finditer(phrase) if phrase.endswith(" to ", 0, m.start())]
        return named[0] if named and named[0].lower() not in everything.lower() else ""
    if _VERSION.fullmatch(value):
        found = [*_VERSION.finditer(phrase)]
        undone = root(step.verb) in (root("rollback"), root("revert")) or " from " in phrase
        aimed = found and (not undone or phrase.endswith(" to ", 0, found[0].start()))
        return found[0][0] if aimed and len(found) == 1 and found[0][1] not in everything else ""
    if _LOCAL_TIME.fullmatch(value):
        return _time(step, everything) if re.match(r"(?:new_)?(?:start|time|when|datetime)", key) else ""
    if value.lower() in _SETTINGS and not re.search(r"\b(?:conver|rate|exchang)", phrase):
        scale, _ = _SETTINGS[value.lower()]
        given = {_SETTINGS.get(word) for word in words(everything)}
        for match in re.finditer(r"\b(?:to|in|into|on|as) (?:your |the )?(\w+)", phrase):
            setting = _SETTINGS.get(match[1].lower())
            spoken = {_SETTINGS.get(word) for word in words(phrase)}
            if setting and setting[0] == scale and setting not in given and not spoken & given - {None}:
                return str(match[1])
    if value.isdigit() and root(step.verb) not in _RELATIVE and not re.search(r"\bby\b|\band\b", phrase):
        for count, unit in re.findall(r"\b(?:to|for) (\d+) ([a-z]+)\b", phrase):
            if stems(unit) == stems(key) - stems("num number count") and count not in words(everything):
                return f"{count} {unit}"
    return ""


def _time(step: Step, everything: str) -> str:
    clocks = _CLOCK.findall(step.phrase)
    if (
        len(clocks) != 1
        or step.kind not in ("create", "change")
        or _ZONE.search(f"{step.phrase} {everything}")
    ):
        return ""
    named, hour, minute, half = clocks[0]
    if re.search(r"remind|alarm|ahead|early", step.phrase):
        return ""
    hours = int(hour) % 12 + 12 * (half.lower() == "p")
    return "" if f"{hours:02}:{minute or '00'}" in everything else str(named)


def by_name(step: Step, key: str, value: str) -> str:
    """The name of a resource or a person, as in "the orders table" or "to Ada"."""
    if (resource := _RESOURCE.fullmatch(key)) and re.fullmatch(r"[\w./#-]+", value):
        noun = resource[1]
        lead = r"^\w+ (?:(?:it|this|that|them) )?(?:to |up )?"
        match = re.match(
            rf"{lead}(?:the `?([\w./#-]+)`? {noun}\b(?!')|{noun} `([^`]+)`)(?! of| for)", step.phrase
        )
        name = (match[1] or match[2]) if match else ""
        return (
            ""
            if not name or (name.isalpha() and (stems(name) & _DESCRIBES or name.endswith(_ADJECTIVE)))
            else name
        )
    if _PERSON.fullmatch(key) and re.fullmatch(r"[A-Z][a-z]+(?: [A-Z][a-z]+)?", value):
        match = re.search(rf" to (?!\w+day|{_ROLES})([A-Z][a-z]+)\b(?!')", step.phrase)
        return match[1] if match and step.kind in ("send", "pay", "hand over") else ""
    return ""
