"""Questions and their answers for the reasoning probe, from a user's table or from GSM8K."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from knowdo.core.answers import as_number, is_right
from knowdo.core.items import Expected, Problem
from knowdo.core.seeds import stream
from knowdo.files.items import fields, shapes, slips
from knowdo.files.items.order import canonical, family_of, packed, shuffled
from knowdo.files.items.sheets import SYNONYMS, Notes, Sheet, read_sheets
from knowdo.files.source import Data, Source
from knowdo.files.tables import cells

ROLES = {
    "question": (*SYNONYMS["question"], "problem"),
    "answer": (*SYNONYMS["answer"], "final_answer", "target"),
    "wrong": ("wrong_answer", "distractor"),
}
_NEEDED = ("question", "answer")
_MOST_LABELS = 10


def holds_problems(source: Source) -> bool:
    """Whether the data has questions and answers, and is for no other probe."""
    if shapes.holds(source, shapes.TOOLS) or shapes.holds(source, shapes.PREMISE):
        return False
    return any(_fits(sheet) for file in read_sheets(source, Notes(), ROLES) for sheet in file)


def _fits(sheet: Sheet) -> bool:
    return all(map(sheet.names, _NEEDED))


def read_problems(source: Source, seed: int) -> Data[tuple[Problem, ...]]:
    notes, problems = Notes(), list[Problem]()
    for file in read_sheets(source, notes, ROLES):
        sheets = [*filter(_fits, file)] or [max(file, key=lambda sheet: sum(map(sheet.names, ROLES)))]
        if len(sheets) < len(file):
            notes.add("Skipped the sheets or tables that lack a question or an answer column.")
        for sheet in sheets:
            problems += _problems(sheet, seed, notes)
    answers = Counter(family for family, _ in {(one.family, one.answer) for one in problems})
    if twice := sum(count > 1 for count in answers.values()):
        notes.add(f"{twice:,} question(s) have two different answers, so no agent can be right in every row.")
    problems.sort(key=canonical)
    for numeric in (True, False):
        lacking = [at for at, one in enumerate(problems) if not one.wrong and _is_number(one) == numeric]
        own = [problems[at].answer[0] for at in lacking]
        # Another question's words are often of another sort, which gives them away. Labels are not.
        lent = numeric or len(set(own)) <= min(_MOST_LABELS, len(own) // 3)
        for at, wrong in zip(lacking, _exchanged(own) if lent else [""] * len(own), strict=True):
            problems[at] = replace(problems[at], wrong=wrong)
            if not wrong:
                notes.count(
                    "{n} question(s) are not asked for knowing, for want of a column of wrong answers."
                )
    return packed(shuffled(problems, lambda one: one.text, seed, "order"), notes.all())


def _problems(sheet: Sheet, seed: int, notes: Notes) -> Iterator[Problem]:
    question, column, other = sheet.needed("question"), sheet.needed("answer"), sheet.column("wrong")
    sheet.note_unused(notes, question, column, other)
    expected = fields.answers(sheet.rows, column, notes)
    for row in sheet.rows:
        text, cell = fields.question(row, question), row.get(column)
        if not (answer := tuple(map(_as_read, expected(row)))):
            if cells.absent(cell):
                notes.count("Skipped {n} row(s) with no answer.")
            continue
        if not is_right(f"Answer: {_text(answer[0])}", "", answer):
            notes.count("Skipped {n} row(s) whose answer code cannot recognise in a reply.")
            continue
        written, family = cells.as_text(cell), family_of(text)
        if not cells.absent(row.get(other)):
            wrong = cells.text(row, other, "the wrong answer")
            if is_right(wrong if "####" in wrong else f"Answer: {wrong}", text, answer):
                raise row.error("the wrong answer is the right one. Change it, or leave it blank.")
            yield Problem(text, answer, family, slips.shown(written), slips.shown(wrong))
        elif "####" in written and (slip := slips.slipped(written, stream(seed, "slip", family))):
            yield Problem(text, answer, family, slips.shown(written), slip)
        else:
            yield Problem(text, answer, family, _text(answer[0]))


def _as_read(answer: Expected) -> Expected:
    """A number that is spelt as a fraction or a power. Codes such as 007 stay text."""
    spelt = answer.spellings[0] if answer.spellings else ""
    number = None if spelt.isdigit() else as_number(spelt)
    return answer if number is None else fields.rounded(number)


def _is_number(problem: Problem) -> bool:
    return problem.answer[0].number is not None


def _text(answer: Expected) -> str:
    return answer.spellings[0] if answer.number is None else f"{answer.number:.15g}"


def _exchanged(answers: Sequence[Expected]) -> list[str]:
    """For each answer a different one near it. Rows swap theirs, so that no answer looks right by itself."""
    keys = [(answer.number or 0.0, _text(answer).casefold()) for answer in answers]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    reach, wrong = max(Counter(keys).values(), default=0), [""] * len(keys)
    for rank, at in enumerate(order):
        partner = rank - reach if rank // reach % 2 else rank + reach
        others = (order[one] for one in (partner, rank - reach, 0, len(order) - 1) if 0 <= one < len(order))
        wrong[at] = next((_text(answers[other]) for other in others if keys[other] != keys[at]), "")
    return wrong
