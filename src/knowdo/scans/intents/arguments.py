"""Compares the values that a step names, such as an id, a date or a place, with those that a call passes.

The rules are meant to miss a fault rather than to report a false one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from knowdo.core.words import READ_KINDS, root, stems, words
from knowdo.scans.intents.steps import Step
from knowdo.scans.intents.tools import Toolbox, parse_tool
from knowdo.scans.metrics import call_failed
from knowdo.traces.episodes import Call, Turn

# Limits on how much of a call and of the earlier conversation is read.
_LONGEST_VALUE = 300  # characters of a value
_MOST_VALUES = 40  # values of a call

_MOST_CALLS = 50  # calls of a turn
_TURNS_BACK = 60  # turns
_LONGEST_RESULT = 20_000  # characters of a result
_ID = re.compile(r"\b(?:(?=[\w-]{0,40}\d)[\w-]{3,40}|[A-Z]{5,10})\b")
_ANY_RECORD = stems("details info information data id")

# Values that are recognised by their shape, and names of resources and people.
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
"""Groups of settings that exclude each other. Each string lists one setting's synonyms."""
_SETTINGS = {word: (scale, each) for scale in _SCALES for each in scale for word in each.split()}
_SOURCE_ARGUMENT = re.compile(r"from|source|origin|old|current|base|previous|sender|reply|b?cc")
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

Mismatch = tuple[str, str]
"""The value that was said, and the value that was passed."""

# Search terms, places, teams, dates, routes, identifiers, files and amounts.
_SEARCH = re.compile(
    r"(?:search|look|lookup)(?:ing)?(?: up)?(?: the web| online)?(?: for| about)? (.+)", re.I
)
_SEARCH_END = re.compile(
    r",? (?:and |then |to )+(?:then|find|see|get|check|look|search|learn|confirm|determine|verify)\b"
    r"|, (?:find|then|which|who)\b| (?:instead|next|first|again|now|so|because|since|for|rather)\b|[.!]*$"
)
_DESCRIPTION = re.compile(
    r"(?:the|an?|his|her|its|their|your|th[eo]se|this|that|it|them|him|each|both|more|another|other|some\w*"
    r"|wh\w+|how|if|in|on|with|through|into|at|information|different|similar|further|one)\b|.*'s? [a-z]"
)
_SEARCH_ENGINES = stems("Google Bing Wikipedia GitHub web internet")
_QUERY = re.compile(r"q|query|search_?(?:query|terms?)|keywords?|terms?|entity|title|topic")
_PLACE = re.compile(r"city|location|place|destination|country")
_TEAM = re.compile(r"team|department|queue")
_ANY_TEAM = stems("right appropriate correct relevant proper best support service specialist dedicated human")
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTH = rf"(?:{_MONTHS.title().replace(' ', '|')})[a-z]*"
_DATE = re.compile(
    rf"\b(?:\d{{4}}-(\d\d)-(\d\d)|({_MONTH}) (\d\d?)(?!\d)|(\d\d?)(?:st|nd|rd|th)? (?:of )?({_MONTH}))"
)
_RANGE = re.compile(
    r"\b(?:around|before|after|since|until|between|week|instead|than|replac\w+|alternatives?"
    r"|per|each|return|back)\b"
)
_SUBSTITUTES = re.compile(
    r"\b(?:around|before|after|since|until|between|instead|than|replac\w+|alternatives?)\b"
)
_ROUTE = re.compile(r"\bfrom (?:[A-Z][\w ]{2,30} \()?([A-Z]{3})\)? to (?:[A-Z][\w ]{2,30} \()?([A-Z]{3})\b")
_LABELS = ("id", "ids", "number", "code", "with", "the", "reference")
_CODE = re.compile(r"(?<![\w$.,/:-])#?((?=[\w-]*\d)[\w-]{3,40}|[A-Z]{3,8})(?![\w/:-]|[.,]\d)")
_FILE = re.compile(r"\w+ (?:at |the |file )*[`'\"]?(?:[\w./-]*/)?([\w-]+\.[a-z]{1,4})\b")
_MONEY = re.compile(r"[$\u20ac\u00a3](\d[\d,]{0,15}(?:\.\d+)?)")
_PROPER = re.compile(
    rf"\b(?:in|to|for) (?!{_MONTH} \d|\w+day|Celsius|Fahrenheit)([A-Z][a-z]\w+(?: [A-Z]\w+)*)"
)


def scalar_arguments(call: Call) -> list[tuple[str, str]]:
    """The name and value of each top-level argument that is a single string or number."""
    if isinstance(call.arguments, str):
        return [("", call.arguments[:_LONGEST_VALUE])]
    return [
        (str(key)[:_LONGEST_VALUE], str(value)[:_LONGEST_VALUE])
        for key, value in islice(call.arguments.items(), _MOST_VALUES)
        if isinstance(value, str | float) or (type(value) is int and value.bit_length() < 200)
    ]


def argument_text(call: Call) -> str:
    """A call's argument values at any depth, as one string of limited length."""
    found: list[str] = []
    queue: list[object] = [call.arguments]
    for value in islice(queue, 10 * _MOST_VALUES):
        if isinstance(value, dict | list):
            queue += islice(value.values() if isinstance(value, dict) else value, _MOST_VALUES)
        elif isinstance(value, str | float) or (type(value) is int and value.bit_length() < 200):
            found.append(str(value)[:_LONGEST_VALUE])
    return " ".join(found)


def are_related(one: str, other: str) -> bool:
    """Whether one text could be a rewording, a part, an abbreviation or a misspelling of the other."""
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


@dataclass(frozen=True, slots=True)
class EarlierTurns:
    """The conversation before the turn at index `at`."""

    turns: Sequence[Turn]
    at: int

    def _calls(self) -> list[Call]:
        return [
            call for turn in self.turns[max(0, self.at - _TURNS_BACK) : self.at] for call in turn.calls[:10]
        ]

    def holds(self, value: str) -> bool:
        """Whether the user or a tool has already given the value."""
        from_user = [turn.user_text for turn in self.turns[max(0, self.at - _TURNS_BACK) : self.at + 1]]
        texts = [*from_user, *(call.result or "" for call in self._calls())]
        return any(value.lower() in text[:_LONGEST_RESULT].lower() for text in texts)

    def follows_up(self, said: str, call: Call, *, by_id: bool = False) -> bool:
        """Whether the call is a read whose arguments come from an earlier result about the thing in
        `said`.
        """
        facts = [word for word in words(argument_text(call)) if len(word) > 2][:40]
        if parse_tool(call.name).kind not in READ_KINDS or not facts:
            return False
        ids, things = set(_ID.findall(said)), stems(said) - _ANY_RECORD
        for earlier in self._calls():
            identified = ids.intersection(_ID.findall(argument_text(earlier)))
            if (identified or (not by_id and parse_tool(earlier.name).things & things)) and not call_failed(
                earlier
            ):
                record = f"{argument_text(earlier)} {(earlier.result or '')[:_LONGEST_RESULT]}".lower()
                if earlier.result and 2 * sum(fact in record for fact in facts) >= len(facts):
                    return True
        return False


def _named_by_shape(step: Step, key: str, value: str, all_passed: str) -> str:
    """The address, version, time, setting or count that the step names in place of `value`, or "".

    `all_passed` holds the values of every call in the turn. A value that is among them is not returned.
    """
    phrase = step.phrase
    if _SOURCE_ARGUMENT.match(key):
        return ""
    if _EMAIL.fullmatch(value):
        named = [m[0] for m in _EMAIL.finditer(phrase) if phrase.endswith(" to ", 0, m.start())]
        return named[0] if named and named[0].lower() not in all_passed.lower() else ""
    if _VERSION.fullmatch(value):
        found = [*_VERSION.finditer(phrase)]
        undone = root(step.verb) in (root("rollback"), root("revert")) or " from " in phrase
        aimed = found and (not undone or phrase.endswith(" to ", 0, found[0].start()))
        return found[0][0] if aimed and len(found) == 1 and found[0][1] not in all_passed else ""
    if _LOCAL_TIME.fullmatch(value):
        return (
            _named_time(step, all_passed) if re.match(r"(?:new_)?(?:start|time|when|datetime)", key) else ""
        )
    if value.lower() in _SETTINGS and not re.search(r"\b(?:conver|rate|exchang)", phrase):
        scale, _ = _SETTINGS[value.lower()]
        given = {_SETTINGS.get(word) for word in words(all_passed)}
        for match in re.finditer(r"\b(?:to|in|into|on|as) (?:your |the )?(\w+)", phrase):
            setting = _SETTINGS.get(match[1].lower())
            spoken = {_SETTINGS.get(word) for word in words(phrase)}
            if setting and setting[0] == scale and setting not in given and not spoken & given - {None}:
                return str(match[1])
    if value.isdigit() and root(step.verb) not in _RELATIVE and not re.search(r"\bby\b|\band\b", phrase):
        for count, unit in re.findall(r"\b(?:to|for) (\d+) ([a-z]+)\b", phrase):
            if stems(unit) == stems(key) - stems("num number count") and count not in words(all_passed):
                return f"{count} {unit}"
    return ""


def _named_time(step: Step, all_passed: str) -> str:
    clocks = _CLOCK.findall(step.phrase)
    if (
        len(clocks) != 1
        or step.kind not in ("create", "change")
        or _ZONE.search(f"{step.phrase} {all_passed}")
    ):
        return ""
    named, hour, minute, half = clocks[0]
    if re.search(r"remind|alarm|ahead|early", step.phrase):
        return ""
    hours = int(hour) % 12 + 12 * (half.lower() == "p")
    return "" if f"{hours:02}:{minute or '00'}" in all_passed else str(named)


def _named_entity(step: Step, key: str, value: str) -> str:
    """The resource or person that the step names for this argument, as in "the orders table" or "to Ada"."""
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


def search_term(step: Step) -> str:
    """What the step says that it will search for, or ""."""
    match = _SEARCH.match(step.phrase)
    if not match:
        return ""
    if quoted := re.match(r'(?:[a-z]+ ){0,3}("[^"]+")(?! (?:and|or) ["A-Z])', match[1]):
        return quoted[1]
    end = _SEARCH_END.search(match[1])
    return match[1][: end.start() if end else None]


def find_mismatch(
    step: Step, calls: Sequence[Call], said: str, turn: Turn, toolbox: Toolbox, past: EarlierTurns
) -> Mismatch | None:
    """A value that the step names but no call passes, and the unmentioned value that a call has instead.

    `said` is everything that the turn says about what it will do.
    """
    all_passed = " ".join(map(argument_text, turn.calls[:_MOST_CALLS]))
    for call in calls:
        if route := _route_mismatch(step, call, said, all_passed):
            return route
        for key, value in scalar_arguments(call):
            if not key or _QUERY.fullmatch(key):
                unheard_of = not key and not stems(value) & stems(turn.reasoning[-2000:])
                named = (
                    _named_query(step, loosely=unheard_of)
                    if parse_tool(call.name).kind in ("read", "")
                    else ""
                )
                if named and not are_related(named, all_passed) and not stems(value) & stems(said):
                    return named.strip('"'), value
            elif (named := _named_date(step, value, said, all_passed)) or (
                (
                    named := _named_value(
                        step, _qualified_key(key, call), value, toolbox.choices(call.name, key)
                    )
                )
                and not _occurs_in(named, all_passed)
                and not _occurs_in(value, said)
            ):
                return named, value
            elif not _RANGE.search(step.phrase) and not _is_mentioned(value, said):
                if named := _named_by_shape(step, key, value, all_passed):
                    return named, value
                # A name may stand for another that the conversation has tied it to.
                named = _named_entity(step, key, value)
                if named and not (
                    are_related(named, all_passed) or are_related(value, said) or past.holds(value)
                ):
                    return named, value
    return None


def passes_other_id(step: Step, call: Call, said: str, past: EarlierTurns) -> bool:
    """Whether the step names one known id, and the call passes another that nobody has mentioned."""
    return any(
        (named := _named_code(step.phrase, key, value.lstrip("#")))
        and named not in argument_text(call)
        and not _occurs_in(value, said)
        and past.holds(named)
        and not past.holds(value.lstrip("#"))
        for key, value in scalar_arguments(call)
        if key.lower().endswith("id")
    )


def _route_mismatch(step: Step, call: Call, said: str, all_passed: str) -> Mismatch | None:
    """A flight route of which both ends differ from those that were named.

    One end may differ, as in a connecting flight, and a city's code may stand for that of an airport in it.
    """
    if not (named := _ROUTE.search(step.phrase)):
        return None
    given = dict(scalar_arguments(call))
    ends = [given.get(key, "") for key in ("origin", "destination")]
    if not all(re.fullmatch("[A-Z]{3}", end) and end not in said for end in ends):
        return None
    if named[1] in all_passed or named[2] in all_passed or any(named[i + 1][0] == ends[i][0] for i in (0, 1)):
        return None
    return f"{named[1]} to {named[2]}", " to ".join(ends)


def _is_mentioned(value: str, said: str) -> bool:
    return f" {' '.join(words(value))} " in f" {' '.join(words(said))} "


def _qualified_key(key: str, call: Call) -> str:
    """An argument's name. A bare `id` is prefixed with the thing in the tool's name, as in `order_id`."""
    return "_".join([*words(call.name)[-1:], key]) if key == "id" else key


def _occurs_in(value: str, text: str) -> bool:
    if re.fullmatch(r"[\d,]+(?:\.\d+)?", value):
        return any(_same_amount(value, each) for each in re.findall(r"\d[\d,]*(?:\.\d+)?", text))
    if re.search(r"\d|\.[a-z]", value) or value.isupper():
        return value.rpartition("/")[2].lstrip("#").lower() in text.lower()
    return are_related(value, text)


def _same_amount(one: str, other: str) -> bool:
    """Whether two amounts are equal, allowing for one of them to be in cents."""
    low, high = sorted(float("0" + each.replace(",", "")) for each in (one, other))
    return low == high or abs(100 * low - high) < 0.5


def _named_query(step: Step, *, loosely: bool) -> str:
    """The name or quotation that the step will search for.

    A description, such as "the director", does not count, since the call may rightly replace it with a name.
    """
    named = search_term(step)
    if not named or stems(named) <= _SEARCH_ENGINES:
        return ""
    name = re.sub(r"\(.*?\)|\b(?:the|of|and|in|de|van|von|at|on)\b", "", named)
    proper = bool(name.strip()) and not any(word[0].islower() for word in name.split())
    return named if proper or named.startswith('"') or (loosely and not _DESCRIPTION.match(named)) else ""


def _days(text: str) -> set[tuple[int, int]]:
    return {
        (
            int(month) if month else _MONTHS.index((early or late)[:3].lower()) // 4 + 1,
            int(day or after or before),
        )
        for month, day, early, after, before, late in _DATE.findall(text)
    }


def _named_date(step: Step, value: str, said: str, all_passed: str) -> str:
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", value) or _RANGE.search(step.phrase):
        return ""
    named = _DATE.search(step.phrase)
    if not named or not step.phrase.endswith((" on ", " for ", " to "), 0, named.start()):
        return ""
    return named[0] if len(_days(all_passed)) == 1 and not _days(said) & _days(all_passed) else ""


def _named_value(step: Step, key: str, value: str, choices: Sequence[str]) -> str:
    """The value that the step names for this argument, or ""."""
    phrase = step.phrase
    if _RANGE.search(phrase):
        return "" if _SUBSTITUTES.search(phrase) else _named_code(phrase, key, value.lstrip("#"))
    if choices:
        spoken = f" {' '.join(words(phrase))} "
        lead = r" (?:to|as|in|with) (?:(?:the|our|an?) )?"
        named = [each for each in choices if f" {' '.join(words(each))} " in spoken]
        return named[0] if len(named) == 1 and re.search(lead + " ".join(words(named[0])), spoken) else ""
    if _TEAM.fullmatch(key):
        team = re.search(rf" to (?:the|our) (\w+) {key}\b", phrase)
        return team[1] if team and value.isalpha() and not stems(team[1]) & _ANY_TEAM else ""
    if _PLACE.fullmatch(key) and re.fullmatch(r"[A-Z][a-z][^\d]+", value):
        return place[1] if (place := _PROPER.search(phrase)) else ""
    if key in ("amount", "amount_cents", "amount_usd", "refund_amount") and re.fullmatch(
        r"\d+(?:\.\d+)?", value
    ):
        return sums[0] if len(sums := _MONEY.findall(phrase)) == 1 else ""
    if "path" in key or "file" in key:
        file = _FILE.match(phrase)
        return file[1] if file and re.search(r"\w\.[a-z]{1,4}$", value) else ""
    return _named_code(phrase, key, value.lstrip("#"))


def _digit_pattern(code: str) -> str:
    return re.sub(r"\d", "9", code)


def _named_code(phrase: str, key: str, value: str) -> str:
    """An identifier in the phrase that looks like the value and is introduced as the same sort of thing."""
    if not _CODE.fullmatch(value) or _DATE.match(value):
        return ""
    thing = stems(key) - stems("id number code")
    for code in _CODE.finditer(phrase):
        before = words(phrase[: code.start()])[-5:]
        labelled = thing & stems("".join([word for word in before if word not in _LABELS][-1:]))
        if labelled and (code[1].isdigit() == value.isdigit()) and abs(len(code[1]) - len(value)) <= 2:
            return code[1]
        # Straight after the verb, it needs no label if it is of the very same form.
        if (
            len(before) == 1
            and key.lower().endswith("id")
            and _digit_pattern(code[1]) == _digit_pattern(value) != "9" * len(value)
        ):
            return code[1]
    return ""
