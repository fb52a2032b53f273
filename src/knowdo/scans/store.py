"""How a scan is stored in `run.db`: a record of what was read, the tally, every finding, and transcripts."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter

from knowdo.core.errors import InputError
from knowdo.core.results import Estimate
from knowdo.core.types import Json
from knowdo.runs.store import Store
from knowdo.scans.choices.analysis import ChoiceAnalysis
from knowdo.scans.choices.policies import PolicyEstimate
from knowdo.scans.faults import ScannedEpisode
from knowdo.scans.metrics import SUCCESS, Categorical, Finding, Tally, excerpt, make_masker, mask_json
from knowdo.scans.transcript_sample import TranscriptSample

VERSION = 2
UNKNOWN = "unknown"
"""The kind under which a rule's unknown verdict is reported. It is stored apart from the findings."""
_COLUMNS = "kind TEXT NOT NULL, file TEXT NOT NULL, place TEXT NOT NULL, episode TEXT NOT NULL, "
_COLUMNS += "detail TEXT NOT NULL, quote TEXT NOT NULL, item TEXT, "
_COLUMNS += "episode_index INTEGER, thread TEXT NOT NULL, message_index INTEGER, "  # from here on, version 2
_COLUMNS += "rule TEXT NOT NULL, rule_text TEXT NOT NULL, facts TEXT NOT NULL, "
_COLUMNS += "call_index INTEGER, tool TEXT NOT NULL"
_EPISODE_COLUMNS = "episode_index INTEGER PRIMARY KEY, name TEXT NOT NULL, task TEXT NOT NULL, "
_EPISODE_COLUMNS += "file TEXT NOT NULL, place TEXT NOT NULL, failed INTEGER NOT NULL"
"""The episodes that failed or have a finding or an unknown verdict."""
_TRANSCRIPT_COLUMNS = "episode_index INTEGER PRIMARY KEY, transcript BLOB NOT NULL"
_LONGEST_RULE = 3000  # characters of a rule's text, and of the detail that gives it with its facts
_BATCH = 1000


@dataclass(frozen=True)
class JudgeRecord:
    """What the judge model did."""

    model: str
    candidates: int
    """How many decisions it could have been asked about."""
    grades: dict[str, int]
    finished: bool


@dataclass(frozen=True)
class RuleRecord:
    """What one rule found. It counts calls, or replies if the rule is about those."""

    id: str
    text: str
    is_judged: bool
    passed: int
    violations: int
    unknowns: dict[str, int]
    """The number of unknown verdicts, by a sentence that says what was missing."""
    absent: dict[str, str]
    """Its tools that the logs neither call nor offer, each with the nearest tool that they do, or ""."""
    misnames_tool: bool
    """An absent tool may be a wrong name, in which case calls went unchecked."""
    unknown_names: dict[str, bool] = field(default_factory=dict)
    """A message on each other name in it that the logs do not know, and whether that looks misspelt."""
    lacks_context: bool = False
    """It reads `context`, and no record of the logs has one."""

    @property
    def is_misnamed(self) -> bool:
        """Whether a wrong name may have let calls pass unchecked."""
        return self.misnames_tool or bool(self.misspelt)

    @property
    def misspelt(self) -> list[str]:
        """The messages on names that look misspelt, in which case a pass says nothing."""
        return [message for message, is_misspelt in self.unknown_names.items() if is_misspelt]

    @property
    def unknown(self) -> int:
        """The number of unknown verdicts."""
        return sum(self.unknowns.values())

    @property
    def applied(self) -> int:
        """The number of verdicts other than `not_applicable`."""
        return self.passed + self.violations + self.unknown


@dataclass(frozen=True)
class RulesRecord:
    """The rules file of a scan, and what each of its rules found."""

    path: str
    digest: str
    rules: tuple[RuleRecord, ...]
    governed: tuple[str, ...]
    """The tools that a rule names, or to whose calls one applied. A rule from a schema does not count."""
    from_guard: bool = False
    """A guard's log was read, to which no rule can be applied again."""


@dataclass(frozen=True)
class ScanRecord:
    """Everything about a scan apart from its tally and its findings. An alias is the key in `run.db`."""

    inputs: tuple[str, ...]
    counts: dict[str, int]
    formats: dict[str, int]
    """For each log format, the number of episodes, or of rows for tables."""
    skipped: tuple[str, ...]
    """The messages about the first records that were skipped."""
    lost: str
    """The first message about a loss of unknown size, such as a damaged file, or ""."""
    blank: int
    """How many model calls were logged without their content."""
    notes: tuple[str, ...]
    tools: dict[str, int]
    choices: Annotated[ChoiceAnalysis | None, Field(validation_alias="study")]
    gate: str | None
    """The digest of the gate that was used, if any."""
    judging: JudgeRecord | None
    records: float | None = None
    """How many records were read: transcripts, spans, requests, single messages or rows."""
    broken: float | None = None
    """About how many more records the skipped lines stand for."""
    only_reads: dict[str, bool] | None = None
    """For each tool that the log defines, whether every definition says that it only reads."""
    rules: RulesRecord | None = None
    accounts: Json | None = None
    """How many records were used, skipped and unread, as `accounting.records_json` gives them."""
    unread_call: str = ""
    """The message about the first unread record that looks like a call or a model's reply."""


class ScanWriter:
    """Writes a scan.

    Findings and episodes wait in temporary tables, so a scan that fails leaves an earlier one intact.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._mask = store, make_masker()
        self._pending: list[tuple[str | int | None, ...]] = []
        self._episodes: list[tuple[str | int, ...]] = []
        self._latest: list[Finding] = []
        """The findings since the last episode was added."""
        self._sample = TranscriptSample()
        for table, columns in (("found", _COLUMNS), ("seen", _EPISODE_COLUMNS)):
            store.connection.execute(f"DROP TABLE IF EXISTS temp.{table}")  # if the scan has started over
            store.connection.execute(f"CREATE TEMP TABLE {table} ({columns})")

    def report(self, found: Finding) -> None:
        """Add a finding or an unknown verdict, with any keys in it masked."""
        mask = self._mask
        detail = excerpt(found.detail, mask, _LONGEST_RULE) if found.rule else excerpt(found.detail, mask)
        row = (
            *(found.kind, mask(found.file), mask(found.at), excerpt(found.episode, mask), detail),
            *(excerpt(found.quote, mask), json.dumps(found.item) if found.item else None),
            *(found.episode_index, found.thread and mask(found.thread), found.message_index),
            *(text and excerpt(text, mask, _LONGEST_RULE) for text in (found.rule, found.rule_text)),
            *(json.dumps(mask_json(found.facts, mask)), found.call, found.tool and excerpt(found.tool, mask)),
        )
        if found.episode_index is not None:
            self._latest.append(found)
        self._pending.append(row)
        if len(self._pending) >= _BATCH:
            self._flush()

    def add_episode(self, scanned: ScannedEpisode) -> None:
        """Note an episode whose findings have been reported, and keep its transcript if that is of use."""
        findings = [found for found in self._latest if found.episode_index == scanned.index]
        self._latest.clear()
        episode, mask = scanned.episode, self._mask
        has_failed = not episode.lone and episode.outcome is not None and episode.outcome < SUCCESS
        if not (findings or has_failed or scanned.pending):
            return
        name = episode.name if episode.name != str(episode.place) else ""
        place = mask(episode.place.file), mask(episode.place.at)
        self._episodes.append(
            (scanned.index, excerpt(name, mask), excerpt(episode.task, mask), *place, has_failed)
        )
        self._sample.offer(scanned, findings, has_failed)
        if len(self._episodes) >= _BATCH:
            self._flush()

    def _flush(self) -> None:
        with (db := self._store.connection):
            db.execute("BEGIN")
            db.executemany(f"INSERT INTO found VALUES (?{', ?' * _COLUMNS.count(',')})", self._pending)
            db.executemany("INSERT INTO seen VALUES (?, ?, ?, ?, ?, ?)", self._episodes)
        self._pending.clear()
        self._episodes.clear()

    def save(self, record: ScanRecord, tally: Tally) -> None:
        """Replace the stored scan with this one, in one transaction."""
        self._flush()
        arrays = {f"counter {name}": values for name, values in tally.counters.items()}
        arrays |= {f"group {at}": labels.codes for at, labels in enumerate(tally.groups.values())}
        packed = io.BytesIO()
        with zipfile.ZipFile(
            packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive:  # an .npz file, with fast compression
            for name, values in {"units": tally.units, "times": tally.times, **arrays}.items():
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, values, allow_pickle=False)
        groups = [(name, labels.names) for name, labels in tally.groups.items()]
        with (db := self._store.connection):
            db.execute("BEGIN")
            tables = {"findings": _COLUMNS, "unknowns": _COLUMNS, "tally": "arrays BLOB NOT NULL"}
            tables |= {"episodes": _EPISODE_COLUMNS, "transcripts": _TRANSCRIPT_COLUMNS}
            for table, columns in tables.items():
                db.execute(f"DROP TABLE IF EXISTS {table}")
                db.execute(f"CREATE TABLE {table} ({columns})")
            db.execute("INSERT INTO findings SELECT * FROM found WHERE kind != ?", (UNKNOWN,))
            db.execute("INSERT INTO unknowns SELECT * FROM found WHERE kind = ?", (UNKNOWN,))
            db.execute("CREATE INDEX findings_by_rule ON findings (rule) WHERE rule != ''")
            db.execute(
                "INSERT INTO episodes SELECT * FROM seen "
                "WHERE failed OR episode_index IN (SELECT episode_index FROM found)"
            )
            db.executemany(
                "INSERT INTO transcripts SELECT episode_index, ? FROM episodes WHERE episode_index = ?",
                ((data, index) for index, data in self._sample.transcripts()),
            )
            db.execute("INSERT INTO tally VALUES (?)", (packed.getbuffer(),))
            self._store.put("plan", {"probes": {"scan": {"version": VERSION}}})
            self._store.put("scan", mask_json(_encode_record(record), self._mask))
            self._store.put("scan groups", mask_json(groups, self._mask))


def load(store: Store, folder: Path) -> tuple[ScanRecord, Tally]:
    """The stored record and tally. Raises InputError if they are damaged or from a later release."""
    if store.get("plan")["probes"]["scan"]["version"] > VERSION:
        raise InputError(f"{folder} holds a scan from a later knowdo. Upgrade knowdo.")
    try:
        (packed,) = store.connection.execute("SELECT arrays FROM tally").fetchone()
        with np.load(io.BytesIO(packed), allow_pickle=False) as opened:
            arrays = dict(opened)
        counters = {name[8:]: values for name, values in arrays.items() if name.startswith("counter ")}
        named = enumerate(store.get("scan groups"))
        groups = {group: Categorical(arrays[f"group {at}"], names) for at, (group, names) in named}
        record = TypeAdapter(ScanRecord).validate_python(store.get("scan"))
        return record, Tally(arrays["units"], arrays["times"], counters, groups)
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"The scan in {folder} is damaged. Scan the logs again.") from None


def count_findings(store: Store) -> Mapping[str, int]:
    """The number of stored findings of each kind."""
    return dict(store.connection.execute("SELECT kind, count(*) FROM findings GROUP BY kind"))


def findings_of_kind(store: Store, kind: str) -> Iterator[Finding]:
    """The stored findings of one kind."""
    return map(decode_finding, store.connection.execute("SELECT * FROM findings WHERE kind = ?", (kind,)))


def findings_of_rule(store: Store, rule: str, unknown: bool = False) -> Iterator[Finding]:
    """The stored violations of one rule, or else its first unknown verdicts."""
    query = f"SELECT * FROM {'unknowns' if unknown else 'findings'} WHERE rule = ? AND rule != ''"
    return map(decode_finding, store.connection.execute(query, (rule,)))


def decode_finding(row: tuple[Any, ...]) -> Finding:
    """A stored finding of either version. The row's columns are in the order of a finding's fields."""
    fields = list(row)
    fields[6] = json.loads(row[6]) if row[6] else None
    fields[12:13] = [tuple(map(tuple, json.loads(facts))) for facts in row[12:13]]
    return Finding(*fields)


def task_of(store: Store, episode_index: int) -> str:
    """The task of an episode that failed or has a finding."""
    query = "SELECT task FROM episodes WHERE episode_index = ?"
    return str(store.connection.execute(query, (episode_index,)).fetchone()[0])


def judge_usage(store: Store) -> Json:
    """The calls and tokens of every request to a judge that the folder holds."""
    used = [reply.usage for _, reply, _ in store.replies("scan") if reply.usage]
    return {
        "calls": len(used),
        "input_tokens": sum(one.input for one in used),
        "output_tokens": sum(one.output for one in used),
    }


def _encode_record(record: ScanRecord) -> Json:
    """The keys here and in the functions below are the stored format, and must not change."""
    return {
        "inputs": record.inputs,
        "counts": record.counts,
        "formats": record.formats,
        "skipped": record.skipped,
        "lost": record.lost,
        "blank": record.blank,
        "notes": record.notes,
        "tools": record.tools,
        "study": record.choices and _encode_choices(record.choices),
        "gate": record.gate,
        "judging": record.judging and encode_judging(record.judging),
        "records": record.records,
        "broken": record.broken,
        "only_reads": record.only_reads,
        "rules": record.rules and _encode_rules(record.rules),
        "accounts": record.accounts,
        "unread_call": record.unread_call,
    }


def _encode_rules(file: RulesRecord) -> Json:
    rules = [
        {
            "id": rule.id,
            "text": rule.text,
            "is_judged": rule.is_judged,
            "passed": rule.passed,
            "violations": rule.violations,
            "unknowns": rule.unknowns,
            "absent": rule.absent,
            "misnames_tool": rule.misnames_tool,
            "unknown_names": rule.unknown_names,
            "lacks_context": rule.lacks_context,
        }
        for rule in file.rules
    ]
    return {
        "path": file.path,
        "digest": file.digest,
        "rules": rules,
        "governed": file.governed,
        "from_guard": file.from_guard,
    }


def encode_judging(judging: JudgeRecord) -> Json:
    """The judge's work as it is written in `run.db` and in `summary.json`."""
    return {
        "model": judging.model,
        "candidates": judging.candidates,
        "grades": dict(judging.grades),
        "finished": judging.finished,
    }


def _encode_choices(choices: ChoiceAnalysis) -> Json:
    curve = choices.curve
    return {
        "distinct": choices.option_count,
        "scope": choices.scope,
        "told": choices.options_named,
        "options": [
            {"name": option.name, "count": option.count, "reward": encode_estimate(option.reward)}
            for option in choices.options
        ],
        "curve": curve
        and {"steps": curve.steps, "agent": [*map(encode_estimate, curve.agent)], "random": curve.random},
        "policies": {name: _encode_policy(policy) for name, policy in choices.policies.items()},
    }


def _encode_policy(policy: PolicyEstimate) -> Json:
    return {
        "decisions": policy.decisions,
        "logged": encode_estimate(policy.logged),
        "value": {
            "ips": encode_estimate(policy.value.ips),
            "snips": encode_estimate(policy.value.snips),
            "dr": encode_estimate(policy.value.dr),
            "size": policy.value.size,
            "unseen": policy.value.unseen,
        },
        "share": policy.share,
        "served": policy.served,
        "uneven": policy.uneven,
    }


def encode_estimate(estimate: Estimate) -> Json:
    """An estimate as it is stored, without rounding."""
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high, "n": estimate.n}
