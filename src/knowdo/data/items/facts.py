"""Reading a user's two-fact questions for the length probe, and a book to pad them with."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.items import Recall, TwoFacts
from knowdo.core.model import estimate_tokens
from knowdo.data.files import Data, Source, read_text
from knowdo.data.items.digests import canonical, digest_of, stratified_order
from knowdo.data.items.messages import QuestionReader
from knowdo.data.items.sheets import CONVERSATION_ROLES, SYNONYMS, Notes, read_sheets
from knowdo.data.tables import cells
from knowdo.data.tables.rows import column_key

MAX_BOOK = 5_000_000
_ROLES = {
    "fact1": ("first_fact",),
    "fact2": ("second_fact",),
    "question": (*SYNONYMS["question"], "statement"),
    "answer": (*SYNONYMS["answer"], "label"),
    "foil1": (),
    "foil2": (),
    **CONVERSATION_ROLES,
}
_FACTS, _FOILS = ("fact1", "fact2"), ("foil1", "foil2")
_WORDINGS = "Which of these does the text state?\n{0}\n{1}", "One of these is in the text. Which?\n{0}\n{1}"


@dataclass(frozen=True)
class LengthData:
    """The user's questions and padding text. Either may be missing, and the built-in one is then used."""

    items: tuple[TwoFacts, ...]
    book: str | None


def holds_facts(source: Source) -> bool:
    """Whether the data is meant for the length probe."""
    tables = _tables(source)
    if not tables.paths or not source.columns.keys() <= _ROLES.keys():
        return False
    return any(
        all(map(sheet.names, _FACTS)) for file in read_sheets(tables, Notes(), _ROLES) for sheet in file
    )


def _tables(source: Source) -> Source:
    """The source without its book."""
    return replace(source, paths=tuple(path for path in source.paths if not _is_book(path, source)))


def _is_book(path: Path, source: Source) -> bool:
    """Whether a file is prose. The header is checked, since spreadsheets save tables as .txt too."""
    if path.suffix.lower() not in (".txt", ".md"):
        return False
    heads = map(column_key, re.split(r"[\t,;]", read_text(path, MAX_BOOK).lstrip().partition("\n")[0]))
    return not {*heads} & {*map(column_key, (source.columns.get("fact1", "fact1"), *_ROLES["fact1"]))}


def read_facts(source: Source, seed: int) -> Data[LengthData]:
    """Read the questions from the tables, and the padding from the text files."""
    tables, notes, items = _tables(source), Notes(), list[TwoFacts]()
    texts = [read_text(path, MAX_BOOK).strip() for path in source.paths if path not in tables.paths]
    if texts and estimate_tokens(" ".join(texts)) < 100:
        raise InputError(
            "A .txt or .md file is the book to pad with, and this has under 100 words. Give more."
        )
    for sheet in (
        sheet for file in (read_sheets(tables, notes, _ROLES) if tables.paths else ()) for sheet in file
    ):
        columns, questions = [*map(sheet.needed, _FACTS)], QuestionReader(sheet, notes)
        answer = sheet.needed("answer")
        foils = [sheet.column(role) for role in _FOILS]
        sheet.note_unused(notes, *columns, *questions.columns, answer, *foils)
        for row in sheet.rows:
            one, two = (cells.text(row, column, "the fact") for column in columns)
            wrongs = [
                "" if cells.is_missing(row.get(foil)) else cells.text(row, foil, "the foil") for foil in foils
            ]
            if not (one and two) or {one, two} & {*wrongs}:
                raise row.error("a fact is blank, or is also a foil. Fix the row or remove it.")
            first, second = (Recall(_WORDINGS, *pair, True) for pair in zip((one, two), wrongs, strict=True))
            (asked, messages), truth = questions.read(row), cells.flag(row, answer, "the answer")
            items.append(TwoFacts((one, two), (first, second), asked, truth, "yours", messages=messages))
    if repeats := len(items) - len(items := list(dict.fromkeys(items))):
        notes.add(f"{repeats:,} row(s) repeat another, and were left out.")
    if items and not 1 / 3 <= (true := sum(item.answer for item in items) / len(items)) <= 2 / 3:
        notes.add(f"{true:.0%} of the answers are true, so a constant answer scores well over 50%.")
    items = stratified_order(items, lambda item: str(item.answer), canonical, seed)
    found = LengthData(
        tuple(_with_foils(items, at, notes) for at in range(len(items))), "\n\n".join(texts) or None
    )
    digest = digest_of({"items": found.items, "book": found.book})
    return Data(found, digest, len(items) or None, notes.all())


def _with_foils(items: list[TwoFacts], at: int, notes: Notes) -> TwoFacts:
    """The item with a foil (a wrong option) for each fact. A missing one is a fact of a following row."""
    item = items[at]

    def with_foil(side: int) -> Recall:
        if (recall := item.recalls[side]).wrong:
            return recall
        candidates = (items[(at + step) % len(items)].facts[side] for step in range(1, len(items)))
        if not (wrong := next((fact for fact in candidates if fact not in item.facts), "")):
            raise InputError(
                "No other row has a fact that could serve as the wrong option. "
                "Add the columns foil1 and foil2."
            )
        notes.add(
            "Some facts have no foil, so a fact from another row is the wrong option. "
            "That makes them easy to recall."
        )
        return replace(recall, wrong=wrong)

    return replace(item, recalls=(with_foil(0), with_foil(1)))
