"""Units of measure: their names in each language from CLDR, and their sizes from Pint."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from knowdo.core.grading.languages import END, LATIN
from knowdo.core.grading.notation import plain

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
_ALSO = {
    "kph": "km/h",
    "lbs": "lb",
    "kilo": "kg",
    "kilos": "kg",
    "ml": "mL",
    "celsius": "°C",
    "fahrenheit": "°F",
}
_ALSO |= {
    "千米": "km",
    "公斤": "kg",
    "キロ": "km",
    "个小时": "hour",
    "mins": "min",
    "hrs": "hr",
    "secs": "sec",
}


@dataclass(frozen=True)
class Unit:
    kind: str
    name: str


@cache
def _names(language: str) -> dict[str, Unit]:
    from babel import Locale

    names: dict[str, Unit] = {}
    for code in dict.fromkeys((language, "en", "en_GB")):
        patterns = Locale.parse(code)._data["unit_patterns"]
        for width in ("long", "short"):
            for kind, own in _KNOWN.items():
                for name in own.split():
                    for form in patterns.get(f"{kind}-{name}", {}).get(width, {}).values():
                        word = plain(form[3:]).rstrip(".") if form.startswith("{0}") else ""
                        if len(word) > 1 or not word.isascii() or (word and word in _LETTERS):
                            names.setdefault(_key(word), Unit(kind, name))
    names.pop("in", None)
    names |= {_key(word): names[_key(same)] for word, same in _ALSO.items() if _key(same) in names}
    return names | {word: Unit("money", name) for name, own in _MONEY.items() for word in own.split()}


def _key(word: str) -> str:
    """Case tells Mb from MB, and K from k."""
    word = word.replace("^{2}", "^2").replace("^{3}", "^3")
    return word if re.fullmatch(r"[A-Za-z]|[kMGT][Bb]|[Mm]W", word) else word.casefold()


@cache
def named(language: str) -> re.Pattern[str]:
    """Matches what may be a unit's name; `unit` says which."""
    names = "|".join(map(re.escape, sorted(_names(language), key=len, reverse=True)))
    names = re.sub(r"\\\^(\d)", r"\\^\\{?\1\\}?", names)
    return re.compile(rf"(?:{names})(?:{END}|(?<![a-z\u0400-\u06ff])(?![a-z]))(?!')", re.I)


def unit(word: str, language: str) -> Unit | None:
    return _names(language).get(_key(word))


def unit_in_any_language(word: str) -> Unit | None:
    """For a file's answer such as "5 km", which is too short to show its language."""
    word = plain(word).rstrip(".")
    languages = LATIN if len(word) > 4 else ("en",)  # short names clash: "pies" are feet in Spanish
    return next(filter(None, (unit(word, one) for one in (*languages, "ru", "zh", "ja", "ko"))), None)


@cache
def _registry() -> Any:
    from pint import UnitRegistry

    return UnitRegistry()


def converted(value: float, source: Unit, target: Unit) -> float | None:
    """None between kinds, and between currencies."""
    if source == target:
        return value
    if source.kind != target.kind:
        return None
    if source.kind == "money":
        return value / 100 if source.name == "cent" else value * 100 if target.name == "cent" else None
    return float(_registry().Quantity(value, _for_pint(source)).to(_for_pint(target)).magnitude)


def _for_pint(own: Unit) -> str:
    return re.sub(r"^(square|cubic)-", r"\1 ", own.name).replace("-per-", "/").replace("-", "_")
