"""OpenAI Chat Completions, as OpenAI and the servers that imitate it speak it."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Any, cast

from knowdo.core.conversation import Message, ToolCall, ToolSpec, assistant_message
from knowdo.core.model import Answers, ModelOutput, Request, StopReason, Usage
from knowdo.core.parsing import find_answer
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers import sse
from knowdo.providers.chat_fragments import group_call_fragments, join_call, join_function
from knowdo.providers.common import (
    REASONING_FIELDS,
    MalformedReply,
    Params,
    WireFormat,
    arguments_text,
    bearer,
    count,
    drop_none,
    is_thought,
    join_lines,
    join_unique,
    obj,
    objects,
    parts_of,
    reasoning_in_fields,
    reasoning_in_parts,
    text_of,
    thought_text,
)
from knowdo.providers.content import (
    ORIGIN_KEYS,
    error_prefix,
    pair_results,
    text_part,
    think_prefix,
    translate_content,
    translate_tools,
)

_TEXT_FIELDS = ("refusal", *REASONING_FIELDS)
_STREAMED_KEYS = ("text", "thinking", "reasoning", "content", "summary", "signature")

_FINISH: dict[str, StopReason] = {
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

_DECORATION = " \t\n*_`\"'[(<=:"
_ENOUGH_MASS = 0.5


def build(model: str, request: Request, params: Params) -> Json:
    """The body of a request."""
    logprobs = request.config.want_probabilities and request.config.answers is not None
    return drop_none(
        model=model,
        messages=list(_wire_messages(pair_results(request.messages))),
        tools=wire_tools(request.tools) or None,
        tool_choice="required" if request.config.must_call else None,
        max_tokens=params.max_tokens,
        temperature=params.temperature,
        reasoning_effort=params.reasoning_effort,
        chat_template_kwargs=drop_none(enable_thinking=params.thinking) or None,
        seed=params.seed,
        logprobs=logprobs or None,
        top_logprobs=20 if logprobs else None,
        stream=params.stream or None,
        stream_options={"include_usage": True} if params.stream else None,
    )


def wire_tools(tools: Sequence[ToolSpec]) -> list[Json]:
    """The definitions of the tools, without the keys that only knowdo reads."""
    if all(tool.keys() <= {"type", "function"} for tool in tools):
        return [dict(tool) for tool in tools]
    return translate_tools(tools, "chat", lambda function: {"type": "function", "function": function})


def _wire_messages(messages: Sequence[Message]) -> Iterator[Json]:
    """Only a user message can hold images and files, so those in tool results follow in one."""
    moved: list[Json] = []
    for message in messages:
        if moved and message["role"] != "tool":
            yield {"role": "user", "content": moved}
            moved = []
        yield _wire_message(message, moved)
    if moved:
        yield {"role": "user", "content": moved}


def _wire_message(message: Message, moved: list[Json]) -> Json:
    """A message with no origin key is already in this format, and may hold a server's own fields."""
    wire: Json = {name: value for name, value in message.items() if name not in (*ORIGIN_KEYS, "is_error")}
    if len(wire) == len(message):
        return wire
    role, own = message["role"], message.get("chat_fields", {})

    def translate(part: Json) -> Json | None:
        if role == "user" or part["type"] in ("text", "refusal"):
            return part
        if role != "tool":
            return None
        moved.append(part)
        return text_part(f"[{part['type']} in the next user message]")

    wire.pop("reasoning", None)
    has_reasoning = reasoning_in_fields(own) or reasoning_in_parts(own.get("content"))
    prefix = error_prefix(message) or ("" if has_reasoning else think_prefix(message.get("reasoning")))
    content = translate_content(message, translate, prefix)
    wire["content"] = content if content or message.get("tool_calls") else ""
    return wire | own


def parse(body: Json) -> ModelOutput:
    """The reply in a response's body. Raises MalformedReply if it holds none."""
    choice = next(iter(objects(body.get("choices"))), {})
    reason = str(choice.get("finish_reason"))
    finish = _FINISH.get(reason.partition(":")[0].lower(), "stop")
    if "malformed_function_call" in f"{reason} {choice.get('native_finish_reason')}".lower():
        return ModelOutput(usage=_usage(body), detail="the server threw away a malformed tool call", raw=body)
    if not isinstance(choice.get("message"), dict) and finish == "stop":
        raise MalformedReply("the body is not a Chat Completions reply")
    message = obj(choice.get("message"))
    parts = objects(message.get("content"))
    refusal = text_of(message.get("refusal")) or join_lines(*(text_of(part.get("refusal")) for part in parts))
    inline, text = split_reasoning(text_of(message.get("content")))
    calls = _tool_calls(message)
    return ModelOutput(
        text,
        join_unique(reasoning_in_fields(message), reasoning_in_parts(message.get("content")), inline),
        calls,
        "refused" if refusal else finish,
        _usage(body),
        detail=refusal or (f"finish_reason {reason}" if finish in ("refused", "error") else ""),
        raw=body,
        turn=cast(Message, _turn(message, calls)) if calls else None,
    )


def _turn(message: Json, calls: tuple[ToolCall, ...]) -> Json:
    """The message to send back: the server's own, which may hold signatures, with complete calls."""
    turn = assistant_message("", calls)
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


def answer_probabilities(body: Json, answers: Answers) -> dict[str, float] | None:
    """Read the alternatives at the answer's first token, or None if they do not settle it.

    They do not when a likely token could start two answers (1 and 12), or when the listed tokens
    that start an answer hold less than half of the probability.
    """
    choice = next(iter(objects(body.get("choices"))), {})
    tokens = objects(obj(choice.get("logprobs")).get("content"))
    texts = [text_of(token.get("token")) for token in tokens]
    text = "".join(texts)
    answer = split_reasoning(text)[1]
    start = max(0, text.rfind(answer))  # the tokens of a thought are listed too
    found = find_answer(answer, answers.options, answers.marker)
    named = re.compile(re.escape(found[0]), re.I).search(text, start + found[1]) if found else None
    if not named:
        return None
    end = 0
    for token, piece in zip(tokens, texts, strict=True):
        end += len(piece)
        if end > named.start():
            return _shares(objects(token.get("top_logprobs")), answers.options)
    return None


def _shares(alternatives: list[Json], options: tuple[str, ...]) -> dict[str, float] | None:
    mass = dict.fromkeys(options, 0.0)
    for alternative in alternatives:
        start = text_of(alternative.get("token")).lstrip(_DECORATION).casefold()
        logprob = alternative.get("logprob")
        if not start or not isinstance(logprob, int | float) or not logprob <= 1e-6:
            continue
        starts = [option for option in options if option.casefold().startswith(start)]
        if len(starts) == 1:
            mass[starts[0]] += math.exp(logprob)
        elif starts and math.exp(logprob) > 0.01:
            return None
    total = sum(mass.values())
    if len(alternatives) < 2 or total < _ENOUGH_MASS:
        return None
    return {option: share / total for option, share in mass.items()}


def assemble(events: Iterable[Json]) -> Json:
    """Join a stream's events into a body.

    A stream is complete if it gives a finish reason, or has some content and then `[DONE]`.
    """
    body: Json = {}
    choices: dict[int, Json] = {}
    done = False
    for event in events:
        if event.get("error") or event.get("object") == "error":
            return {"error": event.get("error") or event}
        done = event is sse.DONE
        body.update(drop_none(**{name: value for name, value in event.items() if name != "choices"}))
        body.update(drop_none(usage=obj(event.get("x_groq")).get("usage")))
        for piece in objects(event.get("choices")):
            index = count(piece.get("index"))
            _add_delta(choices.setdefault(index, {"index": index, "message": {"role": "assistant"}}), piece)
    ended = [choice.get("finish_reason") or (done and _says_something(choice)) for choice in choices.values()]
    if not (ended and all(ended)):
        raise MalformedReply("the stream ended with no finish reason")
    for message in (choice["message"] for choice in choices.values()):
        if "tool_calls" in message:
            message["tool_calls"] = [*map(join_call, group_call_fragments(message["tool_calls"]))]
        if "function_call" in message:
            message["function_call"] = join_function(message["function_call"])
    return {**body, "object": "chat.completion", "choices": [choices[index] for index in sorted(choices)]}


def _says_something(choice: Json) -> bool:
    return any(value for name, value in choice["message"].items() if name != "role")


def _add_delta(choice: Json, piece: Json) -> None:
    ending = {name: piece.get(name) or None for name in ("finish_reason", "native_finish_reason", "error")}
    choice.update(drop_none(**ending))
    if tokens := objects(obj(piece.get("logprobs")).get("content")):
        choice.setdefault("logprobs", {"content": []})["content"] += tokens
    message, delta = choice["message"], obj(piece.get("delta"))
    if "delta" not in piece and not _says_something(choice):  # a whole reply, sent as one event
        delta = obj(piece.get("message"))
    for name, value in drop_none(**delta).items():
        if name == "content":
            message[name] = _add_content(message.get(name, ""), value)
        elif name in _TEXT_FIELDS:
            message[name] = message.get(name, "") + thought_text(value)
        elif name in ("tool_calls", "function_call"):
            if fragments := [fragment for fragment in parts_of(value) if fragment]:
                message.setdefault(name, []).extend(fragments)
        elif name == "reasoning_details":
            message.setdefault(name, []).extend(objects(value))
        elif name == "thinking_blocks":
            _extend_parts(message.setdefault(name, []), objects(value))
        else:
            message[name] = value


def _add_content(so_far: str | list[Json], value: Any) -> str | list[Json]:
    """The content with one more delta. It stays a string until reasoning comes as a part."""
    if isinstance(so_far, str) and not any(map(is_thought, parts_of(value))):
        return so_far + text_of(value)
    parts = _as_parts(so_far) if isinstance(so_far, str) else so_far
    _extend_parts(parts, _as_parts(value))
    return parts


def _as_parts(value: Any) -> list[Json]:
    return [{"type": "text", "text": value}] if value and isinstance(value, str) else parts_of(value)


def _extend_parts(parts: list[Json], pieces: list[Json]) -> None:
    """Add pieces to a list of parts. A piece of the same kind as the last part continues it."""
    for piece in pieces:
        last = parts[-1] if parts else None
        if last is None or any(last.get(name) != piece.get(name) for name in ("type", "thought", "data")):
            parts.append({name: copy(value) for name, value in piece.items()})
            continue
        for name, value in drop_none(**piece).items():
            grows = (
                name in _STREAMED_KEYS
                and isinstance(value, str | list)
                and type(last.get(name)) is type(value)
            )
            if grows:
                last[name] += value
            else:
                last[name] = value


FORMAT = WireFormat("/chat/completions", bearer, build, parse, assemble)
