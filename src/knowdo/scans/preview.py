"""A dry run of a scan: how the logs are read, without checking anything or storing anything."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from knowdo.core.conversation import Message, message_text
from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.data.tables.rows import Table
from knowdo.scans.choices.columns import role_column_keys
from knowdo.scans.choices.log import ChoiceLogBuilder
from knowdo.scans.metrics import excerpt, make_masker
from knowdo.scans.scanner import ReaderEvents, ScanRequest, add_table, temporary_file_errors
from knowdo.traces.accounting import RecordCounts, records_json
from knowdo.traces.episodes import Episode
from knowdo.traces.reader import read_logs
from knowdo.traces.rule_checks import checked_conversation
from knowdo.traces.values import as_json_text

_COUNTED = ("episodes", "decisions", "tool_calls")
_MOST_MESSAGES, _MOST_ROWS, _MOST_SKIPS = 100, 3, 100


@dataclass
class _File:
    """What was read from one file. An episode that spans several counts for the first."""

    formats: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    records: RecordCounts | None = None


def preview(question: ScanRequest, progress: Callable[[int, int], None]) -> Json:
    """What `scan --dry-run` prints. Every text in it is on one line, shortened, and has its keys masked."""
    events, files = ReaderEvents(progress), defaultdict[str, _File](_File)
    example: Episode | None = None
    rows: list[Json] = []
    errors: list[InputError] = []
    partial = 0

    def account(records: RecordCounts) -> None:
        files[records.file].records = tables.amended(records)

    listener = replace(events.listener, account=account)
    with temporary_file_errors(), tempfile.TemporaryFile() as spill:
        tables = ChoiceLogBuilder(question.columns, (), listener, spill)
        known = role_column_keys(question.columns)
        for item in read_logs(question.paths, question.columns, known, listener, question.snapshots):
            if isinstance(item, Table):
                file, before, first = files[item.origin.file], len(tables), [*islice(item.rows, _MOST_ROWS)]
                errors += add_table(tables, replace(item, rows=chain(first, item.rows)), question, listener)
                if added := len(tables) - before:
                    file.formats["decision table"] = None
                    file.counts["decisions"] += added
                    rows = rows or [{item.columns.get(k, k): v for k, v in r.cells.items()} for r in first]
                continue
            file, calls = files[item.place.file], sum(len(turn.calls) for turn in item.turns)
            file.formats[item.format] = None
            file.counts.update(episodes=1, decisions=len(item.turns), tool_calls=calls)
            partial += sum(turn.partial for turn in item.turns)
            if not example or (calls and not any(turn.calls for turn in example.turns)):
                example = item
        if not example and not tables:
            raise errors[0] if errors else InputError(f"{question.paths[0]} holds no decisions to scan.")
        if tables:
            log = tables.log(question.options, ())
            for at in np.unique(log.episode.codes, return_index=True)[1].tolist():
                files[log.place(at).file].counts["episodes"] += 1
    whole = {
        "format": 1,
        "dry_run": True,
        "counts": {name: sum(file.counts[name] for file in files.values()) for name in _COUNTED},
        "records": records_json(file.records for file in files.values() if file.records),
        "partial_decisions": partial,
        "files": [_file(name, file) for name, file in sorted(files.items())],
        "skipped": events.skip_messages[:_MOST_SKIPS],
        "notes": list(events.notes),
        "episode": example and _episode(example),
        "rows": rows,
    }
    shown: Json = _shortened(whole, make_masker())
    return shown


def _file(name: str, file: _File) -> Json:
    return {
        "file": name,
        "formats": list(file.formats),
        "counts": {name: file.counts[name] for name in _COUNTED},
        "records": records_json(filter(None, [file.records])),
    }


def _episode(episode: Episode) -> Json:
    """An episode with its messages as rules see them."""
    threads = dict.fromkeys(turn.thread for turn in episode.turns)
    messages = [message for thread in threads for message in _messages(episode, thread)]
    return {
        "name": episode.name,
        "place": str(episode.place),
        "format": episode.format,
        "task": episode.task or None,
        "outcome": episode.outcome,
        "model": episode.fields.get("model"),
        "tools": [tool["function"]["name"] for tool in episode.tools],
        "messages": messages[:_MOST_MESSAGES],
        "more_messages": max(0, len(messages) - _MOST_MESSAGES),
    }


def _messages(episode: Episode, thread: str) -> Iterator[Json]:
    conversation, turn_at = checked_conversation(episode, thread)
    tools: dict[str, str] = {}
    for position, message in enumerate(conversation.messages):
        shown: Json = {"thread": thread, "role": message["role"], "text": message_text(message)}
        if position in turn_at:
            turn = episode.turns[turn_at[position]]
            calls = [{"tool": call.name, "arguments": as_json_text(call.arguments)} for call in turn.calls]
            shown |= {"decision": turn_at[position] + 1, "calls": calls, "partial": turn.partial}
            tools |= _called(message)
        elif message["role"] == "tool":
            shown |= {
                "tool": tools.get(message.get("tool_call_id", "")),
                "failed": bool(message.get("is_error")),
            }
        yield shown


def _called(message: Message) -> dict[str, str]:
    return {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or ()}


def _shortened(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {excerpt(name, mask): _shortened(inner, mask) for name, inner in value.items()}
    if isinstance(value, list):
        return [_shortened(inner, mask) for inner in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return excerpt(str(value), mask, 400)
