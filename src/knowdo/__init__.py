"""Measure and close the knowing-doing gap of LLM agents. `docs/api.md` lists what is public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knowdo.core.errors import InputError, KnowdoError, Stopped

if TYPE_CHECKING:
    from knowdo.api.analyses import Check, assert_passes, check, compare
    from knowdo.api.audits import audit
    from knowdo.api.fixes import fix
    from knowdo.api.guards import Guard
    from knowdo.api.results import Run, load
    from knowdo.api.scans import scan

__all__ = [
    "Check",
    "Guard",
    "InputError",
    "KnowdoError",
    "Run",
    "Stopped",
    "assert_passes",
    "audit",
    "check",
    "compare",
    "fix",
    "load",
    "scan",
]
_HOMES = {
    "Guard": "guards",
    "Run": "results",
    "load": "results",
    "audit": "audits",
    "fix": "fixes",
    "scan": "scans",
}


def __getattr__(name: str) -> Any:
    """Import the rest on first use, so that `knowdo --help` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'knowdo' has no attribute {name!r}")
    return getattr(import_module(f"knowdo.api.{_HOMES.get(name, 'analyses')}"), name)
