"""OpenAI Chat Completions, as OpenAI and its many imitators speak it."""

from knowdo.core.calls import Finish, Json, Reply, Request, ToolCall, Usage, assistant_turn
from knowdo.core.thoughts import split_reasoning
from knowdo.wire import thinking
from knowdo.wire.chat_stream import assemble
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
    "max_output_tokens": "length",
    "model_context_window_exceeded": "length",
    **dict.fromkeys(("content_filter", "content_filtered", "guardrail_intervened", "refusal"), "refused"),
    **dict.fromkeys(("safety", "recitation", "prohibited_content", "blocklist", "spii"), "refused"),
    "error": "error",
    "abort": "error",
    "insufficient_system_resource": "error",
}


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
        chat_template_kwargs=present(enable_thinking=params.thinking) or None,
        seed=params.seed,
        logprobs=logprobs or None,
        top_logprobs=20 if logprobs else None,
        stream=params.stream or None,
        stream_options={"include_usage": True} if params.stream else None,
    )


def parse(body: Json) -> Reply:
    choice = next(iter(objects(body.get("choices"))), {})
    reason = str(choice.get("finish_reason"))
    finish = _FINISH.get(reason.partition(":")[0].lower(), "stop")
    if "malformed_function_call" in f"{reason} {choice.get('native_finish_reason')}".lower():
        return Reply(usage=_usage(body), detail="the server threw away a malformed tool call", raw=body)
    if not isinstance(choice.get("message"), dict) and finish == "stop":
        raise Malformed("the body is not a Chat Completions reply")
    message = obj(choice.get("message"))
    parts = objects(message.get("content"))
    refusal = text_of(message.get("refusal")) or joined(*(text_of(part.get("refusal")) for part in parts))
    inline, text = split_reasoning(text_of(message.get("content")))
    calls = _tool_calls(message)
    return Reply(
        text,
        thinking.once(thinking.in_fields(message), thinking.in_parts(message.get("content")), inline),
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


def _tool_calls(message: Json) -> tuple[ToolCall, ...]:
    calls = objects(message.get("tool_calls"))
    if not calls and obj(message.get("function_call")):
        calls = [{"function": message["function_call"]}]
    found: dict[str, ToolCall] = {}
    for index, call in enumerate(calls):
        inner = obj(call.get("function")) or obj(call.get("custom"))
        arguments = arguments_text(inner.get("arguments", inner.get("input")))
        call_id = str(call.get("id") or f"call_{index}")
        while call_id in found:  # a result must name one call
            call_id += f"_{index}"
        name = text_of(inner.get("name")).partition("<|")[0]  # vLLM can leave a channel marker on it
        found[call_id] = ToolCall(call_id, name, arguments)
    return tuple(found.values())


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


FORMAT = Format("/chat/completions", bearer, build, parse, assemble)
