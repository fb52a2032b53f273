"""A stand-in for your own agent: it always sends tickets to the same team."""

from typing import Any


def route(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None) -> str:
    return "ACTION: billing"
