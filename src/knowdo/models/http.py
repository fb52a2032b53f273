"""A model behind an HTTP API, with retries, rate limits and a check that prompts arrive whole.

The guard opens its connections with `open_session` too. Connections use aiohttp, since httpx2 takes more CPU
for a call than all the rest of knowdo does.
"""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from knowdo.core.conversation import single_turn
from knowdo.core.errors import InputError, KnowdoError, Stopped, one_line
from knowdo.core.model import ModelOutput, Request, prompt_text
from knowdo.core.types import Json
from knowdo.models.adapt import new_adapter
from knowdo.models.endpoint import NO_KEY_ADVICE, Endpoint, basic_auth_header, secrets_in
from knowdo.models.errors import (
    SHORTEN_ADVICE,
    ContextOverflow,
    ToolsRefused,
    overflow_error,
    tools_refused_error,
)
from knowdo.models.prompt_cache import with_cache_hints
from knowdo.models.secrets import redactor, redactor_for
from knowdo.models.settings import HttpSettings, OllamaSettings, ServerSettings
from knowdo.providers import chat
from knowdo.providers.chat import answer_probabilities
from knowdo.providers.common import Params, drop_none, obj, text_of
from knowdo.providers.errors import Failure, read

DEFAULT_MAX_TOKENS = 1024
MAX_REPLY_BYTES = 32_000_000
MAX_RETRY_WAIT = 120.0
_CONTENT_FIELDS = ("messages", "input", "system", "tools")
_KEEPALIVE = 4.0  # seconds; many servers hang up after five, and a request could meet that moment
CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)

_PADDING_WORDS = 48  # of one token each
_SMALLEST_WINDOW = 128
_MAX_CHARACTERS_PER_TOKEN = 8
_TRUNCATION_ADVICE = (
    "Give the server a longer context and run the same command again. For Ollama, name the model as "
    "ollama:NAME, or set OLLAMA_CONTEXT_LENGTH."
)


class HttpModel:
    """A model that is reached over HTTP, in any of the providers' wire formats."""

    def __init__(
        self, endpoint: Endpoint, name: str, settings: ServerSettings, overflow_advice: str = SHORTEN_ADVICE
    ) -> None:
        """`overflow_advice` tells the user what to do about a prompt that is too long."""
        self._endpoint, self._name, self._settings = endpoint, name, settings
        self._overflow_advice = overflow_advice
        self.identity: Json = {"base-url": self._endpoint.shown}
        self._adapter = new_adapter("openai" if endpoint.wire is chat.FORMAT else "", endpoint.host)
        self._truncation_check = (
            None if endpoint.is_hosted or endpoint.direct else TruncationCheck(self.attempt)
        )
        self._url = _request_url(self._endpoint.url)
        self._headers = {
            "content-type": "application/json",
            **self._endpoint.wire.headers(self._endpoint.key),
        }
        if login := basic_auth_header(self._endpoint.url):
            self._headers["authorization"] = login
        self._session: aiohttp.ClientSession | None = None
        self._without_keys, in_url = redactor(), redactor_for(secrets_in(self._endpoint.url))
        self._redact: Callable[[str], str] = lambda text: in_url(self._without_keys(text))
        self._paused_until = 0.0
        self._reached, self._takes_hints = False, True
        self._successes = self._rejections = 0
        self._fatal: KnowdoError | None = None
        self._halted = asyncio.Event()

    def check(self, request: Request) -> None:
        """Only the server knows its limits."""

    async def generate(self, request: Request) -> ModelOutput:
        """Return the model's reply. After a fatal failure, every other call fails with the same error."""
        try:
            reply = await self.attempt(request)
            if self._truncation_check:
                await self._truncation_check.verify(request, reply)
            return reply
        except (ContextOverflow, ToolsRefused):
            raise  # the run may ask again in another form
        except KnowdoError as error:
            self._fatal = self._fatal or error
            self._halted.set()
            raise

    async def close(self) -> None:
        """Close the connections."""
        if self._session:
            await self._session.close()

    async def attempt(self, request: Request) -> ModelOutput:
        """Send a request, with retries. Unlike in `generate`, a fatal failure ends only this call."""
        settings = self._settings
        params = Params(
            request.config.max_tokens or DEFAULT_MAX_TOKENS,
            request.config.temperature or settings.temperature,
            settings.reasoning_effort,
            request.config.seed % 2**31 if settings.send_seed else None,
            isinstance(settings, HttpSettings) and settings.stream,
            settings.thinking,
        )

        def build(request: Request) -> Json:
            return self._endpoint.wire.build(self._name, request, params)

        full_body = build(request)
        if isinstance(settings, OllamaSettings):
            full_body["options"] |= drop_none(num_ctx=settings.context, num_thread=settings.threads)
        for name, value in settings.extra.items():
            full_body[name] = obj(full_body.get(name)) | value if isinstance(value, dict) else value
        failures, not_before, successes = 0, 0.0, self._successes
        while True:
            await self._wait(not_before)
            body, notes = self._adapter.apply(full_body)
            hinted = with_cache_hints(body, request, self._endpoint, build) if self._takes_hints else body
            result = await self._post(hinted)
            sent = {name: value for name, value in body.items() if name not in _CONTENT_FIELDS}
            if isinstance(result, ModelOutput):
                self._successes += 1
                return self._postprocess(replace(result, sent=sent, notes=notes), request)
            if hinted is not body and result.kind == "request" and "cache" in str(result).lower():
                self._takes_hints = False
                continue
            if self._adapter.learn(body, result):
                continue
            if (result.wait or 0) > MAX_RETRY_WAIT and result.kind in ("rate", "transient"):
                raise Stopped(f"The provider asks for a wait of {result.wait:,.0f} s ({result}).")
            if result.kind == "rate" and self._successes > successes:
                failures = 0  # others are getting through, so this call is only waiting its turn
            successes = self._successes
            # An address that has never answered is more likely wrong than busy.
            retries = settings.retries if self._reached else min(settings.retries, 1)
            if result.kind not in ("rate", "transient") or failures >= retries:
                return replace(self._give_up(result), sent=sent, notes=notes, raw=result.raw)
            backoff = min(0.5 * 2**failures, 30) * random.uniform(0.75, 1)
            not_before = time.monotonic() + (backoff if result.wait is None else result.wait)
            if result.kind == "rate":
                self._paused_until = max(self._paused_until, not_before)
            failures += 1

    async def _wait(self, not_before: float) -> None:
        """A rate limit pauses every call, and a fatal failure ends every wait."""
        while not self._fatal and (left := max(not_before, self._paused_until) - time.monotonic()) > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._halted.wait(), left)
        if self._fatal:
            raise self._fatal

    async def _post(self, body: Json) -> ModelOutput | Failure:
        self._session = self._session or open_session(
            self._endpoint.url, aiohttp.ClientTimeout(sock_connect=10), self._endpoint.direct
        )
        sent = json.dumps(body).encode()
        try:
            async with (
                asyncio.timeout(self._settings.timeout),
                self._session.post(
                    self._url, data=sent, headers=self._headers, allow_redirects=False
                ) as reply,
            ):
                self._reached = True
                data = bytearray()
                while chunk := await reply.content.readany():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        return Failure("request", 0, f"the reply is over {MAX_REPLY_BYTES:,} bytes")
        except CONNECT_ERRORS as error:
            return Failure("transient", 0, self._redact(describe_connect_error(error)), param="connect")
        except TimeoutError:
            return Failure("transient", 0, f"no reply in {self._settings.timeout:g} s; see --set timeout=N")
        except aiohttp.ClientError as error:  # its text may quote the URL's query
            return Failure("transient", 0, f"the reply broke off ({type(error).__name__})")
        # A query's value may be an ordinary word, so it is hidden only in errors.
        hide = self._redact if reply.status >= 300 else self._without_keys
        return read(
            self._endpoint.wire, reply.status, reply.headers, hide(data.decode(errors="replace")), body
        )

    def _postprocess(self, reply: ModelOutput, request: Request) -> ModelOutput:
        stop = self._settings.stop
        if stop and stop in reply.text:
            finish = "stop" if reply.finish == "length" else reply.finish
            reply = replace(reply, text=reply.text.partition(stop)[0], finish=finish)
        if request.config.want_probabilities and request.config.answers:
            reply = replace(reply, probabilities=answer_probabilities(reply.raw, request.config.answers))
        return reply

    def _give_up(self, failure: Failure) -> ModelOutput:
        """Raise if the failure would happen to every call. Otherwise return it as this call's reply."""
        endpoint = self._endpoint
        if failure.kind == "transient" and failure.param == "connect":
            raise Stopped(
                f"Cannot reach {endpoint.shown} ({failure}). Start the server, or correct --base-url."
            )
        if failure.kind == "money":
            raise Stopped(f"The provider's quota or credit is spent ({failure}).")
        if failure.kind == "rate":
            raise Stopped(f"The rate limit did not lift ({failure}). Try --set concurrency=1.")
        if failure.kind == "overflow":
            raise overflow_error(one_line(failure.message, 160), self._overflow_advice)
        if failure.kind == "tools":
            raise tools_refused_error(one_line(failure, 160))
        if failure.kind == "auth":
            advice = f"Check {endpoint.key_name}" if endpoint.key else NO_KEY_ADVICE
            raise InputError(f"{endpoint.shown} refused access ({failure}). {advice}.")
        if failure.kind == "missing" and isinstance(self._settings, OllamaSettings):
            raise InputError(
                f"{endpoint.shown} has no model {self._name!r} ({failure}). Run: ollama pull {self._name}"
            )
        if failure.kind == "missing":
            raise InputError(
                f"{endpoint.shown} does not serve {self._name!r} ({failure}). "
                "Check the model's name and --base-url, which usually ends in /v1."
            )
        if failure.kind == "request" and failure.param == "reasoning_effort" and "tools" in failure.message:
            raise InputError(
                f"This model takes tools only through the Responses API. Use responses:{self._name}."
            )
        self._rejections += failure.kind == "request"
        if not self._successes and self._rejections > self._settings.concurrency + 1:
            raise InputError(
                f"{endpoint.shown} rejects every request ({failure}). "
                "Fix that on the server or in the settings."
            )
        if failure.kind == "generation":
            # The server threw away a malformed tool call, which counts as an invalid reply.
            return ModelOutput(detail=str(failure))
        return ModelOutput(finish="refused" if failure.kind == "policy" else "error", detail=str(failure))


class TruncationCheck:
    """Detects from token counts that a server dropped part of a prompt without reporting an error.

    Ollama cuts a prompt at its context length and drops old messages. llama.cpp leaves out the tools if a
    model's template has no place for them. A suspicious count is confirmed with a test request, so a mere
    guess never stops a run.
    """

    def __init__(self, send: Callable[[Request], Awaitable[ModelOutput]]) -> None:
        self._send, self._lock = send, asyncio.Lock()
        self._verified_size = 0.0
        """Prompts of up to this many characters are known to arrive whole."""
        self._max_tokens_seen, self._sizes_at_max = 0, set[int]()
        """The highest count so far, and the characters of the prompts that had it."""
        self._counts_vary = self._tools_arrive = False

    async def verify(self, request: Request, reply: ModelOutput) -> None:
        """Raise InputError if the model did not see all of the request."""
        if not reply.usage or not (tokens := reply.usage.input):
            return
        size = len(prompt_text(request))
        self._counts_vary |= self._max_tokens_seen not in (0, tokens)
        self._tools_arrive |= bool(reply.tool_calls)
        doubts_tools = bool(request.tools) and "timings" in obj(reply.raw)  # the mark of llama.cpp
        if tokens >= self._max_tokens_seen:
            self._max_tokens_seen, self._sizes_at_max = (
                tokens,
                {size, *(self._sizes_at_max if tokens == self._max_tokens_seen else ())},
            )
        doubts_length = self._is_suspicious(request, reply, tokens, size)
        if not (doubts_tools or doubts_length):
            return
        async with self._lock:
            if doubts_tools and not self._tools_arrive:
                if (
                    await self._count_tokens(replace(request, tools=()).with_config(must_call=False))
                    == tokens
                ):
                    raise tools_refused_error("its chat template leaves them out")
                self._tools_arrive = True
            if doubts_length and size > self._verified_size:
                await self._test_length(request, tokens, size)

    def _is_suspicious(self, request: Request, reply: ModelOutput, tokens: int, size: int) -> bool:
        is_ollama = obj(reply.raw).get("system_fingerprint") == "fp_ollama"
        has_history = sum(message["role"] != "system" for message in request.messages) > 1
        # Prompts of like size often share a count, so that is tested only well beyond the last test.
        shared = len(self._sizes_at_max) > 2 and size > 1.5 * self._verified_size
        is_stuck = tokens == self._max_tokens_seen and (shared or size > 1.05 * min(self._sizes_at_max))
        at_a_limit = is_stuck or (tokens + 1) % _SMALLEST_WINDOW <= 1
        has_too_few_tokens = size > _MAX_CHARACTERS_PER_TOKEN * tokens
        return (
            (at_a_limit and tokens >= _SMALLEST_WINDOW - 1)
            or (has_too_few_tokens and (is_ollama or self._counts_vary or tokens >= _SMALLEST_WINDOW))
            or (is_ollama and has_history)
        )

    async def _test_length(self, request: Request, tokens: int, size: int) -> None:
        """If words that are added to the oldest message add no tokens, the prompt is being cut."""
        messages = list(request.messages)
        at = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
        messages[at] = {
            **messages[at],
            "content": "a " * _PADDING_WORDS + text_of(messages[at].get("content")),
        }
        padded = await self._count_tokens(replace(request, messages=tuple(messages)))
        if padded is None or padded - tokens >= _PADDING_WORDS // 2:
            self._verified_size = size
        elif await self._count_tokens(Request(single_turn(None, "a"))) == tokens:
            self._verified_size = float("inf")  # it reports one count for everything
        else:
            raise overflow_error(
                f"the server silently cut {size:,} characters to {tokens:,} tokens", _TRUNCATION_ADVICE
            )

    async def _count_tokens(self, request: Request) -> int | None:
        reply = await self._send(request.with_config(max_tokens=1, want_probabilities=False))
        return reply.usage.input if reply.usage else None


def open_session(
    base: str, timeout: aiohttp.ClientTimeout, direct: bool = False, **options: Any
) -> aiohttp.ClientSession:
    """Open an HTTP session that uses the environment's certificates and, unless `direct`, its proxies.

    It does not read .netrc.
    """
    url = URL(base)
    proxy = None if direct else _proxy(url)
    tls: Any = True
    if url.scheme == "https" or (proxy and proxy.scheme == "https"):
        import httpx2  # it trusts what the providers' SDKs trust

        try:
            tls = httpx2.create_ssl_context()
        except OSError as error:
            raise InputError(f"Cannot read SSL_CERT_FILE or SSL_CERT_DIR: {error}. Correct it.") from None
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE, ssl=tls),
        timeout=timeout,
        proxy=proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=65_536,
        **options,
    )


def _proxy(url: URL) -> URL | None:
    proxies, host = getproxies(), url.host or ""
    exempt = {one.strip().lower().rstrip("/") for one in proxies.get("no", "").split(",")}
    names = {f"{scheme}://{host}{port}" for scheme in (url.scheme, "all") for port in ("", f":{url.port}")}
    domains = (one[1:] for one in exempt if one.startswith("*"))
    if (
        exempt & names
        or host.endswith(tuple(domains))
        or proxy_bypass(host)
        or proxy_bypass(f"{host}:{url.port}")
    ):
        return None
    if not (given := proxies.get(url.scheme) or proxies.get("all")):
        return None
    with suppress(ValueError):
        proxy = URL(given if "://" in given else f"http://{given}")
        if proxy.scheme in ("http", "https") and proxy.host and proxy.port:
            # aiohttp writes a login as Latin-1, and proxies expect UTF-8.
            user, password = (one and one.encode().decode("latin-1") for one in (proxy.user, proxy.password))
            return proxy.with_user(user).with_password(password) if user else proxy
    raise InputError(
        f"The proxy in {url.scheme.upper()}_PROXY or ALL_PROXY is not an http or https URL. "
        f"Correct it, or add {host} to NO_PROXY."
    )


def _request_url(url: str) -> URL:
    """The URL without its login. Its escapes stay as they are, since a signature may cover them."""
    parts, safe = urlsplit(url), "%/:?@!$&'()*+,;=[]"
    rest = quote(parts.path + f"?{parts.query}" * bool(parts.query), safe)
    return URL(f"{URL(url).origin()}{rest}", encoded=True)


def describe_connect_error(error: Exception) -> str:
    """Describe a failure to connect, without the error's own text, which may quote a proxy's password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    return (
        str(error.os_error) if isinstance(error, aiohttp.ClientConnectorError) else "the connection timed out"
    )
