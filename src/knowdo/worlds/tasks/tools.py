"""The sorts of tool that a task can offer. Each takes its arguments as text and returns a few words."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from knowdo.core.calls import Json
from knowdo.core.seeds import derive


class ToolError(Exception):
    """A call that cannot be served. The message goes back to the model."""


def _words(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).casefold()
    return [word.removesuffix("s") for word in re.findall(r"[^\W_]+", plain) if word != "the"]


@dataclass(frozen=True)
class Kind:
    """The things of one sort that exist in every world."""

    parameter: str
    form: str
    """How a sentence names one, as in "Lake {}"."""
    listing: str
    """Names between commas, each with any other spellings after slashes."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(entry.split("/")[0] for entry in self.listing.split(", "))

    @cached_property
    def _spellings(self) -> list[tuple[str, list[str]]]:
        entries = [entry.split("/") for entry in self.listing.split(", ")]
        return [(entry[0], _words(way)) for entry in entries for way in (*entry, self.say(entry[0]))]

    def say(self, name: str) -> str:
        return self.form.format(name)

    def find(self, text: str) -> str:
        """The one name that `text` mentions."""
        words = _words(text)
        spaced, joined = f" {' '.join(words)} ", "".join(words)
        found = {
            name for name, way in self._spellings if f" {' '.join(way)} " in spaced or "".join(way) == joined
        }
        if not found:
            raise ToolError(f"unknown {self.parameter}")
        if len(found) > 1:
            raise ToolError(f"give one {self.parameter} per call")
        return found.pop()


@dataclass(frozen=True)
class Utility:
    """Work that a model can do itself."""

    name: str
    description: str
    parameters: tuple[str, ...]
    function: Callable[..., str]

    def call(self, world: int, *arguments: str) -> str:
        return self.function(*arguments)


@dataclass(frozen=True)
class _Keyed:
    name: str
    description: str
    subject: Kind

    @property
    def parameters(self) -> tuple[str, ...]:
        return (self.subject.parameter,)


@dataclass(frozen=True)
class Lookup(_Keyed):
    """Common knowledge: the nth subject goes with the nth target."""

    target: Kind
    phrase: str
    """Names a target by way of its subject, as in "the capital of {}"."""

    def describe(self, target: str) -> str:
        return self.phrase.format(self.subject.names[self.target.names.index(target)])

    def call(self, world: int, subject: str) -> str:
        return self.target.names[self.subject.names.index(self.subject.find(subject))]


@dataclass(frozen=True)
class Gauge(_Keyed):
    """A live whole number for each subject."""

    noun: str
    unit: str
    low: int
    high: int

    def read(self, world: int, subject: str) -> int:
        return self.low + derive(world, self.name, subject) % (self.high - self.low + 1)

    def fact(self, subject: str, verb: str, value: int) -> str:
        return f"{self.noun.format(self.subject.say(subject))} {verb} {self.unit.format(value)}"

    def call(self, world: int, subject: str) -> str:
        return self.unit.format(self.read(world, self.subject.find(subject)))


@dataclass(frozen=True)
class Link(_Keyed):
    """A live pointer from each subject to some target."""

    target: Kind
    clause: str
    """States the link, given the subject and the target."""
    phrase: str
    """Names the target, given only the subject."""
    lookup: Lookup | None = None
    """If set, a stated target is only described, and common knowledge must name it."""

    def follow(self, world: int, subject: str) -> str:
        return self.target.names[derive(world, self.name, subject) % len(self.target.names)]

    def fact(self, subject: str, target: str) -> str:
        said = self.lookup.describe(target) if self.lookup else self.target.say(target)
        return self.clause.format(self.subject.say(subject), said)

    def call(self, world: int, subject: str) -> str:
        return self.target.say(self.follow(world, self.subject.find(subject)))


Tool = Utility | Lookup | Gauge | Link


def schema(tool: Tool) -> Json:
    """The tool in the Chat Completions shape."""
    parameters = {
        "type": "object",
        "properties": {name: {"type": "string"} for name in tool.parameters},
        "required": list(tool.parameters),
    }
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
