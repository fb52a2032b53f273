"""The one path to a model: stored calls are replayed, and new ones are paid for and stored."""

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from knowdo.core.calls import Model, Reply, Request, estimated_usage, prompt_text
from knowdo.core.errors import KnowdoError, Stopped, one_line
from knowdo.runs.budget import Budget
from knowdo.runs.store import Store

ERRORS_IN_A_ROW = 20


class Meter:
    def __init__(
        self,
        model: Model,
        store: Store,
        budget: Budget,
        default_max_tokens: int,
        concurrency: int,
        name: str,
        lenders: Sequence[Store] = (),
    ) -> None:
        """`lenders` are other runs of this model. What one holds under the same key is not paid for again."""
        self._name, self._lenders = name, lenders
        self._slots = asyncio.Semaphore(concurrency)
        self._model, self._store, self._budget = model, store, budget
        self._default_max_tokens = default_max_tokens
        self._failing: dict[str, str] = {}
        self._worked = False
        self._stop: KnowdoError | None = None

    async def call(self, key: str, request: Request) -> Reply:
        """The key, not the prompt, names a call: equal prompts under two keys are two draws."""
        # Unset fields are left out, so that adding one to Request keeps stored calls valid.
        fields = {**vars(request), "answers": request.answers and asdict(request.answers)}
        text = json.dumps({name: value for name, value in fields.items() if value})
        digest = hashlib.sha256(text.encode()).hexdigest()[:32]
        if stored := self._store.reply(key, digest):
            self._worked = True
            return stored[0]
        for lender in self._lenders:
            if (lent := lender.reply(key, digest)) and lent[0].finish != "error":
                self._worked = True
                return self._store.add_call(key, digest, text, *lent)
        try:
            async with self._slots, self._budget.call(lambda: self._most_tokens(request)):
                if self._stop:
                    raise self._stop
                started = time.monotonic()
                reply = await self._model.complete(request)
                usage = reply.usage or estimated_usage(request, reply)
                self._budget.tokens += usage.input + usage.output
            reply = self._store.add_call(
                key, digest, text, replace(reply, usage=usage), time.monotonic() - started
            )
            self._watch(key, reply)
        except KnowdoError as error:
            self._stop = self._stop or error
            raise self._stop from None
        return reply

    def _watch(self, key: str, reply: Reply) -> None:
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
        return len(prompt_text(request)) + (request.max_tokens or self._default_max_tokens)
