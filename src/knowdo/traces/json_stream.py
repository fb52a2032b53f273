"""The records of JSON Lines, or of JSON documents of any size, one at a time.

A streaming parser such as ijson stops at the first broken item, gives no line numbers and refuses NaN. This
reader parses each item with the standard decoder, and resumes after a broken one.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from knowdo.core.types import Json
from knowdo.data.tables.json_rows import json_error
from knowdo.data.tables.rows import Origin
from knowdo.traces.accounting import BrokenCall
from knowdo.traces.markup import mentions_call
from knowdo.traces.values import MAX_RECORD, Loss, leading_value, parse_json, value_at

CHUNK = 1 << 18
_TOO_LONG = f"it is longer than the limit of {MAX_RECORD:,} characters"
_CUT = "the file ends in the middle of it"

_GAP = re.compile(r"[\s,:\ufeff\x1e\x1a`]*")

CONTAINERS = frozenset(
    {"resourceSpans", "scopeSpans", "instrumentationLibrarySpans", "batches", "spans"}
    | {"resource_spans", "scope_spans", "resourceLogs", "scopeLogs", "logRecords"}
    | {"resource_logs", "scope_logs", "log_records", "observations", "samples"}
    | {"data", "results", "episodes", "records", "rows", "items", "traces", "runs", "logs", "decisions"}
    | {"simulations"}
)
"""Keys whose lists hold records."""

_AT_ONCE = 8_000_000
"""A larger object is read key by key."""
_MAX_LEVELS = 6
_SNIFFED = 9
_AHEAD = 20_000
_NOTHING: Json = {}


class JsonRecord(NamedTuple):
    """A line of JSON Lines, an item of a document's list, or a whole document."""

    value: Any
    line: int
    item: int = 0
    """Its number in a document's list."""
    around: Json = _NOTHING
    """What the objects that hold it say about it."""
    remnant: bool = False
    """It is the rest of an object whose records have already been yielded."""
    size: int = 0
    """About how many characters it was read from."""
    unit: str = "line"
    """What `line` counts."""

    @property
    def at(self) -> str:
        """Its place in the file."""
        if not self.item:
            return f"{self.unit} {self.line}"
        return f"item {self.item}" if self.line == 1 else f"line {self.line}, item {self.item}"


def enclosing_keys(around: Json, holder: Json) -> Json:
    """`around`, with those keys of `holder` that the records inside it need."""
    return around | {name: holder[name] for name in ("eval", "status", "resource", "info") if name in holder}


def is_json_lines(text: TextIO) -> bool:
    """Whether it is JSON Lines, going by several lines, since the first may be broken."""
    text.seek(0)
    whole: list[bool] = []
    room = MAX_RECORD
    while len(whole) < _SNIFFED and room > 0 and (line := text.readline(_AT_ONCE)):
        room -= len(line) + 100
        if len(line) == _AT_ONCE and not whole:
            while room > 0 and line and not line.endswith("\n"):
                room -= len(line := text.readline(CHUNK))
            whole.append(False)
        elif line.strip():
            whole.append(_is_whole(line if whole else line.lstrip()))
    text.seek(0)
    return len(whole) > 1 and (whole[0] or all(whole[1:]) or 2 * sum(whole) >= len(whole) > 3)


def _is_whole(line: str) -> bool:
    try:
        return isinstance(parse_json(line := line.lstrip("\ufeff\x1e")), dict | list) and line[0] in "{["
    except ValueError:
        return False


def line_records(lines: Iterable[str], name: str, skip: Callable[[str], None]) -> Iterator[JsonRecord]:
    """The records of JSON Lines. Each broken line is reported to `skip`."""
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            try:
                value, end = leading_value(line)
                if end < len(line) and line[end:] != ",":
                    raise json.JSONDecodeError("Extra data", line, end)
            except ValueError as error:
                skip(_broken(str(json_error(error, Origin(name), number)), line))
            else:
                yield JsonRecord(value, number, size=end)


def _broken(message: str, text: str) -> str:
    return BrokenCall(message) if mentions_call(text) else message


class DocumentReader:
    """Reads JSON documents. Of an object that is large or broken, the whole records in its lists are read."""

    def __init__(
        self, chunks: Iterator[str], name: str, is_record: Callable[[Json], bool], skip: Callable[[str], None]
    ) -> None:
        self._window, self._name, self._is_record, self._skip = _Window(chunks), name, is_record, skip
        self._ended = False

    def records(self) -> Iterator[JsonRecord]:
        """Each document, or each item of one that is a list."""
        while character := self._window.peek():
            if character == "[":
                yield from self._items(_NOTHING, 0)
            else:
                yield from self._record(0, _NOTHING, 0)

    def _items(self, around: Json, level: int) -> Iterator[JsonRecord]:
        window, item = self._window, 0
        window.skip_character()
        while (character := window.peek()) not in ("]", ""):
            item += 1
            yield from self._record(item, around, level)
        if character:
            window.skip_character()
        elif not self._ended:
            self._ended = True
            self._skip(Loss(f"{self._name}, line {window.line}: the file ends before its list does."))

    def _record(self, item: int, around: Json, level: int) -> Iterator[JsonRecord]:
        window = self._window
        record, indent = JsonRecord(None, window.line, item, around), window.indent
        before = window.passed
        splits = window.peek() == "{" and level < _MAX_LEVELS
        try:
            try:
                value, remnant = window.value(_AT_ONCE if splits else MAX_RECORD), False
            except _BrokenJson:
                if not splits:
                    raise
                value, remnant = yield from self._keys(around, level)
        except _BrokenJson as error:
            if not self._ended:
                ahead = window.ahead()
                self._ended = not window.resume(indent)
                said = f"{self._name}, {record.at}: {error}."
                self._skip(
                    Loss(f"{said} Nothing after it could be read.") if self._ended else _broken(said, ahead)
                )
        else:
            yield record._replace(value=value, remnant=remnant, size=window.passed - before)

    def _keys(self, around: Json, level: int) -> Generator[JsonRecord, None, tuple[Json, bool]]:
        """Read an object key by key and yield the records in its lists. Returns the rest, and if it had
        any.
        """
        window, room, split = self._window, MAX_RECORD, False
        head: Json = {}
        window.skip_character()
        while window.peek() == '"':
            before = window.passed
            name = window.value(room)
            if window.peek() == "[" and name in CONTAINERS and not self._is_record(head):
                split = True
                yield from self._items(enclosing_keys(around, head), level + 1)
                continue
            head[name] = window.value(room)
            if (room := room - (window.passed - before)) < 0:
                raise _BrokenJson(_TOO_LONG)
        if window.peek() == "}":
            window.skip_character()
        elif window.peek():
            raise _BrokenJson(f"not valid JSON (a key in double quotes is missing in line {window.line})")
        elif not self._ended:
            raise _BrokenJson(_CUT)
        return head, split


class _BrokenJson(Exception):
    """A value is invalid, too long or cut short."""


class _Window:
    """The part of a text that is being read."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks
        self._returned: deque[str] = deque()
        self._text, self._at = "", 0
        self.line = 1
        self.passed = 0
        self.indent: str | None = ""
        """What stands before the next value on its line, if that is only space."""

    def _grow(self, size: int) -> bool:
        parts = [self._text[self._at :]]
        while size > 0 and (chunk := self._returned.popleft() if self._returned else next(self._chunks, "")):
            parts.append(chunk)
            size -= len(chunk)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _shrink(self) -> None:
        """Give back most of a large window, since each decoding error costs time in proportion to it."""
        if len(text := self._text) > 4 * CHUNK:
            starts = reversed(range(self._at, len(text), CHUNK))
            self._returned.extendleft(text[start : start + CHUNK] for start in starts)
            self._text, self._at = "", 0

    def advance(self, count: int) -> None:
        """Move past `count` characters."""
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count
        self.passed += count
        self.indent = None

    def peek(self) -> str:
        """The next character that is not space or a separator, or "" at the end."""
        while True:
            if gap := (_GAP.match(self._text, self._at) or [""])[0]:
                _, newline, last = gap.rpartition("\n")
                indent = last if newline else None if self.indent is None else self.indent + last
                self.advance(len(gap))
                self.indent = None if indent is None or indent.strip() or len(indent) > 200 else indent
            if self._at < len(self._text) or not self._grow(1):
                return self._text[self._at : self._at + 1]

    def ahead(self) -> str:
        """Some of the text that comes next."""
        if self._at == len(self._text):
            self._grow(1)
        return self._text[self._at : self._at + _AHEAD]

    def skip_character(self) -> None:
        """Move past the character that `peek` gives."""
        self.advance(len(self.peek()))

    def value(self, limit: int) -> Any:
        """Read the next value, which may have at most `limit` characters."""
        while True:
            try:
                value, end = value_at(self._text, self._at)
                size = end - self._at
                # A number may go on beyond the window.
                if end < len(self._text) - 2 or isinstance(value, dict | list | str) or not self._grow(1):
                    self.advance(size)
                    return value
                continue
            except json.JSONDecodeError as error:
                short = error.pos > len(self._text) - 10 or error.msg.startswith("Unterminated")
                line = self.line + self._text.count("\n", self._at, error.pos)
                fault = _BrokenJson(f"not valid JSON ({error.msg.removesuffix(' at')}, in line {line})")
            except ValueError as error:
                short, fault = False, _BrokenJson(str(error).split(":")[0])
            if short and (size := len(self._text) - self._at) > limit:
                fault = _BrokenJson(_TOO_LONG)
            elif short and self._grow(max(1, min(size, limit - size))):
                continue
            elif short:
                fault = _BrokenJson(_CUT)
            self._shrink()
            raise fault

    def resume(self, indent: str | None) -> bool:
        """Go to the next line on which a value like the broken one could begin, or else to the end."""
        after = re.compile(rf"\n(?={indent}\{{|(?!{indent})[ \t]*[\]}}])" if indent is not None else "(?!)")
        while not (match := after.search(self._text, self._at)):
            self.advance(max(0, len(self._text) - self._at - 256))
            if not self._grow(1):
                self.advance(len(self._text))
                return False
        self.advance(match.start() - self._at)
        return True
