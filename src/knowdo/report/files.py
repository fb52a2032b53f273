"""Writing a run's summary and report beside its database."""

import json
import os
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.report import html
from knowdo.runs.findings import Findings


def write(findings: Findings, folder: Path) -> None:
    _replace(folder / "summary.json", json.dumps(findings.summary(), indent=2, allow_nan=False) + "\n")
    _replace(folder / "report.html", html.render(findings))


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. The results are safe in run.db.") from None
