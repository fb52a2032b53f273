"""Reading JSON and JSON Lines as tables, in the layouts that people and data-frame libraries write."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from knowdo.core.errors import InputError
from knowdo.data.tables.grid import table_of
from knowdo.data.tables.rows import (
    MAX_DEPTH,
    MAX_WHOLE,
    Origin,
    ReadOptions,
    Row,
    Table,
    cells_by_key,
    column_key,
    quote_value,
)

Numbered = tuple[int, Any]
"""A JSON value after its line or item number."""

_ROWS_FOR_COLUMNS = 200
_MAX_WRAPPERS = 3
_NESTING = frozenset({dict, list})
_SPACE = re.compile(r"[\s\ufeff\x1e]*")
_BETWEEN = re.compile(r"[\s,\ufeff\x1e]*")


def _checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict of these pairs. `json` would silently keep the last of two values for one key."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for name, value in pairs:
            if found[name] is not value and found[name] != value:
                raise ValueError(f"the key {quote_value(name)} occurs twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_checked_object)


def parse(text: str) -> Any:
    """Parse one JSON value. Raises ValueError if it is broken, too deep, or gives a key two values."""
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
    if text.count("{", at, end) + text.count("[", at, end) > MAX_DEPTH and is_deeper_than(value, MAX_DEPTH):
        raise ValueError(too_deep)
    return value, end


def is_deeper_than(value: Any, limit: int) -> bool:
    """Whether lists and objects are nested more than `limit` levels deep."""
    level = [value] if type(value) in _NESTING else []
    for _ in range(limit):
        inner = (v.values() if type(v) is dict else v for v in level)
        if not (level := [child for children in inner for child in children if type(child) in _NESTING]):
            return False
    return True


def json_tables(lines: Iterator[str], name: str, size: int, options: ReadOptions) -> Iterator[Table]:
    """The tables in a JSON text of `size` bytes. JSON Lines is streamed, and a document is read whole."""
    start: list[str] = []
    filled: list[str] = []
    for line in lines:
        start.append(line)
        filled += [line] if line.strip() else []
        if len(filled) == 3:
            break
    origin = Origin(name)
    if _is_json_lines(filled):
        yield from values_table(_each_line(chain(start, lines), origin, options), origin, options)
        return
    if size > MAX_WHOLE:
        raise InputError(f"{name} is over the limit of {MAX_WHOLE:,} bytes for JSON. Save it as JSON Lines.")
    text = "".join(chain(start, lines))
    values = list(_each_value(text, origin))
    if len(values) == 1 and isinstance(values[0][1], dict) and not text.lstrip().startswith("["):
        yield from _object_tables(values[0], name, (), options)
    else:
        yield from values_table(iter(values), origin, options)


def _is_json_lines(lines: list[str]) -> bool:
    """Whether these first lines are JSON Lines."""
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


def _each_line(lines: Iterable[str], origin: Origin, options: ReadOptions) -> Iterator[Numbered]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield number, parse(line)
            except ValueError as error:
                options.bad(json_error(error, origin, number))


def _each_value(text: str, origin: Origin) -> Iterator[Numbered]:
    """Each top-level value with its line number. A top-level list yields its items."""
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
            raise json_error(error, origin, getattr(error, "lineno", line)) from None
        yield line, value
    if listed:
        raise origin.error(line, "the list never closes. Add the ], or check that the file is complete.")


def json_error(error: ValueError, origin: Origin, line: int) -> InputError:
    """A JSON error as a message that names the line and says how to fix it."""
    if not isinstance(error, json.JSONDecodeError):
        return origin.error(line, f"cannot read this JSON: {str(error).split(':')[0]}. Fix or remove it.")
    near = error.doc[error.pos : error.pos + 40].strip()
    advice = "Fix or remove it." if near else "Check that the file is complete."
    if "control character" in error.msg:
        advice = "Close the text's quote, or write a line break or tab in it as \\n or \\t."
    elif near.startswith(("'", "\u201c", "\u201d", "True", "False", "None")):
        advice = 'JSON has straight double quotes ("), true, false and null.'
    elif near.startswith(("//", "/*", "#")):
        advice = "Remove the comment."
    elif near.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        advice = f"Remove the comma before {near[0]}."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return origin.error(line, f"not valid JSON ({cause}, at column {error.colno}). {advice}")


def _object_tables(top: Numbered, name: str, path: tuple[str, ...], options: ReadOptions) -> Iterator[Table]:
    """The tables in an object: rows under a key, rows by id, columns by name, or the object as one row."""
    line, value = top
    origin = Origin(name, "item", f"key {quote_value('.'.join(path))}" if path else "")
    if isinstance(value, list):
        if any(isinstance(item, dict | list) for item in value):
            yield from values_table(enumerate(value, 1), origin, options)
        return
    if not isinstance(value, dict) or not value or len(path) > _MAX_WRAPPERS:
        return
    known_cells = [cell for column, cell in value.items() if column_key(column) in options.known]
    children = list(value.values())
    wraps = any(_holds_rows(child, options) for child in children)
    if isinstance(value.get("columns"), list) and _all(list, value.get("data")):
        yield from values_table(enumerate([value["columns"], *value["data"]]), origin, options)
    elif options.chats and any(
        _all(dict, cell) and cell[0].keys() & {"role", "from"} and not _is_row(cell[0], options)
        for cell in known_cells
    ):
        yield from values_table(iter([top]), Origin(name, "line", origin.part), options)
    elif len(known_cells) > 1 and not wraps and (rows := _transposed(value)):
        yield from values_table(enumerate(rows, 1), origin, options)
    elif not wraps and any(not isinstance(cell, dict | list) for cell in known_cells):
        yield from values_table(iter([top]), Origin(name, "line", origin.part), options)
    elif _all(dict, children) and any(_is_row(child, options) for child in children):
        by_id = (child if "id" in child else {"id": id_, **child} for id_, child in value.items())
        yield from values_table(enumerate(by_id, 1), origin, options)
    else:
        found = False
        for column, child in value.items():
            for table in _object_tables((line, child), name, (*path, column), options):
                found = True
                yield table
        if not found and not path:
            yield from values_table(iter([top]), Origin(name), options)


def _all(kind: type, values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _is_row(value: Any, options: ReadOptions) -> bool:
    return isinstance(value, dict) and sum(column_key(column) in options.known for column in value) > 1


def _holds_rows(value: Any, options: ReadOptions) -> bool:
    """Whether a list or an object contains rows."""
    items = list(value.values()) if isinstance(value, dict) else value
    return isinstance(items, list) and any(_is_row(item, options) for item in items)


def _transposed(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a data frame that was saved by column. Empty if it is not one."""
    cells = list(columns.values())
    if _all(list, cells) and len({len(column) for column in cells}) == 1:
        return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]
    if _all(dict, cells) and all(column.keys() == cells[0].keys() for column in cells):
        return [{name: column[index] for name, column in columns.items()} for index in cells[0]]
    return []


def values_table(values: Iterator[Numbered], origin: Origin, options: ReadOptions) -> Iterator[Table]:
    """The table whose rows are these objects, or these lists under a header. Nothing if there are none."""
    first = next(values, None)
    if first is None:
        return
    values = chain([first], values)
    if isinstance(first[1], list):
        grid = ((number, value if isinstance(value, list) else [value]) for number, value in values)
        yield from filter(None, [table_of(grid, origin, options)])
        return
    columns: dict[str, str] = {}
    rows = _objects(values, columns, origin, options)
    head = list(islice(rows, _ROWS_FOR_COLUMNS))
    yield Table(origin, columns, chain(head, rows))


def _objects(
    values: Iterator[Numbered], columns: dict[str, str], origin: Origin, options: ReadOptions
) -> Iterator[Row]:
    names: list[str] = []
    keys: list[str] = []
    for number, value in values:
        if not isinstance(value, dict):
            options.bad(
                origin.error(number, f"{quote_value(value)} is not an object. Write each row as {{...}}.")
            )
            continue
        if list(value) != names:
            names = list(value)
            keys = [column_key(name) for name in names]
            for column, name in zip(keys, names, strict=True):
                columns.setdefault(column, name)
        cells = dict(zip(keys, value.values(), strict=False))
        if cells:
            yield Row(
                origin, number, cells if len(cells) == len(keys) else cells_by_key(keys, [*value.values()])
            )
