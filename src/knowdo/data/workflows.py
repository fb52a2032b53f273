"""Reading and writing the TOML file of routines for the remedy workflow-memory.

A routine is a named sequence of tool calls, and may include other routines. knowdo writes the file and a
person may edit it, so its first line holds a checksum that shows whether it is safe to overwrite.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from knowdo.core.errors import InputError, one_line, unknown_name
from knowdo.data import permissions
from knowdo.data.files import MAX_BYTES, Data, read_text, read_toml

FORMAT = 1
MAX_ROUTINES, MAX_STEPS, MAX_NESTING, MAX_TEXT = 500, 40, 12, 2000
TOOL_PATTERN = r"[\w][\w ./:-]{0,79}"
ARGUMENT_PATTERN = r"[\w.$-]{1,48}"

_STEP = re.compile(
    rf"(?P<nested>@?)(?P<name>{TOOL_PATTERN}?) ?(?:\((?P<arguments>.*)\))? ?(?P<repeated>(?<=[ )])repeated)?"
    r" ?(?:(?:->|\u2192)(?P<gives>[\w ,{}]+))?"
)
_PAIR = re.compile(rf""" ?({ARGUMENT_PATTERN}) ?= ?("[^"]*"|'[^']*'|\[[^\]]*\]|[^,"'=]+?) ?(?:,|$)""")
_VARIABLE = re.compile(r"\{(\w+)\}")
_FORM = "Write tool(argument={variable}) -> variable, or @routine."
_HEADER = """\
# Routines for the remedy workflow-memory. You may edit them.
#   tool(argument={variable}) -> other    a call, whose result holds {other}
#   @name                                 the steps of another routine
"""
_CHECKSUM_PREFIX = "# Unedited while this matches: "


@dataclass(frozen=True)
class RoutineStep:
    """One line of a routine: a tool call, or a use of another routine."""

    name: str
    """The name of the tool or, if `nested`, of the routine."""
    arguments: tuple[tuple[str, str], ...] = ()
    """Each value is a {variable} or a constant. A nested routine's arguments rename its variables."""
    gives: tuple[str, ...] = ()
    """The variables that its result holds."""
    repeated: bool = False
    nested: bool = False

    @property
    def call(self) -> str:
        """The step as it is written, without its result."""
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments)
        return f"{'@' * self.nested}{self.name}" + (f"({arguments})" if arguments or not self.nested else "")

    def __str__(self) -> str:
        gives = f" -> {', '.join(self.gives)}" if self.gives else ""
        return f"{self.call}{' repeated' * self.repeated}{gives}"


@dataclass(frozen=True)
class Routine:
    """A named sequence of steps, and the keywords by which it is retrieved."""

    name: str
    steps: tuple[RoutineStep, ...]
    calls: tuple[RoutineStep, ...]
    """The steps with every nested routine written out."""
    keywords: tuple[str, ...] = ()
    about: str = ""


def inline_calls(step: RoutineStep, calls: Sequence[RoutineStep]) -> tuple[RoutineStep, ...]:
    """A nested routine's calls, with its variables renamed as `step` says."""
    names = dict(step.arguments)

    def renamed(text: str) -> str:
        return _VARIABLE.sub(lambda found: names.get(found[1], found[0]), text)

    written = []
    for at, call in enumerate(calls, 1):
        gives = {name for old in call.gives for name in _VARIABLE.findall(renamed(f"{{{old}}}"))}
        gives.update(step.gives if at == len(calls) else ())
        arguments = tuple((name, renamed(value)) for name, value in call.arguments)
        written.append(replace(call, arguments=arguments, gives=tuple(sorted(gives))))
    return tuple(written)


def read_workflows(path: Path) -> Data[tuple[Routine, ...]]:
    """Read a file of routines. Its digest ignores comments and layout."""
    routines = parse_routines(read_toml(path), str(path))
    return Data(routines, _digest(dump_routines(routines)))


def parse_routines(document: Mapping[str, Any], where: str) -> tuple[Routine, ...]:
    """The routines in a TOML document. `where` names it in error messages."""
    version = document.get("format")
    if type(version) is not int or version < 1:
        raise InputError(f"{where} is not a file of routines. Its first line must be format = {FORMAT}.")
    if version > FORMAT:
        raise InputError(
            f"{where} has format {version}, and this knowdo reads up to {FORMAT}. Upgrade knowdo."
        )
    _check_keys(document, ("format", "routines"), where)
    tables = document.get("routines", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{where}: start each routine with a line such as [routines.refund].")
    if len(tables) > MAX_ROUTINES:
        raise InputError(f"{where} has {len(tables):,} routines, and the limit is {MAX_ROUTINES}.")
    places = {name: f"{where}, routine {one_line(name, 80)!r}" for name in tables}
    return _expand_nested(
        {name: _routine(name, table, places[name]) for name, table in tables.items()}, places
    )


def _check_keys(table: Mapping[str, Any], keys: tuple[str, ...], where: str) -> None:
    for key in table:
        if key not in keys:
            raise InputError(f"{where}: {unknown_name('key', one_line(key, 60), keys)}")


def _routine(name: str, table: Mapping[str, Any], where: str) -> Routine:
    _check_keys(table, ("about", "keywords", "steps"), where)
    about, keywords, lines = (_texts(table, key, where) for key in ("about", "keywords", "steps"))
    if not lines:
        raise InputError(f'{where} has no steps. Add steps = ["tool(argument={{variable}})"].')
    steps = tuple(_step(line, f"{where}, step {at}") for at, line in enumerate(lines, 1))
    return Routine(name, steps, (), tuple(" ".join(keywords).replace(",", " ").split()), " ".join(about))


def _texts(table: Mapping[str, Any], key: str, where: str) -> list[str]:
    value = table.get(key, [])
    lines = value.splitlines() if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise InputError(f"{where}: {key} must be text in quotes, or a list of such texts.")
    if (max if key == "steps" else sum)([0, *map(len, lines)]) > MAX_TEXT:
        raise InputError(f"{where}: a text in {key} is over the limit of {MAX_TEXT:,} characters.")
    return [" ".join(line.split()) for line in lines if line.strip()]


def _step(text: str, where: str) -> RoutineStep:
    unreadable = InputError(f"{where}: cannot read {one_line(text, 80)!r}. {_FORM}")
    if not (found := _STEP.fullmatch(text)) or (found["nested"] and found["repeated"]):
        raise unreadable
    if found["arguments"] is None and not found["nested"] and " " in found["name"].strip():
        raise unreadable  # prose, which would pass for the name of a tool
    rest, arguments = (found["arguments"] or "").strip(), []
    while rest:
        if not (pair := _PAIR.match(rest)) or pair[2].count("{") != pair[2].count("}") or not pair[2].strip():
            raise unreadable
        arguments.append((pair[1], pair[2]))
        rest = rest[pair.end() :]
    gives = tuple(sorted(set(re.findall(r"\w+", found["gives"] or ""))))
    return RoutineStep(
        found["name"].strip(), tuple(arguments), gives, bool(found["repeated"]), bool(found["nested"])
    )


def _expand_nested(routines: Mapping[str, Routine], places: Mapping[str, str]) -> tuple[Routine, ...]:
    """The routines with their nested routines expanded. Refuses cycles and unknown names."""
    calls: dict[str, tuple[RoutineStep, ...]] = {}
    depths: dict[str, int] = {}

    def resolve(name: str, within: tuple[str, ...]) -> None:
        if len(within) + depths.get(name, 0) > MAX_NESTING:
            raise InputError(f"{places[within[0]]} is nested deeper than the limit of {MAX_NESTING} levels.")
        if name in calls:
            return
        found, depth, path = list[RoutineStep](), 0, (*within, name)
        for at, step in enumerate(routines[name].steps, 1):
            where = f"{places[name]}, step {at}"
            if not step.nested:
                found.append(step)
            elif step.name not in routines:
                raise InputError(f"{where}: {one_line(unknown_name('routine', step.name, routines))}")
            elif step.name in path:
                circle = " > ".join((*path[path.index(step.name) :], step.name))
                raise InputError(f"{where}: a routine cannot contain itself ({circle}). Remove a step.")
            else:
                resolve(step.name, path)
                _check_renaming(step, calls[step.name], where)
                found += inline_calls(step, calls[step.name])
                depth = max(depth, depths[step.name] + 1)
            if len(found) > MAX_STEPS:
                raise InputError(f"{places[name]} comes to over {MAX_STEPS} calls, the limit. Split it.")
        if any(len(call.call) > MAX_TEXT + len("()") for call in found):
            raise InputError(f"{places[name]}: renaming makes a step over {MAX_TEXT:,} characters long.")
        calls[name], depths[name] = tuple(found), depth

    for name in routines:
        resolve(name, ())
    return tuple(replace(routine, calls=calls[name]) for name, routine in routines.items())


def _check_renaming(step: RoutineStep, calls: Sequence[RoutineStep], where: str) -> None:
    known = {name for call in calls for name in (*_VARIABLE.findall(call.call), *call.gives)}
    for name, value in step.arguments:
        if name not in known:
            raise InputError(f"{where}: {step.name} has no variable {{{name}}}. Remove it or fix its name.")
        if "{" in value and not _VARIABLE.fullmatch(value):
            raise InputError(f"{where}: give {name} one {{variable}} or a constant.")


def as_document(routines: Sequence[Routine]) -> dict[str, Any]:
    """The routines as a TOML document, which reads back as the same routines."""
    tables = {
        routine.name: {
            **({"about": routine.about} if routine.about else {}),
            "keywords": " ".join(routine.keywords),
            "steps": [str(step) for step in routine.steps],
        }
        for routine in routines
    }
    return {"format": FORMAT, "routines": tables}


def dump_routines(routines: Sequence[Routine]) -> str:
    """The routines as TOML text."""
    return tomli_w.dumps(as_document(routines))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checksum_line(text: str) -> str:
    """The checksum line for this text. Other line ends or spacing keep it, but a new comment changes it."""
    return _CHECKSUM_PREFIX + _digest(" ".join(text.split()))[:12]


def check_replaceable(path: Path) -> None:
    """Raise InputError if the file exists and knowdo did not write it, or someone has edited it since."""
    if not path.is_file():
        return
    with suppress(InputError):
        first, _, rest = read_text(path, MAX_BYTES).strip().partition("\n")
        if first.strip() in ("", _checksum_line(rest)):
            return
    raise InputError(f"{path} was edited, or is not knowdo's. Choose another --out, or add --force.")


def write_workflows(path: Path, routines: Sequence[Routine]) -> None:
    """Write the routines under a header and a checksum line."""
    text = f"{_HEADER}\n{dump_routines(routines)}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        permissions.prepare(path)
        path.write_text(f"{_checksum_line(text)}\n{text}", encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
