"""Getting one reply through the remedies other than the rules, and failing open or closed if one fails."""

from dataclasses import dataclass, replace

from knowdo.core.seeds import Rng
from knowdo.guard.calls import UpstreamCall, UpstreamCalls
from knowdo.guard.exchange import GuardError, HttpResponse, edit_response, is_request_error, read_reply
from knowdo.guard.pipeline import REJECTED, UNWRITTEN, GuardDecision, Pipeline, RemedyFailed, Unguardable
from knowdo.guard.recorder import Recorder
from knowdo.guard.request import GuardRequest
from knowdo.guard.worker import Worker
from knowdo.providers.dialects.base import comparable


@dataclass(frozen=True)
class Answer:
    """A response with the remedies' edits, and as yet without the usage of their calls."""

    response: HttpResponse
    call: UpstreamCall | None = None
    """The call that gave it. None while its body is a stream that no remedy has read."""
    unchanged: bool = True
    """That stream answers the request as the client sent it."""


class RemedyRunner:
    """Gets answers for one client, and notes in the request's row what the remedies did."""

    def __init__(self, worker: Worker, calls: UpstreamCalls, recorder: Recorder, rng: Rng) -> None:
        self._worker, self._calls, self._recorder, self._rng = worker, calls, recorder, rng
        self._row = recorder.row
        self.fails_closed = worker.setup.settings.fail == "closed" and self._row.traffic == "guarded"

    async def answer(self, request: GuardRequest) -> Answer:
        """The answer to the request's situation. Outside guarded traffic, no remedy has a part in it."""
        if not request.layers or self._row.traffic != "guarded":
            return await self._unguarded(request)
        pipeline = Pipeline(request, self._calls, self._worker, self._rng, self._row.traffic)
        try:
            return await self._carry_out(request, pipeline, await pipeline.run())
        except RemedyFailed as failure:
            self._recorder.note_failure(str(failure))
            self._recorder.note_calls(pipeline.rejected_reply, None)
            self._warn(str(failure))
            # To fail open now could send the very reply that a remedy has stopped.
            if self.fails_closed or pipeline.rejected_reply:
                return self._refuse(failure)
            return await self._fail_open(request, failure.remedy)
        except Unguardable as why:
            self._recorder.note_calls(pipeline.rejected_reply, None)
            self.cannot_guard(str(why))
            if pipeline.rejected_reply:
                return self._refuse(RemedyFailed(str(why)))
            return await self._fail_open(request, pipeline.responsible_for_request())

    async def finish(self, response: HttpResponse, unchanged: bool) -> Answer:
        """The answer in a response whose body has now been read."""
        return self._unedited(await self._calls.finish(response, unchanged))

    def cannot_guard(self, why: str) -> None:
        """Note why the remedies cannot act, and refuse the request if the guard fails closed."""
        self._row.skipped = why
        if self._worker.setup.refuses:
            self._worker.count("refusals", (error := unguardable_error(why)).code)
            raise error

    async def run_in_shadow(self, request: GuardRequest, delivered: UpstreamCall) -> None:
        """Record what the remedies would have done, reusing the reply that the client got."""
        row, calls = self._row, self._calls
        calls.reusable = delivered
        pipeline = Pipeline(request, calls, self._worker, self._rng, row.traffic)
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

    async def _unguarded(self, request: GuardRequest) -> Answer:
        unchanged = self._calls.is_unchanged(request.situation)
        if unchanged and (call := self._unchanged_call()):
            return self._unedited(call)
        return await self._unread(await self._calls.send(request.situation), unchanged)

    async def _carry_out(self, request: GuardRequest, pipeline: Pipeline, result: GuardDecision) -> Answer:
        self._recorder.note_remedies(result)
        remedy = pipeline.responsible_for(result.decision)
        if cause := self._row.failure:
            if self.fails_closed:
                raise RemedyFailed(cause, self._calls.outage())
            self._warn(cause)  # the remedy has already fallen back on its own
        if situation := result.deferred:
            response, unchanged = await self._calls.send(situation), self._calls.is_unchanged(situation)
            if not unchanged and is_request_error(request.dialect, response):
                cause = f"{pipeline.responsible_for_request()}: {REJECTED}"
                raise RemedyFailed(cause, await self._calls.finish(response, unchanged))
            return await self._unread(response, unchanged)
        assert result.call and result.call.response
        try:
            response = edit_response(request.dialect, result.call.response, result.edit, {})
        except (ValueError, LookupError, TypeError, RecursionError):
            raise RemedyFailed(f"{remedy}: {UNWRITTEN}") from None
        if pipeline.rejected_reply and result.edit:  # servers vary, so check what the client will read
            written = read_reply(request.dialect, response)[0].tool_calls
            if comparable(written) != comparable(result.tool_calls):
                raise RemedyFailed(f"{remedy}: {UNWRITTEN}")
        self._recorder.note_delivery(result)
        self._recorder.note_calls(pipeline.rejected_reply, result)
        return Answer(response, result.call)

    async def _fail_open(self, request: GuardRequest, failed: str) -> Answer:
        """Serve the request without the remedies. Those that always run still do, but for the failed one."""
        layers = tuple(one for one in request.layers if one.remedy.always_runs and one.remedy.name != failed)
        if len(layers) == len(request.layers):
            return await self._unguarded(request)
        self._calls.reusable = self._unchanged_call()
        return await self.answer(replace(request, layers=layers))

    def _refuse(self, failure: RemedyFailed) -> Answer:
        if failure.upstream_error:
            return self._unedited(failure.upstream_error)
        why = "The guard fails closed" if self.fails_closed else "The agent's reply was stopped"
        raise GuardError(
            503, "remedy_failed", f"{why}, and a remedy failed. {self._recorder.redact(str(failure))}"
        )

    def _unchanged_call(self) -> UpstreamCall | None:
        return next((call for call in self._calls.calls if call.unchanged), None)

    async def _unread(self, response: HttpResponse, unchanged: bool) -> Answer:
        self._row.changed, self._row.status = not unchanged, response.status
        if isinstance(response.body, bytes):
            return await self.finish(response, unchanged)
        return Answer(response, None, unchanged)

    def _unedited(self, call: UpstreamCall) -> Answer:
        assert call.response
        self._recorder.note_reply(call.reply)
        if call.unchanged and call.rejected:  # the request was at fault before any remedy touched it
            self._row.failure = None
        return Answer(call.response, call)

    def _warn(self, cause: str) -> None:
        self._worker.warn(
            f"A remedy failed {self._worker.setup.settings.fail}. {self._recorder.redact(cause)}"
        )


def unguardable_error(why: str) -> GuardError:
    """This is not a 503, since the same request would be refused again."""
    return GuardError(422, "unguardable", f"The guard fails closed, and cannot guard this request: {why}.")
