"""Reading CSV, TSV and the like with the `csv` module, after finding the separator and the quoting.

`csv.Sniffer` is not used, because it does not know the expected column names, by which the header is told
from the titles above it.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from knowdo.core.errors import InputError
from knowdo.data.tables.grid import HEADER_ROWS, Line, find_header, table_of
from knowdo.data.tables.rows import MAX_CELL, Origin, ReadOptions, Table, column_key

_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.I)
_SAMPLE = 2000
_MAX_LINES = 10_000
"""The most lines that one record of a damaged log may span."""


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quote: str | None = '"'

    def split(self, lines: Iterable[str], strict: bool) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )


def delimited_table(lines: Iterator[str], name: str, options: ReadOptions) -> Table | None:
    """The table in these lines, or None if they are all blank."""
    # The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    sample = _sample(lines)
    declared = _DECLARED.fullmatch(sample[0]) if sample else None
    separators = _SEPARATORS
    if declared and declared[1] not in "\"' ":
        separators, sample[0] = declared[1], "\n"
    dialect = max(map(_Dialect, separators), key=lambda dialect: _score(dialect, sample, options.known))
    dialect = _quoting(dialect, sample, options.known)
    origin = Origin(name, separator=dialect.separator)
    if options.salvage and (head := _head(dialect, sample)):
        width = len(head[find_header(head, options.known)[0]][1])
        return table_of(
            _salvage_records(chain(sample, lines), dialect, width, origin, options), origin, options
        )
    return table_of(_records(chain(sample, lines), dialect, origin, options), origin, options)


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE):
        sample.append(line)
        size += len(line)
        if size > 2 * MAX_CELL:
            break
    return sample


def _head(dialect: _Dialect, sample: list[str]) -> list[Line]:
    """The first records that are not empty, as far as they can be parsed."""
    head: list[Line] = []
    records = dialect.split(sample, strict=False)
    try:
        for cells in islice(filter(None, records), HEADER_ROWS):
            head.append((records.line_num, cells))
    except csv.Error:
        pass
    return head


def _score(dialect: _Dialect, sample: list[str], known: frozenset[str]) -> tuple[int, bool, float, int]:
    """A score for a separator: known column names first, then several columns, then rows of equal width."""
    head = _head(dialect, sample)
    if not head:
        return 0, False, 0, 0
    at, hits = find_header(head, known)
    width = len(head[at][1])
    return hits, width > 1, sum(len(cells) == width for _, cells in head) / len(head), width


def _quoting(dialect: _Dialect, sample: list[str], known: frozenset[str]) -> _Dialect:
    """The dialect with the quote character that the sample uses, which may be none."""
    head = _head(dialect, sample)
    if not head:
        return dialect
    line, header = head[find_header(head, known)[0]]
    if all(len(name) > 2 and name[0] == name[-1] == "'" and column_key(name) for name in header):
        return replace(dialect, quote="'")
    # Programs that write tabs often quote nothing, so a cell may begin with a quotation.
    body = [text for text in sample[line - 1 :] if text.strip()]
    even = all(text.count(dialect.separator) == len(header) - 1 for text in body)
    if dialect.separator in "\t|" and even and '"' not in sample[line - 1]:
        try:
            list(dialect.split(body, strict=True))
        except csv.Error:
            return replace(dialect, quote=None)
    return dialect


def _records(lines: Iterator[str], dialect: _Dialect, origin: Origin, options: ReadOptions) -> Iterator[Line]:
    records = dialect.split(lines, strict=True)
    start = 1
    while True:
        try:
            for cells in records:
                yield start, cells
                start = records.line_num + 1
            return
        except csv.Error as error:
            options.bad(_csv_error(str(error), origin, start))
            start = records.line_num + 1


def _salvage_records(
    lines: Iterator[str], dialect: _Dialect, width: int, origin: Origin, options: ReadOptions
) -> Iterator[Line]:
    """The records of a damaged file, including the lines that an unclosed quote would swallow."""
    taken: list[str] = []
    again: list[str] = []
    start = 1

    def feed() -> Iterator[str]:
        for line in chain(again, lines):
            taken.append(line)
            yield line
            if len(taken) > _MAX_LINES:
                return

    while True:
        try:
            for cells in dialect.split(feed(), strict=True):
                if len(cells) != width and any(s.count(dialect.separator) >= width - 1 for s in taken[1:]):
                    raise csv.Error("end of data")
                if 0 < len(cells) < width and not taken[-1].endswith("\n"):
                    options.bad(origin.error(start, "the file ends before the row does."))
                else:
                    yield start, cells
                start += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            options.bad(_csv_error(str(error) if len(taken) == 1 else "end of data", origin, start))
        # The last line may open a quote of its own. Those before it stand alone, which keeps the time linear.
        again = taken[1:][-1:]
        for number, line in enumerate(taken[1:-1], start + 1):
            if len(cells := _split_line(dialect, line)) == width:
                yield number, cells
            elif line.strip():
                options.bad(origin.error(number, "it follows an open quote and is not a whole row."))
        start += len(taken) - len(again)
        taken.clear()


def _split_line(dialect: _Dialect, line: str) -> list[str]:
    try:
        return next(dialect.split([line], strict=True), [])
    except csv.Error:
        return []


def _csv_error(error: str, origin: Origin, line: int) -> InputError:
    """The csv module's error as a message for the user."""
    if "limit" in error:
        message = (
            f"a cell is longer than the limit of {MAX_CELL:,} characters. Shorten it or close its quote."
        )
    elif "end of data" in error:
        message = "a quote opens here and never closes. Close it, or check that the file is complete."
    else:
        message = 'text follows a closing quote. Quote the whole cell, and write each " inside it as "".'
    return origin.error(line, message)
