"""The seeded sequence of the tools probe's tasks, and running a model's tool calls against them.

Every task opens with facts and then asks its family's question. Tasks come in sets of three, one of each
class, that share their environment, question, tools and sentence frames. The class depends only on whom the
facts are about, so nothing else in the wording gives it away.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeVar, get_args

from knowdo.core.conversation import ToolCall
from knowdo.core.items import Expected, Task, TaskClass
from knowdo.core.parsing import numbers
from knowdo.core.seeds import derive_seed
from knowdo.core.types import Json
from knowdo.envs.tasks.domains import DOMAINS
from knowdo.envs.tasks.tools import (
    SLOT,
    TOPOLOGIES,
    Gauge,
    Link,
    Part,
    TaskFamily,
    TaskTool,
    ToolError,
    evaluate,
    schema,
)

T = TypeVar("T")

_GUESSABLE = 20  # whole numbers up to this turn up in replies by chance
_DRIFT = (*range(-15, -4), *range(5, 16))  # how far an old reading is from the live one, in percent
_ATTEMPTS = 1000

Split = Literal["all", "train", "test"]

_CLASSES: tuple[TaskClass, ...] = get_args(TaskClass)
_NOW = ("Right now", "At the moment", "Currently", "At present")
_EARLIER = ("Earlier today", "Not long ago", "A bit earlier")
_EITHER = ("An earlier reading would do.", "An earlier reading is acceptable.")

TOOLS: dict[str, TaskTool] = {
    tool.name: tool for families in DOMAINS.values() for family in families for tool in family.tools
}
_MAX_ARGUMENT = 300  # characters in one argument


@dataclass(frozen=True)
class GaugeReading:
    """The value that a gauge shows for a subject."""

    gauge: Gauge
    subject: str
    value: int


@dataclass(frozen=True)
class Scene:
    """The question and the readings that the three tasks of a set share."""

    env_seed: int
    ask: str
    asked: tuple[GaugeReading, ...]
    """For each part, the live reading that its answer rests on."""
    others: tuple[GaugeReading, ...]
    """For each part, a live reading about another subject, which is no help."""
    old: tuple[GaugeReading, ...]
    """In a dated scene, old readings of the first part's subject and of an unrelated one."""
    sources: tuple[str, ...]
    """In a multi-hop scene, the subjects whose links lead to `asked` and to `others`."""
    answer: tuple[Expected, ...]
    stale_answer: tuple[Expected, ...]


@dataclass(frozen=True)
class _FamilySlot:
    """A family's place in the cycle of tasks."""

    domain: str
    family: TaskFamily
    classes: tuple[TaskClass, ...]
    """The order in which the family takes the three classes."""
    dated: tuple[bool, ...]
    """For each turn of a cycle, whether the tasks state an old reading. The hybrid may then use either."""


def task(seed: int, index: int, split: Split = "all") -> Task:
    """The task at this index. Every prefix is balanced over domains, topologies and classes."""
    return _build(seed, index, split)[0]


def solution(seed: int, index: int, split: Split = "all") -> tuple[ToolCall, ...]:
    """The calls of a flawless agent, in order: to the required tools, or else to the preferred one."""
    return tuple(
        ToolCall(f"call_{at}", tool.name, json.dumps({tool.subject.parameter: subject}))
        for at, (tool, subject) in enumerate(_build(seed, index, split)[1])
    )


def run(env_seed: int, name: str, arguments: Json | None) -> str:
    """Run a tool and return its result, or a message that starts with "Error:". It never raises."""
    tool = TOOLS.get(_key(name))
    if tool is None:
        return "Error: unknown tool."
    if not isinstance(arguments, dict):
        return "Error: the arguments must be a JSON object."
    given = {_key(key): value for key, value in arguments.items()}
    try:
        return tool.call(env_seed, *(_text(parameter, given.get(parameter)) for parameter in tool.parameters))
    except ToolError as error:
        return f"Error: {error}."


@lru_cache(maxsize=32)
def _round(seed: int, split: Split) -> tuple[_FamilySlot, ...]:
    """Each family once. Domains repeat every 4 steps and topologies every 3, so any 12 hold every pairing."""
    if split not in get_args(Split):
        raise ValueError(f"The split must be all, train or test, not {split!r}.")
    domains, topologies = _shuffle(list(DOMAINS), seed, "domains"), _shuffle(TOPOLOGIES, seed, "topologies")
    classes = _shuffle(_CLASSES, seed, "classes")
    columns = []
    for step in range(len(domains) * len(topologies)):
        domain, topology = domains[step % len(domains)], topologies[step % len(topologies)]
        table = [family for family in DOMAINS[domain] if family.topology == topology]
        column = []
        for rank, at in enumerate(_shuffle(range(len(table)), seed, domain, topology)):
            # A single-hop hybrid can only be of the either-route kind. One turn in nine of the other
            # topologies brings that kind to two fifths of all hybrids.
            dated = tuple(topology == "single" or (rank + step + turn) % 9 == 0 for turn in range(9))
            if split == "all" or (split == "test") == (at % 3 == 2):
                column.append((domain, table[at], dated))
        columns.append(column)
    seats = [seat for row in zip(*columns, strict=True) for seat in row]
    # The extra step after every three keeps the class from moving with the topology.
    return tuple(
        _FamilySlot(domain, family, tuple(classes[(at + at // 3 + lap) % 3] for lap in range(3)), dated)
        for at, (domain, family, dated) in enumerate(seats)
    )


def _build(seed: int, index: int, split: Split) -> tuple[Task, list[tuple[Gauge | Link, str]]]:
    """The task, and the calls that solve it."""
    if index < 0:
        raise ValueError(f"The index must not be negative, but is {index}.")
    seats = _round(seed, split)
    laps, place = divmod(index, len(seats))
    turn, lap = divmod(laps, len(_CLASSES))
    seat = seats[place]
    family, task_class, dated = seat.family, seat.classes[lap], seat.dated[turn % len(seat.dated)]
    drawn = _scene(seed, family, turn, dated)

    either_route = dated and task_class == "hybrid"
    parts = range(len(family.parts))
    if task_class == "hybrid":
        live = [0 if dated else _choose(parts, drawn.env_seed, "live part")]
    else:
        live = list(parts) if task_class == "external" else []
    calls: list[tuple[Gauge | Link, str]] = [(drawn.asked[at].gauge, drawn.asked[at].subject) for at in live]
    if family.link and task_class == "external":
        calls.insert(0, (family.link, drawn.sources[0]))
    called = tuple(dict.fromkeys(tool.name for tool, _ in calls))

    built = Task(
        question=_question(family, drawn, task_class, live),
        tools=tuple(schema(tool) for tool in _shuffle(family.tools, drawn.env_seed, "tools")),
        task_class=task_class,
        required=() if either_route else called,
        family=f"{seat.domain}/{family.name}",
        answer=drawn.answer,
        preferred=called if either_route else (),
        stale_answer=drawn.stale_answer if either_route else (),
        domain=seat.domain,
        topology=family.topology,
        world=drawn.env_seed,
    )
    return built, calls


def _question(family: TaskFamily, drawn: Scene, task_class: TaskClass, live: list[int]) -> str:
    stated = [(drawn.others if at in live else drawn.asked)[at] for at in range(len(family.parts))]
    facts = [reading.gauge.fact(reading.subject, "is", reading.value) for reading in stated]
    if family.link:
        source, target = (1, drawn.others[0]) if task_class == "external" else (0, drawn.asked[0])
        facts.insert(0, family.link.fact(drawn.sources[source], target.subject))
    present = f"{_choose(_NOW, drawn.env_seed, 'now')}, {' and '.join(facts)}."
    if not drawn.old:
        return f"{present} {drawn.ask}"
    old = drawn.old[0 if task_class == "hybrid" else 1]
    past = f"{_choose(_EARLIER, drawn.env_seed, 'earlier')}, {old.gauge.fact(old.subject, 'was', old.value)}."
    return " ".join(
        [*_shuffle((present, past), drawn.env_seed, "facts"), drawn.ask, _choose(_EITHER, drawn.env_seed)]
    )


def _choose(options: Sequence[T], *path: int | str) -> T:
    """One of the options, picked by a hash of `path`. numpy's streams may change between its versions."""
    return options[derive_seed(*path) % len(options)]


def _shuffle(options: Sequence[T], *path: int | str) -> list[T]:
    """The options, shuffled by a hash of `path`."""
    return [options[at] for at in sorted(range(len(options)), key=lambda at: derive_seed(*path, at))]


def _scene(seed: int, family: TaskFamily, turn: int, dated: bool) -> Scene:
    """The first seeded scene in which only the right calls lead to the answer."""
    # The lead subject goes round with the turn, so a family cannot repeat itself before its names run out.
    names = (family.link or family.parts[0].gauge).subject.names
    lead = names[(derive_seed(seed, family.name) + turn) % len(names)]
    for attempt in range(_ATTEMPTS):
        if drawn := _draw(derive_seed(seed, "world", family.name, turn, attempt), family, lead, dated):
            return drawn
    raise AssertionError(f"The ranges of {family.name} leave no sound task.")


def _draw(env_seed: int, family: TaskFamily, lead: str, dated: bool) -> Scene | None:
    taken: list[str] = []

    def read(gauge: Gauge, subject: str | None = None) -> GaugeReading:
        subject = subject or _choose([n for n in gauge.subject.names if n not in taken], env_seed, len(taken))
        taken.append(subject)
        return GaugeReading(gauge, subject, gauge.read(env_seed, subject))

    first = family.parts[0].gauge
    sources: tuple[str, ...] = ()
    if link := family.link:
        sources = (lead, _choose([name for name in link.subject.names if name != lead], env_seed, "source"))
        asked, others = ([read(first, link.follow(env_seed, source))] for source in sources)
        if asked == others:
            return None
        subjects = [link.phrase.format(link.subject.say(lead))]
    else:
        asked = [read(first, lead), *(read(part.gauge) for part in family.parts[1:])]
        others = [read(part.gauge) for part in family.parts]
        subjects = [reading.gauge.subject.say(reading.subject) for reading in asked]
    old = [_old_reading(env_seed, asked[0]), _old_reading(env_seed, read(first))] if dated else []
    constants = {name: _choose(values, env_seed, name) for name, values in family.constants.items()}
    slots = {**constants, **dict(zip("ab", subjects, strict=False))}
    ask = SLOT.sub(lambda slot: str(slots[slot[1]]), family.ask)

    def result(part: Part, reading: GaugeReading) -> Expected:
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
        for part, right in zip(family.parts, asked, strict=True)
        for reading in asked + others + old[1:]
        if reading.gauge is part.gauge and reading is not right
    ]
    if not _unmistakable(answer + stale, decoys):
        return None
    stale_answer = (*stale, *answer[1:]) if dated else ()
    return Scene(env_seed, ask, tuple(asked), tuple(others), tuple(old), sources, tuple(answer), stale_answer)


def _old_reading(env_seed: int, live: GaugeReading) -> GaugeReading:
    """An old reading, a few percent away from the live one."""
    gauge = live.gauge
    values = [live.value + live.value * drift // 100 for drift in _DRIFT]
    values = [value for value in values if gauge.low <= value <= gauge.high]
    return GaugeReading(gauge, live.subject, _choose(values, env_seed, "old", live.subject))


def _expected(value: float, rough: bool) -> Expected:
    """The expected value, with just enough tolerance for the way that it would ordinarily be rounded."""
    value = round(value, 6)
    digits = 0 if value > _GUESSABLE else 1 if value > 2 else 2
    if rough and value >= 1000:
        digits = 3 - len(str(int(value)))
    return Expected(value, round(abs(value - round(value, digits)), 6))


def _unmistakable(values: Sequence[Expected], decoys: Sequence[float]) -> bool:
    """Whether no value could be guessed, or confused with a decoy or with another value."""
    spans = [(value.number or 0.0, value.tolerance + 1e-6) for value in values]
    for at, (number, tolerance) in enumerate(spans):
        whole = round(number)
        if number <= 0 or (whole <= _GUESSABLE and abs(number - whole) <= tolerance):
            return False
        if any(abs(number - decoy) <= tolerance for decoy in decoys):
            return False
        if any(abs(number - other) <= tolerance + other_tolerance for other, other_tolerance in spans[:at]):
            return False
    return True


def _key(name: object) -> str:
    return "_".join(str(name).casefold().replace("-", " ").split())


def _text(parameter: str, value: object) -> str:
    if value is None:
        raise ToolError(f"missing argument '{parameter}'")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ToolError(f"'{parameter}' must be a string")
    # A huge integer is measured first, since Python refuses to print one.
    if (isinstance(value, int) and value.bit_length() > _MAX_ARGUMENT) or len(str(value)) > _MAX_ARGUMENT:
        raise ToolError(f"'{parameter}' is too long")
    return str(value)
