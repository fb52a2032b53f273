"""Prints reports and progress in a terminal. All text is passed as `Text`, so none is read as markup."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from textwrap import indent

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from knowdo.analysis.check.result import CheckResult
from knowdo.core import results
from knowdo.core.errors import one_line
from knowdo.core.results import Status, Verdict
from knowdo.core.types import Json
from knowdo.report import check
from knowdo.report.page import LABELS, Page, basis, printable
from knowdo.runs.results import Findings
from knowdo.runs.runner import Progress

_STYLES: dict[Status, str] = {
    "finding": "red",
    "clear": "green",
    "does_not_know": "blue",
    "inconclusive": "yellow",
}
_RESULTS = {"pass": "green", "fail": "red", "inconclusive": "yellow"}

_LOG_EVERY = 10.0  # seconds


def show_audit(findings: Findings, console: Console) -> None:
    """Print an audit's verdicts."""
    console.print(Text(printable(findings.title), "bold"))
    for probe in findings.probes:
        verdict = probe.result.verdict
        _verdict(console, probe.name, LABELS[verdict.status], verdict)
        for note in probe.result.notes:
            _line(console, f"Note: {note}")
        _line(console, basis(probe), "dim")
        if until := probe.until:
            _line(console, f"\n{until.rule}: {until.status}", f"bold {_RESULTS[until.status]}")
            _line(console, until.explanation)
    console.print(Text("\nRanges are 95% intervals.", "dim"))


def show_page(page: Page, console: Console) -> None:
    """Print the report of any other command, without its charts and appendix."""
    console.print(Text(printable(page.title), "bold"))
    for section in page.sections:
        _verdict(console, section.name, section.label, section.verdict)
        for note in section.notes:
            _line(console, f"Note: {note}", "dim")
        for table in section.tables:
            _table(console, table)
        for listing in section.listings:
            _line(console, f"\n{listing.title}", "bold")
            console.print(Text(printable(indent(listing.text, "  "))), soft_wrap=True)
        for evidence in section.evidence:
            _line(console, f"\n{evidence.title}", "bold")
            first = evidence.quotes[0]
            _line(console, f"{first.place}: {first.detail}")
            _line(console, one_line(first.text, 200), "dim")
    console.print(Text(printable(f"\n{page.about}"), "dim"))


def show_check(found: CheckResult, console: Console) -> None:
    """Print the result of `check`."""
    for status, line in check.lines(found):
        console.print(Text.assemble((status, _RESULTS[status]), "  ", line), soft_wrap=True)
    for line in check.fault_lines(found):
        console.print(Text(line), soft_wrap=True)
    console.print(Text(f"knowdo check: {found.status}", f"bold {_RESULTS[found.status]}"))


def _verdict(console: Console, name: str, label: str, verdict: Verdict) -> None:
    console.print(Text.assemble("\n", (name, "bold"), "  ", (label, f"bold {_STYLES[verdict.status]}")))
    _line(console, verdict.headline, "bold")
    for detail in verdict.details:
        _line(console, detail)


def _line(console: Console, text: str, style: str = "") -> None:
    """Print an indented paragraph. Its lines are not padded, so that they can be pasted elsewhere."""
    lines = Text(printable(text), style).wrap(console, max(console.width - 2, 1))
    for line in lines:
        line.pad_left(2)
        line.rstrip()
    console.print(Text("\n").join(lines), soft_wrap=True)


def _table(console: Console, table: results.Table) -> None:
    drawn = Table(box=None, pad_edge=False, header_style="dim")
    rows = [[printable(str(cell)) for cell in row] for row in table.rows]
    widths = _fixed_widths([table.columns, *rows], console.width - 2 * len(table.columns))
    for column, width in zip(table.columns, widths, strict=True):
        drawn.add_column(Text(column), overflow="fold", width=width)
    for row in rows:
        drawn.add_row(*map(Text, row))
    _line(console, f"\n{table.title}", "bold")
    console.print(Padding.indent(drawn, 2))


def _fixed_widths(rows: Sequence[Sequence[str]], room: int) -> list[int | None]:
    """The width of each column in which an even share of the room would break a word, and None for the rest.

    If the words cannot all fit, only a name in the first column is kept whole.
    """
    columns = list(zip_longest(*rows, fillvalue=""))
    words = [max(map(cell_len, " ".join(column).split()), default=0) for column in columns]
    cells = [max(map(cell_len, column)) for column in columns]
    for share in range(room, 0, -1):
        if sum(max(word, min(cell, share)) for word, cell in zip(words, cells, strict=True)) <= room:
            return [word if word > share else None for word in words]
    return [word if at == 0 and 16 < word < 36 else None for at, word in enumerate(words)]


def show_estimate(estimate: Json, console: Console) -> None:
    """Print the calls and tokens that a dry run predicts."""
    columns = {"calls": "calls, at most", "input_tokens": "input tokens, about"}
    columns["max_output_tokens"] = "output tokens, at most"
    columns = {key: title for key, title in columns.items() if key in estimate}
    table = Table("probe", box=None, pad_edge=False)
    for title in columns.values():
        table.add_column(title, justify="right")
    for name, row in {**estimate["probes"], "total": estimate}.items():
        table.add_row(name, *("unknown" if row[key] is None else f"{row[key]:,}" for key in columns))
    console.print(table)
    for probe, why in estimate.get("left_out", {}).items():
        console.print(Text(printable(f"{probe}: {why}")))
    console.print(Text("Dry run: nothing was sent or stored.", "dim"))


@contextmanager
def progress_display(wanted: bool) -> Iterator[Progress]:
    """A progress callback for stderr: bars in a terminal or a notebook, and otherwise an occasional line."""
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
