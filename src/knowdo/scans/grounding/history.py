"""What the agent had seen and done before each turn, and whether the log holds all of that."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from knowdo.core.conversation import SYSTEM_ROLES, message_text
from knowdo.core.tool_effects import Effect, effect, read_only_hint
from knowdo.core.types import Json
from knowdo.scans.intents.tools import ToolName, parse_tool
from knowdo.scans.metrics import call_failed
from knowdo.traces.episodes import Call, Episode, Turn
from knowdo.traces.values import as_json_text

_BUDGET = 5_000_000
"""How many characters of one episode may be read again, beyond ten times its length. Without a limit, a long
episode would take quadratic time.
"""
_STEP_COST = 200  # characters that a turn or a call counts as
_SEARCH_SPEEDUP = 200  # a plain search is about this much faster than the other ways of reading
_EDGE = 600  # characters
_SUMMARY = re.compile(
    r"summary of (?:the |our |this )?(?:\w+ )?(?:conversation|chat|messages|session|history)|<summary>"
    r"|(?:conversation|chat|session|context) (?:summary|so far|was (?:summari[sz]ed|compacted))"
    r"|continued from a previous|(?:messages?|history|turns) (?:\w+ ){0,2}(?:omitted|truncated|removed)"
    r"|^\W*summary\b",
    re.I,
)
_REMOVED = re.compile(
    r"[\[<(][^\[<(\n]{0,40}\b(?:truncated|redacted|omitted|elided|masked|cleared)\b|\.\.\. ?truncated"
    r"|(?-i:[\[<](?:EMAIL|PHONE|PII|ID|ACCOUNT|NUMBER)[A-Z_\d]{0,20}[\]>])",
    re.I,
)
_MEDIA = re.compile("image|audio|video|file|document|screenshot|compaction|inline_?data|attachment", re.I)
_MEDIA_KEYS = frozenset(
    {"image", "images", "image_url", "audio", "document", "attachments", "files"}
    | {"inline_data", "inlineData", "file_data", "fileData"}
)


@dataclass(frozen=True, slots=True)
class Tool:
    """What a tool's name and description say about it."""

    name: ToolName
    effect: Effect
    description: str

    @property
    def opaque(self) -> bool:
        """Whether a call to it may have done anything, as one to a shell or to another agent may."""
        return self.effect == "unknown" or (self.effect == "acts" and self.name.general)


@lru_cache(maxsize=4096)
def _tool(name: str, description: str, read_only: bool | None) -> Tool:
    return Tool(parse_tool(name), effect(name, description, read_only), description)


class MadeCall(NamedTuple):
    """A call, with its tool and its turn's index."""

    turn: int
    call: Call
    tool: Tool
    failed: bool

    @property
    def result(self) -> str:
        """The result, or "" if the log has none."""
        return self.call.result or ""


class History:
    """One episode, indexed for looking back. All threads count, since a sub-agent's work is reported back."""

    def __init__(self, episode: Episode) -> None:
        self.episode, self.turns = episode, episode.turns
        self.definitions: dict[str, Json] = {}
        self.tools: dict[str, Tool] = {}
        """Every tool that is offered or called."""
        for offer in episode.tools:
            function = offer["function"]
            self.definitions[name := function["name"]] = function
            self.tools[name] = _tool(name, (function.get("description") or "")[:_EDGE], read_only_hint(offer))
        self.calls: list[MadeCall] = []
        for index, turn in enumerate(self.turns):
            for call in turn.calls:
                if (tool := self.tools.get(call.name)) is None:
                    tool = self.tools[call.name] = _tool(call.name[:_EDGE], "", None)
                self.calls.append(MadeCall(index, call, tool, call_failed(call)))
        self._spent = 0

    def calls_between(self, start: int, stop: int) -> list[MadeCall]:
        """The calls of the turns from `start` up to, but not including, `stop`."""
        first, last = (bisect_left(self.calls, at, key=lambda made: made.turn) for at in (start, stop))
        return self.calls[first:last]

    @cached_property
    def _index(self) -> tuple[str, list[int]]:
        """The users' texts, replies and results as one string, and how much of it precedes each reply."""
        parts, before = [], ""
        for turn in self.turns:
            parts.append(f"{before}\n{turn.user_text}\n")
            before = "\n".join([turn.text, *[call.result or "" for call in turn.calls]])
        return "".join(parts), [*accumulate(map(len, parts))]

    def text_before(self, turn: int) -> str:
        """The users' texts, the replies and the results that precede a reply."""
        text, ends = self._index
        return text[: ends[turn]]

    def mentions(self, value: str, turn: int) -> bool:
        """Whether `text_before` has this very value. It is False too once the budget is spent."""
        text, ends = self._index
        if self._spent > _BUDGET + 10 * len(text):
            return False
        at = text.rfind(value, 0, ends[turn])
        self._spent += (ends[turn] - at) // _SEARCH_SPEEDUP
        return at >= 0

    def spend(self, characters: int) -> bool:
        """Count some reading against the budget, and return whether the budget allows it."""
        self._spent += characters
        return self._spent <= _BUDGET or self._spent <= _BUDGET + 10 * len(self._index[0])

    def can_reread(self, turn: int) -> bool:
        """Whether the budget allows one more pass over all that precedes a reply."""
        return self.spend(self._index[1][turn] + _STEP_COST * (turn + len(self.calls) + len(self.tools)))

    def user_text(self, turn: int) -> str:
        """All that users said before a reply."""
        return "\n".join(one.user_text for one in self.turns[: turn + 1] if one.user_text)

    def system_text(self, turn: int) -> str:
        """The system prompts that a reply was given, and what the agent's harness told it."""
        roles = (*SYSTEM_ROLES, "injected")
        return "\n".join(text for role, text in _messages(self.turns[turn]) if role in roles)

    def unlisted_text(self, turn: int) -> tuple[str, bool]:
        """Every other value that the log has before a reply, and whether an image or a file is among them.

        That is the system prompt, the tools' definitions, earlier arguments and reasoning, and any data or
        fields in the messages.
        """
        transcript, position = self.turns[turn].transcript, self.turns[turn].position
        queue: list[Any] = [self.definitions, *self.episode.fields.values(), self.episode.name]
        queue += [made.call.arguments for made in self.calls_between(0, turn)]
        queue += [one.reasoning for one in self.turns[:turn]]
        found, has_media = [as_json_text(value) for value in queue], False
        queue = [[entry.text, entry.raw] for entry in transcript.entries[:position]]
        queue += transcript.given.messages[:position] if transcript.given else ()
        for value in queue:
            if isinstance(value, dict):
                kind = value.get("type")
                has_media |= isinstance(kind, str) and bool(_MEDIA.search(kind, 0, 40))
                has_media |= any(value[key] for key in _MEDIA_KEYS.intersection(value))
                found += value
                queue += value.values()
            elif isinstance(value, list | tuple):
                queue += value
            elif value is not None:
                found.append(str(value))
        text = "\n".join(found)
        self.spend(len(text))
        return text, has_media

    @cached_property
    def _first_gap(self) -> int:
        """The index of the first turn before which some of the conversation is missing."""
        threads = set()
        for index, turn in enumerate(self.turns):
            if not turn.whole or (turn.thread not in threads and _starts_midway(turn, first=not index)):
                return index
            threads.add(turn.thread)
            if self.episode.transcripts and self._lost_its_calls(turn):
                return index
        return len(self.turns)

    def _lost_its_calls(self, turn: Turn) -> bool:
        """Whether the turn is known only from a later request's history, and that history keeps no calls."""
        entries = turn.transcript.entries
        if turn.position >= len(entries) - 1 or turn.calls:
            return False
        return not any(entry.calls for entry in entries)

    def is_whole(self, turn: int) -> bool:
        """Whether the log has every message before a reply, from the start of the conversation."""
        return turn < self._first_gap

    def has_results(self, turn: int) -> bool:
        """Whether the log has the result of every call before a reply, with nothing cut or masked."""
        for made in self.calls_between(0, turn):
            if made.call.result is None and not (made.failed or made.tool.name.notes):
                return False
            if made.result.endswith(("...", "\u2026")):
                return False
        return not _REMOVED.search(self.text_before(turn))


def _messages(turn: Turn) -> Iterator[tuple[str, str]]:
    """The role and text of each message that precedes a reply."""
    if given := turn.transcript.given:
        return ((one["role"], message_text(one)) for one in given.messages[: turn.position])
    return (
        ("tool" if one.results else one.role, one.text) for one in turn.transcript.entries[: turn.position]
    )


def _starts_midway(turn: Turn, first: bool) -> bool:
    """Whether a thread's first reply follows a result or a summary, or is a call that follows nothing."""
    earlier = [*_messages(turn)]
    if first and any(role == "tool" for role, _ in earlier):
        return True
    if not (earlier or turn.user_text):
        return bool(turn.calls) or not first
    texts = [*(text for _, text in earlier), turn.text]
    return any(_SUMMARY.search(text, 0, _EDGE) for text in texts if _may_be_summary(text))


def _may_be_summary(text: str) -> bool:
    head = text[:_EDGE].lower()
    return any(
        word in head for word in ("summar", "so far", "compact", "continued", "omit", "trunc", "removed")
    )
