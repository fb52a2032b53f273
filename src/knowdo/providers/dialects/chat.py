"""Reading and editing Chat Completions requests and replies in place."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial

from knowdo.core.conversation import Message
from knowdo.core.model import ModelOutput, Request, Usage
from knowdo.core.types import Json
from knowdo.providers.chat import FORMAT
from knowdo.providers.chat_fragments import group_call_fragments
from knowdo.providers.common import Params, count, obj, objects, text_of
from knowdo.providers.dialects.base import (
    AUDIO,
    IMPROPER,
    PROVIDER_TOOLS,
    SEVERAL_CHOICES,
    Dialect,
    ReplyEdit,
    RequestView,
    add_usage_to,
    as_list,
    lacks_calls,
    openai_error,
    replace_answer,
    replace_text_parts,
    tool_definition,
    tool_name,
)
from knowdo.providers.dialects.chat_stream import STREAM
from knowdo.providers.dialects.requests import (
    JSON_FORMATS,
    LocatedMessage,
    first_unsafe_reason,
    has_role,
    is_list_of,
    locate_message,
    may_sign_thinking,
    read_tool_choice,
    rewrite_messages,
    rewrite_openai_tools,
    tool_call_json,
    tool_specs,
)
from knowdo.providers.sse import restreamed

_CALL_REASONS = ("tool_calls", "function_call", "tool_use")
_CHUNK_FIELDS = ("id", "object", "created", "model", "system_fingerprint")
_SEARCHES = ("web_search_options", "search_parameters")
_CONSTRAINTS = ("structured_outputs", "guided_json", "json_schema", "grammar")  # of vLLM and llama.cpp


def edit_reply(body: Json, edit: ReplyEdit) -> Json:
    """A copy of a reply's body with the edit made."""
    body = deepcopy(body)
    choice = objects(body.get("choices"))[0]
    message = choice["message"] = obj(choice.get("message")) or {"role": "assistant"}
    if edit.text is not None:
        _set_text(message, replace_answer(text_of(message.get("content")), edit.text))
        _clear_metadata(choice, message)
    _edit_calls([choice], [message], [[call] for call in objects(message.get("tool_calls"))], edit)
    return body


def edit_stream(text: str, edit: ReplyEdit) -> str:
    """A whole stream with the edit made. Chunks that need no change keep their text."""

    def edit_chunks(chunks: list[Json]) -> list[Json]:
        if edit.text is not None:
            chunks = _replace_streamed_text(chunks, edit.text)
        deltas = [_delta(chunk) for chunk in chunks]
        had_content = [bool(delta) for delta in deltas]
        calls = group_call_fragments(
            [fragment for delta in deltas for fragment in objects(delta.get("tool_calls"))]
        )
        _edit_calls([_choice(chunk) for chunk in chunks], deltas, calls, edit)
        return [one for one, had in zip(chunks, had_content, strict=True) if not had or _has_content(one)]

    return restreamed(text, edit_chunks)


def _has_content(chunk: Json) -> bool:
    return bool(_delta(chunk) or _choice(chunk).get("finish_reason") or chunk.get("usage"))


def _edit_calls(choices: list[Json], messages: list[Json], calls: list[list[Json]], edit: ReplyEdit) -> None:
    """Change and drop calls in place, in one whole message or in a stream's deltas.

    `calls` holds the fragments of each call. A whole call is its own single fragment.
    """
    if not (edit.calls or edit.dropped):
        return
    legacy = [piece for message in messages if (piece := obj(message.get("function_call")))]
    total = len(calls) or int(bool(legacy))
    if max((*edit.calls, *edit.dropped)) >= total:
        raise IndexError("the reply has no such call")
    for at, (name, arguments) in edit.calls.items():
        if calls:
            _set_call(calls[at], name, arguments)
        else:
            _set_pieces(legacy, name, "arguments", arguments)
    if edit.dropped:
        _drop_calls(messages, calls, edit.dropped)
    for choice, message in zip(choices, messages, strict=True):
        # Logprobs, the legacy field and a stream's copy of the whole message may all repeat the old call.
        _clear_metadata(choice, {})
        if calls or edit.dropped:
            message.pop("function_call", None)
        if choice.get("message", message) is not message:
            del choice["message"]
        for key in ("finish_reason", "native_finish_reason") if len(edit.dropped) == total else ():
            if choice.get(key) in _CALL_REASONS:
                choice[key] = "stop"


def _drop_calls(messages: list[Json], calls: list[list[Json]], dropped: frozenset[int]) -> None:
    kept = [fragments for at, fragments in enumerate(calls) if at not in dropped]
    for index, fragments in enumerate(kept):
        for fragment in fragments:
            if "index" in fragment:  # the SDK takes an index for a position among the calls so far
                fragment["index"] = index
    # Gemini signs its thinking on the first of parallel calls, and wants that back on the first.
    if kept and not any(fragment.get("extra_content") for fragment in kept[0]):
        kept[0][0].update({key: one[key] for one in calls[0] for key in one if key == "extra_content"})
    staying = {id(fragment) for fragments in kept for fragment in fragments}
    for message in messages:
        if message.get("tool_calls"):
            message["tool_calls"] = [one for one in objects(message["tool_calls"]) if id(one) in staying]
            if not message["tool_calls"]:
                del message["tool_calls"]


def _choice(event: Json) -> Json:
    return next((choice for choice in objects(event.get("choices")) if not count(choice.get("index"))), {})


def _delta(event: Json) -> Json:
    """What a chunk adds. Some servers send a whole message as their only chunk."""
    choice = _choice(event)
    return obj(choice.get("delta" if "delta" in choice else "message"))


def _replace_streamed_text(events: list[Json], text: str) -> list[Json]:
    with_text = [delta for delta in map(_delta, events) if text_of(delta.get("content"))]
    text = replace_answer("".join(text_of(delta["content"]) for delta in with_text), text)
    for event in events:
        _clear_metadata(_choice(event), _delta(event))
    for delta in with_text:
        _set_text(delta, text if delta is with_text[0] else "")
    if with_text or not text:
        return events
    # A chunk of its own: some clients read no content beside a call or a finish reason.
    ends = (
        at for at, e in enumerate(events) if _choice(e).get("finish_reason") or _delta(e).get("tool_calls")
    )
    at = next(ends, 1 + max(at for at, event in enumerate(events) if _choice(event)))
    beside = events[min(at, len(events) - 1)]
    head = {name: beside[name] for name in _CHUNK_FIELDS if name in beside}
    chunk = {**head, "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": None}]}
    return [*events[:at], chunk, *events[at:]]


def _set_text(message: Json, text: str) -> None:
    content = message.get("content")
    message["content"] = (
        replace_text_parts(content, text, {"type": "text"}) if isinstance(content, list) else text
    )


def _clear_metadata(choice: Json, message: Json) -> None:
    """Remove the logprobs and annotations, which describe what the model first wrote."""
    if choice.get("logprobs"):
        choice["logprobs"] = None
    if message.get("annotations"):
        message["annotations"] = []


def _set_call(fragments: list[Json], name: str, arguments: str) -> None:
    custom = not any(obj(f.get("function")) for f in fragments) and any(
        obj(f.get("custom")) for f in fragments
    )
    key, field = ("custom", "input") if custom else ("function", "arguments")
    fragments[0][key] = obj(fragments[0].get(key))
    _set_pieces([obj(fragment.get(key)) for fragment in fragments], name, field, arguments)


def _set_pieces(pieces: list[Json], name: str, field: str, arguments: str) -> None:
    """Put the whole call in its first piece. The others are emptied and stay, as they may hold signatures."""
    pieces[0].update({"name": name, field: arguments})
    for piece in pieces[1:]:
        if piece.get("name"):
            del piece["name"]
        if piece.get(field) is not None:
            piece[field] = ""


def hides_calls(reply: ModelOutput, events: Iterable[Json]) -> bool:
    """Whether a call went unread: in a later choice, in the legacy field, or in a reply marked malformed."""
    messages = [obj(choice.get("message")) for choice in objects(obj(reply.raw).get("choices"))]
    counts = [len(objects(one.get("tool_calls"))) + bool(one.get("function_call")) for one in messages]
    if counts == [len(reply.tool_calls)]:
        return False
    fields = ({key: message.get(key)} for message in messages for key in ("tool_calls", "function_call"))
    return any(lacks_calls(reply, FORMAT.parse({"choices": [{"message": field}]})) for field in fields)


def view(body: Json) -> RequestView:
    """Read a request's body as a conversation."""
    messages = tuple(found.message for found in _messages(body))
    defined = [*as_list(body.get("tools")), *as_list(body.get("functions"))]
    own = [tool for tool in defined if obj(tool).get("type") in (None, "function", "custom")]
    mode, only = read_tool_choice(body.get("tool_choice") or body.get("function_call"))
    tools = tool_specs(own, only)
    searches = any(body.get(field) is not None for field in _SEARCHES) or any(
        plugin.get("id") == "web" for plugin in objects(body.get("plugins"))
    )
    several = body.get("n") not in (None, 1)
    audio = bool(body.get("audio")) or "audio" in as_list(body.get("modalities"))
    unsafe_reason = first_unsafe_reason(
        messages,
        (not is_list_of(body.get("messages"), has_role), IMPROPER),
        (several, SEVERAL_CHOICES),
        (audio, AUDIO),
        (searches or len(own) < len(defined), PROVIDER_TOOLS),
        (not is_list_of(body.get("tools") or own, tool_name) or (mode == "required" and not tools), IMPROPER),
    )
    structured = obj(body.get("response_format")).get("type") in JSON_FORMATS
    structured = structured or any(map(body.get, _CONSTRAINTS))
    others = [text_of(obj(tool).get("type")) for tool in defined if tool not in own]
    return RequestView(
        messages,
        tools,
        mode,
        structured,
        unsafe_reason,
        may_sign_thinking(body),
        unread_reason=SEVERAL_CHOICES if several else AUDIO if audio else "",
        unread_tools=(*others, *["web_search"] * searches),
    )


def _messages(body: Json) -> Iterator[LocatedMessage]:
    for at, message in enumerate(as_list(body.get("messages"))):
        if not has_role(message):
            continue
        role = message["role"]
        more: Json = {}
        # Legacy calls have no ids. A result follows its call, so positions can pair them.
        if role in ("tool", "function"):
            role, more = "tool", {"tool_call_id": text_of(message.get("tool_call_id")) or f"call_{at - 1}"}
        elif role == "assistant" and (calls := _calls(message, f"call_{at}")):
            more = {"tool_calls": calls}
        yield locate_message(role, message.get("content"), ("messages", at, "content"), **more)


def _calls(message: Json, legacy_id: str) -> list[Json]:
    calls = objects(message.get("tool_calls"))
    if not calls and obj(message.get("function_call")):
        calls = [{"id": legacy_id, "function": message["function_call"]}]
    inners = map(tool_definition, calls)
    return [
        tool_call_json(outer.get("id"), inner.get("name"), inner.get("arguments", inner.get("input")))
        for outer, inner in zip(calls, inners, strict=True)
    ]


def rewrite_request(body: Json, view: RequestView, request: Request) -> Json:
    """A copy of a request's body with other messages, tools or settings."""
    turns = partial(_tool_turns, body)
    body = rewrite_messages(
        body, [*_messages(body)], request, "messages", lambda role: {"type": "text"}, turns
    )
    return rewrite_openai_tools(body, view, request)


def _tool_turns(body: Json, messages: tuple[Message, ...]) -> list[Json]:
    """Calls and their results, in the form of the tools that the request defines."""
    turns = deepcopy(objects(FORMAT.build("", Request(messages), Params(0))["messages"]))
    calls = [call for turn in turns for call in objects(turn.get("tool_calls"))]
    if body.get("functions") and not body.get("tools"):
        return [*_legacy_turns(turns)]
    custom = {tool_name(tool) for tool in objects(body.get("tools")) if tool.get("type") == "custom"}
    for call in calls:
        if (name := tool_name(call)) in custom:
            call.update(type="custom", custom={"name": name, "input": call.pop("function")["arguments"]})
    return turns


def _legacy_turns(turns: list[Json]) -> Iterator[Json]:
    """A legacy message makes one call, and its result comes next."""
    for at, turn in enumerate(turns):
        for call, result in zip(objects(turn.get("tool_calls")), turns[at + 1 :], strict=False):
            yield {"role": "assistant", "content": turn.get("content"), "function_call": call["function"]}
            yield {"role": "function", "name": tool_name(call), "content": result["content"]}


def usage(used: Usage) -> Json:
    """Token counts in this protocol's shape."""
    return {
        "prompt_tokens": used.input,
        "completion_tokens": used.output,
        "total_tokens": used.input + used.output,
        "prompt_tokens_details": {"cached_tokens": used.cached},
        "completion_tokens_details": {"reasoning_tokens": used.reasoning},
    }


def add_usage(payload: Json, extra: Json) -> bool:
    """Add to the usage in a body or chunk. Every copy of it is a running total, so each gets the extra."""
    added = [add_usage_to(holder, extra) for holder in (payload, payload.get("x_groq"))]
    return any(added)


DIALECT = Dialect(
    "chat",
    "openai",
    FORMAT,
    view,
    rewrite_request,
    edit_reply,
    edit_stream,
    hides_calls,
    usage,
    add_usage,
    openai_error,
    STREAM,
)
