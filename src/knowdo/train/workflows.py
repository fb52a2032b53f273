"""Gathering successful episodes from logs, stored runs and guards, and inducing routines from them."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from knowdo.core.conversation import ToolCall
from knowdo.core.errors import InputError
from knowdo.core.seeds import derive_seed
from knowdo.core.tool_effects import reads_as_error
from knowdo.data.files import expanded
from knowdo.data.workflows import Routine
from knowdo.guard.state import store as guard_store
from knowdo.remedies import workflow_induction as memory
from knowdo.remedies.workflow_induction import RECURS, induce
from knowdo.remedies.workflow_memory import REMEDY
from knowdo.remedies.workflow_outlines import (
    Outline,
    SuccessfulCall,
    outline,
    plain_words,
    task_of,
    value_words,
)
from knowdo.runs import store as run_store
from knowdo.runs.results import stored_plan
from knowdo.scans.choices import columns as roles
from knowdo.scans.metrics import failed
from knowdo.traces.episodes import Episode
from knowdo.traces.guard_log import is_guard_log
from knowdo.traces.reader import Listener, read_logs

ROLES = ("episode", "reward", "task")
_MOST_EPISODES, _MOST_CALLS = 20_000, 200


@dataclass(frozen=True)
class Induced:
    routines: Sequence[Routine]
    episodes: int
    successes: int
    notes: Sequence[str]


@dataclass
class _Examples:
    outlines: list[Outline] = field(default_factory=list)
    words: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)
    successes: int = 0

    def add(self, task: str, calls: Sequence[SuccessfulCall]) -> None:
        self.successes += 1
        if len(self.outlines) < _MOST_EPISODES and len(calls := calls[:_MOST_CALLS]) > 1:
            self.outlines.append(outline(derive_seed(ascii(task)) if task else task_of(calls), calls))
            self.words.update(plain_words(calls))
            self.values |= value_words(calls)


def from_sources(
    paths: Sequence[str],
    columns: Mapping[str, Sequence[str]],
    min_reward: float | None,
    progress: Callable[[int, int], None],
) -> Induced:
    found, notes, logs, episodes = _Examples(), list[str](), [], 0
    for name in dict.fromkeys(paths):
        path = expanded(name)
        if guard := next(filter(is_guard_log, (path, path / guard_store.FILE)), None):
            episodes += _add_guard(found, guard)
        elif (run := path.parent if path.name == "run.db" else path).joinpath("run.db").is_file():
            episodes += _add_run(found, run)
        else:
            logs.append(name)
    if logs:
        episodes += _add_logs(found, logs, columns, min_reward, notes, progress)
    elif columns or min_reward is not None:
        raise InputError("--column and --min-reward are for logs, and none was given. Drop them.")
    if not episodes:
        raise InputError("There is no episode with tool calls in this. Give logs of conversations or traces.")
    if len(found.outlines) >= _MOST_EPISODES:
        notes.append(f"Only the first {_MOST_EPISODES:,} successful episodes with calls were used.")
    routines = induce(found.outlines, found.words - found.values)
    if not routines:
        raise InputError(
            f"No run of two calls recurs in {RECURS} tasks: of {episodes:,} episode(s), {found.successes:,} "
            f"succeeded, and {len(found.outlines):,} of those made two calls that worked. Give more episodes"
            + (", or set --min-reward." if logs and not found.successes else ".")
        )
    return Induced(routines, episodes, found.successes, tuple(dict.fromkeys(notes)))


def _add_guard(found: _Examples, path: Path) -> int:
    """It has one memory for each set of settings that it ran under, and others for shadow traffic."""
    with guard_store.reading(path) as db:
        rows = db.execute("SELECT value FROM state WHERE key LIKE ?", (f"%/{REMEDY.name}/%",)).fetchall()
    memories = [json.loads(value).get(memory.KEY) for (value,) in rows]
    outlines = [one for kept in memories for one in memory.outlines_in(kept)]
    if not outlines:
        raise InputError(
            f"{path} has learned no task. A guard learns under --with {REMEDY.name}:online=true; its trail "
            "alone keeps no arguments or results."
        )
    found.outlines += outlines
    found.words.update(*map(memory.keywords_in, memories))
    found.successes += len(outlines)
    return len(outlines)


def _add_run(found: _Examples, folder: Path) -> int:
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
        found.add(task["question"], calls)
    return len(tasks)


def _add_logs(
    found: _Examples,
    paths: Sequence[str],
    columns: Mapping[str, Sequence[str]],
    min_reward: float | None,
    notes: list[str],
    progress: Callable[[int, int], None],
) -> int:
    """Episodes with no outcome are used only if none has one."""
    unscored, counts, skipped = _Examples(), Counter[str](), list[str]()

    def skip(why: str) -> None:
        counts["skipped"] += 1
        skipped[:] = skipped or [why]

    for item in read_logs(paths, columns, roles.known(columns), Listener(skip, notes.append, progress)):
        if not isinstance(item, Episode) or item.lone:
            notes.append(
                "Tables of choices and guards' trails hold no arguments or results, and were left out."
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
            _add_episode(found, item)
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
        found.outlines += unscored.outlines
        found.words |= unscored.words
        found.values |= unscored.values
        found.successes += unscored.successes
    return counts["episodes"]


def _add_episode(found: _Examples, episode: Episode) -> None:
    """The calls of its sub-agents follow its own, and are not mixed in with them."""
    threads: dict[str, list[SuccessfulCall]] = {}
    heard: dict[str, str] = {}
    for turn in episode.turns:
        heard[turn.thread] = f"{heard.get(turn.thread, '')}{turn.user_text}\n"
        for call in (call for call in turn.calls if not failed(call)):
            given = call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}
            used = SuccessfulCall(heard.pop(turn.thread, ""), call.name, given, call.result or "")
            threads.setdefault(turn.thread, []).append(used)
    before = found.successes
    for calls in threads.values():
        found.add(episode.task, calls)
    found.successes = before + 1
