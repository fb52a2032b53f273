"""A guard's decision log: its choices as a table, and its other decisions as episodes of one turn."""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from knowdo.core.conversation import ToolSpec
from knowdo.core.types import Json
from knowdo.data import guard_db
from knowdo.data.guard_db import LONGEST_TEXT
from knowdo.data.tables.rows import Origin, Row, column_key
from knowdo.rules.rule import Missing, Rule, RuleCheck, RuleVerdict
from knowdo.traces.accounting import RecordCounts
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Call, Episode, GuardChoices, LoggedChecks, Place, Turn
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.tools import parse_tools

_BATCH = 1000
_GROUPS = ("model", "traffic", "kind", "protocol", "context", "chooser", "task_class", "outcome")
_CHOICE = "kind = 'choice' AND sent IS NOT NULL"
# A stated plan comes at the end of a reply, so a clipped reply cannot be checked.
_UNCLIPPED_REPLY = f"CASE WHEN length(reply) < {LONGEST_TEXT} THEN reply END"
_COLUMNS = {
    "action": "sent",
    "reward": "reward",
    "task": "episode",  # it groups rows for the intervals, but the guard learns across episodes
    "time": "time",
    "options": "options",
    "choice": "choice",
    "proposed": "proposed",
    "propensity": "CASE traffic WHEN 'guarded' THEN min(propensity, 1) END",
    "rationale": f"CASE WHEN traffic != 'guarded' OR NOT changed THEN {_UNCLIPPED_REPLY} END",
    **{name: name for name in _GROUPS},
}
_TURN = "time, episode, reward, asked, reply, said, tools_called, toolset"
_LOGGED = (
    "The rules' verdicts are those that the guard logged, under the rules in force at the time. They include "
    "calls that it stopped."
)
_SIDE_FILES = ("-wal", "-shm", "-journal")

_Toolset = tuple[tuple[ToolSpec, ...], str | None]
"""The tools on offer, and the JSON that they were read from."""


def is_guard_log(path: Path) -> bool:
    """Whether the file is a guard's database. A pipe is not looked into, since that would consume it."""
    return path.is_file() and guard_db.is_guard_db(path)


def is_guard_side_file(path: Path) -> bool:
    """Whether it is a lock, journal or settings file that lies beside a guard's database."""
    if path.name in (".guard.lock", "guard.toml"):
        return is_guard_log(path.with_name(guard_db.FILE))
    return path.name.endswith(_SIDE_FILES) and is_guard_log(Path(str(path).rpartition("-")[0]))


def read_guard_log(
    path: Path, counts: RecordCounts, note: Callable[[str], None], advance: Callable[[float], None]
) -> Iterator[Episode | GuardChoices]:
    """The table of choices, and then the episodes.

    In that order, a decision that ends during the scan is not counted in both.
    """
    with guard_db.reading(path) as db:
        (last,) = db.execute("SELECT ifnull(max(n), 0) FROM decisions").fetchone()
        rules = _Rules(db)
        in_choices = rules.counts(db, f"n <= {last} AND {_CHOICE}")
    name = counts.file
    origin, traffic = Origin(name, "row"), Counter[str]()
    found = _rows(path, last, ", ".join(_COLUMNS.values()), _CHOICE, lambda share: advance(share / 2))
    rows = _choices(found, origin, traffic)
    if first := next(rows, None):
        names = {column_key(column): column for column in _COLUMNS}
        yield GuardChoices(origin, names, chain([first], rows), in_choices)
    choices, left = traffic.total(), 0
    tools = lru_cache(256)(partial(_tools, path))
    columns = ", ".join((_TURN, *_GROUPS, rules.columns))
    for *row, acts, checks in _rows(
        path, last, columns, f"NOT ({_CHOICE})", lambda share: advance((1 + share) / 2)
    ):
        if episode := _episode(row, name, tools, rules.logged(acts, checks)):
            traffic[episode.fields["traffic"]] += 1
            counts.used += 1
            yield episode
        else:
            counts.add_skipped("request that failed or had not ended")
            left += 1
    for text in _notes(traffic, choices, left):
        note(f"{name}: {text}")
    if rules.were_logged or in_choices:
        note(f"{name}: {_LOGGED}")
    if broken := sum(count for *_, verdict, count in in_choices if verdict == "violation"):
        note(f"{name}: {broken:,} violation(s) were in choices. They are counted by rule, and not listed.")


class _Rules:
    """Reads the verdicts that the guard logged. A log from before it had rules has no column for them."""

    def __init__(self, db: sqlite3.Connection) -> None:
        has_column = any(column[1] == "rule_checks" for column in db.execute("PRAGMA table_info(decisions)"))
        self._column = "rule_checks" if has_column else "NULL"
        self.columns, self.were_logged = f"acts, {self._column}", False
        stored = db.execute("SELECT value FROM state WHERE key = 'rules'").fetchone()
        described = (stored and json.loads(stored[0])) or {"rules": {}}
        self._digest = described.get("digest", "")
        self._rules = {
            name: Rule(
                name, own["text"], tuple(own.get("tools", ())), from_schema=bool(own.get("from_schema"))
            )
            for name, own in described["rules"].items()
        }
        self._in_force = tuple(self._rules.values())

    def counts(self, db: sqlite3.Connection, which: str) -> list[tuple[Rule, str, RuleVerdict, int]]:
        """The verdicts in some rows, counted by rule and version."""
        query = (
            "SELECT json_extract(value, '$.rule'), ifnull(json_extract(value, '$.version'), ''), "
            "json_extract(value, '$.verdict'), count(*) "
            f"FROM decisions, json_each({self._column}) WHERE {which} GROUP BY 1, 2, 3"
        )
        return [(self._rule(name), version, verdict, n) for name, version, verdict, n in db.execute(query)]

    def logged(self, acts: str | None, written: str | None) -> LoggedChecks | None:
        """The checks in one row, or None if no rules saw its reply."""
        did = next((act["did"] for act in json.loads(acts or "[]") if act["remedy"] == "rules"), None)
        if did is None:
            return None
        checks, self.were_logged = json.loads(written or "[]"), True
        tools = frozenset(check["tool"] for check in checks if "tool" in check)
        versions = {check["rule"]: check.get("version", "") for check in checks}
        return LoggedChecks(
            self._in_force, self._digest, tuple(self._check(one, did) for one in checks), tools, versions
        )

    def _rule(self, name: str) -> Rule:
        return self._rules.get(name) or Rule(name, "(The guard no longer has this rule.)")

    def _check(self, logged: Json, did: str) -> RuleCheck:
        proposed = f"a call of {logged['tool']}" if "tool" in logged else "a reply"
        if logged["verdict"] == "unknown":
            reason = f"The guard could not check {proposed}. {logged.get('evidence') or _why_unknown(logged)}"
        else:
            reason = (
                f"The agent proposed {proposed}, and the guard logged {did!r}. {logged.get('evidence', '')}"
            )
        return RuleCheck(
            self._rule(logged["rule"]), 0, None, logged["verdict"], reason.strip(), failed="failed" in logged
        )


def _why_unknown(logged: Json) -> str:
    if "failed" in logged:
        return "The rule crashed, took too long or got no judgment."
    if "missing" in logged:
        return f"The rule lacked {Missing(logged['missing'], logged.get('name', '')).about}."
    return "The rule's check or its judge answered unknown."


def _rows(
    path: Path, last: int, columns: str, which: str, advance: Callable[[float], None]
) -> Iterator[tuple[Any, ...]]:
    """Read in short transactions, since a long one would keep a running guard from emptying its journal."""
    query = f"SELECT n, {columns} FROM decisions WHERE n > ? AND n <= ? AND {which} ORDER BY n LIMIT ?"
    done = 0
    while done < last:
        with guard_db.reading(path) as db:
            rows = db.execute(query, (done, last, _BATCH)).fetchall()
        yield from rows
        done = rows[-1][0] if len(rows) == _BATCH else last
        advance(done / last)


def _choices(rows: Iterator[tuple[Any, ...]], origin: Origin, traffic: Counter[str]) -> Iterator[Row]:
    keys = tuple(map(column_key, _COLUMNS))
    for n, *values in rows:
        cells = dict(zip(keys, values, strict=True))
        traffic[cells["traffic"]] += 1
        cells["policy"] = f"{cells['traffic']} {cells['choice']} {origin.file}"
        yield Row(origin, n, cells)


def _tools(path: Path, digest: str) -> _Toolset:
    with guard_db.reading(path) as db:
        row = db.execute("SELECT tools FROM toolsets WHERE digest = ?", (digest,)).fetchone()
    return (parse_tools(row[0]), row[0]) if row else ((), None)


def _episode(
    row: Sequence[Any], name: str, tools: Callable[[str], _Toolset], logged: LoggedChecks | None
) -> Episode | None:
    """One row as an episode, or None for a request that got neither a reply nor a reward."""
    n, time, episode, reward, asked, reply, said, called, toolset, *groups = row
    fields = {column_key(group): cell for group, cell in zip(_GROUPS, groups, strict=True) if cell}
    outcome = fields.get("outcome", "error")
    if outcome == "error" and reward is None and not logged:
        return None
    place, calls = Place(name, f"row {n}"), tuple(Call(tool, {}) for tool in json.loads(called or "[]"))
    cut = outcome in ("error", "truncated", "cancelled")
    offered, tool_list = tools(toolset) if toolset else ((), None)
    text = (reply if said is None else said) or ""
    # The log keeps the user's last text and the names of the calls, and no other part of the request.
    item = {
        "role": "assistant",
        "content": text or None,
        "tool_calls": [{"name": call.name} for call in calls],
    }
    entries = [ParsedMessage("user", text=asked)] if asked else []
    entries.append(
        ParsedMessage("assistant", raw=(item if said is None else item | {"replaced_reply": reply},))
    )
    transcript, whole = Transcript(entries, [tool_list]), text if len(text) < LONGEST_TEXT else ""
    turns = (
        Turn(place, whole, "", calls, asked or "", cut, transcript=transcript, position=len(entries) - 1),
    )
    return Episode(
        str(place),
        place,
        "guard trail",
        turns,
        offered,
        reward,
        episode or "",
        time,
        fields,
        lone=True,
        logged=logged,
    )


def _notes(traffic: Counter[str], choices: int, left: int) -> Iterator[str]:
    if len(traffic) > 1:
        counts = ", ".join(f"{count:,} on the {name} side" for name, count in traffic.most_common())
        yield (
            f"Its decisions are {counts}. Rates are over all of them, and are shown by traffic too. Lock-in "
            "is checked for each side, and other policies are estimated from guarded choices alone."
        )
    if others := traffic.total() - choices:
        yield (
            f"{others:,} decision(s) were not a choice among options. Their rewards count in reward. "
            "The guard's log keeps no arguments or results of calls, so it cannot show a wrong argument, "
            "waste or a false success."
        )
    if left:
        yield f"Left out {left:,} request(s) that failed or had not ended."
