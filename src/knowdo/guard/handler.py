"""Seeing one request to a model through: to the remedies, the rules, the client and the decision log."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from functools import partial

from knowdo.core.types import Json
from knowdo.guard.allowance import charge_reply
from knowdo.guard.calls import UpstreamCall, UpstreamCalls
from knowdo.guard.exchange import (
    GuardError,
    HttpResponse,
    Stream,
    add_usage_to_frames,
    edit_response,
    error_response,
)
from knowdo.guard.recorder import Recorder
from knowdo.guard.remedy_runner import Answer, RemedyRunner
from knowdo.guard.request import GuardRequest
from knowdo.guard.rules.chains import Chain
from knowdo.guard.rules.enforcer import Enforcer
from knowdo.guard.rules.held_stream import HeldStream
from knowdo.guard.worker import Worker
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.providers.dialects.base import Dialect
from knowdo.providers.sse import FrameSplitter

ID_HEADER = "x-knowdo-decision-id"


class RequestHandler:
    """Answers one request to a model. The rules check the answer last, so that nothing can undo them."""

    def __init__(self, request: GuardRequest, worker: Worker) -> None:
        self._worker, self._started = worker, time.monotonic()
        setup, rng = worker.setup, worker.rng()
        chain = Chain(request, worker.chains, setup) if setup.enforcement else None
        self._request = request = chain.request if chain else request
        traffic = worker.traffic(request.episode, rng)
        span = worker.tracing.start(request.http)
        self._recorder = Recorder(request, traffic, worker, span)
        self._row = self._recorder.row
        edits_prompts = bool(setup.layers or setup.enforcement) and traffic != "shadow"
        self._calls = UpstreamCalls(
            replace(request, http=span.http) if span else request,
            worker.upstream,
            worker.second_models,
            setup.settings.remedy_timeout,
            edits_prompts,
        )
        self._runner = RemedyRunner(worker, self._calls, self._recorder, rng)
        self._enforcer = chain and Enforcer(chain, worker, self._calls, self._recorder, self._runner, rng)
        self._in_shadow = traffic == "shadow" and bool(request.layers)
        self._unchecked: Answer | None = None
        """An answer that rules which change nothing are to check once the client has it."""
        self._ended = False

    async def run(self) -> HttpResponse:
        """The response for the client, with the id of its row in the decision log."""
        try:
            response = await self._respond()
        except GuardError as error:
            self._fail(error)
            response = error_response(self._request.http.path, error)
        except BaseException as error:
            self._row.outcome = "error" if isinstance(error, Exception) else "cancelled"
            self._end(None)
            raise
        if response.status >= 500 and not self._row.failure:
            self._worker.warn(f"A request ended in HTTP {response.status}. Check the upstream.")
        kept = (header for header in response.headers if header[0] != ID_HEADER)
        return replace(response, headers=(*kept, (ID_HEADER, self._row.id)))

    async def _respond(self) -> HttpResponse:
        request, enforcer = self._request, self._enforcer
        if request.skipped and request.unguardable:
            self._runner.cannot_guard(request.skipped)
        if enforcer:
            enforcer.admit()
        answer = await self._runner.answer(request)
        if enforcer and enforcer.enforces:
            return await self._enforce(enforcer, answer)
        if answer.call:
            await self._only_watch(answer)
            return self._deliver(answer, self._added_usage(answer))
        stream = answer.response.body
        assert isinstance(stream, Stream)
        await self._begin(stream)
        usage, on_close = self._calls.added_usage(None), partial(self._end_stream, answer)
        return replace(answer.response, body=_relay(stream, request.dialect, usage, on_close))

    async def _enforce(self, enforcer: Enforcer, answer: Answer) -> HttpResponse:
        if isinstance(stream := answer.response.body, Stream):
            held = HeldStream(stream, self._request, enforcer.watched_names, self._calls.added_usage(None))
            if not enforcer.holds_text and (opening := await held.read_text()):
                await self._begin(stream)
                chunks = self._stream_enforced(enforcer, answer, held, opening)
                return replace(answer.response, body=Stream(chunks, partial(self._abandon, stream)))
            answer = await self._runner.finish(
                replace(answer.response, body=await held.read_all()), answer.unchanged
            )
        usage = self._added_usage(answer)
        final = await enforcer.review(answer)
        enforcer.remember(final)
        return self._deliver(final, usage if final is answer else self._added_usage(final))

    async def _stream_enforced(
        self, enforcer: Enforcer, answer: Answer, held: HeldStream, text: bytes
    ) -> AsyncGenerator[bytes, None]:
        """Pass text on as it comes. Then send the rest as it came, or continue with what the rules left."""
        try:
            while text:
                yield text
                text = await held.read_text()
            whole = replace(answer.response, body=await held.read_all())
            first = await self._runner.finish(whole, answer.unchanged)
            if (final := await enforcer.review(first, held.unsent)) is first:
                rest = held.release()
            else:
                rest, final = held.continue_with(first, final, self._added_usage(final))
            enforcer.remember(final)
            self._close(final)
        except GuardError as error:
            self._fail(error)
            yield held.error_event(error)
            raise
        except Exception:
            self._row.outcome = "error"
            self._end(None)
            raise
        yield rest

    async def _abandon(self, stream: Stream) -> None:
        """Release a held stream. If its row has not ended, the client hung up first."""
        try:
            await stream.close()
        finally:
            if not self._ended:
                self._row.outcome = "cancelled"
                self._end(None)

    async def _only_watch(self, answer: Answer) -> None:
        """Have rules that change nothing check an answer. No client waits for a judge."""
        if enforcer := self._enforcer:
            enforcer.remember(answer)
            if self._in_shadow or enforcer.has_judge:
                self._unchecked = answer
            else:
                await enforcer.watch(answer)

    async def _begin(self, stream: Stream) -> None:
        """Write the row of a stream, before its id goes out."""
        if not self._recorder.write(last=False) and self._runner.fails_closed:
            await stream.close()
            raise _unrecorded_error()

    async def _end_stream(self, answer: Answer, data: bytes, ended: bool) -> None:
        """A client may hang up after the last event, so only the stream itself tells whether it was whole."""
        whole = await self._runner.finish(replace(answer.response, body=data), answer.unchanged)
        if whole.call and whole.call.reply.finish == "error" and not ended:
            self._row.outcome = "cancelled"
        try:
            await self._only_watch(whole)
        finally:
            self._end(whole.call)

    def _added_usage(self, answer: Answer) -> Json:
        return self._calls.added_usage(answer.call) if answer.call and answer.call.reply.usage else {}

    def _deliver(self, answer: Answer, usage: Json) -> HttpResponse:
        response = edit_response(self._request.dialect, answer.response, None, usage)
        self._close(answer)
        return response

    def _close(self, answer: Answer) -> None:
        self._row.status = answer.response.status
        if not self._end(answer.call) and self._runner.fails_closed:
            raise _unrecorded_error()

    def _fail(self, error: GuardError) -> None:
        self._recorder.note_error(error.status)
        self._end(None)

    def _end(self, delivered: UpstreamCall | None) -> bool:
        """Complete the row, and start whatever only watches the reply. Returns whether it was written."""
        if self._ended:
            return False
        row, self._ended = self._row, True
        row.seconds = time.monotonic() - self._started
        self._calls.record_cost(row, delivered)
        answered = row.outcome not in ("error", "cancelled")
        if (self._in_shadow or self._unchecked) and delivered and answered:
            if self._worker.in_background(partial(self._watch_later, delivered)):
                return self._recorder.write(last=False)
            row.skipped = "too many requests were in shadow"
        return self._recorder.write(last=True)

    async def _watch_later(self, delivered: UpstreamCall) -> None:
        try:
            if self._in_shadow:
                await self._runner.run_in_shadow(self._request, delivered)
            if self._enforcer and self._unchecked:
                await self._enforcer.watch(self._unchecked)
        finally:
            self._calls.record_cost(self._row, delivered)
            self._recorder.write(last=True)


def _relay(
    stream: Stream, dialect: Dialect, usage: Json, on_close: Callable[[bytes, bool], Awaitable[None]]
) -> Stream:
    """Pass a stream on with usage added. `on_close` gets what the upstream sent, and whether it ended."""
    copy, ended, closed = bytearray(), False, False

    async def chunks() -> AsyncGenerator[bytes, None]:
        nonlocal ended
        frames, has_room = FrameSplitter(), True
        try:
            async for chunk in stream.chunks:
                if has_room := has_room and len(copy) <= MAX_REPLY_BYTES and charge_reply(len(chunk)):
                    copy.extend(chunk)
                yield add_usage_to_frames(dialect, frames.feed(chunk), usage) if usage else chunk
        except GuardError:
            ended = True
            raise
        ended = True
        if rest := frames.rest():
            yield add_usage_to_frames(dialect, [rest], usage)

    async def release() -> None:
        nonlocal closed
        if not closed:
            closed = True
            try:
                await stream.close()
            finally:
                await on_close(bytes(copy), ended)

    return Stream(chunks(), release)


def _unrecorded_error() -> GuardError:
    why = "The guard fails closed, and cannot write its decision log."
    return GuardError(503, "trail_failed", why, (("retry-after", "1"),))
