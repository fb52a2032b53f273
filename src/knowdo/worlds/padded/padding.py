"""Two facts inside a text of a given length."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from itertools import cycle, islice
from typing import Literal

from knowdo.core.calls import estimate_tokens
from knowdo.core.items import TwoFacts
from knowdo.core.seeds import Rng, shuffled

Padding = Literal["duplicate", "similar", "different"]
Position = Literal["start", "middle", "end", "apart"]
Sentence = tuple[str, str]
"""With the space that goes before it."""

_BREAK, _LONGEST = "\n\n", 40
LEEWAY = 70
"""The tokens by which a length may be missed."""
_FILLERS = (
    "This has been so for quite some time.",
    "Those who know the matter have never doubted it.",
    "It comes up now and then in conversation.",
    "Nobody finds it surprising any more.",
    "It was noted down once, and the note still stands.",
    "Visitors are told of it sooner or later.",
    "There is little to add on the subject.",
    "It is a plain fact, and is treated as one.",
    "No one has seen a reason to dispute it.",
    "The point is easy enough to check.",
    "It is mentioned here for the sake of the record.",
    "Anyone who asked would hear the same.",
    "Life goes on around it much as usual.",
    "Some give it more thought than others do.",
)


@cache
def own_book() -> str:
    return files(__package__).joinpath("book.txt").read_text(encoding="utf-8")


@lru_cache(maxsize=2)
def sentences(book: str) -> tuple[Sentence, ...]:
    """A long sentence comes in parts, so that a length can be met."""
    found: list[Sentence] = []
    for paragraph in re.split(r"\n\s*\n", book):
        whole = re.split(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])", paragraph)
        parts = [part for sentence in whole for part in _short(" ".join(sentence.split()))]
        found += [(" " if at else _BREAK, part) for at, part in enumerate(parts)]
    return tuple(found)


def _short(sentence: str) -> list[str]:
    if estimate_tokens(sentence) <= _LONGEST:
        return [sentence] if sentence else []
    middle = len(sentence) // 2
    cut = max(sentence.rfind(" ", middle // 2, middle + 1), 0) or middle
    return [*_short(sentence[:cut]), *_short(sentence[cut:].lstrip())]


def _paragraph(fact: str, rng: Rng, decoy: str = "") -> list[Sentence]:
    first, *rest = *shuffled(rng, (fact, decoy) if decoy else (fact,)), *shuffled(rng, _FILLERS)[:7]
    return [(_BREAK, first), *((" ", sentence) for sentence in rest)]


def shortest(item: TwoFacts) -> int:
    """About the tokens of its text and question with no padding."""
    return estimate_tokens(" ".join([*item.facts, *item.decoys, item.question, *_FILLERS]))


def _taken(source: Iterator[Sentence], tokens: float) -> list[Sentence]:
    taken: list[Sentence] = []
    while tokens > 5:
        taken.append(next(source))
        tokens -= max(estimate_tokens(taken[-1][1]), 1) + taken[-1][0].count("\n")
    return taken


def joined(parts: Iterable[Sentence]) -> str:
    return "".join(space + sentence for space, sentence in parts).lstrip()


def padded(
    item: TwoFacts, others: Sequence[str], book: str, how: tuple[Padding, Position], tokens: int, rng: Rng
) -> str:
    """With the question, about so many tokens. Given equal streams, a longer text adds to a shorter one."""
    padding, position = how
    first, second = (
        _paragraph(fact, rng, decoy) for fact, decoy in zip(item.facts, item.decoys, strict=True)
    )
    cuts = {"start": (0, 0), "middle": (0.5, 0.5), "end": (1, 1), "apart": sorted(rng.random(2))}[position]
    room = tokens - estimate_tokens(joined([*first, *second, (_BREAK, item.question)]))
    if padding == "duplicate":
        return joined([*first, *second, *_taken(cycle([*first, *second]), room)])
    if padding == "similar":
        source: Iterator[Sentence] = (one for fact in cycle(others) for one in _paragraph(fact, rng))
    else:
        source = islice(cycle(whole := sentences(book)), int(rng.integers(len(whole))), None)
    pad = _taken(source, room)
    # Another item's paragraph is not split, or its later sentences would seem to be about the fact.
    joints = [at for at, one in enumerate(pad) if padding == "different" or one[0] == _BREAK] + [len(pad)]
    early, late = (min(joints, key=lambda at: abs(at - cut * len(pad))) for cut in cuts)
    parts = (pad[:early], first, pad[early:late], second, pad[late:])
    return _BREAK.join(joined(part) for part in parts if part)
