"""The sheets of an xlsx workbook."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from knowdo.core.errors import InputError, one_line
from knowdo.files.tables.grid import table_of
from knowdo.files.tables.rows import MAX_WHOLE, Origin, Reading, Table, shown

MAX_CELLS = 20_000_000

_COLUMN = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]{1,9})\d""")
_ROW = re.compile(rb"""\sr\s*=\s*["'][A-Za-z]*(\d{1,12})""")


def workbook_tables(file: BinaryIO, name: str, reading: Reading) -> Iterator[Table]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with _guarded(name):
        _check_size(file, name)
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
    for sheet in book.sheets_metadata:
        if sheet.typ != SheetTypeEnum.WorkSheet:
            continue
        if sheet.visible != SheetVisibleEnum.Visible:
            reading.note(f"Skipped the hidden sheet {shown(sheet.name)}.")
            continue
        with _guarded(name):
            grid = book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
        origin = Origin(name, "row", f"sheet {shown(sheet.name)}")
        if table := table_of(enumerate(grid, 1), origin, reading):
            yield table


@contextmanager
def _guarded(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in the Rust reader is not an Exception.
        raise InputError(
            f"{name} is not a readable xlsx workbook ({one_line(error, 80)}). Save it again as xlsx or CSV."
        ) from None


def _check_size(file: BinaryIO, name: str) -> None:
    with zipfile.ZipFile(file) as archive:
        parts = archive.infolist()
        if not any(part.filename.lower().endswith("workbook.xml") for part in parts):
            raise InputError(f"{name} is an archive but not an xlsx workbook. Unpack it, or save it as xlsx.")
        if sum(part.file_size for part in parts) > MAX_WHOLE:
            raise InputError(f"{name} unpacks to more than the limit of {MAX_WHOLE:,} bytes. Save it as CSV.")
        # Reading each part also proves its stated size. A sheet is laid out in memory as a full
        # rectangle, so one far cell in a tiny file could take gigabytes.
        for part in parts:
            with archive.open(part) as packed:
                xml = packed.read(part.file_size + 1)
            if b"sheetData" in xml and _area(xml) > MAX_CELLS:
                raise InputError(
                    f"{name} has a sheet that spans more than the limit of {MAX_CELLS:,} cells. "
                    "Delete the cells far from the table, or save it as CSV."
                )


def _area(xml: bytes) -> int:
    width = 0
    for letter in max(
        {c.upper() for c in set(_COLUMN.findall(xml))}, key=lambda c: (len(c), c), default=b"A"
    ):
        width = width * 26 + letter - ord("A") + 1
    return width * max(map(int, set(_ROW.findall(xml))), default=1)
