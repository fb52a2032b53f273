"""Telling whether a tool call failed."""

from knowdo.core.failures import reads_as_error
from knowdo.scans.records import Call


def failed(call: Call) -> bool:
    """Whether the log marks the call as failed, or its result opens as an error does."""
    return call.error or reads_as_error(call.result or "")
