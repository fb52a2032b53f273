"""An example for supervised fine-tuning, and the tokens that carry its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

from knowdo.core.agent import Situation
from knowdo.core.conversation import Message
from knowdo.core.errors import InputError
from knowdo.core.seeds import stream
from knowdo.core.thinking import open_thought
from knowdo.core.types import Json
from knowdo.models.local.chat import Chat, Tokens
from knowdo.models.local.model import TextCompletion, continuations
from knowdo.train.engine.packing import length

T = TypeVar("T")


@dataclass(frozen=True)
class SftExample:
    messages: tuple[Message, ...]
    reply: str
    options: Mapping[str, float] = field(default_factory=dict)
    """Where the reply is `MARKER: option` and no more, the weight of each option as its label."""
    ended: bool = True
    """The reply is whole, and was not cut by a budget."""
    place: str = ""
    """Where it is in the user's file."""
    echo: tuple[str, float] | None = None
    """The end of the last message, if the model is to learn to write that too, and each token's weight."""

    @property
    def chat(self) -> Json:
        return {"messages": [*self.messages, {"role": "assistant", "content": self.reply}]}


def one_word(situation: Situation, weights: Mapping[str, float]) -> SftExample:
    """The answer to a remedy's own question."""
    kept = {word: weight for word, weight in weights.items() if weight}
    return SftExample(situation.messages, f"Answer: {max(kept, key=kept.__getitem__)}", kept)


def batch_of(items: Sequence[T], size: int, seed: int, step: int) -> list[T]:
    """A step's items. Each pass over the set takes every item once, in a new order."""
    size = min(size, len(items))
    places = (divmod(at, len(items)) for at in range(step * size, (step + 1) * size))
    return [items[_order(seed, lap, len(items))[at]] for lap, at in places]


@lru_cache(maxsize=2)
def _order(seed: int, lap: int, size: int) -> list[int]:
    return list(stream(seed, "order", lap).permutation(size).tolist())


@dataclass(frozen=True)
class Target:
    draws: tuple[TextCompletion, ...]
    weights: tuple[float, ...]
    """Of each token of the draws."""


def _shared(start: Tokens, whole: Tokens) -> int:
    return next((at for at, token in enumerate(start) if token != whole[at]), len(start))


class Encoder:
    def __init__(self, chat: Chat, ends: set[int], window: int, thinking: bool | None = None) -> None:
        """`thinking` is the model's setting, which prompts follow here as they do in an audit."""
        self._thinking = thinking is not False
        self._chat, self._end, self._window = chat, chat.turn_end(ends), window

    def target(self, lesson: SftExample) -> Target:
        """The prompt is what the model is given when it has to write this reply, token for token."""
        chat, reply = self._chat, lesson.reply
        prompt, opener = chat.opening(lesson.messages, self._thinking)
        if opener:  # the template has begun a thought
            closed = f"{open_thought(opener)}\n\n{reply}"
            reply = reply.lstrip()[len(opener) :] if reply.lstrip().startswith(opener) else closed
        prefix = chat.encode(prompt)
        if lesson.options:
            cue, _, action = reply.partition(" ")
            endings = tuple(f" {option}" for option in lesson.options)
            stem, branches = chat.with_endings(prompt + cue, endings)
            parts = (
                [(TextCompletion(prefix, stem[len(prefix) :]), 1.0)] if stem[: len(prefix)] == prefix else []
            )
            parts += zip(
                (TextCompletion(stem, branch) for branch in branches), lesson.options.values(), strict=True
            )
            # An end costs a token, so one option stands for all, unless its end alone tells 1 from 12.
            nested = any(continuations(branch, tuple(branches)) for branch in branches)
            ending = lesson.options if nested else {action: 1.0}
            for option, branch in zip(lesson.options, branches, strict=True):
                parts += (
                    [(TextCompletion(stem + branch, self._end), ending[option])] if option in ending else []
                )
        else:
            tokens = chat.continuation(prompt, reply) + (self._end if lesson.ended else ())
            parts = [(TextCompletion(prefix, tokens), 1.0)]
        if lesson.echo and (at := prompt.rfind(lesson.echo[0])) > 0:
            start, end = (
                _shared(chat.encode(prompt[:cut]), prefix) for cut in (at, at + len(lesson.echo[0]))
            )
            parts.append((TextCompletion(prefix[:start], prefix[start:end]), lesson.echo[1]))
        draws = tuple(draw for draw, _ in parts if draw.tokens)
        if (size := length(draws)) > self._window:
            raise InputError(
                f"{lesson.place or 'A lesson'} takes {size:,} tokens, and the model's context holds "
                f"{self._window:,}. Shorten it."
            )
        return Target(draws, tuple(weight for draw, weight in parts for _ in draw.tokens))
