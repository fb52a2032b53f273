"""Writes `summary.json`, `report.html` and other result files, each atomically."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.data import permissions
from knowdo.report import html
from knowdo.report.page import Page
from knowdo.report.replay import replay_viewer
from knowdo.report.triage import Triage
from knowdo.runs.results import Findings


def write(findings: Findings, folder: Path) -> None:
    """Write the summary and report of the audit that is stored in the folder."""
    _write_both(findings.summary(), html.render(findings, replay_viewer(findings, folder)), folder)


def write_scan(page: Page, triage: Triage, summary: Json, folder: Path) -> None:
    """Write a scan's summary and report."""
    _write_both(summary, html.render_scan(page, triage), folder)


def write_page(page: Page, summary: Json, folder: Path) -> None:
    """Write the summary and report of any other command."""
    _write_both(summary, html.render_page(page), folder)


def _write_both(summary: Json, report: str, folder: Path) -> None:
    write_text(folder / "summary.json", json.dumps(summary, indent=2, allow_nan=False) + "\n")
    write_text(folder / "report.html", report)


def write_text(path: Path, text: str) -> None:
    """Replace a file's text atomically."""
    with replacing(path) as file:
        file.write(text)


@contextmanager
def replacing(path: Path, comfort: str = " The results are safe in run.db.") -> Iterator[TextIO]:
    """Open a file to replace atomically, so that a reader sees the old file or the new one, never a part.

    If it cannot be written, `comfort` is added to the error.
    """
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            with path.open("w", encoding="utf-8", newline="") as file:
                yield file
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.resolve().with_name(f".{path.name}.{os.getpid()}")
        permissions.prepare(draft)
        with draft.open("w", encoding="utf-8", newline="") as file:
            yield file
        draft.replace(path.resolve())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.{comfort}") from None
