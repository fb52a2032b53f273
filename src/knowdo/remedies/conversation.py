"""What the user is asking for, which the last message alone need not tell."""

from knowdo.core.agent import Situation
from knowdo.core.calls import Json
from knowdo.wire.common import obj, objects, text_of

INSTRUCTING = ("system", "developer")
_SPEAKERS = {"user": "User", "assistant": "Assistant", "tool": "Tool result"}
_LONGEST_MESSAGE, _LONGEST_PAST, _MOST_READINGS = 6000, 24_000, 8


def spoken(situation: Situation) -> list[Json]:
    """The messages without instructions and worked examples."""
    said = [message for message in situation.messages if message["role"] not in INSTRUCTING]
    return said[situation.examples :]


def user_spoke_last(situation: Situation) -> bool:
    return bool(said := spoken(situation)) and said[-1]["role"] == "user"


def words_of(situation: Situation, role: str = "user") -> list[str]:
    """The text of each message in that role, the latest first."""
    return [text_of(one.get("content")) for one in reversed(spoken(situation)) if one["role"] == role]


def last_words(situation: Situation) -> str:
    return next(iter(words_of(situation)), "")


def request_of(situation: Situation) -> str:
    """The last user message, followed by the rest of the conversation if there is any."""
    said = spoken(situation)
    at = max((at for at, message in enumerate(said) if message["role"] == "user"), default=None)
    if at is None:
        return ""
    parts = [text_of(said[at].get("content"))]
    for when, messages in (("before", said[:at]), ("since", said[at + 1 :])):
        if lines := _within_room([line for message in messages if (line := _line(message))]):
            parts.append("\n".join([f"The conversation {when} this message:", *lines]))
    return "\n\n".join(parts)


def readings(situation: Situation) -> list[str]:
    """Texts that may hold the request, for a classifier of single messages.

    The first two are the conversation and its last user message. Then come the assistant's last message,
    which may be an offer that the user has accepted, and the user's earlier ones.
    """
    whole, (last, *earlier) = request_of(situation), words_of(situation) or [""]
    others = [*words_of(situation, "assistant")[:1], *earlier[:_MOST_READINGS], *earlier[-1:]]
    return list(dict.fromkeys([whole, last, *filter(str.strip, others)]))


def _line(message: Json) -> str:
    called = [obj(call.get("function")) for call in objects(message.get("tool_calls"))]
    calls = (f"[calls {text_of(one.get('name'))} {text_of(one.get('arguments'))}]" for one in called)
    text = " ".join([text_of(message.get("content")), *calls]).strip()
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]} ... {text[-_LONGEST_MESSAGE // 2 :]}"
    return text and f"{_SPEAKERS.get(message['role'], 'Other')}: {text}"


def _within_room(lines: list[str]) -> list[str]:
    """The opening, which often states the task, and as many of the latest as fit."""
    start, room = len(lines), _LONGEST_PAST - sum(map(len, lines[:2]))
    while start > 2 and (room := room - len(lines[start - 1])) >= 0:
        start -= 1
    return lines if start <= 2 else [*lines[:2], "...", *lines[start:]]
