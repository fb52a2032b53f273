"""What a local model drew, token for token, so that a trainer can score the very same event."""

from dataclasses import dataclass

from knowdo.models.local.chat import Tokens


@dataclass(frozen=True)
class TextDraw:
    """Tokens that follow a prefix, the end token included if one was drawn."""

    prefix: Tokens
    tokens: Tokens
    logprobs: tuple[float, ...] = ()
    """Of each token as it was drawn, temperature included."""

    @property
    def branches(self) -> tuple[Tokens, ...]:
        return (self.tokens,)


@dataclass(frozen=True)
class AnswerDraw:
    """One draw among the legal answers."""

    prefix: Tokens
    branches: tuple[Tokens, ...]
    chosen: int
    logprobs: tuple[float]


Draw = TextDraw | AnswerDraw


def onward(branch: Tokens, branches: tuple[Tokens, ...]) -> list[int]:
    """The tokens by which other branches go on from this one, as 12 does from 1."""
    size = len(branch)
    return sorted({other[size] for other in branches if len(other) > size and other[:size] == branch})
