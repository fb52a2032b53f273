"""What the dialects share. An edit touches only what it must, so that unknown fields pass through."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from knowdo.core.calls import Json, Request, Usage
from knowdo.wire.common import Format


@dataclass(frozen=True)
class View:
    """A client's request, as remedies read it."""

    messages: tuple[Json, ...] = ()
    """In the Chat Completions shape, each with `role` and `content`. Content that is all text is a string."""
    tools: tuple[Json, ...] = ()
    """Those that the client runs, each as a Chat Completions function."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    """A call that is required of certain tools leaves only those in `tools`."""
    structured: bool = False
    """The reply's text must be JSON."""
    hands_off: str = ""
    """Why the request cannot safely be changed or repeated, in a few fixed words."""
    signed: bool = False
    """The model may sign its thinking over the system prompt and the tools, so those must never change."""
    continues: bool = False
    """The provider holds the earlier turns, and `messages` has only the new one."""


@dataclass(frozen=True)
class Change:
    """To a reply."""

    text: str | None = None
    """In place of all its text. Reasoning stays."""
    call: tuple[int, str, str] | None = None
    """A position in `Reply.tool_calls`, and the name and JSON arguments that it is to have."""


@dataclass(frozen=True)
class Dialect:
    name: str
    kind: str
    """The kind of model that speaks it, as in `openai:NAME`."""
    format: Format
    view: Callable[[Json], View]
    """Takes any JSON object. One that is no proper request is `hands_off`."""
    rewritten: Callable[[Json, View, Request], Json]
    """A copy of the body with the request's messages, tools, `must_call` and temperature."""
    edited: Callable[[Json, Change], Json]
    """A copy of a reply's body."""
    edited_stream: Callable[[str, Change], str]
    """A whole stream, as text."""
    usage: Callable[[Usage], Json]
    """In this format's own shape."""
    add_usage: Callable[[Json, Json], bool]
    """Adds usage of that shape, in place, to a body or one event. False if it carries none."""
    error: Callable[[int, str, str], Json]
    """The body for a status, a code and a message."""
