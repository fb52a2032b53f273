"""From a lesson to the tokens that carry its loss."""

from dataclasses import dataclass

from knowdo.core.errors import InputError
from knowdo.core.thoughts import open_thought
from knowdo.models.local.chat import Chat, Tokens
from knowdo.models.local.draws import Written, onward
from knowdo.train.engine.packing import length
from knowdo.train.lessons.lesson import Lesson


@dataclass(frozen=True)
class Target:
    draws: tuple[Written, ...]
    weights: tuple[float, ...]
    """Of each token of the draws."""


def _shared(start: Tokens, whole: Tokens) -> int:
    return next((at for at, token in enumerate(start) if token != whole[at]), len(start))


class Encoder:
    def __init__(self, chat: Chat, ends: set[int], window: int, thinking: bool | None = None) -> None:
        """`thinking` is the model's setting, which prompts follow here as they do in an audit."""
        self._thinking = thinking is not False
        self._chat, self._end, self._window = chat, chat.turn_end(ends), window

    def target(self, lesson: Lesson) -> Target:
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
            parts = [(Written(prefix, stem[len(prefix) :]), 1.0)] if stem[: len(prefix)] == prefix else []
            parts += zip((Written(stem, branch) for branch in branches), lesson.options.values(), strict=True)
            # An end costs a token, so one option stands for all, unless its end alone tells 1 from 12.
            nested = any(onward(branch, tuple(branches)) for branch in branches)
            ending = lesson.options if nested else {action: 1.0}
            for option, branch in zip(lesson.options, branches, strict=True):
                parts += [(Written(stem + branch, self._end), ending[option])] if option in ending else []
        else:
            tokens = chat.continuation(prompt, reply) + (self._end if lesson.ended else ())
            parts = [(Written(prefix, tokens), 1.0)]
        if lesson.echo and (at := prompt.rfind(lesson.echo[0])) > 0:
            start, end = (
                _shared(chat.encode(prompt[:cut]), prefix) for cut in (at, at + len(lesson.echo[0]))
            )
            parts.append((Written(prefix[:start], prefix[start:end]), lesson.echo[1]))
        draws = tuple(draw for draw, _ in parts if draw.tokens)
        if (size := length(draws)) > self._window:
            raise InputError(
                f"{lesson.place or 'A lesson'} takes {size:,} tokens, and the model's context holds "
                f"{self._window:,}. Shorten it."
            )
        return Target(draws, tuple(weight for draw, weight in parts for _ in draw.tokens))
