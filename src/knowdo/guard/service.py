"""The routes under /v1, which the proxy and the library share."""

import re
import sqlite3
from typing import Self

from pydantic import AliasChoices, Field, model_validator

from knowdo.core.errors import InputError
from knowdo.core.settings import Settings, validated
from knowdo.guard.case import json_object, read_case
from knowdo.guard.coverage import OTHER_ROUTE, turned_away
from knowdo.guard.exchange import HttpResponse, Incoming, Refusal, as_json
from knowdo.guard.handler import RequestHandler
from knowdo.guard.routes import dialect_of, may_decide, refused
from knowdo.guard.state.decision_log import not_stored
from knowdo.guard.worker import Parts

LONGEST = 10_000
"""Bytes."""


class Feedback(Settings):
    decision_id: str = Field(pattern=r"^[ -~]{1,200}$", validation_alias=AliasChoices("decision_id", "id"))
    reward: float | None = Field(None, ge=-1e9, le=1e9)
    needs_tool: bool | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.reward is None and self.needs_tool is None:
            raise ValueError("give a reward, or needs_tool to correct a gate")
        return self


def read_feedback(data: bytes) -> Feedback:
    if len(data) > LONGEST:
        raise Refusal(413, "body_too_large", f"Feedback is at most {LONGEST:,} bytes.")
    try:
        return validated(Feedback, json_object(data), "Feedback")
    except InputError as error:
        raise Refusal(400, "invalid_feedback", str(error)) from None


FEEDBACK = "/v1/feedback"
# No dot segment and no escape of one or of a slash, so that a path can neither leave the upstream's
# /v1 nor reach a guarded route under another spelling.
_PATH = re.compile(r"/v1(?:/(?!\.\.?(?:/|$))(?:[\w.~:@,=+-]|%(?:3A|40|20))+)+", re.A | re.I)
_MODEL_PATH = re.compile(r"/v1/models/(?!.*(?:\.|%2E){2})[\w.~:@/%+-]+", re.A | re.I)
_LOST = (
    "No such route. An OpenAI client's base URL ends in /v1, and an Anthropic client's just before that. "
    f"Feedback goes to {FEEDBACK}."
)


async def handle(incoming: Incoming, parts: Parts) -> HttpResponse:
    try:
        return await _routed(incoming, parts)
    except Refusal as refusal:
        parts.count("refusals", refusal.code)
        return refused(incoming.path, refusal)


async def _routed(incoming: Incoming, parts: Parts) -> HttpResponse:
    path, posted = incoming.path, incoming.method == "POST"
    if path == FEEDBACK:
        if not posted:
            raise Refusal(405, "method_not_allowed", f"{FEEDBACK} takes POST.", (("allow", "POST"),))
        return _feedback(incoming, parts)
    known = _PATH.fullmatch(path) or (not posted and _MODEL_PATH.fullmatch(path))
    dialect = dialect_of(path) if posted else None
    if (
        not known
        or not path.startswith("/v1/")
        or path.startswith("/v1/v1/")
        or (posted and not dialect and dialect_of(path.casefold()))
    ):
        raise Refusal(404, "not_found", _LOST)
    if dialect:
        return await RequestHandler(read_case(incoming, dialect, parts.setup), parts).run()
    if parts.setup.layers and may_decide(incoming):
        parts.mention(f"Remedies could not act on a request: {OTHER_ROUTE}.")
        parts.count("unguarded", OTHER_ROUTE)
        parts.flush()
        if parts.setup.refuses:
            raise turned_away(OTHER_ROUTE)
    return await parts.upstream.send(incoming)


def _feedback(incoming: Incoming, parts: Parts) -> HttpResponse:
    given = read_feedback(incoming.body)
    try:
        parts.trail.feedback(given.decision_id, given.reward, given.needs_tool)
    except sqlite3.Error as error:
        parts.trail_failed(error)
        raise not_stored() from None
    if given.needs_tool is not None and not parts.setup.settings.keep_text:
        parts.mention("Corrections can train a gate only if their requests are kept. Set keep_text=true.")
    return as_json(200, {"decision_id": given.decision_id, "recorded": True})
