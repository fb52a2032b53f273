"""The labelled requests that a gate learns from: built-in ones or a user's, and corrections from guards."""

import json
import os
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.items import Task
from knowdo.core.seeds import stream
from knowdo.data import guard_db, guard_postgres
from knowdo.data.files import Source
from knowdo.data.items.digests import family_of
from knowdo.data.items.tasks import FILLED_IN, read_tasks
from knowdo.envs.tasks import generator

_MAX_CORRECTIONS = 5000

_CORRECTIONS_QUERY = (
    "SELECT time, asked, needs_tool, tools, after_call FROM decisions LEFT JOIN toolsets ON toolset = digest "
    "WHERE needs_tool IS NOT NULL ORDER BY n"
)

BUILT_IN_SAMPLES = 1944  # nine minimal sets from each training family
MAX_SAMPLES = 20_000
_IGNORES_TOOLS_NOTE = (
    "The gate ignores the tools on offer, since those that were filled in could give the label away."
)


@dataclass(frozen=True)
class Labels:
    """The tasks to learn from, and what is known about them."""

    tasks: Sequence[Task]
    families: Iterable[str]
    """Every name under which an audit might meet these tasks."""
    with_tools: bool = False
    notes: tuple[str, ...] = ()
    corrected: Sequence[Task] = ()
    is_built_in: bool = False


def read_labels(source: Source | None, samples: int | None, seed: int) -> Labels:
    """Return the user's labels, or else the built-in ones, with the corrections in any guards' logs."""
    source, corrected, notes = _split_off_corrections(source)
    labels = (
        _user_labels(source, samples, seed) if source else _built_in_labels(samples or BUILT_IN_SAMPLES, seed)
    )
    return _with_corrections(labels, corrected, notes)


def _decision_log_at(path: Path) -> Path | None:
    """Return a guard's decision log, given its file or its folder, or None if there is none."""
    if guard_postgres.is_shared_log(path):
        return Path(guard_postgres.LOG_NAME)
    files = (file for file in (path, path / guard_db.FILE) if os.path.isfile(file))  # noqa: PTH113  (never raises)
    return next(filter(guard_db.is_guard_db, files), None)


def read_corrections(logs: Sequence[Path]) -> tuple[list[Task], tuple[str, ...]]:
    """Return the latest correction of each question in these guards' logs, and notes on those left out."""
    rows = []
    for path in {path.resolve(): path for path in logs}.values():
        with guard_postgres.reading(path) as db:
            rows += db.execute(_CORRECTIONS_QUERY).fetchall()
    latest: dict[str, Task] = {}
    blank = after_tool = 0
    for _, question, needs, tools, after_call in sorted(rows, key=lambda row: row[0]):
        if not question or not question.strip():
            blank += 1
        elif after_call:
            after_tool += 1
        else:
            latest.pop(family := family_of(question), None)
            offered = tuple(json.loads(tools or "[]"))
            latest[family] = Task(
                question, offered, "external" if needs else "internal", None if needs else (), family
            )
    tasks = list(latest.values())[-_MAX_CORRECTIONS:]
    left_out = (
        (blank, "have no text; a guard keeps it only with keep_text=true"),
        (after_tool, "are of a turn after a tool's result, which a gate does not judge"),
        (len(rows) - blank - after_tool - len(latest), "were followed by another of the same question"),
        (len(latest) - len(tasks), f"are older than the latest {_MAX_CORRECTIONS:,}"),
    )
    return tasks, tuple(f"Left out {count:,} correction(s) that {why}." for count, why in left_out if count)


def _split_off_corrections(source: Source | None) -> tuple[Source | None, list[Task], tuple[str, ...]]:
    """Return the data without any guards' logs, and the corrections in those logs with their notes."""
    logs = {path: log for path in (source.paths if source else ()) if (log := _decision_log_at(path))}
    if not source or not logs:
        return source, [], ()
    rest = tuple(path for path in source.paths if path not in logs)
    if source.columns and not rest:
        raise InputError("--column names a column of a table, and --data has only a guard's log.")
    corrected, notes = read_corrections(list(logs.values()))
    if not corrected:
        notes = ("The guard's log holds no correction to learn from.", *notes)
        if not rest:
            raise InputError(" ".join((*notes, "Send the guard needs_tool as feedback on a decision.")))
    return replace(source, paths=rest) if rest else None, corrected, notes


def _with_corrections(base: Labels, corrected: Sequence[Task], notes: tuple[str, ...]) -> Labels:
    """A correction takes the place of a task with its question, and is held out with that task's family."""
    corrected_families = {task.family for task in corrected}
    family_by_question = {family_of(task.question): task.family for task in base.tasks}
    tasks = [task for task in base.tasks if family_of(task.question) not in corrected_families]
    if replaced := len(base.tasks) - len(tasks):
        notes += (f"Corrections replaced {replaced:,} task(s) with the same question.",)
    if drops_tools := base.with_tools and not all(task.tools for task in corrected):
        notes += ("The gate ignores the tools on offer, since some corrections have none.",)
    regrouped = [replace(task, family=family_by_question.get(task.family, task.family)) for task in corrected]
    return Labels(
        tasks,
        {*base.families, *corrected_families},
        base.with_tools and not drops_tools,
        base.notes + notes,
        regrouped,
        base.is_built_in,
    )


def _built_in_labels(samples: int, seed: int) -> Labels:
    """Generated tasks differ only in whether a fact is given, so a share of everyday requests is added."""
    tasks = [task for at in range(samples) if not (task := generator.task(seed, at, "train")).preferred]
    note = f"Left out {samples - len(tasks):,} either-route task(s), which have no wrong choice."
    pairs = tomllib.loads(Path(__file__).with_name("requests.toml").read_text(encoding="utf-8"))["pairs"]
    for at in stream(seed, "requests").permutation(len(pairs))[: len(pairs) * samples // BUILT_IN_SAMPLES]:
        plain, needy = pairs[at]
        family = family_of(plain)
        tasks += [Task(plain, (), "internal", (), family), Task(needy, (), "external", None, family)]
    return Labels(tasks, {task.family for task in tasks}, notes=(note,), is_built_in=True)


def _user_labels(source: Source, samples: int | None, seed: int) -> Labels:
    data = read_tasks(source, seed)
    tasks = data.content[:samples]
    if len(tasks) > MAX_SAMPLES:
        raise InputError(
            f"The data holds {len(tasks):,} rows, and a gate takes {MAX_SAMPLES:,}. Add --samples N."
        )
    filled_in = any(FILLED_IN in note for note in data.notes)
    families = {name for task in tasks for name in (task.family, family_of(task.question))}
    return Labels(
        _merge_families(tasks), families, not filled_in, (*data.notes, *[_IGNORES_TOOLS_NOTE] * filled_in)
    )


def _merge_families(tasks: Sequence[Task]) -> list[Task]:
    """Merge families that share a question, which would otherwise be both trained and tested on."""
    joined: dict[str, str] = {}
    first: dict[str, str] = {}

    def root(family: str) -> str:
        while family in joined:
            family = joined[family]
        return family

    for task in tasks:
        earlier, own = root(first.setdefault(family_of(task.question), task.family)), root(task.family)
        if own != earlier:
            joined[own] = earlier
    return [replace(task, family=root(task.family)) for task in tasks]
