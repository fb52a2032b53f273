"""Corrections in guards' trails, as tasks to learn from."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from knowdo.core.items import Task
from knowdo.files.items.order import family_of
from knowdo.guard.state import store

MOST = 5000

_CORRECTED = (
    "SELECT time, asked, needs_tool, tools, after_call FROM decisions LEFT JOIN toolsets ON toolset = digest "
    "WHERE needs_tool IS NOT NULL ORDER BY n"
)


def trail_at(path: Path) -> Path | None:
    """A trail is named by its file or by its folder."""
    files = (file for file in (path, path / store.FILE) if os.path.isfile(file))  # noqa: PTH113  (never raises)
    return next(filter(store.is_trail, files), None)


def corrections(trails: Sequence[Path]) -> tuple[list[Task], tuple[str, ...]]:
    """One task for each question, with notes on what was left out."""
    rows = []
    for path in dict.fromkeys(path.resolve() for path in trails):
        with store.reading(path) as db:
            rows += db.execute(_CORRECTED).fetchall()
    latest: dict[str, Task] = {}
    blank = later = 0
    for _, asked, needs, tools, after_call in sorted(rows, key=lambda row: row[0]):
        if not asked or not asked.strip():
            blank += 1
        elif after_call:
            later += 1
        else:
            latest.pop(family := family_of(asked), None)
            offer = tuple(json.loads(tools or "[]"))
            latest[family] = Task(
                asked, offer, "external" if needs else "internal", None if needs else (), family
            )
    tasks = list(latest.values())[-MOST:]
    left = (
        (blank, "have no text; a guard keeps it only with keep_text=true"),
        (later, "are of a turn after a tool's result, which a gate does not judge"),
        (len(rows) - blank - later - len(latest), "were followed by another of the same question"),
        (len(latest) - len(tasks), f"are older than the latest {MOST:,}"),
    )
    return tasks, tuple(f"Left out {count:,} correction(s) that {why}." for count, why in left if count)
