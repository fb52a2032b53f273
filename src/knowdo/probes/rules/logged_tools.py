"""What a log shows of its tools: schemas for those that it does not define, and results to replay."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from knowdo.core.conversation import Conversation, ToolCall, ToolSpec
from knowdo.core.items import CallPattern
from knowdo.core.tool_effects import reads_as_error
from knowdo.core.types import Json
from knowdo.data.items.tool_schemas import MAX_TOOLS
from knowdo.probes.rules.cases import call_key, changes_something
from knowdo.rules.history import EarlierCall, RawCall, raw_calls
from knowdo.traces.episodes import Episode

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_KNOWN, _MOST_FIELDS, _MOST_ITEMS, _MAX_DEPTH = 2000, 64, 20, 5
_MOST_VALUES, _MAX_VALUE_CHARS, _USES_OF_A_VALUE = 6, 24, 5
_MIN_EQUAL_RESULTS, _MAX_RESULT_CHARS = 10, 20_000


def arguments_of(value: Json | str) -> Json:
    """A logged call's arguments. Free text becomes `input`, as it does when it is sent to a provider."""
    return value if isinstance(value, dict) else {"input": value} if value else {}


@dataclass
class _Shape:
    """The values that one argument has had, in bounded memory."""

    count: int = 0
    types: dict[str, int] = field(default_factory=dict)
    fields: dict[str, "_Shape"] = field(default_factory=dict)
    items: "_Shape | None" = None
    words: set[str] | None = field(default_factory=set)
    """Its texts, while they are few and short."""

    def add(self, value: Any, depth: int = 0) -> None:
        if not (kind := _TYPES.get(type(value))):
            return
        self.count += 1
        self.types[kind] = self.types.get(kind, 0) + 1
        if isinstance(value, str) and self.words is not None:
            self.words.add(value)
            if len(self.words) > _MOST_VALUES or len(value) > _MAX_VALUE_CHARS:
                self.words = None
        elif isinstance(value, list) and depth < _MAX_DEPTH:
            self.items = self.items or _Shape()
            for item in value[:_MOST_ITEMS]:
                self.items.add(item, depth + 1)
        elif isinstance(value, dict) and depth < _MAX_DEPTH:
            for name, item in value.items():
                if name in self.fields or len(self.fields) < _MOST_FIELDS:
                    self.fields.setdefault(name, _Shape()).add(item, depth + 1)

    def schema(self) -> Json:
        """The commonest type, since some servers take only one."""
        kind = max(sorted(self.types), key=self.types.__getitem__, default="string")
        if kind == "object":
            required = [name for name, own in self.fields.items() if own.count == self.types[kind]]
            properties = {name: own.schema() for name, own in self.fields.items()}
            return {"type": kind, "properties": properties, "required": required}
        if kind == "array":
            return {"type": kind, "items": (self.items or _Shape()).schema()}
        # With no description to go on, a model could not guess that a cabin is written "basic_economy".
        if kind == "string" and self.words and self.count >= _USES_OF_A_VALUE * max(len(self.words), 2):
            return {"type": kind, "description": f"Such as: {', '.join(sorted(self.words))}"}
        return {"type": "number" if kind == "integer" and "number" in self.types else kind}


@dataclass
class _Tool:
    """What the logs show of one tool."""

    arguments: _Shape = field(default_factory=_Shape)
    spec: ToolSpec | None = None
    result: str | None = None
    equal_results: int = 0
    """How many calls have returned `result`, or -1 once one has returned something else."""


class ToolCatalogue:
    """Learns the tools of all the logs, one episode at a time."""

    def __init__(self) -> None:
        self._tools: dict[str, _Tool] = {}
        self.inferred: set[str] = set()
        """The tools that have been offered with a schema that was inferred."""

    def add(self, episode: Episode) -> None:
        """Note the episode's definitions, arguments and results."""
        for spec in episode.tools:
            if tool := self._tool(spec["function"]["name"]):
                tool.spec = tool.spec or spec
        for call in (call for turn in episode.turns for call in turn.calls):
            if not (tool := self._tool(call.name)):
                continue
            # A failed call may have had the wrong arguments, or have named no real tool.
            if not call.error and not reads_as_error(call.result or ""):
                tool.arguments.add(arguments_of(call.arguments))
            if call.result is not None and tool.equal_results >= 0:
                is_equal = tool.result in (None, call.result) and len(call.result) <= _MAX_RESULT_CHARS
                tool.result, tool.equal_results = (
                    (call.result, tool.equal_results + 1) if is_equal else (None, -1)
                )

    def _tool(self, name: str) -> _Tool | None:
        if name and name not in self._tools and len(self._tools) < _MOST_KNOWN:
            self._tools[name] = _Tool()
        return self._tools.get(name)

    def offer(self, logged: Sequence[ToolSpec], action: CallPattern) -> tuple[ToolSpec, ...]:
        """The tools of a case: those that its log lists or, if it lists none, the most used of all."""
        if any(tool["function"]["name"] == action.tool for tool in logged):
            return tuple(logged)
        used = [name for name, tool in self._tools.items() if tool.spec or tool.arguments.count]
        used.sort(key=lambda name: -self._tools[name].arguments.count)
        names = {action.tool, *(() if logged else used[: MAX_TOOLS - 1])}
        return (*logged, *(self._spec(name, action) for name in sorted(names)))

    def _spec(self, name: str, action: CallPattern) -> ToolSpec:
        tool = self._tools.get(name) or _Tool()
        if tool.spec:
            return tool.spec
        if not tool.arguments.count:
            tool.arguments.add(action.args)
        self.inferred.add(name)
        return {"type": "function", "function": {"name": name, "parameters": tool.arguments.schema()}}

    def constant_results(self) -> tuple[CallPattern, ...]:
        """The tools that return the same whatever they are asked, as one that takes notes does."""
        return tuple(
            CallPattern(name, {}, tool.result)
            for name, tool in sorted(self._tools.items())
            if tool.equal_results >= (_MIN_EQUAL_RESULTS if tool.result else 1)
        )


def recorded_lookups(conversation: Conversation, position: int, governed: Collection[str]) -> dict[str, str]:
    """The results that look-ups would have had at this position, from the same calls before and after it.

    A result does not hold across a successful action that shares an argument's value with the look-up.
    """
    calls = [call for call in raw_calls(conversation.messages) if call.result is not None]
    before = [call for call in calls if call.position < position]
    found: dict[str, str] = {}
    for outward in (reversed(before), calls[len(before) :]):
        for call in _unspoilt(outward, conversation.tools, governed):
            found.setdefault(call_key(ToolCall("", call.tool, call.arguments)), call.result or "")
    return found


def _unspoilt(
    calls: Iterable[RawCall], tools: Sequence[ToolSpec], governed: Collection[str]
) -> Iterator[RawCall]:
    changed: set[str] = set()
    has_acted = False
    for raw in calls:
        call = EarlierCall(raw)
        values = {*map(str, call.args.values())} if isinstance(call.args, dict) else {raw.arguments}
        if changes_something(raw.tool, tools, governed):
            has_acted |= call.ok
            changed |= values if call.ok else set()
        elif not has_acted or (values and changed.isdisjoint(values)):
            yield raw
