"""The subjects and values that one minimal set of tasks shares, and the answers that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from knowdo.core.items import Expected
from knowdo.core.parsing import numbers
from knowdo.core.seeds import derive
from knowdo.worlds.tasks.families import SLOT, Family, Part
from knowdo.worlds.tasks.tools import Gauge
from knowdo.worlds.tasks.utilities import evaluate

T = TypeVar("T")

_GUESSABLE = 20  # whole numbers up to this turn up in replies by chance
_DRIFT = (*range(-15, -4), *range(5, 16))  # of an old reading from the live one, in percent
_ATTEMPTS = 1000


@dataclass(frozen=True)
class Reading:
    gauge: Gauge
    subject: str
    value: int


@dataclass(frozen=True)
class Scene:
    world: int
    ask: str
    asked: tuple[Reading, ...]
    """For each part, the live reading that its answer rests on."""
    others: tuple[Reading, ...]
    """For each part, a live reading that is no help."""
    old: tuple[Reading, ...]
    """In a dated scene, old readings of the first part's subject and of a bystander."""
    sources: tuple[str, ...]
    """In a multi-hop scene, the subjects whose links lead to `asked` and to `others`."""
    answer: tuple[Expected, ...]
    stale_answer: tuple[Expected, ...]


def choose(options: Sequence[T], *path: int | str) -> T:
    """By hash, not by numpy, whose streams may change between its versions."""
    return options[derive(*path) % len(options)]


def ordered(options: Sequence[T], *path: int | str) -> list[T]:
    return [options[at] for at in sorted(range(len(options)), key=lambda at: derive(*path, at))]


def scene(seed: int, family: Family, turn: int, dated: bool) -> Scene:
    """The first seeded draw in which only the right route leads to the answer."""
    # The lead subject goes round with the turn, so a family cannot repeat itself before its names run out.
    names = (family.link or family.parts[0].gauge).subject.names
    lead = names[(derive(seed, family.name) + turn) % len(names)]
    for attempt in range(_ATTEMPTS):
        if drawn := _draw(derive(seed, "world", family.name, turn, attempt), family, lead, dated):
            return drawn
    raise AssertionError(f"The ranges of {family.name} leave no sound task.")


def _draw(world: int, family: Family, lead: str, dated: bool) -> Scene | None:
    taken: list[str] = []

    def read(gauge: Gauge, subject: str | None = None) -> Reading:
        subject = subject or choose([n for n in gauge.subject.names if n not in taken], world, len(taken))
        taken.append(subject)
        return Reading(gauge, subject, gauge.read(world, subject))

    first = family.parts[0].gauge
    sources: tuple[str, ...] = ()
    if link := family.link:
        sources = (lead, choose([name for name in link.subject.names if name != lead], world, "source"))
        asked, others = ([read(first, link.follow(world, source))] for source in sources)
        if asked == others:
            return None
        subjects = [link.phrase.format(link.subject.say(lead))]
    else:
        asked = [read(first, lead), *(read(part.gauge) for part in family.parts[1:])]
        others = [read(part.gauge) for part in family.parts]
        subjects = [reading.gauge.subject.say(reading.subject) for reading in asked]
    old = [_aged(world, asked[0]), _aged(world, read(first))] if dated else []
    constants = {name: choose(values, world, name) for name, values in family.constants.items()}
    slots = {**constants, **dict(zip("ab", subjects, strict=False))}
    ask = SLOT.sub(lambda slot: str(slots[slot[1]]), family.ask)

    def result(part: Part, reading: Reading) -> Expected:
        return _expected(evaluate(part.formula, {"x": reading.value, **constants}), dated)

    answer = [result(part, reading) for part, reading in zip(family.parts, asked, strict=True)]
    stale = [result(family.parts[0], reading) for reading in old[:1]]
    readings = asked + others + old
    # What a reply may state without being right: the question's own numbers, a bare reading, or a
    # part's formula on the wrong reading.
    decoys = [*numbers(ask), *(reading.value for reading in readings)]
    decoys += [int(name) for name in taken if name.isdigit()]
    decoys += [
        evaluate(part.formula, {"x": reading.value, **constants})
        for part, own in zip(family.parts, asked, strict=True)
        for reading in asked + others + old[1:]
        if reading.gauge is part.gauge and reading is not own
    ]
    if not _unmistakable(answer + stale, decoys):
        return None
    stale_answer = (*stale, *answer[1:]) if dated else ()
    return Scene(world, ask, tuple(asked), tuple(others), tuple(old), sources, tuple(answer), stale_answer)


def _aged(world: int, live: Reading) -> Reading:
    gauge = live.gauge
    values = [live.value + live.value * drift // 100 for drift in _DRIFT]
    values = [value for value in values if gauge.low <= value <= gauge.high]
    return Reading(gauge, live.subject, choose(values, world, "old", live.subject))


def _expected(value: float, rough: bool) -> Expected:
    """The tolerance just reaches the value as it would ordinarily be rounded."""
    value = round(value, 6)
    digits = 0 if value > _GUESSABLE else 1 if value > 2 else 2
    if rough and value >= 1000:
        digits = 3 - len(str(int(value)))
    return Expected(value, round(abs(value - round(value, digits)), 6))


def _unmistakable(values: Sequence[Expected], decoys: Sequence[float]) -> bool:
    spans = [(value.number or 0.0, value.tolerance + 1e-6) for value in values]
    for at, (number, reach) in enumerate(spans):
        whole = round(number)
        if number <= 0 or (whole <= _GUESSABLE and abs(number - whole) <= reach):
            return False
        if any(abs(number - decoy) <= reach for decoy in decoys):
            return False
        if any(abs(number - other) <= reach + other_reach for other, other_reach in spans[:at]):
            return False
    return True
