"""An `hf:` model or a `py:` function in the place of a Chat Completions server."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import TYPE_CHECKING, cast
from urllib.parse import unquote

from knowdo.core.agent import Choice
from knowdo.core.calls import Json, Reply, Request, conversation
from knowdo.core.errors import InputError, KnowdoError, one_line
from knowdo.guard.exchange import Answer, Incoming, Refusal, Stream, as_json
from knowdo.guard.local.asking import Asking, before_stop
from knowdo.guard.local.order import read_order
from knowdo.guard.local.writing import Completion, settled
from knowdo.models.limits import Overflow
from knowdo.models.registry import Subject
from knowdo.models.settings import LocalSettings, ModelSettings

if TYPE_CHECKING:
    from knowdo.models.local.model import LocalModel

_MODELS = "/v1/models"
_EVENTS = (("content-type", "text/event-stream"), ("cache-control", "no-cache"))


class LocalUpstream:
    def __init__(self, name: str, subject: Subject, settings: ModelSettings) -> None:
        if subject.open is None:
            raise InputError(f"{name} reads no text, so it cannot be served. Name a language model.")
        self._name, self._model = name, subject.open()
        # A GGUF file's template is known only once it is loaded.
        self._native_tools = getattr(self._model, "takes_tools", subject.abilities.tools)
        self._model.check(Request(conversation(None, "Hello")))
        self._engine = cast("LocalModel", self._model) if isinstance(settings, LocalSettings) else None
        self._temperature = settings.temperature if isinstance(settings, LocalSettings) else 0.0
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._running: set[asyncio.Task[Reply]] = set()
        self._created = int(time.time())

    async def send(
        self, incoming: Incoming, choice: Choice | None = None, reason_first: bool = False
    ) -> Answer:
        method, path = incoming.method, incoming.path.rstrip("/")
        if method == "POST" and path.endswith("/chat/completions"):
            try:
                order = read_order(json.loads(incoming.body), self._temperature)
                return await self._chat(Asking(order, choice, reason_first, self._native_tools))
            except RecursionError:
                raise Refusal(400, "invalid_request", "The request is nested too deeply.") from None
        if (method, path) == ("GET", _MODELS):
            return as_json(200, {"object": "list", "data": [self._card(self._name)]})
        if method == "GET" and path.startswith(f"{_MODELS}/"):
            return as_json(200, self._card(unquote(path.removeprefix(f"{_MODELS}/"))))
        raise Refusal(
            404,
            "not_found",
            f"There is no {one_line(f'{method} {incoming.path}', 100)} here. A local model speaks Chat "
            "Completions only: POST /v1/chat/completions.",
        )

    async def ask(self, incoming: Incoming, model: str, request: Request) -> Reply:
        try:
            async with self._slots:
                return await self._model.complete(request)
        except KnowdoError as error:
            return Reply(finish="error", detail=str(error))

    async def close(self) -> None:
        await _stop(*self._running)
        await self._model.close()

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "knowdo"}

    async def _chat(self, asking: Asking) -> Answer:
        """It waits for the first token, so that a request that cannot be served still gets its status."""
        order = asking.order
        completion = Completion(self._name, order.include_usage)
        latest, moved = "", asyncio.Event()

        def watch(text: str) -> bool:
            nonlocal latest
            latest = before_stop(text, order.stops)
            if order.stream and asking.plain:
                moved.set()
            return latest != text

        async def events() -> AsyncGenerator[bytes, None]:
            yield completion.opening()
            while not task.done():
                moved.clear()
                for event in completion.up_to(settled(latest, order.stops)):
                    yield event
                await moved.wait()
            for event in completion.ending(_result(task)):
                yield event

        task = asyncio.create_task(self._reply(asking, watch))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        task.add_done_callback(lambda _: moved.set())
        try:
            await moved.wait()
        except asyncio.CancelledError:
            await _stop(task)
            raise
        reply = _result(task) if task.done() else None
        if reply and not order.stream:
            return as_json(200, completion.whole(reply))
        return Answer(200, _EVENTS, Stream(events(), partial(_stop, task)))

    async def _reply(self, asking: Asking, watch: Callable[[str], bool]) -> Reply:
        request, engine = asking.request, self._engine
        status, code = 400, "invalid_request"
        try:
            async with self._slots:
                self._model.check(request)
                status, code = 502, "model_error"
                reply = await (engine.complete(request, watch) if engine else self._model.complete(request))
        except Overflow as error:
            message = f"The messages do not fit the model's context window: {error.detail}."
            raise Refusal(400, "context_length_exceeded", message) from None
        except KnowdoError as error:
            raise Refusal(status, code, str(error)) from None
        return asking.read(reply, limited=engine is not None)


def _result(task: asyncio.Task[Reply]) -> Reply:
    if task.cancelled():
        raise Refusal(503, "shutting_down", "The model was closed before it had replied.")
    return task.result()


async def _stop(*tasks: asyncio.Task[Reply]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
