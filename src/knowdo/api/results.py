"""What a command returns, and the folder that its results are written to."""

import itertools
import json
import re
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, Generic, TypeVar

from knowdo.core.errors import InputError, KnowdoError, Stopped
from knowdo.core.extras import require
from knowdo.core.types import Json
from knowdo.data.files import expand_user
from knowdo.report import frames
from knowdo.runs import store

StrPath = str | PathLike[str]
Report = TypeVar("Report", covariant=True)
INTERRUPTED = "Interrupted."


@dataclass(frozen=True)
class Run:
    """The folder of an audit, a scan, a comparison or a fix, and the contents of its `summary.json`."""

    path: Path
    summary: dict[str, Any] = field(repr=False)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each figure."""
        require("pandas", "A data frame")
        import pandas

        frame = pandas.DataFrame(frames.rows(self.summary), columns=frames.COLUMNS)
        return frame.astype(dict.fromkeys(("value", "low", "high", "chance"), float))

    def save_charts(self, folder: StrPath) -> list[Path]:
        """Write each chart of the report as SVG and as PNG."""
        from knowdo.report import pictures

        return pictures.save(self.path / "report.html", expand_user(folder))

    def _repr_html_(self) -> str | None:
        """Show the report in a notebook, inside a frame so that the notebook's styles leave it alone."""
        try:
            page = (self.path / "report.html").read_text(encoding="utf-8")
        except (OSError, ValueError):
            return None
        page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)  # links stay within the frame
        style = "width: 100%; height: 720px; border: 0; resize: vertical; background: #fff"
        # The viewer's script runs in an origin of its own, so it cannot reach the notebook.
        sandbox = 'sandbox="allow-scripts allow-downloads"' if "<script>" in page else "sandbox"
        return f'<iframe {sandbox} title="knowdo report" style="{style}" srcdoc="{escape(page)}"></iframe>'


@dataclass(frozen=True)
class CommandResult(Generic[Report]):
    """What a command wrote, what the terminal shows of it, and the error that stopped it early, if any."""

    run: Run
    report: Report
    stop: KnowdoError | None = None

    def finished(self) -> Run:
        """The run, unless the command was stopped early. In that case its error is raised."""
        if self.stop:
            raise self.stop
        return self.run


def with_resume_hint(stop: BaseException, folder: Path) -> Stopped:
    """The same stop, with a message that says how to resume."""
    return Stopped(
        f"{str(stop) or INTERRUPTED} Run the same command with --out {shlex.quote(str(folder))} to resume."
    )


def load(folder: StrPath) -> Run:
    """Read the results that a command left in a folder."""
    path = folder_of(folder) / "summary.json"
    try:
        summary = json.loads(path.read_bytes())
        is_newer = summary["format"] > 1
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"Cannot read {path}. Give a run's folder; knowdo report writes it again.") from None
    if is_newer:
        raise InputError(f"{path} is from a later knowdo. Upgrade knowdo.")
    return Run(path.parent, summary)


def folder_of(run: Run | StrPath) -> Path:
    """The folder of a run, given the run, its folder, or a file in that folder."""
    path = run.path if isinstance(run, Run) else expand_user(run)
    return path.parent if path.is_file() else path


def output_folder(command: str, out: StrPath | None, name: str, prefix: str = "") -> Path:
    """The user's `out` if the command may write there, or else a new folder that is named after `name`."""
    return check_folder(command, expand_user(out)) if out else new_folder(name, prefix)


def new_folder(name: str, prefix: str = "") -> Path:
    """Make a folder under ./runs. It is always new, so old calls never stand in for a changed agent."""
    slug = re.sub(r"[^A-Za-z0-9.]+", "-", name.rstrip("/").rpartition("/")[2]).strip("-.")[:60]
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


def check_folder(command: str, folder: Path) -> Path:
    """Return the folder, unless the command would overwrite another command's results or a user's file."""
    with suppress(OSError):  # a folder that cannot be read is reported when it is written
        if (owner := _command_of(folder)) not in (None, command):
            raise InputError(f"{folder} holds the results of knowdo {owner}. Use another --out.")
        names = ("summary.json", "report.html", *(["guard.toml"] if command == "fix" else []))
        if not owner and (taken := next((name for name in names if (folder / name).exists()), None)):
            raise InputError(f"knowdo {command} would replace {folder / taken}. Use another --out.")
    return folder


def check_comparison_folder(summary: Json, folder: Path) -> Path:
    """Return the folder, unless it holds a comparison of other runs than this summary's."""
    check_folder("compare", folder)
    if (before := _stored_comparison(folder)) and before != _compared_runs(summary):
        raise InputError(f"{folder} holds a comparison of other runs. Use another --out.")
    return folder


def _stored_comparison(folder: Path) -> set[str]:
    """The runs of the comparison that the folder holds, if it holds one."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        summary = json.loads((folder / "summary.json").read_bytes())
        if "comparisons" in summary:
            return _compared_runs(summary)
    return set()


def _compared_runs(comparison: Json) -> set[str]:
    return {side["run"] for probe in comparison["probes"].values() for side in probe["runs"]}


def _command_of(folder: Path) -> str | None:
    """The command whose results the folder holds, if any."""
    if (folder / "training.json").is_file():
        return "train"
    if (folder / store.SWEEP).is_file():
        return "audit --sweep"
    if (folder / store.INFLUENCE).is_file():
        return "influence"
    if any(folder.glob("*/search/bare/run.db")) or any(folder.glob("*/confirm/bare/run.db")):
        return "fix"
    if _stored_comparison(folder):
        return "compare"
    if not (folder / "run.db").is_file() or not (folder / "run.db").stat().st_size:
        return None
    with store.reading(folder) as db:
        if db.is_scan():
            return "scan"
        # Only a scan's judge stores calls before there is a plan.
        return "audit" if db.get("plan") else None if db.is_empty() else "scan"


def can_rebuild(folder: Path) -> bool:
    """Whether the folder holds all that its report is made from. A fix, comparison or training does not."""
    return any((folder / name).is_file() for name in ("run.db", store.SWEEP, store.INFLUENCE))


def discard(folder: Path, remove: bool) -> None:
    """Delete a run that failed before it stored a call. With `remove`, delete its folder too."""
    with suppress(OSError):
        for name in ("run.db", ".lock"):
            (folder / name).unlink(missing_ok=True)
        if remove:
            folder.rmdir()
