"""Where a command's files go."""

import itertools
import json
import re
import time
from contextlib import suppress
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.runs import store


def fresh_folder(model: str, prefix: str = "") -> Path:
    """Always a new one: stale calls must never stand in for an agent that has since changed."""
    slug = re.sub(r"[^A-Za-z0-9.]+", "-", model.rstrip("/").rpartition("/")[2]).strip("-.")[:60]
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{prefix}{slug}"
    try:
        Path("runs").mkdir(exist_ok=True)
        for number in itertools.count(1):
            folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
            with suppress(FileExistsError):
                folder.mkdir()
                break
    except OSError as error:
        raise InputError(
            f"Cannot make a folder under ./runs: {error.strerror}. Name one with --out."
        ) from None
    return folder


def checked_for(command: str, folder: Path) -> Path:
    """The folder, if it is this command's own or holds no file of a name that the command writes."""
    with suppress(OSError):  # a folder that cannot be read is reported when it is written
        if (owner := _owner(folder)) not in (None, command):
            raise InputError(f"{folder} holds the results of knowdo {owner}. Use another --out.")
        names = ("summary.json", "report.html", *(["guard.toml"] if command == "fix" else []))
        if not owner and (taken := next((name for name in names if (folder / name).exists()), None)):
            raise InputError(f"knowdo {command} would replace {folder / taken}. Use another --out.")
    return folder


def checked_for_comparison(summary: Json, folder: Path) -> Path:
    """The folder, unless it holds a comparison of other runs than this summary's."""
    checked_for("compare", folder)
    if (before := _compared_in(folder)) and before != _runs(summary):
        raise InputError(f"{folder} holds a comparison of other runs. Use another --out.")
    return folder


def _compared_in(folder: Path) -> set[str]:
    """The runs of the comparison that the folder holds, if it holds one."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        summary = json.loads((folder / "summary.json").read_bytes())
        if "comparisons" in summary:
            return _runs(summary)
    return set()


def _runs(comparison: Json) -> set[str]:
    return {side["run"] for probe in comparison["probes"].values() for side in probe["runs"]}


def _owner(folder: Path) -> str | None:
    if (folder / "training.json").is_file():
        return "train"
    if (folder / store.SWEEP).is_file():
        return "audit --sweep"
    if (folder / store.INFLUENCE).is_file():
        return "influence"
    if any(folder.glob("*/search/bare/run.db")):
        return "fix"
    if _compared_in(folder):
        return "compare"
    if not (folder / "run.db").is_file() or not (folder / "run.db").stat().st_size:
        return None
    with store.reading(folder) as db:
        if db.is_scan():
            return "scan"
        # Only a scan's judge stores calls before there is a plan.
        return "audit" if db.get("plan") else None if db.is_empty() else "scan"


def is_rebuilt(folder: Path) -> bool:
    """Whether it holds all that its report is made from. A fix's, a comparison's and a training's do not."""
    return any((folder / name).is_file() for name in ("run.db", store.SWEEP, store.INFLUENCE))


def discard(folder: Path, remove: bool) -> None:
    """Clear away a run that failed before it stored a call, and its folder if that was made for it."""
    with suppress(OSError):
        for name in ("run.db", ".lock"):
            (folder / name).unlink(missing_ok=True)
        if remove:
            folder.rmdir()
