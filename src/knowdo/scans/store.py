"""A scan in `run.db`: what was read, its tally, and every finding."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from knowdo.core.errors import InputError
from knowdo.core.results import Estimate
from knowdo.core.types import Json
from knowdo.runs.store import Store
from knowdo.scans.choices.analysis import ChoiceAnalysis
from knowdo.scans.choices.policies import Policy
from knowdo.scans.metrics import Finding, Labels, Tally, excerpt, masked, masker

VERSION = 1
_COLUMNS = "kind TEXT NOT NULL, file TEXT NOT NULL, place TEXT NOT NULL, episode TEXT NOT NULL, "
_COLUMNS += "detail TEXT NOT NULL, quote TEXT NOT NULL, item TEXT"
_BATCH = 1000


@dataclass(frozen=True)
class Judging:
    model: str
    candidates: int
    """Decisions that it could have been asked about."""
    grades: dict[str, int]
    finished: bool


@dataclass(frozen=True)
class Ledger:
    inputs: tuple[str, ...]
    counts: dict[str, int]
    formats: dict[str, int]
    """Episodes, or for tables rows."""
    skipped: tuple[str, ...]
    """The first messages."""
    lost: str
    """The first that stands for an unknown number of records."""
    blank: int
    """Model calls whose content was not recorded."""
    notes: tuple[str, ...]
    tools: dict[str, int]
    study: ChoiceAnalysis | None
    gate: str | None
    """Its digest."""
    judging: Judging | None
    records: int | None = None
    """How many were read: transcripts, spans, requests, messages on their own lines, or rows."""
    broken: float | None = None
    """About how many more the skips stand for."""
    only_reads: dict[str, bool] | None = None
    """Of each tool that the log defines, whether every definition says so."""


class Writer:
    """Findings wait in a temporary table, so a scan that fails leaves an earlier one in the folder whole."""

    def __init__(self, store: Store) -> None:
        self._store, self._mask = store, masker()
        self._waiting: list[tuple[str | None, ...]] = []
        store.connection.execute(f"CREATE TEMP TABLE found ({_COLUMNS})")

    def report(self, found: Finding) -> None:
        mask = self._mask
        texts = (excerpt(text, mask) for text in (found.episode, found.detail, found.quote))
        item = found.item and json.dumps(found.item)
        self._waiting.append((found.kind, mask(found.file), mask(found.at), *texts, item or None))
        if len(self._waiting) >= _BATCH:
            self._flush()

    def _flush(self) -> None:
        with (db := self._store.connection):
            db.execute("BEGIN")
            db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", self._waiting)
        self._waiting.clear()

    def save(self, ledger: Ledger, tally: Tally) -> None:
        self._flush()
        arrays = {f"counter {name}": values for name, values in tally.counters.items()}
        arrays |= {f"group {at}": labels.codes for at, labels in enumerate(tally.groups.values())}
        packed = io.BytesIO()
        with zipfile.ZipFile(
            packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive:  # an .npz, quickly
            for name, values in {"units": tally.units, "times": tally.times, **arrays}.items():
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, values, allow_pickle=False)
        groups = [(name, labels.names) for name, labels in tally.groups.items()]
        with (db := self._store.connection):
            db.execute("BEGIN")
            for table, columns in (("findings", _COLUMNS), ("tally", "arrays BLOB NOT NULL")):
                db.execute(f"DROP TABLE IF EXISTS {table}")
                db.execute(f"CREATE TABLE {table} ({columns})")
            db.execute("INSERT INTO findings SELECT * FROM found")
            db.execute("INSERT INTO tally VALUES (?)", (packed.getbuffer(),))
            self._store.put("plan", {"probes": {"scan": {"version": VERSION}}})
            self._store.put("scan", masked(_encode_record(ledger), self._mask))
            self._store.put("scan groups", masked(groups, self._mask))


def load(store: Store, folder: Path) -> tuple[Ledger, Tally]:
    if store.get("plan")["probes"]["scan"]["version"] > VERSION:
        raise InputError(f"{folder} holds a scan from a later knowdo. Upgrade knowdo.")
    try:
        (packed,) = store.connection.execute("SELECT arrays FROM tally").fetchone()
        with np.load(io.BytesIO(packed), allow_pickle=False) as opened:
            arrays = dict(opened)
        counters = {name[8:]: values for name, values in arrays.items() if name.startswith("counter ")}
        named = enumerate(store.get("scan groups"))
        groups = {group: Labels(arrays[f"group {at}"], names) for at, (group, names) in named}
        ledger = TypeAdapter(Ledger).validate_python(store.get("scan"))
        return ledger, Tally(arrays["units"], arrays["times"], counters, groups)
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"The scan in {folder} is damaged. Scan the logs again.") from None


def counted(store: Store) -> Mapping[str, int]:
    return dict(store.connection.execute("SELECT kind, count(*) FROM findings GROUP BY kind"))


def of_kind(store: Store, kind: str) -> Iterator[Finding]:
    for *texts, item in store.connection.execute("SELECT * FROM findings WHERE kind = ?", (kind,)):
        found = Finding(*texts)
        yield replace(found, item=json.loads(item)) if item else found


def usage(store: Store) -> Json:
    """Of every call to a judge that the folder holds."""
    used = [reply.usage for _, reply, _ in store.replies("scan") if reply.usage]
    return {
        "calls": len(used),
        "input_tokens": sum(one.input for one in used),
        "output_tokens": sum(one.output for one in used),
    }


def _encode_record(ledger: Ledger) -> Json:
    """The keys here and in the functions below are the stored format, and must not change."""
    return {
        "inputs": ledger.inputs,
        "counts": ledger.counts,
        "formats": ledger.formats,
        "skipped": ledger.skipped,
        "lost": ledger.lost,
        "blank": ledger.blank,
        "notes": ledger.notes,
        "tools": ledger.tools,
        "study": ledger.study and _encode_choices(ledger.study),
        "gate": ledger.gate,
        "judging": ledger.judging and encode_judging(ledger.judging),
        "records": ledger.records,
        "broken": ledger.broken,
        "only_reads": ledger.only_reads,
    }


def encode_judging(judging: Judging) -> Json:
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
        "distinct": choices.distinct,
        "scope": choices.scope,
        "told": choices.told,
        "options": [
            {"name": option.name, "count": option.count, "reward": encode_estimate(option.reward)}
            for option in choices.options
        ],
        "curve": curve
        and {"steps": curve.steps, "agent": [*map(encode_estimate, curve.agent)], "random": curve.random},
        "policies": {name: _encode_policy(policy) for name, policy in choices.policies.items()},
    }


def _encode_policy(policy: Policy) -> Json:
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
