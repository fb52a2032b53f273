"""A user's documents as passages: text files, or tables with a text column."""

import re
from collections.abc import Iterator
from pathlib import Path

from knowdo.core.errors import InputError, one_line
from knowdo.core.items import Passage
from knowdo.data.files import Data, Source, read_text
from knowdo.data.items import sheets as fields
from knowdo.data.items.sheets import Notes, digest_of, read_sheets
from knowdo.data.tables import cells

MAX_BYTES = 50_000_000
MAX_FILES = 50_000
TEXTS = (".txt", ".md", ".markdown", ".rst", ".text")
TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".xls")
ROLES = {"text": ("content", "contents", "body", "passage", "document"), "title": ("name",)}
_JOINTS = (r"\n\s*\n", r"\n", r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])", r"\s+")


def read_documents(path: Path, longest: int) -> Data[tuple[Passage, ...]]:
    """Each passage has at most `longest` characters. A folder is read with its subfolders."""
    notes, passages = Notes(), set[Passage]()
    for file in _files(path, notes):
        name = file.name if file == path else file.relative_to(path).as_posix()
        try:
            table = file.suffix.lower() in TABLES
            rows = list(_rows(file, name, notes)) if table else [(name, read_text(file, MAX_BYTES))]
        except InputError:
            if file == path:
                raise
            notes.add(
                f"Skipped the document {one_line(name, 80)}. Name it alone to see why it cannot be read."
            )
            continue
        for source, text in rows:
            passages |= {Passage(one_line(source, 200), piece) for piece in pieces(text, longest)}
    if not passages:
        raise InputError(f"{path} holds no text. Give a folder or file of text, Markdown or tables.")
    ordered = tuple(sorted(passages, key=lambda passage: (passage.source, passage.text)))
    return Data(ordered, digest_of(ordered), notes=notes.all())


def _files(path: Path, notes: Notes) -> list[Path]:
    files, size = [], 0
    try:
        for count, file in enumerate(path.rglob("*") if path.is_dir() else [path]):
            if count >= MAX_FILES:
                raise InputError(
                    f"{path} holds more than the limit of {MAX_FILES:,} files. Name a part of it."
                )
            if file.is_dir() or any(part.startswith((".", "~$")) for part in file.relative_to(path).parts):
                continue
            if file != path and (file.suffix.lower() not in (*TEXTS, *TABLES) or not file.is_file()):
                notes.count(
                    "Skipped {n} of the documents' files, which are neither text, Markdown nor tables."
                )
                continue
            files.append(file)
            if (size := size + file.stat().st_size) > MAX_BYTES:
                raise InputError(
                    f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Name a part of it."
                )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from None
    return sorted(files)


def _rows(file: Path, name: str, notes: Notes) -> Iterator[tuple[str, str]]:
    sheets = next(read_sheets(Source((file,)), notes, ROLES))
    if not (texts := [sheet for sheet in sheets if sheet.names("text")]):
        raise InputError(f"{sheets[0].origin} has no text column. {sheets[0].listing()} Call one text.")
    for sheet in texts:
        text, title = sheet.column("text"), sheet.column("title") or "id"
        for number, row in enumerate(sheet.rows, 1):
            yield (
                fields.name(row, title, "the title") or f"{name} #{number}",
                cells.text(row, text, "the text"),
            )


def pieces(text: str, longest: int, level: int = 0) -> Iterator[str]:
    """Whole paragraphs where they fit, or else whole lines, sentences or words."""
    if level == len(_JOINTS):
        yield from (text[at : at + longest] for at in range(0, len(text), longest))
        return
    joint, piece = ("\n\n", "\n", " ", " ")[level], ""
    for whole in filter(None, map(str.strip, re.split(_JOINTS[level], text))):
        for part in [whole] if len(whole) <= longest else pieces(whole, longest, level + 1):
            if piece and len(piece) + len(joint) + len(part) > longest:
                yield piece
                piece = ""
            piece = f"{piece}{joint}{part}" if piece else part
    yield from [piece] if piece else []
