"""JSON and JSON Lines as tables."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from knowdo.core.errors import InputError
from knowdo.data.tables.grid import table_of
from knowdo.data.tables.rows import MAX_DEPTH, MAX_WHOLE, Origin, ReadOptions, Row, Table, key, keyed, shown

Numbered = tuple[int, Any]

_PEEK = 200
_WRAPPERS = 3
_NESTING = frozenset({dict, list})
_SPACE = re.compile(r"[\s\ufeff\x1e]*")
_BETWEEN = re.compile(r"[\s,\ufeff\x1e]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for name, value in pairs:
            if found[name] is not value and found[name] != value:
                raise ValueError(f"the key {shown(name)} occurs twice")
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
)


def parse(text: str) -> Any:
    """One JSON value. ValueError if it is broken, too deep, or gives a key two values."""
    value, end = _next_value(text, _skip(_SPACE, text, 0))
    if _skip(_BETWEEN, text, end) < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _next_value(text: str, at: int) -> tuple[Any, int]:
    too_deep = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
    try:
        value, end = _DECODER.raw_decode(text, at)
    except RecursionError:
        raise ValueError(too_deep) from None
    if text.count("{", at, end) + text.count("[", at, end) > MAX_DEPTH and deeper(value, MAX_DEPTH):
        raise ValueError(too_deep)
    return value, end


def deeper(value: Any, limit: int) -> bool:
    level = [value] if type(value) in _NESTING else []
    for _ in range(limit):
        inner = (v.values() if type(v) is dict else v for v in level)
        if not (level := [child for children in inner for child in children if type(child) in _NESTING]):
            return False
    return True


def json_tables(lines: Iterator[str], name: str, size: int, reading: ReadOptions) -> Iterator[Table]:
    start: list[str] = []
    filled: list[str] = []
    for line in lines:
        start.append(line)
        filled += [line] if line.strip() else []
        if len(filled) == 3:
            break
    origin = Origin(name)
    if _one_to_a_line(filled):
        yield from values_table(_each_line(chain(start, lines), origin, reading), origin, reading)
        return
    if size > MAX_WHOLE:
        raise InputError(f"{name} is over the limit of {MAX_WHOLE:,} bytes for JSON. Save it as JSON Lines.")
    text = "".join(chain(start, lines))
    values = list(_each_value(text, origin))
    if len(values) == 1 and isinstance(values[0][1], dict) and not text.lstrip().startswith("["):
        yield from _unwrapped(values[0], name, (), reading)
    else:
        yield from values_table(iter(values), origin, reading)


def _one_to_a_line(lines: list[str]) -> bool:
    whole = [_is_value(line) for line in lines] if len(lines) > 1 else [False]
    # A broken first line is told from the start of a document by the unindented rows after it.
    return whole[0] or (len(whole) == 3 and all(whole[1:]) and all(line[0] == "{" for line in lines))


def _is_value(line: str) -> bool:
    try:
        value = parse(line)
    except ValueError:
        return False
    return isinstance(value, dict) or (
        isinstance(value, list) and not any(isinstance(v, dict) for v in value)
    )


def _each_line(lines: Iterable[str], origin: Origin, reading: ReadOptions) -> Iterator[Numbered]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, parse(line)
            except ValueError as error:
                reading.bad(broken_json(error, origin, number))


def _each_value(text: str, origin: Origin) -> Iterator[Numbered]:
    """The values at the top of a text, with the items of a list in its place, each with its line."""
    at = counted = 0
    line, listed = 1, False
    while (at := _skip(_BETWEEN, text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] == "[]"[listed]:
            at, listed = at + 1, not listed
            continue
        try:
            value, at = _next_value(text, at)
        except ValueError as error:
            raise broken_json(error, origin, getattr(error, "lineno", line)) from None
        yield line, value
    if listed:
        raise origin.error(line, "the list never closes. Add the ], or check that the file is complete.")


def broken_json(error: ValueError, origin: Origin, line: int) -> InputError:
    if not isinstance(error, json.JSONDecodeError):
        return origin.error(line, f"cannot read this JSON: {str(error).split(':')[0]}. Mend or remove it.")
    near = error.doc[error.pos : error.pos + 40].strip()
    mend = "Mend or remove it." if near else "Check that the file is complete."
    if "control character" in error.msg:
        mend = "Close the text's quote, or write a line break or tab in it as \\n or \\t."
    elif near.startswith(("'", "\u201c", "\u201d", "True", "False", "None")):
        mend = 'JSON has straight double quotes ("), true, false and null.'
    elif near.startswith(("//", "/*", "#")):
        mend = "Remove the comment."
    elif near.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        mend = f"Remove the comma before {near[0]}."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return origin.error(line, f"not valid JSON ({cause}, at column {error.colno}). {mend}")


def _unwrapped(top: Numbered, name: str, path: tuple[str, ...], reading: ReadOptions) -> Iterator[Table]:
    """The tables in an object: rows under a key, rows by id, columns by name, or the one row that it is."""
    line, value = top
    origin = Origin(name, "item", f"key {shown('.'.join(path))}" if path else "")
    if isinstance(value, list):
        if any(isinstance(item, dict | list) for item in value):
            yield from values_table(enumerate(value, 1), origin, reading)
        return
    if not isinstance(value, dict) or not value or len(path) > _WRAPPERS:
        return
    own = [cell for column, cell in value.items() if key(column) in reading.known]
    children = list(value.values())
    wraps = any(_rows(child, reading) for child in children)
    if isinstance(value.get("columns"), list) and _all(list, value.get("data")):
        yield from values_table(enumerate([value["columns"], *value["data"]]), origin, reading)
    elif reading.chats and any(_all(dict, cell) and cell[0].keys() & {"role", "from"} for cell in own):
        yield from values_table(iter([top]), Origin(name, "line", origin.part), reading)
    elif len(own) > 1 and not wraps and (rows := _transposed(value)):
        yield from values_table(enumerate(rows, 1), origin, reading)
    elif not wraps and any(not isinstance(cell, dict | list) for cell in own):
        yield from values_table(iter([top]), Origin(name, "line", origin.part), reading)
    elif _all(dict, children) and any(_is_row(child, reading) for child in children):
        by_id = (child if "id" in child else {"id": id_, **child} for id_, child in value.items())
        yield from values_table(enumerate(by_id, 1), origin, reading)
    else:
        found = False
        for column, child in value.items():
            for table in _unwrapped((line, child), name, (*path, column), reading):
                found = True
                yield table
        if not found and not path:
            yield from values_table(iter([top]), Origin(name), reading)


def _all(kind: type, values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _is_row(value: Any, reading: ReadOptions) -> bool:
    return isinstance(value, dict) and sum(key(column) in reading.known for column in value) > 1


def _rows(value: Any, reading: ReadOptions) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list) and any(_is_row(item, reading) for item in items)


def _transposed(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a data frame saved by column; none if it is not one."""
    cells = list(columns.values())
    if _all(list, cells) and len({len(column) for column in cells}) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]
    if _all(dict, cells) and all(column.keys() == cells[0].keys() for column in cells):
        return [{name: column[index] for name, column in columns.items()} for index in cells[0]]
    return []


def values_table(values: Iterator[Numbered], origin: Origin, reading: ReadOptions) -> Iterator[Table]:
    first = next(values, None)
    if first is None:
        return
    values = chain([first], values)
    if isinstance(first[1], list):
        grid = ((number, value if isinstance(value, list) else [value]) for number, value in values)
        yield from filter(None, [table_of(grid, origin, reading)])
        return
    columns: dict[str, str] = {}
    rows = _objects(values, columns, origin, reading)
    head = list(islice(rows, _PEEK))
    yield Table(origin, columns, chain(head, rows))


def _objects(
    values: Iterator[Numbered], columns: dict[str, str], origin: Origin, reading: ReadOptions
) -> Iterator[Row]:
    names: list[str] = []
    keys: list[str] = []
    for number, value in values:
        if not isinstance(value, dict):
            reading.bad(origin.error(number, f"{shown(value)} is not an object. Write each row as {{...}}."))
            continue
        if list(value) != names:
            names = list(value)
            keys = [key(name) for name in names]
            for column, name in zip(keys, names, strict=True):
                columns.setdefault(column, name)
        cells = dict(zip(keys, value.values(), strict=False))
        if cells:
            yield Row(origin, number, cells if len(cells) == len(keys) else keyed(keys, [*value.values()]))
