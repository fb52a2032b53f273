"""The server behind the guard. Its address is fixed; a request supplies only what follows /v1."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from urllib.parse import urlsplit

from yarl import URL

from knowdo.core.agent import Choice
from knowdo.core.calls import Json, Reply, Request
from knowdo.core.errors import InputError
from knowdo.guard.client import Client
from knowdo.guard.exchange import CREDENTIALS, Answer, Headers, Incoming, whole
from knowdo.guard.replies import read
from knowdo.guard.room import thinking_of
from knowdo.guard.routes import deployment_in, dialect_of, upstream_path
from knowdo.models.adapt import Adapter, first_adapter
from knowdo.models.endpoint import endpoint, login_of
from knowdo.models.http import DEFAULT_MAX_TOKENS, MAX_REPLY_BYTES
from knowdo.models.secrets import redactor
from knowdo.models.settings import HttpSettings
from knowdo.wire.common import LIMITS, Params, bearer, limit_of
from knowdo.wire.dialects.base import Dialect
from knowdo.wire.dialects.requests import without
from knowdo.wire.logprobs import answer_probabilities

_ATTEMPTS = 8
_STREAM = re.compile(rb'"stream"\s*:\s*true')


class HttpUpstream:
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
        self._client = Client(url, timeout)
        self._login = login_of(url)
        self._origin = str(URL(url).origin())
        self._adapter = lru_cache(64)(self._new_adapter)

    async def send(
        self, incoming: Incoming, choice: Choice | None = None, reason_first: bool = False
    ) -> Answer:
        url = self._address(incoming)
        answer = await self._client.send(incoming.method, url, self._headers(incoming), incoming.body)
        sort = answer.header("content-type")
        # Some servers label a stream as plain text, or not at all.
        if answer.status < 300 and (
            "event-stream" in sort or ("json" not in sort and _STREAM.search(incoming.body))
        ):
            return answer
        answer = await whole(answer, MAX_REPLY_BYTES)
        if self._key and answer.status >= 300 and isinstance(answer.body, bytes):  # servers quote a bad key
            return replace(answer, body=self._redact(answer.body.decode("latin-1")).encode("latin-1"))
        return answer

    async def ask(self, incoming: Incoming, model: str, request: Request) -> Reply:
        dialect = dialect_of(incoming.path)
        assert dialect
        wanted, adapter = self._wanted(incoming, dialect, model, request), self._adapter(dialect.kind, model)
        for _ in range(_ATTEMPTS):
            body = adapter.apply(wanted)[0]
            sent = incoming.again(json.dumps(body).encode())
            answer = await whole(await self.send(sent), MAX_REPLY_BYTES, or_refuse=True)
            reply, failure = read(dialect, answer, body)
            if failure is None or not adapter.learn(body, failure):
                break
        if failure and failure.kind == "generation":
            return Reply(detail=reply.detail)  # the model's reply is invalid; the upstream is well
        if failure:
            return replace(reply, raw=answer)
        if request.want_probabilities and request.answers:
            return replace(reply, probabilities=answer_probabilities(reply.raw, request.answers))
        return reply

    async def close(self) -> None:
        await self._client.close()

    def _wanted(self, incoming: Incoming, dialect: Dialect, model: str, request: Request) -> Json:
        """A remedy's own call. It thinks as the client's does, and is unlimited if the client's is."""
        settings, client = self._settings, json.loads(incoming.body)
        limit = request.max_tokens or DEFAULT_MAX_TOKENS
        temperature = request.temperature or settings.temperature
        params = Params(limit, temperature, settings.reasoning_effort, thinking=settings.thinking)
        body = dialect.format.build(model, request, params)
        if unlimited := not (request.max_tokens or limit_of(client) or dialect.kind == "anthropic"):
            body = without(body, *LIMITS)
        thinking = thinking_of(client, None if unlimited else limit, bool(settings.reasoning_effort))
        return thinking | body | settings.extra

    def _address(self, incoming: Incoming) -> str:
        query = "&".join(filter(None, dict.fromkeys((self._base.query, incoming.query))))
        return f"{self._origin}{upstream_path(self._root, incoming)}{'?' * bool(query)}{query}"

    def _new_adapter(self, kind: str, model: str) -> Adapter:
        return first_adapter(kind, self._base.hostname or "")

    def _headers(self, incoming: Incoming) -> Headers:
        added: dict[str, str] = {}
        if self._key and not any(map(incoming.header, CREDENTIALS)):
            anthropic = incoming.header("anthropic-version") or incoming.path.startswith("/v1/messages")
            added = {"x-api-key": self._key} if anthropic else bearer(self._key)
            if deployment_in(incoming.path) and not anthropic:
                added = {"api-key": self._key}
        if self._login:
            added["authorization"] = self._login
        passed = (h for h in incoming.headers if h[0] not in added and not h[0].startswith("x-knowdo-"))
        return (*passed, *added.items())


def _key(kind: str, url: str, variable: str | None) -> str | None:
    """One key, whatever the protocol, so that no request can have another vendor's sent here."""
    if variable:
        return endpoint(kind, url, variable).key
    with suppress(InputError):  # the clients may bring their own
        return endpoint(kind, url).key
    return None
