"""Reading the sheets of an xlsx workbook with python-calamine, within limits on memory."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from knowdo.core.errors import InputError, one_line
from knowdo.data.tables.grid import table_of
from knowdo.data.tables.rows import MAX_WHOLE, Origin, ReadOptions, Table, quote_value

MAX_CELLS = 20_000_000
MAX_TEXT = 500_000_000

_COLUMN = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]{1,9})\d""")
_SHARED = re.compile(rb"""\st=["']s["'][^<>]{0,99}>\s{0,99}<(?:\w{1,9}:)?v>(\d{1,9})""")
_ROW = re.compile(rb"""\sr\s*=\s*["'][A-Za-z]*(\d{1,12})""")


def workbook_tables(file: BinaryIO, name: str, options: ReadOptions) -> Iterator[Table]:
    """Yield a table for each visible sheet that is not blank."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with _parser_errors(name):
        _check_size(file, name)
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
    for sheet in book.sheets_metadata:
        if sheet.typ != SheetTypeEnum.WorkSheet:
            continue
        if sheet.visible != SheetVisibleEnum.Visible:
            options.note(f"Skipped the hidden sheet {quote_value(sheet.name)}.")
            continue
        with _parser_errors(name):
            cells = book.get_sheet_by_name(sheet.name)
            grid = cells.to_python(skip_empty_area=False)
            _fill_merged(grid, cells.merged_cell_ranges or [])
        origin = Origin(name, "row", f"sheet {quote_value(sheet.name)}")
        if table := table_of(enumerate(grid, 1), origin, options):
            yield table


def _fill_merged(grid: list[list[Any]], ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """Copy a cell that is merged downwards, such as a pair's id, into each of its rows that is not blank."""
    used = [any(cell != "" for cell in row) for row in grid] if ranges else []
    room = MAX_CELLS
    for (top, left), (bottom, _) in ranges:
        rows = range(top + 1, min(bottom + 1, len(grid)))
        if (room := room - len(rows)) < 0:
            raise ValueError("merged cells overlap")
        for row in rows:
            if used[row] and left < len(grid[row]):
                grid[row][left] = grid[top][left]


@contextmanager
def _parser_errors(name: str) -> Iterator[None]:
    """Turn any failure of the workbook's parser into an InputError."""
    try:
        yield
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the Rust reader is not an Exception.
        raise InputError(
            f"{name} is not a readable xlsx workbook ({one_line(error, 80)}). Save it again as xlsx or CSV."
        ) from None


def _check_size(file: BinaryIO, name: str) -> None:
    """Refuse a workbook that would fill the memory, before it is parsed."""
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
        if not any(part.filename.lower().endswith("workbook.xml") for part in parts):
            raise InputError(f"{name} is an archive but not an xlsx workbook. Unpack it, or save it as xlsx.")
        if sum(part.file_size for part in parts) > MAX_WHOLE:
            raise InputError(f"{name} unpacks to more than the limit of {MAX_WHOLE:,} bytes. Save it as CSV.")
        # A sheet is laid out in memory as a full rectangle, so one far cell could take gigabytes.
        lengths: list[int] = []
        uses: Counter[bytes] = Counter()
        for part in parts:
            with archive.open(part) as packed:
                xml = packed.read(part.file_size + 1)
            if part.filename.lower().endswith("sharedstrings.xml"):
                lengths = [len(entry) for entry in re.split(rb"</(?:\w{1,9}:)?si>", xml)]
            uses.update(_SHARED.findall(xml))
            if b"sheetData" in xml and _area(xml) > MAX_CELLS:
                raise InputError(
                    f"{name} has a sheet that spans more than the limit of {MAX_CELLS:,} cells. "
                    "Delete the cells far from the table, or save it as CSV."
                )
        # Each use of a shared text is a copy of it.
        if sum(lengths[int(i)] * n for i, n in uses.items() if int(i) < len(lengths)) > MAX_TEXT:
            raise InputError(f"{name} holds more text than the limit of {MAX_TEXT:,} bytes. Save it as CSV.")


def _area(xml: bytes) -> int:
    """The number of cells from A1 to the farthest cell of a sheet."""
    width = 0
    for letter in max(
        {c.upper() for c in set(_COLUMN.findall(xml))}, key=lambda c: (len(c), c), default=b"A"
    ):
        width = width * 26 + letter - ord("A") + 1
    return width * max(map(int, set(_ROW.findall(xml))), default=1)
