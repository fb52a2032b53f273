"""Reading, writing and editing server-sent events."""

import json
import re
from collections.abc import Callable, Iterable, Iterator

from knowdo.core.types import Json
from knowdo.providers.common import MalformedReply

_START = re.compile(r"\ufeff?\s*(?:data:|error:|event:|id:|retry:|:)")
_BLANK_LINE = re.compile(rb"\n\n|[\r\n]\r\n?")
_BOM = "\ufeff".encode()
DONE: Json = {}
"""Stands for `[DONE]` among events. Test for it with `is`. To other code it is an empty event."""


def is_stream(text: str) -> bool:
    """Whether a response's text is a stream of events."""
    return bool(_START.match(text))


def events(text: str) -> Iterator[Json]:
    """The JSON payload of each event, and `DONE` last if the stream says so."""
    # Not splitlines: that also splits at characters which JSON strings may hold unescaped.
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    data: list[str] = []
    for line in [*lines, ""]:
        if line.startswith("data:"):
            data.append(line[5:].removeprefix(" "))
        elif line.startswith("error:"):  # llama.cpp's own field
            data.append(f'{{"error": {line[6:]}}}')
        elif not line and data:
            payload, data = "\n".join(data).strip(), []
            if payload == "[DONE]":
                yield DONE
                return
            try:
                event = json.loads(payload or "null")
            except (ValueError, RecursionError):
                raise MalformedReply("a stream event is not JSON") from None
            if isinstance(event, dict):
                yield event


class FrameSplitter:
    """Cuts bytes, as they arrive, into whole events with their blank lines. No byte is lost or changed."""

    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Add bytes, and return the events that they complete."""
        held, frames, start = self._held, [], 0
        unsearched = max(0, len(held) - 2)
        held += chunk
        for blank in _BLANK_LINE.finditer(held, unsearched):
            if blank.end() < len(held) or blank[0] != b"\n\r":  # otherwise half of a CRLF is still to come
                frames.append(bytes(held[start : blank.end()]))
                start = blank.end()
        del held[:start]
        return frames

    def rest(self) -> bytes:
        """Remove and return what came after the last whole event."""
        rest, self._held = bytes(self._held), bytearray()
        return rest


def edit_frame(frame: bytes, edit: Callable[[Json], bool]) -> bytes:
    """The frame after `edit` has changed its JSON in place. If `edit` returns False, its bytes stay."""
    payload = payload_of(frame)
    return with_payload(frame, payload) if payload is not None and edit(payload) else frame


def payload_of(frame: bytes) -> Json | None:
    """The JSON object in a frame's data, or None if it holds none."""
    lines = frame.removeprefix(_BOM).splitlines()
    try:
        payload = json.loads(b"\n".join(line[5:] for line in lines if line.startswith(b"data:")))
    except (ValueError, RecursionError):
        return None
    return payload if isinstance(payload, dict) else None


def with_payload(frame: bytes, payload: Json) -> bytes:
    """The frame with its data replaced. Its other lines and its line endings stay."""
    lines = frame.removeprefix(_BOM).splitlines(keepends=True)
    *earlier, last = (at for at, line in enumerate(lines) if line.startswith(b"data:"))
    ending = lines[last][len(lines[last].rstrip(b"\r\n")) :]
    # Escaped to ASCII, since half of a surrogate pair has no UTF-8.
    lines[last] = b"data: " + json.dumps(payload, separators=(",", ":")).encode() + ending
    for at in earlier:
        lines[at] = b""
    return b"".join(lines)


def restreamed(text: str, edit: Callable[[list[Json]], Iterable[Json]]) -> str:
    """A whole stream after `edit`, which may change, leave out and add events, but not reorder them."""
    cutter = FrameSplitter()
    frames = [*cutter.feed(text.encode(errors="surrogatepass")), cutter.rest()]
    payloads = [payload_of(frame) for frame in frames]
    places = {id(payload): at for at, payload in enumerate(payloads) if payload is not None}
    named = any(line.startswith(b"event:") for frame in frames for line in frame.splitlines())
    written: list[bytes] = []
    passed = 0

    def skip_to(end: int) -> None:
        written.extend(frames[at] for at in range(passed, end) if payloads[at] is None)

    for event in list(edit([payload for payload in payloads if payload is not None])):
        at = places.get(id(event))
        if at is None:
            written.append(frame_of(event, named))
            continue
        skip_to(at)
        written.append(frames[at] if event == payload_of(frames[at]) else with_payload(frames[at], event))
        passed = at + 1
    skip_to(len(frames))
    return b"".join(written).decode(errors="surrogatepass")


def frame_of(event: Json, named: bool = True) -> bytes:
    """An event as it is sent. If it has a type and is `named`, that is its name too."""
    if event is DONE:
        return b"data: [DONE]\n\n"
    name = f"event: {event['type']}\n" if named and "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
