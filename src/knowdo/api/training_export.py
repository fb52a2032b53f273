"""Writes the file of `knowdo train --export`. It imports no model code, so an export of rules needs none."""

import json
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.report import files, ownership


def write_rows(rows: Iterable[Json], path: Path) -> int:
    """Write the rows as JSON Lines, and return how many there are. No other file is replaced."""
    lines = (json.dumps(row) + "\n" for row in rows)
    count = 0

    def is_same(content: bytes) -> bool:
        """Such a file does not say who wrote it, so it may only be there if it is this very export."""
        nonlocal count
        count = len(old := content.splitlines(keepends=True))
        return all(one == other for one, other in zip_longest(old, map(str.encode, lines)))

    if not ownership.is_free(path, is_same):
        raise InputError(f"--export would replace {path}. Remove it, or name another file.")
    if not count:
        with files.replacing(path, "") as file:
            for line in lines:
                file.write(line)
                count += 1
    return count
