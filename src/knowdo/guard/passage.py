"""One request's way through the guard: to the upstream, back to the client, and into the trail."""

import time
from dataclasses import replace
from functools import partial

from knowdo.guard.calls import Calls, Made
from knowdo.guard.case import Case
from knowdo.guard.coverage import Unguardable, turned_away
from knowdo.guard.exchange import Answer, Refusal
from knowdo.guard.parts import Parts
from knowdo.guard.record import Record
from knowdo.guard.relay import relayed
from knowdo.guard.replies import amended, blames_request, refused
from knowdo.guard.ruling import REJECTED, UNWRITTEN, RemedyFailed, Ruler, Ruling
from knowdo.guard.shadow import rehearse
from knowdo.wire.dialects.base import Change

ID_HEADER = "x-knowdo-decision-id"


class Passage:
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

    async def run(self) -> Answer:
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

    async def _guarded(self) -> Answer:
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

    async def _unguarded(self) -> Answer:
        if made := next((made for made in self._calls.made if made.plain), None):
            return self._as_it_came(made)
        return await self._passed(await self._calls.send(self._case.situation), plain=True)

    async def _carried_out(self, ruling: Ruling) -> Answer:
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

    async def _failed(self, failure: RemedyFailed) -> Answer:
        self._record.set_aside(cause := str(failure))
        self._warn(cause)
        if not self._closed:
            return await self._unguarded()
        if failure.error:
            return self._as_it_came(failure.error)
        raise Refusal(
            503, "remedy_failed", f"The guard fails closed, and a remedy failed. {self._record.redact(cause)}"
        )

    async def _passed(self, answer: Answer, plain: bool) -> Answer:
        """A reply that no remedy reads goes on as it comes."""
        self._entry.changed, self._entry.status = not plain, answer.status
        if isinstance(stream := answer.body, bytes):
            return self._as_it_came(await self._calls.finished(answer, plain))
        if not self._record.write(last=False) and self._closed:
            await stream.close()
            raise _unrecorded()
        usage, finish = self._calls.usage_besides(None), partial(self._streamed, answer, plain)
        return replace(answer, body=relayed(stream, self._case.dialect, usage, finish))

    async def _streamed(self, answer: Answer, plain: bool, data: bytes, ended: bool) -> None:
        """A client may hang up after the last event, so only the stream tells whether it was whole."""
        made = await self._calls.finished(replace(answer, body=data), plain)
        self._record.replied(made.reply)
        if made.reply.finish == "error" and not ended:
            self._entry.outcome = "cancelled"
        self._end(made)

    def _as_it_came(self, made: Made) -> Answer:
        self._record.replied(made.reply)
        if made.plain and made.rejected:  # the request was at fault before any remedy touched it
            self._entry.failure = None
        return self._delivered(self._amended(made, None), made)

    def _amended(self, made: Made, change: Change | None) -> Answer:
        assert made.answer
        usage = self._calls.usage_besides(made) if made.reply.usage else {}
        return amended(self._case.dialect, made.answer, change, usage)

    def _delivered(self, answer: Answer, made: Made) -> Answer:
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
