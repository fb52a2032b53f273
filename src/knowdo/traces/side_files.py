"""The files that agents keep beside their logs, and that a scan of a folder passes over.

Some of them would be misread: a tool's saved output may itself be a conversation, and Harbor keeps an agent's
own log beside the trajectory that it made of it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TRAJECTORY = re.compile(r"trajectory(?:\.([\w.-]+))?\.json")
_OF_JOB = frozenset({"config.json", "result.json", "lock.json", "job.log"})
_OF_TRIAL = frozenset({"verifier", "artifacts", "trial.log", "exception.txt"})
_OF_SWE_AGENT = (".pred", ".patch", ".config.yaml", ".debug.log", ".info.log", ".trace.log")


def side_files(folder: Path, folders: Sequence[str], files: Sequence[str]) -> set[str]:
    """The names of those of a folder's files and subfolders that are known to hold no log to read."""
    runs = (name.removesuffix(".traj") for name in files if name.endswith(".traj"))
    of_swe_agent = {run + suffix for run in runs for suffix in _OF_SWE_AGENT}
    return of_swe_agent | _of_claude_code(folder, files) | _of_harbor(folder, folders, files)


def _of_claude_code(folder: Path, files: Sequence[str]) -> set[str]:
    if _UUID.fullmatch(folder.name):
        is_session = _exists(folder.with_suffix(".jsonl"))
        return {"tool-results", "session-memory", "workflows"} if is_session else {"tool-results"}
    if folder.parent.name == "workflows" and folder.parent.parent.name == "subagents":
        return {"journal.jsonl"}
    is_project = any(name.endswith(".jsonl") and _UUID.fullmatch(name[:-6]) for name in files)
    return {"memory", "sessions-index.json"} if is_project else set()


def _of_harbor(folder: Path, folders: Sequence[str], files: Sequence[str]) -> set[str]:
    if _is_trial(folder):
        return {*_OF_JOB, *_OF_TRIAL}
    if "trajectory.json" in files and trial_file(folder / "trajectory.json"):
        return {*folders, *(name for name in files if not _TRAJECTORY.fullmatch(name))}
    is_job = "config.json" in files and any(_is_trial(folder / name) for name in folders)
    return set(_OF_JOB) if is_job else set()


def _is_trial(folder: Path) -> bool:
    """Whether Harbor wrote the folder, for one attempt at one task."""

    def has(*names: str) -> bool:
        return all(_exists(folder / name) for name in names)

    return has("agent") and (
        has("verifier") or has("trial.log") or has("result.json", "agent/trajectory.json")
    )


def _exists(path: Path) -> bool:
    with suppress(OSError):  # The walk reports a folder that cannot be read.
        return path.exists()
    return False


def trial_file(path: Path) -> tuple[Path, str] | None:
    """If the file is a trajectory of a Harbor trial: the trial's folder, and the label in the file's name.

    The agent's own `trajectory.json` has no label. That of `trajectory.summary-1.json` is `summary-1`.
    """
    if not (name := _TRAJECTORY.fullmatch(path.name)):
        return None
    folder = path.parent.resolve()
    return (folder.parent, name[1] or "") if folder.name == "agent" and _is_trial(folder.parent) else None
