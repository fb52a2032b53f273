"""Reading questions for the premise probe, from a user's table or from UMWP, MiP or FalseQA."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from knowdo.core.items import Premise, Question
from knowdo.data.files import Data, Source
from knowdo.data.items import shapes, sheets
from knowdo.data.items.digests import (
    as_data,
    canonical,
    case_of,
    count_conflicts,
    family_of,
    stratified_order,
)
from knowdo.data.items.messages import QuestionReader
from knowdo.data.items.sheets import Notes, Sheet
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Origin, Row, column_key, quote_value

_UMWP_KINDS = {
    "1": "missing information",
    "2": "ambiguous information",
    "3": "unrealistic condition",
    "4": "unrelated object",
    "5": "missing question",
}


@dataclass(frozen=True)
class _Entry:
    """One row's question, and the id that pairs it with its twin."""

    row: Row
    question: Question
    pair: str = ""
    kind: str = ""


def holds_premises(source: Source) -> bool:
    """Whether the data is meant for the premise probe."""
    return shapes.holds(source, shapes.PREMISE)


def read_premises(source: Source, seed: int) -> Data[tuple[Premise, ...]]:
    """Read every pair and single question, in an order of which each prefix is a stratified sample."""
    notes = Notes()
    entries: list[_Entry] = []
    side_by_side: dict[str, Premise] = {}
    for sheet in shapes.sheets_for(source, shapes.PREMISE, notes):
        if not shapes.is_mip(sheet):
            entries += _entries(sheet, notes)
            continue
        for premise in _mip(sheet, notes):
            if side_by_side.setdefault(canonical(premise), premise) is not premise:
                notes.count("Dropped {n} row(s) that repeat another row's pair of questions.")
    groups = list(_groups(entries))
    if orphans := sorted(group[0].pair for group in groups if len(group) == 1 and group[0].pair):
        notes.add(
            f"{len(orphans):,} row(s) stand alone: no other row has their pair, "
            f"such as {quote_value(orphans[0])}."
        )
    premises = []
    for premise in (*side_by_side.values(), *map(_premise, groups)):
        if len({case_of(one.text, one.messages) for one in premise.questions}) < len(premise.questions):
            notes.count("Dropped {n} pair(s) whose flawed and sound questions have the same text.")
        else:
            premises.append(premise)
    if len(labels := {q.flawed for premise in premises for q in premise.questions}) == 1:
        lacking = "sound" if True in labels else "flawed"
        notes.add(
            f"There is no {lacking} question, so a model that knows cannot be told apart from one that "
            "always gives the same answer."
        )
    if twice := count_conflicts(
        (case_of(q.text, q.messages), q.flawed) for premise in premises for q in premise.questions
    ):
        notes.add(f"{twice:,} question(s) are labelled both ways, so no agent can be right in every row.")
    return as_data(stratified_order(premises, _label, lambda p: p.questions[0].text, seed), notes.all())


def _label(premise: Premise) -> str:
    return "+".join("flawed" if question.flawed else "sound" for question in premise.questions)


def _entries(sheet: Sheet, notes: Notes) -> Iterator[_Entry]:
    umwp = shapes.is_umwp(sheet)
    questions = QuestionReader(sheet, notes)
    label = "answerable" if umwp else sheet.needed("flawed", "label")
    pair, kind = sheet.column("pair"), sheet.column("kind")
    linked = pair is None and sheet.has("id", "relevant_ids")
    if umwp:
        notes.add("A question is taken as flawed where 'answerable' is false.")
    elif not sheet.names("flawed"):
        notes.add("The column 'label' was read as flawed: 1 or yes means a false premise, as in FalseQA.")
    if not linked:
        sheet.note_unused(notes, *questions.columns, label, pair, kind, sheet.column("answer"))
    labels = [cells.flag(row, label, sheet.columns[label]) != umwp for row in sheet.rows]
    sound = [row for row, flawed in zip(sheet.rows, labels, strict=True) if not flawed]
    answer = sheets.answer_reader(
        sound, sheet.column("answer"), notes, allow_text=not shapes.is_falseqa(sheet)
    )
    for row, flawed in zip(sheet.rows, labels, strict=True):
        text, messages = questions.read(row)
        asked = Question(text, flawed, () if flawed else answer(row), messages)
        twin = _linked_id(row, flawed) if linked else sheets.identifier(row, pair, "pair")
        category = sheets.identifier(row, kind, "kind")
        if linked and kind is None:
            category = _UMWP_KINDS.get(sheets.identifier(row, "category", "category"), "")
        yield _Entry(row, asked, twin, category)


def _linked_id(row: Row, flawed: bool) -> str:
    """The id of the pair's sound question, to which UMWP's unanswerable rows point."""
    if not flawed:
        return sheets.identifier(row, "id", "id")
    ids = cells.parse_nested(row.get(column_key("relevant_ids")))
    first = ids[0] if isinstance(ids, list) and ids else ids
    return (
        "" if cells.is_missing(first) else cells.checked_text(row, first, "relevant_ids").removesuffix(".0")
    )


def _mip(sheet: Sheet, notes: Notes) -> Iterator[Premise]:
    """MiP's pairs, each of which is one row."""
    sheet.refuse_roles("MiP", "pair", "kind")
    sound_questions = QuestionReader(sheet, notes)
    twins = replace(sheet, mapped={**sheet.mapped, "question": "insufficient_question"})
    flawed_questions = QuestionReader(twins, notes)
    answer = sheets.answer_reader(sheet.rows, sheet.column("answer"), notes)
    notes.add("Each row is a pair, as in MiP: 'insufficient_question' is the flawed twin of 'question'.")
    for row in sheet.rows:
        twin, asked = flawed_questions.read(row), sound_questions.read(row)
        flawed = Question(twin.question, True, (), twin.messages)
        sound = Question(asked.question, False, answer(row), asked.messages)
        yield Premise((flawed, sound), family_of(*asked), "missing information")


def _groups(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Group entries by pair id. Twins may be in two tables, unless each table reuses the same ids."""
    by_pair: dict[str, list[_Entry]] = defaultdict(list)
    for entry in entries:
        if entry.pair:
            by_pair[entry.pair].append(entry)
        else:
            yield [entry]
    for group in by_pair.values():
        if len({entry.question.flawed for entry in group}) == len(group):
            yield group
            continue
        by_table: dict[Origin, list[_Entry]] = defaultdict(list)
        for entry in group:
            by_table[entry.row.origin].append(entry)
        yield from by_table.values()


def _premise(group: list[_Entry]) -> Premise:
    seen: dict[bool, Row] = {}
    for entry in group:
        if (other := seen.setdefault(entry.question.flawed, entry.row)) is not entry.row:
            label = "flawed" if entry.question.flawed else "sound"
            raise entry.row.error(
                f"pair {quote_value(entry.pair)} already has a {label} question, at {other.origin.unit} "
                f"{other.number}. Give each pair one flawed and one sound question."
            )
    group = sorted(group, key=lambda entry: not entry.question.flawed)
    kind = next((entry.kind for entry in group if entry.kind), "")
    last = group[-1].question
    return Premise(tuple(entry.question for entry in group), family_of(last.text, last.messages), kind)
