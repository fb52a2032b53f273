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
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast
from urllib.parse import unquote

from knowdo.core.agent import Choice, TextAnswer, ToolNameAnswer
from knowdo.core.conversation import ToolCall, assistant_message, single_turn
from knowdo.core.errors import InputError, KnowdoError, one_line
from knowdo.core.model import (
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
from knowdo.guard.local_request import ChatRequest, read_chat_request
from knowdo.models.agents import choice_request, free_request, parse_action, parse_tool_calls
from knowdo.models.errors import ContextOverflow
from knowdo.models.registry import Subject
from knowdo.models.settings import LocalSettings, ModelSettings
from knowdo.providers import text_tools
from knowdo.providers.common import drop_none

if TYPE_CHECKING:
    from knowdo.models.local.model import LocalModel

"""Fields that would change the reply, and the values at which they do not."""
"""More such fields, which at temperature 0 change nothing whatever their value."""
_UNSTABLE_END = re.compile(r"\s*(?:\ufffd{1,4}|</?[a-z]{0,8})\Z", re.I)
"""Half a character, or what may become a thought's tag."""
_MODELS = "/v1/models"
_EVENTS = (("content-type", "text/event-stream"), ("cache-control", "no-cache"))
_CallsByOption = dict[str, ToolCall]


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
