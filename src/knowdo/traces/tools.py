"""A log's tool definitions: in short for a scan, and whole for a `Conversation`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from knowdo.core.conversation import ToolSpec
from knowdo.core.tool_effects import read_only_hint
from knowdo.core.types import Json
from knowdo.providers.common import (
    drop_none,
    obj,
    objects,
)
from knowdo.traces.markup import (
    literal,
)
from knowdo.traces.values import as_list, as_name, decode_json, first_value

_PLAIN_TOOL_KEYS = {"type", "function", "name", "description", "parameters", "strict", "input_schema"}
_EMPTY: tuple[Any, ...] = (None, "", [], {})


def tool_definitions(value: Any) -> Iterator[tuple[Json, Json]]:
    """Each definition in a list of tools, with the object in it that holds the name and the schema."""
    for entry in as_list(literal(value) or decode_json(value) if isinstance(value, str) else value):
        tool = obj(decode_json(entry))
        for outer in objects(first_value(tool, "function_declarations", "functionDeclarations")) or [tool]:
            if outer:
                yield outer, obj(outer.get("function") or outer.get("custom")) or outer


def parse_tools(value: Any) -> tuple[ToolSpec, ...]:
    """The named tools in a list, with only their descriptions, schemas and read-only hints."""
    tools: list[ToolSpec] = []
    for outer, inner in tool_definitions(value):
        if name := as_name(inner.get("name")):
            schema = obj(decode_json(first_value(inner, "parameters", "input_schema", "inputSchema")))
            description = as_name(inner.get("description")) or None
            function = drop_none(name=name, description=description, parameters=schema or None)
            tools.append({"type": "function", "function": function})
            if (hint := read_only_hint(inner, outer)) is not None:
                tools[-1]["annotations"] = {"readOnlyHint": hint}
    return tuple(tools)


def tool_list(value: Any) -> Any:
    """A body's list of tools, as it is. Langfuse's LangChain handler appends the tools to the messages."""
    if isinstance(value, list):
        contents = (item.get("content") for item in value if isinstance(item, dict))
        return [one for one in contents if isinstance(one, dict) and one.get("type") == "function"]
    body = obj(value)
    return first_value(body, "tools", "functions") or obj(body.get("config")).get("tools")


def keyed_tools(value: Any) -> Iterator[tuple[Any, ToolSpec]]:
    """Each tool of a list, with the key under which a later list replaces it.

    That is its name. A tool with none, such as an MCP server, is known by its type, its label, and its place
    among those that share both.
    """
    seen = Counter[tuple[str, str]]()
    for tool in _tools(value):
        name, original = tool["function"]["name"], tool.get("original", {})
        if tool["type"] == "function" or original.get("name"):
            yield name, tool
        else:
            key = name, as_name(original.get("server_label"))
            seen[key] += 1
            yield (*key, seen[key]), tool


def _tools(value: Any) -> Iterator[ToolSpec]:
    for outer, inner in tool_definitions(value):
        kind = as_name(outer.get("type"))
        name = as_name(inner.get("name"))
        schema = decode_json(first_value(inner, "parameters", "input_schema", "inputSchema"))
        function = drop_none(
            name=name or kind or ", ".join(outer),
            description=inner.get("description"),
            parameters=schema,
            strict=inner.get("strict"),
        )
        is_function = name and kind in ("", "function", "custom")
        tool = ToolSpec(type="function" if is_function else kind or "unknown", function=function)
        if annotations := obj(inner.get("annotations")) or obj(outer.get("annotations")):
            tool["annotations"] = annotations
        if not is_function or kind == "custom" or _says_more(outer, inner):
            tool["original"] = {key: part for key, part in outer.items() if key != "annotations"}
        yield tool


def _says_more(*definitions: Json) -> bool:
    """Whether a definition has keys that a translation would not restore."""
    keys: Iterable[str] = (key for one in definitions for key, value in one.items() if value not in _EMPTY)
    extra = set(keys) - _PLAIN_TOOL_KEYS - {"annotations"}
    return bool(extra) or {"strict", "input_schema"} <= definitions[0].keys()
