"""Gathers successful episodes from logs, stored runs and guards, and induces routines from them."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from knowdo.core.conversation import ToolCall
from knowdo.core.errors import InputError
from knowdo.core.seeds import derive_seed
from knowdo.core.tool_effects import reads_as_error
from knowdo.data import guard_db, guard_postgres
from knowdo.data.files import expand_user
from knowdo.data.workflows import Routine
from knowdo.remedies import workflow_induction
from knowdo.remedies.workflow_induction import MIN_RECURRENCES, induce
from knowdo.remedies.workflow_memory import REMEDY
from knowdo.remedies.workflow_outlines import (
    Outline,
    SuccessfulCall,
    outline,
    plain_words,
    task_id,
    value_words,
)
from knowdo.runs import store as run_store
from knowdo.runs.results import stored_plan
from knowdo.scans.choices.columns import role_column_keys
from knowdo.scans.metrics import call_failed
from knowdo.traces.episodes import Episode
from knowdo.traces.guard_log import is_guard_log
from knowdo.traces.reader import Listener, read_logs

COLUMN_ROLES = ("episode", "reward", "task")
_MAX_EPISODES, _MAX_CALLS = 20_000, 200


@dataclass(frozen=True)
class InducedWorkflows:
    """The routines that were found, with how many episodes were read and how many of them succeeded."""

    routines: Sequence[Routine]
    episodes: int
    successes: int
    notes: Sequence[str]


@dataclass
class _Successes:
    outlines: list[Outline] = field(default_factory=list)
    words: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)
    successes: int = 0

    def add(self, task: str, calls: Sequence[SuccessfulCall]) -> None:
        self.successes += 1
        if len(self.outlines) < _MAX_EPISODES and len(calls := calls[:_MAX_CALLS]) > 1:
            self.outlines.append(outline(derive_seed(ascii(task)) if task else task_id(calls), calls))
            self.words.update(plain_words(calls))
            self.values |= value_words(calls)


def induce_workflows(
    paths: Sequence[str],
    columns: Mapping[str, Sequence[str]],
    min_reward: float | None,
    progress: Callable[[int, int], None],
) -> InducedWorkflows:
    """Induce routines from the successful episodes in these logs, runs and guards' folders."""
    kept, notes, logs, episodes = _Successes(), list[str](), [], 0
    for name in dict.fromkeys(paths):
        path = expand_user(name)
        if guard_postgres.is_shared_log(name):
            episodes += _add_guard(kept, Path(guard_postgres.LOG_NAME))
        elif guard := next(filter(is_guard_log, (path, path / guard_db.FILE)), None):
            episodes += _add_guard(kept, guard)
        elif (run := path.parent if path.name == "run.db" else path).joinpath("run.db").is_file():
            episodes += _add_run(kept, run)
        else:
            logs.append(name)
    if logs:
        episodes += _add_logs(kept, logs, columns, min_reward, notes, progress)
    elif columns or min_reward is not None:
        raise InputError("--column and --min-reward are for logs, and none was given. Drop them.")
    if not episodes:
        raise InputError("There is no episode with tool calls in this. Give logs of conversations or traces.")
    if len(kept.outlines) >= _MAX_EPISODES:
        notes.append(f"Only the first {_MAX_EPISODES:,} successful episodes with calls were used.")
    routines = induce(kept.outlines, kept.words - kept.values)
    if not routines:
        raise InputError(
            f"No run of two calls recurs in {MIN_RECURRENCES} tasks: of {episodes:,} episode(s), "
            f"{kept.successes:,} succeeded, "
            f"and {len(kept.outlines):,} of those made two calls that worked. Give more episodes"
            + (", or set --min-reward." if logs and not kept.successes else ".")
        )
    return InducedWorkflows(routines, episodes, kept.successes, tuple(dict.fromkeys(notes)))


def _add_guard(kept: _Successes, path: Path) -> int:
    """Add what a guard learned online. It has a memory for each of its settings, and for shadow traffic."""
    with guard_postgres.reading(path) as db:
        rows = db.execute("SELECT value FROM state WHERE key LIKE ?", (f"%/{REMEDY.name}/%",)).fetchall()
    memories = [json.loads(value).get(workflow_induction.MEMORY_KEY) for (value,) in rows]
    outlines = [one for memory in memories for one in workflow_induction.outlines_in(memory)]
    if not outlines:
        raise InputError(
            f"{path} has learned no task. A guard learns under --with {REMEDY.name}:online=true; its log "
            "alone keeps no arguments or results."
        )
    kept.outlines += outlines
    kept.words.update(*map(workflow_induction.keywords_in, memories))
    kept.successes += len(outlines)
    return len(outlines)


def _add_run(kept: _Successes, folder: Path) -> int:
    with run_store.reading(folder) as store:
        if store.is_scan() or "routines" not in stored_plan(store)["probes"]:
            raise InputError(f"{folder} is not a run of the routines probe. Give such a run, or the logs.")
        tasks = [task for unit in store.units("routines") for task in unit.record["tasks"]]
    for task in (task for task in tasks if task["success"]):
        worked = [call for call in task["calls"] if not reads_as_error(call["result"])]
        calls = [
            SuccessfulCall(
                "" if at else task["question"],
                call["name"],
                ToolCall("", "", call["arguments"]).parsed() or {},
                call["result"],
            )
            for at, call in enumerate(worked)
        ]
        kept.add(task["question"], calls)
    return len(tasks)


def _add_logs(
    kept: _Successes,
    paths: Sequence[str],
    columns: Mapping[str, Sequence[str]],
    min_reward: float | None,
    notes: list[str],
    progress: Callable[[int, int], None],
) -> int:
    """Add the logs' successful episodes. Episodes with no outcome are used only if none has one."""
    unscored, counts, skipped = _Successes(), Counter[str](), list[str]()

    def skip(why: str) -> None:
        counts["skipped"] += 1
        skipped[:] = skipped or [why]

    for item in read_logs(paths, columns, role_column_keys(columns), Listener(skip, notes.append, progress)):
        if not isinstance(item, Episode) or item.lone:
            notes.append(
                "Tables of choices and guards' logs hold no arguments or results, and were left out."
            )
            continue
        counts["episodes"] += 1
        if item.outcome is None and not item.odd_outcome:
            _add_episode(unscored, item)
        elif item.outcome is None:
            counts["odd"] += 1
        elif min_reward is None and item.outcome > 1:
            raise InputError(
                f"{item.place}: the reward is {item.outcome:g}, so 1 may not mean success. Set --min-reward."
            )
        elif item.outcome >= (1 if min_reward is None else min_reward):
            _add_episode(kept, item)
    if skipped:
        notes.append(f"Skipped {counts['skipped']:,} broken record(s). The first: {skipped[0]}")
    if unscored.successes < counts["episodes"]:
        if left := unscored.successes + counts["odd"]:
            notes.append(f"Left out {left:,} episode(s) with no outcome that could be read.")
    elif min_reward is not None or columns.get("reward"):
        raise InputError("No episode has a reward. Name its field with --column reward=NAME.")
    elif unscored.successes:
        notes.append(
            "The logs do not say which episodes succeeded, so all were used. See --column reward=NAME."
        )
        kept.outlines += unscored.outlines
        kept.words |= unscored.words
        kept.values |= unscored.values
        kept.successes += unscored.successes
    return counts["episodes"]


def _add_episode(kept: _Successes, episode: Episode) -> None:
    """Add an episode. The calls of each sub-agent are kept apart from the main agent's."""
    threads: dict[str, list[SuccessfulCall]] = {}
    user_text: dict[str, str] = {}
    for turn in episode.turns:
        user_text[turn.thread] = f"{user_text.get(turn.thread, '')}{turn.user_text}\n"
        for call in (call for call in turn.calls if not call_failed(call)):
            given = call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}
            used = SuccessfulCall(user_text.pop(turn.thread, ""), call.name, given, call.result or "")
            threads.setdefault(turn.thread, []).append(used)
    before = kept.successes
    for calls in threads.values():
        kept.add(episode.task, calls)
    kept.successes = before + 1
