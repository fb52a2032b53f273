"""Puts the conversation of a user's item into prompts, so that knowing and doing get the same facts.

The agent continues the conversation itself. A question about it quotes it, under the same system prompt.
With no `messages`, an item is only its question, and every function here leaves the prompt as it is.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from knowdo.core.agent import Situation
from knowdo.core.conversation import Conversation, Message, message_text
from knowdo.providers.common import join_lines
from knowdo.providers.text_tools import calls_as_text


def with_system(situation: Situation, messages: Sequence[Message]) -> Situation:
    """The situation with the item's system prompt, after any that it has already."""
    if not (own := Conversation(tuple(messages)).system):
        return situation
    system = own if situation.system in own else f"{situation.system}\n\n{own}"
    rest = (message for message in situation.messages if message["role"] != "system")
    return replace(situation, messages=(Message(role="system", content=system), *rest))


def continuing(situation: Situation, messages: Sequence[Message], native_calls: bool = True) -> Situation:
    """The situation with the item's conversation in place of its last message, the bare question.

    Without `native_calls`, earlier calls and their results are written as text.
    """
    if not messages:
        return situation
    turns = [message for message in messages if message["role"] != "system"]
    opening = with_system(situation, messages).messages[:-1]
    return replace(situation, messages=(*opening, *(turns if native_calls else _as_text(turns))))


def _as_text(turns: Sequence[Message]) -> Iterator[Message]:
    """The turns in the text protocol, which by itself leaves out the words beside a call."""
    replies = (message for message in turns if message["role"] == "assistant")
    for message in calls_as_text(turns):
        if message["role"] == "assistant" and (reply := next(replies)).get("tool_calls"):
            message = {**message, "content": join_lines(message_text(reply), message["content"])}
        yield message


def quoted(messages: Sequence[Message], line: str) -> str:
    """`line`, which states the question, between the turns that came before the question and after it."""
    turns = [message for message in messages if message["role"] != "system"]
    if len(turns) < 2:
        return line
    at = max(at for at, message in enumerate(turns) if message["role"] == "user")
    before = [f"Earlier in the conversation:\n{_transcript(turns[:at])}"] if at else []
    after = [f"Since then:\n{_transcript(turns[at + 1 :])}"] if turns[at + 1 :] else []
    return "\n\n".join([*before, line, *after])


def _transcript(messages: Sequence[Message]) -> str:
    lines, names = [], dict[str, str]()
    for message in messages:
        if message["role"] == "tool":
            lines.append(f"Result of {names[message['tool_call_id']]}: {message_text(message)}")
        elif text := message_text(message):
            lines.append(f"{message['role'].title()}: {text}")
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
            lines.append(f"Assistant calls {call['function']['name']}: {call['function']['arguments']}")
    return "\n".join(lines)
