"""The server behind the guard. Its address is fixed; a request supplies only what follows /v1."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from urllib.parse import urlsplit

import httpx2

from knowdo.core.agent import Choice
from knowdo.core.calls import Reply, Request
from knowdo.core.errors import InputError
from knowdo.guard.exchange import CREDENTIALS, Answer, Headers, Incoming, Refusal, Stream, whole
from knowdo.guard.replies import DIALECTS, read
from knowdo.models.adapt import Adapter, first_adapter
from knowdo.models.endpoint import endpoint
from knowdo.models.http import DEFAULT_MAX_TOKENS, MAX_REPLY_BYTES
from knowdo.models.secrets import redactor
from knowdo.models.settings import HttpSettings
from knowdo.wire.common import Params, bearer
from knowdo.wire.logprobs import answer_probabilities

_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer", "upgrade"),
    *("transfer-encoding", "content-length"),
}
_NOT_SENT = frozenset({*_HOP, "host", "expect", "accept-encoding"})
_NOT_RETURNED = frozenset({*_HOP, "content-encoding", "alt-svc"})
_MOST_IDLE = 256
_ATTEMPTS = 5
# Just under the five seconds after which many servers hang up, or a request could meet that moment.
_ONE = httpx2.Limits(max_connections=1, keepalive_expiry=4)


class HttpUpstream:
    def __init__(self, kind: str, url: str, settings: HttpSettings, timeout: float, lends_key: bool) -> None:
        """If it `lends_key`, a request with no key of its own gets the one in the environment."""
        self._base, self._settings, self._redact = urlsplit(url), settings, redactor()
        self._key = _key(kind, url, settings.key_variable) if lends_key else None
        self._timeout = httpx2.Timeout(timeout, connect=min(timeout, 10)).as_dict()
        self._tls = httpx2.create_ssl_context()
        # One pool looks at all its connections for each request. Clients of one connection each do not.
        self._idle = [httpx2.AsyncClient(verify=self._tls, limits=_ONE)]
        self._url = lru_cache(64)(self._address)
        self._adapter = lru_cache(64)(self._new_adapter)

    async def send(
        self, incoming: Incoming, choice: Choice | None = None, reason_first: bool = False
    ) -> Answer:
        request = httpx2.Request(
            incoming.method,
            self._url(incoming.path, incoming.query),
            headers=[(name.encode(), value.encode("latin-1")) for name, value in self._headers(incoming)],
            content=incoming.body,
            extensions={"timeout": self._timeout},
        )
        client = self._idle.pop() if self._idle else httpx2.AsyncClient(verify=self._tls, limits=_ONE)
        try:
            response = await client.send(request, stream=True)
        except BaseException as error:
            await client.aclose()
            if isinstance(error, httpx2.HTTPError):
                raise self._refusal(error) from None
            raise
        returned = tuple(
            (name, value.decode("latin-1"))
            for raw, value in response.headers.raw
            if (name := raw.decode("latin-1").lower()) not in _NOT_RETURNED
        )
        stream = Stream(self._chunks(response.aiter_bytes()), partial(self._release, client, response))
        answer = Answer(response.status_code, returned, stream)
        sort, sized = answer.header("content-type"), "content-length" in response.headers
        if answer.status < 300 and ("event-stream" in sort or not (sized or "json" in sort)):
            return answer
        answer = await whole(answer, MAX_REPLY_BYTES)
        if self._key and answer.status >= 300 and isinstance(answer.body, bytes):  # servers quote a bad key
            return replace(answer, body=self._redact(answer.body.decode("latin-1")).encode("latin-1"))
        return answer

    async def ask(self, incoming: Incoming, model: str, request: Request) -> Reply:
        dialect, settings = DIALECTS[incoming.path], self._settings
        temperature = request.temperature or settings.temperature
        params = Params(request.max_tokens or DEFAULT_MAX_TOKENS, temperature, settings.reasoning_effort)
        wanted, adapter = dialect.format.build(model, request, params), self._adapter(dialect.kind, model)
        for _ in range(_ATTEMPTS):
            body = adapter.apply(wanted)[0]
            sent = incoming.again(json.dumps(body | settings.extra).encode())
            answer = await whole(await self.send(sent), MAX_REPLY_BYTES, or_refuse=True)
            reply, failure = read(dialect, answer)
            if failure is None or not adapter.learn(body, failure):
                break
        if failure:
            return replace(reply, raw=answer)
        if request.want_probabilities and request.answers:
            return replace(reply, probabilities=answer_probabilities(reply.raw, request.answers))
        return reply

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _address(self, path: str, query: str) -> httpx2.URL:
        base, rest = self._base, path.removeprefix("/v1")
        # Anthropic's clients add the /v1 themselves, so its base URLs are written without.
        version = "/v1" if rest.startswith("/messages") and not base.path.endswith("/v1") else ""
        query = "&".join(filter(None, (base.query, query)))
        try:
            return httpx2.URL(base._replace(path=base.path + version + rest, query=query).geturl())
        except httpx2.InvalidURL:
            raise Refusal(400, "invalid_path", "The path or its query is not that of a URL.") from None

    def _new_adapter(self, kind: str, model: str) -> Adapter:
        return first_adapter(kind, self._base.hostname or "")

    def _headers(self, incoming: Incoming) -> Headers:
        kept = {"accept-encoding": "identity"}  # a compressor would hold a stream's events back
        if self._key and not any(map(incoming.header, CREDENTIALS)):
            anthropic = incoming.header("anthropic-version") or incoming.path.startswith("/v1/messages")
            kept |= {"x-api-key": self._key} if anthropic else bearer(self._key)
        passed = (h for h in incoming.headers if h[0] not in _NOT_SENT and not h[0].startswith("x-knowdo-"))
        return (*passed, *kept.items())

    async def _chunks(self, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
        try:
            async for chunk in chunks:
                yield chunk
        except httpx2.HTTPError as error:
            raise self._refusal(error) from None

    async def _release(self, client: httpx2.AsyncClient, response: httpx2.Response) -> None:
        await response.aclose()
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(client)
        else:
            await client.aclose()

    def _refusal(self, error: httpx2.HTTPError) -> Refusal:
        if isinstance(error, httpx2.LocalProtocolError):  # its message would quote the header
            return Refusal(400, "invalid_header", "A header of the request cannot be passed on.")
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            cause = self._redact(str(error)) or "the connection timed out"
            return Refusal(502, "upstream_unreachable", f"The guard cannot reach its upstream: {cause}.")
        if isinstance(error, httpx2.TimeoutException):
            return Refusal(
                504, "upstream_timeout", "The upstream was silent for longer than upstream_timeout."
            )
        return Refusal(502, "upstream_broke", "The upstream broke off before its reply was whole.")


def _key(kind: str, url: str, variable: str | None) -> str | None:
    """One key, whatever the protocol, so that no request can have another vendor's sent here."""
    if variable:
        return endpoint(kind, url, variable).key
    with suppress(InputError):  # the clients may bring their own
        return endpoint(kind, url).key
    return None
