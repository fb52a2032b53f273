"""What a dialect is, and what the dialects share in editing replies.

An edit touches only what it must, so that unknown fields pass through.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from knowdo.core.conversation import Conversation, ToolCall
from knowdo.core.model import ModelOutput, Request, Usage
from knowdo.core.thinking import split_reasoning
from knowdo.core.types import Json
from knowdo.providers.common import (
    WireFormat,
    is_thought,
    obj,
)

_TEXT_METADATA = ("annotations", "citations", "logprobs")
# The values of `RequestView.unsafe_reason` that several dialects use. The decision log stores them.
IMPROPER = "not a proper request"
PROVIDER_TOOLS = "provider-run tools"
UNREAD_TOOLS = "tools that are not plain functions"
STORED = "stored conversation"
COMPACTION = "compaction"
PREFILL = "prefill"
SEVERAL_CHOICES = "several choices"
AUDIO = "audio output"
STORED_PROMPT = "stored prompt"
INPUT_TOOLS = "tools defined in the input"
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class RequestView(Conversation):
    """A client's request as remedies read it.

    Content that is all text is a string, and the tools are those that the client runs itself.
    """

    tool_choice: Literal["auto", "none", "required"] = "auto"
    """If the request requires a call to certain tools, `tools` holds only those."""
    structured: bool = False
    """The reply's text must be JSON."""
    unsafe_reason: str = ""
    """Why the request cannot safely be changed or repeated, in a few fixed words. Empty if it can."""
    signs_thinking: bool = False
    """The model may sign its thinking over the system prompt and the tools, so those must never change."""
    has_stored_history: bool = False
    """The provider holds the earlier turns, and `messages` has only the new one."""
    unread_reason: str = ""
    """Why the reply's calls cannot all be read before they are acted on. Empty if they can."""
    unread_tools: tuple[str, ...] = ()
    """The types of the tools on offer whose calls are not among a parsed reply's."""


@dataclass(frozen=True)
class ReplyEdit:
    """What must change in a reply. A call is named by its position in the reply's `tool_calls`."""

    text: str | None = None
    """Replaces all of the reply's text. Reasoning stays."""
    calls: Mapping[int, tuple[str, str]] = field(default_factory=dict)
    """The new name and arguments of each call that is changed."""
    dropped: frozenset[int] = frozenset()
    """The calls that are removed."""

    def __bool__(self) -> bool:
        return self.text is not None or bool(self.calls or self.dropped)

    @classmethod
    def between(cls, reply: ModelOutput, text: str, calls: Sequence[ToolCall]) -> "ReplyEdit":
        """The edit that gives a reply this text and these calls.

        Calls are matched by id. They may be changed or left out, and adding or moving one is a ValueError.
        """
        remaining, changed, kept = iter(enumerate(reply.tool_calls)), {}, set()
        for call in calls:
            at, old = next(((at, old) for at, old in remaining if old.id == call.id), (0, None))
            if old is None:
                raise ValueError("a call cannot be added to a reply, or moved within it")
            kept.add(at)
            if call != old:
                changed[at] = call.name, call.arguments
        dropped = frozenset(range(len(reply.tool_calls))) - kept
        return cls(None if text == reply.text else text, changed, dropped)


@dataclass(frozen=True)
class Continuation:
    """How a stream goes on, once the start of a reply has been sent and its calls have been stopped."""

    sent: Sequence[Json]
    """The events that the client has."""
    first: Json
    """The body of the reply that they began."""
    body: Json
    """The body of the reply that takes its place: an edit of it, or a retry."""
    text: str
    """That reply's text."""
    separator: str
    """What sets the text apart from any that was sent."""
    is_retry: bool


@dataclass(frozen=True)
class StreamDialect:
    """The functions with which a stream is passed on while its calls are held back."""

    is_text_event: Callable[[Json], bool]
    """Whether an event is known to hold only text, reasoning or the stream's opening."""
    text_in: Callable[[Json], str]
    """The text that an event adds to the reply."""
    call_readings: Callable[[Sequence[Json]], Iterable[ToolCall]]
    """Every call that a client could read in the events, whichever of them it trusts."""
    continue_stream: Callable[[Continuation], Iterable[Json]]
    """The remaining events of the stream."""


@dataclass(frozen=True)
class Dialect:
    """The functions that read and edit the requests and replies of one protocol."""

    name: str
    kind: str
    """The kind of model that speaks it, as in `openai:NAME`."""
    format: WireFormat
    view: Callable[[Json], RequestView]
    """Reads any JSON object. One that is not a valid request gets an `unsafe_reason`."""
    rewrite_request: Callable[[Json, RequestView, Request], Json]
    """Copies a request's body, with other messages, tools, `must_call` or temperature."""
    edit_reply: Callable[[Json, ReplyEdit], Json]
    """Copies a reply's body, with the edit made."""
    edit_stream: Callable[[str, ReplyEdit], str]
    """Makes the edit in the text of a whole stream."""
    hides_calls: Callable[[ModelOutput, Iterable[Json]], bool]
    """Whether a client could read a call that a parsed reply lacks, from its body or its stream's events."""
    usage: Callable[[Usage], Json]
    """Writes token counts in this protocol's shape."""
    add_usage: Callable[[Json, Json], bool]
    """Adds usage of that shape to a body or an event, in place. Returns False if that has no usage."""
    error: Callable[[int, str, str], Json]
    """Writes an error's body from a status, a code and a message."""
    stream: StreamDialect


def comparable(calls: Iterable[ToolCall]) -> list[object]:
    """The name and arguments of each call, in a form in which the spacing of the JSON does not matter."""
    return [(call.name, call.arguments if call.parsed() is None else call.parsed()) for call in calls]


def lacks_calls(reply: ModelOutput, other: ModelOutput) -> bool:
    """Whether another reading of a response has a call that the reply does not."""
    known = comparable(reply.tool_calls)
    return any(call not in known for call in comparable(other.tool_calls))


def is_text(part: Any) -> bool:
    """Whether a content part is text that the user sees, and not a thought."""
    typed = obj(part).get("type") in ("text", "input_text", "output_text")
    return typed and isinstance(part.get("text"), str) and not is_thought(part)


def with_text(part: Json, text: str) -> Json:
    """A copy of a part with new text, and without the citations and logprobs of the old text."""
    return {**part, **{name: [] for name in _TEXT_METADATA if part.get(name)}, "text": text}


def append_text_part(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """Add a text part ahead of any calls. Blank text adds none, since Anthropic refuses such a part."""
    at = next((at for at, part in enumerate(parts) if obj(part).get("type") == "tool_use"), len(parts))
    return [*parts[:at], {**blank, "text": text}, *parts[at:]] if text.strip() else parts


def replace_text_parts(parts: list[Any], text: str, blank: Json) -> list[Any]:
    """Replace all text parts with one, where the first was. It keeps any cache marker of the others."""
    first = next((at for at, part in enumerate(parts) if is_text(part)), None)
    if first is None:
        return append_text_part(parts, text, blank)
    merged = {name: value for part in filter(is_text, parts) for name, value in part.items()}
    others = [part for part in parts if not is_text(part)]
    return [*others[:first], with_text(merged, text), *others[first:]] if text.strip() else others


def replace_answer(old: str, text: str) -> str:
    """Replace the answer in `old` with `text`, and keep any inline thinking before it."""
    thought, answer = split_reasoning(old)
    if not thought:
        return text
    before, _, after = old.rstrip().rpartition(answer) if answer else (old, "", "")
    if split_reasoning(new := before + text + after) == (thought, text.strip()):
        return new
    return f"<think>{thought}</think>\n\n{text}"


def sum_usage(first: Json, second: Json) -> Json:
    """Add two usage objects. Numbers add at any depth, and `second` fills in what `first` lacks."""
    return {**first, **{name: _sum(first.get(name), value) for name, value in second.items()}}


def add_usage_to(holder: Any, extra: Json) -> bool:
    """Add to the `usage` in `holder`. Returns False if it has none."""
    if not isinstance(holder, dict) or not isinstance(holder.get("usage"), dict):
        return False
    holder["usage"] = sum_usage(holder["usage"], extra)
    return True


def _sum(own: Any, extra: Any) -> Any:
    if own is None:
        return deepcopy(extra)
    if isinstance(own, dict) and isinstance(extra, dict):
        return sum_usage(own, extra)
    return own + extra if type(own) in (int, float) and type(extra) in (int, float) else own


def as_list(value: Any) -> list[Any]:
    """The value if it is a list, and otherwise an empty one."""
    return value if isinstance(value, list) else []


def tool_name(tool: Any) -> str:
    """The name in a tool's definition or in a `tool_choice`, in any dialect."""
    name = tool_definition(tool).get("name")
    return name if isinstance(name, str) else ""


def tool_definition(tool: Any) -> Json:
    """The object that holds a tool's name, which Chat Completions nests and the others do not."""
    return obj(obj(tool).get("function")) or obj(obj(tool).get("custom")) or obj(tool)


def tool_names(tools: Sequence[Any]) -> set[str]:
    """The names of tools in any dialect."""
    return set(map(tool_name, tools))


def without(body: Json, *fields: str) -> Json:
    """A copy of an object without these keys."""
    return {name: value for name, value in body.items() if name not in fields}


def openai_error(status: int, code: str, message: str) -> Json:
    """An error's body in the shape of OpenAI's protocols."""
    kind = _ERRORS.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
