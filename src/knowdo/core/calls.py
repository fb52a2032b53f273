"""One call to a model, in a form that no provider owns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, get_args

Json = dict[str, Any]
Finish = Literal["stop", "length", "refused", "error"]
Input = Literal["text", "rewards", "board"]


@dataclass(frozen=True)
class Answers:
    """The legal endings of a reply, `MARKER=option`, for models that can score them."""

    options: tuple[str, ...]
    marker: str = "ACTION"
    reason_first: bool = False


@dataclass(frozen=True)
class Request:
    """Messages and tools are in the Chat Completions shape."""

    messages: tuple[Json, ...]
    tools: tuple[Json, ...] = ()
    max_tokens: int | None = None
    answers: Answers | None = None
    want_probabilities: bool = False
    seed: int = 0
    until: str = ""
    """A model that can do so ends its reply once this regular expression matches it, thinking aside."""
    lead: str = ""
    """A model that can do so begins its reply with this."""
    must_call: bool = False
    temperature: float | None = None
    """In place of the model's own. Above zero in a run, whose stored calls cannot tell zero from unset."""
    unsaid: str = ""
    """The end of the last message, which a model that follows `lead` and `until` is not shown."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """As the model wrote them: usually JSON, but not always."""

    def parsed(self) -> Json | None:
        try:
            value = json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Usage:
    """Input includes cached tokens, and output includes reasoning, whatever the provider does."""

    input: int = 0
    output: int = 0
    cached: int = 0
    reasoning: int = 0
    estimated: bool = False


@dataclass(frozen=True)
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None
    probabilities: Mapping[str, float] | None = None
    """Over the request's legal answers, summing to 1."""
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
    turn: Json | None = None
    """For a reply that calls tools, the assistant message to send back, with any signatures in it."""


@dataclass(frozen=True)
class Abilities:
    reads: frozenset[Input] = frozenset(get_args(Input))
    """What it can act on."""
    tools: bool = True
    """It has native function calling."""
    scores: bool = False

    @property
    def text(self) -> bool:
        """It reads prompts; a classical policy does not."""
        return "text" in self.reads


class Model(Protocol):
    @property
    def identity(self) -> Json:
        """What must stay the same for a run to be resumed, besides the settings."""

    def check(self, request: Request) -> None:
        """Raise InputError if it is already known that the request cannot be served."""

    async def complete(self, request: Request) -> Reply: ...

    async def close(self) -> None: ...


_PIECE = re.compile(r"[^\W\d]{1,8}|\d{1,2}|\n|[^\w\s]")


def estimate_tokens(text: str) -> int:
    """A rough count, for where no tokenizer is at hand."""
    return len(_PIECE.findall(text))


def conversation(system: str | None, text: str) -> tuple[Json, ...]:
    before = ({"role": "system", "content": system},) if system else ()
    return (*before, {"role": "user", "content": text})


def assistant_turn(text: str, calls: Sequence[ToolCall]) -> Json:
    written = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments or "{}"},
        }
        for call in calls
    ]
    return {"role": "assistant", "content": text or None, "tool_calls": written}


def prompt_text(request: Request) -> str:
    parts = [str(message.get("content") or message.get("tool_calls") or "") for message in request.messages]
    return "\n".join(parts + [json.dumps(tool) for tool in request.tools])


def estimated_usage(request: Request, reply: Reply) -> Usage:
    if reply.finish == "error":
        return Usage()
    written = " ".join([reply.reasoning, reply.text, *(call.arguments for call in reply.tool_calls)])
    return Usage(estimate_tokens(prompt_text(request)), estimate_tokens(written), estimated=True)
