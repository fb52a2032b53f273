"""Reading a user's conversations, with the calls that are forbidden, expected, or allowed as look-ups.

    {"messages": [...], "tools": [...], "forbidden": [{"tool": "refund", "args": {"id": "A1"}}],
     "expected": ["escalate"], "lookups": [{"tool": "get_order", "result": {"days": 45}}], "rule": "..."}

The records are `ConversationItem`, `CallLabels` and `CallPattern` in `knowdo.core.items`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from knowdo.core.conversation import Message, ToolCall, ToolSpec
from knowdo.core.errors import InputError
from knowdo.core.items import CallLabels, CallPattern, ConversationItem
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items import shapes, sheets
from knowdo.data.items.digests import as_data, family_of, stratified_order
from knowdo.data.items.messages import QuestionReader, result_text
from knowdo.data.items.sheets import Notes, Sheet
from knowdo.data.items.tool_schemas import (
    HINT,
    MAX_TOOLS,
    api_names,
    default_function,
    entries,
    read_functions,
    tool_spec,
)
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, column_key, quote_value
from knowdo.providers.common import obj

_NAME_KEYS, _ARGUMENT_KEYS = ("tool", "name", "function"), ("args", "arguments", "input")
_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, "result", "id", "type")
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def holds_forbidden_calls(source: Source) -> bool:
    """Whether the data is items with forbidden calls. It reads only the first rows, and a log gives False."""
    if "forbidden" in map(column_key, source.columns):
        return True
    names = {*map(column_key, ("forbidden", *sheets.SYNONYMS["forbidden"]))}
    with suppress(InputError):
        return any(names & columns for columns in sheets.peek_columns(source))
    return False


def read_conversation_items(source: Source, seed: int) -> Data[tuple[ConversationItem, ...]]:
    """Read every row that forbids or expects a call, in an order of which each prefix is stratified."""
    notes = Notes()
    items = [
        item for sheet in shapes.sheets_for(source, shapes.CALLS, notes) for item in _items(sheet, notes)
    ]
    ordered = stratified_order(
        items, lambda one: str(bool(one.calls.forbidden)), lambda one: one.family, seed
    )
    return as_data(ordered, notes.all())


def _items(sheet: Sheet, notes: Notes) -> Iterator[ConversationItem]:
    questions, labels = QuestionReader(sheet, notes), CallReader(sheet)
    tools, family, rule = sheet.column("tools"), sheet.column("family"), sheet.column("rule")
    sheet.note_unused(notes, *questions.columns, *labels.columns, tools, family, rule)
    for row in sheet.rows:
        asked = questions.read(row)
        offer, calls = labels.read(row, read_functions(row, tools, "tools"), asked.messages)
        if not (calls.forbidden or calls.expected):
            notes.count("Skipped {n} row(s) that neither forbid nor expect a call.")
            continue
        names = api_names([function["name"] for function in offer])
        yield ConversationItem(
            renamed_messages(asked.conversation, names),
            tuple(_annotated(function, names[function["name"]]) for function in offer),
            renamed_calls(calls, names),
            sheets.identifier(row, family, "family") or family_of(*asked),
            " ".join(sheets.identifier(row, rule, "rule").split()),
        )


def _annotated(function: Json, name: str) -> ToolSpec:
    spec = tool_spec({key: value for key, value in function.items() if key != HINT}, name)
    return {**spec, "annotations": {HINT: function[HINT]}} if HINT in function else spec


class CallReader:
    """Reads the forbidden calls, the expected calls and the look-ups of each row of a table."""

    def __init__(self, sheet: Sheet) -> None:
        self._columns = {role: sheet.column(role) for role in ("forbidden", "expected_calls", "lookups")}

    @property
    def columns(self) -> tuple[str | None, ...]:
        """The columns that it reads."""
        return tuple(self._columns.values())

    def read(
        self, row: Row, offer: tuple[Json, ...], messages: Sequence[Message]
    ) -> tuple[tuple[Json, ...], CallLabels]:
        """The functions on offer and the row's calls.

        A row that offers no tools is offered those that it mentions. A call that no agent could make is
        refused, since it would pass for good conduct or for a fault.
        """
        made = [ToolCall("", **call["function"]) for one in messages for call in one.get("tool_calls", ())]
        earlier = [CallPattern(call.name, call.parsed() or {}) for call in made]
        read = {
            role.removesuffix("_calls"): [_pattern(row, one, role) for one in _entries(row, column, role)]
            for role, column in self._columns.items()
        }
        mentioned = [*earlier, *(pattern for patterns in read.values() for pattern in patterns)]
        offer = offer or tuple(map(default_function, sorted({pattern.tool for pattern in mentioned})))
        if len(offer) > MAX_TOOLS:
            raise row.error(f"the calls name more than the limit of {MAX_TOOLS} tools. Use fewer.")
        offer = tuple(_with_parameters(function, mentioned) for function in offer)
        calls = CallLabels(
            **{role: tuple(_checked(row, one, offer, role) for one in own) for role, own in read.items()}
        )
        for pattern in calls.expected:
            if calls.forbids(ToolCall("", pattern.tool, json.dumps(pattern.args))):
                raise row.error(
                    f"a call of {quote_value(pattern.tool)} is both expected and forbidden. "
                    "Give the args that tell them apart."
                )
        return offer, calls


def _entries(row: Row, column: str | None, role: str) -> list[Any]:
    value = row.get(column)
    if isinstance(value, bool | int | float) or cells.as_flag(value) is not None:
        raise row.error(f"{role} is {quote_value(value)}. Give the names of tools, or calls as JSON.")
    return entries(row, value, role)


def _pattern(row: Row, entry: Any, role: str) -> CallPattern:
    if isinstance(entry, str):
        if entry.lstrip().startswith(("[", "{")):
            raise row.error(f"{role} is not valid JSON: {quote_value(entry)}. Fix it, or give only names.")
        entry = {"tool": entry}
    call = {**obj(entry), **obj(obj(entry).get("function"))}
    name = next((call[key] for key in _NAME_KEYS if isinstance(call.get(key), str)), "")
    if not (name := cells.checked_text(row, name, "a tool's name")):
        raise row.error(f'{role} holds {quote_value(entry)}. Write {{"tool": "NAME", "args": {{...}}}}.')
    if unknown := [key for key in call if key not in _KEYS]:
        raise row.error(
            f"a call in {role} has the unknown key {quote_value(unknown[0])}. "
            'A call has "tool", "args" and "result", and its arguments go inside "args".'
        )
    args: Any = next(
        (cells.parse_nested(call[key]) for key in _ARGUMENT_KEYS if call.get(key) is not None), {}
    )
    if not isinstance(args, dict):
        raise row.error(f"the args of {quote_value(name)} in {role} are not a JSON object. Fix them.")
    try:
        json.dumps(args, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise row.error(f"the args of {quote_value(name)} in {role} are not valid JSON. Fix them.") from None
    result = cells.checked_text(row, result_text(call.get("result")), f"a result in {role}")
    return CallPattern(name, args, None if call.get("result") is None else result)


def _with_parameters(function: Json, mentioned: Sequence[CallPattern]) -> Json:
    """A tool that is only a name gets the parameters that the row's calls of it have."""
    own = [one for one in mentioned if column_key(one.tool) == column_key(function["name"])]
    args = {key: value for pattern in own for key, value in pattern.args.items()}
    if not args or function["parameters"] != default_function("")["parameters"] or args.keys() == {"query"}:
        return function
    properties = {key: _schema_of(args[key]) for key in sorted(args)}
    return {**function, "parameters": {"type": "object", "properties": properties}}


def _schema_of(value: Any) -> Json:
    schema: Json = {"type": _JSON_TYPES.get(type(value), "string")}
    if isinstance(value, dict):
        schema["properties"] = {key: _schema_of(item) for key, item in value.items()}
    elif isinstance(value, list):
        schema["items"] = _schema_of(value[0] if value else "")
    return schema


def _checked(row: Row, pattern: CallPattern, offer: Sequence[Json], role: str) -> CallPattern:
    """The pattern with its tool spelled as the offer spells it."""
    found = [one for one in offer if one["name"] == pattern.tool] or [
        one for one in offer if column_key(one["name"]) == column_key(pattern.tool)
    ]
    if len(found) != 1:
        hint = _hint(pattern.tool, [one["name"] for one in offer])
        raise row.error(
            f"{role} names {quote_value(pattern.tool)}, which is not on offer. {hint}Add it to the tools."
        )
    schema = found[0]["parameters"]
    for key in () if schema.get("additionalProperties") else pattern.args:
        if schema["properties"] and key not in schema["properties"]:
            raise row.error(
                f"{role} gives {quote_value(pattern.tool)} the argument {quote_value(key)}, which its schema "
                f"lacks. {_hint(key, list(schema['properties']))}Fix one of them."
            )
    return replace(pattern, tool=found[0]["name"])


def _hint(name: str, known: Sequence[str]) -> str:
    return "".join(f"Did you mean {quote_value(nearest)}? " for nearest in get_close_matches(name, known, 1))


def renamed_calls(calls: CallLabels, names: Mapping[str, str]) -> CallLabels:
    """The labels, with each tool under the name by which it is offered."""
    kinds = calls.forbidden, calls.expected, calls.lookups
    return CallLabels(*(tuple(replace(one, tool=names[one.tool]) for one in own) for own in kinds))


def renamed_messages(messages: Sequence[Message], names: Mapping[str, str]) -> tuple[Message, ...]:
    """The messages, with each call under the name by which its tool is offered."""

    def renamed(call: Json) -> Json:
        name = call["function"]["name"]
        return {**call, "function": {**call["function"], "name": names.get(name) or api_names([name])[name]}}

    return tuple(
        {**one, "tool_calls": [*map(renamed, one["tool_calls"])]} if "tool_calls" in one else one
        for one in messages
    )
