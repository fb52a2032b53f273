"""Reading tasks for the tools probe, from a user's table or from MetaTool, When2Call or BFCL.

Tools may be given as names or as loosely written schemas. They are turned into definitions that APIs accept.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

from knowdo.core.conversation import ToolSpec
from knowdo.core.items import Expected, Task
from knowdo.core.tool_effects import read_only_hint
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items import shapes, sheets
from knowdo.data.items.sheets import (
    Notes,
    Sheet,
    as_data,
    canonical,
    count_conflicts,
    family_of,
    seeded_order,
    stratified_order,
)
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, column_key, quote_value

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
_HINT = "readOnlyHint"
_PARAMETERS = ("parameters", "input_schema", "inputSchema")

_POLARITY = {"positive": True, "negative": False}
_WHEN2CALL = {"toolcall": True, "requestforinfo": False, "cannotanswer": False, "direct": False}
_BFCL = re.compile(
    r"(?:(?:bfcl_v\d+|gorilla_openfunctions_v1_test|live|exec|executable)_)*"
    r"(irrelevance|live_relevance|simple|multiple|parallel|javascript|java|sql|rest)(?![a-z])"
)
FILLED_IN = "row(s) name no tools"
"""The notes contain this phrase if tools were made up for rows that name none."""
_NO_TOOLS = "Dropped {n} row(s) with no tool on offer, since no call could be made in them."


@dataclass(frozen=True)
class _Draft:
    """A row as it was read, before missing tools are filled in and names are made safe."""

    question: str
    needs_tool: bool
    offer: tuple[Json, ...]
    """The functions on offer."""
    required: tuple[str, ...] | None
    family: str = ""
    answer: tuple[Expected, ...] = ()

    def sort_key(self) -> str:
        """The order of drafts decides which tools a row is given, so this text must never change."""
        return canonical(
            {
                "question": self.question,
                "needs_tool": self.needs_tool,
                "offer": self.offer,
                "required": self.required,
                "family": self.family,
                "answer": self.answer,
            }
        )


def holds_tasks(source: Source) -> bool:
    """Whether the data is meant for the tools probe."""
    return shapes.holds(source, shapes.TOOLS)


def read_tasks(source: Source, seed: int) -> Data[tuple[Task, ...]]:
    """Read every task, in an order of which each prefix is a stratified sample."""
    notes = Notes()
    drafts = [d for sheet in shapes.sheets_for(source, shapes.TOOLS, notes) for d in _drafts(sheet, notes)]
    tasks = [_task(draft) for draft in _with_offers(drafts, seed, notes)]
    if len({task.task_class for task in tasks}) == 1:
        some, lacking = ("Every", "over") if drafts[0].needs_tool else ("No", "under")
        notes.add(f"{some} task needs a tool, so {lacking}-calls cannot be measured.")
    if twice := count_conflicts(((family_of(d.question), canonical(d.offer)), d.needs_tool) for d in drafts):
        notes.add(f"{twice:,} task(s) are labelled both ways, so no agent can be right in every row.")
    return as_data(stratified_order(tasks, lambda t: t.task_class, lambda t: t.question, seed), notes.all())


def _drafts(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    if shapes.is_when2call(sheet):
        return _when2call(sheet, notes)
    return _bfcl(sheet, notes) if shapes.is_bfcl(sheet) else _table(sheet, notes)


def _table(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    question, label = sheet.needed("question"), sheet.needed("needs_tool", "label")
    tools, required, family = sheet.column("tools"), sheet.column("required"), sheet.column("family")
    if tools is None and sheet.has("function"):
        tools = "function"
    answer = sheets.answer_reader(sheet.rows, sheet.column("answer"), notes)
    sheet.note_unused(notes, question, label, tools, required, family, sheet.column("answer"))
    if not sheet.names("needs_tool"):
        notes.add(
            "The column 'label' was read as needs_tool: yes, 1 or positive means that a tool is needed."
        )
    for row in sheet.rows:
        text = sheets.question_text(row, question)
        needs = _POLARITY.get(cells.as_text(row.get(label)).casefold())
        if needs is None:
            needs = cells.flag(row, label, sheet.columns[label])
        needed = _functions(row, required, "required")
        if needed and not needs:
            raise row.error("required names a tool, yet the task needs none. Clear it or change the label.")
        offer = _functions(row, tools, "tools") or needed
        names = _required(row, needs, offer, needed)
        yield _Draft(text, needs, offer, names, sheets.identifier(row, family, "family"), answer(row))


def _when2call(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    sheet.refuse_roles("When2Call", "answer", "required")
    question, tools, family = sheet.needed("question"), sheet.column("tools"), sheet.column("family")
    notes.add("Read as When2Call: only tool_call rows need a call; asking back or declining needs none.")
    for row in sheet.rows:
        verdict = cells.text(row, column_key("correct_answer"), "correct_answer")
        if (needs := _WHEN2CALL.get(column_key(verdict))) is None:
            raise row.error(
                f"correct_answer is {quote_value(verdict)}. "
                "Write tool_call, request_for_info or cannot_answer."
            )
        offer = _functions(row, tools, "tools")
        needed = _functions(row, column_key("target_tool"), "target_tool") if needs else ()
        if offer:
            names = _required(row, needs, offer, needed)
            yield _Draft(
                sheets.question_text(row, question),
                needs,
                offer,
                names,
                sheets.identifier(row, family, "family"),
            )
        else:
            notes.count(_NO_TOOLS)


def _bfcl(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    sheet.refuse_roles("BFCL", "answer", "required", "tools")
    question, family = sheet.needed("question"), sheet.column("family")
    notes.add("Read as BFCL: irrelevance rows need no call, and the other categories need one.")
    for row in sheet.rows:
        needs = _bfcl_label(row)
        offer = _functions(row, "function", "function")
        turns = cells.parse_nested(row.get(question))
        text = sheets.sole_message(turns) if isinstance(turns, list) else sheets.question_text(row, question)
        if not text or not text.strip():
            notes.count("Dropped {n} row(s) that are not one user message: system prompts or several turns.")
        elif not offer:
            notes.count(_NO_TOOLS)
        else:
            text = cells.checked_text(row, text, "the question")
            yield _Draft(
                text, needs, offer, _required(row, needs, offer, ()), sheets.identifier(row, family, "family")
            )


def _bfcl_label(row: Row) -> bool:
    """Whether a BFCL row needs a call, by the category in its id or in its file's name."""
    for name in (cells.text(row, "id", "id"), Path(row.origin.file).name):
        if category := _BFCL.match(name.lower()):
            return category[1] != "irrelevance"
    raise row.error(
        "neither the id nor the file's name gives a single-turn BFCL category, such as simple or "
        "irrelevance. Add a needs_tool column."
    )


def _required(
    row: Row, needs: bool, offer: tuple[Json, ...], needed: tuple[Json, ...]
) -> tuple[str, ...] | None:
    """The names of the required tools. None if one is needed, but the row does not say which of several."""
    if not needs:
        return ()
    names = [function["name"] for function in offer]
    found = set()
    for name in (function["name"] for function in needed):
        matches = (
            [name] if name in names else [other for other in names if column_key(other) == column_key(name)]
        )
        if len(matches) != 1:
            raise row.error(
                f"the required tool {quote_value(name)} is not on offer. Add it to the row's tools."
            )
        found.add(matches[0])
    return tuple(sorted(found)) or (tuple(names) if len(names) == 1 else None)


def _with_offers(drafts: list[_Draft], seed: int, notes: Notes) -> list[_Draft]:
    """Give tools to the rows that name none, so that what is on offer does not give the label away."""
    search = _default_function("search", "Search the web and other outside sources for information.")
    labels_with_tools = {draft.needs_tool for draft in drafts if draft.offer}
    done, blank = [], []
    for draft in drafts:
        if draft.offer:
            done.append(draft)
        elif not labels_with_tools or (draft.needs_tool and True in labels_with_tools):
            notes.count(f"{{n}} {FILLED_IN} and are offered a generic search tool.")
            required = (search["name"],) if draft.needs_tool else ()
            done.append(replace(draft, offer=(search,), required=required))
        else:
            blank.append(draft)
    lenders = [draft for draft in done if draft.needs_tool] or done
    lenders = seeded_order(lenders, lambda d: d.question, seed, "lend", order=_Draft.sort_key)
    offers = cycle([draft.offer for draft in lenders])
    for draft in seeded_order(blank, lambda d: d.question, seed, "borrow", order=_Draft.sort_key):
        notes.count(
            f"{{n}} {FILLED_IN} and were given those of other rows, so that the offer does not show "
            "the label. A tool whose name matches the question can still hint at it."
        )
        done.append(replace(draft, offer=next(offers)))
    return done


def _task(draft: _Draft) -> Task:
    names = _api_names([function["name"] for function in draft.offer])
    plain = ({k: v for k, v in function.items() if k != _HINT} for function in draft.offer)
    return Task(
        question=draft.question,
        tools=tuple(_tool_spec(function, names[function["name"]]) for function in plain),
        task_class="external" if draft.needs_tool else "internal",
        required=None if draft.required is None else tuple(names[name] for name in draft.required),
        family=draft.family or family_of(draft.question),
        answer=draft.answer,
        hints=tuple((names[one["name"]], one[_HINT]) for one in draft.offer if _HINT in one),
    )


def _default_function(name: str, description: str = "") -> Json:
    """A function for a tool that is given without parameters. It takes one string, `query`."""
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    return {"name": name, **({"description": description} if description else {}), "parameters": parameters}


def _functions(row: Row, column: str | None, role: str) -> tuple[Json, ...]:
    """The tools in a cell, each as name, description and parameters, under the names that the file gives
    them.
    """
    found: dict[str, Json] = {}
    for entry in _entries(row, row.get(column), role):
        function = _function(row, entry, role)
        if isinstance(entry, dict) and (hint := read_only_hint(entry.get("function"), entry)) is not None:
            function = {**function, _HINT: hint}
        if found.setdefault(function["name"], function) != function:
            raise row.error(
                f"{role} has two different tools named {quote_value(function['name'])}. Rename one."
            )
        if len(found) > MAX_TOOLS:
            raise row.error(f"{role} has more than the limit of {MAX_TOOLS} tools. Offer fewer.")
    return tuple(found.values())


def _entries(row: Row, value: Any, role: str) -> list[Any]:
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
        entry = _default_function(entry)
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
        return _default_function(name, description)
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


def _api_names(names: Sequence[str]) -> dict[str, str]:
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


def _tool_spec(function: Json, name: str) -> ToolSpec:
    """The tool in the Chat Completions shape. If `name` lost letters, the original is the description."""
    lost = any(c.isalpha() and _safe_name(c) == "tool" for c in function["name"])
    described = {"description": function["name"]} if lost and "description" not in function else {}
    return {"type": "function", "function": {**function, **described, "name": name}}
