"""One request's way through the guard: to the upstream, back to the client, and into the decision log."""

import sqlite3
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial

from knowdo.core.agent import Decision, RemedyAction
from knowdo.core.model import ModelOutput
from knowdo.core.types import Json
from knowdo.guard.calls import Calls, Made
from knowdo.guard.case import Case, attempted, strayed
from knowdo.guard.coverage import SET_ASIDE, Unguardable, turned_away
from knowdo.guard.decision import REJECTED, UNWRITTEN, GuardDecision, RemedyFailed, Ruler
from knowdo.guard.exchange import CREDENTIALS, HttpResponse, Refusal, Stream
from knowdo.guard.privacy import episode_name, is_wordless
from knowdo.guard.routes import amended, blames_request, refused, with_usage
from knowdo.guard.state.store import Entry, Traffic
from knowdo.guard.worker import Parts
from knowdo.models.agents import UNFINISHED, action_in
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.models.secrets import hiding
from knowdo.providers.dialects.base import Change, Dialect
from knowdo.providers.sse import Frames
from knowdo.remedies.prompts import last_words, request_of


def relayed(
    stream: Stream, dialect: Dialect, usage: Json, finish: Callable[[bytes, bool], Awaitable[None]]
) -> Stream:
    """On closing, `finish` is told what the upstream sent, and whether the upstream ended it."""
    copy, ended, closed = bytearray(), False, False

    async def chunks() -> AsyncGenerator[bytes, None]:
        nonlocal ended
        frames = Frames()
        try:
            async for chunk in stream.chunks:
                if len(copy) <= MAX_REPLY_BYTES:
                    copy.extend(chunk)
                yield with_usage(dialect, frames.feed(chunk), usage) if usage else chunk
        except Refusal:
            ended = True
            raise
        ended = True
        if rest := frames.rest():
            yield with_usage(dialect, [rest], usage)

    async def release() -> None:
        nonlocal closed
        if not closed:
            closed = True
            try:
                await stream.close()
            finally:
                await finish(bytes(copy), ended)

    return Stream(chunks(), release)


_NOT_OFFERED = "(not offered)"


class Record:
    def __init__(self, case: Case, traffic: Traffic, parts: Parts) -> None:
        self._case, self._parts, self._keeps_text = case, parts, parts.setup.settings.keep_text
        self.redact, self._first = _redactor(case, parts), True
        episode = case.episode if self._keeps_text else episode_name(case.episode, parts.salt)
        self.entry = entry = Entry(case.dialect.name, case.model, traffic, "other", episode or None)
        entry.stack, entry.holdout = (
            parts.setup.stack,
            0 if traffic == "shadow" else parts.setup.settings.holdout,
        )
        entry.skipped = case.skipped
        entry.after_call = bool(case.view.messages) and case.view.messages[-1]["role"] == "tool"
        if case.posed:
            entry.kind, entry.choice, entry.options = "choice", case.posed.name, case.posed.choice.options
            entry.context = parts.context(case.context) or None
        elif case.view.tools:
            entry.kind, entry.tools = "tools", case.view.tools
        elif case.view.messages:
            entry.kind = "question"
        if self._keeps_text:
            gated = entry.kind == "tools" and not entry.after_call  # a correction is of all that a gate read
            entry.asked = (request_of if gated else last_words)(case.situation) or None

    def decided(self, decision: Decision) -> None:
        entry = self.entry
        entry.chooser = decision.chooser
        entry.acts = tuple(
            {**self._facts(act), "remedy": act.remedy, "did": act.did} for act in decision.acts
        )
        for act in reversed(entry.acts):
            if "class" in act and "confidence" in act:
                entry.task_class, entry.confidence = act["class"], act["confidence"]
            elif isinstance(flawed := act.get("flawed"), int | float):
                entry.task_class, entry.confidence = (
                    "flawed" if flawed > 0.5 else "sound",
                    max(flawed, 1 - flawed),
                )
            if act.get("failed"):
                entry.failure = f"{act['remedy']}: a call of its own failed or could not be read"

    def _facts(self, act: RemedyAction) -> Json:
        """The tools that were used have a column of their own, which is known only once the reply is."""
        (remedy,) = (layer.remedy for layer in self._case.layers if layer.remedy.name == act.remedy)
        return {
            name: fact
            for name, fact in act.facts.items()
            if name != "used"
            and (self._keeps_text or name in remedy.plain_facts or is_wordless(fact, self.entry.options))
        }

    def set_aside(self, failure: str) -> None:
        """Whatever the remedies decided has not taken effect."""
        entry = self.entry
        entry.failure, entry.chooser = failure, None
        entry.acts = tuple({**act, "did": SET_ASIDE} for act in entry.acts)

    def replied(self, reply: ModelOutput) -> None:
        """As the agent wrote it."""
        entry, posed = self.entry, self._case.posed
        entry.outcome = UNFINISHED.get(reply.finish, "ok")
        entry.reply = (reply.text or None) if self._keeps_text else None
        entry.tools_called = tuple(self._tool_name(call.name) for call in reply.tool_calls)
        if posed and attempted(posed, reply):
            entry.proposed = entry.sent = action_in(reply, posed.choice)
            entry.outcome = "ok" if entry.sent else "invalid"
        elif posed and self._case.layers and strayed(posed, reply):
            entry.skipped = "the agent took an option outside choice.actions"

    def _tool_name(self, name: str) -> str:
        """A name that the model made up is its own text."""
        offered = any(tool["function"]["name"] == name for tool in self._case.view.tools)
        return name if offered or self._keeps_text else _NOT_OFFERED

    def applied(self, ruling: GuardDecision) -> None:
        assert ruling.made
        self.replied(ruling.made.reply)
        entry, decision, change = self.entry, ruling.decision, ruling.change
        entry.proposed, entry.sent, entry.propensity = decision.proposed, decision.action, decision.propensity
        entry.changed, entry.said = bool(change) or not ruling.made.plain, change.text if change else None
        if change and change.call:
            at, name, _ = change.call
            entry.tools_called = (*entry.tools_called[:at], name, *entry.tools_called[at + 1 :])

    def withheld(self, status: int) -> None:
        """The client got the guard's own error, and so no choice that a reward could be for."""
        entry = self.entry
        entry.status, entry.outcome, entry.sent, entry.chooser, entry.propensity = (
            status,
            "error",
            None,
            None,
            None,
        )

    def write(self, last: bool) -> bool:
        if self.entry.skipped:
            self._parts.mention(f"Remedies could not act on a request: {self.entry.skipped}.")
        first, self._first = self._first, False
        try:
            self._parts.trail.write(self.entry, self.redact, last, first)
        except sqlite3.Error as error:
            self._parts.trail_failed(error)
            return False
        return True


def _redactor(case: Case, parts: Parts) -> Callable[[str], str]:
    """It may wait with a row that could not be written, so it does not hold on to the request."""
    hide = hiding(_keys(case))
    return lambda text: hide(parts.redact(text))


def _keys(case: Case) -> Iterator[str]:
    return (value.rpartition(" ")[2] for name, value in case.incoming.headers if name in CREDENTIALS)


async def rehearse(ruler: Ruler, record: Record, delivered: Made) -> None:
    """The reply that went out stands in for the plain call. A changed prompt alone is worth no new one."""
    entry, calls = record.entry, ruler.calls
    calls.spare = delivered
    try:
        ruling = await ruler.rule()
        record.decided(ruling.decision)
        if ruling.deferred:
            entry.changed = not calls.is_plain(ruling.deferred)
            entry.would = None if entry.changed else entry.sent
        else:
            entry.changed, entry.would = (
                bool(ruling.change) or ruling.made is not delivered,
                ruling.decision.action,
            )
    except RemedyFailed as failure:
        entry.failure = str(failure)
    except Unguardable as why:
        entry.skipped = str(why)
    finally:
        calls.bill(entry, delivered)
        record.write(last=True)


ID_HEADER = "x-knowdo-decision-id"


class RequestHandler:
    def __init__(self, case: Case, parts: Parts) -> None:
        self._case, self._parts, self._started = case, parts, time.monotonic()
        setup, rng = parts.setup, parts.rng()
        traffic = parts.traffic(case.episode, rng)
        self._record = Record(case, traffic, parts)
        self._entry = self._record.entry
        steers = bool(setup.layers) and traffic != "shadow"
        self._calls = Calls(case, parts.upstream, parts.seconds, setup.settings.remedy_timeout, steers)
        self._ruler = Ruler(case, self._calls, parts, rng, traffic)
        self._closed = setup.settings.fail == "closed" and traffic == "guarded"
        self._ended = False

    async def run(self) -> HttpResponse:
        try:
            if self._case.skipped and self._case.unguardable:
                self._cannot_guard(self._case.skipped)
            guarded = self._case.layers and self._entry.traffic == "guarded"
            answer = await (self._guarded() if guarded else self._unguarded())
        except Refusal as refusal:
            self._record.withheld(refusal.status)
            self._end(None)
            answer = refused(self._case.incoming.path, refusal)
        except BaseException as error:
            self._entry.outcome = "error" if isinstance(error, Exception) else "cancelled"
            self._end(None)
            raise
        if answer.status >= 500 and not self._entry.failure:
            self._parts.warn(f"A request ended in HTTP {answer.status}. Check the upstream.")
        kept = (header for header in answer.headers if header[0] != ID_HEADER)
        return replace(answer, headers=(*kept, (ID_HEADER, self._entry.id)))

    async def _guarded(self) -> HttpResponse:
        try:
            return await self._carried_out(await self._ruler.rule())
        except RemedyFailed as failure:
            return await self._failed(failure)
        except Unguardable as why:
            self._cannot_guard(str(why))
            return await self._unguarded()

    def _cannot_guard(self, why: str) -> None:
        self._entry.skipped = why
        if self._parts.setup.refuses:
            self._parts.count("refusals", (refusal := turned_away(why)).code)
            raise refusal

    async def _unguarded(self) -> HttpResponse:
        if made := next((made for made in self._calls.made if made.plain), None):
            return self._as_it_came(made)
        return await self._passed(await self._calls.send(self._case.situation), plain=True)

    async def _carried_out(self, ruling: GuardDecision) -> HttpResponse:
        self._record.decided(ruling.decision)
        blamed = self._ruler.blamed(ruling.decision)
        if cause := self._entry.failure:
            if self._closed:
                raise RemedyFailed(cause, self._calls.outage())
            self._warn(cause)  # the remedy has already fallen back on its own
        if situation := ruling.deferred:
            answer, plain = await self._calls.send(situation), self._calls.is_plain(situation)
            if not plain and blames_request(self._case.dialect, answer):
                raise RemedyFailed(f"{blamed}: {REJECTED}", await self._calls.finished(answer, plain))
            return await self._passed(answer, plain)
        assert ruling.made
        try:
            answer = self._amended(ruling.made, ruling.change)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise RemedyFailed(f"{blamed}: {UNWRITTEN}") from None
        self._record.applied(ruling)
        return self._delivered(answer, ruling.made)

    async def _failed(self, failure: RemedyFailed) -> HttpResponse:
        self._record.set_aside(cause := str(failure))
        self._warn(cause)
        if not self._closed:
            return await self._unguarded()
        if failure.error:
            return self._as_it_came(failure.error)
        raise Refusal(
            503, "remedy_failed", f"The guard fails closed, and a remedy failed. {self._record.redact(cause)}"
        )

    async def _passed(self, answer: HttpResponse, plain: bool) -> HttpResponse:
        """A reply that no remedy reads goes on as it comes."""
        self._entry.changed, self._entry.status = not plain, answer.status
        if isinstance(stream := answer.body, bytes):
            return self._as_it_came(await self._calls.finished(answer, plain))
        if not self._record.write(last=False) and self._closed:
            await stream.close()
            raise _unrecorded()
        usage, finish = self._calls.usage_besides(None), partial(self._streamed, answer, plain)
        return replace(answer, body=relayed(stream, self._case.dialect, usage, finish))

    async def _streamed(self, answer: HttpResponse, plain: bool, data: bytes, ended: bool) -> None:
        """A client may hang up after the last event, so only the stream tells whether it was whole."""
        made = await self._calls.finished(replace(answer, body=data), plain)
        self._record.replied(made.reply)
        if made.reply.finish == "error" and not ended:
            self._entry.outcome = "cancelled"
        self._end(made)

    def _as_it_came(self, made: Made) -> HttpResponse:
        self._record.replied(made.reply)
        if made.plain and made.rejected:  # the request was at fault before any remedy touched it
            self._entry.failure = None
        return self._delivered(self._amended(made, None), made)

    def _amended(self, made: Made, change: Change | None) -> HttpResponse:
        assert made.answer
        usage = self._calls.usage_besides(made) if made.reply.usage else {}
        return amended(self._case.dialect, made.answer, change, usage)

    def _delivered(self, answer: HttpResponse, made: Made) -> HttpResponse:
        self._entry.status = answer.status
        if not self._end(made) and self._closed:
            raise _unrecorded()
        return answer

    def _end(self, delivered: Made | None) -> bool:
        """False if the row was not written."""
        if self._ended:
            return False
        entry, self._ended = self._entry, True
        entry.seconds = time.monotonic() - self._started
        self._calls.bill(entry, delivered)
        if (
            entry.traffic == "shadow"
            and self._case.layers
            and delivered
            and entry.outcome not in ("error", "cancelled")
        ):
            if self._parts.in_background(partial(rehearse, self._ruler, self._record, delivered)):
                return self._record.write(last=False)
            entry.skipped = "too many requests were in shadow"
        return self._record.write(last=True)

    def _warn(self, cause: str) -> None:
        self._parts.warn(f"A remedy failed {self._parts.setup.settings.fail}. {self._record.redact(cause)}")


def _unrecorded() -> Refusal:
    return Refusal(503, "trail_failed", "The guard fails closed, and cannot write its audit trail.")
