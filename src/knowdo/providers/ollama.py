"""Ollama's own chat API. Unlike its OpenAI-style one, it can set the context length and forbid truncation."""

from collections.abc import Iterable, Sequence

from knowdo.core.conversation import Message
from knowdo.core.model import ModelOutput, Request
from knowdo.core.types import Json
from knowdo.providers import chat
from knowdo.providers.common import (
    MalformedReply,
    Params,
    WireFormat,
    bearer,
    count,
    drop_none,
    obj,
    objects,
    text_of,
)
from knowdo.providers.content import (
    arguments_object,
    error_prefix,
    inline_data,
    pair_results,
    translate_content,
    with_transcript,
)


def build(model: str, request: Request, params: Params) -> Json:
    """The body of a request to /api/chat."""
    logprobs = request.config.want_probabilities and request.config.answers is not None
    effort = params.reasoning_effort
    return drop_none(
        model=model,
        messages=_messages(pair_results(request.messages)),
        tools=chat.wire_tools(request.tools) or None,
        think=params.thinking if effort is None else effort != "none" and effort,
        options=drop_none(num_predict=params.max_tokens, temperature=params.temperature, seed=params.seed),
        logprobs=logprobs or None,
        top_logprobs=20 if logprobs else None,
        stream=False,
        truncate=False,
        shift=False,
    )


def _messages(messages: Sequence[Message]) -> list[Json]:
    """Arguments are objects here, and a result names its tool."""
    written = []
    names: dict[str, str] = {}
    for message in messages:
        calls = objects(message.get("tool_calls"))
        names |= {call["id"]: call["function"]["name"] for call in calls}
        asked = [
            {
                "id": c["id"],
                "function": {"name": c["function"]["name"], "arguments": arguments_object(message, c)},
            }
            for c in calls
        ]
        content = translate_content(with_transcript(message), _part, error_prefix(message))
        written.append(
            drop_none(
                role="system" if message["role"] == "developer" else message["role"],
                content=text_of(content),
                images=[part["image"] for part in objects(content) if "image" in part] or None,
                thinking=message.get("reasoning"),
                tool_calls=asked or None,
                tool_call_id=message.get("tool_call_id"),
                tool_name=names.get(message.get("tool_call_id", "")),
            )
        )
    return written


def _part(part: Json) -> Json | None:
    """Ollama takes text, and images as base64 data. It fetches no URL."""
    kind, value = part["type"], part[part["type"]]
    if kind == "image_url" and (inline := inline_data(value["url"])):
        return {"image": inline[1]}
    return {"text": value} if kind in ("text", "refusal") else None


def parse(body: Json) -> ModelOutput:
    """The reply, read as the Chat Completions body that says the same."""
    if not isinstance(body.get("message"), dict) or not body.get("done"):
        raise MalformedReply("the body is not a finished reply of Ollama's")
    message = obj(body["message"])
    choice = {
        "message": drop_none(
            content=message.get("content"),
            reasoning=message.get("thinking"),
            tool_calls=message.get("tool_calls"),
        ),
        "finish_reason": body.get("done_reason") or "stop",
        "logprobs": {"content": body.get("logprobs")},
    }
    usage = {
        "prompt_tokens": count(body.get("prompt_eval_count")),
        "completion_tokens": count(body.get("eval_count")),
    }
    return chat.parse({"model": body.get("model"), "choices": [choice], "usage": usage})


def assemble(events: Iterable[Json]) -> Json:
    """Raise MalformedReply, since no stream is ever asked for."""
    raise MalformedReply("the reply is a stream, which was not asked for")


FORMAT = WireFormat("/api/chat", bearer, build, parse, assemble)
