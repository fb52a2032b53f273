"""Reading and writing the answers of the protocols that a guard speaks."""

import json
from dataclasses import replace

from knowdo.core.calls import Json, Reply
from knowdo.guard.exchange import Answer, Refusal, as_json
from knowdo.guard.routes import dialect_of
from knowdo.wire import failures, sse
from knowdo.wire.dialects import anthropic, chat
from knowdo.wire.dialects.base import Change, Dialect
from knowdo.wire.failures import Failure


def read(dialect: Dialect, answer: Answer, sent: Json | None = None) -> tuple[Reply, Failure | None]:
    """Of a whole answer. One that failed is a reply that says why, without quoting the server."""
    assert isinstance(answer.body, bytes)
    found = failures.read(dialect.format, answer.status, {}, answer.body.decode(errors="replace"), sent)
    if isinstance(found, Reply):
        return found, None
    return Reply(finish="error", detail=f"HTTP {answer.status} ({found.kind})"), found


def blames_request(dialect: Dialect, answer: Answer) -> bool:
    """Whether the upstream refused what it was sent, as some do under a 404 or a 500."""
    if answer.status < 400 or not isinstance(answer.body, bytes):
        return False
    if answer.status in (400, 413, 422):
        return True
    failure = read(dialect, answer)[1]
    return bool(failure and failure.kind in ("request", "overflow", "tools"))


def refused(path: str, refusal: Refusal) -> Answer:
    dialect = anthropic.DIALECT if path.startswith("/v1/messages") else dialect_of(path) or chat.DIALECT
    return as_json(refusal.status, dialect.error(refusal.status, refusal.code, str(refusal)), refusal.headers)


def amended(dialect: Dialect, answer: Answer, change: Change | None, usage: Json) -> Answer:
    """A whole reply with the change made and the usage added. With neither, it stays byte for byte."""
    if not (change or usage):
        return answer
    assert isinstance(answer.body, bytes)
    text = answer.body.decode(errors="replace")
    if sse.is_stream(text):
        frames = sse.Frames()
        events = [
            *frames.feed((dialect.edited_stream(text, change) if change else text).encode()),
            frames.rest(),
        ]
        return replace(answer, body=with_usage(dialect, events, usage))
    body = json.loads(text.removeprefix("\ufeff"))
    body = dialect.edited(body, change) if change else body
    dialect.add_usage(body, usage)
    return replace(answer, body=json.dumps(body).encode())


def with_usage(dialect: Dialect, frames: list[bytes], usage: Json) -> bytes:
    return b"".join(
        sse.reframed(frame, lambda event: dialect.add_usage(event, usage))
        if usage and b"usage" in frame
        else frame
        for frame in frames
    )
