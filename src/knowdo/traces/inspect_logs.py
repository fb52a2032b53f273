"""Inspect AI's logs: `.eval` archives, and the samples in them or in a `.json` log."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from knowdo.core.errors import InputError, one_line
from knowdo.core.types import Json
from knowdo.providers.common import obj, objects
from knowdo.traces.accounting import COPY, WITHOUT_REPLY, Skipped
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Columns, as_models, facts_of
from knowdo.traces.files import UnpackBudget, read_member, size_of
from knowdo.traces.formats import COPIES, NO_REPLY, LogRecord, RecordFormat
from knowdo.traces.json_stream import JsonRecord
from knowdo.traces.messages import is_cut, parse_messages
from knowdo.traces.turns import turns_of
from knowdo.traces.values import (
    MAX_RECORD,
    Piece,
    as_list,
    as_name,
    as_timestamp,
    first_value,
    outcome,
    parse_json,
)

_HEADERS = ("header.json", "_journal/start.json")
_REFERENCES = ("attachment://", "tc://")
UNREAD_CALLS_NOTE = (
    "Some Inspect samples hold model calls that are not among their messages, such as a sub-agent's. "
    "Those were not read."
)


@dataclass
class InspectFormat(RecordFormat):
    """The samples of an Inspect log. One that a retried evaluation reuses is read once."""

    _seen: set[int] = field(default_factory=set)

    def matches(self, value: Json, around: Json) -> bool:
        return _is_sample(value, around)

    def read(self, record: LogRecord) -> Iterator[Episode | Skipped]:
        sample, around, file = record.value, record.around, record.place.file
        keys = _sample_keys(sample, around)
        if not self._seen.isdisjoint(keys):
            self.counts[COPIES] += 1
            yield Skipped(COPY)
            return
        if around.get("status") != "success":
            self.note(f"{file} is the log of an evaluation that did not finish.")
        place = _sample_place(sample, file)
        try:
            episode = _sample_episode(sample, around, place, self.columns, record.skip, self.note)
        except _TooLarge as error:
            record.skip(f"{place}: {error}.")
            return
        if episode:
            self._seen.update(keys)
            yield episode
        else:
            self.counts[NO_REPLY] += 1
            yield Skipped(WITHOUT_REPLY)


def eval_members(file: BinaryIO, name: str) -> dict[str, zipfile.ZipInfo] | None:
    """The members of an `.eval` archive by name, or None if the archive is not an Inspect log."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {entry.filename: entry for entry in archive.infolist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, OverflowError) as error:
        raise InputError(
            f"{name} is a damaged archive ({one_line(error, 80)}). Check that the file is complete."
        ) from None
    if not any(header in entries for header in _HEADERS):
        return None
    if sum(entry.compress_size for entry in entries.values()) > size_of(file):
        raise InputError(f"{name} is a damaged archive: its members overlap.")
    if any(path.startswith("samples/") and path.endswith("/sample.json") for path in entries):
        raise InputError(f"{name} is an Inspect log in chunked form. Convert it with inspect log convert.")
    return entries


def eval_records(
    file: BinaryIO, entries: dict[str, zipfile.ZipInfo], name: str, skip: Callable[[str], None]
) -> Iterator[JsonRecord]:
    """The samples of an archive, each with the log's header around it."""
    allowance = UnpackBudget(name)

    def read(path: str) -> Json:
        try:
            value = parse_json(read_member(file, entries[path], allowance).decode(errors="replace"))
        except ValueError as error:
            skip(f"{name}, {one_line(path, 80)}: {one_line(error, 100)}.")
            return {}
        if not isinstance(value, dict) or (path not in _HEADERS and not _is_sample(value, {"eval": {}})):
            skip(f"{name}, {one_line(path, 80)}: not what an Inspect log holds.")
            return {}
        return value

    header = next(filter(None, (read(path) for path in _HEADERS if path in entries)), {})
    for path in entries:
        if path.startswith("samples/") and path.endswith(".json") and (sample := read(path)):
            yield JsonRecord(sample, 1, around={"eval": {}} | header)


def _is_sample(record: Json, around: Json) -> bool:
    return "eval" in around and "epoch" in record and "id" in record


def _sample_keys(sample: Json, around: Json) -> list[int]:
    """Hashes that identify a sample. A retried evaluation has a new id, but keeps its samples' uuids."""
    spec = obj(around.get("eval"))
    run = as_name(first_value(spec, "eval_id", "task_id", "run_id"))
    keys = [
        (run, as_name(sample["id"]), as_name(sample["epoch"])) if run else "",
        as_name(sample.get("uuid")),
    ]
    return [hash(key) for key in keys if key]


def _sample_place(sample: Json, file: str) -> Place:
    return Place(
        file, f"sample {one_line(as_name(sample['id']), 80)}, epoch {one_line(as_name(sample['epoch']), 20)}"
    )


class _TooLarge(ValueError):
    """A sample is over the size limit once its attachments are filled in."""


def _sample_episode(
    sample: Json,
    around: Json,
    place: Place,
    columns: Columns,
    skip: Callable[[str], None],
    note: Callable[[str], None],
) -> Episode | None:
    spec, old = obj(around.get("eval")), obj(sample.get("transcript"))
    attachments = obj(sample.get("attachments") or old.get("content"))
    items = _with_attachments(as_list(sample.get("messages")), attachments, [MAX_RECORD])
    messages, unread = parse_messages(items)
    for number in unread:
        skip(Piece(f"{place}, message {number}: not a message with a known role.", 1 / len(items)))
    events = objects(sample.get("events") or old.get("events"))
    calls = _solver_calls(events)
    outputs = (obj(holder.get("output")) for holder in (*calls, sample))
    choices = [choice for output in outputs for choice in objects(output.get("choices"))[:1]]
    cut = {as_name(obj(c.get("message")).get("id")) for c in choices if is_cut(c.get("stop_reason"))}
    for message in messages:
        item = items[message.number - 1]
        if message.role == "assistant" and item.get("source") == "input":
            message.role = "example"
        message.cut |= as_name(item.get("id")) in cut and ("id" in item or message is messages[-1])
    tools = _with_attachments(calls[-1].get("tools"), attachments, [MAX_RECORD]) if calls else None
    turns = turns_of(messages, place, Transcript(messages, [tools], from_inspect=True))
    if not turns:
        return None
    if len(calls) > len(turns):
        note(UNREAD_CALLS_NOTE)
    scores = {name: obj(score).get("value") for name, score in obj(sample.get("scores")).items()}
    shown = {"task": spec.get("task"), "sample": sample["id"], "epoch": sample["epoch"]}
    shown["metadata"] = obj(spec.get("metadata")) | obj(sample.get("metadata"))
    facts = facts_of(scores | sample | {"eval": spec, "scores": scores}, columns, shown)
    facts.name = f"{as_name(spec.get('task'))} {place.at}".strip()
    if not columns.get("episode"):
        facts.session = ""
    if not columns.get("reward"):
        facts.outcome = _outcome(scores, note)
    if not columns.get("task"):
        facts.task = f"{as_name(spec.get('task'))}/{as_name(sample['id'])}"
    if not columns.get("time"):
        started = sample.get("started_at") or (events and events[0].get("timestamp"))
        facts.time = as_timestamp(started) or as_timestamp(spec.get("created"))
    if not columns.get("model"):
        facts.models = as_models(spec.get("model"))
    facts.offer(tools)
    return facts.episode(place, "Inspect", turns)


def _solver_calls(events: list[Json]) -> list[Json]:
    """The model calls that were answered before scoring began."""
    calls = []
    for event in events:
        if event.get("type") in ("scorer", "scorers"):
            break
        if event.get("event") == "model" and not event.get("error"):
            calls.append(event)
    return calls


def _outcome(scores: Json, note: Callable[[str], None]) -> float | None:
    for name, value in scores.items():
        if (found := outcome(value)) is not None:
            if len(scores) > 1:
                note(f"Outcomes are those of the scorer {one_line(name, 40)}. Map reward to use another.")
            return found
    if scores:
        note("Some Inspect scores are not single values, and give no outcome. Map reward to scores.NAME.KEY.")
    return None


def _with_attachments(value: Any, attachments: Json, room: list[int]) -> Any:
    """The value with its references filled in. `room` holds the number of characters still allowed."""
    if not attachments:
        return value
    if isinstance(value, list):
        return [_with_attachments(item, attachments, room) for item in value]
    if isinstance(value, dict):
        return {name: _with_attachments(item, attachments, room) for name, item in value.items()}
    if isinstance(value, str) and value.startswith(_REFERENCES):
        value = as_name(attachments.get(value.partition("://")[2])) or value
        room[0] -= len(value)
        if room[0] < 0:
            raise _TooLarge(f"with its attachments it is longer than the limit of {MAX_RECORD:,} characters")
    return value
