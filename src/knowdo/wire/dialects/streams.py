"""Editing a whole stream as a list of events, and keeping the text of those that do not change."""

import json
from collections.abc import Callable, Iterable

from knowdo.core.calls import Json
from knowdo.wire.sse import Frames, payload_of, with_payload


def restreamed(text: str, edit: Callable[[list[Json]], Iterable[Json]]) -> str:
    """`edit` may change events in place, leave some out and add new ones, but not reorder them."""
    cutter = Frames()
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
            written.append(_frame(event, named))
            continue
        skip_to(at)
        written.append(frames[at] if event == payload_of(frames[at]) else with_payload(frames[at], event))
        passed = at + 1
    skip_to(len(frames))
    return b"".join(written).decode(errors="surrogatepass")


def _frame(event: Json, named: bool) -> bytes:
    name = f"event: {event['type']}\n" if named and "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
