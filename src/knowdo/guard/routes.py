"""Routing a request under /v1: to a model through the guard, to the feedback store, or straight on."""

import logging
import re
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from knowdo.core.errors import InputError
from knowdo.core.settings import Settings, validated
from knowdo.guard.exchange import (
    GuardError,
    HttpRequest,
    HttpResponse,
    as_json,
    dialect_of,
    error_response,
    may_decide,
)
from knowdo.guard.handler import RequestHandler
from knowdo.guard.metrics import OTHER_ROUTE
from knowdo.guard.remedy_runner import unguardable_error
from knowdo.guard.request import json_object, read_request
from knowdo.guard.rules.coverage import refuse_unchecked_route, send_screened
from knowdo.guard.state.decision_log import not_stored
from knowdo.guard.state.store import STORE_ERRORS
from knowdo.guard.worker import Worker

FEEDBACK = "/v1/feedback"
MAX_FEEDBACK_BYTES = 10_000
# No dot segment and no escape of one or of a slash, so that a path can neither leave the upstream's
# /v1 nor reach a guarded route under another spelling.
_PATH = re.compile(r"/v1(?:/(?!\.\.?(?:/|$))(?:[\w.~:@,=+-]|%(?:3A|40|20))+)+", re.A | re.I)
_MODEL_PATH = re.compile(r"/v1/models/(?!.*(?:\.|%2E){2})[\w.~:@/%+-]+", re.A | re.I)
_NO_WEBSOCKET = "The guard takes no WebSocket. Send POST /v1/responses, with stream=true for its events."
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
    if any(name == "upgrade" and "websocket" in value.casefold() for name, value in http.headers):
        worker.log_once(f"A request was refused. {_NO_WEBSOCKET}", logging.WARNING)
        raise GuardError(422, "unguardable", _NO_WEBSOCKET)
    await worker.refresh_rules()
    if dialect:
        return await RequestHandler(read_request(http, dialect, worker.setup), worker).run()
    if worker.setup.enforcement:
        refuse_unchecked_route(http, worker)
    if (worker.setup.layers or worker.setup.enforcement) and may_decide(http):
        worker.log_once(f"Remedies could not act on a request: {OTHER_ROUTE}.")
        worker.count("unguarded", OTHER_ROUTE)
        worker.flush()
        if worker.setup.refuses:
            raise unguardable_error(OTHER_ROUTE)
    return await (send_screened(http, worker) if worker.setup.enforcement else worker.upstream.send(http))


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
    if len(http.body) > MAX_FEEDBACK_BYTES:
        raise GuardError(413, "body_too_large", f"Feedback is at most {MAX_FEEDBACK_BYTES:,} bytes.")
    try:
        given = validated(Feedback, json_object(http.body), "Feedback")
    except InputError as error:
        raise GuardError(400, "invalid_feedback", str(error)) from None
    try:
        worker.decision_log.feedback(given.decision_id, given.reward, given.needs_tool)
    except STORE_ERRORS as error:
        worker.write_failed(error)
        raise not_stored() from None
    if given.needs_tool is not None and not worker.setup.settings.keep_text:
        worker.log_once("Corrections can train a gate only if their requests are kept. Set keep_text=true.")
    return as_json(200, {"decision_id": given.decision_id, "recorded": True})
