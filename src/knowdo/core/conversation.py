"""The one conversation type, shared by providers, log readers, probes, the guard and the trainer.

Messages and tools are plain dictionaries in the Chat Completions shape, which is what users' agents and
plugins receive and what runs store. A few more keys hold what that shape has no place for.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from knowdo.core.types import Json

SYSTEM_ROLES = ("system", "developer")


class Message(TypedDict):
    """One message of a conversation."""

    role: str
    """`system`, `developer`, `user`, `assistant` or `tool`."""
    content: Any
    """A string, a list of content parts such as text and images, or None beside tool calls."""
    tool_calls: NotRequired[list[Json]]
    """The calls that an assistant message makes, each with an `id` and a `function`."""
    tool_call_id: NotRequired[str]
    """The call that a tool message answers."""
    name: NotRequired[str]
    is_error: NotRequired[bool]
    """The tool reported that the call failed."""
    reasoning: NotRequired[str]
    """What the assistant thought before it replied."""
    anthropic_content: NotRequired[list[Json]]
    """The message as Anthropic's blocks, since signed thinking must go back unchanged."""
    responses_output: NotRequired[list[Json]]
    """The message as the Responses API's items, since encrypted reasoning must go back unchanged."""
    inspect: NotRequired[Json]
    """The message as Inspect AI wrote it, for the same reason."""
    framework_output: NotRequired[Json]
    """The message as an agent's framework wrote it, for the same reason."""
    chat_fields: NotRequired[Json]
    """Fields as a Chat Completions server wrote them, such as `reasoning_details`. Only such a server
    gets them back."""
    log_fields: NotRequired[Json]
    """Whatever else a log holds in the message, such as its time. It marks the message as logged, and
    is never sent to a model.
    """


class ToolSpec(TypedDict):
    """The definition of a tool that is on offer."""

    type: str
    function: Json
    """Its `name`, and usually a `description` and a JSON Schema of its `parameters`."""
    annotations: NotRequired[Json]
    """MCP's hints, such as `readOnlyHint`."""
    original: NotRequired[Json]
    """The definition as a log has it, if that says more. For a tool that a provider defines, such as its
    web search, `type` is not "function", and only that provider is offered the tool."""


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool."""

    id: str
    name: str
    arguments: str
    """As the model wrote them: usually JSON, but not always."""

    def parsed(self) -> Json | None:
        """The arguments as a JSON object, or None if they are not one."""
        try:
            value = json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


@dataclass(frozen=True)
class Conversation:
    """Messages in order, the system prompt among them, and the tools that are on offer."""

    messages: tuple[Message, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """Facts about the conversation that no model is shown, such as its id in a log."""

    @property
    def system(self) -> str:
        """The text of the system and developer messages."""
        return "\n\n".join(message_text(one) for one in self.messages if one["role"] in SYSTEM_ROLES)

    def decision_points(self) -> Iterator[tuple["Conversation", Message]]:
        """Each assistant message, with the conversation that the model saw before it wrote that."""
        for at, message in enumerate(self.messages):
            if message["role"] == "assistant":
                yield Conversation(self.messages[:at], self.tools, metadata=self.metadata), message


def message_text(message: Message) -> str:
    """The text of a message, without any images or other parts."""
    content = message["content"]
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if isinstance(part, dict) and part.get("text"))
    return content or ""


def single_turn(system: str | None, text: str) -> tuple[Message, ...]:
    """One user message, after the system prompt if there is one."""
    user = Message(role="user", content=text)
    return (Message(role="system", content=system), user) if system else (user,)


def assistant_message(text: str, calls: Sequence[ToolCall]) -> Message:
    """The assistant message that makes these calls."""
    written = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments or "{}"},
        }
        for call in calls
    ]
    return {"role": "assistant", "content": text or None, "tool_calls": written}
