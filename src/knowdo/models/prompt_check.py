"""Noticing from a server's usage figures that it dropped part of a prompt without an error.

Ollama cuts a prompt at its context length and drops old messages, and llama.cpp leaves out the tools where
a model's template has no place for them. A suspicious count is put to a test, so no guess stops a run.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from knowdo.core.calls import Reply, Request, conversation, prompt_text
from knowdo.models.limits import overflow, tools_refused
from knowdo.wire.common import obj, text_of

_PADDING = 48  # words, of a token each
_SMALLEST_WINDOW = 128
_MOST_CHARACTERS_A_TOKEN = 8
_MEND = (
    "Give the server a longer context and run the same command again. For Ollama, name the model as "
    "ollama:NAME, or set OLLAMA_CONTEXT_LENGTH."
)


class PromptCheck:
    """Watches the token counts of one server's replies."""

    def __init__(self, send: Callable[[Request], Awaitable[Reply]]) -> None:
        self._send, self._lock = send, asyncio.Lock()
        self._whole = 0.0
        """Prompts of up to this many characters are known to arrive whole."""
        self._most, self._sizes = 0, set[int]()
        """The highest count so far, and the characters of the prompts that had it."""
        self._counts_vary = self._tools_arrive = False

    async def verify(self, request: Request, reply: Reply) -> None:
        """Raise InputError if the model did not see all of the request."""
        if not reply.usage or not (tokens := reply.usage.input):
            return
        size = len(prompt_text(request))
        self._counts_vary |= self._most not in (0, tokens)
        self._tools_arrive |= bool(reply.tool_calls)
        doubts_tools = bool(request.tools) and "timings" in obj(reply.raw)  # the mark of llama.cpp
        if tokens >= self._most:
            self._most, self._sizes = tokens, {size, *(self._sizes if tokens == self._most else ())}
        doubts_length = self._is_suspicious(request, reply, tokens, size)
        if not (doubts_tools or doubts_length):
            return
        async with self._lock:
            if doubts_tools and not self._tools_arrive:
                if await self._count(replace(request, tools=(), must_call=False)) == tokens:
                    raise tools_refused("its chat template leaves them out")
                self._tools_arrive = True
            if doubts_length and size > self._whole:
                await self._test_length(request, tokens, size)

    def _is_suspicious(self, request: Request, reply: Reply, tokens: int, size: int) -> bool:
        is_ollama = obj(reply.raw).get("system_fingerprint") == "fp_ollama"
        has_history = sum(message["role"] != "system" for message in request.messages) > 1
        # Prompts of like size often share a count, so that is tested only well beyond the last test.
        shared = len(self._sizes) > 2 and size > 1.5 * self._whole
        is_stuck = tokens == self._most and (shared or size > 1.05 * min(self._sizes))
        at_a_limit = is_stuck or (tokens + 1) % _SMALLEST_WINDOW <= 1
        too_few = size > _MOST_CHARACTERS_A_TOKEN * tokens
        return (
            (at_a_limit and tokens >= _SMALLEST_WINDOW - 1)
            or (too_few and (is_ollama or self._counts_vary or tokens >= _SMALLEST_WINDOW))
            or (is_ollama and has_history)
        )

    async def _test_length(self, request: Request, tokens: int, size: int) -> None:
        """If words that are added to the oldest message add no tokens, the prompt is being cut."""
        messages = list(request.messages)
        at = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
        messages[at] = {**messages[at], "content": "a " * _PADDING + text_of(messages[at].get("content"))}
        padded = await self._count(replace(request, messages=tuple(messages)))
        if padded is None or padded - tokens >= _PADDING // 2:
            self._whole = size
        elif await self._count(Request(conversation(None, "a"))) == tokens:
            self._whole = float("inf")  # it reports one count for everything
        else:
            raise overflow(f"the server silently cut {size:,} characters to {tokens:,} tokens", _MEND)

    async def _count(self, request: Request) -> int | None:
        reply = await self._send(replace(request, max_tokens=1, want_probabilities=False))
        return reply.usage.input if reply.usage else None
