"""Reading and editing requests and replies in their own protocol, so that what is not edited stays."""

from typing import cast

from knowdo.core.conversation import Message, ToolCall
from knowdo.core.types import Json
from knowdo.providers.common import objects
from knowdo.providers.dialects import anthropic, chat, responses
from knowdo.providers.dialects.base import ReplyEdit, replace_text_parts

DIALECTS = (chat.DIALECT, responses.DIALECT, anthropic.DIALECT)


def edit_message(message: Message, edit: ReplyEdit) -> Message:
    """A copy of an assistant message with the edit made, also in the provider's own form of it."""
    edited = chat.edit_reply({"choices": [{"message": message}]}, edit)["choices"][0]["message"]
    if blocks := edited.get("anthropic_content"):
        edited["anthropic_content"] = anthropic.edit_reply({"content": blocks}, edit)["content"]
    if items := edited.get("responses_output"):
        body = {"id": [item.get("id") for item in items], "output": items}  # a new item's id comes from this
        edited["responses_output"] = responses.edit_reply(body, edit)["output"]
    if own := edited.get("inspect"):
        _edit_inspect_message(own, edit)
    if edit:
        edited.pop("framework_output", None)
    return cast(Message, edited)


def _edit_inspect_message(message: Json, edit: ReplyEdit) -> None:
    if edit.text is not None:
        parts = message["content"]
        has_parts = isinstance(parts, list)
        message["content"] = (
            replace_text_parts(parts, edit.text, {"type": "text"}) if has_parts else edit.text
        )
    calls = objects(message["tool_calls"])
    for at, (name, arguments) in edit.calls.items():
        calls[at].update(
            function=name, arguments=ToolCall("", "", arguments).parsed() or {}, parse_error=None
        )
    message["tool_calls"] = [call for at, call in enumerate(calls) if at not in edit.dropped] or None
