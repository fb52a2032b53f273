"""Routing a request under /v1, and seeing it through: to the remedies, the client and the decision log."""

import re
import sqlite3
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from knowdo.core.errors import InputError
from knowdo.core.settings import Settings, validated
from knowdo.core.types import Json
from knowdo.guard.calls import UpstreamCall, UpstreamCalls
from knowdo.guard.exchange import (
    GuardError,
    HttpRequest,
    HttpResponse,
    Stream,
    add_usage_to_frames,
    as_json,
    dialect_of,
    edit_response,
    error_response,
    is_request_error,
    may_decide,
    read_reply,
)
from knowdo.guard.metrics import OTHER_ROUTE
from knowdo.guard.pipeline import REJECTED, UNWRITTEN, GuardDecision, Pipeline, RemedyFailed, Unguardable
from knowdo.guard.recorder import Recorder
from knowdo.guard.request import GuardRequest, json_object, read_request
from knowdo.guard.state.decision_log import not_stored
from knowdo.guard.worker import Worker
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.providers.dialects.base import Dialect, ReplyEdit, comparable
from knowdo.providers.sse import FrameSplitter

ID_HEADER = "x-knowdo-decision-id"
FEEDBACK = "/v1/feedback"
_MAX_FEEDBACK_BYTES = 10_000
# No dot segment and no escape of one or of a slash, so that a path can neither leave the upstream's
# /v1 nor reach a guarded route under another spelling.
_PATH = re.compile(r"/v1(?:/(?!\.\.?(?:/|$))(?:[\w.~:@,=+-]|%(?:3A|40|20))+)+", re.A | re.I)
_MODEL_PATH = re.compile(r"/v1/models/(?!.*(?:\.|%2E){2})[\w.~:@/%+-]+", re.A | re.I)
_NO_ROUTE = (
    "No such route. An OpenAI client's base URL ends in /v1, and an Anthropic client's just before that. "
    f"Feedback goes to {FEEDBACK}."
)


async def handle(http: HttpRequest, worker: Worker) -> HttpResponse:
    """Answer a request under /v1. The proxy and the in-process guard both enter here."""
    try:
        return await _route(http, worker)
    except GuardError as error:
        worker.count("refusals", error.code)
        return error_response(http.path, error)


async def _route(http: HttpRequest, worker: Worker) -> HttpResponse:
    path, posted = http.path, http.method == "POST"
    if path == FEEDBACK:
        if not posted:
            raise GuardError(405, "method_not_allowed", f"{FEEDBACK} takes POST.", (("allow", "POST"),))
        return _take_feedback(http, worker)
    known = _PATH.fullmatch(path) or (not posted and _MODEL_PATH.fullmatch(path))
    dialect = dialect_of(path) if posted else None
    if (
        not known
        or not path.startswith("/v1/")
        or path.startswith("/v1/v1/")
        or (posted and not dialect and dialect_of(path.casefold()))
    ):
        raise GuardError(404, "not_found", _NO_ROUTE)
    if dialect:
        return await RequestHandler(read_request(http, dialect, worker.setup), worker).run()
    if worker.setup.layers and may_decide(http):
        worker.log_once(f"Remedies could not act on a request: {OTHER_ROUTE}.")
        worker.count("unguarded", OTHER_ROUTE)
        worker.flush()
        if worker.setup.refuses:
            raise _unguardable_error(OTHER_ROUTE)
    return await worker.upstream.send(http)


class RequestHandler:
    """Answers one request to a model, and decides what the client gets if a remedy fails."""

    def __init__(self, request: GuardRequest, worker: Worker) -> None:
        self._request, self._worker, self._started = request, worker, time.monotonic()
        setup, self._rng = worker.setup, worker.rng()
        traffic = worker.traffic(request.episode, self._rng)
        self._recorder = Recorder(request, traffic, worker)
        self._row = self._recorder.row
        edits_prompts = bool(setup.layers) and traffic != "shadow"
        self._calls = UpstreamCalls(
            request, worker.upstream, worker.second_models, setup.settings.remedy_timeout, edits_prompts
        )
        self._fails_closed = setup.settings.fail == "closed" and traffic == "guarded"
        self._ended = False

    async def run(self) -> HttpResponse:
        """The response for the client, with the id of its row in the decision log."""
        request = self._request
        try:
            if request.skipped and request.unguardable:
                self._cannot_guard(request.skipped)
            guarded = self._row.traffic == "guarded"
            response = await (self._guarded(request) if guarded else self._unguarded())
        except GuardError as error:
            self._recorder.note_error(error.status)
            self._end(None)
            response = error_response(request.http.path, error)
        except BaseException as error:
            self._row.outcome = "error" if isinstance(error, Exception) else "cancelled"
            self._end(None)
            raise
        if response.status >= 500 and not self._row.failure:
            self._worker.warn(f"A request ended in HTTP {response.status}. Check the upstream.")
        kept = (header for header in response.headers if header[0] != ID_HEADER)
        return replace(response, headers=(*kept, (ID_HEADER, self._row.id)))

    async def _guarded(self, request: GuardRequest) -> HttpResponse:
        if not request.layers:
            return await self._unguarded()
        pipeline = Pipeline(request, self._calls, self._worker, self._rng, self._row.traffic)
        try:
            return await self._carry_out(pipeline, await pipeline.run())
        except RemedyFailed as failure:
            self._recorder.note_failure(str(failure))
            self._recorder.note_calls(pipeline.rejected_reply, None)
            self._warn(str(failure))
            # To fail open now could send the very reply that a remedy has stopped.
            if self._fails_closed or pipeline.rejected_reply:
                return self._refuse(failure)
            return await self._fail_open(request, failure.remedy)
        except Unguardable as why:
            self._recorder.note_calls(pipeline.rejected_reply, None)
            self._cannot_guard(str(why))
            if pipeline.rejected_reply:
                return self._refuse(RemedyFailed(str(why)))
            return await self._fail_open(request, pipeline.responsible_for_request())

    async def _unguarded(self) -> HttpResponse:
        if call := self._unchanged_call():
            return self._deliver_unedited(call)
        return await self._pass_on(await self._calls.send(self._request.situation), unchanged=True)

    async def _carry_out(self, pipeline: Pipeline, result: GuardDecision) -> HttpResponse:
        self._recorder.note_remedies(result)
        remedy = pipeline.responsible_for(result.decision)
        if cause := self._row.failure:
            if self._fails_closed:
                raise RemedyFailed(cause, self._calls.outage())
            self._warn(cause)  # the remedy has already fallen back on its own
        if situation := result.deferred:
            response, unchanged = await self._calls.send(situation), self._calls.is_unchanged(situation)
            if not unchanged and is_request_error(self._request.dialect, response):
                cause = f"{pipeline.responsible_for_request()}: {REJECTED}"
                raise RemedyFailed(cause, await self._calls.finish(response, unchanged))
            return await self._pass_on(response, unchanged)
        assert result.call
        try:
            response = self._response_of(result.call, result.edit)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise RemedyFailed(f"{remedy}: {UNWRITTEN}") from None
        if pipeline.rejected_reply and result.edit:  # servers vary, so check what the client will read
            written = read_reply(self._request.dialect, response)[0].tool_calls
            if comparable(written) != comparable(result.tool_calls):
                raise RemedyFailed(f"{remedy}: {UNWRITTEN}")
        self._recorder.note_delivery(result)
        self._recorder.note_calls(pipeline.rejected_reply, result)
        return self._deliver(response, result.call)

    async def _fail_open(self, request: GuardRequest, failed: str) -> HttpResponse:
        """Serve the request without the remedies. Those that always run still do, but for the failed one."""
        layers = tuple(one for one in request.layers if one.remedy.always_runs and one.remedy.name != failed)
        if len(layers) == len(request.layers):
            return await self._unguarded()
        self._calls.reusable = self._unchanged_call()
        return await self._guarded(replace(request, layers=layers))

    def _refuse(self, failure: RemedyFailed) -> HttpResponse:
        if failure.upstream_error:
            return self._deliver_unedited(failure.upstream_error)
        why = "The guard fails closed" if self._fails_closed else "The agent's reply was stopped"
        raise GuardError(
            503, "remedy_failed", f"{why}, and a remedy failed. {self._recorder.redact(str(failure))}"
        )

    def _cannot_guard(self, why: str) -> None:
        self._row.skipped = why
        if self._worker.setup.refuses:
            self._worker.count("refusals", (error := _unguardable_error(why)).code)
            raise error

    def _unchanged_call(self) -> UpstreamCall | None:
        return next((call for call in self._calls.calls if call.unchanged), None)

    async def _pass_on(self, response: HttpResponse, unchanged: bool) -> HttpResponse:
        """Pass on a reply that no remedy reads, as it comes."""
        self._row.changed, self._row.status = not unchanged, response.status
        if isinstance(stream := response.body, bytes):
            return self._deliver_unedited(await self._calls.finish(response, unchanged))
        if not self._recorder.write(last=False) and self._fails_closed:
            await stream.close()
            raise _unrecorded_error()
        usage, on_close = self._calls.added_usage(None), partial(self._end_stream, response, unchanged)
        return replace(response, body=_relay(stream, self._request.dialect, usage, on_close))

    async def _end_stream(self, response: HttpResponse, unchanged: bool, data: bytes, ended: bool) -> None:
        """A client may hang up after the last event, so only the stream itself tells whether it was whole."""
        call = await self._calls.finish(replace(response, body=data), unchanged)
        self._recorder.note_reply(call.reply)
        if call.reply.finish == "error" and not ended:
            self._row.outcome = "cancelled"
        self._end(call)

    def _deliver_unedited(self, call: UpstreamCall) -> HttpResponse:
        self._recorder.note_reply(call.reply)
        if call.unchanged and call.rejected:  # the request was at fault before any remedy touched it
            self._row.failure = None
        return self._deliver(self._response_of(call, None), call)

    def _response_of(self, call: UpstreamCall, edit: ReplyEdit | None) -> HttpResponse:
        assert call.response
        usage = self._calls.added_usage(call) if call.reply.usage else {}
        return edit_response(self._request.dialect, call.response, edit, usage)

    def _deliver(self, response: HttpResponse, call: UpstreamCall) -> HttpResponse:
        self._row.status = response.status
        if not self._end(call) and self._fails_closed:
            raise _unrecorded_error()
        return response

    def _end(self, delivered: UpstreamCall | None) -> bool:
        """Complete the row, and start the remedies if they run in shadow. Returns whether it was written."""
        if self._ended:
            return False
        row, self._ended = self._row, True
        row.seconds = time.monotonic() - self._started
        self._calls.record_cost(row, delivered)
        answered = row.outcome not in ("error", "cancelled")
        if row.traffic == "shadow" and self._request.layers and delivered and answered:
            if self._worker.in_background(partial(self._run_in_shadow, delivered)):
                return self._recorder.write(last=False)
            row.skipped = "too many requests were in shadow"
        return self._recorder.write(last=True)

    async def _run_in_shadow(self, delivered: UpstreamCall) -> None:
        """Record what the remedies would have done, reusing the reply that the client got."""
        row, calls = self._row, self._calls
        calls.reusable = delivered
        pipeline = Pipeline(self._request, calls, self._worker, self._rng, row.traffic)
        try:
            result = await pipeline.run()
            self._recorder.note_remedies(result)
            self._recorder.note_calls(pipeline.rejected_reply, result)
            if result.deferred:  # a changed prompt alone is not worth another call
                row.changed = not calls.is_unchanged(result.deferred)
                row.would = None if row.changed else row.sent
            else:
                row.changed = bool(result.edit) or result.call is not delivered
                row.would = result.decision.action
        except RemedyFailed as failure:
            row.failure = str(failure)
        except Unguardable as why:
            row.skipped = str(why)
        finally:
            calls.record_cost(row, delivered)
            self._recorder.write(last=True)

    def _warn(self, cause: str) -> None:
        self._worker.warn(
            f"A remedy failed {self._worker.setup.settings.fail}. {self._recorder.redact(cause)}"
        )


def _relay(
    stream: Stream, dialect: Dialect, usage: Json, on_close: Callable[[bytes, bool], Awaitable[None]]
) -> Stream:
    """Pass a stream on with usage added. `on_close` gets what the upstream sent, and whether it ended."""
    copy, ended, closed = bytearray(), False, False

    async def chunks() -> AsyncGenerator[bytes, None]:
        nonlocal ended
        frames = FrameSplitter()
        try:
            async for chunk in stream.chunks:
                if len(copy) <= MAX_REPLY_BYTES:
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


def _unguardable_error(why: str) -> GuardError:
    """This is not a 503, since the same request would be refused again."""
    return GuardError(422, "unguardable", f"The guard fails closed, and cannot guard this request: {why}.")


def _unrecorded_error() -> GuardError:
    return GuardError(503, "trail_failed", "The guard fails closed, and cannot write its decision log.")


class Feedback(Settings):
    """The body of a request to /v1/feedback."""

    decision_id: str = Field(pattern=r"^[ -~]{1,200}$", validation_alias=AliasChoices("decision_id", "id"))
    reward: float | None = Field(None, ge=-1e9, le=1e9)
    needs_tool: bool | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.reward is None and self.needs_tool is None:
            raise ValueError("give a reward, or needs_tool to correct a gate")
        return self


def _take_feedback(http: HttpRequest, worker: Worker) -> HttpResponse:
    if len(http.body) > _MAX_FEEDBACK_BYTES:
        raise GuardError(413, "body_too_large", f"Feedback is at most {_MAX_FEEDBACK_BYTES:,} bytes.")
    try:
        given = validated(Feedback, json_object(http.body), "Feedback")
    except InputError as error:
        raise GuardError(400, "invalid_feedback", str(error)) from None
    try:
        worker.decision_log.feedback(given.decision_id, given.reward, given.needs_tool)
    except sqlite3.Error as error:
        worker.write_failed(error)
        raise not_stored() from None
    if given.needs_tool is not None and not worker.setup.settings.keep_text:
        worker.log_once("Corrections can train a gate only if their requests are kept. Set keep_text=true.")
    return as_json(200, {"decision_id": given.decision_id, "recorded": True})
