"""The OpenAI Responses API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.core.model import ModelOutput, Request, StopReason, Usage
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers.common import (
    MalformedReply,
    Params,
    WireFormat,
    arguments_text,
    bearer,
    count,
    drop_none,
    join_lines,
    obj,
    objects,
    reasoning_in_parts,
    text_of,
    thought_text,
)
from knowdo.providers.content import (
    error_prefix,
    is_logged,
    pair_results,
    think_prefix,
    translate_content,
    translate_tools,
    with_transcript,
)

_ITEMS_KEY: Final = "responses_output"  # a turn's own items, whose encrypted reasoning must go back unchanged
_INCOMPLETE: dict[str, StopReason] = {"max_output_tokens": "length", "content_filter": "refused"}


def build(model: str, request: Request, params: Params) -> Json:
    """The body of a request."""
    # Unlike Chat Completions, this API makes a schema strict unless told otherwise.
    tools = translate_tools(
        request.tools, "responses", lambda own: {"type": "function", "strict": False, **own}
    )
    return drop_none(
        model=model,
        input=[*_input(pair_results(request.messages))],
        tools=tools or None,
        tool_choice="required" if request.config.must_call else None,
        max_output_tokens=params.max_tokens,
        temperature=params.temperature,
        reasoning={"effort": params.reasoning_effort} if params.reasoning_effort else None,
        store=False,
        stream=params.stream or None,
    )


def _input(messages: Sequence[Message]) -> Iterator[Json]:
    own_results = {one["tool_call_id"] for one in messages if one["role"] == "tool" and _ITEMS_KEY in one}
    for message in messages:
        if _ITEMS_KEY in message and is_logged(message):
            yield from _without_stored_reasoning(_paired_items(message, own_results))
        else:
            yield from wire_items(message)


def _paired_items(message: Message, own_results: set[str]) -> Iterator[Json]:
    """A log's own items, with the ids by which its calls and results were paired.

    A translated result can answer only a function call, so a call of another kind becomes one unless its id
    is among `own_results`.
    """
    calls = iter(message.get("tool_calls", ()))
    for item in message[_ITEMS_KEY]:
        kind = text_of(item.get("type"))
        is_call = kind == "function_call" or (kind.endswith("_call") and "call_id" in item)
        if is_call and (call := next(calls, None)):
            stays = kind == "function_call" or call["id"] in own_results
            yield {**item, "call_id": call["id"]} if stays else _function_call(call)
        elif message["role"] == "tool":
            yield {**item, "call_id": message["tool_call_id"]}
        else:
            yield item


def _without_stored_reasoning(items: Iterable[Json]) -> Iterator[Json]:
    """The items, with text in place of reasoning that the server would have to look up by its id.

    The API refuses the id of an item whose reasoning is missing. So the items that follow lose their ids, and
    a call that the provider ran, which must have one, becomes a note.
    """
    is_missing = False
    for item in items:
        if item.get("type") == "reasoning":
            is_missing = not item.get("encrypted_content")
        if not is_missing:
            yield item
        elif item.get("type") == "reasoning":
            text = thought_text(item.get("content")).strip() or join_lines(
                *map(thought_text, objects(item.get("summary")))
            )
            if text:
                yield {"role": "assistant", "content": think_prefix(text)}
        elif "role" in item or "call_id" in item:
            yield {name: value for name, value in item.items() if name != "id"}
        else:
            yield {"role": "assistant", "content": f"[{item.get('type')} omitted]"}


def wire_items(message: Message) -> Iterator[Json]:
    """The input items that stand for one message."""
    if _ITEMS_KEY in message:
        yield from message[_ITEMS_KEY]
        return
    role = message["role"]
    if role == "tool":
        output = translate_content(message, _input_part, error_prefix(message))
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": output}
        return
    translate = _output_part if role == "assistant" else _input_part
    if content := translate_content(
        with_transcript(message), translate, think_prefix(message.get("reasoning"))
    ):
        yield {"role": role, "content": content}
    yield from map(_function_call, message.get("tool_calls") or ())


def _function_call(call: Json) -> Json:
    return {"type": "function_call", "call_id": call["id"], **call["function"]}


def _input_part(part: Json) -> Json | None:
    kind, value = part["type"], part[part["type"]]
    if kind == "image_url":
        return {"type": "input_image", "image_url": value["url"], "detail": value.get("detail", "auto")}
    if kind == "file":
        return {"type": "input_file", **value}
    return {"type": "input_text", "text": value} if kind in ("text", "refusal") else None


def _output_part(part: Json) -> Json | None:
    if part["type"] == "text":
        return {"type": "output_text", "text": part["text"]}
    return part if part["type"] == "refusal" else None


def parse(body: Json) -> ModelOutput:
    """The reply in a response's body. Raises MalformedReply if it holds none."""
    if not isinstance(body.get("output"), list):
        raise MalformedReply("the body is not a Responses reply")
    items = objects(body["output"])
    messages = [item for item in items if item.get("type") == "message"]
    thoughts = [
        thought_text(item.get("content")).strip()
        or join_lines(*map(thought_text, objects(item.get("summary"))))
        for item in items
        if item.get("type") == "reasoning"
    ]
    thoughts += [reasoning_in_parts(m.get("content")) for m in messages]
    thoughts += [text_of(m.get("content")) for m in messages if m.get("phase") == "commentary"]
    inline, text = split_reasoning(
        join_lines(*(text_of(m.get("content")) for m in messages if m.get("phase") != "commentary"))
    )
    refusal = join_lines(
        *(text_of(part.get("refusal")) for m in messages for part in objects(m.get("content")))
    )
    calls = tuple(
        ToolCall(
            text_of(item.get("call_id")),
            text_of(item.get("name")),
            arguments_text(item.get("arguments", item.get("input"))),
        )
        for item in items
        if item.get("type") in ("function_call", "custom_tool_call")
    )
    status, reason = body.get("status") or "completed", str(obj(body.get("incomplete_details")).get("reason"))
    finish = "refused" if refusal else "stop" if status == "completed" else _INCOMPLETE.get(reason, "error")
    detail = refusal or (f"status {status}, reason {reason}" if finish in ("refused", "error") else "")
    turn: Message | None = {**assistant_message(text, calls), _ITEMS_KEY: items} if calls else None
    reasoning = join_lines(*thoughts, inline)
    return ModelOutput(text, reasoning, calls, finish, _usage(body), detail=detail, raw=body, turn=turn)


def _usage(body: Json) -> Usage | None:
    usage = obj(body.get("usage"))
    found = Usage(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        count(obj(usage.get("input_tokens_details")).get("cached_tokens")),
        count(obj(usage.get("output_tokens_details")).get("reasoning_tokens")),
    )
    return found if found.input + found.output else None


def assemble(events: Iterable[Json]) -> Json:
    """Join a stream's events into a body."""
    done = []
    for event in events:
        kind = event.get("type")
        if kind == "error":
            return {"error": event.get("error") or event}
        if kind == "response.output_item.done":
            done.append(event.get("item"))
        if kind in ("response.completed", "response.incomplete", "response.failed"):
            response = obj(event.get("response"))
            return {**response, "output": done or response.get("output")}
    raise MalformedReply("the stream ended before the response did")


FORMAT = WireFormat("/responses", bearer, build, parse, assemble)
