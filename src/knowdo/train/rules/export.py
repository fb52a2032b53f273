"""Writes the examples of `train rules` as the rows that TRL and hosted fine-tuning services read."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from knowdo.core.conversation import Message, ToolCall
from knowdo.core.types import Json
from knowdo.data.items.chats import ChatExample
from knowdo.providers import text_tools
from knowdo.train.rules.dataset import RuleDataset
from knowdo.train.rules.examples import Example


def _openai(example: Example) -> Iterator[Json]:
    yield example.chat.chat


def _openai_dpo(example: Example) -> Iterator[Json]:
    *prompt, chosen = example.chat.messages
    tools = {"tools": example.chat.tools} if example.chat.tools else {}
    yield {
        "input": {"messages": prompt, **tools},
        "preferred_output": [chosen],
        "non_preferred_output": [example.rejected],
    }


def _trl(example: Example) -> Iterator[Json]:
    messages = example.chat.messages
    for at in example.chat.taught:
        yield _trl_row(example.chat, prompt=messages[:at], completion=[messages[at]])


def _trl_dpo(example: Example) -> Iterator[Json]:
    *prompt, chosen = example.chat.messages
    yield _trl_row(example.chat, prompt=prompt, chosen=[chosen], rejected=[example.rejected])


def _trl_row(chat: ChatExample, **columns: Sequence[Message]) -> Json:
    """The tools are JSON text, since a data set would merge their schemas into one and fill it with nulls."""
    row: Json = {name: [*map(_with_parsed_calls, messages)] for name, messages in columns.items()}
    return row | ({"tools": json.dumps(chat.tools, ensure_ascii=False)} if chat.tools else {})


def _with_parsed_calls(message: Message) -> Json:
    """Chat templates take a call's arguments as an object, and no content that is null."""
    calls = [
        {
            **call,
            "function": {**call["function"], "arguments": ToolCall("", **call["function"]).parsed() or {}},
        }
        for call in message.get("tool_calls", ())
    ]
    return {**message, "content": message["content"] or "", **({"tool_calls": calls} if calls else {})}


FORMATS: dict[str, Callable[[Example], Iterator[Json]]] = {
    "openai": _openai,
    "openai-dpo": _openai_dpo,
    "trl": _trl,
    "trl-dpo": _trl_dpo,
}


def export_rows(dataset: RuleDataset, format_name: str, in_text: bool) -> Iterator[Json]:
    """Yield the rows of one epoch. With `in_text`, tools and calls are written in the text protocol."""
    for sample in dataset.samples:
        for example in sample:
            yield from FORMATS[format_name](_as_text(example) if in_text else example)


def _as_text(example: Example) -> Example:
    chat = example.chat
    if not chat.tools:  # as in an audit, nothing is offered
        return example
    # Several results become one message, which moves the replies after them.
    taught = tuple(len(text_tools.offer(chat.messages[:at], chat.tools)) for at in chat.taught)
    chosen, rejected = (
        Message(role="assistant", content=text_tools.reply_as_text(reply))
        for reply in (chat.messages[-1], example.rejected)
    )
    messages = (*text_tools.offer(chat.messages[:-1], chat.tools), chosen)
    return replace(example, chat=replace(chat, messages=messages, taught=taught, tools=()), rejected=rejected)
