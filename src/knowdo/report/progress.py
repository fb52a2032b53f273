"""Progress on stderr: bars in a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from knowdo.report.wording import printable
from knowdo.runs.runner import Progress

_LOG_EVERY = 10.0  # seconds


@contextmanager
def progress_display(wanted: bool) -> Iterator[Progress]:
    console = Console(stderr=True)
    if not wanted:
        yield lambda name, done, total: None
    elif console.is_terminal or console.is_jupyter:
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
        )
        display = bars.Progress(*columns, console=console, refresh_per_second=2)
        tasks: dict[str, bars.TaskID] = {}

        def draw(name: str, done: int, total: int) -> None:
            if name not in tasks:
                display.start()  # not sooner: loading a model draws bars of its own
                tasks[name] = display.add_task(printable(name), total=total, completed=done)
            display.update(tasks[name], total=total, completed=done)

        try:
            yield draw
        finally:
            if tasks:
                display.stop()
    else:
        last = time.monotonic()

        def log(name: str, done: int, total: int) -> None:
            nonlocal last
            if time.monotonic() - last >= _LOG_EVERY:
                last = time.monotonic()
                print(f"{printable(name)}: {done / total:.0%}", file=sys.stderr, flush=True)

        yield log
