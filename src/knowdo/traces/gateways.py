"""Logs of gateways and proxies, which hold each request with its response: LiteLLM, Helicone and the like.

Each record is rewritten as a plain request and response, which `ChatFormat` reads. The requests of one
conversation repeat its history, and are joined after the last file.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from knowdo.core.types import Json
from knowdo.providers.common import drop_none, obj, objects
from knowdo.traces.accounting import Skipped
from knowdo.traces.bodies import is_response
from knowdo.traces.chats import ChatFormat
from knowdo.traces.episodes import Episode
from knowdo.traces.facts import facts_of
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.markup import mentions_call
from knowdo.traces.messages import ParsedMessage, is_conversation, is_message, unwrap
from knowdo.traces.responses import is_streamed, response_body
from knowdo.traces.steps import Fragment, Step
from knowdo.traces.values import as_list, as_name, as_number, decode_json, first_value

_REQUEST_KEY = re.compile(r"req(uest|$|_)|^(input|body|payload|kwargs)$", re.I)
_RESPONSE_KEY = re.compile(r"resp(onse|$|_)|output|completion|reply|chunks|^(res|body|payload|stream)$", re.I)
_WRAPPERS = ("body", "parsed_body", "json", "inputBodyJson", "outputBodyJson")
_IDS = ("request_id", "requestId", "req_id", "correlation_id", "id")
_CHAT_CALL = re.compile(r"^$|completion|responses$|messages$|generate_?content|pass_?through|realtime")
_REDACTED = "redacted-by-litellm"
_CUT = re.compile(r"\(litellm_truncated skipped |\.\.\. ?\(truncated \d+ chars\)|\.\.\.truncated by litellm")
_CUT_NOTE = (
    "LiteLLM shortened some long messages. A decision whose reply or result was shortened is not judged. "
    "To log them whole, raise MAX_STRING_LENGTH_PROMPT_IN_DB."
)

_Item = Episode | Step | Fragment | Skipped


@dataclass
class _Gateway(RecordFormat):
    """A format whose records can be rewritten for `ChatFormat`."""

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.columns, self.note, self.counts)

    def _call(self, record: LogRecord, plain: Json, name: str, id_: Any, failed: bool) -> Iterator[_Item]:
        """What a record holds, given the keys that make it a plain request and response."""
        for item in self._chat.read(record._replace(value=record.value | plain)):
            if isinstance(item, Step):
                item.format, item.span, item.failed = name, as_name(id_), failed
                item.reply = [] if failed and not any(one.calls for one in item.reply) else item.reply
            yield item


class LiteLLMFormat(_Gateway):
    """LiteLLM's standard logging payload, and the rows of its spend logs."""

    def matches(self, value: Json, around: Json) -> bool:
        if "call_type" in value:
            return "startTime" in value or "model_parameters" in value or "litellm_call_id" in value
        return "standard_logging_object" in value or ("spend" in value and "proxy_server_request" in value)

    def read(self, record: LogRecord) -> Iterator[_Item]:
        value = obj(decode_json(record.value.get("standard_logging_object"))) or record.value
        if not _CHAT_CALL.search(kind := as_name(value.get("call_type"))):
            yield Skipped(f"{kind} request")
            return
        metadata = obj(decode_json(value.get("metadata")))
        request = _litellm_request(value, metadata)
        own = obj(request.get("metadata")) | obj(metadata.get("spend_logs_metadata"))
        own |= obj(metadata.get("requester_metadata"))
        response = response_body(first_value(value, "response", "response_obj")) or {}
        plain = {"request": request, "response": response, "metadata": own | metadata | own}
        id_ = first_value(value, "litellm_call_id", "request_id", "id")
        failed = (value.get("status") or metadata.get("status")) == "failure"
        for item in self._call(record._replace(value=value), plain, "LiteLLM", id_, failed):
            if isinstance(item, Step):
                self._amend(item, own, response)
            yield item

    def _amend(self, step: Step, own: Json, response: Any) -> None:
        if not self.columns.get("episode"):
            # Where the client names no session, LiteLLM makes one up for each request.
            named = facts_of({"metadata": own}, {}).session if own.keys() - {"trace_id"} else ""
            step.facts.session, step.loose_session = named or step.facts.session, not named
        if any(message.text == _REDACTED for message in step.prompt[-1:] + step.reply):
            step.prompt, step.reply, step.system = [], [], []
        elif obj(response).get("text") == _REDACTED:
            step.reply = []
        if sum(map(_mark_cut, step.prompt + step.reply)):
            self.note(_CUT_NOTE)


def _litellm_request(value: Json, metadata: Json) -> Json:
    """The request's body. Spend logs keep it apart, and leave their `messages` empty."""
    sent = obj(_unwrapped(value.get("proxy_server_request") or metadata.get("proxy_server_request")))
    if _is_request(sent):
        return sent
    messages = decode_json(value.get("messages"))
    body = obj(decode_json(first_value(value, "model_parameters", "optional_params")))
    if any(message.get("role") == "system" for message in objects(messages)[:1]):
        body = {name: inner for name, inner in body.items() if name != "system"}
    return body | (messages if _is_request(messages) else {"messages": messages or None})


def _mark_cut(message: ParsedMessage) -> bool:
    """Flag a reply or a result that LiteLLM shortened. Returns whether it shortened any of the message."""
    cut = _is_cut(message.text) or any(_is_cut(call.arguments) for call in message.calls)
    message.partial |= cut and message.role == "assistant"
    for at, result in enumerate(message.results):
        if _is_cut(result.text):
            message.results[at], cut = result._replace(partial=True), True
    return cut


def _is_cut(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_cut, value.values()))
    return isinstance(value, str) and "truncated" in value and bool(_CUT.search(value))


class HeliconeFormat(_Gateway):
    """Helicone's requests, as its API and its export tool give them."""

    def matches(self, value: Json, around: Json) -> bool:
        return "request_created_at" in value and ("response_status" in value or "request_body" in value)

    def read(self, record: LogRecord) -> Iterator[_Item]:
        value = record.value
        stored = obj(decode_json(value.get("signed_body_content")))
        request = obj(decode_json(stored.get("request") or value.get("request_body")))
        response = response_body(stored.get("response") or value.get("response_body"))
        if kind := _other_endpoint(response) or as_name(request.get("_type")):
            yield Skipped(f"{kind} request")
            return
        properties = obj(decode_json(first_value(value, "request_properties", "properties")))
        scores = obj(decode_json(value.get("scores")))
        metadata = {name.lower().removeprefix("helicone-"): inner for name, inner in properties.items()}
        metadata |= {name: obj(score).get("value", score) for name, score in scores.items()}
        # A body that was not exported leaves a notice in its place.
        said = is_response(response) or mentions_call(response)
        plain = {"request": request, "response": response if said else {}, "metadata": metadata}
        plain |= drop_none(timestamp=value["request_created_at"], model=value.get("request_model"))
        status = as_number(value.get("response_status")) or 200
        failed = status >= 400 or (status < 0 and not said)
        yield from self._call(record, plain, "Helicone", value.get("request_id"), failed)


class RequestFormat(_Gateway):
    """Requests and responses that `ChatFormat` would not read as they are.

    They stand under keys of the log's own, or on separate lines with one id, or the response is a stream.
    """

    def matches(self, value: Json, around: Json) -> bool:
        return "custom_id" not in value and not self.columns.get("messages") and bool(_as_plain(value))

    def read(self, record: LogRecord) -> Iterator[_Item]:
        plain = _as_plain(record.value)
        if kind := _other_endpoint(plain.get("response")):
            yield Skipped(f"{kind} request")
        else:
            yield from self._chat.read(record._replace(value=record.value | plain))


@lru_cache(maxsize=256)
def _body_keys(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Those of a record's keys that may hold a request, and those that may hold a response."""
    return [*filter(_REQUEST_KEY.search, names)], [*filter(_RESPONSE_KEY.search, names)]


def _as_plain(record: Json) -> Json:
    """The keys that make a record a plain request and response. Empty if it is one, or cannot become one."""
    asking, answering = _body_keys(tuple(record))
    if not (asking or answering or "choices" in record):
        return {}
    if asking == ["request"] and is_response(own := record.get("response")) and not is_streamed(own):
        return {}
    asked, request = next(
        ((n, body) for n in asking if _is_request(body := _unwrapped(record[n]))), ("", None)
    )
    if request is None and is_response(record):  # a stored completion, with the list of its input beside it
        lists = (obj(inner).get("data") for inner in record.values())
        return next(({"request": {"messages": items}} for items in lists if is_conversation(items)), {})
    answered, response = next(((n, b) for n in answering if (b := _response(record[n]))), ("", None))
    plain = {"request": request} if request and asked != "request" else {}
    if response and (answered != "response" or is_streamed(_unwrapped(record[answered]))):
        plain["response"] = response
    elif _other_endpoint(response):
        return {"response": response}
    if request and response:
        return plain
    if response and is_conversation(messages := record.get("messages")):
        # Beside a finished transcript, a response repeats the last reply.
        return plain if obj(as_list(messages)[-1]).get("role") != "assistant" else {}
    if response and (record.keys() & {"input", "prompt", "history"} or not is_response(response)):
        return plain if is_streamed(_unwrapped(record[answered])) else {}
    id_ = as_name(first_value(record, *_IDS))
    is_half = response or (request and not any(record[name] for name in answering if name != asked))
    return plain | {"custom_id": id_} if id_ and is_half and asked != "input" else {}


def _unwrapped(value: Any) -> Any:
    """A body, out of any wrapper that also holds its headers."""
    body = decode_json(value)
    inner = first_value(body, *_WRAPPERS) if isinstance(body, dict) else None
    return body if inner is None else decode_json(inner)


def _is_request(body: Any) -> bool:
    """Whether it is a request to a model, and not the application's own data."""
    if not isinstance(body, dict) or is_response(body):
        return False
    prompt = first_value(body, "messages", "input", "contents")
    return bool(prompt) and ("model" in body or is_conversation(prompt))


def _response(value: Any) -> Any:
    """The body of a model's response, or None if the value is not one."""
    if not isinstance(value, dict | list | str):
        return None
    body = response_body(_unwrapped(value))
    is_reply = is_message(body) and unwrap(body).get("role") == "assistant"
    is_bedrock = is_message(obj(body).get("output"))
    return body if is_response(body) or is_reply or is_bedrock or _other_endpoint(body) else None


def _other_endpoint(response: Any) -> str:
    """The name of the endpoint that gave a response, if that is one where no agent decides anything."""
    body = obj(response)
    first = obj((as_list(body.get("data") or body.get("results")) or [None])[0])
    marks = {"embedding": "embedding", "category_scores": "moderation", "relevance_score": "rerank"}
    return next((name for key, name in marks.items() if key in first), "")
