"""A local model's reply as Chat Completions, whole or in events."""

import json
import re
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace

from knowdo.core.calls import Json, Reply, Usage, assistant_turn
from knowdo.core.thoughts import may_open_thought
from knowdo.wire.common import present

_UNSETTLED = re.compile(r"\s*(?:\ufffd{1,4}|</?[a-z]{0,8})\Z", re.I)
"""Half a character, or what may become a thought's tag."""


def settled(text: str, stops: tuple[str, ...]) -> str:
    """As much of a reply so far as no later token can take back."""
    text = "" if may_open_thought(text) else _UNSETTLED.sub("", text)
    longest = max(map(len, stops), default=0)
    for at in range(max(0, len(text) - longest), len(text)):
        if any(stop.startswith(text[at:]) for stop in stops):
            return text[:at]
    return text


class Completion:
    def __init__(self, model: str, include_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._include_usage = include_usage
        self._sent = ""

    def whole(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _message(reply), "logprobs": None, "finish_reason": _finish(reply)}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def opening(self) -> bytes:
        return self._delta({"role": "assistant"})

    def up_to(self, text: str) -> Iterator[bytes]:
        if text != self._sent and text.startswith(self._sent):
            piece, self._sent = text[len(self._sent) :], text
            yield self._delta({"content": piece})

    def ending(self, reply: Reply) -> Iterator[bytes]:
        message = _message(reply)
        calls = [{"index": at, **call} for at, call in enumerate(message.get("tool_calls", ()))]
        # What was sent starts the text, unless a late closing tag has shown it to be a thought.
        rest = reply.text.removeprefix(self._sent)
        if delta := present(
            reasoning_content=message.get("reasoning_content"),
            content=rest or (None if self._sent else message["content"]),
            refusal=message["refusal"],
            tool_calls=calls or None,
        ):
            yield self._delta(delta)
        yield self._delta({}, _finish(reply))
        if self._include_usage:
            yield self._event([], _usage(reply))
        yield b"data: [DONE]\n\n"

    def _delta(self, delta: Json, finish: str | None = None) -> bytes:
        return self._event([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}])

    def _event(self, choices: list[Json], usage: Json | None = None) -> bytes:
        counted = {"usage": usage} if self._include_usage else {}
        chunk = {**self._head, "object": "chat.completion.chunk", "choices": choices, **counted}
        return f"data: {json.dumps(chunk)}\n\n".encode()


def _message(reply: Reply) -> Json:
    calls = [replace(call, id=f"call_{secrets.token_hex(12)}") for call in reply.tool_calls]
    refusal = reply.detail if reply.finish == "refused" else None
    said = {"role": "assistant", "content": reply.text or (None if refusal else "")}
    thought = present(reasoning_content=reply.reasoning or None)
    return {**(assistant_turn(reply.text, calls) if calls else said), "refusal": refusal, **thought}


def _finish(reply: Reply) -> str:
    return "length" if reply.finish == "length" else "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Reply) -> Json:
    usage = reply.usage or Usage()
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
    }
