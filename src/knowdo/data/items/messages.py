"""Reading a row's question, with the system prompt and the earlier turns if it has any.

Messages may be written as for Chat Completions, Responses or Anthropic's API, or as ShareGPT does.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from knowdo.core.conversation import Message, ToolCall, assistant_message
from knowdo.core.errors import InputError
from knowdo.core.types import Json
from knowdo.data.items.sheets import Notes, Sheet, question_text
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, quote_value
from knowdo.providers.common import arguments_text, is_thought, join_lines, obj, objects
from knowdo.providers.content import pair_results

MAX_MESSAGES = 2_000

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_OPENS_MESSAGES = re.compile(r"""(?s)(\[\s*){1,3}\{.{0,2000}?["'](role|from)["']\s*:\s*["'](\w+)""")
_OTHER_NAMES = ("messages", "conversation", "conversations")


class NothingAsked(InputError):
    """A row's conversation has no user message, or the last one is blank."""


class Asked(NamedTuple):
    """A row's question and its conversation."""

    question: str
    """The last user message."""
    messages: tuple[Message, ...] = ()
    """The whole conversation. It is empty if the question is all there is."""

    @property
    def conversation(self) -> tuple[Message, ...]:
        """The messages, even if there is only the question."""
        return self.messages or (Message(role="user", content=self.question),)


class QuestionReader:
    """Reads the question of each row of a table, from the columns `question`, `system` and `history`."""

    def __init__(self, sheet: Sheet, notes: Notes) -> None:
        self._notes, self._system = notes, sheet.column("system")
        question = sheet.column("question")
        named = sheet.column("history")
        candidates = (c for c in (named, *_OTHER_NAMES) if c and c != question and sheet.has(c))
        self._history = (
            named
            if "history" in sheet.mapped
            else next((c for c in candidates if any(_holds_messages(r.get(c)) for r in sheet.rows)), None)
        )
        self._may_answer = self._history != named
        self._question = question if self._history else sheet.needed("question")
        if self._system == "system" and "system" not in sheet.mapped:
            notes.add("The column 'system' was read as the system prompt.")

    @property
    def columns(self) -> tuple[str | None, ...]:
        """The columns that it reads."""
        return self._question, self._system, self._history

    def read(self, row: Row) -> Asked:
        """The row's question and conversation. Raises InputError if they cannot be read."""
        cell, messages = row.get(self._question), _listed(row, row.get(self._history), "the history")
        if isinstance(cell, list) or _holds_messages(cell):
            messages += _listed(row, cell, "the question")
        elif cell is not None or not messages:
            messages = _ending_with(messages, question_text(row, self._question or ""), self._may_answer)
        if not cells.is_missing(system := cells.parse_nested(row.get(self._system))):
            text = _text(row, system if objects(system) else row.get(self._system), "the system prompt")
            opening = Message(role="system", content=text)
            messages = [opening, *(message for message in messages if message != opening)]
        messages = pair_results(self._without_last_replies(messages))
        question = next((one["content"] for one in reversed(messages) if one["role"] == "user"), None)
        if not question:
            what = "the question is blank" if question == "" else "the conversation has no user message"
            raise NothingAsked(str(row.error(f"{what}. Fill it in or remove the row.")))
        return Asked(question, tuple(messages) if len(messages) > 1 else ())

    def _without_last_replies(self, messages: list[Message]) -> list[Message]:
        end = len(messages)
        while end and messages[end - 1]["role"] == "assistant":
            end -= 1
        if end < len(messages):
            self._notes.count(
                "{n} conversation(s) end with a reply, which is left out for the agent to give."
            )
        return messages[:end]


def _ending_with(history: list[Message], question: str, may_answer: bool) -> list[Message]:
    """The history and then the question, unless it holds the question already.

    With `may_answer` it may also hold the reply, and wrap the question in an instruction, as data sets do.
    """
    asked = Message(role="user", content=question)
    last = next((at for at in reversed(range(len(history))) if history[at]["role"] == "user"), None)
    if last is not None and may_answer and question in history[last]["content"]:
        return [*history[:last], asked, *history[last + 1 :]]
    return history if history[-1:] == [asked] else [*history, asked]


def _holds_messages(value: Any) -> bool:
    if isinstance(value, str) and (opening := _OPENS_MESSAGES.match(value)):
        return opening[3].lower() in _ROLES
    first = next(_flattened(cells.parse_nested(value)), None)
    if not isinstance(first, dict):
        return False
    is_message = bool(first.keys() & {"role", "from"} and first.keys() & {"content", "value", "tool_calls"})
    return is_message and (not isinstance(value, str) or _role(first) is not None)


def _flattened(value: Any) -> Iterator[Any]:
    """The messages, however many lists are around them, as BFCL has one for each turn."""
    if isinstance(value, list):
        for item in value:
            yield from _flattened(item)
    else:
        yield value


def _listed(row: Row, value: Any, what: str) -> list[Message]:
    if cells.is_missing(value := cells.parse_nested(value)):
        return []
    if not isinstance(value, list | dict):
        cells.checked_text(row, value, what)
        raise row.error(f"{what} is not a valid JSON list of messages: {quote_value(value)}. Fix it.")
    messages: list[Message] = []
    for number, item in enumerate(_flattened(value), 1):
        if number > MAX_MESSAGES:
            raise row.error(f"{what} has more than the limit of {MAX_MESSAGES:,} messages. Shorten it.")
        found = list(_messages(row, item, f"message {number}"))
        # The Responses API writes each call of one reply as an item of its own.
        if obj(item).get("type") == "function_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(found.pop()["tool_calls"])
        messages += found
    return with_call_ids(messages)


def _role(item: Json) -> str | None:
    return _ROLES.get(str(item.get("role") or item.get("from")).strip().lower())


def _messages(row: Row, value: Any, which: str) -> Iterator[Message]:
    """One item as messages. Anthropic puts several tool results in one user message."""
    item = obj(value)
    if (kind := item.get("type")) == "reasoning":
        return
    if kind == "function_call":
        yield assistant_message("", [read_call(row, item, which)])
        return
    if kind == "function_call_output" or (role := _role(item)) == "tool":
        yield read_result(row, item, which)
        return
    if role is None:
        who = item.get("role") or item.get("from")
        what = f"has the role {quote_value(who)}" if who else "has no role"
        raise row.error(f"{which} {what}. Give it one of system, user, assistant and tool.")
    content: Any = item.get("content", item.get("value"))
    results = [part for part in objects(content) if part.get("type") == "tool_result"]
    uses = [part for part in objects(content) if part.get("type") == "tool_use"]
    yield from (read_result(row, part, which) for part in results)
    if results or uses:
        content = [part for part in content if obj(part).get("type") not in ("tool_result", "tool_use")]
    text, listed = _text(row, content, which), cells.parse_nested(item.get("tool_calls"))
    uses = uses or [*_flattened(listed or item.get("function_call") or [])]
    if uses and role == "assistant":
        yield assistant_message(text, [read_call(row, use, which) for use in uses])
    elif text or (role == "user" and not results):
        yield Message(role=role, content=text)


def read_call(row: Row, value: Any, which: str) -> ToolCall:
    """One call of a message, in any API's shape."""
    outer = obj(value)
    inner = obj(outer.get("function")) or outer
    if not (name := cells.checked_text(row, inner.get("name") or inner.get("tool"), "a tool's name")):
        raise row.error(f"{which} has a call that names no tool. Give it a name.")
    arguments = arguments_text(next((inner[k] for k in ("arguments", "input", "args") if k in inner), None))
    call_id = cells.checked_text(row, outer.get("call_id") or outer.get("id"), "a call's id")
    return ToolCall(call_id, name, cells.checked_text(row, arguments, f"a call in {which}"))


def read_result(row: Row, item: Json, which: str) -> Message:
    """A tool's result, in any API's shape."""
    content: Any = next((item[key] for key in ("content", "output", "value") if key in item), None)
    is_parts = bool(objects(content)) and all(obj(part).get("type") in ("text", "image") for part in content)
    text = _text(row, content if is_parts else result_text(content), which)
    call_id = item.get("tool_call_id") or item.get("tool_use_id") or item.get("call_id")
    result = Message(role="tool", tool_call_id=cells.checked_text(row, call_id, "a call's id"), content=text)
    # Every API reads this, and only Anthropic's has a field for it.
    return {**result, "content": f"Error: {text.removeprefix('Error: ')}"} if item.get("is_error") else result


def result_text(value: Any) -> str:
    """A tool's result as text. Any other value is written as JSON."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _text(row: Row, content: Any, which: str) -> str:
    if isinstance(content, list):
        parts = [part for part in content if not is_thought(obj(part))]
        texts = [part if isinstance(part, str) else obj(part).get("text") for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise row.error(f"{which} has a part that is not text. Describe it in words, or remove it.")
        content = join_lines(*map(str, texts))
    return cells.checked_text(row, content, which)


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give an id to each call that has none. A result with none answers the first call that is waiting."""
    waiting: list[str] = []
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                call["id"] = call["id"] or f"item_{at}_{index}"
            waiting = [call["id"] for call in calls]
        elif message["role"] == "tool" and waiting:
            message["tool_call_id"] = message["tool_call_id"] or waiting[0]
            waiting = [call_id for call_id in waiting if call_id != message["tool_call_id"]]
    return messages
