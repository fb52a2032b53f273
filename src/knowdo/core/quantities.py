"""The number that a sentence gives as its result."""

import re

from knowdo.core.answers import NUMBER_WORD, SMALL_NUMBERS

_SCALES = {"%": 0.01, "percent": 0.01, "k": 1e3, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_NUMBER = re.compile(
    r"(?<![\w.^])(?P<sign>(?<![)%])-)?(?P<money>[$\u20ac\u00a3])?"
    r"(?P<whole>\d{1,9} (?=\d{1,9}/[1-9]))?"
    r"(?P<top>\d{1,3}(?:,\d{3}){1,9}(?!\d)(?:\.\d{1,15})?|\d{1,30}(?:\.\d{1,15})?|\.\d{1,15})(?!\d)"
    r"(?:/(?P<bottom>[1-9]\d{0,8}))?"
    r"(?:(?:e| ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^\{?)(?P<power>[-+]?\d\d?)(?!\d))?"
    rf"(?: ?(?P<scale>%|(?:{'|'.join(list(_SCALES)[1:])})\b))?",
    re.I,
)
_NO_NUMBER = re.compile(r"\\(?:sqrt|pi|frac)|[\u221a\u03c0]|\d(?<!10)\^[{\d]|\d:\d\d|\d{4}-\d\d-\d\d")
_HEDGE = re.compile(r"\d[^\d.;]{0,24}\bor\W{1,3}\d|\bbetween\W{1,3}\d|\A\W*\d+ ?(?:-|to) ?\d", re.I)
_ASIDE = re.compile(r"\b(?:after|in|over|within|from|per|on|at|the|all|every|each|(for))\W{1,2}\Z", re.I)


def has_number(text: str) -> bool:
    return bool(_NUMBER.search(text))


def alone(text: str) -> float | None:
    """The number that the text consists of."""
    return _values(found)[0] if (found := _NUMBER.fullmatch(text.strip(" $"))) else None


def readings(sentence: str, first: bool) -> list[float]:
    """Its `first` or last number that is no aside, and what else that could mean: 25% is 25 or 0.25.

    There is none in a hedge, a time, a date or an expression such as a root.
    """
    bare = re.sub(r"\([^()]*\)", "", sentence)
    result = (bare if has_number(bare) else sentence).rpartition("=")[2]
    bold = [part for part in re.findall(r"\*\*([^*]+)\*\*", result) if has_number(part)]
    if _HEDGE.search(result) or _NO_NUMBER.search(text := " ".join(bold) or result):
        return []
    if not has_number(text):
        text = NUMBER_WORD.sub(_in_digits, text.lower())
    found = [*_NUMBER.finditer(text)]
    main = [number for number in found if not _is_aside(number)] or found
    return _values(main[0 if first else -1]) if main else []


def _in_digits(word: re.Match[str]) -> str:
    return f"{SMALL_NUMBERS[word[1]]:g}" if word[1].isascii() else word[1]


def _is_aside(number: re.Match[str]) -> bool:
    """As in "after 3 days" or "the 4 shirts", but not "for $18"."""
    word = _ASIDE.search(number.string[max(number.start() - 10, 0) : number.start()])
    return bool(word and not (word[1] and number["money"]))


def _values(number: re.Match[str]) -> list[float]:
    value = int(number["whole"] or 0) + float(number["top"].replace(",", "")) / int(number["bottom"] or 1)
    value *= 10.0 ** int(number["power"] or 0) * (-1 if number["sign"] else 1)
    scale = _SCALES.get((number["scale"] or "").lower(), 1.0)
    return [value * scale, value] if scale > 1 else [value, value * scale]
