"""Reads and writes a training run's folder: its record, checkpoint and log, and at the end the model."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from knowdo.core.errors import InputError, Stopped, one_line
from knowdo.core.types import Json
from knowdo.train.settings import RENAMED, TrainSettings

FORMAT = 2
RECORD, CHECKPOINT, LOG = "training.json", "checkpoint.pt", "log.jsonl"
STAGES = "stages"
"""The folder in which a recipe keeps the runs before its last."""
_LOCK, _DRAFT = ".training.lock", ".draft"


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock the folder for this run. It must be new, empty, or the folder of a training run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / RECORD).exists() and {p.name for p in folder.iterdir()} - {_LOCK, _DRAFT, STAGES}:
            raise InputError(f"{folder} holds files that are no training run's. Use another --out.")
        lock = FileLock(folder / _LOCK, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another training run is using {folder}. Wait, or use another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot use {folder}: {error.strerror}. Use another --out.") from None
    try:
        yield
    finally:
        lock.release()


def read_record(folder: Path) -> Json | None:
    """Return the contents of `training.json`, or None if there is no such file."""
    path = folder / RECORD
    if not path.exists():
        return None
    try:
        record: Json = json.loads(path.read_bytes())
        version, _ = record["format"], (record["plan"]["settings"].keys(), record["finished"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged. Use another --out.") from None
    _check_format(version, path)
    if version == 1:  # it has other names for some settings, and its runs had no replay
        renamed = {RENAMED.get(name, name): value for name, value in record["plan"]["settings"].items()}
        unprotected = TrainSettings.model_validate({"replay": 0})
        replay = unprotected.model_dump(include={"replay", "replay_prompts", "replay_coef", "replay_loss"})
        record["plan"]["settings"] = renamed | replay
    record["plan"]["settings"] = {"random_starts": False, "replay_prompts": 60} | record["plan"]["settings"]
    return record


def started_plan(folder: Path) -> Json | None:
    """Return the plan of the folder's run, if it got far enough to be resumed."""
    record = read_record(folder)
    return record["plan"] if record and (record["finished"] or (folder / CHECKPOINT).exists()) else None


def taught_before(name: str) -> frozenset[int]:
    """Return the hashes of the rule cases that a model has been trained on, if its folder records them."""
    with suppress(InputError):  # another program's folder may have a file of the same name
        return frozenset((read_record(Path(name).expanduser()) or {}).get("taught", ()))
    return frozenset()


def write_record(folder: Path, record: Json) -> None:
    """Write `training.json`, which holds the job's plan and, once it has finished, its log."""
    text = json.dumps({"format": FORMAT, **record}, indent=2) + "\n"
    _write_atomically(folder, lambda draft: (draft / RECORD).write_text(text))


def read_checkpoint(folder: Path) -> Json | None:
    """Return the checkpoint, or None if there is none."""
    path = folder / CHECKPOINT
    if not path.exists():
        return None
    try:
        state: Json = torch.load(path, "cpu", weights_only=True, mmap=True)
        version = state["format"]
    except Exception as error:
        raise InputError(f"Cannot read {path} ({one_line(error, 80)}). Use another --out.") from None
    _check_format(version, path)
    return state


def write_checkpoint(folder: Path, state: Json) -> None:
    """Replace the checkpoint."""
    _write_atomically(folder, lambda draft: torch.save({"format": FORMAT, **state}, draft / CHECKPOINT))


def has_model(folder: Path) -> bool:
    """Whether the folder holds a saved model."""
    return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))


def write_model(folder: Path, save: Callable[[Path], None]) -> None:
    """Put the files that `save` writes into the folder."""
    _write_atomically(folder, save)


def write_log(folder: Path, rows: Sequence[Json]) -> None:
    """Replace the log with these rows."""
    _write_atomically(folder, lambda draft: (draft / LOG).write_text("".join(map(_json_line, rows))))


def append_log(folder: Path, row: Json) -> None:
    """Add one step's row to the log."""
    with _writing(folder), (folder / LOG).open("a") as file:
        file.write(_json_line(row))


def _json_line(row: Json) -> str:
    return json.dumps(row, allow_nan=False) + "\n"


def _check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {one_line(version, 20)}, and this knowdo reads up to {FORMAT}. Upgrade."
        )


def _write_atomically(folder: Path, write: Callable[[Path], object]) -> None:
    """Write files atomically. A model's config.json, which makes it loadable, is moved in last."""
    draft = folder / _DRAFT
    with _writing(folder):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            write(draft)
            for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
                if path.is_file():
                    path.chmod(draft.stat().st_mode & 0o666)  # safetensors makes its files private
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                else:
                    shutil.rmtree(folder / path.name, ignore_errors=True)
                path.replace(folder / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch and safetensors have their own errors for a full disk
        cause = getattr(error, "strerror", None) or one_line(error, 80)
        raise Stopped(f"Cannot write in {folder}: {cause}. Check its free space and permissions.") from None
