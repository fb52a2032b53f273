"""A model behind an HTTP API."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import Callable
from dataclasses import replace

import aiohttp

from knowdo.core.calls import Json, Reply, Request
from knowdo.core.errors import InputError, KnowdoError, Stopped, one_line
from knowdo.models.adapt import first_adapter
from knowdo.models.endpoint import NAME_A_KEY, Endpoint, login_of, secrets_in
from knowdo.models.limits import SHORTEN, Overflow, ToolsRefused, overflow, tools_refused
from knowdo.models.prompt_check import PromptCheck
from knowdo.models.secrets import hiding, redactor
from knowdo.models.session import UNREACHED, as_written, cause, session
from knowdo.models.settings import HttpSettings, OllamaSettings, ServerSettings
from knowdo.wire import chat
from knowdo.wire.common import Params, obj, present
from knowdo.wire.failures import Failure, read
from knowdo.wire.logprobs import answer_probabilities

DEFAULT_MAX_TOKENS = 1024
MAX_REPLY_BYTES = 32_000_000
LONGEST_WAIT = 120.0
_CONTENT = ("messages", "input", "system", "tools")


class HttpModel:
    def __init__(
        self, at: Endpoint, name: str, settings: ServerSettings, overflow_mend: str = SHORTEN
    ) -> None:
        """`overflow_mend` tells the user what to do about a prompt that is too long."""
        self._at, self._name, self._settings, self._overflow_mend = at, name, settings, overflow_mend
        self.identity: Json = {"base-url": self._at.shown}
        self._adapter = first_adapter("openai" if at.wire is chat.FORMAT else "", at.host)
        self._prompts = None if at.is_hosted or at.direct else PromptCheck(self.attempt)
        self._url = as_written(self._at.url)
        self._headers = {"content-type": "application/json", **self._at.wire.headers(self._at.key)}
        if login := login_of(self._at.url):
            self._headers["authorization"] = login
        self._session: aiohttp.ClientSession | None = None
        self._without_keys, in_url = redactor(), hiding(secrets_in(self._at.url))
        self._redact: Callable[[str], str] = lambda text: in_url(self._without_keys(text))
        self._paused_until = 0.0
        self._reached = False
        self._served = self._rejected = 0
        self._fatal: KnowdoError | None = None
        self._halted = asyncio.Event()

    def check(self, request: Request) -> None:
        """Only the server knows its limits."""

    async def complete(self, request: Request) -> Reply:
        try:
            reply = await self.attempt(request)
            if self._prompts:
                await self._prompts.verify(request, reply)
            return reply
        except (Overflow, ToolsRefused):
            raise  # the run may ask again in another form
        except KnowdoError as error:
            self._fatal = self._fatal or error
            self._halted.set()
            raise

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def attempt(self, request: Request) -> Reply:
        """As `complete`, but a fatal failure is this call's alone."""
        settings = self._settings
        params = Params(
            request.max_tokens or DEFAULT_MAX_TOKENS,
            request.temperature or settings.temperature,
            settings.reasoning_effort,
            request.seed % 2**31 if settings.send_seed else None,
            isinstance(settings, HttpSettings) and settings.stream,
            settings.thinking,
        )
        wanted = self._at.wire.build(self._name, request, params)
        if isinstance(settings, OllamaSettings):
            wanted["options"] |= present(num_ctx=settings.context, num_thread=settings.threads)
        for name, value in settings.extra.items():
            wanted[name] = obj(wanted.get(name)) | value if isinstance(value, dict) else value
        failures, not_before, served = 0, 0.0, self._served
        while True:
            await self._wait(not_before)
            body, notes = self._adapter.apply(wanted)
            result = await self._post(body)
            sent = {name: value for name, value in body.items() if name not in _CONTENT}
            if isinstance(result, Reply):
                self._served += 1
                return self._finished(replace(result, sent=sent, notes=notes), request)
            if self._adapter.learn(body, result):
                continue
            if (result.wait or 0) > LONGEST_WAIT and result.kind in ("rate", "transient"):
                raise Stopped(f"The provider asks for a wait of {result.wait:,.0f} s ({result}).")
            if result.kind == "rate" and self._served > served:
                failures = 0  # others are getting through, so this call is only waiting its turn
            served = self._served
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
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._halted.wait(), left)
        if self._fatal:
            raise self._fatal

    async def _post(self, body: Json) -> Reply | Failure:
        self._session = self._session or session(
            self._at.url, aiohttp.ClientTimeout(sock_connect=10), self._at.direct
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
        except UNREACHED as error:
            return Failure("transient", 0, self._redact(cause(error)), param="connect")
        except TimeoutError:
            return Failure("transient", 0, f"no reply in {self._settings.timeout:g} s; see --set timeout=N")
        except aiohttp.ClientError as error:  # its text may quote the URL's query
            return Failure("transient", 0, f"the reply broke off ({type(error).__name__})")
        # A query's value may be an ordinary word, so it is hidden only in errors.
        hide = self._redact if reply.status >= 300 else self._without_keys
        return read(self._at.wire, reply.status, reply.headers, hide(data.decode(errors="replace")), body)

    def _finished(self, reply: Reply, request: Request) -> Reply:
        stop = self._settings.stop
        if stop and stop in reply.text:
            finish = "stop" if reply.finish == "length" else reply.finish
            reply = replace(reply, text=reply.text.partition(stop)[0], finish=finish)
        if request.want_probabilities and request.answers:
            reply = replace(reply, probabilities=answer_probabilities(reply.raw, request.answers))
        return reply

    def _give_up(self, failure: Failure) -> Reply:
        """End the run if the failure would meet every call; otherwise it is this call's outcome."""
        at = self._at
        if failure.kind == "transient" and failure.param == "connect":
            raise Stopped(f"Cannot reach {at.shown} ({failure}). Start the server, or correct --base-url.")
        if failure.kind == "money":
            raise Stopped(f"The provider's quota or credit is spent ({failure}).")
        if failure.kind == "rate":
            raise Stopped(f"The rate limit did not lift ({failure}). Try --set concurrency=1.")
        if failure.kind == "overflow":
            raise overflow(one_line(failure.message, 160), self._overflow_mend)
        if failure.kind == "tools":
            raise tools_refused(one_line(failure, 160))
        if failure.kind == "auth":
            mend = f"Check {at.key_name}" if at.key else NAME_A_KEY
            raise InputError(f"{at.shown} refused access ({failure}). {mend}.")
        if failure.kind == "missing" and isinstance(self._settings, OllamaSettings):
            raise InputError(
                f"{at.shown} has no model {self._name!r} ({failure}). Run: ollama pull {self._name}"
            )
        if failure.kind == "missing":
            raise InputError(
                f"{at.shown} does not serve {self._name!r} ({failure}). "
                "Check the model's name and --base-url, which usually ends in /v1."
            )
        if failure.kind == "request" and failure.param == "reasoning_effort" and "tools" in failure.message:
            raise InputError(
                f"This model takes tools only through the Responses API. Use responses:{self._name}."
            )
        self._rejected += failure.kind == "request"
        if not self._served and self._rejected > self._settings.concurrency + 1:
            raise InputError(
                f"{at.shown} rejects every request ({failure}). Mend that on the server or in the settings."
            )
        if failure.kind == "generation":
            return Reply(detail=str(failure))  # the server threw away a malformed tool call: an invalid reply
        return Reply(finish="refused" if failure.kind == "policy" else "error", detail=str(failure))
