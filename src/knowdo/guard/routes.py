"""The paths and protocols that a guard speaks."""

import json
import re
from dataclasses import replace
from urllib.parse import unquote

from knowdo.core.model import ModelOutput
from knowdo.core.types import Json
from knowdo.guard.exchange import HttpResponse, Incoming, Refusal, as_json
from knowdo.providers import errors as failures
from knowdo.providers import sse
from knowdo.providers.dialects import anthropic, chat, responses
from knowdo.providers.dialects.base import Change, Dialect
from knowdo.providers.errors import Failure

DIALECTS = {f"/v1{one.format.path}": one for one in (chat.DIALECT, responses.DIALECT, anthropic.DIALECT)}

_ROOT = re.compile(r"/openai(?:/v1)?(?=/)|(?=/deployments/)")
_DEPLOYMENT = re.compile(r"(?:/openai)?/deployments/([^/]+)")
# Any other route may be one by which an agent decides, including one that is not yet invented.
_NO_DECISION = re.compile(
    r"/(?:embeddings|moderations|rerank|(?:de)?tokenize|count_tokens|input_tokens|cancel)$"
    r"|^/v1(?:/openai)?(?:/deployments/[^/]+)?"
    r"/(?:files|uploads|audio|images|videos|vector_stores|fine_tuning|conversations)(?:/|$)"
)


def rooted(incoming: Incoming) -> Incoming:
    """With /v1 in place of the root that an Azure client uses."""
    if not (root := _ROOT.match(incoming.path)):
        return incoming
    return replace(incoming, path=f"/v1{incoming.path[root.end() :]}", root=root[0])


def dialect_of(path: str) -> Dialect | None:
    """Whatever stands before the route, such as a deployment. A thread's messages are another matter."""
    if path.endswith(anthropic.DIALECT.format.path) and "/threads/" in path:
        return None
    return next((one for one in DIALECTS.values() if path.endswith(one.format.path)), None)


def deployment_in(path: str) -> str:
    return unquote(found[1]) if (found := _DEPLOYMENT.search(path)) else ""


def may_decide(incoming: Incoming) -> bool:
    """Whether a request in none of the guard's protocols may make a model answer or act."""
    return incoming.method == "POST" and not _NO_DECISION.search(incoming.path)


def upstream_path(base: str, incoming: Incoming) -> str:
    """`base` is the path of the upstream's URL. If it has none, the client's own root is used."""
    rest = incoming.path.removeprefix("/v1")
    if deployed := _DEPLOYMENT.match(rest):
        if _DEPLOYMENT.search(base):
            return base + rest[deployed.end() :]
        if not base or base.endswith(("/openai", "/openai/v1")):
            return (base.removesuffix("/v1") or "/openai") + rest.removeprefix("/openai")
    if not base:
        return incoming.root + rest
    # Anthropic's clients add the /v1 themselves, as Azure's may, so those base URLs are written without.
    versioned = rest.startswith("/messages") or (incoming.root == "/openai/v1" and base.endswith("/openai"))
    return base + "/v1" * (versioned and not base.endswith("/v1")) + rest


def read(
    dialect: Dialect, answer: HttpResponse, sent: Json | None = None
) -> tuple[ModelOutput, Failure | None]:
    """Of a whole answer. One that failed is a reply that says why, without quoting the server."""
    assert isinstance(answer.body, bytes)
    found = failures.read(dialect.format, answer.status, {}, answer.body.decode(errors="replace"), sent)
    if isinstance(found, ModelOutput):
        return found, None
    return ModelOutput(finish="error", detail=f"HTTP {answer.status} ({found.kind})"), found


def blames_request(dialect: Dialect, answer: HttpResponse) -> bool:
    """Whether the upstream refused what it was sent, as some do under a 404 or a 500."""
    if answer.status < 400 or not isinstance(answer.body, bytes):
        return False
    if answer.status in (400, 413, 422):
        return True
    failure = read(dialect, answer)[1]
    return bool(failure and failure.kind in ("request", "overflow", "tools"))


def refused(path: str, refusal: Refusal) -> HttpResponse:
    dialect = anthropic.DIALECT if path.startswith("/v1/messages") else dialect_of(path) or chat.DIALECT
    return as_json(refusal.status, dialect.error(refusal.status, refusal.code, str(refusal)), refusal.headers)


def amended(dialect: Dialect, answer: HttpResponse, change: Change | None, usage: Json) -> HttpResponse:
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
