"""Tasks for the tools probe, from a user's table or from MetaTool, When2Call or BFCL."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from knowdo.core.calls import Json
from knowdo.core.items import Expected, Task
from knowdo.files.items import fields, schemas, shapes
from knowdo.files.items.order import canonical, conflicts, family_of, packed, shuffled, stratified
from knowdo.files.items.sheets import Notes, Sheet
from knowdo.files.source import Data, Source
from knowdo.files.tables import cells
from knowdo.files.tables.rows import Row, key, shown

_POLARITY = {"positive": True, "negative": False}
_WHEN2CALL = {"toolcall": True, "requestforinfo": False, "cannotanswer": False, "direct": False}
_BFCL = re.compile(
    r"(?:(?:bfcl_v\d+|gorilla_openfunctions_v1_test|live|exec|executable)_)*"
    r"(irrelevance|live_relevance|simple|multiple|parallel|javascript|java|sql|rest)(?![a-z])"
)
FILLED_IN = "row(s) name no tools"
"""In the notes of any data for which an offer was made up."""
_NO_TOOLS = "Dropped {n} row(s) with no tool on offer, in which no call could be seen."


@dataclass(frozen=True)
class _Draft:
    question: str
    needs_tool: bool
    offer: tuple[Json, ...]
    required: tuple[str, ...] | None
    family: str = ""
    answer: tuple[Expected, ...] = ()


def holds_tasks(source: Source) -> bool:
    """Whether the data is meant for the tools probe."""
    return shapes.holds(source, shapes.TOOLS)


def read_tasks(source: Source, seed: int) -> Data[tuple[Task, ...]]:
    """Every task, in an order of which each prefix is a stratified sample."""
    notes = Notes()
    drafts = [d for sheet in shapes.sheets_for(source, shapes.TOOLS, notes) for d in _drafts(sheet, notes)]
    tasks = [_task(draft) for draft in _with_offers(drafts, seed, notes)]
    if len({task.task_class for task in tasks}) == 1:
        some, lacking = ("Every", "over") if drafts[0].needs_tool else ("No", "under")
        notes.add(f"{some} task needs a tool, so {lacking}-calls cannot be measured.")
    if twice := conflicts(((family_of(d.question), canonical(d.offer)), d.needs_tool) for d in drafts):
        notes.add(f"{twice:,} task(s) are labelled both ways, so no agent can be right in every row.")
    return packed(stratified(tasks, lambda t: t.task_class, lambda t: t.question, seed), notes.all())


def _drafts(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    if shapes.is_when2call(sheet):
        return _when2call(sheet, notes)
    return _bfcl(sheet, notes) if shapes.is_bfcl(sheet) else _table(sheet, notes)


def _table(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    question, label = sheet.needed("question"), sheet.needed("needs_tool", "label")
    tools, required, family = sheet.column("tools"), sheet.column("required"), sheet.column("family")
    if tools is None and sheet.has("function"):
        tools = "function"
    answer = fields.answers(sheet.rows, sheet.column("answer"), notes)
    sheet.note_unused(notes, question, label, tools, required, family, sheet.column("answer"))
    if not sheet.names("needs_tool"):
        notes.add(
            "The column 'label' was read as needs_tool: yes, 1 or positive means that a tool is needed."
        )
    for row in sheet.rows:
        text = fields.question(row, question)
        needs = _POLARITY.get(cells.as_text(row.get(label)).casefold())
        if needs is None:
            needs = cells.flag(row, label, sheet.columns[label])
        needed = schemas.functions(row, required, "required")
        if needed and not needs:
            raise row.error("required names a tool, yet the task needs none. Clear it or change the label.")
        offer = schemas.functions(row, tools, "tools") or needed
        names = _required(row, needs, offer, needed)
        yield _Draft(text, needs, offer, names, fields.name(row, family, "family"), answer(row))


def _when2call(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    sheet.refuse_roles("When2Call", "answer", "required")
    question, tools, family = sheet.needed("question"), sheet.column("tools"), sheet.column("family")
    notes.add("Read as When2Call: only tool_call rows need a call; asking back or declining needs none.")
    for row in sheet.rows:
        verdict = cells.text(row, key("correct_answer"), "correct_answer")
        if (needs := _WHEN2CALL.get(key(verdict))) is None:
            raise row.error(
                f"correct_answer is {shown(verdict)}. Write tool_call, request_for_info or cannot_answer."
            )
        offer = schemas.functions(row, tools, "tools")
        needed = schemas.functions(row, key("target_tool"), "target_tool") if needs else ()
        if offer:
            names = _required(row, needs, offer, needed)
            yield _Draft(
                fields.question(row, question), needs, offer, names, fields.name(row, family, "family")
            )
        else:
            notes.count(_NO_TOOLS)


def _bfcl(sheet: Sheet, notes: Notes) -> Iterator[_Draft]:
    sheet.refuse_roles("BFCL", "answer", "required", "tools")
    question, family = sheet.needed("question"), sheet.column("family")
    notes.add("Read as BFCL: irrelevance rows need no call, and the other categories need one.")
    for row in sheet.rows:
        needs = _bfcl_label(row)
        offer = schemas.functions(row, "function", "function")
        turns = cells.nested(row.get(question))
        text = fields.sole_message(turns) if isinstance(turns, list) else fields.question(row, question)
        if not text or not text.strip():
            notes.count("Dropped {n} row(s) that are not one user message: system prompts or several turns.")
        elif not offer:
            notes.count(_NO_TOOLS)
        else:
            text = cells.checked_text(row, text, "the question")
            yield _Draft(
                text, needs, offer, _required(row, needs, offer, ()), fields.name(row, family, "family")
            )


def _bfcl_label(row: Row) -> bool:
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
    if not needs:
        return ()
    names = [function["name"] for function in offer]
    found = set()
    for name in (function["name"] for function in needed):
        matches = [name] if name in names else [other for other in names if key(other) == key(name)]
        if len(matches) != 1:
            raise row.error(f"the required tool {shown(name)} is not on offer. Add it to the row's tools.")
        found.add(matches[0])
    return tuple(sorted(found)) or (tuple(names) if len(names) == 1 else None)


def _with_offers(drafts: list[_Draft], seed: int, notes: Notes) -> list[_Draft]:
    """Fill in the rows that name no tools, so that what is on offer does not give the label away."""
    named = {draft.needs_tool for draft in drafts if draft.offer}
    done, blank = [], []
    for draft in drafts:
        if draft.offer:
            done.append(draft)
        elif not named or (draft.needs_tool and True in named):
            notes.count(f"{{n}} {FILLED_IN} and are offered a generic search tool.")
            required = (schemas.SEARCH["name"],) if draft.needs_tool else ()
            done.append(replace(draft, offer=(schemas.SEARCH,), required=required))
        else:
            blank.append(draft)
    lenders = [draft for draft in done if draft.needs_tool] or done
    offers = cycle([draft.offer for draft in shuffled(lenders, lambda d: d.question, seed, "lend")])
    for draft in shuffled(blank, lambda d: d.question, seed, "borrow"):
        notes.count(
            f"{{n}} {FILLED_IN} and were dealt those of other rows, so that the offer does not show "
            "the label. A tool whose name matches the question can still hint at it."
        )
        done.append(replace(draft, offer=next(offers)))
    return done


def _task(draft: _Draft) -> Task:
    names = schemas.api_names([function["name"] for function in draft.offer])
    plain = ({k: v for k, v in function.items() if k != schemas.HINT} for function in draft.offer)
    return Task(
        question=draft.question,
        tools=tuple(schemas.definition(function, names[function["name"]]) for function in plain),
        task_class="external" if draft.needs_tool else "internal",
        required=None if draft.required is None else tuple(names[name] for name in draft.required),
        family=draft.family or family_of(draft.question),
        answer=draft.answer,
        hints=tuple((names[one["name"]], one[schemas.HINT]) for one in draft.offer if schemas.HINT in one),
    )
