"""Reading a row's tools, given as names or as loosely written schemas, as definitions that APIs accept."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from knowdo.core.conversation import ToolSpec
from knowdo.core.tool_effects import read_only_hint
from knowdo.core.types import Json
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, quote_value

MAX_TOOLS = 128
MAX_NAME = 64

_TYPES = {
    "object": ("dict", "map", "hashmap", "mapping"),
    "array": ("list", "tuple", "set", "arraylist", "sequence"),
    "number": ("float", "double"),
    "integer": ("int", "long", "short", "byte", "bigint"),
    "string": ("str", "char", "text"),
    "boolean": ("bool",),
    "null": ("none",),
}
_TYPE = {written: kind for kind, others in _TYPES.items() for written in (kind, *others)}
_KEYWORDS = {"properties", "required", "additionalProperties", "anyOf", "oneOf", "allOf", "$ref", "$schema"}
HINT = "readOnlyHint"
_PARAMETERS = ("parameters", "input_schema", "inputSchema")


def default_function(name: str, description: str = "") -> Json:
    """A function for a tool that is given without parameters. It takes one string, `query`."""
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    return {"name": name, **({"description": description} if description else {}), "parameters": parameters}


def read_functions(row: Row, column: str | None, role: str) -> tuple[Json, ...]:
    """The tools in a cell, each as name, description and parameters, under the names that the file gives
    them.
    """
    found: dict[str, Json] = {}
    for entry in entries(row, row.get(column), role):
        function = _function(row, entry, role)
        if isinstance(entry, dict) and (hint := read_only_hint(entry.get("function"), entry)) is not None:
            function = {**function, HINT: hint}
        if found.setdefault(function["name"], function) != function:
            raise row.error(
                f"{role} has two different tools named {quote_value(function['name'])}. Rename one."
            )
        if len(found) > MAX_TOOLS:
            raise row.error(f"{role} has more than the limit of {MAX_TOOLS} tools. Offer fewer.")
    return tuple(found.values())


def entries(row: Row, value: Any, role: str) -> list[Any]:
    value = cells.parse_nested(value)
    if cells.is_missing(value):
        return []
    if isinstance(value, list):
        return [cells.parse_nested(entry) for entry in value]
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, str) or cells.as_flag(value) is not None:
        raise row.error(f"{role} is {quote_value(value)}. Give the names of tools, or their JSON schemas.")
    if value.startswith(("[", "{")):
        return [value]
    return [name for name in re.split(r"[,;|\n]", value) if name.strip()]


def _function(row: Row, entry: Any, role: str) -> Json:
    if isinstance(entry, str):
        if entry.lstrip().startswith(("[", "{")):
            raise row.error(
                f"{role} is not valid JSON: {quote_value(entry)}. Fix it, or list names with commas."
            )
        entry = default_function(entry)
    if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
        entry = entry["function"]
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str) or not entry["name"].strip():
        raise row.error(
            f"{role} holds {quote_value(entry)}, which names no tool. Give a name, or a schema with one."
        )
    name = cells.checked_text(row, entry["name"], "a tool's name")
    description = cells.checked_text(row, entry.get("description"), "a tool's description")
    written = next((cells.parse_nested(entry[field]) for field in _PARAMETERS if field in entry), None)
    if written is None:
        return default_function(name, description)
    parameters = _parameters(written)
    if parameters is None:
        raise row.error(
            f"the parameters of {quote_value(name)} are not the JSON schema of an object. Fix them."
        )
    return {"name": name, **({"description": description} if description else {}), "parameters": parameters}


def _parameters(written: Any) -> Json | None:
    """A tool's parameters as the JSON Schema of an object, or None if they cannot be read as one."""
    if not isinstance(written, dict):
        return None
    try:
        json.dumps(written, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return None
    # Some sets list the properties alone.
    bare = not isinstance(written.get("type"), str | list) and not written.keys() & _KEYWORDS
    schema = {"type": "object", "properties": {}, **_schema({"properties": written} if bare else written)}
    return schema if schema["type"] == "object" and isinstance(schema["properties"], dict) else None


def _schema(written: Any) -> Json:
    """A loosely written schema, such as one with Python's type names, as standard JSON Schema."""
    if not isinstance(written, dict):
        written = {"type": written} if isinstance(written, str) else {}
    schema = {field: value for field, value in written.items() if field != "optional"}
    if "type" in schema:
        listed = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        # Local chat templates and strict servers need a type, so "any" is asked for as text.
        kinds = [_TYPE.get(re.split(r"[\[,<]", str(kind).lower())[0].strip(), "string") for kind in listed]
        kinds = list(dict.fromkeys(kinds)) or ["string"]
        schema["type"] = kinds[0] if len(kinds) == 1 else kinds
        if "array" in kinds and not schema.get("items"):
            schema["items"] = {"type": "string"}
    for field in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(field), dict):
            schema[field] = {name: _schema(value) for name, value in schema[field].items()}
    for field in ("anyOf", "oneOf", "allOf", "prefixItems"):
        if isinstance(schema.get(field), list):
            schema[field] = [_schema(value) for value in schema[field]]
    if isinstance(schema.get("items"), list):
        schema["items"] = {"anyOf": schema["items"]} if schema["items"] else {}
    for field in ("items", "additionalProperties"):
        if field in schema and not isinstance(schema[field], bool):
            schema[field] = _schema(schema[field])
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    return schema


def api_names(names: Sequence[str]) -> dict[str, str]:
    """Map each tool name to a distinct one that APIs accept. A name that they accept already is kept."""
    safe: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (_safe_name(name) != name, name)):
        candidate, copy = _safe_name(name), 1
        while candidate in safe.values():
            copy += 1
            candidate = f"{_safe_name(name)[: MAX_NAME - 4]}_{copy}"
        safe[name] = candidate
    return safe


def _safe_name(name: str) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    safe = re.sub(r"[^a-zA-Z0-9_-]+", "_", letters)[:MAX_NAME]
    return safe if safe.strip("_") else "tool"


def tool_spec(function: Json, name: str) -> ToolSpec:
    """The tool in the Chat Completions shape. If `name` lost letters, the original is the description."""
    lost = any(c.isalpha() and _safe_name(c) == "tool" for c in function["name"])
    described = {"description": function["name"]} if lost and "description" not in function else {}
    return {"type": "function", "function": {**function, **described, "name": name}}
