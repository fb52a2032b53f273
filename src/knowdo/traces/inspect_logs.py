"""Inspect's logs: `.eval` archives, and the samples in them or in a `.json` log."""

import zipfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from knowdo.core.errors import InputError, one_line
from knowdo.core.types import Json
from knowdo.providers.common import obj, objects
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Columns, facts_of, models
from knowdo.traces.files import Allowance, member, size_of
from knowdo.traces.json_stream import Record
from knowdo.traces.messages import is_cut, messages_of, tools_of
from knowdo.traces.turns import turns_of
from knowdo.traces.values import MAX_RECORD, Piece, first, listed, moment, outcome, parse, word

_HEADERS = ("header.json", "_journal/start.json")
_REFERENCES = ("attachment://", "tc://")
UNSEEN = (
    "Some Inspect samples hold model calls that are not among their messages, such as a sub-agent's. "
    "Those were not read."
)


def eval_members(file: BinaryIO, name: str) -> dict[str, zipfile.ZipInfo] | None:
    """None if the archive is not a log."""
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
) -> Iterator[Record]:
    allowance = Allowance(name)

    def read(path: str) -> Json:
        try:
            value = parse(member(file, entries[path], allowance).decode(errors="replace"))
        except ValueError as error:
            skip(f"{name}, {one_line(path, 80)}: {one_line(error, 100)}.")
            return {}
        if not isinstance(value, dict) or (path not in _HEADERS and not is_sample(value, {"eval": {}})):
            skip(f"{name}, {one_line(path, 80)}: not what an Inspect log holds.")
            return {}
        return value

    header = next(filter(None, (read(path) for path in _HEADERS if path in entries)), {})
    for path in entries:
        if path.startswith("samples/") and path.endswith(".json") and (sample := read(path)):
            yield Record(sample, 1, around={"eval": {}} | header)


def is_sample(record: Json, around: Json) -> bool:
    return "eval" in around and "epoch" in record and "id" in record


def identities(sample: Json, around: Json) -> list[int]:
    """A retried evaluation has a new id, but keeps the uuid of each sample that it reuses."""
    spec = obj(around.get("eval"))
    run = word(first(spec, "eval_id", "task_id", "run_id"))
    keys = [(run, word(sample["id"]), word(sample["epoch"])) if run else "", word(sample.get("uuid"))]
    return [hash(key) for key in keys if key]


def sample_place(sample: Json, file: str) -> Place:
    return Place(
        file, f"sample {one_line(word(sample['id']), 80)}, epoch {one_line(word(sample['epoch']), 20)}"
    )


class TooLarge(ValueError):
    pass


def sample_episode(
    sample: Json,
    around: Json,
    place: Place,
    columns: Columns,
    skip: Callable[[str], None],
    note: Callable[[str], None],
) -> Episode | None:
    spec, old = obj(around.get("eval")), obj(sample.get("transcript"))
    attachments = obj(sample.get("attachments") or old.get("content"))
    items = _filled(listed(sample.get("messages")), attachments, [MAX_RECORD])
    messages, unread = messages_of(items)
    for number in unread:
        skip(Piece(f"{place}, message {number}: not a message with a known role.", 1 / len(items)))
    events = objects(sample.get("events") or old.get("events"))
    calls = _solving(events)
    outputs = (obj(holder.get("output")) for holder in (*calls, sample))
    choices = [choice for output in outputs for choice in objects(output.get("choices"))[:1]]
    cut = {word(obj(c.get("message")).get("id")) for c in choices if is_cut(c.get("stop_reason"))}
    for message in messages:
        item = items[message.number - 1]
        if message.role == "assistant" and item.get("source") == "input":
            message.role = "example"
        message.cut |= word(item.get("id")) in cut and ("id" in item or message is messages[-1])
    turns = turns_of(messages, place)
    if not turns:
        return None
    if len(calls) > len(turns):
        note(UNSEEN)
    scores = {name: obj(score).get("value") for name, score in obj(sample.get("scores")).items()}
    shown = {"task": spec.get("task"), "sample": sample["id"], "epoch": sample["epoch"]}
    shown["metadata"] = obj(spec.get("metadata")) | obj(sample.get("metadata"))
    facts = facts_of(scores | sample | {"eval": spec, "scores": scores}, columns, shown)
    facts.name = f"{word(spec.get('task'))} {place.at}".strip()
    if not columns.get("episode"):
        facts.session = ""
    if not columns.get("reward"):
        facts.outcome = _outcome(scores, note)
    if not columns.get("task"):
        facts.task = f"{word(spec.get('task'))}/{word(sample['id'])}"
    if not columns.get("time"):
        started = sample.get("started_at") or (events and events[0].get("timestamp"))
        facts.time = moment(started) or moment(spec.get("created"))
    if not columns.get("model"):
        facts.models = models(spec.get("model"))
    facts.tools = tools_of(_filled(calls[-1].get("tools"), attachments, [MAX_RECORD])) if calls else ()
    return facts.episode(place, "Inspect", turns)


def _solving(events: list[Json]) -> list[Json]:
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


def _filled(value: Any, attachments: Json, room: list[int]) -> Any:
    if not attachments:
        return value
    if isinstance(value, list):
        return [_filled(item, attachments, room) for item in value]
    if isinstance(value, dict):
        return {name: _filled(item, attachments, room) for name, item in value.items()}
    if isinstance(value, str) and value.startswith(_REFERENCES):
        value = word(attachments.get(value.partition("://")[2])) or value
        room[0] -= len(value)
        if room[0] < 0:
            raise TooLarge(f"with its attachments it is longer than the limit of {MAX_RECORD:,} characters")
    return value
