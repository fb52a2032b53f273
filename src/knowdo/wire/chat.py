"""OpenAI Chat Completions, as OpenAI and its many imitators speak it."""

from collections.abc import Iterable
from typing import Any

from knowdo.core.calls import Finish, Json, Reply, Request, ToolCall, Usage, assistant_turn
from knowdo.core.parsing import split_reasoning
from knowdo.wire.common import (
    Format,
    Malformed,
    Params,
    arguments_text,
    bearer,
    count,
    joined,
    obj,
    objects,
    present,
    text_of,
)

_FINISH: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "refused",
    "error": "error",
    "abort": "error",
    "insufficient_system_resource": "error",
}
_TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content")


def build(model: str, request: Request, params: Params) -> Json:
    logprobs = request.want_probabilities and request.answers is not None
    return present(
        model=model,
        messages=list(request.messages),
        tools=list(request.tools) or None,
        tool_choice="required" if request.must_call else None,
        max_tokens=params.max_tokens,
        temperature=params.temperature,
        reasoning_effort=params.reasoning_effort,
        seed=params.seed,
        logprobs=logprobs or None,
        top_logprobs=20 if logprobs else None,
        stream=params.stream or None,
        stream_options={"include_usage": True} if params.stream else None,
    )


def parse(body: Json) -> Reply:
    choice = next(iter(objects(body.get("choices"))), {})
    reason = str(choice.get("finish_reason"))
    finish = _FINISH.get(reason.partition(":")[0], "stop")
    if not isinstance(choice.get("message"), dict) and finish == "stop":
        raise Malformed("the body is not a Chat Completions reply")
    message = obj(choice.get("message"))
    parts = objects(message.get("content"))
    refusal = text_of(message.get("refusal")) or joined(*(text_of(part.get("refusal")) for part in parts))
    inline, text = split_reasoning(text_of(message.get("content")))
    calls = _tool_calls(message)
    return Reply(
        text,
        joined(_reasoning(message), *(text_of(part.get("thinking")) for part in parts), inline),
        calls,
        "refused" if refusal else finish,
        _usage(body),
        detail=refusal or (f"finish_reason {reason}" if finish in ("refused", "error") else ""),
        raw=body,
        turn=_turn(message, calls) if calls else None,
    )


def _turn(message: Json, calls: tuple[ToolCall, ...]) -> Json:
    """The server's own message, which may hold signatures, with its calls made whole."""
    turn = assistant_turn("", calls)
    for whole, own in zip(turn["tool_calls"], objects(message.get("tool_calls")), strict=False):
        whole.update({k: v for k, v in own.items() if v and k not in (*whole, "custom", "index")})
    return {
        **turn,
        **{k: v for k, v in message.items() if v and k not in ("role", "tool_calls", "function_call")},
    }


def _reasoning(message: Json) -> str:
    details = objects(message.get("reasoning_details"))
    return (
        text_of(message.get("reasoning"))
        or text_of(message.get("reasoning_content"))
        or "".join(text_of(detail.get("text") or detail.get("summary")) for detail in details)
    ).strip()


def _tool_calls(message: Json) -> tuple[ToolCall, ...]:
    calls = objects(message.get("tool_calls"))
    if not calls and obj(message.get("function_call")):
        calls = [{"function": message["function_call"]}]
    found = []
    for index, call in enumerate(calls):
        inner = obj(call.get("function")) or obj(call.get("custom"))
        arguments = arguments_text(inner.get("arguments", inner.get("input")))
        found.append(ToolCall(str(call.get("id") or f"call_{index}"), text_of(inner.get("name")), arguments))
    return tuple(found)


def _usage(body: Json) -> Usage | None:
    usage = obj(body.get("usage"))
    prompt, written = count(usage.get("prompt_tokens")), count(usage.get("completion_tokens"))
    # Some servers leave thinking out of completion_tokens and count it in the total only.
    hidden = max(0, count(usage.get("total_tokens")) - prompt - written) if prompt else 0
    if not prompt + written:
        return None
    cached = obj(usage.get("prompt_tokens_details")).get("cached_tokens") or obj(body.get("timings")).get(
        "cache_n"
    )
    reasoning = count(obj(usage.get("completion_tokens_details")).get("reasoning_tokens"))
    return Usage(prompt, written + hidden, count(cached), reasoning or hidden)


def assemble(events: Iterable[Json]) -> Json:
    body: Json = {}
    choices: dict[int, Json] = {}
    for event in events:
        if event.get("error"):
            return {"error": event["error"]}
        body.update(present(**{name: value for name, value in event.items() if name != "choices"}))
        body.update(present(usage=obj(event.get("x_groq")).get("usage")))
        for piece in objects(event.get("choices")):
            index = count(piece.get("index"))
            _add(choices.setdefault(index, {"index": index, "message": {"role": "assistant"}}), piece)
    if not choices or not all(choice.get("finish_reason") for choice in choices.values()):
        raise Malformed("the stream ended with no finish reason")
    for choice in choices.values():
        for call in choice["message"].get("tool_calls", ()):
            del call["index"]
    return {**body, "object": "chat.completion", "choices": [choices[index] for index in sorted(choices)]}


def _add(choice: Json, piece: Json) -> None:
    choice.update(present(finish_reason=piece.get("finish_reason") or None, error=piece.get("error")))
    if tokens := objects(obj(piece.get("logprobs")).get("content")):
        choice.setdefault("logprobs", {"content": []})["content"] += tokens
    message = choice["message"]
    for name, value in present(**obj(piece.get("delta"))).items():
        if name in _TEXT_FIELDS:
            message[name] = message.get(name, "") + text_of(value)
        elif name == "tool_calls":
            for fragment in objects(value):
                _add_call(message.setdefault(name, []), fragment)
        elif name == "function_call":
            _add_function(message.setdefault(name, {}), value)
        elif name == "reasoning_details":
            message.setdefault(name, []).extend(objects(value))
        else:
            message[name] = value


def _add_call(calls: list[Json], fragment: Json) -> None:
    """A new id starts a new call even at a used index; with no id, a fragment extends the latest."""
    index, call_id = fragment.get("index"), fragment.get("id")
    call = next((c for c in reversed(calls) if index is None or c["index"] == index), None)
    if call_id and call and call.get("id") not in (None, call_id):
        call = next((c for c in calls if c.get("id") == call_id), None)
    elif not call_id and call and obj(fragment.get("function")).get("name") and _is_whole(call):
        call = None
    if call is None:
        call = {"index": index}
        calls.append(call)
    for name, value in fragment.items():
        if name in ("function", "custom"):
            _add_function(call.setdefault(name, {}), value)
        elif value:
            call[name] = value


def _is_whole(call: Json) -> bool:
    arguments = obj(call.get("function")).get("arguments")
    return bool(arguments) and ToolCall("", "", arguments or "").parsed() is not None


def _add_function(function: Json, fragment: Any) -> None:
    for name, value in present(**obj(fragment)).items():
        if name != "name" or value != function.get(name):  # some servers repeat the name in every fragment
            function[name] = function.get(name, "") + arguments_text(value)


FORMAT = Format("/chat/completions", bearer, build, parse, assemble)
