"""A scan's findings as CSV or JSON Lines, and its flagged situations as items."""

import csv
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.report.files import replacing
from knowdo.report.page import printable
from knowdo.scans.metrics import Finding

_COLUMNS = ("kind", "file", "place", "episode", "detail", "quote")
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def paths(target: Path) -> tuple[Path, Path]:
    """Of the findings and of the items."""
    if target.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
        raise InputError(f"Cannot tell what to write in {target}. End --export's name with .csv or .jsonl.")
    return target, target.with_suffix(".items.jsonl")


def export(findings: Iterable[Finding], target: Path) -> int:
    """Returns the number of items. With none, an earlier export's items are removed."""
    items: dict[str, Json] = {}
    as_csv = target.suffix.lower() == ".csv"
    with replacing(target) as file:
        sheet = csv.writer(file, quoting=csv.QUOTE_ALL)
        if as_csv:
            file.write("\ufeff")  # by which Excel knows UTF-8
            sheet.writerow(_COLUMNS)
        for found in findings:
            cells = found.kind, found.file, found.at, found.episode, found.detail, found.quote
            if as_csv:
                sheet.writerow(map(_inert, cells))
            else:
                file.write(json.dumps(dict(zip(_COLUMNS, cells, strict=True))) + "\n")
            if found.item:
                same = json.dumps([found.item["question"], found.item["tools"]])
                items.setdefault(same, {"id": f"{found.kind}: {found.file}, {found.at}", **found.item})
    beside = paths(target)[1]
    with replacing(beside) as file:
        file.writelines(json.dumps(item) + "\n" for item in items.values())
    if not items:
        beside.unlink()
        _seal(beside).unlink(missing_ok=True)
    for path in (target, beside):
        if path.is_file():
            with replacing(_seal(path)) as file:
                file.write(_digest(path))
    return len(items)


def is_unedited(path: Path) -> bool:
    """Whether an export is as it was written. Saving it with other line ends is no edit."""
    return _seal(path).is_file() and _seal(path).read_bytes().strip() == _digest(path).encode()


def _seal(path: Path) -> Path:
    """A hidden file beside it, since neither CSV nor JSON Lines has comments."""
    return path.with_name(f".{path.name}.seal")


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for line in file:
            digest.update(line.rstrip(b"\r\n") + b"\n")
    return digest.hexdigest()


def _inert(cell: str) -> str:
    """A spreadsheet reads a cell that begins with an apostrophe as text."""
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA) or text[:1] in ("\t", "\n") else text
