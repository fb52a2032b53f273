"""The one path to a model: stored calls are replayed, and new ones are budgeted, made and stored."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from knowdo.core.errors import InputError, KnowdoError, Stopped, one_line
from knowdo.core.model import Model, ModelOutput, Request, estimated_usage, prompt_text
from knowdo.core.types import Json
from knowdo.models.limits import Overflow, ToolsRefused
from knowdo.runs.schema import encode_request
from knowdo.runs.store import Store, StoredCall


class Budget:
    """Calls never pass their cap, and tokens pass theirs by one call at most.

    A call in flight holds the most that it can cost, so near the cap calls go one at a time.
    """

    def __init__(self, max_calls: int | None, max_tokens: int | None) -> None:
        self._max_calls, self._max_tokens = max_calls, max_tokens
        self._calls = self._held = 0
        self._settled = asyncio.Event()
        self.tokens = 0

    def reopened(self) -> "Budget":
        """For another event loop, with what has been spent."""
        self._settled = asyncio.Event()
        return self

    @asynccontextmanager
    async def call(self, most_tokens: Callable[[], int]) -> AsyncIterator[None]:
        """Wait for room for one call. Add what it cost to `tokens` before leaving."""
        hold = 0
        if self._max_tokens is not None:
            hold = most_tokens()
            while self._held and self.tokens + self._held + hold > self._max_tokens:
                self._settled.clear()
                await self._settled.wait()
            if self.tokens >= self._max_tokens:
                raise Stopped(f"Reached --max-tokens-total {self._max_tokens} with {self.tokens} tokens.")
        if self._max_calls is not None and self._calls >= self._max_calls:
            raise Stopped(f"Reached --max-calls {self._max_calls}.")
        self._calls += 1
        self._held += hold
        try:
            yield
        finally:
            self._held -= hold
            self._settled.set()


THINKER_TOKENS = 4096
MOST_TOKENS = 16_384
GROWTH = 4
_NAME = "{} room"
_SHORT = 64  # tokens; an empty reply under a lower limit is no sign of hidden thinking


def stored_room(store: Store, role: str) -> Json:
    """The `tokens` and `thinks` of a model whose room has grown; otherwise empty."""
    return {} if store.is_empty() else store.get(_NAME.format(role)) or {}


def shows_thinking(reply: ModelOutput) -> bool:
    """Whether the model thought, in words or only by the count of its reasoning tokens."""
    return bool(reply.reasoning or (reply.usage and reply.usage.reasoning))


def cut_while_thinking(request: Request, reply: ModelOutput) -> bool:
    """Whether the limit ended a reply that held thinking. Some APIs hide it all, and send nothing."""
    empty = reply.raw is not None and not (reply.text or reply.tool_calls)
    hidden = empty and (request.config.max_tokens or _SHORT) >= _SHORT
    return reply.finish == "length" and (shows_thinking(reply) or hidden)


class TokenLimit:
    """The token limit of one model in one run. Knowing, doing and the calls of remedies all share it.

    A limit that the user set is never changed. Any other is raised for a model that thinks.
    """

    def __init__(self, store: Store, role: str, default: int | None, fixed: Collection[int | None]) -> None:
        """`default` is the model's own limit, if it takes one. `fixed` are the limits that the user set."""
        self._store, self._name = store, _NAME.format(role)
        self._default, self._fixed, self._most = default or 0, set(fixed) - {None}, MOST_TOKENS
        stored = stored_room(store, role)
        self.tokens: int = stored.get("tokens", self._default)
        self.thinks: bool = stored.get("thinks", False)

    def is_fixed(self, request: Request) -> bool:
        """Whether the request's limit is not ours to change."""
        return not self._default or request.config.max_tokens in self._fixed

    def limit(self, max_tokens: int | None) -> int:
        """The limit in force for a request that carries this one."""
        return max_tokens or self._default

    def fit(self, request: Request) -> Request:
        """The request with the room that this model has been found to need."""
        if (
            self.is_fixed(request)
            or self.tokens == self._default
            or (request.config.max_tokens and not self.thinks)
        ):
            return request
        return request.with_config(max_tokens=max(self.tokens, request.config.max_tokens or 0))

    def learn(self, request: Request, sent: Request, reply: ModelOutput) -> bool:
        """Note the reply to `request`, as it was `sent`. True if it was cut and there is now more room."""
        if self.is_fixed(request):
            return False
        had = self.limit(sent.config.max_tokens)
        if cut := cut_while_thinking(sent, reply):
            self.grow(max(GROWTH * had, THINKER_TOKENS), thinks=True)
        elif shows_thinking(reply):
            self.grow(THINKER_TOKENS, thinks=True)
        return cut and self.limit(self.fit(request).config.max_tokens) > had

    def grow(self, tokens: int, thinks: bool = False) -> None:
        """Give every later reply at least this room."""
        self._set(min(max(self.tokens, tokens), self._most), self.thinks or thinks)

    def needed(self, request: Request, tokens: int | None) -> None:
        """A stored reply to this request had this limit and needed it, so new replies get it too."""
        if tokens and not self.is_fixed(request):
            self.grow(tokens)

    def shrink(self, request: Request, sent: Request) -> bool:
        """Take back room that did not fit the context window beside the prompt. False if none was added."""
        had = self.limit(sent.config.max_tokens)
        if had <= self.limit(request.config.max_tokens):
            return False
        self._most = min(self._most, max(had * 3 // 4, self._default))
        self._set(min(self.tokens, self._most), self.thinks)
        return self.limit(self.fit(request).config.max_tokens) < had

    def _set(self, tokens: int, thinks: bool) -> None:
        if (tokens, thinks) != (self.tokens, self.thinks):
            self.tokens, self.thinks = tokens, thinks
            self._store.put(self._name, {"tokens": tokens, "thinks": thinks})


ERRORS_IN_A_ROW = 20
CUTS_IN_A_ROW = 3


class _RoomChanged(Exception):
    """The call is to be made under the limit that is now in force."""


class CachedModel:
    def __init__(
        self,
        model: Model,
        store: Store,
        budget: Budget,
        room: TokenLimit,
        concurrency: int,
        name: str,
        lenders: Sequence[Store] = (),
        limit_setting: str = "",
    ) -> None:
        """`lenders` are other runs of this model. What one holds under the same key is not paid for again.

        `limit_setting` is what the user is told to raise if the model's first thoughts are all cut.
        """
        self._limit_setting, self._cuts = limit_setting, 0
        self._name, self._lenders = name, lenders
        self._slots = asyncio.Semaphore(concurrency)
        self._model, self._store, self._budget = model, store, budget
        self.room = room
        self._failing: dict[str, str] = {}
        self._worked = False
        self._stop: KnowdoError | None = None

    async def call(self, key: str, request: Request) -> ModelOutput:
        """The key, not the prompt, names a call: equal prompts under two keys are two draws.

        A thought that a limit of ours cut is asked for again, with more room.
        """
        while True:
            sent = self.room.fit(request)
            try:
                reply = self._stored(key, sent) or await self._new(key, request, sent)
            except _RoomChanged:
                continue
            if not self.room.learn(request, sent, reply):
                self._count_cut(sent, reply)
                return reply

    async def try_room(self, key: str, request: Request, tokens: int) -> bool:
        """Ask again for a reply that was cut. The larger limit is kept only if the reply then finishes."""
        cut = self._store.stored_call(key)
        try:
            finished = (
                await self._new(key, request, request.with_config(max_tokens=tokens))
            ).finish == "stop"
        except _RoomChanged:
            return False
        if finished:
            self.room.grow(tokens)
        elif cut:
            self._store.add_call(key, cut.digest, cut.request, cut.reply, cut.seconds)
        return finished

    def forget(self, keys: Sequence[str]) -> None:
        """Have a resume make these calls again."""
        self._store.forget(keys)

    def _count_cut(self, request: Request, reply: ModelOutput) -> None:
        """A judge or a second model has no preflight, so it stops the run here if no thought of its ends."""
        if self._limit_setting and cut_while_thinking(request, reply):
            self._cuts += 1
            if self._cuts >= CUTS_IN_A_ROW:
                raise InputError(
                    f"The first {self._name} were all cut while it was thinking, at "
                    f"{self.room.limit(request.config.max_tokens):,} tokens. Raise {self._limit_setting}."
                )
        elif reply.finish == "stop":
            self._limit_setting = ""

    def _stored(self, key: str, request: Request) -> ModelOutput | None:
        for store in (self._store, *self._lenders):
            if not (call := store.stored_call(key)) or not self._answers(call, request):
                continue
            if call.reply.usage and call.reply.usage.output > self.room.limit(request.config.max_tokens):
                self.room.needed(request, json.loads(call.request).get("max_tokens"))
            if store is self._store:
                self._worked |= call.reply.finish != "error"
                return call.reply
            if call.reply.finish != "error":
                self._worked = True
                return self._store.add_call(key, call.digest, call.request, call.reply, call.seconds)
        return None

    def _answers(self, call: StoredCall, request: Request) -> bool:
        """Whether it is the reply to this request, or to the same one under a limit that it did not reach."""
        if call.digest == encode_request(request)[1]:
            return True
        then = json.loads(call.request)
        limit = then.get("max_tokens")
        wanted = request.config.want_probabilities and then.get("want_probabilities", False)
        if call.digest != encode_request(request.with_config(max_tokens=limit, want_probabilities=wanted))[1]:
            return False
        had, has = self.room.limit(limit), self.room.limit(request.config.max_tokens)
        used = call.reply.usage.output if call.reply.usage else 0
        finished = call.reply.finish != "length" and not (call.reply.scored and used >= had)
        return had == has or (finished and (used <= has or not self.room.is_fixed(request)))

    async def _new(self, key: str, request: Request, sent: Request) -> ModelOutput:
        try:
            async with self._slots:
                if (self.room.fit(request).config.max_tokens or 0) > (sent.config.max_tokens or 0):
                    raise _RoomChanged
                async with self._budget.call(lambda: self._most_tokens(sent)):
                    if self._stop:
                        raise self._stop
                    started = time.monotonic()
                    reply = await self._model.generate(sent)
                    usage = reply.usage or estimated_usage(sent, reply)
                    self._budget.tokens += usage.input + usage.output
            text, digest = encode_request(sent)
            seconds = time.monotonic() - started
            reply = self._store.add_call(key, digest, text, replace(reply, usage=usage), seconds)
            self._watch(key, reply)
        except ToolsRefused:
            raise  # the run may go on without them
        except KnowdoError as error:
            if isinstance(error, Overflow) and not self._stop and self.room.shrink(request, sent):
                raise _RoomChanged from None
            self._stop = self._stop or error
            raise self._stop from None
        return reply

    def _watch(self, key: str, reply: ModelOutput) -> None:
        """A lone error is an outcome. A streak is an outage, which must not be scored."""
        if reply.finish != "error":
            self._worked = True
            if len(self._failing) < ERRORS_IN_A_ROW:
                self._failing.clear()
            return
        self._failing[key] = reply.detail
        if len(self._failing) >= ERRORS_IN_A_ROW:
            raise self._outage()

    def settle(self) -> Stopped | None:
        """At the end of a run, take back the calls of an outage so that a resume makes them again."""
        if not self._failing or (self._worked and len(self._failing) < ERRORS_IN_A_ROW):
            return None
        self._store.forget(list(self._failing))
        return self._outage()

    def _outage(self) -> Stopped:
        last = one_line([*self._failing.values()][-1]).rstrip(".")
        return Stopped(f"{len(self._failing)} {self._name} in a row failed, the last with: {last}.")

    def _most_tokens(self, request: Request) -> int:
        return len(prompt_text(request)) + self.room.limit(request.config.max_tokens)
