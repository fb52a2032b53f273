"""`knowdo influence`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from knowdo.cli import options as o
from knowdo.cli.options import point_to, print_json, stdout_to_stderr

if TYPE_CHECKING:
    from knowdo.train.influence.patterns import Influence


def influence(
    model: Annotated[str, Argument(metavar="MODEL", help="hf:NAME_OR_FOLDER.")],
    corpus: Annotated[
        list[Path],
        Option(metavar="FILE", help="Its training texts or chats, or a folder of them; repeatable."),
    ],
    queries: Annotated[
        Path, Option(metavar="FILE", help="A table of question, and optionally answer and group.")
    ],
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="The column that has a role; repeatable.")
    ] = None,
    set_: o.Set = None,
    seed: Annotated[int, Option(metavar="N", help="Fixes the sample that the curvature is fitted on.")] = 0,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder; work there is resumed.")] = None,
    as_json: o.AsJson = False,
) -> None:
    """Rank training documents by their influence on a local model's answers."""
    from knowdo.api import influences

    with stdout_to_stderr():
        found = influences.execute(
            model, corpus, queries, o.columns(column) or {}, o.settings(set_), seed, out
        )
    show_influence(*found, as_json)


def show_influence(found: "Influence", folder: Path, as_json: bool) -> None:
    from rich.console import Console

    from knowdo.report import terminal
    from knowdo.report.influence import page

    if as_json:
        print_json(found.summary())
    else:
        terminal.show_page(page(found, quoted=3), Console())
    point_to("Report", folder / "report.html", as_json)
