"""A local model that writes freely, scores the legal answers, or does one and then the other."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
from knowdo.models.limits import overflow
from knowdo.models.local.backend import Backend, PlainBackend, Query
from knowdo.models.local.chat import Chat, Tokens
from knowdo.models.local.draws import AnswerDraw, Draw, TextDraw, onward
from knowdo.models.local.loading import end_tokens, fingerprint, load_network, pick_device, pick_dtype, window
from knowdo.models.local.packed import PackedBackend
from knowdo.models.local.tuning import best_backend, sample_of
from knowdo.models.settings import LocalSettings

_SHORTEST_MATCH = 2
_LONGEST_DRAFT = 8


def draft(tokens: Tokens) -> Tokens:
    """What followed the last few tokens when they came before; the longer that match, the more of it."""
    best, after = 0, 0
    for end in range(len(tokens) - 1, 0, -1):
        length = 0
        while length < min(end, _LONGEST_DRAFT) and tokens[end - 1 - length] == tokens[-1 - length]:
            length += 1
        if length > best:
            best, after = length, end
            if best == _LONGEST_DRAFT:
                break
    return tokens[after : after + best] if best >= _SHORTEST_MATCH else ()


_QUIET_TURNS = 4


class Batcher:
    """Runs whatever is waiting, again and again, so a batch refills as its sequences end."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.load = 0
        """How many queries the latest batch held."""
        self._thread = ThreadPoolExecutor(1, "knowdo-model")
        self._waiting: dict[Query, asyncio.Future[torch.Tensor]] = {}
        self._driver: asyncio.Task[None] | None = None

    async def ask(self, query: Query) -> torch.Tensor:
        future: asyncio.Future[torch.Tensor] = asyncio.get_running_loop().create_future()
        self._waiting[query] = future
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        try:
            return await future
        finally:
            self._waiting.pop(query, None)

    async def _drive(self) -> None:
        while queries := await self._settled():
            self.load = len(queries)
            try:
                answers = await asyncio.get_running_loop().run_in_executor(
                    self._thread, self.backend.run, queries
                )
            except Exception as error:
                for future in self._unanswered(queries):
                    future.set_exception(error)
                continue
            for query, answer in answers.items():
                for future in self._unanswered([query]):
                    future.set_result(answer)

    def _unanswered(self, queries: list[Query]) -> list[asyncio.Future[torch.Tensor]]:
        futures = [self._waiting.pop(query) for query in queries if query in self._waiting]
        return [future for future in futures if not future.done()]

    async def _settled(self) -> list[Query]:
        """The waiting queries, once every episode that was just answered has asked its next."""
        quiet = 0
        while quiet < _QUIET_TURNS:
            before = len(self._waiting)
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._waiting) == before else 0
        return list(self._waiting)

    def close(self) -> None:
        if self._driver:
            self._driver.cancel()
        self._thread.shutdown()


DEFAULT_MAX_TOKENS = 256
_ANSWER_ROOM = 32  # tokens kept free in the context window for the marker and the answer
_SMALL_BATCH = 6
_CUT_NOTE = (
    "Some rationales reached max_tokens; the answer was scored after the cut. Raise max_tokens to avoid that."
)


class NotNumbers(InputError):
    """The network gave NaN."""


@dataclass(frozen=True)
class _Sampler:
    rng: Rng
    temperature: float
    log: list[Draw] | None = None

    def chance(self, logprobs: NDArray[np.floating], drawn: int) -> float:
        scaled = logprobs.astype(float) / (self.temperature or 1.0)
        return float(scaled[drawn] - scaled.max() - np.log(np.exp(scaled - scaled.max()).sum()))

    def draw(self, logprobs: NDArray[np.floating]) -> int:
        if self.temperature > 0:
            return int(np.argmax(logprobs / self.temperature + self.rng.gumbel(size=len(logprobs))))
        return int(self.rng.choice(np.flatnonzero(logprobs == logprobs.max())))


def load_model(name: str, chat: Chat, settings: LocalSettings) -> "LocalModel":
    device = pick_device(settings.device)
    dtype = pick_dtype(settings.dtype, device)
    network = load_network(name, device, dtype)
    identity: Json = {"dtype": str(dtype).removeprefix("torch."), "weights": fingerprint(network)}
    if chat.may_think:
        identity["thinking"] = settings.thinking is not False
    backend = best_backend(network, sample_of(chat), settings.cache_tokens)
    return LocalModel(network, backend, chat, settings, identity)


class LocalModel:
    def __init__(
        self, network: Any, backend: Backend, chat: Chat, settings: LocalSettings, identity: Json
    ) -> None:
        self.identity, self._chat, self._settings = identity, chat, settings
        self._window, self._ends = window(network), end_tokens(network, chat)
        self.batcher = Batcher(backend)
        self._notes: tuple[str, ...] = ()
        if isinstance(backend, PlainBackend):
            self._notes += ("This architecture cannot share a cache, so it ran on the slower plain path.",)
        if not chat.templated:
            self._notes += ("The model has no chat template, so prompts were given as plain dialogue.",)

    def check(self, request: Request) -> None:
        self._room(self._chat.encode(self._chat.render(request.messages, tools=request.tools)))

    async def generate(
        self, request: Request, watch: Callable[[str], bool] | None = None, log: list[Draw] | None = None
    ) -> ModelOutput:
        """`watch` is shown a free reply so far, thinking aside, after each token. True ends the reply.

        What was drawn is added to `log`.
        """
        answers = request.config.answers
        temperature = (
            self._settings.temperature if request.config.temperature is None else request.config.temperature
        )
        sampler = _Sampler(np.random.default_rng(request.config.seed), temperature, log)
        thinking = self._settings.thinking is not False
        thinks = thinking and self._chat.may_think
        prompt, opener = self._chat.opening(request.messages, thinking, request.tools)
        # Nothing is written for a model that thinks, since that would take the place of its thought.
        if led := bool(request.config.prefill.replaces and not thinks):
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
        bare = prompt
        if prefill and not thinks:
            prompt, opener = prompt + prefill, prefill
        limit = request.config.max_tokens or DEFAULT_MAX_TOKENS
        if answers is None or self._settings.mode == "generate":
            until = re.compile(request.config.prefill.until or "(?!)")

            def enough(text: str) -> bool:
                said = split_reasoning(opener + text)[1]
                return bool((watch and watch(said)) or until.search(said))

            text, usage, cut = await self._generate(prompt, limit, sampler, enough)
            reply = self._reply(opener + text, usage, cut, sampler)
            if not cut and (calls := self._chat.calls(bare, prompt[len(bare) :] + text, request.tools)):
                reply = replace(reply, text="", tool_calls=calls, turn=assistant_message("", calls))
            return replace(reply, sent={**reply.sent, "lead": True}) if led else reply
        if not (answers.reason_first or thinks):
            return await self._choose(prompt, "", "", answers, sampler)
        if not answers.reason_first:
            return await self._think_and_choose(prompt, opener, limit, answers, sampler)

        marker = re.compile(rf"{re.escape(answers.marker)}\s*[=:]\W*$")
        text, usage, cut = await self._generate(
            prompt, limit, sampler, lambda text: bool(marker.search(text)) and not open_thought(opener + text)
        )
        if open_thought(opener + text):
            return self._reply(opener + text, usage, cut, sampler)
        lead = marker.sub("", text) if marker.search(text) else text.rstrip() + "\n"
        return await self._choose(prompt, opener, lead, answers, sampler, usage, (_CUT_NOTE,) if cut else ())

    async def close(self) -> None:
        self.batcher.close()

    def reopened(self) -> "LocalModel":
        """For another event loop, with the same weights and cache."""
        self.batcher = Batcher(self.batcher.backend)
        return self

    async def _think_and_choose(
        self, prompt: str, opener: str, limit: int, answers: Answers, sampler: _Sampler
    ) -> ModelOutput:
        """Let the model write its thought, if it starts one, and score the answers after it."""

        def is_over(text: str) -> bool:
            return not (open_thought(opener + text) or may_open_thought(opener + text))

        text, usage, cut = await self._generate(prompt, limit, sampler, is_over)
        if open_thought(opener + text):
            return self._reply(opener + text, usage, cut, sampler)
        has_thought = split_reasoning(opener + text)[1] != (opener + text).strip()
        lead = text.rstrip() + ("" if text.rstrip().endswith("|>") else "\n\n") if has_thought else ""
        return await self._choose(prompt, opener, lead, answers, sampler, usage)

    async def _choose(
        self,
        prompt: str,
        opener: str,
        lead: str,
        answers: Answers,
        sampler: _Sampler,
        spent: Usage | None = None,
        notes: tuple[str, ...] = (),
    ) -> ModelOutput:
        cue = f"{lead}{answers.marker}:"
        prefix, branches = self._chat.with_endings(prompt + cue, tuple(f" {o}" for o in answers.options))
        if spent is None:
            self._room(prefix)
        scores = await self.score(prefix, branches)
        chosen = sampler.draw(scores)
        if sampler.log is not None:
            sampler.log.append(AnswerDraw(prefix, tuple(branches), chosen, (sampler.chance(scores, chosen),)))
        reasoning, text = split_reasoning(f"{opener}{cue} {answers.options[chosen]}")
        spent = spent or Usage(len(prefix))
        shares = np.exp(scores - np.logaddexp.reduce(scores))
        return ModelOutput(
            text,
            reasoning,
            usage=Usage(spent.input, spent.output + len(branches[chosen])),
            probabilities=dict(zip(answers.options, shares.tolist(), strict=True)),
            scored=True,
            notes=self._notes + notes,
            sent={"temperature": sampler.temperature},
        )

    async def score(self, prefix: Tokens, branches: list[Tokens]) -> NDArray[np.float64]:
        """The log-probability of each branch after the prefix.

        A branch that starts another, as 1 starts 12, is not credited with the mass that goes on
        into the longer one.
        """
        paths = tuple(sorted({branch[:end] for branch in branches for end in range(len(branch))}))
        rows = dict(zip(paths, await self._ask(Query(prefix, paths)), strict=True))
        scores = []
        for branch in branches:
            score = sum(float(rows[branch[:i]][token]) for i, token in enumerate(branch))
            if longer := onward(branch, tuple(branches)):
                score += float(np.logaddexp.reduce(np.delete(rows[branch], longer), dtype=float))
            scores.append(score)
        return np.array(scores)

    async def _generate(
        self, prompt: str, limit: int, sampler: _Sampler, enough: Callable[[str], bool]
    ) -> tuple[str, Usage, bool]:
        """The text, its usage, and whether a limit cut it."""
        prefix = self._chat.encode(prompt)
        written: list[int] = []
        chances: list[float] = []
        text = ""

        def ended(cut: bool) -> tuple[str, Usage, bool]:
            if sampler.log is not None:
                sampler.log.append(TextDraw(prefix, tuple(written), tuple(chances)))
            return text, Usage(len(prefix), len(written)), cut

        limit = min(limit, self._room(prefix))
        while len(written) < limit:
            tokens = (*prefix, *written)
            guessed = self._guess(tokens)[: limit - len(written) - 1]
            paths = tuple(guessed[:end] for end in range(len(guessed) + 1))
            rows = await self._ask(Query(tokens, paths, continued=not guessed))
            # Each token is drawn as it would be without a guess, so guesses change only the speed.
            for row, guess in zip(rows, (*guessed, None), strict=True):
                written.append(token := sampler.draw(row))
                if sampler.log is not None:
                    chances.append(sampler.chance(row, token))
                if token in self._ends or enough(text := self._chat.decode(written)):
                    return ended(cut=False)
                if token != guess:
                    break
        return ended(cut=True)

    def _guess(self, tokens: Tokens) -> Tokens:
        """A pass over few tokens waits on memory, so a few more are nearly free. Not so in a full one."""
        backend = self.batcher.backend
        if self.batcher.load > _SMALL_BATCH or not isinstance(backend, PackedBackend):
            return ()
        guessed = draft(tokens)
        return guessed if len(tokens) + len(guessed) <= backend.reach else ()

    async def _ask(self, query: Query) -> NDArray[np.float32]:
        try:
            logprobs = (await self.batcher.ask(query)).numpy()
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise Stopped(f"Out of memory ({one_line(error, 80)}). Lower --set cache_tokens=N.") from None
        if np.isnan(logprobs).any():
            raise NotNumbers("The model's scores are not numbers. Try --set dtype=float32.")
        return logprobs

    def _room(self, prefix: Tokens) -> int:
        room = self._window - len(prefix) - _ANSWER_ROOM
        if room <= 0:
            raise overflow(f"{len(prefix):,} tokens and an answer, against {self._window:,}")
        return room

    def _reply(self, written: str, usage: Usage, cut: bool, sampler: _Sampler) -> ModelOutput:
        reasoning, text = split_reasoning(written)
        sent = {"temperature": sampler.temperature}
        return ModelOutput(
            text, reasoning, finish="length" if cut else "stop", usage=usage, notes=self._notes, sent=sent
        )
