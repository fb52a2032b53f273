"""Reading training data from a user's files: conversations to imitate, and logged choices."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from knowdo.core.conversation import Message, ToolSpec, assistant_message
from knowdo.core.errors import InputError
from knowdo.core.parsing import exact_option
from knowdo.core.types import Json
from knowdo.data.files import Data, Source
from knowdo.data.items.messages import read_call, read_result, with_call_ids
from knowdo.data.items.sheets import Notes, Sheet, identifier, read_sheets
from knowdo.data.items.tool_schemas import entries
from knowdo.data.tables import cells
from knowdo.data.tables.rows import Row, quote_value
from knowdo.providers.common import obj

Turn = tuple[Message, bool]
"""A message, and whether the model is trained on it."""

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_MESSAGE_KEY = re.compile(r"""["'](role|from)["']\s*:""")

MAX_OPTIONS = 100

_PROMPT = {
    "prompt": ("messages", "conversations", "conversation", "question", "input", "state", "instruction"),
    "system": ("system_prompt",),
}
CHAT_ROLES = {**_PROMPT, "completion": ("answer", "response", "output"), "tools": ("functions",)}
_LOG_ROLES = {**_PROMPT, "action": ("move", "choice"), "options": ("actions", "legal")}


@dataclass(frozen=True)
class ChatExample:
    """A conversation for supervised fine-tuning."""

    messages: tuple[Message, ...]
    taught: tuple[int, ...]
    """The indices of the replies that are trained on."""
    place: str
    """The file and line that it came from, for messages."""
    tools: tuple[ToolSpec, ...] = ()

    @property
    def stored(self) -> str:
        """The text by whose hash a training run knows this row. It must never change."""
        tools = f", tools={self.tools!r}" if self.tools else ""
        return f"Conversation(messages={self.messages!r}, taught={self.taught!r}{tools})"

    @property
    def chat(self) -> Json:
        """The example in OpenAI's fine-tuning format, with weight 0 on replies that are not trained on."""
        return {
            "messages": [
                {**one, "weight": 0} if one["role"] == "assistant" and at not in self.taught else one
                for at, one in enumerate(self.messages)
            ],
            **({"tools": list(self.tools)} if self.tools else {}),
        }


@dataclass(frozen=True)
class LoggedChoice:
    """A prompt, the action that was chosen, and the options that there were."""

    messages: tuple[Message, ...]
    action: str
    options: tuple[str, ...]
    place: str

    @property
    def stored(self) -> str:
        """The text by whose hash a training run knows this row. It must never change."""
        return f"Logged(messages={self.messages!r}, action={self.action!r}, options={self.options!r})"


T = TypeVar("T", ChatExample, LoggedChoice)


def read_conversations(source: Source) -> Data[tuple[ChatExample, ...]]:
    """Read conversations, or prompts with completions, for fine-tuning."""
    return _read(source, CHAT_ROLES, chat_examples)


def read_logged_choices(source: Source) -> Data[tuple[LoggedChoice, ...]]:
    """Read logged choices. A row that lists no options gets all the actions in the data as its options."""
    data = _read(source, _LOG_ROLES, _logged_choices)
    spelled = {row.action.casefold(): row.action for row in reversed(data.content)}  # replies ignore case
    seen = tuple(sorted(spelled.values()))
    if not all(row.options for row in data.content) and not 2 <= len(seen) <= MAX_OPTIONS:
        raise InputError(
            f"The data names {len(seen):,} different action(s), and a choice takes 2 to {MAX_OPTIONS}. "
            "List each row's own in an options column."
        )
    rows = tuple(
        row if row.options else replace(row, action=spelled[row.action.casefold()], options=seen)
        for row in data.content
    )
    return Data(rows, data.digest, data.size, data.notes)


def _read(
    source: Source, roles: Mapping[str, tuple[str, ...]], rows: Callable[[Sheet, Notes], list[T]]
) -> Data[tuple[T, ...]]:
    notes = Notes()
    named = {"prompt" if role == "messages" else role: column for role, column in source.columns.items()}
    source = replace(source, columns=named)
    found = [
        one
        for file in read_sheets(source, notes, roles, chats=True)
        for sheet in file
        for one in rows(sheet, notes)
    ]
    stored = "\n".join(row.stored for row in found)
    digest = hashlib.sha256(stored.encode("ascii", "backslashreplace")).hexdigest()
    return Data(tuple(found), digest, len(found), notes.all())


def chat_examples(sheet: Sheet, notes: Notes) -> list[ChatExample]:
    """The examples in one table.

    If it has a completion column, only the completion is trained on. Otherwise every assistant message is,
    unless its weight is 0.
    """
    completion, tools, found = sheet.column("completion"), sheet.column("tools"), []
    for row, dialogue in _prompts(sheet, notes, completion, tools):
        if completion:
            dialogue = [(turn, False) for turn, _ in dialogue] + _turns(row, completion, "assistant", notes)
        messages = _messages(row, dialogue)
        taught = tuple(at for at, (_, trained) in enumerate(dialogue) if trained)
        if not taught or not any(turn["role"] == "user" for turn, _ in dialogue[: taught[0]]):
            raise row.error("there is no user message with a reply after it. Add one, or remove the row.")
        found.append(ChatExample(messages, taught, _place(row), _tools(row, tools)))
    return found


def _messages(row: Row, dialogue: list[Turn]) -> tuple[Message, ...]:
    """The dialogue's messages, in which every result answers a call of the reply before it."""
    messages, waiting = with_call_ids([turn for turn, _ in dialogue]), []
    for at, message in enumerate(messages, 1):
        if message["role"] != "tool":
            waiting = [call["id"] for call in message.get("tool_calls", ())]
        elif message["tool_call_id"] not in waiting:
            raise row.error(f"message {at} has the role 'tool', but answers no call. Add the call before it.")
    return tuple(messages)


def _tools(row: Row, column: str | None) -> tuple[ToolSpec, ...]:
    """The row's tools as they are written, since the model is to learn the very prompt that it will get."""
    functions = [obj(obj(one).get("function")) or obj(one) for one in entries(row, row.get(column), "tools")]
    if not all(isinstance(function.get("name"), str) for function in functions):
        raise row.error("a tool is not a JSON schema with a name. Define it, or remove the column of tools.")
    return tuple(ToolSpec(type="function", function=function) for function in functions)


def _logged_choices(sheet: Sheet, notes: Notes) -> list[LoggedChoice]:
    column, listed, found = sheet.needed("action"), sheet.column("options"), []
    for row, dialogue in _prompts(sheet, notes, column, listed):
        messages = tuple(turn for turn, _ in dialogue)
        if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            raise row.error("the prompt holds a tool call. A logged choice takes only text.")
        if messages[-1]["role"] != "user":
            raise row.error("the prompt does not end with a user message. Remove what follows it.")
        action, options = cells.text(row, column, "the action"), _options(row, listed)
        literal = options or action.casefold() == "none"  # so it does not stand for a missing value
        action = identifier(row, column, "the action") or (action if literal else "")
        action = re.sub(r"(?i)^action:\s*", "", action)
        if not action or "\n" in action:
            raise row.error("the action must be one line of text. Fill it in or remove the row.")
        if options and not (action := exact_option(action, options) or ""):
            raise row.error(
                f"the action {quote_value(row.get(column))} is not among the row's options. Add it."
            )
        found.append(LoggedChoice(messages, action, options, _place(row)))
    return found


def _options(row: Row, column: str | None) -> tuple[str, ...]:
    value = cells.parse_nested(row.get(column))
    if value is None:
        return ()
    if isinstance(value, str):
        value = value.split(next((mark for mark in "|;" if mark in value), ","))
    if not isinstance(value, list) or not all(isinstance(one, str | int) for one in value):
        raise row.error('the options are not a list of names. Write them as a|b|c or as ["a", "b", "c"].')
    options = tuple(dict.fromkeys(filter(None, (str(one).strip() for one in value))))
    if len(options) > MAX_OPTIONS:
        raise row.error(f"there are more than the limit of {MAX_OPTIONS} options. List fewer.")
    if len({option.casefold() for option in options}) < len(options):
        raise row.error("two options differ only in case, and case is ignored in replies. Rename one.")
    return options


def _prompts(sheet: Sheet, notes: Notes, *others: str | None) -> Iterator[tuple[Row, list[Turn]]]:
    """Each row with the messages of its prompt. An `instruction` is followed by its `input`, as in Alpaca."""
    alpaca = "prompt" not in sheet.mapped and sheet.has("instruction") and not sheet.has("prompt")
    prompt = "instruction" if alpaca else sheet.needed("prompt")
    more = "input" if prompt == "instruction" and "input" not in others else None
    system = sheet.column("system")
    sheet.note_unused(notes, prompt, more, system, *others)
    for row in sheet.rows:
        found = _turns(row, prompt, "user", notes)
        if more and row.get(more) is not None:
            found[-1][0]["content"] += f"\n\n{_cell_text(row, more)}"
        if system and row.get(system) is not None and found[0][0]["role"] != "system":
            found.insert(0, ({"role": "system", "content": _cell_text(row, system)}, False))
        yield row, found


def _place(row: Row) -> str:
    return f"{row.origin}, {row.origin.unit} {row.number}"


def _turns(row: Row, column: str, speaker: str, notes: Notes) -> list[Turn]:
    """The messages in a cell. Plain text is one message with the role `speaker`."""
    value = row.get(column)
    nested = cells.parse_nested(value) if isinstance(value, str) and _MESSAGE_KEY.search(value) else value
    if not isinstance(nested, list | dict):
        return [({"role": speaker, "content": _cell_text(row, column)}, speaker == "assistant")]
    if not nested:
        raise row.error("the list of messages is empty. Fill it in or remove the row.")
    listed = nested if isinstance(nested, list) else [nested]
    return [_turn(row, message, f"message {at}", notes) for at, message in enumerate(listed, 1)]


def _cell_text(row: Row, column: str) -> str:
    """A cell's text. If it has several lines, the first keeps its indent, as code needs."""
    if not (text := cells.text(row, column, f"the {column}")):
        raise row.error(f"the {column} is blank. Fill it in or remove the row.")
    indent = re.match(r"(?:\s*[\r\n])?([ \t]*)", str(row.cells[column])) if "\n" in text else None
    return indent[1] + text if indent else text


def _turn(row: Row, message: Any, which: str, notes: Notes) -> Turn:
    if not isinstance(message, dict) or not (who := message.get("role") or message.get("from")):
        raise row.error(f'{which} has no role. Write it as {{"role": "user", "content": "..."}}.')
    role = _SPEAKERS.get(str(who).strip().lower())
    if not role:
        raise row.error(f"{which} has the role {quote_value(who)}. Use system, user, assistant or tool.")
    if role == "tool":
        return read_result(row, message, which), False
    content = _content_text(row, message.get("content", message.get("value")))
    text, listed = (
        cells.checked_text(row, content, which),
        message.get("tool_calls") or message.get("function_call"),
    )
    if listed and role == "assistant":
        listed = cells.parse_nested(listed)
        calls = [read_call(row, one, which) for one in (listed if isinstance(listed, list) else [listed])]
        if any(call.parsed() is None for call in calls):
            raise row.error(f"{which} has a call whose arguments are not a JSON object. Mend them.")
        return assistant_message(text, calls), _is_trained_on(row, message, which)
    if not text:
        raise row.error(f"{which} is blank. Fill it in or remove it.")
    if any(message.get(key) for key in ("reasoning_content", "reasoning", "thinking")):
        notes.count("The reasoning beside {n} message(s) is left out. To train on it, put it in the content.")
    text = content.replace("\r\n", "\n") if isinstance(content, str) else text
    return {"role": role, "content": text}, role == "assistant" and _is_trained_on(row, message, which)


def _is_trained_on(row: Row, message: Json, which: str) -> bool:
    """Whether to train on an assistant message, by its `weight` or `train` key."""
    for key in ("weight", "train"):
        if message.get(key) is not None:
            if (flag := cells.as_flag(message[key])) is None:
                raise row.error(f"the {key} of {which} is {quote_value(message[key])}. Write 0 or 1.")
            return flag
    return True


def _content_text(row: Row, content: Any) -> Any:
    """A message's content as text, with content parts joined."""
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise row.error("a message has a part that is not text. Remove that part.")
    text = ""
    for part in content:
        text += "\n" * bool(text[-1:].strip() and part["text"][:1].strip()) + part["text"]
    return text
