"""Keeping stdout for a command's result."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Whatever a user's agent or its subprocesses print stays out of --json."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def point_to(what: str, path: Path, as_json: bool) -> None:
    from knowdo.report.wording import printable

    print(printable(f"{what}: {path}"), file=sys.stderr if as_json else sys.stdout)
