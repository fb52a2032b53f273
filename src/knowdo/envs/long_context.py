"""Questions for the length probe: two facts hidden in a text of a given length.

There are three tasks: comparing people, people in rooms, and applying a rule. The padding is copies of the
facts, similar facts or a book. Similar facts never name the item's people or rooms.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from itertools import cycle, islice, product
from typing import Literal

from knowdo.core.items import Recall, TwoFacts
from knowdo.core.model import estimate_tokens
from knowdo.core.seeds import Rng, pick, shuffled

Padding = Literal["duplicate", "similar", "different"]
Position = Literal["start", "middle", "end", "apart"]
Sentence = tuple[str, str]
"""The whitespace before a sentence, and the sentence."""

_BREAK, _LONGEST = "\n\n", 40
LENGTH_TOLERANCE = 70
"""How many tokens a text may be off the length that was asked for."""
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

_FIRST = "Alma Boris Chloe Dario Edith Farid Greta Hugo Ines Jonas Kira Lucas Mabel Nico Opal Pavel Rhea Sam"
_LAST = "Adler Banks Cruz Dunn Evans Frost Grant Hayes Irwin Joyce Knox Lowe Marsh Nash Ortiz Price Quill Roy"
_ROOMS = "library kitchen studio parlour gallery office pantry nursery lounge workshop cellar attic"
_WINGS = "north south east west upper lower front back old new"
_ORDERS = ("taller", "older", "richer", "faster", "heavier", "stronger")
_FEATURES = {
    "floor": ("marble", "wooden", "tiled", "concrete"),
    "ceiling": ("white", "blue", "yellow", "green"),
    "door": ("steel", "glass", "pine", "copper"),
}
_OPPOSITES = (("kind", "cruel"), ("quiet", "loud"), ("neat", "messy"), ("brave", "timid"), ("polite", "rude"))
_TITLES = ("a pilot", "a baker", "a judge", "a singer")
Names = Iterator[str]


def _comparisons_item(rng: Rng, answer: bool, people: Names, rooms: Names) -> TwoFacts:
    order, (top, middle, bottom) = pick(rng, _ORDERS), (next(people) for _ in range(3))
    links = [(top, middle), (middle, bottom)][:: int(rng.choice([1, -1]))]
    wordings = f"Who is {order}, {{0}} or {{1}}?", f"Of {{0}} and {{1}}, whom does the text call {order}?"
    one, two = (f"{more} is {order} than {less}." for more, less in links)
    first, second = (Recall(wordings, *link) for link in links)
    more, less = (top, bottom) if answer else (bottom, top)
    # Both people in the question are above one and below another, so one fact alone does not place them.
    outer = {
        top: f"{next(people)} is {order} than {top}.",
        middle: f"{bottom} is {order} than {next(people)}.",
    }
    decoys = outer[links[0][0]], outer[links[1][0]]
    return TwoFacts(
        (one, two), (first, second), f"{more} is {order} than {less}.", answer, "comparisons", decoys
    )


def _rooms_item(rng: Rng, answer: bool, people: Names, rooms: Names) -> TwoFacts:
    person, room, part = next(people), next(rooms), pick(rng, tuple(_FEATURES))
    elsewhere = next(rooms)
    real, other = shuffled(rng, _FEATURES[part])[:2]
    where = f"Is {person} in the {{0}} or the {{1}}?", f"Where was {person} placed: the {{0}}, or the {{1}}?"
    what = f"Is the {part} of the {room} {{0}} or {{1}}?", f"Has the {room} a {{0}} or a {{1}} {part}?"
    return TwoFacts(
        (f"{person} is in the {room}.", f"The {room} has a {real} {part}."),
        (Recall(where, room, elsewhere), Recall(what, real, other)),
        f"{person} is in a room with a {real if answer else other} {part}.",
        answer,
        "rooms",
        ("", f"The {elsewhere} has a {other} {part}."),
    )


def _rules_item(rng: Rng, answer: bool, people: Names, rooms: Names) -> TwoFacts:
    person, title = next(people), pick(rng, _TITLES)
    traits = [shuffled(rng, _OPPOSITES[at]) for at in rng.choice(len(_OPPOSITES), 2, replace=False)]
    missed = None if answer else int(rng.integers(2))
    one, two = (trait[at == missed] for at, trait in enumerate(traits))
    wordings = f"Is {person} {{0}} or {{1}}?", f"Which word describes {person}: {{0}}, or {{1}}?"
    return TwoFacts(
        (f"{person} is {traits[0][0]}.", f"{person} is {traits[1][0]}."),
        (Recall(wordings, traits[0][0], traits[0][1]), Recall(wordings, traits[1][0], traits[1][1])),
        f"By the rule that whoever is both {one} and {two} is {title}, {person} must be {title}.",
        answer,
        "rules",
    )


TASKS: dict[str, Callable[[Rng, bool, Names, Names], TwoFacts]] = {
    "comparisons": _comparisons_item,
    "rooms": _rooms_item,
    "rules": _rules_item,
}


def make_item(task: str, answer: bool, rng: Rng) -> tuple[TwoFacts, Sequence[str]]:
    """A question of this task with this answer, and other facts of the same kind to pad it with."""
    people = iter(shuffled(rng, tuple(map(" ".join, product(_FIRST.split(), _LAST.split())))))
    rooms = iter(shuffled(rng, tuple(map(" ".join, product(_WINGS.split(), _ROOMS.split())))))
    own, rest = TASKS[task](rng, answer, people, rooms), cycle(rooms)
    others = [TASKS[task](rng, True, people, rest) for _ in range(56)]
    return own, [fact for other in others for fact in other.facts]


@cache
def builtin_book() -> str:
    """The built-in padding text."""
    return files(__package__).joinpath("book.txt").read_text(encoding="utf-8")


@lru_cache(maxsize=2)
def _sentences(book: str) -> tuple[Sentence, ...]:
    """A book's sentences. A long one is split, so that a length can be met closely."""
    found: list[Sentence] = []
    for paragraph in re.split(r"\n\s*\n", book):
        whole = re.split(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])", paragraph)
        parts = [part for sentence in whole for part in _split_long(" ".join(sentence.split()))]
        found += [(" " if at else _BREAK, part) for at, part in enumerate(parts)]
    return tuple(found)


def _split_long(sentence: str) -> list[str]:
    if estimate_tokens(sentence) <= _LONGEST:
        return [sentence] if sentence else []
    middle = len(sentence) // 2
    cut = max(sentence.rfind(" ", middle // 2, middle + 1), 0) or middle
    return [*_split_long(sentence[:cut]), *_split_long(sentence[cut:].lstrip())]


def _paragraph(fact: str, rng: Rng, decoy: str = "") -> list[Sentence]:
    """A fact and its decoy, followed by filler sentences."""
    first, *rest = *shuffled(rng, (fact, decoy) if decoy else (fact,)), *shuffled(rng, _FILLERS)[:7]
    return [(_BREAK, first), *((" ", sentence) for sentence in rest)]


def unpadded_tokens(item: TwoFacts) -> int:
    """The estimated tokens of the item's text and question without any padding."""
    return estimate_tokens(" ".join([*item.facts, *item.decoys, item.question, *_FILLERS]))


def _take(source: Iterator[Sentence], tokens: float) -> list[Sentence]:
    """The next sentences, until they come to about this many tokens."""
    taken: list[Sentence] = []
    while tokens > 5:
        taken.append(next(source))
        tokens -= max(estimate_tokens(taken[-1][1]), 1) + taken[-1][0].count("\n")
    return taken


def _join(parts: Iterable[Sentence]) -> str:
    """The sentences as one text."""
    return "".join(space + sentence for space, sentence in parts).lstrip()


def padded_text(
    item: TwoFacts, others: Sequence[str], book: str, how: tuple[Padding, Position], tokens: int, rng: Rng
) -> str:
    """The item's facts in a text that, with the question, has about `tokens` tokens.

    Given equal random streams, a longer text contains all the padding of a shorter one.
    """
    padding, position = how
    first, second = (
        _paragraph(fact, rng, decoy) for fact, decoy in zip(item.facts, item.decoys, strict=True)
    )
    cuts = {"start": (0, 0), "middle": (0.5, 0.5), "end": (1, 1), "apart": sorted(rng.random(2))}[position]
    room = tokens - estimate_tokens(_join([*first, *second, (_BREAK, item.question)]))
    if padding == "duplicate":
        return _join([*first, *second, *_take(cycle([*first, *second]), room)])
    if padding == "similar":
        source: Iterator[Sentence] = (one for fact in cycle(others) for one in _paragraph(fact, rng))
    else:
        source = islice(cycle(whole := _sentences(book)), int(rng.integers(len(whole))), None)
    pad = _take(source, room)
    # Another item's paragraph is not split, or its later sentences would seem to be about the fact.
    boundaries = [at for at, one in enumerate(pad) if padding == "different" or one[0] == _BREAK] + [len(pad)]
    early, late = (min(boundaries, key=lambda at: abs(at - cut * len(pad))) for cut in cuts)
    parts = (pad[:early], first, pad[early:late], second, pad[late:])
    return _BREAK.join(_join(part) for part in parts if part)
