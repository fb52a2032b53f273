"""The HTTP server behind the guard. Its address is fixed, and a request supplies only what follows /v1."""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from knowdo.core.agent import Choice
from knowdo.core.errors import InputError
from knowdo.core.model import ModelOutput, Request
from knowdo.core.types import Json
from knowdo.guard.allowance import read_body
from knowdo.guard.exchange import (
    CREDENTIALS,
    GuardError,
    Headers,
    HttpRequest,
    HttpResponse,
    Stream,
    deployment_in,
    dialect_of,
    read_reply,
    upstream_path,
)
from knowdo.models.adapt import ParameterAdapter, new_adapter
from knowdo.models.endpoint import basic_auth_header, resolve_endpoint
from knowdo.models.http import (
    CONNECT_ERRORS,
    DEFAULT_MAX_TOKENS,
    MAX_REPLY_BYTES,
    describe_connect_error,
    open_session,
)
from knowdo.models.secrets import redact, redactor
from knowdo.models.settings import HttpSettings
from knowdo.providers.chat import answer_probabilities
from knowdo.providers.common import LIMITS, Params, bearer, count, limit_of, obj
from knowdo.providers.dialects.base import Dialect, without

_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade"),
    *("transfer-encoding", "content-length"),
}
_NOT_SENT = frozenset({*_HOP, "host", "expect", "accept-encoding"})
_NOT_RETURNED = frozenset({*_HOP, "content-encoding", "alt-svc"})
_PLAIN = ("accept-encoding", "identity")  # a compressor would hold a stream's events back
_FAILURES = (aiohttp.ClientError, TimeoutError)
_EFFORTS = ("reasoning_effort", "reasoning", "thinking", "think")
_SWITCHES = ("chat_template_kwargs", "enable_thinking")
_ATTEMPTS = 8
_STREAM = re.compile(rb'"stream"\s*:\s*true')


class _HttpClient:
    def __init__(self, base: str, timeout: float) -> None:
        self._session = open_session(
            base,
            aiohttp.ClientTimeout(sock_connect=min(timeout, 10), sock_read=timeout),
            skip_auto_headers=("accept", "content-type", "user-agent"),
        )

    async def send(self, method: str, url: str, headers: Headers, body: bytes) -> HttpResponse:
        """Send a request. The response's body is always a Stream."""
        # aiohttp writes headers as UTF-8.
        sent = [(n, v.encode("latin-1").decode(errors="replace")) for n, v in headers if n not in _NOT_SENT]
        try:
            response = await self._session.request(
                method,
                URL(url, encoded=True),
                headers=[*sent, _PLAIN],
                data=body or None,
                allow_redirects=False,
            )
        except _FAILURES as error:
            raise _guard_error(error) from None
        except ValueError:  # its message would quote the header
            raise GuardError(400, "invalid_header", "A header of the request cannot be passed on.") from None
        returned = tuple(
            (name, value.decode("latin-1"))
            for raw, value in response.raw_headers
            if (name := raw.decode("latin-1").lower()) not in _NOT_RETURNED
        )
        return HttpResponse(response.status, returned, Stream(_chunks(response), partial(_release, response)))

    async def close(self) -> None:
        await self._session.close()


async def _chunks(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    try:
        while chunk := await response.content.readany():
            yield chunk
    except _FAILURES as error:
        raise _guard_error(error) from None


async def _release(response: aiohttp.ClientResponse) -> None:
    """Close the connection. One whose response was read to its end has already gone back to the pool."""
    response.close()


def _guard_error(error: Exception) -> GuardError:
    if isinstance(error, CONNECT_ERRORS):
        return GuardError(
            502,
            "upstream_unreachable",
            redact(f"The guard cannot reach its upstream: {describe_connect_error(error)}."),
        )
    if isinstance(error, TimeoutError):
        return GuardError(
            504, "upstream_timeout", "The upstream was silent for longer than upstream_timeout."
        )
    return GuardError(502, "upstream_broke", "The upstream broke off before its reply was whole.")


def thinking_of(body: Json, limit: int | None, own_effort: bool) -> Json:
    """The fields with which a request sets how the model thinks. `own_effort` leaves its effort out."""
    found = {name: body[name] for name in _SWITCHES if body.get(name) is not None}
    if own_effort:
        return found
    found |= {name: body[name] for name in _EFFORTS if body.get(name) is not None}
    if effort := obj(body.get("output_config")).get("effort"):
        found["output_config"] = {"effort": effort}
    if limit and count(obj(found.get("thinking")).get("budget_tokens")) >= limit:
        del found["thinking"]  # Anthropic refuses a budget that leaves no room for an answer
    return found


class HttpUpstream:
    """An `Upstream` that is reached over HTTP."""

    def __init__(
        self,
        kind: str,
        url: str,
        settings: HttpSettings,
        timeout: float,
        lends_key: bool,
        whole_host: bool = False,
    ) -> None:
        """If it `lends_key`, a request with no key of its own gets the one in the environment."""
        self._base, self._settings, self._redact = urlsplit(url), settings, redactor()
        self._key = _key(kind, url, settings.key_variable) if lends_key else None
        self._root = "" if whole_host else self._base.path
        self._client = _HttpClient(url, timeout)
        self._login = basic_auth_header(url)
        self._origin = str(URL(url).origin())
        self._adapter = lru_cache(64)(self._new_adapter)

    async def send(
        self, client: HttpRequest, choice: Choice | None = None, reason_first: bool = False
    ) -> HttpResponse:
        """Send a client's request on. The response stays a stream only if it is a stream of events."""
        url = self._address(client)
        response = await self._client.send(client.method, url, self._headers(client), client.body)
        content_type = response.header("content-type")
        # Some servers label a stream as plain text, or not at all.
        if response.status < 300 and (
            "event-stream" in content_type or ("json" not in content_type and _STREAM.search(client.body))
        ):
            return response
        response = await read_body(response, MAX_REPLY_BYTES)
        if (
            self._key and response.status >= 300 and isinstance(response.body, bytes)
        ):  # servers quote a bad key
            return replace(response, body=self._redact(response.body.decode("latin-1")).encode("latin-1"))
        return response

    async def ask(self, client: HttpRequest, model: str, request: Request) -> ModelOutput:
        """Make a remedy's own call, in the client's protocol and with the client's credentials."""
        dialect = dialect_of(client.path)
        assert dialect
        wanted, adapter = (
            self._own_call_body(client, dialect, model, request),
            self._adapter(dialect.kind, model),
        )
        for _ in range(_ATTEMPTS):
            body = adapter.apply(wanted)[0]
            sent = client.with_body(json.dumps(body).encode())
            response = await read_body(await self.send(sent), MAX_REPLY_BYTES, strict=True)
            reply, failure = read_reply(dialect, response, body)
            if failure is None or not adapter.learn(body, failure):
                break
        if failure and failure.kind == "generation":
            return ModelOutput(detail=reply.detail)  # the model's reply is invalid; the upstream is well
        if failure:
            return replace(reply, raw=response)
        if request.config.want_probabilities and request.config.answers:
            return replace(reply, probabilities=answer_probabilities(reply.raw, request.config.answers))
        return reply

    async def close(self) -> None:
        """Close the connections."""
        await self._client.close()

    def _own_call_body(self, client: HttpRequest, dialect: Dialect, model: str, request: Request) -> Json:
        """A remedy's own call thinks as the client's does, and has no token limit if that has none."""
        settings, client_body = self._settings, json.loads(client.body)
        limit = request.config.max_tokens or DEFAULT_MAX_TOKENS
        temperature = request.config.temperature or settings.temperature
        params = Params(limit, temperature, settings.reasoning_effort, thinking=settings.thinking)
        body = dialect.format.build(model, request, params)
        if unlimited := not (
            request.config.max_tokens or limit_of(client_body) or dialect.kind == "anthropic"
        ):
            body = without(body, *LIMITS)
        thinking = thinking_of(client_body, None if unlimited else limit, bool(settings.reasoning_effort))
        return thinking | body | settings.extra

    def _address(self, client: HttpRequest) -> str:
        query = "&".join(filter(None, dict.fromkeys((self._base.query, client.query))))
        return f"{self._origin}{upstream_path(self._root, client)}{'?' * bool(query)}{query}"

    def _new_adapter(self, kind: str, model: str) -> ParameterAdapter:
        return new_adapter(kind, self._base.hostname or "")

    def _headers(self, client: HttpRequest) -> Headers:
        added: dict[str, str] = {}
        if self._key and not any(map(client.header, CREDENTIALS)):
            anthropic = client.header("anthropic-version") or client.path.startswith("/v1/messages")
            added = {"x-api-key": self._key} if anthropic else bearer(self._key)
            if deployment_in(client.path) and not anthropic:
                added = {"api-key": self._key}
        if self._login:
            added["authorization"] = self._login
        passed = (h for h in client.headers if h[0] not in added and not h[0].startswith("x-knowdo-"))
        return (*passed, *added.items())


def _key(kind: str, url: str, variable: str | None) -> str | None:
    """The one key for all protocols, so that no request can have another vendor's key sent to this server."""
    if variable:
        return resolve_endpoint(kind, url, variable).key
    with suppress(InputError):  # the clients may bring their own
        return resolve_endpoint(kind, url).key
    return None
