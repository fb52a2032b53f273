"""Measure the knowing-doing gap of LLM agents. `docs/api.md` lists what is public."""

from typing import TYPE_CHECKING, Any

from knowdo.core.errors import InputError, KnowdoError, Stopped

if TYPE_CHECKING:
    from knowdo.api import Run, audit

__all__ = ["InputError", "KnowdoError", "Run", "Stopped", "audit"]


def __getattr__(name: str) -> Any:
    """Import the rest on first use, so that `knowdo --help` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'knowdo' has no attribute {name!r}")
    from knowdo import api

    return getattr(api, name)
