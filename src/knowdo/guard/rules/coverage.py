"""Closes every way round the rules: requests and routes that they cannot check, and stored replies."""

import re
from collections.abc import Callable
from contextlib import suppress

from knowdo.core.model import ModelOutput
from knowdo.guard.allowance import read_body
from knowdo.guard.exchange import GuardError, HttpRequest, HttpResponse, may_decide
from knowdo.guard.metrics import OTHER_ROUTE
from knowdo.guard.request import GuardRequest
from knowdo.guard.rules.chains import begin_edit, end_edit, stored_link
from knowdo.guard.worker import Worker
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.providers import sse
from knowdo.providers.common import MalformedReply
from knowdo.providers.dialects.base import AUDIO, SEVERAL_CHOICES, Dialect, comparable
from knowdo.rules.enforcement import governs_text
from knowdo.rules.rule_set import RuleSet

# These have one purpose, which their type names. Any other, such as an MCP server, may run any tool.
_BUILT_IN_TOOL = re.compile(
    "web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation"
    "|local_shell|shell|apply_patch|computer"
)
_CALL = re.compile(
    rb'(?<!\\)"(?:response\.)?(?:tool_calls?|function_call|custom_tool_call|tool_use|input_json)'
    rb'(?!s?"\s*:\s*(?:null|\[\s*\]))|\x00'
)
_DONE = re.compile(rb"^data: ?\[DONE\]", re.M)
_STORED = re.compile(r"/(?:responses|conversations|completions|threads|messages|batches)(?:/|$)", re.I)
_STORED_ID = re.compile(r"/(?:responses|conversations)/([^/]+)(/.+)?$")


def refusal(why: str) -> GuardError:
    """The error for a request that the rules cannot check."""
    return GuardError(422, "unguardable", f"The guard cannot check this request against its rules: {why}.")


def unwritten_error() -> GuardError:
    """The error for a reply that was stopped, and that could not be rewritten."""
    return GuardError(503, "remedy_failed", "A rule stopped the agent's reply, which could not be rewritten.")


def why_uncheckable(request: GuardRequest, rules: RuleSet) -> str | None:
    """Why a call that breaks a rule could run or reach the client unseen. The reasons are fixed words."""
    view, enforced = request.view, [rule for rule in rules.rules if rule.on_violation != "log"]
    reads_text = any(map(governs_text, enforced))
    is_harmless = {AUDIO: not reads_text, SEVERAL_CHOICES: not (reads_text or view.tools)}
    if view.unread_reason and not is_harmless.get(view.unread_reason):
        return view.unread_reason
    for kind in view.unread_tools:
        known = _BUILT_IN_TOOL.match(kind)
        if not known or any(
            any(tool.startswith(known[0]) for tool in rule.tools) or (rule.is_about_calls and not rule.tools)
            for rule in enforced
        ):
            return "a rule may govern a tool whose calls the guard cannot stop, such as an MCP server's"
    return None


def hides_calls(dialect: Dialect, data: bytes, reply: ModelOutput, is_watched: Callable[[str], bool]) -> bool:
    """Whether a client could find a call in a response that is not among its parsed reply's."""
    text = data.decode(errors="replace")
    if not sse.is_stream(text):
        return dialect.hides_calls(reply, ())
    if (done := _DONE.search(data)) and _CALL.search(data, done.end()):
        return True
    with suppress(MalformedReply):
        events, known = list(sse.events(text)), comparable(reply.tool_calls)
        names = {call.name for call in reply.tool_calls}
        return dialect.hides_calls(reply, events) or any(
            comparable([call])[0] not in known if call.parsed() else call.name not in names
            for call in dialect.stream.call_readings(events)
            if is_watched(call.name)
        )
    return True


def is_only_an_error(dialect: Dialect, unsent: bytes, reply: ModelOutput, reads_text: bool) -> bool:
    """Whether what is left of a failed reply holds no call, and no text that has yet to be checked."""
    frames = sse.FrameSplitter().feed(unsent + b"\n\n")
    has_text = any(map(dialect.stream.text_in, filter(None, map(sse.payload_of, frames))))
    return not (_CALL.search(unsent) or reply.tool_calls or has_text or (reads_text and reply.text))


def refuse_unchecked_route(http: HttpRequest, worker: Worker) -> None:
    """Refuse a request on another route that may make a model act, unless the rules change nothing."""
    acts = may_decide(http) and not http.path.endswith("/responses/compact")
    if worker.setup.enforces and (acts or http.method in ("PUT", "PATCH")):
        worker.count("unguarded", OTHER_ROUTE)
        raise refusal(OTHER_ROUTE)


async def send_screened(http: HttpRequest, worker: Worker) -> HttpResponse:
    """Follow changes to stored conversations, and withhold a stored reply that the rules have not passed."""
    setup = worker.setup
    edited = begin_edit(http, worker.chains, setup.enforces)
    response = await worker.upstream.send(http)
    if edited and 400 <= response.status < 500:
        end_edit(http, edited, None, worker.chains)
    if 300 <= response.status < 400 and setup.enforces and _STORED.search(http.path):
        await read_body(response, MAX_REPLY_BYTES, strict=True)
        raise refusal("the upstream redirects it")
    is_followed = _STORED.search(http.path) if setup.enforces else "/conversations" in http.path
    if response.status >= 300 or not is_followed:
        return response
    response = await read_body(response, MAX_REPLY_BYTES, strict=True)
    assert isinstance(response.body, bytes) and setup.rules
    if edited:
        end_edit(http, edited, response.body, worker.chains)
    if not setup.enforces or not (http.method == "GET" or http.path.endswith(("/cancel", "/compact"))):
        return response
    found = _STORED_ID.search(http.path)
    link = stored_link(found[1], worker.chains) if found else None
    is_listing = bool(found and found[2])
    if link and not (link.follows_change if is_listing else link.is_changed):
        return response
    holds_text = http.method == "GET" and (is_listing or "/conversations/" not in http.path)
    if _CALL.search(response.body) or (holds_text and any(map(governs_text, setup.rules.rules))):
        raise refusal("the provider's stored copy may hold a reply that was stopped, or never checked")
    return response
