"""Streaming a training corpus, and reading the queries whose answers are traced back to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from knowdo.core.conversation import Message
from knowdo.core.errors import InputError, one_line
from knowdo.data import documents
from knowdo.data.files import Source, read_text
from knowdo.data.items import chats, sheets
from knowdo.data.items.sheets import SYNONYMS, Notes, Sheet, read_sheets
from knowdo.data.tables import cells
from knowdo.data.tables.reader import read_tables
from knowdo.data.tables.rows import ReadOptions, column_key
from knowdo.providers.text_tools import calls_as_text

MAX_TABLE = 10**12
MAX_QUERIES = 200
CORPUS_ROLES = {**documents.ROLES, **chats.CHAT_ROLES}
QUERY_ROLES = {
    "question": SYNONYMS["question"],
    "answer": (*SYNONYMS["answer"], "completion", "response"),
    "group": ("task", "family", "kind"),
}


@dataclass(frozen=True)
class Document:
    """A piece of training text, or one assistant reply of a training conversation."""

    name: str
    text: str
    before: tuple[Message, ...] = ()
    """If the text is a reply, the conversation up to it."""

    @property
    def whole(self) -> str:
        """The text, after the conversation that leads up to it."""
        return "\n".join([*(str(message["content"]) for message in self.before), self.text])


@dataclass(frozen=True)
class Query:
    """A question whose answer is traced to the corpus. The field names are a stored format."""

    question: str
    answer: str
    """The answer to trace. If it is empty, the model's own answer is traced."""
    group: str


def read_queries(source: Source, notes: Notes) -> list[Query]:
    """Read a table of questions, each with an optional answer and group."""
    found = []
    for sheet in (sheet for file in read_sheets(source, notes, QUERY_ROLES) for sheet in file):
        question, answer, group = sheet.needed("question"), sheet.column("answer"), sheet.column("group")
        sheet.note_unused(notes, question, answer, group)
        found += [
            Query(
                sheets.question_text(row, question),
                cells.text(row, answer, "the answer"),
                sheets.identifier(row, group, "the group"),
            )
            for row in sheet.rows
        ]
    if len(found) > MAX_QUERIES:
        raise InputError(f"There are {len(found):,} queries, and the limit is {MAX_QUERIES}. Split them.")
    return found


def read_corpus(source: Source, longest: int, notes: Notes) -> Iterator[Document]:
    """Yield the documents. A text over `longest` characters is split, and each reply of a chat is one."""
    for name, file in _files(source, notes):
        if file.suffix.lower() in documents.TEXT_SUFFIXES:
            yield from _parts(name, read_text(file, documents.MAX_BYTES), longest)
            continue
        rows = _rows(file, name, source.columns, longest, notes)
        try:
            yield from islice(rows, 1)
        except InputError as error:  # a folder of documents may also hold a file about them
            if file in source.paths:
                raise
            notes.add(f"Skipped {name}: {error}")
        yield from rows


def _files(source: Source, notes: Notes) -> Iterator[tuple[str, Path]]:
    """Each file with its name for reports. A path inside another that was given is read only once."""
    given = {path.resolve(): path for path in source.paths}
    for whole, path in given.items():
        if not given.keys().isdisjoint(whole.parents) and path.exists():
            continue
        if not path.is_dir():
            yield path.name, path
            continue
        for file in sorted(path.rglob("*")):
            name = file.relative_to(path)
            if not file.is_file() or any(part.startswith((".", "~$")) for part in name.parts):
                continue
            if file.suffix.lower() in (*documents.TEXT_SUFFIXES, *documents.TABLE_SUFFIXES):
                yield name.as_posix(), file
            else:
                notes.count("Skipped {n} of the corpus's files, which are neither text, Markdown nor tables.")


def _rows(file: Path, name: str, mapped: Mapping[str, str], longest: int, notes: Notes) -> Iterator[Document]:
    names = (*CORPUS_ROLES, *(one for label in CORPUS_ROLES.values() for one in label), *mapped.values())
    for table in read_tables(
        file, ReadOptions(frozenset(map(column_key, names)), MAX_TABLE, notes.add, chats=True)
    ):
        for row in table.rows:
            sheet = Sheet(table.origin, table.columns, (row,), mapped, CORPUS_ROLES)
            title = sheets.identifier(row, sheet.column("title") or "id", "the title")
            label = one_line(title, 200) or f"{name}, {row.origin.unit} {row.number}"
            if (
                "text" in mapped
                or not sheet.names("prompt")
                or (sheet.names("text") and row.get(sheet.column("text")))
            ):
                yield from _parts(label, cells.text(row, sheet.needed("text"), "the text"), longest)
                continue
            (chat,) = chats.chat_examples(sheet, notes)
            for count, at in enumerate(chat.taught, 1):
                part = f", reply {count}" * (len(chat.taught) > 1)
                *before, reply = calls_as_text(chat.messages[: at + 1])
                yield Document(label + part, reply["content"], tuple(before))


def _parts(name: str, text: str, longest: int) -> Iterator[Document]:
    parts = list(documents.split_text(text, longest))
    return (Document(name + f", part {at}" * (len(parts) > 1), part) for at, part in enumerate(parts, 1))
