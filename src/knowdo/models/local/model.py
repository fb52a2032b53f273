"""A local model that generates text, scores the legal answers, or generates and then scores."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from knowdo.core.conversation import Message, assistant_message
from knowdo.core.errors import InputError, Stopped, one_line
from knowdo.core.model import Answers, ModelOutput, Request, Usage
from knowdo.core.seeds import Rng
from knowdo.core.thinking import may_open_thought, open_thought, split_reasoning
from knowdo.core.types import Json
from knowdo.models.errors import overflow_error
from knowdo.models.local.backend import Backend, Batcher, PlainBackend, Query
from knowdo.models.local.chat import Chat, Tokens
from knowdo.models.local.int8 import quantise, require_int8
from knowdo.models.local.loading import (
    best_backend,
    context_length,
    end_tokens,
    fingerprint,
    load_network,
    pick_device,
    pick_dtype,
    sample_tokens,
)
from knowdo.models.local.packed import PackedBackend
from knowdo.models.settings import LocalSettings

_MIN_DRAFT_MATCH = 2
_MAX_DRAFT = 8
DEFAULT_MAX_TOKENS = 256
_ANSWER_ROOM = 32  # tokens kept free in the context window for the marker and the answer
_SMALL_BATCH = 6  # the most queries in a batch for which tokens are drafted
_CUT_NOTE = (
    "Some rationales reached max_tokens; the answer was scored after the cut. Raise max_tokens to avoid that."
)


@dataclass(frozen=True)
class TextCompletion:
    """Tokens that follow a prefix, with the end token if one was sampled.

    A trainer scores these very tokens, so nothing is lost by decoding and encoding them again.
    """

    prefix: Tokens
    tokens: Tokens
    logprobs: tuple[float, ...] = ()
    """The log-probability with which each token was sampled, temperature included."""

    @property
    def branches(self) -> tuple[Tokens, ...]:
        """The token sequences that must be scored, of which there is only one."""
        return (self.tokens,)


@dataclass(frozen=True)
class ChoiceCompletion:
    """One answer, sampled among the legal ones. Each branch holds the tokens of an answer."""

    prefix: Tokens
    branches: tuple[Tokens, ...]
    chosen: int
    logprobs: tuple[float]


Completion = TextCompletion | ChoiceCompletion


def continuations(branch: Tokens, branches: tuple[Tokens, ...]) -> list[int]:
    """Return the next tokens of the branches that start with this one, as 12 starts with 1."""
    size = len(branch)
    return sorted({other[size] for other in branches if len(other) > size and other[:size] == branch})


class NanOutput(InputError):
    """The network's output contained NaN."""


@dataclass(frozen=True)
class _Sampler:
    rng: Rng
    temperature: float
    log: list[Completion] | None = None

    def logprob(self, logprobs: NDArray[np.floating], drawn: int) -> float:
        scaled = logprobs.astype(float) / (self.temperature or 1.0)
        return float(scaled[drawn] - scaled.max() - np.log(np.exp(scaled - scaled.max()).sum()))

    def draw(self, logprobs: NDArray[np.floating]) -> int:
        if self.temperature > 0:
            temperature = max(self.temperature, 1e-30)  # less would overflow float32, and draw no differently
            totals = np.exp((logprobs - logprobs.max()) / temperature).cumsum(dtype=float)
            return int(totals.searchsorted(self.rng.random() * totals[-1], side="right"))
        return int(self.rng.choice(np.flatnonzero(logprobs == logprobs.max())))


def draft_tokens(tokens: Tokens) -> Tokens:
    """Guess the next tokens by prompt lookup: copy what followed the last few tokens earlier in the text.

    The longer the match, the more tokens are copied.
    """
    best, after = 0, 0
    for end in range(len(tokens) - 1, 0, -1):
        length = 0
        while length < min(end, _MAX_DRAFT) and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        if length > best:
            best, after = length, end
            if best == _MAX_DRAFT:
                break
    return tokens[after : after + best] if best >= _MIN_DRAFT_MATCH else ()


def load_model(name: str, chat: Chat, settings: LocalSettings) -> "LocalModel":
    """Load a model's weights, and wrap them in the fastest backend that gives the same results."""
    device = pick_device(settings.device)
    if quantised := settings.dtype == "int8":
        require_int8(device)
    dtype = pick_dtype("auto" if quantised else settings.dtype, device)
    network = load_network(name, device, dtype)
    identity: Json = {"dtype": str(dtype).removeprefix("torch."), "weights": fingerprint(network)}
    if quantised:
        identity["dtype"] = "int8"
        quantise(network)
    if chat.may_think:
        identity["thinking"] = settings.thinking is not False
    backend = best_backend(network, sample_tokens(chat), settings.cache_tokens)
    return LocalModel(network, backend, chat, settings, identity)


class LocalModel:
    """A Hugging Face model in this process. Concurrent requests share forward passes."""

    def __init__(
        self, network: Any, backend: Backend, chat: Chat, settings: LocalSettings, identity: Json
    ) -> None:
        self.identity, self._chat, self._settings = identity, chat, settings
        self._window, self._ends = context_length(network), end_tokens(network, chat)
        self.batcher = Batcher(backend)
        self._notes: tuple[str, ...] = ()
        if isinstance(backend, PlainBackend):
            self._notes += ("This architecture cannot share a cache, so it ran on the slower plain path.",)
        if not chat.templated:
            self._notes += ("The model has no chat template, so prompts were given as plain dialogue.",)

    def check(self, request: Request) -> None:
        """Raise InputError if the prompt does not fit the context window."""
        self._tokens_left(self._chat.encode(self._chat.render(request.messages, tools=request.tools)))

    async def generate(
        self,
        request: Request,
        watch: Callable[[str], bool] | None = None,
        log: list[Completion] | None = None,
    ) -> ModelOutput:
        """Return the model's reply.

        After each token of a free reply, `watch` is called with the text so far, without any thinking, and
        ends the reply by returning True. The sampled tokens and their log-probabilities are appended to
        `log`.
        """
        answers = request.config.answers
        temperature = (
            self._settings.temperature if request.config.temperature is None else request.config.temperature
        )
        sampler = _Sampler(np.random.default_rng(request.config.seed), temperature, log)
        thinking = self._settings.thinking is not False
        thinks = thinking and self._chat.may_think
        prompt, opening = self._chat.opening(request.messages, thinking, request.tools)
        # A model that thinks is not prefilled, since the prefill would take the place of its thought.
        if is_prefilled := bool(request.config.prefill.replaces and not thinks):
            *before, last = request.messages
            shown: Message = {
                **last,
                "content": last["content"].removesuffix(request.config.prefill.replaces).rstrip(),
            }
            prompt = self._chat.opening([*before, shown] if shown["content"] else before, thinking)[0]
        prefill = (
            self._chat.call_opening
            if request.config.must_call and request.tools
            else request.config.prefill.text
        )
        bare_prompt = prompt
        if prefill and not thinks:
            prompt, opening = prompt + prefill, prefill
        limit = request.config.max_tokens or DEFAULT_MAX_TOKENS
        if answers is None or self._settings.mode == "generate":
            until = re.compile(request.config.prefill.until or "(?!)")

            def should_stop(text: str) -> bool:
                visible = split_reasoning(opening + text)[1]
                return bool((watch and watch(visible)) or until.search(visible))

            text, usage, truncated = await self._generate(prompt, limit, sampler, should_stop)
            reply = self._reply(opening + text, usage, truncated, sampler)
            if not truncated and (
                calls := self._chat.calls(bare_prompt, prompt[len(bare_prompt) :] + text, request.tools)
            ):
                reply = replace(reply, text="", tool_calls=calls, turn=assistant_message("", calls))
            return replace(reply, sent={**reply.sent, "lead": True}) if is_prefilled else reply
        if not (answers.reason_first or thinks):
            return await self._choose(prompt, "", "", answers, sampler)
        if not answers.reason_first:
            return await self._think_and_choose(prompt, opening, limit, answers, sampler)

        marker = re.compile(rf"{re.escape(answers.marker)}\s*[=:]\W*$")
        text, usage, truncated = await self._generate(
            prompt,
            limit,
            sampler,
            lambda text: bool(marker.search(text)) and not open_thought(opening + text),
        )
        if open_thought(opening + text):
            return self._reply(opening + text, usage, truncated, sampler)
        rationale = marker.sub("", text) if marker.search(text) else text.rstrip() + "\n"
        return await self._choose(
            prompt, opening, rationale, answers, sampler, usage, (_CUT_NOTE,) if truncated else ()
        )

    async def close(self) -> None:
        """Stop the worker thread. The weights stay loaded."""
        self.batcher.close()

    def reopened(self) -> "LocalModel":
        """Return this model, ready for use in another event loop with the same weights and cache."""
        self.batcher = Batcher(self.batcher.backend)
        return self

    def with_settings(self, settings: LocalSettings) -> "LocalModel":
        """Return a model with the same weights and cache, which samples by other settings."""
        other = copy.copy(self)
        other._settings = settings
        return other

    async def _think_and_choose(
        self, prompt: str, opening: str, limit: int, answers: Answers, sampler: _Sampler
    ) -> ModelOutput:
        """Let the model write its thought, if it starts one, and score the answers after it."""

        def is_over(text: str) -> bool:
            return not (open_thought(opening + text) or may_open_thought(opening + text))

        text, usage, truncated = await self._generate(prompt, limit, sampler, is_over)
        if open_thought(opening + text):
            return self._reply(opening + text, usage, truncated, sampler)
        has_thought = split_reasoning(opening + text)[1] != (opening + text).strip()
        thought = text.rstrip() + ("" if text.rstrip().endswith("|>") else "\n\n") if has_thought else ""
        return await self._choose(prompt, opening, thought, answers, sampler, usage)

    async def _choose(
        self,
        prompt: str,
        opening: str,
        written: str,
        answers: Answers,
        sampler: _Sampler,
        spent: Usage | None = None,
        notes: tuple[str, ...] = (),
    ) -> ModelOutput:
        """Score the legal answers after what the model has `written`, and sample one."""
        cue = f"{written}{answers.marker}:"
        prefix, branches = self._chat.with_endings(prompt + cue, tuple(f" {o}" for o in answers.options))
        if spent is None:
            self._tokens_left(prefix)
        scores = await self.score(prefix, branches)
        chosen = sampler.draw(scores)
        if sampler.log is not None:
            sampler.log.append(
                ChoiceCompletion(prefix, tuple(branches), chosen, (sampler.logprob(scores, chosen),))
            )
        reasoning, text = split_reasoning(f"{opening}{cue} {answers.options[chosen]}")
        spent = spent or Usage(len(prefix))
        probabilities = np.exp(scores - np.logaddexp.reduce(scores))
        return ModelOutput(
            text,
            reasoning,
            usage=Usage(spent.input, spent.output + len(branches[chosen])),
            probabilities=dict(zip(answers.options, probabilities.tolist(), strict=True)),
            scored=True,
            notes=self._notes + notes,
            sent={"temperature": sampler.temperature},
        )

    async def score(self, prefix: Tokens, branches: list[Tokens]) -> NDArray[np.float64]:
        """The log-probability of each branch after the prefix.

        If a branch is the start of another, as 1 is of 12, the mass that continues is not counted for it.
        """
        paths = tuple(sorted({branch[:end] for branch in branches for end in range(len(branch))}))
        rows = dict(zip(paths, await self._ask(Query(prefix, paths)), strict=True))
        scores = []
        for branch in branches:
            score = sum(float(rows[branch[:i]][token]) for i, token in enumerate(branch))
            if longer := continuations(branch, tuple(branches)):
                score += float(np.logaddexp.reduce(np.delete(rows[branch], longer), dtype=float))
            scores.append(score)
        return np.array(scores)

    async def _generate(
        self, prompt: str, limit: int, sampler: _Sampler, should_stop: Callable[[str], bool]
    ) -> tuple[str, Usage, bool]:
        """Generate text. Return it, its token usage, and whether a limit truncated it."""
        prefix = self._chat.encode(prompt)
        written: list[int] = []
        logprobs: list[float] = []
        text = ""

        def finish(truncated: bool) -> tuple[str, Usage, bool]:
            if sampler.log is not None:
                sampler.log.append(TextCompletion(prefix, tuple(written), tuple(logprobs)))
            return text, Usage(len(prefix), len(written)), truncated

        limit = min(limit, self._tokens_left(prefix))
        while len(written) < limit:
            tokens = (*prefix, *written)
            drafted = self._draft(tokens)[: limit - len(written) - 1]
            paths = tuple(drafted[:end] for end in range(len(drafted) + 1))
            rows = await self._ask(Query(tokens, paths, continued=not drafted))
            # Each token is sampled as it would be without a draft, so drafts change only the speed.
            for row, guess in zip(rows, (*drafted, None), strict=True):
                written.append(token := sampler.draw(row))
                if sampler.log is not None:
                    logprobs.append(sampler.logprob(row, token))
                if token in self._ends or should_stop(text := self._chat.decode(written)):
                    return finish(truncated=False)
                if token != guess:
                    break
        return finish(truncated=True)

    def _draft(self, tokens: Tokens) -> Tokens:
        """Draft tokens for speculative decoding, if the batch is small.

        A pass over few tokens is bound by memory, so a few more are nearly free. In a full batch they are
        not.
        """
        backend = self.batcher.backend
        if self.batcher.batch_size > _SMALL_BATCH or not isinstance(backend, PackedBackend):
            return ()
        drafted = draft_tokens(tokens)
        return drafted if len(tokens) + len(drafted) <= backend.max_length else ()

    async def _ask(self, query: Query) -> NDArray[np.float32]:
        try:
            logprobs = (await self.batcher.ask(query)).numpy()
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise Stopped(f"Out of memory ({one_line(error, 80)}). Lower --set cache_tokens=N.") from None
        if np.isnan(logprobs).any():
            raise NanOutput("The model's scores are not numbers. Try --set dtype=float32.")
        return logprobs

    def _tokens_left(self, prefix: Tokens) -> int:
        room = self._window - len(prefix) - _ANSWER_ROOM
        if room <= 0:
            raise overflow_error(f"{len(prefix):,} tokens and an answer, against {self._window:,}")
        return room

    def _reply(self, written: str, usage: Usage, truncated: bool, sampler: _Sampler) -> ModelOutput:
        reasoning, text = split_reasoning(written)
        sent = {"temperature": sampler.temperature}
        return ModelOutput(
            text,
            reasoning,
            finish="length" if truncated else "stop",
            usage=usage,
            notes=self._notes,
            sent=sent,
        )
