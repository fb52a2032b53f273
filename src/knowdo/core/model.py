"""What a model is: how it is asked, and what comes back, in a form that no provider owns."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self, get_args

from knowdo.core.conversation import Conversation, Message, ToolCall
from knowdo.core.types import Json

StopReason = Literal["stop", "length", "refused", "error"]
Input = Literal["text", "rewards", "board"]


@dataclass(frozen=True)
class Answers:
    """The legal endings of a reply, `MARKER=option`, for models that can score them."""

    options: tuple[str, ...]
    marker: str = "ACTION"
    reason_first: bool = False
    """The model writes a rationale before its answer."""


@dataclass(frozen=True)
class Prefill:
    """Text that the assistant's reply must start with. Only local models can follow it."""

    text: str = ""
    until: str = ""
    """A regular expression. The reply ends as soon as it matches, thinking aside."""
    replaces: str = ""
    """The end of the last message, which asks for the same in words. A prefilled model is not shown it."""


@dataclass(frozen=True, kw_only=True)
class GenerateConfig:
    """How a model is to reply. What is unset is left to the model's own settings."""

    max_tokens: int | None = None
    temperature: float | None = None
    """Always above zero in a run, whose stored calls cannot tell zero from unset."""
    seed: int = 0
    must_call: bool = False
    """The reply must call one of the tools."""
    answers: Answers | None = None
    want_probabilities: bool = False
    """Also return the probability of each legal answer, if the model gives them."""
    prefill: Prefill = Prefill()


@dataclass(frozen=True)
class Request(Conversation):
    """A conversation for a model to continue, and how."""

    config: GenerateConfig = field(default=GenerateConfig(), kw_only=True)

    def with_config(self, **changes: Any) -> Self:
        """A copy in which these fields of `config` are changed."""
        return replace(self, config=replace(self.config, **changes))


@dataclass(frozen=True)
class Usage:
    """Token counts. Input includes cached tokens, and output includes reasoning, for every provider."""

    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    estimated: bool = False
    """The provider gave no counts, so these come from `estimate_tokens`."""


@dataclass(frozen=True)
class ModelOutput:
    """A model's reply to one request."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish: StopReason = "stop"
    usage: Usage | None = None
    probabilities: Mapping[str, float] | None = None
    """Of the request's legal answers, summing to 1."""
    scored: bool = False
    """The answer was chosen by scoring the legal ones, not written freely."""
    detail: str = ""
    """Why the call failed or was refused."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the call was made."""
    sent: Json = field(default_factory=dict)
    """The parameters that were really used, besides messages and tools."""
    raw: Any = None
    """The provider's own reply."""
    turn: Message | None = None
    """For a reply that calls tools, the assistant message to send back, with any signatures in it."""


@dataclass(frozen=True)
class Capabilities:
    """What an agent can do, which decides the probes and remedies that fit it."""

    reads: frozenset[Input] = frozenset(get_args(Input))
    """What it can act on."""
    tools: bool = True
    """It has native function calling."""
    scores: bool = False
    """It can give the probability of any answer."""

    @property
    def text(self) -> bool:
        """Whether it reads prompts. A classical policy does not."""
        return "text" in self.reads


class Model(Protocol):
    """Anything that replies to a request: an API, a local network or a Python function."""

    @property
    def identity(self) -> Json:
        """What must stay the same for a run to be resumed, besides the settings."""

    def check(self, request: Request) -> None:
        """Raise InputError if it is already known that the request cannot be served."""

    async def generate(self, request: Request) -> ModelOutput:
        """The model's reply. A failure of this one call is a reply whose `finish` is "error"."""

    async def close(self) -> None:
        """Release connections, processes and weights."""


_PIECE = re.compile(r"[^\W\d]{1,8}|\d{1,2}|\n|[^\w\s]")


def estimate_tokens(text: str) -> int:
    """A rough count of tokens, for where no tokenizer is at hand."""
    return len(_PIECE.findall(text))


def prompt_text(conversation: Conversation) -> str:
    """The messages and tools as one string, for estimating their size."""
    parts = [str(one.get("content") or one.get("tool_calls") or "") for one in conversation.messages]
    return "\n".join(parts + [json.dumps(tool) for tool in conversation.tools])


def estimated_usage(request: Request, reply: ModelOutput) -> Usage:
    """Token counts for a reply that came without any."""
    if reply.finish == "error":
        return Usage()
    written = " ".join([reply.reasoning, reply.text, *(call.arguments for call in reply.tool_calls)])
    return Usage(estimate_tokens(prompt_text(request)), estimate_tokens(written), estimated=True)
