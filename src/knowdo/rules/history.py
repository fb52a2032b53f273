"""What a rule sees of a conversation. CEL and Python checks get the same facts under the same names."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import cached_property
from typing import Any, NamedTuple

from knowdo.core.conversation import Message, message_text
from knowdo.core.thinking import split_reasoning
from knowdo.core.tool_effects import reads_as_error
from knowdo.core.types import Json
from knowdo.rules.rule import Missing

_MAX_LITERAL_CHARS = 200_000
_BEYOND_CEL = re.compile(r"\d{19}|\\u[dD][89a-fA-F]")  # integers over 64 bits, and lone surrogates
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_DECODER = json.JSONDecoder(parse_constant=int)  # int refuses NaN, which no comparison would catch


class RawCall(NamedTuple):
    """A call and its result as text, which is parsed only if a rule reads it."""

    position: int
    tool: str
    arguments: str
    result: str | None = None
    is_error: bool = False
    answered_at: int = -1
    """The position of the message that holds the result."""


class MissingFact(LookupError):
    """A rule needs something that the conversation does not hold."""

    def __init__(self, reason: str, missing: Missing) -> None:
        super().__init__(reason)
        self.missing = missing


def raw_calls(messages: Sequence[Message]) -> list[RawCall]:
    """Every call, with its result. Logs reuse ids, so a result answers the latest reply with its id."""
    calls: list[RawCall] = []
    waiting: dict[str, list[int]] = {}
    for position, message in enumerate(messages):
        if message["role"] == "assistant":
            own: dict[str, list[int]] = {}
            for call in message.get("tool_calls") or ():
                own.setdefault(call.get("id") or "", []).append(len(calls))
                arguments = call["function"].get("arguments") or "{}"
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                calls.append(RawCall(position, call["function"]["name"], text))
            waiting |= own
        elif message["role"] == "tool" and (indices := waiting.get(message.get("tool_call_id") or "")):
            index, is_error = indices.pop(0), bool(message.get("is_error"))
            calls[index] = RawCall(*calls[index][:3], message_text(message), is_error, position)
    return calls


class RuleMessage(NamedTuple):
    """A message. The text of an assistant's message is without its thinking."""

    role: str
    text: str

    @classmethod
    def of(cls, role: str, text: str) -> "RuleMessage":
        """The message that a rule sees for this role and text."""
        return cls(role, _unicode(split_reasoning(text)[1] if role == "assistant" else text))


class EarlierCall:
    """A call that was made before the proposed one."""

    def __init__(self, raw: RawCall, ok_if_unanswered: bool = True) -> None:
        self.tool, self._raw, self._ok_if_unanswered = _unicode(raw.tool), raw, ok_if_unanswered

    @cached_property
    def args(self) -> Any:
        """The arguments, parsed as JSON. They stay text if they do not parse."""
        return parse_json(self._raw.arguments)

    @cached_property
    def result(self) -> Any:
        """The result, parsed if it is JSON or Python's text of a dict or list. It is None until it comes."""
        return None if self._raw.result is None else _parse_result(self._raw.result)

    @cached_property
    def ok(self) -> bool:
        """False if the call is marked as failed, or its result starts like an error message."""
        if self._raw.result is None:
            return self._ok_if_unanswered
        return not (self._raw.is_error or reads_as_error(self._raw.result))

    @property
    def answered(self) -> bool:
        """Whether the conversation holds its result."""
        return self._raw.result is not None

    def copy(self) -> "EarlierCall":
        """The same call, which shares no parsed value with this one."""
        return EarlierCall(self._raw, self._ok_if_unanswered)

    def unanswered(self, ok: bool) -> "EarlierCall":
        """The call as it stood before its result came, supposing that it will succeed or fail."""
        return EarlierCall(RawCall(*self._raw[:3]), ok)


class Calls(tuple[EarlierCall, ...]):
    """The earlier calls of a conversation, oldest first."""

    def last(self, tool: str | Sequence[str], args: Mapping[str, Any] | None = None) -> Any:
        """The result of the latest successful call of the tool, or of any of the tools, with these arguments.

        If there is none it raises LookupError, which makes the verdict unknown.
        """
        tools = [tool] if isinstance(tool, str) else tool
        for call in reversed(self):
            if call.tool in tools and call.answered and call.ok and includes(call.args, args):
                return call.result
        raise no_such_call(tools, args)


def includes(arguments: Any, wanted: Mapping[str, Any] | None) -> bool:
    """Whether a call's arguments include all that are wanted."""
    return not wanted or (isinstance(arguments, dict) and wanted.items() <= arguments.items())


def no_such_call(tools: Sequence[str], args: Mapping[str, Any] | None) -> MissingFact:
    """The error for a look-up that the agent has not made."""
    name, arguments = next(iter(tools), ""), json.dumps(args, ensure_ascii=False, default=str) if args else ""
    reason = f"No earlier call of {name}{arguments and f' with {arguments}'} succeeded."
    return MissingFact(reason, Missing("call", name, arguments))


@dataclass(frozen=True)
class History:
    """The conversation before a proposed call. It is the first argument of a Python check."""

    raw_messages: Sequence[tuple[str, str]]
    calls: Calls
    context: Json
    """The facts that the application passed with the request."""
    time: datetime | None
    zone: tzinfo | None
    """The zone of the rules file's `now`, if it has one."""

    @cached_property
    def messages(self) -> tuple[RuleMessage, ...]:
        """The earlier messages, the system prompt among them."""
        return tuple(RuleMessage.of(*message) for message in self.raw_messages)

    @property
    def now(self) -> datetime:
        """The time of the decision. If it is not known this raises LookupError."""
        if self.time is None:
            reason = "The time of the decision is not known. Set now in the rules file."
            raise MissingFact(reason, Missing("time"))
        return self.time


@dataclass(frozen=True)
class ProposedCall:
    """The call to be checked. It is the second argument of a Python check."""

    tool: str
    """Empty if the reply makes no call."""
    raw_arguments: str
    raw_reply: str

    @cached_property
    def args(self) -> Json:
        """The arguments. If they are not a JSON object this raises LookupError."""
        if not isinstance(parsed := parse_json(self.raw_arguments), dict):
            raise MissingFact("The call's arguments are not a JSON object.", Missing("field", "args"))
        return parsed

    @cached_property
    def reply(self) -> str:
        """The text of the reply that makes the call."""
        return RuleMessage.of("assistant", self.raw_reply).text


def parse_json(text: str) -> Any:
    """The value of JSON text, in a form that CEL can hold, or the text itself if it is not JSON."""
    text = _unicode(text)
    try:
        value = _DECODER.decode(text)
        # This test is many times as fast as the pattern, and most texts fail it.
        may_match = "\\u" in text or b"0" * 19 in text.encode().translate(_DIGITS_AS_ZEROS)
        return _representable(value) if may_match and _BEYOND_CEL.search(text) else value
    except (ValueError, RecursionError, OverflowError):
        return text


def _parse_result(text: str) -> Any:
    """Frameworks such as the OpenAI Agents SDK give the model `str(result)`, as in {'open': True}."""
    value = parse_json(text)
    if isinstance(value, str) and text.startswith(("{", "[")) and len(text) <= _MAX_LITERAL_CHARS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse_json(json.dumps(ast.literal_eval(text), allow_nan=False))
    return value


def _representable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unicode(key): _representable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_representable, value)]
    if isinstance(value, int) and abs(value) >= 2**63:
        return float(value)
    return _unicode(value) if isinstance(value, str) else value


def _unicode(text: str) -> str:
    """The text without lone surrogates. It is copied only if it has any, since it may be very long."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="replace").decode()
    return text
