"""What a command leaves in its folder, as a Python object."""

import json
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

from knowdo.core.errors import InputError
from knowdo.core.extras import require
from knowdo.data.files import expanded
from knowdo.report import frames

StrPath = str | PathLike[str]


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

        return pictures.save(self.path / "report.html", expanded(folder))

    def _repr_html_(self) -> str | None:
        """In a frame, so that the notebook's styles and its mathematics leave the report alone."""
        try:
            page = (self.path / "report.html").read_text(encoding="utf-8")
        except (OSError, ValueError):
            return None
        page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)  # links stay within the frame
        style = "width: 100%; height: 720px; border: 0; resize: vertical; background: #fff"
        return f'<iframe sandbox title="knowdo report" style="{style}" srcdoc="{escape(page)}"></iframe>'


def load(folder: StrPath) -> Run:
    """The results that a command left in a folder."""
    path = folder_of(folder) / "summary.json"
    try:
        summary = json.loads(path.read_bytes())
        later = summary["format"] > 1
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"Cannot read {path}. Give a run's folder; knowdo report writes it again.") from None
    if later:
        raise InputError(f"{path} is from a later knowdo. Upgrade knowdo.")
    return Run(path.parent, summary)


def folder_of(run: Run | StrPath) -> Path:
    """A file in a run's folder stands for the run."""
    path = run.path if isinstance(run, Run) else expanded(run)
    return path.parent if path.is_file() else path
