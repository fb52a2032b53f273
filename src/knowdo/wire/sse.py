"""Server-sent events."""

import json
import re
from collections.abc import Iterator

from knowdo.core.calls import Json
from knowdo.wire.common import Malformed

_START = re.compile(r"\ufeff?\s*(?:data:|event:|id:|retry:|:)")


def is_stream(text: str) -> bool:
    return bool(_START.match(text))


def events(text: str) -> Iterator[Json]:
    """The JSON payload of each event, up to `[DONE]`."""
    # Not splitlines: that also splits at characters which JSON strings may hold unescaped.
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    data: list[str] = []
    for line in [*lines, ""]:
        if line.startswith("data:"):
            data.append(line[5:].removeprefix(" "))
        elif not line and data:
            payload, data = "\n".join(data).strip(), []
            if payload == "[DONE]":
                return
            try:
                event = json.loads(payload or "null")
            except (ValueError, RecursionError):
                raise Malformed("a stream event is not JSON") from None
            if isinstance(event, dict):
                yield event
