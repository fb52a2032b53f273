"""An episode's messages as a report shows them: plain text, with keys masked, within limits of size.

A transcript is the JSON object `{"threads": [{"name", "messages"}], "tools", "left_out"}`, compressed with
zlib, which a browser can undo. Its keys are the stored format, and the report's script reads them.
"""

import json
import zlib
from bisect import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson

from knowdo.core.conversation import Message, ToolSpec
from knowdo.core.tool_effects import reads_as_error
from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.scans.metrics import make_masker, mask_json
from knowdo.traces.episodes import Episode, Turn
from knowdo.traces.values import as_json_text

MOST_MESSAGES = 2_000
MOST_CHARACTERS = 500_000
"""In the messages of one transcript. Beyond this, its longest texts lose their middles."""
_SHORTEST_CUT = 200
_LONGEST_TOOLS = 200_000  # characters of all the definitions
_COMPRESSION = 3

Mask = Callable[[str], str]


class Packed(NamedTuple):
    """A compressed transcript, and its size in bytes before it was compressed."""

    data: bytes
    size: int


def pack(value: Json) -> Packed:
    """Compress JSON whose texts have been masked."""
    raw = orjson.dumps(value)
    return Packed(zlib.compress(raw, _COMPRESSION), len(raw))


def plain_message(message: Message, mask: Mask, index: int | None = None) -> Json:
    """A message as a transcript holds it. It is `partial` if it had more than text."""
    content, is_partial = message.get("content"), False
    if isinstance(content, list):
        parts = [obj(part) for part in content]
        texts = [part.get("text", part.get("refusal")) for part in parts]
        is_partial = not all(isinstance(text, str) for text in texts)
        content = "\n".join(
            text if isinstance(text, str) else f"[{part.get('type') or 'a part'}, which is not text]"
            for part, text in zip(parts, texts, strict=True)
        )
    plain: Json = {"index": index, "role": message["role"], "text": mask(as_json_text(content))}
    if is_partial:
        plain["partial"] = True
    if reasoning := message.get("reasoning"):
        plain["reasoning"] = mask(reasoning)
    if calls := message.get("tool_calls"):
        plain["calls"] = [
            _call(call["id"], call["function"]["name"], call["function"]["arguments"], mask) for call in calls
        ]
    if message["role"] == "tool":
        plain["call_id"] = mask(message.get("tool_call_id", ""))
        if message.get("is_error"):
            plain["is_error"] = True
        elif reads_as_error(plain["text"]):
            plain["reads_as_error"] = True
    return plain


def _call(call_id: str, tool: str, arguments: object, mask: Mask) -> Json:
    return {"id": mask(call_id), "tool": mask(tool), "arguments": mask(as_json_text(arguments))}


def shorten(messages: Sequence[Json]) -> None:
    """Cut the longest texts to one length at which all the messages fit, and mark those as `partial`."""
    texts = [
        (message, holder, key)
        for message in messages
        for holder in (message, *message.get("calls", ()))
        for key in ("text", "reasoning", "arguments")
        if key in holder
    ]
    sizes, limit = [len(holder[key]) for _, holder, key in texts], MOST_CHARACTERS
    if sum(sizes) <= limit:
        return
    while limit > _SHORTEST_CUT and sum(min(size, limit) for size in sizes) > MOST_CHARACTERS:
        limit = limit * 3 // 4
    for (message, holder, key), size in zip(texts, sizes, strict=True):
        if size > limit:
            text, half = holder[key], limit // 2
            holder[key] = f"{text[:half]}\n[{size - 2 * half:,} characters left out]\n{text[-half:]}"
            message["partial"] = True


class TranscriptEncoder:
    """Makes the transcripts of episodes."""

    def __init__(self) -> None:
        self._mask = make_masker()
        self._last_tools: tuple[Sequence[ToolSpec], str] = (), "[]"

    def encode(self, episode: Episode, places: Collection[tuple[str, int | None]]) -> Packed:
        """An episode's transcript. A long one keeps its ends, and what is near these threads and indices."""
        logged = list(_logged_messages(episode))
        kept = _nearest(logged, places) if len(logged) > MOST_MESSAGES else logged
        threads: dict[str, list[Json]] = {}
        for one in kept:
            threads.setdefault(one.thread, []).extend(self._messages(one, episode.lone))
        shorten([message for messages in threads.values() for message in messages])
        if episode.tools != self._last_tools[0]:  # episodes in a row usually have the same tools
            self._last_tools = episode.tools, self._tools(episode.tools)
        return pack(
            {
                "threads": [{"name": self._mask(name), "messages": own} for name, own in threads.items()],
                "tools": self._last_tools[1],
                "left_out": len(logged) - len(kept),
            }
        )

    def _messages(self, logged: "_Logged", lacks_arguments: bool) -> Iterator[Json]:
        """The message, and the results of any calls that only tool spans record. Those have no index."""
        yield (plain := plain_message(logged.message, self._mask, logged.position))
        if not (turn := logged.turn):
            return
        if lacks_arguments or not turn.whole:
            plain["partial"] = True
        for at, call in enumerate(() if "calls" in plain else turn.calls):
            call_id = f"span_{logged.position}_{at}"
            plain.setdefault("calls", []).append(_call(call_id, call.name, call.arguments, self._mask))
            if call.result is not None or call.error:
                result = Message(role="tool", tool_call_id=call_id, content=call.result, is_error=call.error)
                yield plain_message(result, self._mask)

    def _tools(self, tools: Sequence[ToolSpec]) -> str:
        """The functions on offer, as JSON text. Only their names are kept if the definitions do not fit."""
        functions = {tool["function"]["name"]: tool for tool in tools if tool["type"] == "function"}
        with suppress(ValueError, RecursionError):
            text = json.dumps(mask_json([*map(_definition, functions.values())], self._mask), allow_nan=False)
            if len(text) <= _LONGEST_TOOLS:
                return text
        return json.dumps([{"name": self._mask(name)} for name in functions])


def _definition(tool: ToolSpec) -> Json:
    """A tool as an item's `tools` takes it, which is never with a schema of anything but an object."""
    function, schema = tool["function"], obj(tool["function"].get("parameters"))
    is_object = schema.get("type", "object") == "object" and isinstance(schema.get("properties", {}), dict)
    fields = {
        "name": function["name"],
        "description": as_json_text(function.get("description")),
        "parameters": is_object and schema,
        "annotations": tool.get("annotations"),
    }
    return {key: value for key, value in fields.items() if value}


class _Logged(NamedTuple):
    """One message of a thread, with its turn if it is a reply."""

    thread: str
    position: int
    message: Message
    turn: Turn | None


def _logged_messages(episode: Episode) -> Iterator[_Logged]:
    turns = {(t.thread, at): t for t, at in zip(episode.turns, episode.message_indices(), strict=True)}
    for thread, conversation in episode.conversations.items():
        for at, message in enumerate(conversation.messages):
            yield _Logged(thread, at, message, turns.get((thread, at)))


def _nearest(logged: Sequence[_Logged], places: Collection[tuple[str, int | None]]) -> list[_Logged]:
    """The messages that are nearest to a place or to either end, in their order."""
    inner = (at for at, one in enumerate(logged) if (one.thread, one.position) in places)
    anchors = [-1, *inner, len(logged)]

    def distance(at: int) -> int:
        after = bisect(anchors, at)
        return min(at - anchors[after - 1], anchors[after] - at)

    return [logged[at] for at in sorted(sorted(range(len(logged)), key=distance)[:MOST_MESSAGES])]
