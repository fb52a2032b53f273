"""A stream whose text is passed on as it comes, while everything from its first call on is held back."""

import json
import re
from collections.abc import Collection
from dataclasses import replace

from knowdo.core.types import Json
from knowdo.guard.allowance import charge_reply, no_room, reply_too_large
from knowdo.guard.exchange import GuardError, Stream, add_usage_to_frames, read_reply
from knowdo.guard.remedy_runner import Answer
from knowdo.guard.request import GuardRequest
from knowdo.guard.rules.coverage import unwritten_error
from knowdo.models.http import MAX_REPLY_BYTES
from knowdo.providers import sse
from knowdo.providers.common import obj
from knowdo.providers.dialects.base import Continuation, comparable

_COPIES = 2
"""A stream is kept both as it came and as events."""
_BRACKET = re.compile(r"[<\[{]|\w\(")
_COMMENT = re.compile(rb"(?::[^\r\n]*|[\r\n])*+")


class HeldStream:
    """Only events that are known to hold no call go out early, and none overtakes another."""

    def __init__(self, stream: Stream, request: GuardRequest, names: Collection[str], usage: Json) -> None:
        """`names` are the tools that rules govern, and `usage` is added to the events that report any."""
        self._stream, self._dialect, self._names, self._usage = stream, request.dialect, names, usage
        self._splitter, self._data = sse.FrameSplitter(), bytearray()
        self._sent: list[Json] = []
        self._held: list[bytes] = []
        self._is_holding = self._has_name = self._has_bracket = False
        self._tail, self._overlap = "", max(map(len, names), default=1)

    @property
    def unsent(self) -> bytes:
        """What the upstream has sent and the client has not had."""
        return b"".join(self._held)

    async def read_text(self) -> bytes:
        """The next events that may go out at once. It is empty once there will be no more."""
        while not self._is_holding and (chunk := await self._read()) is not None:
            ready: list[bytes] = []
            for frame in self._splitter.feed(chunk):
                self._held.append(frame)
                if not self._is_holding and self._may_go(frame):
                    ready, self._held = [*ready, *self._held], []
            if ready:
                return add_usage_to_frames(self._dialect, ready, self._usage)
        return b""

    async def read_all(self) -> bytes:
        """Read to the end, and return all that the upstream sent."""
        while (chunk := await self._read()) is not None:
            self._held += self._splitter.feed(chunk)
        self._held.append(self._splitter.rest())
        await self._stream.close()
        return bytes(self._data)

    def release(self) -> bytes:
        """The events that were held, as they came."""
        return add_usage_to_frames(self._dialect, self._held, self._usage)

    def continue_with(self, first: Answer, final: Answer, usage: Json) -> tuple[bytes, Answer]:
        """The events that end the stream with another reply, and the answer that the client then has."""
        assert first.call
        dialect, wanted = self._dialect, read_reply(self._dialect, final.response)[0]
        late = self._text_before_calls() if first.call.reply.tool_calls else []
        sent = [*self._sent, *filter(None, map(sse.payload_of, late))]
        dialect.add_usage(body := obj(wanted.raw), usage)
        separator = "\n\n" * any(map(dialect.stream.text_in, sent))
        rest = Continuation(
            sent, first.call.reply.raw, body, wanted.text, separator, final.call is not first.call
        )
        added = b"".join(map(sse.frame_of, dialect.stream.continue_stream(rest)))
        whole = replace(final.response, body=b"".join(map(sse.frame_of, sent)) + added)
        if comparable(read_reply(dialect, whole)[0].tool_calls) != comparable(wanted.tool_calls):
            raise unwritten_error()
        return b"".join(late) + added, replace(final, response=whole)

    def error_event(self, error: GuardError) -> bytes:
        """The guard's own error, as an event on which the SDKs raise."""
        body = self._dialect.error(error.status, error.code, str(error))
        if self._dialect.name == "chat":
            return f"data: {json.dumps(body)}\n\n".encode()
        return sse.frame_of({"type": "error", "code": error.code, "message": str(error)} | body)

    async def _read(self) -> bytes | None:
        try:
            self._data += (chunk := await anext(self._stream.chunks))
            if len(self._data) > MAX_REPLY_BYTES:
                raise reply_too_large(MAX_REPLY_BYTES)
            if not charge_reply(_COPIES * len(chunk)):
                raise no_room()
        except StopAsyncIteration:
            return None
        except BaseException:
            await self._stream.close()
            raise
        return chunk

    def _may_go(self, frame: bytes) -> bool:
        if _COMMENT.fullmatch(frame):  # it keeps a connection alive, but is no start of a reply
            return bool(self._sent)
        event, stream = sse.payload_of(frame), self._dialect.stream
        if event is None or not stream.is_text_event(event) or self._may_be_call(stream.text_in(event)):
            self._is_holding = True
        else:
            self._sent.append(event)
        return not self._is_holding

    def _may_be_call(self, text: str) -> bool:
        """Whether the text so far may be a call that the server left unparsed: a name and a bracket."""
        recent = self._tail + text
        self._tail = recent[-self._overlap :]
        self._has_name = self._has_name or any(name in recent for name in self._names)
        self._has_bracket = self._has_bracket or bool(_BRACKET.search(recent))
        return self._has_name and self._has_bracket

    def _text_before_calls(self) -> list[bytes]:
        """The events that were held only because their text looked like a call."""
        frames = []
        for frame in self._held:
            if not ((event := sse.payload_of(frame)) and self._dialect.stream.is_text_event(event)):
                break
            frames.append(frame)
        return frames
