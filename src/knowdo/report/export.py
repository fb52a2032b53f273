"""`scan --export`: writes the findings as CSV or JSON Lines, and the flagged situations as audit items."""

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
_RULE_COLUMNS = ("episode_index", "thread", "message_index", "rule", "rule_text", "facts")
"""The further columns of a CSV file, if the scan had rules."""
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def paths(target: Path) -> tuple[Path, Path]:
    """The file for the findings and the file for the items. Raises InputError for an unknown extension."""
    if target.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
        raise InputError(f"Cannot tell what to write in {target}. End --export's name with .csv or .jsonl.")
    return target, target.with_suffix(".items.jsonl")


def export(findings: Iterable[Finding], target: Path, has_rules: bool = False) -> int:
    """Write the findings and their items, and return the number of items.

    If there are no items, those of an earlier export are removed.
    """
    items: dict[str, Json] = {}
    as_csv = target.suffix.lower() == ".csv"
    columns = _COLUMNS + _RULE_COLUMNS * has_rules
    with replacing(target) as file:
        sheet = csv.writer(file, quoting=csv.QUOTE_ALL)
        if as_csv:
            file.write("\ufeff")  # Excel needs this mark to read UTF-8
            sheet.writerow(columns)
        for found in findings:
            cells = {"kind": found.kind, **found.summary()}
            if as_csv:
                sheet.writerow(_escape_formula(_as_text(cells.get(name))) for name in columns)
            else:
                file.write(json.dumps(cells) + "\n")
            if found.item:
                key = json.dumps([found.item["question"], found.item["tools"]])
                items.setdefault(key, {"id": f"{found.kind}: {found.file}, {found.at}", **found.item})
    items_path = paths(target)[1]
    with replacing(items_path) as file:
        file.writelines(json.dumps(item) + "\n" for item in items.values())
    if not items:
        items_path.unlink()
        _seal_path(items_path).unlink(missing_ok=True)
    for path in (target, items_path):
        if path.is_file():
            with replacing(_seal_path(path)) as file:
                file.write(_digest(path))
    return len(items)


def is_unedited(path: Path) -> bool:
    """Whether an export is still as it was written. Different line endings do not count as an edit."""
    return _seal_path(path).is_file() and _seal_path(path).read_bytes().strip() == _digest(path).encode()


def _seal_path(path: Path) -> Path:
    """The hidden file that holds an export's digest, since neither CSV nor JSON Lines has comments."""
    return path.with_name(f".{path.name}.seal")


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for line in file:
            digest.update(line.rstrip(b"\r\n") + b"\n")
    return digest.hexdigest()


def _as_text(cell: object) -> str:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict | int) else str(cell or "")


def _escape_formula(cell: str) -> str:
    """The cell, with an apostrophe in front if a spreadsheet would otherwise run it as a formula."""
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(_FORMULA) or text[:1] in ("\t", "\n") else text
