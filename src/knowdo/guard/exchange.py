"""One HTTP request and its answer, apart from any server or client."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from knowdo.core.agent import Choice
from knowdo.core.calls import Reply, Request

Headers = tuple[tuple[str, str], ...]
"""Names are in lower case. Bytes are read as Latin-1, so that any header passes through."""


@dataclass(frozen=True)
class Incoming:
    method: str
    path: str
    query: str = ""
    headers: Headers = field(default=(), repr=False)
    body: bytes = b""

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key == name), "")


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
class Answer:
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

    async def send(self, incoming: Incoming, choice: Choice | None = None) -> Answer:
        """`choice` is what the request asks for, if that is the governed one. Only events are a Stream."""

    async def ask(self, incoming: Incoming, model: str, request: Request) -> Reply:
        """A remedy's own call to the model, on behalf of that client."""

    async def close(self) -> None: ...


def as_json(status: int, body: Mapping[str, Any], headers: Headers = ()) -> Answer:
    return Answer(status, (("content-type", "application/json"), *headers), json.dumps(body).encode())
