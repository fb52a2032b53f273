"""The command that induces routines."""

import math
import sys
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from knowdo.cli.options import AsJson, column_lists
from knowdo.cli.output import point_to, print_json
from knowdo.core.errors import InputError, unknown

_LOG_EVERY = 10.0  # seconds


def workflows(
    sources: Annotated[
        list[str],
        Argument(
            metavar="FILE...", help="Logs as for scan, runs of the routines probe, or a guard's folder."
        ),
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The TOML file to write.")],
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="The field for reward, task or episode; repeatable."),
    ] = None,
    min_reward: Annotated[
        float | None, Option(metavar="X", help="The least reward of a success. Default: 1.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the file even if it was edited.")] = False,
    as_json: AsJson = False,
) -> None:
    """Induce routines of tool calls from successful episodes, for workflow-memory."""
    from knowdo.files.paths import expanded
    from knowdo.files.workflows import FORMAT, check_replaceable, write_workflows
    from knowdo.report.wording import printable
    from knowdo.train.workflows import ROLES, from_sources

    path, columns, last = expanded(out), column_lists(column), time.monotonic()
    for role in columns.keys() - set(ROLES):
        raise unknown("role", role, ROLES)
    if min_reward is not None and not math.isfinite(min_reward):
        raise InputError("--min-reward must be a finite number.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file, such as {path / 'workflows.toml'}.")

    def progress(done: int, total: int) -> None:
        nonlocal last
        if total and time.monotonic() - last >= _LOG_EVERY:
            last = time.monotonic()
            print(f"reading: {done / total:.0%}", file=sys.stderr, flush=True)

    if not force:
        check_replaceable(path)
    induced = from_sources(sources, columns, min_reward, progress)
    if not force:
        check_replaceable(path)  # reading may have taken minutes
    write_workflows(path, induced.routines)
    counts = {
        "episodes": induced.episodes,
        "used": induced.successes,
        "routines": len(induced.routines),
        "nested": sum(any(step.nested for step in routine.steps) for routine in induced.routines),
    }
    if as_json:
        print_json({"format": FORMAT, "counts": counts, "notes": list(induced.notes)})
    else:
        line = (
            "{routines:,} routine(s), {nested:,} built from others, from {used:,} of {episodes:,} episodes."
        )
        print(printable("\n".join([line.format(**counts), *(f"Note: {note}" for note in induced.notes)])))
    point_to("Routines", path, as_json)
