"""Training data from the user's files: conversations to imitate, and logged choices to match."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from knowdo.core.calls import Json
from knowdo.core.errors import InputError
from knowdo.core.parsing import exact_option
from knowdo.files.items.fields import name
from knowdo.files.items.sheets import Notes, Sheet, read_sheets
from knowdo.files.source import Data, Source
from knowdo.files.tables import cells
from knowdo.files.tables.rows import Row, shown

MAX_OPTIONS = 100

_PROMPT = {"prompt": ("messages", "question", "input", "state")}
_CHAT_ROLES = {**_PROMPT, "completion": ("answer", "response", "output")}
_LOG_ROLES = {**_PROMPT, "action": ("move", "choice"), "options": ("actions", "legal")}
_SPEAKERS = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Json, ...]
    taught: tuple[int, ...]
    """Which of them are replies to be learned."""
    place: str = field(repr=False)


@dataclass(frozen=True)
class Logged:
    messages: tuple[Json, ...]
    action: str
    options: tuple[str, ...]
    place: str = field(repr=False)


T = TypeVar("T", Conversation, Logged)


def read_conversations(source: Source) -> Data[tuple[Conversation, ...]]:
    return _read(source, _CHAT_ROLES, _conversations)


def read_logged(source: Source) -> Data[tuple[Logged, ...]]:
    """A row that lists no options chose among all the actions in the data."""
    data = _read(source, _LOG_ROLES, _logged)
    seen = tuple(sorted({row.action for row in data.content}))
    if not all(row.options for row in data.content) and not 2 <= len(seen) <= MAX_OPTIONS:
        raise InputError(
            f"The data names {len(seen):,} different action(s), and a choice takes 2 to {MAX_OPTIONS}. "
            "List each row's own in an options column."
        )
    rows = tuple(Logged(row.messages, row.action, row.options or seen, row.place) for row in data.content)
    return Data(rows, data.digest, data.size, data.notes)


def _read(
    source: Source, roles: Mapping[str, tuple[str, ...]], rows: Callable[[Sheet, Notes], list[T]]
) -> Data[tuple[T, ...]]:
    notes = Notes()
    found = [
        one
        for file in read_sheets(source, notes, roles, chats=True)
        for sheet in file
        for one in rows(sheet, notes)
    ]
    digest = hashlib.sha256("\n".join(map(ascii, found)).encode()).hexdigest()
    return Data(tuple(found), digest, len(found), notes.all())


def _conversations(sheet: Sheet, notes: Notes) -> list[Conversation]:
    """A completion is learned alone. Without one every assistant turn is, unless its weight is 0."""
    prompt, completion = sheet.needed("prompt"), sheet.column("completion")
    sheet.note_unused(notes, prompt, completion)
    found = []
    for row in sheet.rows:
        turns = _turns(row, prompt, "user")
        if completion:
            turns = [(turn, False) for turn, _ in turns] + _turns(row, completion, "assistant")
        taught = tuple(at for at, (_, learned) in enumerate(turns) if learned)
        if not taught or not any(turn["role"] == "user" for turn, _ in turns[: taught[0]]):
            raise row.error("there is no user message with a reply after it. Add one, or remove the row.")
        found.append(Conversation(tuple(turn for turn, _ in turns), taught, _place(row)))
    return found


def _logged(sheet: Sheet, notes: Notes) -> list[Logged]:
    prompt, column, listed = sheet.needed("prompt"), sheet.needed("action"), sheet.column("options")
    sheet.note_unused(notes, prompt, column, listed)
    found = []
    for row in sheet.rows:
        messages = tuple(turn for turn, _ in _turns(row, prompt, "user"))
        if messages[-1]["role"] != "user":
            raise row.error("the prompt does not end with a user message. Remove what follows it.")
        action, options = cells.text(row, column, "the action"), _options(row, listed)
        action = name(row, column, "the action") or action  # "none" can be an action
        if not action or "\n" in action:
            raise row.error("the action must be one line of text. Fill it in or remove the row.")
        if options and not (action := exact_option(action, options) or ""):
            raise row.error(f"the action {shown(row.get(column))} is not among the row's options. Add it.")
        found.append(Logged(messages, action, options, _place(row)))
    return found


def _options(row: Row, column: str | None) -> tuple[str, ...]:
    value = cells.nested(row.get(column))
    if value is None:
        return ()
    if isinstance(value, str):
        value = value.split(next((mark for mark in "|;" if mark in value), ","))
    if not isinstance(value, list) or not all(isinstance(one, str | int) for one in value):
        raise row.error('the options are no list of names. Write them as a|b|c or as ["a", "b", "c"].')
    options = tuple(dict.fromkeys(filter(None, (str(one).strip() for one in value))))
    if len(options) > MAX_OPTIONS:
        raise row.error(f"there are more than the limit of {MAX_OPTIONS} options. List fewer.")
    return options


def _turns(row: Row, column: str, speaker: str) -> list[tuple[Json, bool]]:
    """Each message, and whether it is one to learn. Plain text is one message of the speaker's."""
    value = row.get(column)
    nested = cells.nested(value) if isinstance(value, str) and '"role"' in value.replace("'", '"') else value
    if not isinstance(nested, list):
        nested = [nested if isinstance(nested, dict) else {"role": speaker, "content": value}]
    if not nested:
        raise row.error("the list of messages is empty. Fill it in or remove the row.")
    turns = []
    for at, message in enumerate(nested, 1):
        if not isinstance(message, dict) or "role" not in message:
            raise row.error(f'message {at} has no role. Write it as {{"role": "user", "content": "..."}}.')
        if not (role := _SPEAKERS.get(str(message["role"]).lower())) or message.get("tool_calls"):
            what = "calls a tool" if role else f"has the role {shown(message['role'])}"
            raise row.error(f"message {at} {what}. Only text from system, user and assistant is trained on.")
        if not (text := cells.checked_text(row, _text(row, message.get("content")), f"message {at}")):
            raise row.error(f"message {at} is blank. Fill it in or remove it.")
        turns.append(({"role": role, "content": text}, role == "assistant" and message.get("weight") != 0))
    return turns


def _text(row: Row, content: Any) -> Any:
    if not isinstance(content, list):
        return json.dumps(content) if isinstance(content, dict) else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise row.error("a message has a part that is not text. Remove that part.")
    return "".join(part["text"] for part in content)


def _place(row: Row) -> str:
    return f"{row.origin}, {row.origin.unit} {row.number}"
