"""The calls that are made for one request, and what they cost."""

import asyncio
import json
from dataclasses import dataclass, replace

from knowdo.core.agent import Situation
from knowdo.core.calls import Json, Reply, Request
from knowdo.guard.case import Case
from knowdo.guard.entry import Entry
from knowdo.guard.exchange import Answer, Refusal, Upstream, whole
from knowdo.guard.models import SecondModels
from knowdo.guard.replies import read, refused
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.wire.common import obj
from knowdo.wire.dialects.usage import summed


@dataclass(frozen=True, eq=False)
class Made:
    """A finished call."""

    reply: Reply
    answer: Answer | None = None
    """As it came, for a call of the agent's."""
    plain: bool = False
    """It was the client's request, unchanged."""
    foreign: bool = False
    """A second model took it."""


class Calls:
    def __init__(self, case: Case, upstream: Upstream, seconds: SecondModels, timeout: float) -> None:
        self._case, self._upstream, self._seconds, self._timeout = case, upstream, seconds, timeout
        self.made: list[Made] = []
        self.sent = 0
        """Calls begun, finished or not."""
        self.spare: Made | None = None
        """A plain call that is already made, and stands in for the next."""

    def is_plain(self, situation: Situation) -> bool:
        own = self._case.situation
        same = situation.messages == own.messages and situation.tools == own.tools
        return same and not situation.must_call and situation.temperature is None

    async def send(self, situation: Situation) -> Answer:
        """The agent's call, not yet read. If the upstream cannot be reached, that is the answer."""
        case, incoming = self._case, self._case.incoming
        if not self.is_plain(situation):
            request = Request(
                situation.messages,
                situation.tools,
                must_call=situation.must_call,
                temperature=situation.temperature,
            )
            incoming = incoming.again(
                json.dumps(case.dialect.rewritten(case.body, case.view, request)).encode()
            )
        elif self.sent:
            incoming = incoming.again(incoming.body)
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
        return self.finished(answer, self.is_plain(situation))

    def finished(self, answer: Answer, plain: bool) -> Made:
        self.made.append(made := Made(read(self._case.dialect, answer)[0], answer, plain))
        return made

    async def own(self, remedy: str, request: Request) -> Made:
        case, foreign = self._case, remedy in self._seconds
        self.sent += 1
        try:
            async with asyncio.timeout(self._timeout):
                if foreign:
                    reply = await self._seconds.ask(remedy, request)
                else:
                    reply = await self._upstream.ask(case.incoming, case.model, request)
        except TimeoutError:
            reply = Reply(finish="error", detail=f"no reply in {self._timeout:g} s")
        except Refusal as refusal:
            reply = Reply(finish="error", detail=str(refusal))
        self.made.append(made := Made(reply, foreign=foreign))
        return made

    def outage(self) -> Made | None:
        """An error of the upstream's that the client's own request would have met too."""
        for at, made in enumerate(self.made):
            answer = made.answer or made.reply.raw
            if isinstance(answer, Answer) and (answer.status in (401, 402, 404, 429) or answer.status >= 500):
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
        paid = [made for made in self.made if made.reply.usage or made.reply.finish != "error"]
        added = [made for made in paid if made is not delivered]
        entry.calls, entry.added_calls = self.sent, sum(made is not delivered for made in self.made)
        entry.added_input_tokens, entry.added_output_tokens = _tokens(added)
        if delivered and delivered.reply.usage:
            entry.input_tokens, entry.output_tokens = _tokens(paid)


def _tokens(calls: list[Made]) -> tuple[int, int] | tuple[None, None]:
    usages = [made.reply.usage for made in calls if made.reply.usage]
    if len(usages) < len(calls):
        return None, None
    return sum(usage.input for usage in usages), sum(usage.output for usage in usages)
