"""One HTTP request and its answer, apart from any server or client."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from knowdo.core.agent import Choice
from knowdo.core.model import ModelOutput, Request

Headers = tuple[tuple[str, str], ...]
"""Names are in lower case. Bytes are read as Latin-1, so that any header passes through."""
CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")


@dataclass(frozen=True)
class Incoming:
    method: str
    path: str
    query: str = ""
    headers: Headers = field(default=(), repr=False)
    body: bytes = b""
    root: str = "/v1"
    """What the client wrote in place of the /v1 that `path` starts with."""

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key == name), "")

    def again(self, body: bytes) -> "Incoming":
        """A further call for the same client, which a server must not take for a retry."""
        return replace(self, headers=tuple(h for h in self.headers if h[0] != "idempotency-key"), body=body)


@dataclass(frozen=True)
class Stream:
    """A body that is still arriving. Whoever is given one must close it, read or not."""

    chunks: AsyncGenerator[bytes, None]
    release: Callable[[], Awaitable[None]]

    async def close(self) -> None:
        try:
            await self.chunks.aclose()
        finally:
            await self.release()


@dataclass(frozen=True)
class HttpResponse:
    status: int
    headers: Headers
    body: bytes | Stream = b""

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key == name), "")


class Refusal(Exception):
    """The guard's own error, which goes out in the shape of the client's protocol."""

    def __init__(self, status: int, code: str, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


class Upstream(Protocol):
    """Where the model is. A failure to reach it is a Refusal, also in mid-stream."""

    async def send(
        self, incoming: Incoming, choice: Choice | None = None, reason_first: bool = False
    ) -> HttpResponse:
        """`choice` is what the request asks for, if that is the governed one."""

    async def ask(self, incoming: Incoming, model: str, request: Request) -> ModelOutput:
        """A remedy's own call, on behalf of that client. If the server refuses it, `raw` is the Answer."""

    async def close(self) -> None: ...


def as_json(status: int, body: Mapping[str, Any], headers: Headers = ()) -> HttpResponse:
    return HttpResponse(status, (("content-type", "application/json"), *headers), json.dumps(body).encode())


async def whole(answer: HttpResponse, limit: int, or_refuse: bool = False) -> HttpResponse:
    """The answer with its body read. One of over `limit` bytes stays a stream."""
    if isinstance(stream := answer.body, bytes):
        return answer
    data = bytearray()
    try:
        async for chunk in stream.chunks:
            data += chunk
            if len(data) > limit and or_refuse:
                raise Refusal(
                    502, "reply_too_large", f"A remedy must read the reply, which is over {limit:,} bytes."
                )
            if len(data) > limit:
                return replace(answer, body=Stream(_after(bytes(data), stream), stream.close))
    except BaseException:
        await stream.close()
        raise
    await stream.close()
    return replace(answer, body=bytes(data))


async def _after(head: bytes, stream: Stream) -> AsyncGenerator[bytes, None]:
    yield head
    async for chunk in stream.chunks:
        yield chunk
