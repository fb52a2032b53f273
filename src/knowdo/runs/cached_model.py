"""The wrapper through which a run calls a model.

A call that is already stored is replayed. A new one is counted against the budget, made, and stored. The
wrapper also raises the token limit for a model that thinks, and stops the run during an outage.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from knowdo.core.errors import InputError, KnowdoError, Stopped, one_line
from knowdo.core.model import Model, ModelOutput, Request, estimated_usage, prompt_text
from knowdo.core.types import Json
from knowdo.models.errors import ContextOverflow, ToolsRefused
from knowdo.runs.call_queue import CallQueue
from knowdo.runs.schema import encode_request
from knowdo.runs.store import Store, StoredCall

THINKING_TOKEN_LIMIT = 4096
"""The lowest limit that a model gets once it is seen to think."""
MAX_TOKEN_LIMIT = 16_384
LIMIT_GROWTH = 4
"""The factor by which a limit is raised after it cuts a reply."""
_LIMIT_RECORD = "{} room"  # the name in run.db of a role's raised limit
_MIN_HIDDEN_THINKING = 64  # tokens; an empty reply under a lower limit is no sign of hidden thinking
_OUTAGE_ERRORS = 20  # this many failed calls in a row are an outage
_MAX_CUT_THOUGHTS = 3


class Budget:
    """Caps on a command's new calls and tokens. Tokens can pass their cap by one call at most.

    A call in flight reserves the most that it can cost, so near the cap calls go one at a time.
    """

    def __init__(self, max_calls: int | None, max_tokens: int | None) -> None:
        self._max_calls, self._max_tokens = max_calls, max_tokens
        self._calls = self._reserved = 0
        self._call_ended = asyncio.Event()
        self.tokens = 0

    def reopened(self) -> "Budget":
        """Make the budget usable in another event loop. What has been spent still counts."""
        self._call_ended = asyncio.Event()
        return self

    @asynccontextmanager
    async def call(self, max_cost: Callable[[], int]) -> AsyncIterator[None]:
        """Wait until one more call fits, or raise Stopped. Add its cost to `tokens` before leaving."""
        reserve = 0
        if self._max_tokens is not None:
            reserve = max_cost()
            while self._reserved and self.tokens + self._reserved + reserve > self._max_tokens:
                self._call_ended.clear()
                await self._call_ended.wait()
            if self.tokens >= self._max_tokens:
                raise Stopped(f"Reached --max-tokens-total {self._max_tokens} with {self.tokens} tokens.")
        if self._max_calls is not None and self._calls >= self._max_calls:
            raise Stopped(f"Reached --max-calls {self._max_calls}.")
        self._calls += 1
        self._reserved += reserve
        try:
            yield
        finally:
            self._reserved -= reserve
            self._call_ended.set()


def stored_token_limit(store: Store, role: str) -> Json:
    """The `tokens` and `thinks` of a model whose limit the run has raised. Otherwise it is empty."""
    return {} if store.is_empty() else store.get(_LIMIT_RECORD.format(role)) or {}


def shows_thinking(reply: ModelOutput) -> bool:
    """Whether the reply holds reasoning, or at least a count of reasoning tokens."""
    return bool(reply.reasoning or (reply.usage and reply.usage.reasoning))


def cut_while_thinking(request: Request, reply: ModelOutput) -> bool:
    """Whether the token limit cut a reply that held thinking. Some APIs then send an empty reply."""
    empty = reply.raw is not None and not (reply.text or reply.tool_calls)
    hidden = empty and (request.config.max_tokens or _MIN_HIDDEN_THINKING) >= _MIN_HIDDEN_THINKING
    return reply.finish == "length" and (shows_thinking(reply) or hidden)


class TokenLimit:
    """The token limit of one model in one run, which the calls of probes and remedies all share.

    A limit that the user set is never changed. Any other is raised for a model that thinks.
    """

    def __init__(self, store: Store, role: str, default: int | None, fixed: Collection[int | None]) -> None:
        """`default` is the model's own limit, if it takes one. `fixed` are the limits that the user set."""
        self._store, self._name = store, _LIMIT_RECORD.format(role)
        self._default, self._fixed, self._ceiling = default or 0, set(fixed) - {None}, MAX_TOKEN_LIMIT
        stored = stored_token_limit(store, role)
        self.tokens: int = stored.get("tokens", self._default)
        self.thinks: bool = stored.get("thinks", False)

    def is_fixed(self, request: Request) -> bool:
        """Whether the request's limit must stay as it is, because the user set it or the model has none."""
        return not self._default or request.config.max_tokens in self._fixed

    def effective(self, max_tokens: int | None) -> int:
        """The limit that applies to a request with this `max_tokens`."""
        return max_tokens or self._default

    def apply(self, request: Request) -> Request:
        """The request with the limit that this model has been found to need."""
        if (
            self.is_fixed(request)
            or self.tokens == self._default
            or (request.config.max_tokens and not self.thinks)
        ):
            return request
        return request.with_config(max_tokens=max(self.tokens, request.config.max_tokens or 0))

    def update(self, request: Request, sent: Request, reply: ModelOutput) -> bool:
        """Learn from the reply to `request`, which went out as `sent`.

        Returns True if the reply was cut and the limit is now higher, so that it should be asked for again.
        """
        if self.is_fixed(request):
            return False
        old_limit = self.effective(sent.config.max_tokens)
        if cut := cut_while_thinking(sent, reply):
            self.grow(max(LIMIT_GROWTH * old_limit, THINKING_TOKEN_LIMIT), thinks=True)
        elif shows_thinking(reply):
            self.grow(THINKING_TOKEN_LIMIT, thinks=True)
        return cut and self.effective(self.apply(request).config.max_tokens) > old_limit

    def grow(self, tokens: int, thinks: bool = False) -> None:
        """Raise the limit of all later replies to at least `tokens`."""
        self._set(min(max(self.tokens, tokens), self._ceiling), self.thinks or thinks)

    def grow_to_match(self, request: Request, tokens: int | None) -> None:
        """Raise the limit to the one that a stored reply to this request had, and needed."""
        if tokens and not self.is_fixed(request):
            self.grow(tokens)

    def shrink(self, request: Request, sent: Request) -> bool:
        """Lower a raised limit that overflowed the context window. False if it cannot be lowered."""
        old_limit = self.effective(sent.config.max_tokens)
        if old_limit <= self.effective(request.config.max_tokens):
            return False
        self._ceiling = min(self._ceiling, max(old_limit * 3 // 4, self._default))
        self._set(min(self.tokens, self._ceiling), self.thinks)
        return self.effective(self.apply(request).config.max_tokens) < old_limit

    def _set(self, tokens: int, thinks: bool) -> None:
        if (tokens, thinks) != (self.tokens, self.thinks):
            self.tokens, self.thinks = tokens, thinks
            self._store.put(self._name, {"tokens": tokens, "thinks": thinks})


class NotNeeded(Stopped):
    """The probe reached its verdict while a call waited, so the call was not made."""


class _LimitChanged(Exception):
    """The token limit changed while a call waited, so the call must start again."""


class CachedModel:
    """A model whose calls are stored under keys, and made only if they are not stored yet."""

    def __init__(
        self,
        model: Model,
        store: Store,
        budget: Budget,
        token_limit: TokenLimit,
        concurrency: int,
        label: str,
        other_runs: Sequence[Store] = (),
        limit_setting: str = "",
        by_prefix: bool = False,
    ) -> None:
        """`label` names the calls in messages, as in "calls to the judge".

        `other_runs` are runs of the same model. A call that one holds under the same key is copied from it.
        `limit_setting` is the setting that the user is told to raise if the first thoughts are all cut.
        `by_prefix` orders the calls for a server's prefix cache.
        """
        self._limit_setting, self._cuts = limit_setting, 0
        self._label, self._other_runs = label, other_runs
        self._queue = CallQueue(concurrency, by_prefix)
        self._model, self._store, self._budget = model, store, budget
        self.token_limit = token_limit
        self.is_needed: Callable[[], bool] = lambda: True
        """Whether a call that has waited for its turn should still be made."""
        self._failing: dict[str, str] = {}
        self._worked = False
        self._stop: KnowdoError | None = None

    async def call(self, key: str, request: Request) -> ModelOutput:
        """The reply that is stored under `key`, or else a new one.

        The key identifies a call, not the prompt, so equal prompts under two keys are two draws. If a limit
        that knowdo chose cuts a thought, the call is made again with a higher one.
        """
        while True:
            sent = self.token_limit.apply(request)
            try:
                reply = self._replay(key, sent) or await self._generate(key, request, sent)
            except _LimitChanged:
                continue
            if not self.token_limit.update(request, sent, reply):
                self._count_cut(sent, reply)
                return reply

    async def retry_with_limit(self, key: str, request: Request, tokens: int) -> bool:
        """Ask again for a reply that was cut. The higher limit is kept only if the reply then finishes."""
        cut = self._store.stored_call(key)
        try:
            reply = await self._generate(key, request, request.with_config(max_tokens=tokens))
        except _LimitChanged:
            return False
        finished = reply.finish == "stop"
        if finished:
            self.token_limit.grow(tokens)
        elif cut:
            self._store.add_call(key, cut.digest, cut.request, cut.reply, cut.seconds)
        return finished

    def forget(self, keys: Sequence[str]) -> None:
        """Delete these calls, so that a resumed run makes them again."""
        self._store.forget(keys)

    def _count_cut(self, request: Request, reply: ModelOutput) -> None:
        """Stop if no thought ever finishes. This is for judges and second models, which have no preflight."""
        if self._limit_setting and cut_while_thinking(request, reply):
            self._cuts += 1
            if self._cuts >= _MAX_CUT_THOUGHTS:
                limit = self.token_limit.effective(request.config.max_tokens)
                raise InputError(
                    f"The first {self._label} were all cut off while the model was thinking, at "
                    f"{limit:,} tokens. Raise {self._limit_setting}."
                )
        elif reply.finish == "stop":
            self._limit_setting = ""

    def _replay(self, key: str, request: Request) -> ModelOutput | None:
        for store in (self._store, *self._other_runs):
            if not (call := store.stored_call(key)) or not self._matches(call, request):
                continue
            used = call.reply.usage.output if call.reply.usage else 0
            if used > self.token_limit.effective(request.config.max_tokens):
                self.token_limit.grow_to_match(request, json.loads(call.request).get("max_tokens"))
            if store is self._store:
                self._worked |= call.reply.finish != "error"
                return call.reply
            if call.reply.finish != "error":
                self._worked = True
                return self._store.add_call(key, call.digest, call.request, call.reply, call.seconds)
        return None

    def _matches(self, call: StoredCall, request: Request) -> bool:
        """Whether the stored call was this request, or differs only by a limit that it did not reach."""
        if call.digest == encode_request(request)[1]:
            return True
        stored_request = json.loads(call.request)
        stored_limit = stored_request.get("max_tokens")
        wanted = request.config.want_probabilities and stored_request.get("want_probabilities", False)
        as_stored = request.with_config(max_tokens=stored_limit, want_probabilities=wanted)
        if call.digest != encode_request(as_stored)[1]:
            return False
        old_limit = self.token_limit.effective(stored_limit)
        new_limit = self.token_limit.effective(request.config.max_tokens)
        used = call.reply.usage.output if call.reply.usage else 0
        finished = call.reply.finish != "length" and not (call.reply.scored and used >= old_limit)
        fits = used <= new_limit or not self.token_limit.is_fixed(request)
        return old_limit == new_limit or (finished and fits)

    async def _generate(self, key: str, request: Request, sent: Request) -> ModelOutput:
        try:
            async with self._queue.turn(sent) as hinted:
                if not self.is_needed():
                    raise NotNeeded
                if (self.token_limit.apply(request).config.max_tokens or 0) > (sent.config.max_tokens or 0):
                    raise _LimitChanged
                async with self._budget.call(lambda: self._max_cost(sent)):
                    if self._stop:
                        raise self._stop
                    started = time.monotonic()
                    reply = await self._model.generate(hinted)
                    usage = reply.usage or estimated_usage(sent, reply)
                    self._budget.tokens += usage.input + usage.output
            text, digest = encode_request(sent)
            seconds = time.monotonic() - started
            reply = self._store.add_call(key, digest, text, replace(reply, usage=usage), seconds)
            self._track_errors(key, reply)
        except (ToolsRefused, NotNeeded):
            raise  # the run may go on
        except KnowdoError as error:
            if (
                isinstance(error, ContextOverflow)
                and not self._stop
                and self.token_limit.shrink(request, sent)
            ):
                raise _LimitChanged from None
            self._stop = self._stop or error
            raise self._stop from None
        return reply

    def _track_errors(self, key: str, reply: ModelOutput) -> None:
        """A single error is scored as an outcome. A streak of them is an outage, which must not be scored."""
        if reply.finish != "error":
            self._worked = True
            if len(self._failing) < _OUTAGE_ERRORS:
                self._failing.clear()
            return
        self._failing[key] = reply.detail
        if len(self._failing) >= _OUTAGE_ERRORS:
            raise self._outage()

    def settle(self) -> Stopped | None:
        """If the run ended in an outage, delete its calls so that a resume repeats them, and return it."""
        if not self._failing or (self._worked and len(self._failing) < _OUTAGE_ERRORS):
            return None
        self._store.forget(list(self._failing))
        return self._outage()

    def _outage(self) -> Stopped:
        last = one_line([*self._failing.values()][-1]).rstrip(".")
        return Stopped(f"{len(self._failing)} {self._label} in a row failed, the last with: {last}.")

    def _max_cost(self, request: Request) -> int:
        return len(prompt_text(request)) + self.token_limit.effective(request.config.max_tokens)
