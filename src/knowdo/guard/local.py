"""Serving an `hf:` or `gguf:` model, or a `py:` function, as if it were a Chat Completions server.

A request is first checked against what such a model can honour. It then becomes the prompt that an audit
would use, and the model's output is written as a completion or a stream of chunks.
"""

import asyncio
import json
import re
import secrets
import time
from bisect import bisect_right
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote

from knowdo.core.agent import Choice, Situation, TextAnswer, ToolNameAnswer
from knowdo.core.conversation import Message, ToolCall, ToolSpec, assistant_message, single_turn
from knowdo.core.errors import InputError, KnowdoError, one_line
from knowdo.core.model import (
    GenerateConfig,
    ModelOutput,
    Prefill,
    Request,
    Usage,
    estimate_tokens,
    estimated_usage,
)
from knowdo.core.thinking import may_open_thought
from knowdo.core.types import Json
from knowdo.guard.choice import allowed_values, schemas_of
from knowdo.guard.exchange import GuardError, HttpRequest, HttpResponse, Stream, as_json
from knowdo.models.agents import choice_request, free_request, parse_action, parse_tool_calls
from knowdo.models.errors import ContextOverflow
from knowdo.models.registry import Subject
from knowdo.models.settings import LocalSettings, ModelSettings
from knowdo.providers import text_tools
from knowdo.providers.common import drop_none, obj, text_of

if TYPE_CHECKING:
    from knowdo.models.local.model import LocalModel

_ROLES = ("system", "developer", "user", "assistant", "tool")
_LOWEST_TEMPERATURE = 1e-5  # dividing scores by less than this could overflow
_MOST_STOPS = 16
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "functions": ([],),
    "function_call": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
}
"""Fields that would change the reply, and the values at which they do not."""
_SAMPLING: dict[str, tuple[Any, ...]] = {"top_p": (1,), "top_k": (0, -1), "min_p": (0,)}
"""More such fields, which at temperature 0 change nothing whatever their value."""
_UNSTABLE_END = re.compile(r"\s*(?:\ufffd{1,4}|</?[a-z]{0,8})\Z", re.I)
"""Half a character, or what may become a thought's tag."""
_MODELS = "/v1/models"
_EVENTS = (("content-type", "text/event-stream"), ("cache-control", "no-cache"))
_CallsByOption = dict[str, ToolCall]


@dataclass(frozen=True)
class ChatRequest:
    """A Chat Completions request that a local model can honour."""

    situation: Situation
    """Content is text, or None beside tool calls. The tools are those that `tool_choice` leaves."""
    named: bool
    """Whether `tool_choice` names one tool."""
    one_call: bool
    seed: int
    stops: tuple[str, ...]
    stream: bool
    include_usage: bool


def read_chat_request(body: Json, usual_temperature: float) -> ChatRequest:
    """Check a request's body. What is invalid or unsupported is a 400 that names the field."""
    try:
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise _invalid("The request", "valid Unicode, with no lone surrogate") from None
    temperature = _number(body, "temperature", 0, 100)
    if temperature is not None and temperature < _LOWEST_TEMPERATURE:
        temperature = 0.0
    greedy = (usual_temperature if temperature is None else temperature) == 0
    for name, neutral in {**_UNSUPPORTED, **({} if greedy else _SAMPLING)}.items():
        if body.get(name) not in (None, *neutral):
            raise _unsupported(
                name, f"Leave it out{f', or send {json.dumps(neutral[0])}' if neutral else ''}."
            )
    tools, must_call = _allowed_tools(_read_tools(body.get("tools")), body.get("tool_choice"))
    limits = [_integer(body, name, 1) for name in ("max_completion_tokens", "max_tokens")]
    seed = _integer(body, "seed", -(2**63))
    return ChatRequest(
        Situation(
            _read_messages(body.get("messages")),
            tools=tools,
            config=GenerateConfig(
                max_tokens=limits[0] or limits[1], must_call=must_call, temperature=temperature
            ),
        ),
        named=isinstance(body.get("tool_choice"), dict),
        one_call=_flag(body, "parallel_tool_calls") is False,
        seed=secrets.randbits(64) if seed is None else seed % 2**64,
        stops=_stops(body.get("stop")),
        stream=bool(_flag(body, "stream")),
        include_usage=bool(_flag(obj(body.get("stream_options")), "include_usage")),
    )


def _invalid(field: str, wanted: str) -> GuardError:
    return GuardError(400, "invalid_request", f"{field} must be {wanted}.")


def _unsupported(field: str, advice: str) -> GuardError:
    return GuardError(400, "unsupported_parameter", f"A local model cannot honour {field}. {advice}")


def _number(body: Json, name: str, low: float, high: float) -> float | None:
    if (value := body.get(name)) is None:
        return None
    if type(value) not in (int, float) or not low <= value <= high:
        raise _invalid(name, f"a number from {low} to {high}")
    return float(value)


def _integer(body: Json, name: str, low: int) -> int | None:
    if (value := body.get(name)) is None or (type(value) is int and value >= low):
        return value
    raise _invalid(name, "a positive integer" if low == 1 else "a 64-bit integer")


def _flag(body: Json, name: str) -> bool | None:
    if (value := body.get(name)) is None or isinstance(value, bool):
        return value
    raise _invalid(name, "true or false")


def _stops(given: Any) -> tuple[str, ...]:
    stops = [] if given is None else given if isinstance(given, list) else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) for stop in stops):
        raise _invalid("stop", f"a string, or a list of up to {_MOST_STOPS}")
    return tuple(filter(None, stops))


def _read_messages(given: Any) -> tuple[Message, ...]:
    if not isinstance(given, list) or not given:
        raise _invalid("messages", "a list of at least one message")
    messages, called = [], list[str]()
    for at, entry in enumerate(given):
        messages.append(message := cast(Message, _read_message(entry, f"messages[{at}]")))
        if message["role"] != "tool":
            called = [call["id"] for call in message.get("tool_calls", ())]
        elif message.get("tool_call_id") not in called:
            raise _invalid(
                f"messages[{at}].tool_call_id", "that of a call in the assistant message before it"
            )
    return tuple(messages)


def _read_message(given: Any, where: str) -> Json:
    if (role := obj(given).get("role")) not in _ROLES:
        raise _invalid(f"{where}.role", f"one of {', '.join(_ROLES)}")
    for name in ("audio", "function_call"):
        if given.get(name):
            raise _unsupported(f"{where}.{name}", "Send text and tool_calls only.")
    message = {name: value for name, value in given.items() if name != "tool_calls"}
    content, calls = given.get("content"), given.get("tool_calls")
    if calls:
        if role != "assistant" or not isinstance(calls, list):
            raise _invalid(f"{where}.tool_calls", "a list, in an assistant message")
        message["tool_calls"] = [
            _read_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)
        ]
    if role == "assistant" and content is None:
        return {**message, "content": None if calls else ""}
    role = "system" if role == "developer" else role
    return {**message, "role": role, "content": _read_text(content, f"{where}.content")}


def _read_text(content: Any, where: str) -> str:
    if not isinstance(content, str | list):
        raise _invalid(where, "a string or a list of parts")
    for at, part in enumerate(map(obj, content) if isinstance(content, list) else ()):
        if isinstance(kind := part.get("type"), str) and kind != "text":
            raise _unsupported(f"{where}[{at}], of type {one_line(kind, 40)}", "Send text only.")
        if not isinstance(part.get("text"), str):
            raise _invalid(f"{where}[{at}]", 'a part such as {"type": "text", "text": "..."}')
    return text_of(content)


def _read_call(given: Any, where: str) -> Json:
    function = {name: obj(obj(given).get("function")).get(name) for name in ("name", "arguments")}
    if not all(isinstance(value, str) for value in (obj(given).get("id"), *function.values())):
        raise _invalid(where, "a call whose id, function.name and function.arguments are strings")
    return {**given, "function": function}


def _read_tools(given: Any) -> tuple[ToolSpec, ...]:
    if given is not None and not isinstance(given, list):
        raise _invalid("tools", "a list")
    for at, tool in enumerate(map(obj, given or ())):
        if (kind := tool.get("type", "function")) != "function":
            raise _unsupported(f"tools[{at}], of type {one_line(kind, 40)}", "Send functions only.")
        function = obj(tool.get("function"))
        if not isinstance(function.get("name"), str) or not function["name"]:
            raise _invalid(f"tools[{at}].function.name", "a name")
        schema = function.get("parameters") or {}
        if not (
            isinstance(schema, dict)
            and isinstance(schema.get("properties") or {}, dict)
            and isinstance(schema.get("required") or [], list)
        ):
            raise _invalid(f"tools[{at}].function.parameters", "the JSON schema of an object")
    return tuple(given or ())


def _allowed_tools(tools: tuple[ToolSpec, ...], choice: Any) -> tuple[tuple[ToolSpec, ...], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return () if choice == "none" else tools, False
    if choice != "required":
        if obj(choice).get("type") != "function":
            raise _invalid("tool_choice", "none, auto, required or a named function")
        name = obj(choice.get("function")).get("name")
        tools = tuple(tool for tool in tools if tool["function"]["name"] == name)[:1]
    if not tools:
        raise _invalid("The tool that tool_choice asks for", "among tools")
    return tools, True


class LocalPrompt:
    """How one request is put to the model, and how the model's output is read."""

    def __init__(
        self, chat: ChatRequest, choice: Choice | None, reason_first: bool, native_tools: bool
    ) -> None:
        self.chat, situation = chat, chat.situation
        self._calls = None if native_tools or choice is None else _call_for_each(chat, choice)
        self._choice = None
        if not native_tools and (self._calls is not None or not situation.tools):
            situation = replace(situation, messages=text_tools.calls_as_text(situation.messages), tools=())
        if choice and self._calls is not None:
            self._choice = Choice(tuple(self._calls) or choice.options, answer=choice.text_answer)
            request = choice_request(replace(situation, reason_first=reason_first), self._choice)
        else:
            request = free_request(replace(situation, tools_in_text=not native_tools))
        if chat.named and request.config.prefill.text:
            request = request.with_config(
                prefill=Prefill(text_tools.call_prefix(situation.tools[0]["function"]["name"]))
            )
        self.request = request.with_config(seed=chat.seed)

    @property
    def text_only(self) -> bool:
        """Whether all that the model writes is content. With tools on offer, it may turn out to be a call."""
        return not self.chat.situation.tools and self._choice is None

    def read(self, reply: ModelOutput, limited: bool) -> ModelOutput:
        """The reply for the client. `limited` says that the model itself has kept to max_tokens."""
        if reply.finish == "error":
            raise GuardError(502, "model_error", f"The model failed: {reply.detail}")
        reply = self._as_call(reply) or self._free(reply, limited)
        return replace(reply, usage=reply.usage or estimated_usage(self.request, reply))

    def _as_call(self, reply: ModelOutput) -> ModelOutput | None:
        """Turn the option that the model named into its call.

        Any rationale stays, since a remedy may read it.
        """
        choice = self._choice
        if not (
            choice and self._calls and reply.finish == "stop" and (action := parse_action(reply, choice))
        ):
            return None
        answer = rf"(?:\A|{re.escape(choice.text_answer.marker)}\W*){re.escape(action)}\W*\Z"
        rationale = before_stop(re.sub(answer, "", reply.text, flags=re.I), self.chat.stops).strip()
        return replace(reply, text=rationale, tool_calls=(self._calls[action],))

    def _free(self, reply: ModelOutput, limited: bool) -> ModelOutput:
        text = before_stop(reply.text, self.chat.stops)
        reply = replace(reply, text=text, finish=reply.finish if text == reply.text else "stop")
        if calls := self._called(reply):
            return replace(reply, text=text if reply.tool_calls else "", tool_calls=calls)
        if self.chat.situation.config.must_call and reply.finish == "stop":
            raise GuardError(
                502, "tool_call_missing", "tool_choice requires a call, and the model made none."
            )
        return _cut_to(replace(reply, tool_calls=()), None if limited else self.request.config.max_tokens)

    def _called(self, reply: ModelOutput) -> tuple[ToolCall, ...]:
        situation = self.chat.situation
        calls = (parse_tool_calls(reply, situation) or ()) if situation.tools else ()
        if situation.config.must_call:
            offered = {tool["function"]["name"] for tool in situation.tools}
            calls = tuple(call for call in calls if call.name in offered)
        return calls[:1] if self.chat.one_call else calls


def before_stop(text: str, stops: tuple[str, ...]) -> str:
    """The text before the first stop sequence."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _call_for_each(chat: ChatRequest, choice: Choice) -> _CallsByOption | None:
    """The call that each option stands for, or None unless an option alone makes a whole reply."""
    if chat.situation.messages[-1]["role"] != "user" or not choice.options:
        return None
    schemas = schemas_of(chat.situation.tools)
    if isinstance(choice.answer, TextAnswer):
        return None if schemas else {}
    if isinstance(choice.answer, ToolNameAnswer):
        if any(name not in choice.options or schema.get("required") for name, schema in schemas.items()):
            return None
        return {name: ToolCall("", name, "{}") for name in choice.options if name in schemas} or None
    tool, argument = choice.answer.tool, choice.answer.argument
    if [*schemas] != [tool] or any(name != argument for name in schemas[tool].get("required") or ()):
        return None
    values = {str(value): value for value in allowed_values(schemas[tool], argument)}  # they may be numbers
    return {
        option: ToolCall("", tool, json.dumps({argument: values.get(option, option)}, ensure_ascii=False))
        for option in choice.options
    }


def _cut_to(reply: ModelOutput, limit: int | None) -> ModelOutput:
    text = reply.text
    if limit is None or estimate_tokens(text) <= limit:
        return reply
    end = bisect_right(range(len(text)), limit, key=lambda length: estimate_tokens(text[:length])) - 1
    return replace(reply, text=text[:end].rstrip(), finish="length")


def stable_text(text: str, stops: tuple[str, ...]) -> str:
    """As much of a reply so far as no later token can change."""
    text = "" if may_open_thought(text) else _UNSTABLE_END.sub("", text)
    longest = max(map(len, stops), default=0)
    for at in range(max(0, len(text) - longest), len(text)):
        if any(stop.startswith(text[at:]) for stop in stops):
            return text[:at]
    return text


class CompletionWriter:
    """Writes one reply as a completion, or as the events of a stream."""

    def __init__(self, model: str, include_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._include_usage = include_usage
        self._sent = ""

    def body(self, reply: ModelOutput) -> Json:
        """The whole completion."""
        choice = {
            "index": 0,
            "message": _reply_message(reply),
            "logprobs": None,
            "finish_reason": _finish(reply),
        }
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def first_event(self) -> bytes:
        """The event that opens the stream."""
        return self._delta({"role": "assistant"})

    def text_events(self, text: str) -> Iterator[bytes]:
        """An event for the part of the text so far that has not been sent."""
        if text != self._sent and text.startswith(self._sent):
            piece, self._sent = text[len(self._sent) :], text
            yield self._delta({"content": piece})

    def last_events(self, reply: ModelOutput) -> Iterator[bytes]:
        """The events for the rest of the reply, its finish reason and its usage."""
        message = _reply_message(reply)
        calls = [{"index": at, **call} for at, call in enumerate(message.get("tool_calls", ()))]
        # What was sent starts the text, unless a late closing tag has shown it to be a thought.
        rest = reply.text.removeprefix(self._sent)
        if delta := drop_none(
            reasoning_content=message.get("reasoning_content"),
            content=rest or (None if self._sent else message["content"]),
            refusal=message["refusal"],
            tool_calls=calls or None,
        ):
            yield self._delta(delta)
        yield self._delta({}, _finish(reply))
        if self._include_usage:
            yield self._event([], _usage(reply))
        yield b"data: [DONE]\n\n"

    def _delta(self, delta: Json, finish: str | None = None) -> bytes:
        return self._event([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}])

    def _event(self, choices: list[Json], usage: Json | None = None) -> bytes:
        counted = {"usage": usage} if self._include_usage else {}
        chunk = {**self._head, "object": "chat.completion.chunk", "choices": choices, **counted}
        return f"data: {json.dumps(chunk)}\n\n".encode()


def _reply_message(reply: ModelOutput) -> Json:
    calls = [replace(call, id=f"call_{secrets.token_hex(12)}") for call in reply.tool_calls]
    refusal = reply.detail if reply.finish == "refused" else None
    message = {"role": "assistant", "content": reply.text or (None if refusal else "")}
    thought = drop_none(reasoning_content=reply.reasoning or None)
    return {**(assistant_message(reply.text, calls) if calls else message), "refusal": refusal, **thought}


def _finish(reply: ModelOutput) -> str:
    return "length" if reply.finish == "length" else "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: ModelOutput) -> Json:
    usage = reply.usage or Usage()
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
    }


class LocalUpstream:
    """An `Upstream` whose model runs in this process."""

    def __init__(self, name: str, subject: Subject, settings: ModelSettings) -> None:
        if subject.open is None:
            raise InputError(f"{name} reads no text, so it cannot be served. Name a language model.")
        self._name, self._model = name, subject.open()
        # A GGUF file's template is known only once it is loaded.
        self._native_tools = getattr(self._model, "takes_tools", subject.abilities.tools)
        self._model.check(Request(single_turn(None, "Hello")))
        self._engine = cast("LocalModel", self._model) if isinstance(settings, LocalSettings) else None
        self._temperature = settings.temperature if isinstance(settings, LocalSettings) else 0.0
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._running: set[asyncio.Task[ModelOutput]] = set()
        self._created = int(time.time())

    async def send(
        self, client: HttpRequest, choice: Choice | None = None, reason_first: bool = False
    ) -> HttpResponse:
        """Answer a request for a chat completion or for the list of models."""
        method, path = client.method, client.path.rstrip("/")
        if method == "POST" and path.endswith("/chat/completions"):
            try:
                chat = read_chat_request(json.loads(client.body), self._temperature)
                return await self._chat(LocalPrompt(chat, choice, reason_first, self._native_tools))
            except RecursionError:
                raise GuardError(400, "invalid_request", "The request is nested too deeply.") from None
        if (method, path) == ("GET", _MODELS):
            return as_json(200, {"object": "list", "data": [self._card(self._name)]})
        if method == "GET" and path.startswith(f"{_MODELS}/"):
            return as_json(200, self._card(unquote(path.removeprefix(f"{_MODELS}/"))))
        raise GuardError(
            404,
            "not_found",
            f"There is no {one_line(f'{method} {client.path}', 100)} here. A local model speaks Chat "
            "Completions only: POST /v1/chat/completions.",
        )

    async def ask(self, client: HttpRequest, model: str, request: Request) -> ModelOutput:
        """Make a remedy's own call to the same model."""
        try:
            async with self._slots:
                return await self._model.generate(request)
        except KnowdoError as error:
            return ModelOutput(finish="error", detail=str(error))

    async def close(self) -> None:
        """Cancel the replies in progress, and close the model."""
        await _stop(*self._running)
        await self._model.close()

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "knowdo"}

    async def _chat(self, prompt: LocalPrompt) -> HttpResponse:
        """Respond only after the first token, so that a request that fails can get an error status."""
        chat = prompt.chat
        completion = CompletionWriter(self._name, chat.include_usage)
        latest, progress = "", asyncio.Event()

        def watch(text: str) -> bool:
            nonlocal latest
            latest = before_stop(text, chat.stops)
            if chat.stream and prompt.text_only:
                progress.set()
            return latest != text

        async def events() -> AsyncGenerator[bytes, None]:
            yield completion.first_event()
            while not task.done():
                progress.clear()
                for event in completion.text_events(stable_text(latest, chat.stops)):
                    yield event
                await progress.wait()
            for event in completion.last_events(_result(task)):
                yield event

        task = asyncio.create_task(self._reply(prompt, watch))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: progress.set())
        try:
            await progress.wait()
        except asyncio.CancelledError:
            await _stop(task)
            raise
        reply = _result(task) if task.done() else None
        if reply and not chat.stream:
            return as_json(200, completion.body(reply))
        return HttpResponse(200, _EVENTS, Stream(events(), partial(_stop, task)))

    async def _reply(self, prompt: LocalPrompt, watch: Callable[[str], bool]) -> ModelOutput:
        request, engine = prompt.request, self._engine
        status, code = 400, "invalid_request"
        try:
            async with self._slots:
                self._model.check(request)
                status, code = 502, "model_error"
                reply = await (engine.generate(request, watch) if engine else self._model.generate(request))
        except ContextOverflow as error:
            message = f"The messages do not fit the model's context window: {error.detail}."
            raise GuardError(400, "context_length_exceeded", message) from None
        except KnowdoError as error:
            raise GuardError(status, code, str(error)) from None
        return prompt.read(reply, limited=engine is not None)


def _result(task: asyncio.Task[ModelOutput]) -> ModelOutput:
    if task.cancelled():
        raise GuardError(503, "shutting_down", "The model was closed before it had replied.")
    return task.result()


async def _stop(*tasks: asyncio.Task[ModelOutput]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
