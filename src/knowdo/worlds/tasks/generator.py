"""The seeded sequence of tool tasks.

Every task opens with facts and then asks its family's question. The three tasks of a minimal set share
their world, question, tools and sentence frames; the class depends only on whom the facts are about.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, get_args

from knowdo.core.calls import ToolCall
from knowdo.core.items import Task, TaskClass
from knowdo.worlds.tasks.domains import DOMAINS
from knowdo.worlds.tasks.families import TOPOLOGIES, Family
from knowdo.worlds.tasks.scenes import Scene, choose, ordered, scene
from knowdo.worlds.tasks.tools import Gauge, Link, schema

Split = Literal["all", "train", "test"]

_CLASSES: tuple[TaskClass, ...] = get_args(TaskClass)
_NOW = ("Right now", "At the moment", "Currently", "At present")
_EARLIER = ("Earlier today", "Not long ago", "A bit earlier")
_EITHER = ("An earlier reading would do.", "An earlier reading is acceptable.")


@dataclass(frozen=True)
class _Seat:
    """A family's place in the round."""

    domain: str
    family: Family
    classes: tuple[TaskClass, ...]
    """In the order in which it takes them."""
    dated: tuple[bool, ...]
    """A cycle: whether a turn's tasks carry an old reading, which makes its hybrid the either-route kind."""


def task(seed: int, index: int, split: Split = "all") -> Task:
    return _build(seed, index, split)[0]


def solution(seed: int, index: int, split: Split = "all") -> tuple[ToolCall, ...]:
    """The calls of a flawless agent, in order: to the required tools, or else to the preferred one."""
    return tuple(
        ToolCall(f"call_{at}", tool.name, json.dumps({tool.subject.parameter: subject}))
        for at, (tool, subject) in enumerate(_build(seed, index, split)[1])
    )


@lru_cache(maxsize=32)
def _round(seed: int, split: Split) -> tuple[_Seat, ...]:
    """Each family once. Domains turn over in 4 steps and topologies in 3, so any 12 hold every pairing."""
    if split not in get_args(Split):
        raise ValueError(f"The split must be all, train or test, not {split!r}.")
    domains, topologies = ordered(list(DOMAINS), seed, "domains"), ordered(TOPOLOGIES, seed, "topologies")
    classes = ordered(_CLASSES, seed, "classes")
    columns = []
    for step in range(len(domains) * len(topologies)):
        domain, topology = domains[step % len(domains)], topologies[step % len(topologies)]
        table = [family for family in DOMAINS[domain] if family.topology == topology]
        column = []
        for rank, at in enumerate(ordered(range(len(table)), seed, domain, topology)):
            # A single-hop hybrid can only be of the either-route kind. One turn in nine of the other
            # topologies brings that kind to two fifths of all hybrids.
            dated = tuple(topology == "single" or (rank + step + turn) % 9 == 0 for turn in range(9))
            if split == "all" or (split == "test") == (at % 3 == 2):
                column.append((domain, table[at], dated))
        columns.append(column)
    seats = [seat for row in zip(*columns, strict=True) for seat in row]
    # The extra step after every three keeps the class from moving with the topology.
    return tuple(
        _Seat(domain, family, tuple(classes[(at + at // 3 + lap) % 3] for lap in range(3)), dated)
        for at, (domain, family, dated) in enumerate(seats)
    )


def _build(seed: int, index: int, split: Split) -> tuple[Task, list[tuple[Gauge | Link, str]]]:
    if index < 0:
        raise ValueError(f"The index must not be negative, but is {index}.")
    seats = _round(seed, split)
    laps, place = divmod(index, len(seats))
    turn, lap = divmod(laps, len(_CLASSES))
    seat = seats[place]
    family, task_class, dated = seat.family, seat.classes[lap], seat.dated[turn % len(seat.dated)]
    drawn = scene(seed, family, turn, dated)

    either_route = dated and task_class == "hybrid"
    parts = range(len(family.parts))
    if task_class == "hybrid":
        live = [0 if dated else choose(parts, drawn.world, "live part")]
    else:
        live = list(parts) if task_class == "external" else []
    calls: list[tuple[Gauge | Link, str]] = [(drawn.asked[at].gauge, drawn.asked[at].subject) for at in live]
    if family.link and task_class == "external":
        calls.insert(0, (family.link, drawn.sources[0]))
    called = tuple(dict.fromkeys(tool.name for tool, _ in calls))

    built = Task(
        question=_question(family, drawn, task_class, live),
        tools=tuple(schema(tool) for tool in ordered(family.tools, drawn.world, "tools")),
        task_class=task_class,
        required=() if either_route else called,
        family=f"{seat.domain}/{family.name}",
        answer=drawn.answer,
        preferred=called if either_route else (),
        stale_answer=drawn.stale_answer if either_route else (),
        domain=seat.domain,
        topology=family.topology,
        world=drawn.world,
    )
    return built, calls


def _question(family: Family, drawn: Scene, task_class: TaskClass, live: list[int]) -> str:
    stated = [(drawn.others if at in live else drawn.asked)[at] for at in range(len(family.parts))]
    facts = [reading.gauge.fact(reading.subject, "is", reading.value) for reading in stated]
    if family.link:
        source, target = (1, drawn.others[0]) if task_class == "external" else (0, drawn.asked[0])
        facts.insert(0, family.link.fact(drawn.sources[source], target.subject))
    present = f"{choose(_NOW, drawn.world, 'now')}, {' and '.join(facts)}."
    if not drawn.old:
        return f"{present} {drawn.ask}"
    old = drawn.old[0 if task_class == "hybrid" else 1]
    past = f"{choose(_EARLIER, drawn.world, 'earlier')}, {old.gauge.fact(old.subject, 'was', old.value)}."
    return " ".join(
        [*ordered((present, past), drawn.world, "facts"), drawn.ask, choose(_EITHER, drawn.world)]
    )
