"""Numbers in words, as digits: by text2num where it knows the language, and else by CLDR's spellings."""

import re
from collections.abc import Iterable
from functools import cache

from knowdo.core.grading.languages import END, LATIN, START
from knowdo.core.grading.notation import SPELT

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


class _Token:
    """What text2num asks of a token."""

    def __init__(self, text: str) -> None:
        self._text = text

    def text(self) -> str:
        return self._text

    def nt_separated(self, previous: object) -> bool:
        return False

    def not_a_number_part(self) -> bool:
        return False


def in_digits(text: str, language: str) -> str:
    """Each number that was in words is marked with `SPELT`. The scale of "2 million" stays a word."""
    text = (_parsed if language in LATIN else _looked_up)(text, language)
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

    spelt = RbnfEngine.for_language(language).format_number
    return f"negative|{re.escape(spelt(-7).text.removesuffix(spelt(7).text).strip() or 'minus')}"


def _parsed(text: str, language: str) -> str:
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
    """The words that multiply the number before them."""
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

    spelt, values = RbnfEngine.for_language(language).format_number, dict[str, int]()
    for value in (*range(101), *range(200, 1000, 100)):
        for ruleset, word in spelt(value).text_by_ruleset.items():
            if not re.search("days|financial", ruleset):
                values.setdefault(word.casefold(), value)
    for scale in _SCALES:
        word = spelt(scale).text.removeprefix(spelt(1).text).strip()
        if not re.match("|".join(map(re.escape, values)), word):
            values[word] = scale
    values |= {word: int(size) for word, size in scales(language).items() if not word.isascii()}
    one = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    ending = "(?:입니다|이다|이에요|예요|개|명|살)?" if language == "ko" else ""
    run = rf"(?<!\d )(?<!\d){START}(?:{one})(?: ?(?:{one})){{0,12}}(?={ending}{END})"
    return values, re.compile(one, re.I), re.compile(run, re.I)


def _looked_up(text: str, language: str) -> str:
    values, one, run = _spellings(language)

    def digits(found: re.Match[str]) -> str:
        if language == "ko" and len(found[0]) == 1:  # more often a particle
            return found[0]
        return f" {SPELT}{_composed(values.get(word.casefold(), 0) for word in one.findall(found[0]))} "

    text = re.sub(
        rf"{SPELT}(\d+) 分之 {SPELT}(\d+)", rf"{SPELT}\2/\1", run.sub(digits, text.replace("百分之", "%"))
    )
    text = re.sub(rf"(?<=\d) [点點] {SPELT}(?=\d )", ".", text)
    return re.sub(" +", " ", re.sub(rf"(?<!\d)% ({SPELT}?[\d.]+)", r" \1%", text))


def _composed(parts: Iterable[int]) -> int:
    """A scale multiplies the smaller parts before it, and the rest are added."""
    stack: list[int] = []
    for part in parts:
        smaller = 0
        while part >= 100 and str(part).rstrip("0") == "1" and stack and stack[-1] < part:
            smaller += stack.pop()
        stack.append(part * (smaller or 1))
    return sum(stack)
