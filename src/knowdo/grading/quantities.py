"""Finding the numbers in a sentence, in digits or in words, each with its unit.

Number words come from text2num and CLDR's spell-out rules, unit names from CLDR, and conversions from Pint.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from knowdo.grading import algebra
from knowdo.grading.text import BOLD_END, BOX_END, END, LATIN, SPELT, START, normalise, pattern

_TOKEN = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*|\d+|\S|\n")
_SCALES = (100, 1000, 10**4, 10**6, 10**8)
_ENGLISH = {
    "half": 1 / 2, "third": 1 / 3, "quarter": 1 / 4, "fourth": 1 / 4, "fifth": 1 / 5, "sixth": 1 / 6,
    "eighth": 1 / 8, "tenth": 1 / 10, "dozen": 12.0,
}  # fmt: skip
_PARTS = "|".join(_ENGLISH)
_IDIOMS = (
    (r"(?<=\d) and a half\b", ".5"),
    (r"\bhalf an?\b|\Ahalf(?=\W*\Z)", f"{SPELT}0.5"),
    (rf"\ba(?= (?:{_PARTS})\b)", f"{SPELT}1"),
)

# CLDR has more, whose names are everyday words: point, stone, drop, bar.
_KNOWN = {
    "length": "kilometer meter decimeter centimeter millimeter micrometer nanometer mile yard foot inch "
    "nautical-mile",
    "mass": "kilogram gram milligram microgram ton tonne pound ounce",
    "duration": "century year month week day hour minute second millisecond microsecond nanosecond",
    "volume": "liter deciliter centiliter milliliter cubic-meter cubic-centimeter cubic-foot cubic-inch "
    "gallon quart pint cup fluid-ounce tablespoon teaspoon",
    "area": "square-kilometer square-meter square-centimeter square-mile square-yard square-foot square-inch "
    "hectare acre",
    "speed": "kilometer-per-hour meter-per-second mile-per-hour knot",
    "temperature": "celsius fahrenheit kelvin",
    "digital": "terabyte gigabyte megabyte kilobyte byte gigabit megabit kilobit bit",
    "power": "gigawatt megawatt kilowatt watt milliwatt horsepower",
    "energy": "kilojoule joule kilowatt-hour",
    "pressure": "pascal hectopascal kilopascal megapascal millibar",
}
_LETTERS = "mghslLKW"  # the symbols of one letter that are seldom anything else
_MONEY = {
    "dollar": "$ usd dollar dollars dólares dólar 美元 ドル",
    "euro": "€ eur euro euros 欧元 ユーロ",
    "sterling": "£ gbp",
    "yen": "¥ jpy yen 円",
    "cent": "¢ cent cents centavos centimes 美分",
}
_SYNONYMS = {
    "kph": "km/h",
    "lbs": "lb",
    "kilo": "kg",
    "kilos": "kg",
    "ml": "mL",
    "celsius": "°C",
    "fahrenheit": "°F",
}
_SYNONYMS |= {
    "千米": "km",
    "公斤": "kg",
    "キロ": "km",
    "个小时": "hour",
    "mins": "min",
    "hrs": "hr",
    "secs": "sec",
}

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
class Unit:
    """A unit of measure or a currency. `kind` is what it measures, such as `length`."""

    kind: str
    name: str


@dataclass(frozen=True)
class Quantity:
    """A number in a sentence, with its place and its unit."""

    start: int
    end: int
    values: tuple[float, ...]
    """What it may mean, the likeliest first: 25% is 25 or 0.25."""
    unit: Unit | None = None
    rounding: float = 0.0
    """Half of its last decimal place."""
    in_words: bool = False
    weak: bool = False
    """It is an ordinal, or the word "one", which is as often an article or a pronoun."""
    formula: str = ""
    """The LaTeX, if it is a formula. `values` is then empty, since evaluating one is slow."""
    smaller: Unit | None = None
    """The minutes of "2 hours 30 minutes"."""

    def readings(self) -> tuple[float, ...]:
        """Its possible values, with a formula evaluated."""
        value = algebra.value_of(self.formula) if self.formula else None
        return self.values if value is None else (value,)


def find_quantities(sentence: str, language: str, question: str = "") -> list[Quantity]:
    """The quantities in a sentence, in order. Times, dates and the parts of a formula are left out."""
    found: list[Quantity] = []
    masked = _NO_QUANTITY.sub(lambda part: "_" * len(part[0]), sentence)
    for formula in _formulas(masked):
        found.append(_with_unit(formula, sentence, language, question))
        masked = f"{masked[: formula.start]}{'_' * (formula.end - formula.start)}{masked[formula.end :]}"
    for number in _NUMBER.finditer(masked):
        if values := _values(number, language):
            decimals = re.search(r"[.,](\d+)$", number["figure"] or "") if values[0] % 1 else None
            money = unit_named(number["money"].strip(), language) if number["money"] else None
            rounding = 0.5 * 10.0 ** -len(decimals[1] if decimals else "")
            weak = (number["spelt"] and values[0] == 1) or _ORDINAL.match(sentence, number.end())
            quantity = Quantity(*number.span(), values, money, rounding, bool(number["spelt"]), bool(weak))
            found.append(_with_unit(quantity, sentence, language, question))
    return _join_compounds(sorted(found, key=lambda one: one.start), sentence, language)


def parse_number(text: str) -> float | None:
    """The value of a normalised text that is one number and nothing else. Otherwise None."""
    found = _NUMBER.fullmatch(text)
    return next(iter(_values(found, "en")), None) if found else None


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
    """The values of digits with separators, the likeliest first.

    Only the likes of 1,440 and 1.440 are ambiguous. Models carry the English reading into other languages, so
    both are kept there.
    """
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
    names = "|".join(map(re.escape, sorted(scales(language), key=len, reverse=True)))
    return re.compile(
        rf"(?-i:[kKM])\b| ?(?:%|(?:per ?cent|prozent|pour ?cent|por ciento|{names}){END})", re.I
    )


def _with_unit(quantity: Quantity, sentence: str, language: str, question: str) -> Quantity:
    """The quantity, extended over any scale word, percent sign and unit that follow it."""
    if scale := _scale(language).match(sentence, quantity.end):
        word = scale[0].strip()
        size = _SHORT.get(word) or scales(language).get(word.casefold())
        scaled = tuple(value * (size or 0.01) for value in quantity.values)
        if size is None or (size < 100 and word.casefold().removesuffix("s") in question.casefold()):
            quantity = replace(quantity, end=scale.end(), values=(*quantity.values, *scaled))
        elif size >= 1 or quantity.in_words:
            as_asked = word in _SHORT or word.casefold() in question.casefold()
            quantity = replace(
                quantity, end=scale.end(), values=(*scaled, *quantity.values * as_asked), weak=False
            )
    gap = re.compile(f"[{BOLD_END}{BOX_END}]?[ -]?(?:more |fewer )?").match(sentence, quantity.end)
    if gap and (name := unit_pattern(language).match(sentence, gap.end())):
        found = unit_named(name[0], language)
        if found and (not quantity.unit or found.kind == "money"):
            return replace(quantity, end=name.end(), unit=quantity.unit or found)
    return quantity


def _join_compounds(found: list[Quantity], sentence: str, language: str) -> list[Quantity]:
    """Join "2 hours and 30 minutes" into one quantity, and likewise "3 万 5000"."""
    joined: list[Quantity] = []
    for one in found:
        if joined and (last := joined[-1]).values and one.values:
            between = sentence[last.end : one.start]
            if last.unit and one.unit and pattern(language, " ?(?:<and> )?").fullmatch(between):
                part, size = (convert(v, one.unit, last.unit) for v in (one.values[0], 1))
                if part is not None and size is not None and max(part, size) < 1:
                    joined[-1] = replace(last, end=one.end, values=(last.values[0] + part,), smaller=one.unit)
                    continue
            if between == " " and sentence[last.end - 1] in "万亿億만" and one.values[0] < last.values[0]:
                joined[-1] = replace(one, start=last.start, values=(last.values[0] + one.values[0],))
                continue
        joined.append(one)
    return joined


class _Token:
    """A token as text2num expects it."""

    def __init__(self, text: str) -> None:
        self._text = text

    def text(self) -> str:
        return self._text

    def nt_separated(self, previous: object) -> bool:
        return False

    def not_a_number_part(self) -> bool:
        return False


def in_digits(text: str, language: str) -> str:
    """The text with number words as digits, each marked with `SPELT`. The "million" of "2 million" stays."""
    text = (_digits_by_parser if language in LATIN else _digits_by_lookup)(text, language)
    for idiom, digits in _IDIOMS if language == "en" else ():
        text = re.sub(idiom, digits, text, flags=re.I)
    return re.sub(
        rf"(^|\d\W|[^\d\s] ?){START}(?:{_minus(language)}) ?({SPELT}?)(?=\d)", _signed, text, flags=re.I
    )


def _signed(found: re.Match[str]) -> str:
    return f"{found[1]}- {found[2]}" if found[1][:1].isdigit() else f"{found[1]}{found[2]}-"


@cache
def _minus(language: str) -> str:
    from unicode_rbnf import RbnfEngine

    spell = RbnfEngine.for_language(language).format_number
    return f"negative|{re.escape(spell(-7).text.removesuffix(spell(7).text).strip() or 'minus')}"


def _digits_by_parser(text: str, language: str) -> str:
    """Number words as digits, by text2num, for languages in Latin script."""
    from text_to_num import find_numbers

    # "two-thirds" is two words, and "twenty-one" one.
    text = re.sub(rf"(?i)(?<=[a-z])-(?=(?:{_PARTS})s?\b)", " ", text)
    tokens = [*_TOKEN.finditer(text)]
    for found in reversed(find_numbers([_Token(token[0]) for token in tokens], language, 0.0)):
        start, end = tokens[found.start].start(), tokens[found.end - 1].end()
        scale = text[start:end].casefold() in scales(language) and text[:start].rstrip()[-1:].isdigit()
        if not (found.is_ordinal or scale):
            text = f"{text[:start]}{SPELT}{found.value:.15g}{text[end:]}"
    return text


@cache
def scales(language: str) -> dict[str, float]:
    """The words that multiply the number before them, such as "million", with their values."""
    from babel import Locale

    found = {"hundred": 100.0, "bn": 1e9} | {
        word + end: size for word, size in _ENGLISH.items() for end in ("", "s")
    }
    for code in ("en", language):
        for forms in Locale(code).compact_decimal_formats["long"].values():
            for size, form in forms.items():
                if "0" in form.pattern and (word := form.pattern.strip("0 \u00a0").casefold()):
                    found[word] = int(size) / 10 ** (form.pattern.count("0") - 1)
    return found


@cache
def _spellings(language: str) -> tuple[dict[str, int], re.Pattern[str], re.Pattern[str]]:
    from unicode_rbnf import RbnfEngine

    spell, values = RbnfEngine.for_language(language).format_number, dict[str, int]()
    for value in (*range(101), *range(200, 1000, 100)):
        for ruleset, word in spell(value).text_by_ruleset.items():
            if not re.search("days|financial", ruleset):
                values.setdefault(word.casefold(), value)
    for scale in _SCALES:
        word = spell(scale).text.removeprefix(spell(1).text).strip()
        if not re.match("|".join(map(re.escape, values)), word):
            values[word] = scale
    values |= {word: int(size) for word, size in scales(language).items() if not word.isascii()}
    one = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    ending = "(?:입니다|이다|이에요|예요|개|명|살)?" if language == "ko" else ""
    run = rf"(?<!\d )(?<!\d){START}(?:{one})(?: ?(?:{one})){{0,12}}(?={ending}{END})"
    return values, re.compile(one, re.I), re.compile(run, re.I)


def _digits_by_lookup(text: str, language: str) -> str:
    """Number words as digits, by CLDR's spellings, for languages in other scripts."""
    values, one, run = _spellings(language)

    def digits(found: re.Match[str]) -> str:
        if language == "ko" and len(found[0]) == 1:  # more often a particle
            return found[0]
        return f" {SPELT}{_compose(values.get(word.casefold(), 0) for word in one.findall(found[0]))} "

    text = re.sub(
        rf"{SPELT}(\d+) 分之 {SPELT}(\d+)", rf"{SPELT}\2/\1", run.sub(digits, text.replace("百分之", "%"))
    )
    text = re.sub(rf"(?<=\d) [点點] {SPELT}(?=\d )", ".", text)
    return re.sub(" +", " ", re.sub(rf"(?<!\d)% ({SPELT}?[\d.]+)", r" \1%", text))


def _compose(parts: Iterable[int]) -> int:
    """The value of a run of number words. A scale multiplies the smaller parts before it, and the rest add
    up.
    """
    stack: list[int] = []
    for part in parts:
        smaller = 0
        while part >= 100 and str(part).rstrip("0") == "1" and stack and stack[-1] < part:
            smaller += stack.pop()
        stack.append(part * (smaller or 1))
    return sum(stack)


@cache
def _names(language: str) -> dict[str, Unit]:
    from babel import Locale

    names: dict[str, Unit] = {}
    for code in dict.fromkeys((language, "en", "en_GB")):
        patterns = Locale.parse(code)._data["unit_patterns"]
        for width in ("long", "short"):
            for kind, listed in _KNOWN.items():
                for name in listed.split():
                    for form in patterns.get(f"{kind}-{name}", {}).get(width, {}).values():
                        word = normalise(form[3:]).rstrip(".") if form.startswith("{0}") else ""
                        if len(word) > 1 or not word.isascii() or (word and word in _LETTERS):
                            names.setdefault(_key(word), Unit(kind, name))
    names.pop("in", None)
    names |= {_key(word): names[_key(same)] for word, same in _SYNONYMS.items() if _key(same) in names}
    return names | {word: Unit("money", name) for name, listed in _MONEY.items() for word in listed.split()}


def _key(word: str) -> str:
    """A unit's name as it is looked up. Case is kept where it matters, as between Mb and MB."""
    word = word.replace("^{2}", "^2").replace("^{3}", "^3")
    return word if re.fullmatch(r"[A-Za-z]|[kMGT][Bb]|[Mm]W", word) else word.casefold()


@cache
def unit_pattern(language: str) -> re.Pattern[str]:
    """A pattern for the names of units in this language."""
    names = "|".join(map(re.escape, sorted(_names(language), key=len, reverse=True)))
    names = re.sub(r"\\\^(\d)", r"\\^\\{?\1\\}?", names)
    return re.compile(rf"(?:{names})(?:{END}|(?<![a-z\u0400-\u06ff])(?![a-z]))(?!')", re.I)


def unit_named(word: str, language: str) -> Unit | None:
    """The unit with this name in this language or in English, if there is one."""
    return _names(language).get(_key(word))


def unit_in_any_language(word: str) -> Unit | None:
    """The unit with this name, for an answer such as "5 km" that is too short to show its language."""
    word = normalise(word).rstrip(".")
    languages = LATIN if len(word) > 4 else ("en",)  # short names clash: "pies" are feet in Spanish
    return next(filter(None, (unit_named(word, one) for one in (*languages, "ru", "zh", "ja", "ko"))), None)


@cache
def _registry() -> Any:
    from pint import UnitRegistry

    return UnitRegistry()


def convert(value: float, source: Unit, target: Unit) -> float | None:
    """The value in the target unit. None between different kinds of unit, and between currencies."""
    if source == target:
        return value
    if source.kind != target.kind:
        return None
    if source.kind == "money":
        return value / 100 if source.name == "cent" else value * 100 if target.name == "cent" else None
    return float(_registry().Quantity(value, _for_pint(source)).to(_for_pint(target)).magnitude)


def _for_pint(source: Unit) -> str:
    return re.sub(r"^(square|cubic)-", r"\1 ", source.name).replace("-per-", "/").replace("-", "_")
