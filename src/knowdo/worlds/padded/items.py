"""The three tasks. An item and those that lend it padding name no person or room in common."""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, product

from knowdo.core.items import Recall, TwoFacts
from knowdo.core.seeds import Rng, pick, shuffled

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


def _compared(rng: Rng, answer: bool, people: Names, rooms: Names) -> TwoFacts:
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


def _in_rooms(rng: Rng, answer: bool, people: Names, rooms: Names) -> TwoFacts:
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


def _by_rule(rng: Rng, answer: bool, people: Names, rooms: Names) -> TwoFacts:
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
    "comparisons": _compared,
    "rooms": _in_rooms,
    "rules": _by_rule,
}


def item(task: str, answer: bool, rng: Rng) -> tuple[TwoFacts, Sequence[str]]:
    """An item, and facts of other items of its task."""
    people = iter(shuffled(rng, tuple(map(" ".join, product(_FIRST.split(), _LAST.split())))))
    rooms = iter(shuffled(rng, tuple(map(" ".join, product(_WINGS.split(), _ROOMS.split())))))
    own, rest = TASKS[task](rng, answer, people, rooms), cycle(rooms)
    others = [TASKS[task](rng, True, people, rest) for _ in range(56)]
    return own, [fact for other in others for fact in other.facts]
