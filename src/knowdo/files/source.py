"""Where a user's data is, and what a reader makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Source:
    paths: tuple[Path, ...]
    """Files, or folders of them."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column that holds each role, where it is not named after the role."""


@dataclass(frozen=True)
class Data(Generic[T]):
    content: T
    digest: str
    """Of the content and not of the bytes, so that saving a file another way keeps a run resumable."""
    size: int | None = None
    """How many samples it holds, if it is a list of them."""
    notes: tuple[str, ...] = ()
    """What the user should know about how it was read. They hold no path."""
