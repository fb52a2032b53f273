"""A family is one question with its computation. Its tasks differ in their subjects, values and facts."""

import re
from dataclasses import dataclass
from functools import cached_property

from knowdo.worlds.tasks.tools import Gauge, Link, Tool, Utility
from knowdo.worlds.tasks.utilities import CALCULATOR

TOPOLOGIES = ("single", "parallel", "multi-hop")
SLOT = re.compile(r"\{([abnm])(?::(\d+)-(\d+)(?:/(\d+))?)?\}")


@dataclass(frozen=True)
class Part:
    gauge: Gauge
    formula: str
    """The answer, from the gauge's reading `x` and the question's constants."""


@dataclass(frozen=True)
class Family:
    name: str
    topology: str
    ask: str
    """`{a}` and `{b}` are the parts' subjects; `{n:10-90/5}` is a constant from 10 to 90 in steps of 5."""
    parts: tuple[Part, ...]
    link: Link | None = None
    helper: Tool | None = None

    @cached_property
    def constants(self) -> dict[str, range]:
        slots = SLOT.findall(self.ask)
        return {
            name: range(int(low), int(high) + 1, int(step or 1)) for name, low, high, step in slots if low
        }

    @cached_property
    def tools(self) -> tuple[Tool, ...]:
        offered = (self.link, *(part.gauge for part in self.parts), self.helper)
        return tuple({tool.name: tool for tool in offered if tool}.values())


def single(name: str, gauge: Gauge, formula: str, ask: str, helper: Utility = CALCULATOR) -> Family:
    return Family(name, "single", ask, (Part(gauge, formula),), helper=helper)


def parallel(
    name: str, first: tuple[Gauge, str], second: tuple[Gauge, str], ask: str, helper: Utility | None = None
) -> Family:
    if first[0] is second[0]:
        helper = helper or CALCULATOR
    return Family(name, "parallel", ask, (Part(*first), Part(*second)), helper=helper)


def chain(
    name: str, link: Link, gauge: Gauge, formula: str, ask: str, helper: Utility | None = None
) -> Family:
    return Family(name, "multi-hop", ask, (Part(gauge, formula),), link, helper or link.lookup)
