"""HTTP requests and responses apart from any server or client, and how paths and bodies map to dialects."""

import json
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from urllib.parse import unquote

from knowdo.core.agent import Choice
from knowdo.core.model import ModelOutput, Request
from knowdo.core.types import Json
from knowdo.providers import errors, sse
from knowdo.providers.dialects import DIALECTS, anthropic, chat
from knowdo.providers.dialects.base import Dialect, ReplyEdit
from knowdo.providers.errors import Failure

Headers = tuple[tuple[str, str], ...]
"""Names are in lower case. Bytes are read as Latin-1, so that any header passes through."""
CREDENTIALS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
ROUTES = {f"/v1{dialect.format.path}": dialect for dialect in DIALECTS}
_ROOT = re.compile(r"/openai(?:/v1)?(?=/)|(?=/deployments/)")
_DEPLOYMENT = re.compile(r"(?:/openai)?/deployments/([^/]+)")
# Any other route may be one by which an agent decides, including one that is not yet invented.
_NO_DECISION = re.compile(
    r"/(?:embeddings|moderations|rerank|(?:de)?tokenize|count_tokens|input_tokens|cancel)$"
    r"|^/v1(?:/openai)?(?:/deployments/[^/]+)?"
    r"/(?:files|uploads|audio|images|videos|vector_stores|fine_tuning|conversations)(?:/|$)"
)


@dataclass(frozen=True)
class HttpRequest:
    """A client's request."""

    method: str
    path: str
    query: str = ""
    headers: Headers = field(default=(), repr=False)
    body: bytes = b""
    root: str = "/v1"
    """What the client wrote in place of the /v1 that `path` starts with."""

    def header(self, name: str) -> str:
        """The value of a header, or an empty string."""
        return next((value for key, value in self.headers if key == name), "")

    def with_body(self, body: bytes) -> "HttpRequest":
        """A further request for the same client. It has no idempotency key, so no server takes it for a
        retry.
        """
        return replace(self, headers=tuple(h for h in self.headers if h[0] != "idempotency-key"), body=body)


@dataclass(frozen=True)
class Stream:
    """A body that is still arriving. Whoever is given one must close it, read or not."""

    chunks: AsyncGenerator[bytes, None]
    release: Callable[[], Awaitable[None]]

    async def close(self) -> None:
        """Stop reading, and release the connection."""
        try:
            await self.chunks.aclose()
        finally:
            await self.release()


@dataclass(frozen=True)
class HttpResponse:
    """A response, whose body is whole or still arriving."""

    status: int
    headers: Headers
    body: bytes | Stream = b""

    def header(self, name: str) -> str:
        """The value of a header, or an empty string."""
        return next((value for key, value in self.headers if key == name), "")


class GuardError(Exception):
    """The guard's own error, which goes out in the shape of the client's protocol."""

    def __init__(self, status: int, code: str, message: str, headers: Headers = ()) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


class Upstream(Protocol):
    """The model behind the guard. A failure to reach it is a GuardError, also in mid-stream."""

    async def send(
        self, request: HttpRequest, choice: Choice | None = None, reason_first: bool = False
    ) -> HttpResponse:
        """Send a client's request on. `choice` is the governed choice, if the request asks for it."""

    async def ask(self, client: HttpRequest, model: str, request: Request) -> ModelOutput:
        """Make a remedy's own call for a client. If the server refuses it, `raw` is its response."""

    async def close(self) -> None:
        """Release connections and weights."""


def as_json(status: int, body: Mapping[str, Any], headers: Headers = ()) -> HttpResponse:
    """A response with a JSON body."""
    return HttpResponse(status, (("content-type", "application/json"), *headers), json.dumps(body).encode())


def with_v1_root(request: HttpRequest) -> HttpRequest:
    """The request with /v1 in place of the root that an Azure client uses."""
    if not (root := _ROOT.match(request.path)):
        return request
    return replace(request, path=f"/v1{request.path[root.end() :]}", root=root[0])


def dialect_of(path: str) -> Dialect | None:
    """The dialect of a path, whatever comes before its route. An Assistants thread's /messages has none."""
    if path.endswith(anthropic.DIALECT.format.path) and "/threads/" in path:
        return None
    return next((one for one in DIALECTS if path.endswith(one.format.path)), None)


def deployment_in(path: str) -> str:
    """The name of the Azure deployment in a path, or an empty string."""
    return unquote(found[1]) if (found := _DEPLOYMENT.search(path)) else ""


def may_decide(request: HttpRequest) -> bool:
    """Whether a request in none of the guard's protocols may make a model answer or act."""
    return request.method == "POST" and not _NO_DECISION.search(request.path)


def upstream_path(base: str, request: HttpRequest) -> str:
    """The path to ask the upstream for. If its URL has no path (`base`), the client's own root is used."""
    rest = request.path.removeprefix("/v1")
    if deployed := _DEPLOYMENT.match(rest):
        if _DEPLOYMENT.search(base):
            return base + rest[deployed.end() :]
        if not base or base.endswith(("/openai", "/openai/v1")):
            return (base.removesuffix("/v1") or "/openai") + rest.removeprefix("/openai")
    if not base:
        return request.root + rest
    # Anthropic's clients add the /v1 themselves, as Azure's may, so those base URLs are written without.
    versioned = rest.startswith("/messages") or (request.root == "/openai/v1" and base.endswith("/openai"))
    return base + "/v1" * (versioned and not base.endswith("/v1")) + rest


def read_reply(
    dialect: Dialect, response: HttpResponse, sent: Json | None = None
) -> tuple[ModelOutput, Failure | None]:
    """Parse a whole response. A failure becomes a reply that says why, without quoting the server."""
    assert isinstance(response.body, bytes)
    found = errors.read(dialect.format, response.status, {}, response.body.decode(errors="replace"), sent)
    if isinstance(found, ModelOutput):
        return found, None
    return ModelOutput(finish="error", detail=f"HTTP {response.status} ({found.kind})"), found


def is_request_error(dialect: Dialect, response: HttpResponse) -> bool:
    """Whether the upstream refused a request for what was in it, as some do with a 404 or a 500."""
    if response.status < 400 or not isinstance(response.body, bytes):
        return False
    if response.status in (400, 413, 422):
        return True
    failure = read_reply(dialect, response)[1]
    return bool(failure and failure.kind in ("request", "overflow", "tools"))


def error_response(path: str, error: GuardError) -> HttpResponse:
    """The guard's own error, in the shape of the protocol that the path belongs to."""
    dialect = anthropic.DIALECT if path.startswith("/v1/messages") else dialect_of(path) or chat.DIALECT
    return as_json(error.status, dialect.error(error.status, error.code, str(error)), error.headers)


def edit_response(
    dialect: Dialect, response: HttpResponse, edit: ReplyEdit | None, usage: Json
) -> HttpResponse:
    """A whole response with the edit made and the usage added. With neither, it stays byte for byte."""
    if not (edit or usage):
        return response
    assert isinstance(response.body, bytes)
    text = response.body.decode(errors="replace")
    if sse.is_stream(text):
        frames = sse.FrameSplitter()
        events = [
            *frames.feed((dialect.edit_stream(text, edit) if edit else text).encode()),
            frames.rest(),
        ]
        return replace(response, body=add_usage_to_frames(dialect, events, usage))
    body = json.loads(text.removeprefix("\ufeff"))
    body = dialect.edit_reply(body, edit) if edit else body
    dialect.add_usage(body, usage)
    return replace(response, body=json.dumps(body).encode())


def add_usage_to_frames(dialect: Dialect, frames: list[bytes], usage: Json) -> bytes:
    """Join a stream's frames, with the usage added to each one that reports any."""
    return b"".join(
        sse.edit_frame(frame, lambda event: dialect.add_usage(event, usage))
        if usage and b"usage" in frame
        else frame
        for frame in frames
    )
