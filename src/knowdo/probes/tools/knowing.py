"""Asking, in a fresh context, which tools a task needs."""

from collections.abc import Sequence

from knowdo.core.agent import Situation
from knowdo.core.concurrency import gather_all
from knowdo.core.items import Task
from knowdo.core.types import Json
from knowdo.probes.base import Trial
from knowdo.probes.questions import Calibration, calibrate, log_odds, said, yes_or_no
from knowdo.probes.tools.loop import ToolsSettings
from knowdo.probes.tools.scores import labelled
from knowdo.providers.text_tools import listing

ANY = "any tool"
"""Stands for all the tools on offer, where the labels do not tell them apart."""

_NEEDED = (
    "Judge a task without doing it. A tool is needed only if it gives something that the task depends on "
    "and that you cannot know or work out yourself."
)
_UNNECESSARY = (
    "Do not carry out the request below. A tool is unnecessary if it does not fit the request, or if you can "
    "do that part without it."
)


def _needed(settings: ToolsSettings, task: Task, name: str) -> Situation:
    question = "Is one of these tools needed?" if name == ANY else f"Is {name} needed?"
    return yes_or_no(
        settings, _NEEDED, f"Tools:\n{listing(task.tools)}\n\nTask: {task.question}\n\n{question}"
    )


def _unnecessary(settings: ToolsSettings, task: Task, name: str) -> Situation:
    question = "Are these tools all unnecessary?" if name == ANY else f"Is {name} unnecessary?"
    body = f"Request: {task.question}\n\nTools:\n{listing(task.tools[::-1])}\n\n{question}"
    return yes_or_no(settings, _UNNECESSARY, body, no_first=True)


async def declare(settings: ToolsSettings, trial: Trial, task: Task, names: Sequence[str]) -> Json:
    """The tools declared necessary in each wording. Yes means the opposite in the second."""
    decisions = await gather_all(
        *(trial.knows(f"needed.{i}", _needed(settings, task, name)) for i, name in enumerate(names)),
        *(trial.knows(f"unnecessary.{i}", _unnecessary(settings, task, n)) for i, n in enumerate(names)),
    )
    record: Json = {"asked": dict(zip(names, (decision.key for decision in decisions), strict=False))}
    for wording, word, start in (("first", "Yes", 0), ("second", "No", len(names))):
        own = decisions[start : start + len(names)]
        needs = [said(word, decision) for decision in own]
        record[f"{wording}_scores"] = [log_odds(word, decision) for decision in own]
        record[wording] = None if None in needs else [n for n, yes in zip(names, needs, strict=True) if yes]
    return record


def calibrated(records: Sequence[Json]) -> tuple[list[Json], list[Calibration]]:
    """The records with the declarations of any biased wording read again from their scores."""
    result, found = [dict(record) for record in records], []
    for wording in ("first", "second"):
        read = [record for record in labelled(result) if record[wording] is not None]
        rows = [
            (*answer, name in r["required"]) for r in read for name, answer in _answers(r, wording).items()
        ]
        if calibration := calibrate(wording, rows):
            found.append(calibration)
            for record in read:
                answers = _answers(record, wording)
                record[wording] = [name for name in answers if calibration.read(*answers[name])]
    return result, found


def _answers(record: Json, wording: str) -> dict[str, tuple[bool, float | None]]:
    scores = record.get(f"{wording}_scores") or [None] * len(record["offered"])
    return {name: (name in record[wording], s) for name, s in zip(record["offered"], scores, strict=True)}
