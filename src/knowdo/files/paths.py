"""Paths as users type them."""

from os import PathLike
from pathlib import Path


def expanded(path: str | PathLike[str]) -> Path:
    """With `~` expanded, or as it is where that names no user."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        return Path(path)
