"""Writing a conversation as one line of JSON in the Chat Completions shape, and reading it back equal."""

import json
from collections.abc import Iterable
from typing import Any

from knowdo.core.conversation import Conversation
from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.episodes import Episode
from knowdo.traces.formats import LogRecord, RecordFormat
from knowdo.traces.values import as_list

_MARK = "knowdo_conversation"
"""The key that tells the reader to take the messages as they are. Its value is the format's version."""


def export_line(conversation: Conversation) -> str:
    """One line of JSON, with its line break. It keeps every key, also those that no provider is sent."""
    messages, tools, metadata = conversation.messages, conversation.tools, dict(conversation.metadata)
    return json.dumps({"messages": messages, "tools": tools, "metadata": metadata, _MARK: 1}) + "\n"


def from_export(record: Json) -> Conversation:
    """The conversation of a parsed line. Unlike `read_logs`, this also gives one that holds no reply."""
    messages, tools = as_list(record["messages"]), as_list(record.get("tools"))
    return Conversation(tuple(messages), tuple(tools), metadata=obj(record.get("metadata")))


class ExportFormat(RecordFormat):
    """Lines that `export_line` wrote. One that was edited out of shape is read as any other chat log."""

    def matches(self, value: Json, around: Json) -> bool:
        messages = value.get("messages")
        return value.get(_MARK) == 1 and isinstance(messages, list) and all(map(_has_role, messages))

    def read(self, record: LogRecord) -> Iterable[Episode]:
        facts = {name: value for name, value in record.value.items() if name != _MARK}
        return self.episodes(from_export(record.value), "knowdo conversation", record.place, facts)


def _has_role(message: Any) -> bool:
    return obj(message).get("role") in ("system", "developer", "user", "assistant", "tool")
