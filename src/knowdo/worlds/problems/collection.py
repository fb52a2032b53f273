"""Documents about things that do not exist, so that no model can know their facts. They never change."""

import re
from dataclasses import dataclass
from functools import cache

from knowdo.core.items import Passage
from knowdo.core.seeds import derive
from knowdo.worlds.problems.subjects import KINDS, TAUGHT

_EACH = 12  # things of one kind
_PARTS = (
    ["b", "br", "d", "dr", "f", "g", "k", "l", "m", "n", "p", "r", "s", "t", "th", "v", "z"],
    ["a", "e", "i", "o", "u"],
    ["l", "m", "n", "r", "sk", "th", "v", "x"],
)


@dataclass(frozen=True)
class Fact:
    question: str
    answer: str
    sentence: str
    """That states the answer."""
    passage: Passage


def _name(*path: int | str) -> str:
    return "".join(
        _PARTS[part][derive(*path, at) % len(_PARTS[part])] for at, part in enumerate((0, 1, 0, 1, 2))
    ).title()


def _value(sort: str, *path: int | str) -> str:
    if sort == "P":
        return _name("person", *path)
    return str(1700 + derive(*path) % 300 if sort == "Y" else 100 + derive(*path) % 900)


@cache
def facts(taught: bool) -> tuple[tuple[Fact, ...], ...]:
    """For each family, which is one fact of one kind of thing, that fact of every such thing."""
    families: dict[tuple[str, int], list[Fact]] = {}
    for kind, templates in KINDS[-TAUGHT:] if taught else KINDS[:-TAUGHT]:
        for thing in range(_EACH):
            name, told = f"{_name(kind, thing)} {kind.title()}", []
            for at, (statement, question) in enumerate(templates):
                (sort,) = re.findall(r"\b[YNP]\b", statement)
                value = _value(sort, kind, thing, at)
                told.append((re.sub(rf"\b{sort}\b", value, statement), question, value))
            passage = Passage(name, f"The {name} {'. It '.join(statement for statement, _, _ in told)}.")
            for at, (statement, question, value) in enumerate(told):
                fact = Fact(question.replace("@", f"the {name}"), value, f"The {name} {statement}.", passage)
                families.setdefault((kind, at), []).append(fact)
    return tuple(map(tuple, families.values()))


def passages(taught: bool = False) -> tuple[Passage, ...]:
    return tuple(dict.fromkeys(fact.passage for family in facts(taught) for fact in family))
