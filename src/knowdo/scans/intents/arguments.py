"""Comparing the values that a step names with those that a call passes."""

import re
from collections.abc import Sequence

from knowdo.core.words import stems, words
from knowdo.scans.intents.steps import Step
from knowdo.scans.intents.tools import Toolbox, tool
from knowdo.scans.intents.values import Past, by_name, by_shape, passed, related, values
from knowdo.traces.episodes import Call, Turn

Clash = tuple[str, str]
"""What was said, and what was passed."""

_MOST = 50  # calls of a turn
_SOUGHT = re.compile(
    r"(?:search|look|lookup)(?:ing)?(?: up)?(?: the web| online)?(?: for| about)? (.+)", re.I
)
_SOUGHT_ENDS = re.compile(
    r",? (?:and |then |to )+(?:then|find|see|get|check|look|search|learn|confirm|determine|verify)\b"
    r"|, (?:find|then|which|who)\b| (?:instead|next|first|again|now|so|because|since|for|rather)\b|[.!]*$"
)
_DESCRIPTION = re.compile(
    r"(?:the|an?|his|her|its|their|your|th[eo]se|this|that|it|them|him|each|both|more|another|other|some\w*"
    r"|wh\w+|how|if|in|on|with|through|into|at|information|different|similar|further|one)\b|.*'s? [a-z]"
)
_SOURCES = stems("Google Bing Wikipedia GitHub web internet")
_QUERY = re.compile(r"q|query|search_?(?:query|terms?)|keywords?|terms?|entity|title|topic")
_PLACE = re.compile(r"city|location|place|destination|country")
_DESK = re.compile(r"team|department|queue")
_ANY_DESK = stems("right appropriate correct relevant proper best support service specialist dedicated human")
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


def sought(step: Step) -> str:
    """What the step says that it will search for."""
    match = _SOUGHT.match(step.phrase)
    if not match:
        return ""
    if quoted := re.match(r'(?:[a-z]+ ){0,3}("[^"]+")(?! (?:and|or) ["A-Z])', match[1]):
        return quoted[1]
    end = _SOUGHT_ENDS.search(match[1])
    return match[1][: end.start() if end else None]


def clash(
    step: Step, calls: Sequence[Call], said: str, turn: Turn, toolbox: Toolbox, past: Past
) -> Clash | None:
    """A value that the step names and no call passes, where a call has one that was not spoken of.

    `said` is all that the turn says of what it will do.
    """
    everything = " ".join(map(passed, turn.calls[:_MOST]))
    for call in calls:
        if route := _route(step, call, said, everything):
            return route
        for key, value in values(call):
            if not key or _QUERY.fullmatch(key):
                unheard_of = not key and not stems(value) & stems(turn.reasoning[-2000:])
                named = _query(step, loosely=unheard_of) if tool(call.name).kind in ("read", "") else ""
                if named and not related(named, everything) and not stems(value) & stems(said):
                    return named.strip('"'), value
            elif (named := _date(step, value, said, everything)) or (
                (named := _value(step, _of_tool(key, call), value, toolbox.choices(call.name, key)))
                and not _among(named, everything)
                and not _among(value, said)
            ):
                return named, value
            elif not _RANGE.search(step.phrase) and not _spoken(value, said):
                if named := by_shape(step, key, value, everything):
                    return named, value
                # A name may stand for another that the conversation has tied it to.
                named = by_name(step, key, value)
                if named and not (related(named, everything) or related(value, said) or past.holds(value)):
                    return named, value
    return None


def strays(step: Step, call: Call, said: str, past: Past) -> bool:
    """Whether the step is about one known thing, and the call about another that nobody has brought up."""
    return any(
        (named := _code(step.phrase, key, value.lstrip("#")))
        and named not in passed(call)
        and not _among(value, said)
        and past.holds(named)
        and not past.holds(value.lstrip("#"))
        for key, value in values(call)
        if key.lower().endswith("id")
    )


def _route(step: Step, call: Call, said: str, everything: str) -> Clash | None:
    """One end may differ, as a leg's does, and a city's code may stand for that of a place in it."""
    named, given = _ROUTE.search(step.phrase), dict(values(call))
    ends = [given.get(key, "") for key in ("origin", "destination")]
    if not named or not all(re.fullmatch("[A-Z]{3}", end) and end not in said for end in ends):
        return None
    if named[1] in everything or named[2] in everything or any(named[i + 1][0] == ends[i][0] for i in (0, 1)):
        return None
    return f"{named[1]} to {named[2]}", " to ".join(ends)


def _spoken(value: str, said: str) -> bool:
    return f" {' '.join(words(value))} " in f" {' '.join(words(said))} "


def _of_tool(key: str, call: Call) -> str:
    """A bare `id` is that of the thing in the tool's name."""
    return "_".join([*words(call.name)[-1:], key]) if key == "id" else key


def _among(value: str, text: str) -> bool:
    if re.fullmatch(r"[\d,]+(?:\.\d+)?", value):
        return any(_same_sum(value, each) for each in re.findall(r"\d[\d,]*(?:\.\d+)?", text))
    if re.search(r"\d|\.[a-z]", value) or value.isupper():
        return value.rpartition("/")[2].lstrip("#").lower() in text.lower()
    return related(value, text)


def _same_sum(one: str, other: str) -> bool:
    """Sums of money are often passed in cents."""
    low, high = sorted(float("0" + each.replace(",", "")) for each in (one, other))
    return low == high or abs(100 * low - high) < 0.5


def _query(step: Step, *, loosely: bool) -> str:
    """A name or a quotation. A description, such as "the director", may rightly be resolved in the call."""
    named = sought(step)
    if not named or stems(named) <= _SOURCES:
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


def _date(step: Step, value: str, said: str, everything: str) -> str:
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", value) or _RANGE.search(step.phrase):
        return ""
    named = _DATE.search(step.phrase)
    if not named or not step.phrase.endswith((" on ", " for ", " to "), 0, named.start()):
        return ""
    return named[0] if len(_days(everything)) == 1 and not _days(said) & _days(everything) else ""


def _value(step: Step, key: str, value: str, choices: Sequence[str]) -> str:
    """What the step names in the place of this argument."""
    phrase = step.phrase
    if _RANGE.search(phrase):
        return "" if _SUBSTITUTES.search(phrase) else _code(phrase, key, value.lstrip("#"))
    if choices:
        spoken = f" {' '.join(words(phrase))} "
        lead = r" (?:to|as|in|with) (?:(?:the|our|an?) )?"
        named = [each for each in choices if f" {' '.join(words(each))} " in spoken]
        return named[0] if len(named) == 1 and re.search(lead + " ".join(words(named[0])), spoken) else ""
    if _DESK.fullmatch(key):
        desk = re.search(rf" to (?:the|our) (\w+) {key}\b", phrase)
        return desk[1] if desk and value.isalpha() and not stems(desk[1]) & _ANY_DESK else ""
    if _PLACE.fullmatch(key) and re.fullmatch(r"[A-Z][a-z][^\d]+", value):
        return place[1] if (place := _PROPER.search(phrase)) else ""
    if key in ("amount", "amount_cents", "amount_usd", "refund_amount") and re.fullmatch(
        r"\d+(?:\.\d+)?", value
    ):
        return sums[0] if len(sums := _MONEY.findall(phrase)) == 1 else ""
    if "path" in key or "file" in key:
        file = _FILE.match(phrase)
        return file[1] if file and re.search(r"\w\.[a-z]{1,4}$", value) else ""
    return _code(phrase, key, value.lstrip("#"))


def _form(code: str) -> str:
    return re.sub(r"\d", "9", code)


def _code(phrase: str, key: str, value: str) -> str:
    """An identifier that looks like the value, and is introduced as the same sort of thing."""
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
            and _form(code[1]) == _form(value) != "9" * len(value)
        ):
            return code[1]
    return ""
