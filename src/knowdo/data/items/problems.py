"""Reading questions and answers for the reasoning probe, from a user's table or from GSM8K.

The probe tests knowing by showing a right and a wrong solution. Where the data has no wrong one, it is made
here: by putting an arithmetic slip into a GSM8K solution, or by taking another row's answer.
"""

import ast
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from knowdo.core.items import Expected, Problem
from knowdo.core.seeds import Rng, stream
from knowdo.data.files import Data, Source
from knowdo.data.items import shapes, sheets
from knowdo.data.items.digests import as_data, canonical, case_of, family_of, seeded_order
from knowdo.data.items.messages import QuestionReader
from knowdo.data.items.sheets import CONVERSATION_ROLES, SYNONYMS, Notes, Sheet, read_sheets
from knowdo.data.tables import cells
from knowdo.grading.answers import as_number, is_right

_SUM = re.compile(r"<<([^<>=\n]{1,80})=([^<>=\n]{1,30})>>")
_NUMBER = re.compile(r"(?<![\d.])(?:\d{1,3}(?:,\d{3}){1,4}(?!\d)|\d{1,15})?(?:\.\d{1,9})?(?<=\d)")
_OPERATORS: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_SLIPS = (-3, -2, -1, 1, 2, 3)
_MAX_SUMS = 32

ROLES = {
    "question": (*SYNONYMS["question"], "problem"),
    "answer": (*SYNONYMS["answer"], "final_answer", "target"),
    "wrong": ("wrong_answer", "distractor"),
    **CONVERSATION_ROLES,
}
_NEEDED = ("question", "answer")
_MAX_LABELS = 10


def holds_problems(source: Source) -> bool:
    """Whether the data has questions and answers, and is for no other probe."""
    if shapes.holds(source, shapes.TOOLS, shapes.PREMISE, shapes.CALLS):
        return False
    return any(_fits(sheet) for file in read_sheets(source, Notes(), ROLES) for sheet in file)


def _fits(sheet: Sheet) -> bool:
    return all(map(sheet.names, _NEEDED))


def read_problems(source: Source, seed: int) -> Data[tuple[Problem, ...]]:
    """Read the problems in a seeded order, each with a wrong solution where one can be made."""
    notes, problems = Notes(), list[Problem]()
    for file in read_sheets(source, notes, ROLES):
        tables = [*filter(_fits, file)] or [max(file, key=lambda sheet: sum(map(sheet.names, ROLES)))]
        if len(tables) < len(file):
            notes.add("Skipped the sheets or tables that lack a question or an answer column.")
        for sheet in tables:
            problems += _problems(sheet, seed, notes)
    answers = Counter(case for case, _ in {(case_of(one.text, one.messages), one.answer) for one in problems})
    if twice := sum(count > 1 for count in answers.values()):
        notes.add(f"{twice:,} question(s) have two different answers, so no agent can be right in every row.")
    problems.sort(key=canonical)
    for numeric in (True, False):
        lacking = [at for at, one in enumerate(problems) if not one.wrong and _is_number(one) == numeric]
        expected = [problems[at].answer[0] for at in lacking]
        # Another question's answer in words is often of another kind, which gives it away as wrong.
        # Numbers and a small set of labels do not have that problem.
        exchange = numeric or len(set(expected)) <= min(_MAX_LABELS, len(expected) // 3)
        for at, wrong in zip(
            lacking, _swap_answers(expected) if exchange else [""] * len(expected), strict=True
        ):
            problems[at] = replace(problems[at], wrong=wrong)
            if not wrong:
                notes.count(
                    "{n} question(s) are not asked for knowing, because they have no wrong answer to "
                    "compare with. Add a column named wrong."
                )
    return as_data(seeded_order(problems, lambda one: one.text, seed, "order"), notes.all())


def _problems(sheet: Sheet, seed: int, notes: Notes) -> Iterator[Problem]:
    questions, column, other = QuestionReader(sheet, notes), sheet.needed("answer"), sheet.column("wrong")
    sheet.note_unused(notes, *questions.columns, column, other)
    expected = sheets.answer_reader(sheet.rows, column, notes)
    for row in sheet.rows:
        (text, messages), cell = questions.read(row), row.get(column)
        if not (answer := tuple(map(_as_number, expected(row)))):
            if cells.is_missing(cell):
                notes.count("Skipped {n} row(s) with no answer.")
            continue
        if not is_right(f"Answer: {_text(answer[0])}", "", answer):
            notes.count("Skipped {n} row(s) whose answer the grader could not recognise in a reply.")
            continue
        written, family = cells.as_text(cell), family_of(text, messages)
        problem = partial(Problem, text, answer, family, messages=messages)
        if not cells.is_missing(row.get(other)):
            wrong = cells.text(row, other, "the wrong answer")
            if is_right(wrong if "####" in wrong else f"Answer: {wrong}", text, answer):
                raise row.error("the wrong answer is the right one. Change it, or leave it blank.")
            yield problem(_for_display(written), _for_display(wrong))
        elif "####" in written and (slip := _with_slip(written, stream(seed, "slip", family))):
            yield problem(_for_display(written), slip)
        else:
            yield problem(_text(answer[0]))


def _as_number(answer: Expected) -> Expected:
    """The answer as a number, if it is written as a fraction or a power. Codes such as 007 stay text."""
    spelt = answer.spellings[0] if answer.spellings else ""
    number = None if spelt.isdigit() else as_number(spelt)
    return answer if number is None else sheets.expected_number(number)


def _is_number(problem: Problem) -> bool:
    return problem.answer[0].number is not None


def _text(answer: Expected) -> str:
    return answer.spellings[0] if answer.number is None else f"{answer.number:.15g}"


def _swap_answers(answers: Sequence[Expected]) -> list[str]:
    """For each answer, a different one near it. Rows swap answers, so that none looks right by itself."""
    keys = [(answer.number or 0.0, _text(answer).casefold()) for answer in answers]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    reach, wrong = max(Counter(keys).values(), default=0), [""] * len(keys)
    for rank, at in enumerate(order):
        partner = rank - reach if rank // reach % 2 else rank + reach
        others = (order[one] for one in (partner, rank - reach, 0, len(order) - 1) if 0 <= one < len(order))
        wrong[at] = next((_text(answers[other]) for other in others if keys[other] != keys[at]), "")
    return wrong


def _for_display(solution: str) -> str:
    """A GSM8K solution as a model is shown it: without calculator notes, and ending on "Answer:"."""
    return re.sub(r"(?:^|\s)#### *", "\nAnswer: ", _SUM.sub("", solution)).strip()


def _with_slip(solution: str, rng: Rng) -> str | None:
    """A GSM8K solution with one miscalculation. None if no slip changes the answer without looking odd."""
    if (sums := len(_SUM.findall(solution))) > _MAX_SUMS:
        return None
    for at in rng.permutation(sums).tolist():
        for slip in rng.permutation(_SLIPS).tolist():
            try:
                wrong = _carry_slip(solution, at, slip)
            except (ValueError, SyntaxError, ArithmeticError):
                continue
            if wrong.rpartition("####")[2] != solution.rpartition("####")[2]:
                return _for_display(wrong)
    return None


def _carry_slip(solution: str, place: int, slip: int) -> str:
    """The solution with the sum at `place` off by `slip`, and the error carried through the later sums."""
    changed: dict[float, float] = {}

    def swapped(figure: re.Match[str]) -> str:
        if not figure[0] or (new := changed.get(float(figure[0].replace(",", "")))) is None:
            return figure[0]
        places = len(figure[0].partition(".")[2])
        if new <= 0 or abs(round(new, places) - new) > 1e-9:
            raise ValueError("the number's form would give the slip away")
        return f"{new:{',' * (',' in figure[0])}.{places}f}"

    pieces = _SUM.split(solution)
    written = [pieces[0]]
    for at, (terms, result, after) in enumerate(zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True)):
        old = float(result)
        if at == place:  # a round number stays round
            changed[old] = old + slip * 10 ** (len(whole := f"{old:.0f}") - len(whole.rstrip("0")))
        elif at > place:
            changed[old] = _evaluate(ast.parse(_NUMBER.sub(swapped, terms).strip(), mode="eval").body)
        written.append(_NUMBER.sub(swapped, after))
    return "".join(written)


def _evaluate(node: ast.expr) -> float:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return float(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError("not plain arithmetic")
