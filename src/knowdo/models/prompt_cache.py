"""Tells a hosted API which parts of a prompt other calls share, so that it caches them."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace

from knowdo.core.model import Request
from knowdo.core.types import Json
from knowdo.models.endpoint import Endpoint
from knowdo.providers import anthropic

SHARED_PREFIXES = "shared_prefixes"
"""The key in a request's metadata for the numbers of leading messages that other calls have too."""
_MAX_MARKS = 4  # Anthropic's limit for one request
_MARK = "cache_control"


def with_cache_hints(
    body: Json, request: Request, endpoint: Endpoint, build: Callable[[Request], Json]
) -> Json:
    """The body with the hints that its API takes. `build` makes the body of any request.

    Writing to Anthropic's cache costs more than plain input, so a prompt that shares nothing gets no hint.
    """
    if not (shared := request.metadata.get(SHARED_PREFIXES)):
        return body
    if endpoint.wire is anthropic.FORMAT:
        if f'"{_MARK}"' in json.dumps(body):  # a replayed log has marks of its own
            return body
        for count in {shared[0], *shared[1 - _MAX_MARKS :]}:
            body = _marked(body, build(replace(request, messages=request.messages[:count])))
    elif f".{endpoint.host}".endswith(".api.openai.com"):
        opening = json.dumps([request.tools, request.messages[:1]])
        return {"prompt_cache_key": hashlib.sha256(opening.encode()).hexdigest()[:32], **body}
    return body


def _marked(body: Json, prefix: Json) -> Json:
    """The body with a mark on the last part that it has in common with the body of a prefix."""
    turns = body["messages"]
    for at in reversed(range(min(len(turns), len(prefix["messages"])))):
        ours, theirs = _blocks(turns[at]["content"]), _blocks(prefix["messages"][at]["content"])
        if [_unmarked(block) for block in ours] == theirs and ours[-1].get("type") in (
            "text",
            "tool_use",
            "tool_result",
        ):
            turn = {**turns[at], "content": _with_mark(ours)}
            return {**body, "messages": [*turns[:at], turn, *turns[at + 1 :]]}
    if "system" in prefix and [*map(_unmarked, _blocks(body["system"]))] == _blocks(prefix["system"]):
        return {**body, "system": _with_mark(_blocks(body["system"]))}
    return {**body, "tools": _with_mark(body["tools"])} if "tools" in body else body


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _unmarked(block: Json) -> Json:
    return {name: value for name, value in block.items() if name != _MARK}


def _with_mark(blocks: list[Json]) -> list[Json]:
    return [*blocks[:-1], {**blocks[-1], _MARK: {"type": "ephemeral"}}]
