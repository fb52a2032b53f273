"""The calls that are made for one request, and what they cost."""

import asyncio
import json
from dataclasses import dataclass, replace
from functools import partial

from knowdo.core.agent import Situation
from knowdo.core.model import GenerateConfig, ModelOutput, Request
from knowdo.core.types import Json
from knowdo.guard.case import Case
from knowdo.guard.exchange import HttpResponse, Incoming, Refusal, Upstream, whole
from knowdo.guard.models import SecondModels
from knowdo.guard.routes import blames_request, read, refused
from knowdo.guard.state.store import Entry
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.providers.common import obj
from knowdo.providers.dialects.base import is_stale, summed, unsigned

_LONG = 100_000  # bytes, which take some milliseconds to read


@dataclass(frozen=True, eq=False)
class Made:
    """A finished call."""

    reply: ModelOutput
    answer: HttpResponse | None = None
    """As it came, for a call of the agent's."""
    plain: bool = False
    """It was the client's request, unchanged."""
    foreign: bool = False
    """A second model took it."""
    lost: bool = False
    """It was given up on, and may have been paid for."""
    rejected: bool = False
    """The upstream refused a call of the agent's for what was in it."""


class Calls:
    def __init__(
        self, case: Case, upstream: Upstream, seconds: SecondModels, timeout: float, steers: bool
    ) -> None:
        """If the guard `steers`, an earlier turn may have had text added that the client's history lacks."""
        self._steers = steers
        self._case, self._upstream, self._seconds, self._timeout = case, upstream, seconds, timeout
        self.made: list[Made] = []
        self.sent = 0
        """Calls begun, finished or not."""
        self.spare: Made | None = None
        """A plain call that is already made, and stands in for the next."""

    def is_plain(self, situation: Situation) -> bool:
        own = self._case.situation
        same = situation.messages == own.messages and situation.tools == own.tools
        return (
            same
            and situation.config.must_call == own.config.must_call
            and situation.config.temperature is None
        )

    async def send(self, situation: Situation) -> HttpResponse:
        """The agent's call, not yet read. If the upstream cannot be reached, that is the answer."""
        case, incoming = self._case, self._case.incoming
        if not self.is_plain(situation):
            request = Request(
                situation.messages,
                tools=situation.tools,
                config=GenerateConfig(
                    must_call=situation.config.must_call, temperature=situation.config.temperature
                ),
            )
            incoming = incoming.again(
                json.dumps(case.dialect.rewritten(case.body, case.view, request)).encode()
            )
        elif self.sent:
            incoming = incoming.again(incoming.body)
        answer = await self._sent(incoming, situation)
        if not self._steers or answer.status != 400 or not isinstance(answer.body, bytes):
            return answer
        # Thinking that was signed after such text is refused without it, and the turn can do without.
        if not is_stale(answer.body) or not (bare := unsigned(json.loads(incoming.body))):
            return answer
        self.made.append(Made(ModelOutput(finish="error")))
        return await self._sent(incoming.again(json.dumps(bare).encode()), situation)

    async def _sent(self, incoming: Incoming, situation: Situation) -> HttpResponse:
        self.sent += 1
        try:
            return await self._upstream.send(incoming, situation.choice, situation.reason_first)
        except Refusal as refusal:
            return refused(incoming.path, refusal)

    async def agent(self, situation: Situation) -> Made:
        if (spare := self.spare) and self.is_plain(situation):
            self.spare = None
            return spare
        try:
            answer = await whole(await self.send(situation), MAX_REPLY_BYTES, or_refuse=True)
        except Refusal as refusal:
            answer = refused(self._case.incoming.path, refusal)
        made = await self.finished(answer, self.is_plain(situation))
        if made.rejected and (milder := _without_refused(situation, self._case.situation, answer)):
            self.made[self.made.index(made)] = Made(made.reply)
            return await self.agent(milder)
        return made

    async def finished(self, answer: HttpResponse, plain: bool) -> Made:
        reading = partial(read, self._case.dialect, answer, self._case.body)
        long = isinstance(answer.body, bytes) and len(answer.body) > _LONG
        reply, _ = await asyncio.to_thread(reading) if long else reading()
        lost = reply.finish == "error" and (answer.status < 300 or answer.status == 504)
        rejected = blames_request(self._case.dialect, answer)
        self.made.append(made := Made(reply, answer, plain, lost=lost, rejected=rejected))
        return made

    async def own(self, remedy: str, request: Request) -> Made:
        case, foreign, lost = self._case, remedy in self._seconds, False
        request = request.with_config(max_tokens=request.config.max_tokens or case.room)
        self.sent += 1
        try:
            async with asyncio.timeout(self._timeout):
                if foreign:
                    reply = await self._seconds.ask(remedy, request)
                else:
                    reply = await self._upstream.ask(case.incoming, case.model, request)
        except TimeoutError:
            reply, lost = ModelOutput(finish="error", detail=f"no reply in {self._timeout:g} s"), True
        except Refusal as refusal:
            reply = ModelOutput(finish="error", detail=str(refusal))
        self.made.append(made := Made(reply, foreign=foreign, lost=lost))
        return made

    def outage(self) -> Made | None:
        """An error of the upstream's that the client's own request would have met too."""
        for at, made in enumerate(self.made):
            answer = made.answer or made.reply.raw
            if not isinstance(answer, HttpResponse) or blames_request(self._case.dialect, answer):
                continue
            if answer.status in (401, 402, 404, 429) or answer.status >= 500:
                self.made[at] = replace(made, answer=answer)
                return self.made[at]
        return None

    def usage_besides(self, delivered: Made | None) -> Json:
        """In the client's protocol. The upstream's own figures may hold more than ours, such as cost."""
        total: Json = {}
        for made in self.made:
            if made is not delivered and made.reply.usage:
                raw = {} if made.foreign else obj(obj(made.reply.raw).get("usage"))
                total = summed(total, raw or self._case.dialect.usage(made.reply.usage))
        return total

    def bill(self, entry: Entry, delivered: Made | None) -> None:
        """A call that the server refused costs no tokens. What any other cost without saying is unknown."""
        paid = [made for made in self.made if made.reply.finish != "error" or made.lost]
        added = [made for made in paid if made is not delivered]
        entry.calls, entry.added_calls = self.sent, max(self.sent - 1, 0)
        known = len(self.made) == self.sent or not entry.added_calls
        entry.added_input_tokens, entry.added_output_tokens = _tokens(added) if known else (None, None)
        told = known and delivered and delivered.reply.usage
        entry.input_tokens, entry.output_tokens = _tokens(paid) if told else (None, None)


def _without_refused(situation: Situation, own: Situation, answer: HttpResponse) -> Situation | None:
    """As in an audit, a remedy does without a parameter of its own that the server will not take."""
    said = answer.body if isinstance(answer.body, bytes) else b""
    if situation.config.must_call and not own.config.must_call and b"tool_choice" in said:
        return situation.with_config(must_call=False)
    if situation.config.temperature is not None and b"temperature" in said:
        return situation.with_config(temperature=None)
    return None


def _tokens(calls: list[Made]) -> tuple[int, int] | tuple[None, None]:
    usages = [made.reply.usage for made in calls if made.reply.usage]
    if len(usages) < len(calls):
        return None, None
    return sum(usage.input for usage in usages), sum(usage.output for usage in usages)
