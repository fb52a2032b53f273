"""The chat messages in a cell, in the OpenAI and the ShareGPT forms."""

import json
import re
from typing import Any

from knowdo.core.calls import Json
from knowdo.files.items.sheets import Notes
from knowdo.files.tables import cells
from knowdo.files.tables.rows import Row, shown

Turn = tuple[Json, bool]
"""A message, and whether it is one to learn."""

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_SPELT_OUT = re.compile(r"""["'](role|from)["']\s*:""")


def turns(row: Row, column: str, speaker: str, notes: Notes) -> list[Turn]:
    """Plain text is one message of the speaker's."""
    value = row.get(column)
    nested = cells.nested(value) if isinstance(value, str) and _SPELT_OUT.search(value) else value
    if not isinstance(nested, list | dict):
        return [({"role": speaker, "content": plain(row, column)}, speaker == "assistant")]
    if not nested:
        raise row.error("the list of messages is empty. Fill it in or remove the row.")
    listed = nested if isinstance(nested, list) else [nested]
    return [_turn(row, message, f"message {at}", notes) for at, message in enumerate(listed, 1)]


def plain(row: Row, column: str) -> str:
    """A cell's text. One of several lines keeps the indent of its first, as code needs."""
    if not (text := cells.text(row, column, f"the {column}")):
        raise row.error(f"the {column} is blank. Fill it in or remove the row.")
    indent = re.match(r"(?:\s*[\r\n])?([ \t]*)", str(row.cells[column])) if "\n" in text else None
    return indent[1] + text if indent else text


def _turn(row: Row, message: Any, which: str, notes: Notes) -> Turn:
    if not isinstance(message, dict) or not (who := message.get("role") or message.get("from")):
        raise row.error(f'{which} has no role. Write it as {{"role": "user", "content": "..."}}.')
    role = _SPEAKERS.get(str(who).strip().lower())
    if not role or message.get("tool_calls") or message.get("function_call"):
        what = "calls a tool" if role else f"has the role {shown(who)}"
        raise row.error(f"{which} {what}. Only text from system, user and assistant is trained on.")
    content = _text(row, message.get("content", message.get("value")))
    if not (text := cells.checked_text(row, content, which)):
        raise row.error(f"{which} is blank. Fill it in or remove it.")
    if any(message.get(key) for key in ("reasoning_content", "reasoning", "thinking")):
        notes.count("The reasoning beside {n} message(s) is left out. To train on it, put it in the content.")
    text = content.replace("\r\n", "\n") if isinstance(content, str) else text
    return {"role": role, "content": text}, role == "assistant" and _learned(row, message, which)


def _learned(row: Row, message: Json, which: str) -> bool:
    for key in ("weight", "train"):
        if message.get(key) is not None:
            if (flag := cells.as_flag(message[key])) is None:
                raise row.error(f"the {key} of {which} is {shown(message[key])}. Write 0 or 1.")
            return flag
    return True


def _text(row: Row, content: Any) -> Any:
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise row.error("a message has a part that is not text. Remove that part.")
    text = ""
    for part in content:
        text += "\n" * bool(text[-1:].strip() and part["text"][:1].strip()) + part["text"]
    return text
