"""Verdicts and estimates for a terminal. All text is passed as `Text`, so none is read as markup."""

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from knowdo.core.calls import Json
from knowdo.core.results import Status
from knowdo.report.wording import LABELS, basis, printable
from knowdo.runs.findings import Findings

_STYLES: dict[Status, str] = {
    "finding": "red",
    "clear": "green",
    "does_not_know": "blue",
    "inconclusive": "yellow",
}


def show(findings: Findings, console: Console) -> None:
    console.print(Text(printable(findings.plan["model"]), "bold"))
    for probe in findings.probes:
        verdict = probe.result.verdict
        label = (LABELS[verdict.status], f"bold {_STYLES[verdict.status]}")
        console.print(Text.assemble("\n", (probe.name, "bold"), "  ", label))
        lines = [
            (verdict.headline, "bold"),
            *((line, "") for line in verdict.details),
            *((f"Note: {note}", "") for note in probe.result.notes),
            (basis(probe), "dim"),
        ]
        for line, style in lines:
            console.print(Padding.indent(Text(printable(line), style), 2))
    console.print(Text("\nRanges are 95% intervals.", "dim"))


def show_estimate(estimate: Json, console: Console) -> None:
    columns = {"calls": "calls, at most", "input_tokens": "input tokens, about"}
    columns["max_output_tokens"] = "output tokens, at most"
    table = Table("probe", box=None, pad_edge=False)
    for title in columns.values():
        table.add_column(title, justify="right")
    for name, row in {**estimate["probes"], "total": estimate}.items():
        table.add_row(name, *("unknown" if row[key] is None else f"{row[key]:,}" for key in columns))
    console.print(table)
    console.print(Text("Dry run: nothing was sent or stored.", "dim"))
