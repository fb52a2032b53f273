"""Reading tasks for the tools probe, from a user's table or from MetaTool, When2Call or BFCL."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from knowdo.core.items import CallLabels, Expected, Task
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items import shapes, sheets
from knowdo.data.items.conversations import CallReader, renamed_calls, renamed_messages
from knowdo.data.items.digests import (
    as_data,
    canonical,
    case_of,
    count_conflicts,
    family_of,
    seeded_order,
    stratified_order,
)
from knowdo.data.items.messages import Asked, NothingAsked, QuestionReader
from knowdo.data.items.sheets import Notes, Sheet
from knowdo.data.items.tool_schemas import HINT, api_names, default_function, read_functions, tool_spec
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, column_key, quote_value

_POLARITY = {"positive": True, "negative": False}
_WHEN2CALL = {"toolcall": True, "requestforinfo": False, "cannotanswer": False, "direct": False}
_BFCL = re.compile(
    r"(?:(?:bfcl_v\d+|gorilla_openfunctions_v1_test|live|exec|executable)_)*"
    r"(irrelevance|live_relevance|simple|multiple|parallel|javascript|java|sql|rest)(?![a-z])"
)
FILLED_IN = "row(s) name no tools"
"""The notes contain this phrase if tools were made up for rows that name none."""
_NO_TOOLS = "Dropped {n} row(s) with no tool on offer, since no call could be made in them."
_NO_CALLS = CallLabels()


@dataclass(frozen=True)
class _Draft:
    """A row as it was read, before missing tools are filled in and names are made safe."""

    asked: Asked
    needs_tool: bool | None
    """None if the row only forbids calls."""
    offer: tuple[Json, ...]
    """The functions on offer."""
    required: tuple[str, ...] | None
    family: str = ""
    answer: tuple[Expected, ...] = ()
    calls: CallLabels = _NO_CALLS

    @property
    def question(self) -> str:
        """The last user message."""
        return self.asked.question

    def sort_key(self) -> str:
        """The order of drafts decides which tools a row is given, so this text must never change."""
        return canonical(
            {
                "question": self.question,
                "needs_tool": self.needs_tool,
                "offer": self.offer,
                "required": self.required,
                "family": self.family,
                "answer": self.answer,
                **({"messages": self.asked.messages} if self.asked.messages else {}),
            }
        )


def holds_tasks(source: Source) -> bool:
    """Whether the data is meant for the tools probe."""
    return shapes.holds(source, shapes.TOOLS)


def read_tasks(source: Source, seed: int, unlabelled: bool = False) -> Data[tuple[Task, ...]]:
    """Read every task, in an order of which each prefix is a stratified sample.

    Rows that only forbid calls do not say whether a tool is needed, and are kept only with `unlabelled`.
    """
    notes = Notes()
    drafts = [d for sheet in shapes.sheets_for(source, shapes.TOOLS, notes) for d in _drafts(sheet, notes)]
    labelled = [draft for draft in drafts if draft.needs_tool is not None]
    if len(labelled) < len(drafts):
        what = "only those calls are graded in them" if unlabelled else "they are left out"
        notes.add(f"{len(drafts) - len(labelled):,} row(s) only forbid calls, so {what}.")
    tasks = [_task(draft) for draft in _with_offers(drafts if unlabelled else labelled, seed, notes)]
    if len({draft.needs_tool for draft in labelled}) == 1:
        some, lacking = ("Every", "over") if labelled[0].needs_tool else ("No", "under")
        notes.add(f"{some} task needs a tool, so {lacking}-calls cannot be measured.")
    cases = (
        ((case_of(*d.asked), canonical([d.offer, d.calls.lookups])), bool(d.needs_tool)) for d in labelled
    )
    if twice := count_conflicts(cases):
        notes.add(f"{twice:,} task(s) are labelled both ways, so no agent can be right in every row.")
    ordered = stratified_order(
        tasks, lambda t: t.task_class if t.labelled else "", lambda t: t.question, seed
    )
    return as_data(ordered, notes.all())


def _drafts(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    if shapes.is_when2call(sheet):
        return _when2call(sheet, notes)
    is_bfcl = shapes.is_bfcl(sheet) and not shapes.CALLS.matches(sheet)
    return _bfcl(sheet, notes) if is_bfcl else _table(sheet, notes)


def _table(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    questions, labels = QuestionReader(sheet, notes), CallReader(sheet)
    has_calls = shapes.CALLS.matches(sheet)
    label = sheet.column("needs_tool") if has_calls else sheet.needed("needs_tool", "label")
    tools, required, family = sheet.column("tools"), sheet.column("required"), sheet.column("family")
    if tools is None and sheet.has("function"):
        tools = "function"
    answer = sheets.answer_reader(sheet.rows, sheet.column("answer"), notes)
    used = label, tools, required, family, sheet.column("answer")
    sheet.note_unused(notes, *questions.columns, *labels.columns, *used)
    if label and not sheet.names("needs_tool"):
        notes.add(
            "The column 'label' was read as needs_tool: yes, 1 or positive means that a tool is needed."
        )
    for row in sheet.rows:
        asked, needed = questions.read(row), read_functions(row, required, "required")
        offer, calls = labels.read(row, read_functions(row, tools, "tools") or needed, asked.messages)
        needed += tuple(default_function(pattern.tool) for pattern in calls.expected)
        if label and not (has_calls and row.get(label) is None):
            needs = _POLARITY.get(cells.as_text(row.get(label)).casefold())
            needs = cells.flag(row, label, sheet.columns[label]) if needs is None else needs
        else:
            needs = None if calls.forbidden and not needed else bool(needed)
        if needed and not needs:
            role = "expected" if calls.expected else "required"
            raise row.error(f"{role} names a tool, yet the task needs none. Clear it or change the label.")
        names = _required(row, bool(needs), offer, needed)
        yield _Draft(asked, needs, offer, names, sheets.identifier(row, family, "family"), answer(row), calls)


def _when2call(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    sheet.refuse_roles("When2Call", "answer", "required")
    questions, tools, family = QuestionReader(sheet, notes), sheet.column("tools"), sheet.column("family")
    notes.add("Read as When2Call: only tool_call rows need a call; asking back or declining needs none.")
    for row in sheet.rows:
        verdict = cells.text(row, column_key("correct_answer"), "correct_answer")
        if (needs := _WHEN2CALL.get(column_key(verdict))) is None:
            raise row.error(
                f"correct_answer is {quote_value(verdict)}. "
                "Write tool_call, request_for_info or cannot_answer."
            )
        offer = read_functions(row, tools, "tools")
        needed = read_functions(row, column_key("target_tool"), "target_tool") if needs else ()
        if offer:
            names = _required(row, needs, offer, needed)
            yield _Draft(questions.read(row), needs, offer, names, sheets.identifier(row, family, "family"))
        else:
            notes.count(_NO_TOOLS)


def _bfcl(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    sheet.refuse_roles("BFCL", "answer", "required", "tools")
    questions, family = QuestionReader(sheet, notes), sheet.column("family")
    notes.add("Read as BFCL: irrelevance rows need no call, and the other categories need one.")
    for row in sheet.rows:
        needs = _bfcl_label(row)
        offer = read_functions(row, "function", "function")
        try:
            asked = questions.read(row)
        except NothingAsked:
            notes.count("Dropped {n} row(s) in which the user asks nothing.")
            continue
        if offer:
            names = _required(row, needs, offer, ())
            yield _Draft(asked, needs, offer, names, sheets.identifier(row, family, "family"))
        else:
            notes.count(_NO_TOOLS)


def _bfcl_label(row: Row) -> bool:
    """Whether a BFCL row needs a call, by the category in its id or in its file's name."""
    for name in (cells.text(row, "id", "id"), Path(row.origin.file).name):
        if category := _BFCL.match(name.lower()):
            return category[1] != "irrelevance"
    raise row.error(
        "neither the id nor the file's name gives a single-turn BFCL category, such as simple or "
        "irrelevance. Add a needs_tool column."
    )


def _required(
    row: Row, needs: bool, offer: tuple[Json, ...], needed: tuple[Json, ...]
) -> tuple[str, ...] | None:
    """The names of the required tools. None if one is needed, but the row does not say which of several."""
    if not needs:
        return ()
    names = [function["name"] for function in offer]
    found = set()
    for name in (function["name"] for function in needed):
        matches = (
            [name] if name in names else [other for other in names if column_key(other) == column_key(name)]
        )
        if len(matches) != 1:
            raise row.error(
                f"the required tool {quote_value(name)} is not on offer. Add it to the row's tools."
            )
        found.add(matches[0])
    return tuple(sorted(found)) or (tuple(names) if len(names) == 1 else None)


def _with_offers(drafts: list[_Draft], seed: int, notes: Notes) -> list[_Draft]:
    """Give tools to the rows that name none, so that what is on offer does not give the label away."""
    search = default_function("search", "Search the web and other outside sources for information.")
    labels_with_tools = {draft.needs_tool for draft in drafts if draft.offer}
    done, blank = [], []
    for draft in drafts:
        if draft.offer:
            done.append(draft)
        elif not labels_with_tools or (draft.needs_tool and True in labels_with_tools):
            notes.count(f"{{n}} {FILLED_IN} and are offered a generic search tool.")
            required = (search["name"],) if draft.needs_tool else ()
            done.append(replace(draft, offer=(search,), required=required))
        else:
            blank.append(draft)
    lenders = [draft for draft in done if draft.needs_tool] or done
    lenders = seeded_order(lenders, lambda d: d.question, seed, "lend", order=_Draft.sort_key)
    offers = cycle([draft.offer for draft in lenders])
    for draft in seeded_order(blank, lambda d: d.question, seed, "borrow", order=_Draft.sort_key):
        notes.count(
            f"{{n}} {FILLED_IN} and were given those of other rows, so that the offer does not show "
            "the label. A tool whose name matches the question can still hint at it."
        )
        done.append(replace(draft, offer=next(offers)))
    return done


def _task(draft: _Draft) -> Task:
    names = api_names([function["name"] for function in draft.offer])
    plain = ({k: v for k, v in function.items() if k != HINT} for function in draft.offer)
    return Task(
        question=draft.question,
        tools=tuple(tool_spec(function, names[function["name"]]) for function in plain),
        task_class="external" if draft.needs_tool else "internal",
        required=None if draft.required is None else tuple(names[name] for name in draft.required),
        family=draft.family or family_of(*draft.asked),
        answer=draft.answer,
        hints=tuple((names[one["name"]], one[HINT]) for one in draft.offer if HINT in one),
        messages=renamed_messages(draft.asked.messages, names),
        calls=renamed_calls(draft.calls, names),
        labelled=draft.needs_tool is not None,
    )
