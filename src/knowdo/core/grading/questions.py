"""What a question says about its answer: the numbers that it gives, and the unit that it asks for."""

import re
from dataclasses import dataclass
from functools import lru_cache

from knowdo.core.grading import numerals, quantities, units
from knowdo.core.grading.languages import LETTER, START, UNSPACED, detect, pattern
from knowdo.core.grading.notation import folded, plain, sentences
from knowdo.core.grading.units import Unit


@dataclass(frozen=True)
class Asked:
    text: str
    language: str | None
    given: frozenset[float]
    posed: frozenset[float]
    """Those of them that are in the sentence that asks."""
    stems: frozenset[str]
    """Of the words in the sentence that asks."""
    topic: frozenset[str]
    """The stems of all its words."""
    things: frozenset[str]
    """The stems of the "apples" in "How many apples", and "money" for "How much"."""
    units: tuple[Unit, ...]
    """Those that it asks for."""
    mentioned: tuple[Unit, ...]


def stems(text: str, language: str) -> list[str]:
    """Rough ones, of the words that carry meaning."""
    own = re.findall(
        rf"{LETTER}{{3,}}|[{UNSPACED}]", pattern(language, "<common>").sub(_if_other_script, text)
    )
    return [folded(word).removesuffix("s")[:4] for word in own]


def _if_other_script(word: re.Match[str]) -> str:
    return word[0] if word[0] >= "\u0400" else " "


@lru_cache(maxsize=1024)
def read(question: str) -> Asked:
    text = plain(question)
    language = detect(text) or "en"
    parts = sentences(numerals.in_digits(text, language))
    found = [one for part in parts for one in quantities.find(part, language)]
    ask = " ".join(part for part in parts if "?" in part) or "".join(parts[-1:])
    wanted, things = [], []
    for word in pattern(language, "<asking> ?").finditer(ask):
        name = units.named(language).match(ask, word.end())
        if name and (unit := units.unit(name[0], language)):
            wanted.append(unit)
        elif "much" in word[0]:
            things.append("money")
        elif len(word[0].strip()) > 4 or not word[0].isascii():  # not "in"
            things += stems(ask[word.end() :], language)[:1]
    bare = re.finditer(rf"{START}{units.named(language).pattern}", text, re.I)
    mentioned = [one.unit for one in found] + [units.unit(name[0], language) for name in bare if name[0][1:]]
    return Asked(
        text,
        detect(text),
        frozenset(value for one in found for value in one.values[:1]),
        frozenset(value for one in quantities.find(ask, language) for value in one.values[:1]),
        frozenset(stems(pattern(language, "<asking>").sub(" ", ask), language)),
        frozenset(stems(text, language)),
        frozenset(things),
        tuple(wanted),
        tuple(dict.fromkeys(filter(None, mentioned))),
    )
