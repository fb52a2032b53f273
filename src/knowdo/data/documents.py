"""Reading a user's documents as passages. A document is a text file, or a table row with a text column."""

import re
from collections.abc import Iterator
from pathlib import Path

from knowdo.core.errors import InputError, one_line
from knowdo.core.items import Passage
from knowdo.data.files import Data, Source, read_text
from knowdo.data.items.digests import digest_of
from knowdo.data.items.sheets import Notes, identifier, read_sheets
from knowdo.data.tables import cells

MAX_BYTES = 50_000_000
MAX_FILES = 50_000
TEXT_SUFFIXES = (".txt", ".md", ".markdown", ".rst", ".text")
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xlsm", ".xls", ".parquet")
ROLES = {"text": ("content", "contents", "body", "passage", "document"), "title": ("name",)}
_BOUNDARIES = (r"\n\s*\n", r"\n", r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])", r"\s+")


def read_documents(path: Path, longest: int) -> Data[tuple[Passage, ...]]:
    """The passages of a file, or of a folder and its subfolders. Each has at most `longest` characters."""
    notes, passages = Notes(), set[Passage]()
    for file in _files(path, notes):
        label = file.name if file == path else file.relative_to(path).as_posix()
        try:
            table = file.suffix.lower() in TABLE_SUFFIXES
            rows = list(_rows(file, label, notes)) if table else [(label, read_text(file, MAX_BYTES))]
        except InputError:
            if file == path:
                raise
            notes.add(f"Skipped the document {one_line(label, 80)}. Pass that file alone to see why.")
            continue
        for source, text in rows:
            passages |= {Passage(one_line(source, 200), piece) for piece in split_text(text, longest)}
    if not passages:
        raise InputError(f"{path} holds no text. Give a folder or file of text, Markdown or tables.")
    ordered = tuple(sorted(passages, key=lambda passage: (passage.source, passage.text)))
    return Data(ordered, digest_of(ordered), notes=notes.all())


def _files(path: Path, notes: Notes) -> list[Path]:
    """The text files and tables under a path, without hidden files."""
    files, size = [], 0
    try:
        for count, file in enumerate(path.rglob("*") if path.is_dir() else [path]):
            if count >= MAX_FILES:
                raise InputError(
                    f"{path} holds more than the limit of {MAX_FILES:,} files. Name a part of it."
                )
            if file.is_dir() or any(part.startswith((".", "~$")) for part in file.relative_to(path).parts):
                continue
            if file != path and (
                file.suffix.lower() not in (*TEXT_SUFFIXES, *TABLE_SUFFIXES) or not file.is_file()
            ):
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


def _rows(file: Path, label: str, notes: Notes) -> Iterator[tuple[str, str]]:
    """The title and text of each row of a table."""
    sheets = next(read_sheets(Source((file,)), notes, ROLES))
    if not (texts := [sheet for sheet in sheets if sheet.names("text")]):
        raise InputError(f"{sheets[0].origin} has no text column. {sheets[0].listing()} Call one text.")
    for sheet in texts:
        text, title = sheet.column("text"), sheet.column("title") or "id"
        for number, row in enumerate(sheet.rows, 1):
            yield (
                identifier(row, title, "the title") or f"{label} #{number}",
                cells.text(row, text, "the text"),
            )


def split_text(text: str, longest: int, level: int = 0) -> Iterator[str]:
    """Split text into chunks of at most `longest` characters: at paragraphs, or else lines, sentences or
    words.
    """
    if level == len(_BOUNDARIES):
        yield from (text[at : at + longest] for at in range(0, len(text), longest))
        return
    separator, chunk = ("\n\n", "\n", " ", " ")[level], ""
    for whole in filter(None, map(str.strip, re.split(_BOUNDARIES[level], text))):
        for part in [whole] if len(whole) <= longest else split_text(whole, longest, level + 1):
            if chunk and len(chunk) + len(separator) + len(part) > longest:
                yield chunk
                chunk = ""
            chunk = f"{chunk}{separator}{part}" if chunk else part
    yield from [chunk] if chunk else []
