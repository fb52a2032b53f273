"""Measure and close the knowing-doing gap of LLM agents. `docs/api.md` lists what is public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knowdo.core.errors import InputError, KnowdoError, Stopped

if TYPE_CHECKING:
    from knowdo.api.audit import audit
    from knowdo.api.compare import Check, assert_passes, check, compare
    from knowdo.api.fix import fix
    from knowdo.api.guard import Guard
    from knowdo.api.results import Run, load
    from knowdo.api.scan import scan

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
_MODULES = {
    "Check": "compare",
    "Guard": "guard",
    "Run": "results",
    "assert_passes": "compare",
    "audit": "audit",
    "check": "compare",
    "compare": "compare",
    "fix": "fix",
    "load": "results",
    "scan": "scan",
}


def __getattr__(name: str) -> Any:
    """Import each name of `knowdo.api` on first use, so that `knowdo --help` stays quick."""
    if name not in _MODULES:
        raise AttributeError(f"module 'knowdo' has no attribute {name!r}")
    return getattr(import_module(f"knowdo.api.{_MODULES[name]}"), name)
