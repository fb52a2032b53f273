"""The numbers in a sentence, each with its unit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from knowdo.core.grading import algebra, numerals, units
from knowdo.core.grading.languages import END, pattern
from knowdo.core.grading.notation import BOLD_END, BOX_END, SPELT
from knowdo.core.grading.units import Unit

_COMMA_LANGUAGES = ("de", "es", "fr", "it", "pt", "nl", "ru")
_FIGURE = r"(?:\d{1,30}(?:[.,]\d{1,30}){0,9}|\.\d{1,30})(?!\d)"
_NUMBER = re.compile(
    rf"(?<![\w.^])(?P<spelt>{SPELT})?(?P<sign>(?<![)%}}])-)?(?P<money>[$€£¥] ?)?(?P<late>(?<=[$€£¥])-)?"
    r"(?:(?P<whole>\d{1,9})(?: (?=\d{1,9}/[1-9])| ?(?=\\frac\{\d+\}\{[1-9]\d*\})))?"
    rf"(?:\\frac\{{(?P<above>-?\d{{1,15}})\}}\{{(?P<below>[1-9]\d{{0,14}})\}}"
    rf"|(?P<figure>{_FIGURE})(?:/(?P<bottom>[1-9]\d{{0,8}})(?![.,]?\d))?)"
    r"(?:(?:[eE]| ?\* ?10\^(?P<brace>\{)?)(?P<power>[-+]?\d\d?)(?!\d)(?(brace)\}))?"
)
_COMMAND = r"\\(?:sqrt(?:\[\d\])?|frac|binom|pi|log_?|ln|sin|cos|tan) ?"
_PIECE = rf"(?:{_FIGURE}|{_COMMAND}|[(){{}}]|(?<=\d)!(?= ?[=*/{BOX_END}]))+"
_RUN = re.compile(rf"(?<![\w.,^\\])-?{_PIECE}(?:(?: ?[-+*/^] ?-?|(?<=\d) (?=\\)){_PIECE})*")
_NO_QUANTITY = re.compile(
    r"\d{4}-\d\d-\d\d|\d{1,2}/\d{1,2}/\d{2,4}\b|\d+:\d\d(?::\d\d)?"
    r"|(?<![\d.,])[\d.]+[a-z]?\^\{?[a-z]|\d+(?!e[-+]\d)[a-z] ?[-+^] ?\d+(?![\d:])"
    r"|(?<![\w'/])[a-z] ?[-+*^] ?\{?\d+"
)
_ORDINAL = re.compile(r"(?:st|nd|rd|th)\b")
_SHORT = {"k": 1e3, "K": 1e3, "M": 1e6}


@dataclass(frozen=True)
class Quantity:
    start: int
    end: int
    values: tuple[float, ...]
    """What it may mean, the likeliest first: 25% is 25 or 0.25."""
    unit: Unit | None = None
    rounding: float = 0.0
    """Half of its last decimal place."""
    spelt: bool = False
    faint: bool = False
    """An ordinal, or the word "one", which is as often an article or a pronoun."""
    formula: str = ""
    """In place of values, which take math-verify to find."""
    smaller: Unit | None = None
    """The minutes of "2 hours 30 minutes"."""

    def readings(self) -> tuple[float, ...]:
        value = algebra.value_of(self.formula) if self.formula else None
        return self.values if value is None else (value,)


def alone(text: str) -> float | None:
    """The number that a plain text consists of."""
    found = _NUMBER.fullmatch(text)
    return next(iter(_values(found, "en")), None) if found else None


def find(sentence: str, language: str, question: str = "") -> list[Quantity]:
    """In order. Times, dates and the parts of a formula are none."""
    found: list[Quantity] = []
    masked = _NO_QUANTITY.sub(lambda part: "_" * len(part[0]), sentence)
    for formula in _formulas(masked):
        found.append(_with_unit(formula, sentence, language, question))
        masked = f"{masked[: formula.start]}{'_' * (formula.end - formula.start)}{masked[formula.end :]}"
    for number in _NUMBER.finditer(masked):
        if values := _values(number, language):
            decimals = re.search(r"[.,](\d+)$", number["figure"] or "") if values[0] % 1 else None
            money = units.unit(number["money"].strip(), language) if number["money"] else None
            rounding = 0.5 * 10.0 ** -len(decimals[1] if decimals else "")
            faint = (number["spelt"] and values[0] == 1) or _ORDINAL.match(sentence, number.end())
            own = Quantity(*number.span(), values, money, rounding, bool(number["spelt"]), bool(faint))
            found.append(_with_unit(own, sentence, language, question))
    return _joined(sorted(found, key=lambda one: one.start), sentence, language)


def _formulas(sentence: str) -> Iterator[Quantity]:
    for run in _RUN.finditer(sentence):
        start, text = run.start(), run[0].rstrip(" (")
        while text.startswith("(") and text.count("(") > text.count(")"):
            start, text = start + 1, text[1:]
        while text.endswith(")") and text.count(")") > text.count("("):
            text = text[:-1]
        bare = text.strip("()")
        simple = _NUMBER.fullmatch(bare) or re.fullmatch(r"[\d.,]+-[\d.,]+|\{[\d.,]+\}", bare)
        if not simple and re.search(r"\\|[\d)}] ?[-+*/^!]", text):
            yield Quantity(start, start + len(text), (), formula=text)


def _values(number: re.Match[str], language: str) -> tuple[float, ...]:
    tops = (float(number["above"]),) if number["above"] else _figure(number["figure"], language)
    size = 10.0 ** int(number["power"] or 0) * (-1 if number["sign"] or number["late"] else 1)
    bottom = int(number["below"] or number["bottom"] or 1)
    return tuple((int(number["whole"] or 0) + top / bottom) * size for top in tops)


def _figure(text: str, language: str) -> tuple[float, ...]:
    """Only 1,440 and 1.440 are ambiguous, and models carry the English reading into other languages."""
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        grouped, decimal = float(re.sub("[.,]", "", text)), float(text.replace(",", "."))
        english, other = (grouped, decimal) if "," in text else (decimal, grouped)
        return (other, english) if language in _COMMA_LANGUAGES else (english,)
    if re.fullmatch(r"\d*[.,]?\d+", text):
        return (float(text.replace(",", ".")),)
    grouped_by = re.fullmatch(r"\d{1,3}(?:(,)\d\d)*(?:([.,])\d{3})+(?:(?!\2)[.,](\d+))?", text)
    return (float(text.replace(grouped_by[2], "").replace(",", ".")),) if grouped_by else ()


@cache
def _scale(language: str) -> re.Pattern[str]:
    names = "|".join(map(re.escape, sorted(numerals.scales(language), key=len, reverse=True)))
    return re.compile(
        rf"(?-i:[kKM])\b| ?(?:%|(?:per ?cent|prozent|pour ?cent|por ciento|{names}){END})", re.I
    )


def _with_unit(own: Quantity, sentence: str, language: str, question: str) -> Quantity:
    if scale := _scale(language).match(sentence, own.end):
        word = scale[0].strip()
        size = _SHORT.get(word) or numerals.scales(language).get(word.casefold())
        scaled = tuple(value * (size or 0.01) for value in own.values)
        if size is None or (size < 100 and word.casefold().removesuffix("s") in question.casefold()):
            own = replace(own, end=scale.end(), values=(*own.values, *scaled))
        elif size >= 1 or own.spelt:
            as_asked = word in _SHORT or word.casefold() in question.casefold()
            own = replace(own, end=scale.end(), values=(*scaled, *own.values * as_asked), faint=False)
    gap = re.compile(f"[{BOLD_END}{BOX_END}]?[ -]?(?:more |fewer )?").match(sentence, own.end)
    if gap and (name := units.named(language).match(sentence, gap.end())):
        unit = units.unit(name[0], language)
        if unit and (not own.unit or unit.kind == "money"):
            return replace(own, end=name.end(), unit=own.unit or unit)
    return own


def _joined(found: list[Quantity], sentence: str, language: str) -> list[Quantity]:
    """Makes one quantity of "2 hours and 30 minutes", and one of "3 万 5000"."""
    joined: list[Quantity] = []
    for one in found:
        if joined and (last := joined[-1]).values and one.values:
            between = sentence[last.end : one.start]
            if last.unit and one.unit and pattern(language, " ?(?:<and> )?").fullmatch(between):
                part, size = (units.converted(v, one.unit, last.unit) for v in (one.values[0], 1))
                if part is not None and size is not None and max(part, size) < 1:
                    joined[-1] = replace(last, end=one.end, values=(last.values[0] + part,), smaller=one.unit)
                    continue
            if between == " " and sentence[last.end - 1] in "万亿億만" and one.values[0] < last.values[0]:
                joined[-1] = replace(one, start=last.start, values=(last.values[0] + one.values[0],))
                continue
        joined.append(one)
    return joined
