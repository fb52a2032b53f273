"""The model calls that are made for one request, and what they cost."""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from knowdo.core.agent import Situation
from knowdo.core.model import GenerateConfig, ModelOutput, Request
from knowdo.core.types import Json
from knowdo.guard.allowance import read_body
from knowdo.guard.exchange import (
    GuardError,
    HttpRequest,
    HttpResponse,
    Upstream,
    error_response,
    is_request_error,
    read_reply,
)
from knowdo.guard.request import GuardRequest
from knowdo.guard.state.decision_log import DecisionRow
from knowdo.guard.worker import SecondModels
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.providers import sse
from knowdo.providers.common import MalformedReply, obj
from knowdo.providers.dialects.base import sum_usage
from knowdo.providers.dialects.requests import is_signature_error, without_thinking

_LONG = 100_000  # bytes, which take some milliseconds to read
_TOOL_CALL = re.compile(rb'"(?:tool_calls|function_call|custom_tool_call|tool_use)"')
_UNCHECKED = "The upstream's reply was broken, so the guard could not check its tool calls."


@dataclass(frozen=True, eq=False)
class UpstreamCall:
    """A finished call to a model."""

    reply: ModelOutput
    response: HttpResponse | None = None
    """The response as it came, if the call was the agent's and not a remedy's own."""
    unchanged: bool = False
    """It was the client's request as the client sent it."""
    second_model: bool = False
    """It went to a remedy's second model."""
    lost: bool = False
    """It was given up on, and may have been paid for."""
    rejected: bool = False
    """The upstream refused a call of the agent's for what was in it."""


class UpstreamCalls:
    """Makes the calls for one request, and keeps count of them."""

    def __init__(
        self,
        request: GuardRequest,
        upstream: Upstream,
        second_models: SecondModels,
        timeout: float,
        edits_prompts: bool,
    ) -> None:
        self._request, self._upstream, self._second_models = request, upstream, second_models
        self._timeout = timeout
        self._edits_prompts = edits_prompts
        """An earlier turn may have had text added to it that the client's history lacks."""
        self.calls: list[UpstreamCall] = []
        self.started = 0
        """Calls begun, finished or not."""
        self.reusable: UpstreamCall | None = None
        """An unchanged call that is already made, and that stands in for the next such call."""

    def is_unchanged(self, situation: Situation) -> bool:
        """Whether a situation asks for exactly what the client did."""
        own = self._request.situation
        same = situation.messages == own.messages and situation.tools == own.tools
        return (
            same
            and situation.config.must_call == own.config.must_call
            and situation.config.temperature is None
        )

    async def send(self, situation: Situation) -> HttpResponse:
        """Make the agent's call, and return its response unread. A failure to connect is a response too."""
        request, http = self._request, self._request.http
        if not self.is_unchanged(situation):
            changed = Request(
                situation.messages,
                tools=situation.tools,
                config=GenerateConfig(
                    must_call=situation.config.must_call, temperature=situation.config.temperature
                ),
            )
            http = http.with_body(
                json.dumps(request.dialect.rewrite_request(request.body, request.view, changed)).encode()
            )
        elif self.started:
            http = http.with_body(http.body)
        response = await self._send(http, situation)
        if not self._edits_prompts or response.status != 400 or not isinstance(response.body, bytes):
            return response
        # Thinking that was signed after such text is refused without it, and the turn can do without.
        if not is_signature_error(response.body) or not (bare := without_thinking(json.loads(http.body))):
            return response
        self.calls.append(UpstreamCall(ModelOutput(finish="error")))
        return await self._send(http.with_body(json.dumps(bare).encode()), situation)

    async def _send(self, http: HttpRequest, situation: Situation) -> HttpResponse:
        self.started += 1
        try:
            return await self._upstream.send(http, situation.choice, situation.reason_first)
        except GuardError as error:
            return error_response(http.path, error)

    async def ask_agent(self, situation: Situation) -> UpstreamCall:
        """Make the agent's call, and read its whole reply."""
        if (reusable := self.reusable) and self.is_unchanged(situation):
            self.reusable = None
            return reusable
        try:
            response = await read_body(await self.send(situation), MAX_REPLY_BYTES, strict=True)
        except GuardError as failure:
            response = error_response(self._request.http.path, failure)
        call = await self.finish(response, self.is_unchanged(situation))
        if call.rejected and (milder := _without_refused(situation, self._request.situation, response)):
            self.calls[self.calls.index(call)] = UpstreamCall(call.reply)
            return await self.ask_agent(milder)
        if self._hides_calls(call):
            error = GuardError(502, "upstream_broke", _UNCHECKED)
            response, at = error_response(self._request.http.path, error), self.calls.index(call)
            reply = ModelOutput(finish="error", usage=call.reply.usage)
            call = self.calls[at] = replace(call, reply=reply, response=response, lost=True)
        return call

    def _hides_calls(self, call: UpstreamCall) -> bool:
        """Whether a response may hold tool calls that its parsed reply lacks, so that no remedy sees them."""
        response = call.response
        checked = any(layer.remedy.guard.edits_calls for layer in self._request.layers)
        if not (checked and response and response.status < 300 and isinstance(response.body, bytes)):
            return False
        if call.reply.finish != "error":
            events = sse.events(response.body.decode(errors="replace"))
            with suppress(MalformedReply):
                return self._request.dialect.hides_calls(call.reply, events)
        return bool(_TOOL_CALL.search(response.body))

    async def finish(self, response: HttpResponse, unchanged: bool) -> UpstreamCall:
        """Parse a whole response, and add it to `calls`."""
        reading = partial(read_reply, self._request.dialect, response, self._request.body)
        long = isinstance(response.body, bytes) and len(response.body) > _LONG
        reply, _ = await asyncio.to_thread(reading) if long else reading()
        lost = reply.finish == "error" and (response.status < 300 or response.status == 504)
        rejected = is_request_error(self._request.dialect, response)
        self.calls.append(call := UpstreamCall(reply, response, unchanged, lost=lost, rejected=rejected))
        return call

    async def ask_own(self, remedy: str, own: Request) -> UpstreamCall:
        """Make a remedy's own call, to its second model or else to the upstream."""
        request, second_model, lost = self._request, remedy in self._second_models, False
        own = own.with_config(max_tokens=own.config.max_tokens or request.max_tokens)
        self.started += 1
        try:
            async with asyncio.timeout(self._timeout):
                if second_model:
                    reply = await self._second_models.ask(remedy, own)
                else:
                    reply = await self._upstream.ask(request.http, request.model, own)
        except TimeoutError:
            reply, lost = ModelOutput(finish="error", detail=f"no reply in {self._timeout:g} s"), True
        except GuardError as error:
            reply = ModelOutput(finish="error", detail=str(error))
        self.calls.append(call := UpstreamCall(reply, second_model=second_model, lost=lost))
        return call

    def outage(self) -> UpstreamCall | None:
        """A call that met an upstream error which the client's own request would have met too."""
        for at, call in enumerate(self.calls):
            response = call.response or call.reply.raw
            if not isinstance(response, HttpResponse) or is_request_error(self._request.dialect, response):
                continue
            if response.status in (401, 402, 404, 429) or response.status >= 500:
                self.calls[at] = replace(call, response=response)
                return self.calls[at]
        return None

    def added_usage(self, delivered: UpstreamCall | None) -> Json:
        """The usage of all calls but the delivered one, in the client's protocol.

        The upstream's own figures are used where there are any, since they may hold more, such as cost.
        """
        total: Json = {}
        for call in self.calls:
            if call is not delivered and call.reply.usage:
                raw = {} if call.second_model else obj(obj(call.reply.raw).get("usage"))
                total = sum_usage(total, raw or self._request.dialect.usage(call.reply.usage))
        return total

    def record_cost(self, row: DecisionRow, delivered: UpstreamCall | None) -> None:
        """Put the cost in a row. A refused call costs no tokens, and unreported usage is unknown."""
        paid = [call for call in self.calls if call.reply.finish != "error" or call.lost]
        added = [call for call in paid if call is not delivered]
        row.calls, row.added_calls = self.started, max(self.started - 1, 0)
        known = len(self.calls) == self.started or not row.added_calls
        row.added_input_tokens, row.added_output_tokens = _tokens(added) if known else (None, None)
        reported = known and delivered and delivered.reply.usage
        row.input_tokens, row.output_tokens = _tokens(paid) if reported else (None, None)


def _without_refused(situation: Situation, own: Situation, response: HttpResponse) -> Situation | None:
    """The situation without a parameter that a remedy set and the server refused, as in an audit."""
    said = response.body if isinstance(response.body, bytes) else b""
    if situation.config.must_call and not own.config.must_call and b"tool_choice" in said:
        return situation.with_config(must_call=False)
    if situation.config.temperature is not None and b"temperature" in said:
        return situation.with_config(temperature=None)
    return None


def _tokens(calls: list[UpstreamCall]) -> tuple[int, int] | tuple[None, None]:
    usages = [call.reply.usage for call in calls if call.reply.usage]
    if len(usages) < len(calls):
        return None, None
    return sum(usage.input for usage in usages), sum(usage.output for usage in usages)
