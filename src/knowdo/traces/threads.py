"""Joining the events of a session into an episode, in which each reply counts once.

A session may write a message twice or in pieces, interleave its sub-agents, go back to an earlier message,
and replace its history with a summary. Each sub-agent and each branch becomes a thread.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from knowdo.core.types import Json
from knowdo.providers.common import obj
from knowdo.traces.actions import SHELL_TOOL, read_actions
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Facts
from knowdo.traces.formats import NO_REPLY
from knowdo.traces.markup import looks_like_call
from knowdo.traces.messages import CHAT, ParsedMessage, continues, merge_messages, parse_message, unwrap
from knowdo.traces.turns import PendingCalls, TurnDraft, drafts_of
from knowdo.traces.values import as_list, as_name, as_timestamp

SIDE_CHAIN = " "
"""The thread of a sub-agent that has no id, and is known only by the parents of its events."""
EXCERPT = " (excerpt)"
"""Ends the thread of a sub-agent as its parent's log quotes it. That counts if its own log is missing."""
UNIQUE_ID = 20
"""The length from which an id is taken to be unique. Local servers give many replies the same short one."""

_SUB_AGENT = "sub-agent"
_MAX_PIECES = 200  # of one reply that are compared for repeats
_COPIED = "Replies that a later session copied from an earlier one, and that count once"
_UNSEEN = "Sub-agents whose own transcripts are not among the logs, so that their calls were not checked"


class Compaction(NamedTuple):
    """What the model is shown in place of its history. The system prompt always stays."""

    summary: Sequence[Json] = ()
    keep_from: str = ""
    """The id of the first earlier event that stays."""
    forget: Container[str] | None = None
    """The ids of the events that go, if the log names those instead."""


class Event(NamedTuple):
    """One thing that happened in a session."""

    item: Json | None = None
    """A message, in any spelling that `parse_message` knows."""
    id: str = ""
    parent: str = ""
    """The id of the event that it follows, which after a rewind is not the latest."""
    time: Any = None
    thread: str = ""
    reply: str = ""
    """The id that the pieces of one reply share."""
    role: str = ""
    """`example` for a reply that is no decision, and `injected` for a user's message that no user wrote."""
    cause: str = ""
    """The id of the event that a result answers. It is no result unless that is a reply."""
    tools: Any = None
    spawns: str = ""
    """The thread of a sub-agent that it started."""
    delegates: str | None = None
    """The task that it gives to a sub-agent, whose events follow with no thread of their own."""
    returns: bool = False
    """It is the first event after those of such a sub-agent."""
    compaction: Compaction | None = None
    rewinds: int = 0
    """How many of the user's latest prompts were taken back."""
    interrupts: bool = False
    opens: bool = False
    """It begins a new session."""
    inherits: bool = False
    """The session may begin with copies of another one's replies."""
    stamp: str = ""
    """What, beside its content, only the copies of this reply share."""
    unread: Any = None
    """A record of no known kind."""


@dataclass(slots=True, eq=False)
class _Entry:
    """A message, and the event that began it."""

    message: ParsedMessage
    event: Event
    place: Place
    order: int
    view: "list[_Entry]"
    """What the model saw. The entry stands in it at `position`."""
    position: int
    pieces: list[ParsedMessage] = field(default_factory=list)
    """The later pieces of a reply, which are merged into it at the end."""


@dataclass(slots=True, eq=False)
class _Thread:
    name: str
    inherited: list[_Entry] = field(default_factory=list)
    """What a branch shares with the thread that it left."""
    own: list[_Entry] = field(default_factory=list)
    view: list[_Entry] = field(default_factory=list)
    """What the model now sees."""
    tools: list[Any] = field(default_factory=list)
    open_reply: _Entry | None = None
    """The latest reply, until the user speaks."""
    last_reply: _Entry | None = None
    last_event: Event = field(default_factory=Event)
    gap: bool = False
    """A record could not be read since the latest reply."""
    unread_call: bool = False
    """One that looks like a call could not be read before the first reply."""


class _Position(NamedTuple):
    """Where a session stood after an event."""

    key: str
    thread: _Thread
    view: list[_Entry]
    length: int
    order: int
    event: Event


class Session:
    """Builds one episode from events that are added in the order of the log."""

    def __init__(self, counts: Counter[str], agent: str = "") -> None:
        """`agent` is as in `read_actions`."""
        self._counts, self._agent = counts, agent
        self._threads: list[_Thread] = []
        self._current: dict[str, _Thread] = {}
        """By an event's `thread`, its latest branch."""
        self._positions: dict[str, _Position] = {}
        self._replies: dict[str, _Entry] = {}
        self._children: dict[tuple[str, str], Event] = {}
        self._spawned: set[str] = set()
        self._delegates: list[tuple[str, str]] = []
        """The thread and the task of each sub-agent that has not returned."""
        self._side_chain, self._order, self._inherits = "", 0, False
        self._time: float | None = None

    @property
    def begun(self) -> bool:
        """Whether it has more than a system prompt."""
        return any(entry.message.role != "system" for thread in self._threads for entry in thread.own)

    def add(self, event: Event, place: Place) -> None:
        """Add the next event."""
        self._inherits |= event.inherits
        self._time = self._time or as_timestamp(event.time)
        if (known := self._positions.get(event.id)) and known.event.item == event.item:
            return
        parent = self._positions.get(event.parent)
        if event.returns and self._delegates:
            self._delegates.pop()
        key = self._delegates[-1][0] if self._delegates else self._key(event, parent)
        if (thread := self._current.get(key)) is None:
            thread = self._start(key, key and f"{_SUB_AGENT} {key}", [], [])
            if self._delegates:
                task = Event({"role": "user", "content": self._delegates[-1][1]}, role="injected")
                self._add_message(task, place, key, thread, None)
        if twin := self._twin(event, parent, thread):
            self._positions[event.id] = twin
            return
        if event.item is not None:
            thread = self._add_message(event, place, key, thread, parent)
        elif event.unread is not None:
            _add_unread(thread, event.unread)
        else:
            thread = self._control(event, place, key, thread)
        if event.tools:
            thread.tools.append(event.tools)
        if event.spawns:
            self._spawned.add(event.spawns)
        if event.delegates is not None:
            self._delegates.append((str(len(self._spawned) + 1), event.delegates))
            self._spawned.add(self._delegates[-1][0])
        if event.id:
            if event.item is None and parent and parent.key == key and not event.compaction:
                self._positions[event.id] = _Position(*parent[:-1], event)
            else:
                self._positions[event.id] = _Position(
                    key, thread, thread.view, len(thread.view), self._order, event
                )

    def _key(self, event: Event, parent: _Position | None) -> str:
        if event.thread != SIDE_CHAIN:
            return event.thread
        if parent and parent.key:
            self._side_chain = parent.key
        elif not self._side_chain or (not (event.parent and parent is None) and _role_of(event) == "user"):
            self._side_chain = str(1 + sum(map(bool, self._current)))
        return self._side_chain

    def _start(self, key: str, name: str, inherited: list[_Entry], tools: list[Any]) -> _Thread:
        thread = self._current[key] = _Thread(name, inherited, view=list(inherited), tools=tools)
        self._threads.append(thread)
        return thread

    def _twin(self, event: Event, parent: _Position | None, thread: _Thread) -> _Position | None:
        """The position of an event that this one repeats under another id, at the same time and place."""
        if event.item is None or not event.id or not event.time:
            return None
        last, thread.last_event = thread.last_event, event
        sibling = self._children.setdefault((parent.event.id, as_name(event.time)), event) if parent else last
        for other in (last, sibling):
            if other is not event and other.time == event.time and other.item == event.item:
                return self._positions.get(other.id)
        return None

    def _add_message(
        self, event: Event, place: Place, key: str, thread: _Thread, parent: _Position | None
    ) -> _Thread:
        if (message := parse_message(event.item)) is None:
            _add_unread(thread, event.item)
            return thread
        cause = self._positions.get(event.cause)
        if cause and _role_of(cause.event) != "assistant":  # The user ran the command.
            text = "\n".join(result.text or "" for result in message.results)
            message = ParsedMessage("injected", text=text, raw=message.raw, rewritten=True)
        if message.role == "assistant" and self._extends_reply(message, event, thread):
            return thread
        message.role = event.role or message.role
        if event.interrupts:
            _interrupt(thread)
        if message.role in ("user", "injected") and not message.results:
            thread.open_reply = None if message.role == "user" else thread.open_reply
            if parent and parent.key == key and _leaves_reply(thread, parent):
                thread = self._branch(key, thread, parent.view[: parent.length])
        self._order += 1
        entry = _Entry(message, event, place, self._order, thread.view, len(thread.view))
        thread.own.append(entry)
        thread.view.append(entry)
        if message.role == "assistant":
            message.gap, message.unread_call = thread.gap, message.unread_call or thread.unread_call
            thread.gap = thread.unread_call = False
            thread.open_reply = thread.last_reply = entry
            if event.reply:
                self._replies[event.reply] = entry
        return thread

    def _extends_reply(self, message: ParsedMessage, event: Event, thread: _Thread) -> bool:
        """Add a piece to its reply, if it has one. Results may stand between the pieces."""
        entry = self._replies.get(event.reply)
        if entry and (entry is thread.open_reply or len(event.reply) >= UNIQUE_ID):
            _add_piece(entry, message)
            return True
        entry = thread.open_reply
        if entry and entry is thread.own[-1] and continues((entry.pieces or [entry.message])[-1], message):
            entry.pieces.append(message)
            return True
        return False

    def _branch(self, key: str, thread: _Thread, shared: list[_Entry]) -> _Thread:
        return self._start(key, f"branch {len(self._threads) + 1}", shared, list(thread.tools))

    def _control(self, event: Event, place: Place, key: str, thread: _Thread) -> _Thread:
        if event.interrupts:
            _interrupt(thread)
        if event.rewinds > 0:
            prompts = [at for at, entry in enumerate(thread.view) if entry.message.role == "user"]
            start = prompts[-event.rewinds :][0] if prompts else len(thread.view)
            return self._branch(key, thread, thread.view[:start])
        if event.compaction:
            messages = filter(None, map(parse_message, event.compaction.summary))
            summary = [_Entry(message, Event(), place, 0, [], 0) for message in messages]
            thread.view, thread.open_reply = _compacted(thread.view, summary, event.compaction), None
        return thread

    def episodes(
        self, facts: Facts, place: Place, name: str, is_new: Callable[[int], bool] | None = None
    ) -> Iterator[Episode]:
        """The episode, if there is a reply. `is_new` says whether a reply's hash has not come before."""
        queues, transcripts = [], dict[str, Transcript]()
        repeated = {f"{thread.name}{EXCERPT}" for thread in self._threads}
        for thread in sorted(self._threads, key=lambda thread: bool(thread.name)):
            if thread.name in repeated:
                continue
            for entry in thread.own:
                if entry.pieces:
                    merge_messages([entry.message, *entry.pieces])
            agent = read_actions([entry.message for entry in thread.own], self._agent)
            name = name or agent
            thread.tools += [[SHELL_TOOL]] * bool(agent)
            if is_new:
                self._mark_copies(thread, is_new)
            if any(entry.message.role == "assistant" for entry in thread.own):
                thread.name = thread.name if transcripts else ""
                facts.offer(*reversed(thread.tools))
                transcripts[thread.name] = whole = _transcript(thread, facts)
                queues.append(_drafts(thread, whole))
        self._counts[_UNSEEN] += len(self._spawned - {key.removesuffix(EXCERPT) for key in self._current})
        if not queues:
            self._counts[NO_REPLY] += 1
            return
        timed = all(draft.time for queue in queues for _, draft in queue)
        merged = heapq.merge(*queues, key=lambda pair: (pair[1].time or 0) if timed else pair[0])
        facts.time = facts.time or self._time
        name = name or next((e.dialect for e in transcripts[""].entries if e.dialect != CHAT), CHAT)
        yield facts.episode(place, name, tuple(draft.turn() for _, draft in merged), transcripts)

    def _mark_copies(self, thread: _Thread, is_new: Callable[[int], bool]) -> None:
        """The replies that a resumed or forked session begins with stay in it, but are not its decisions."""
        copying, asked = self._inherits, ""
        for entry in thread.own:
            message = entry.message
            asked = message.text if message.role == "user" else asked
            if message.role == "assistant":
                calls = (call.id for call in message.calls)
                seen = not is_new(hash((entry.event.stamp or asked, message.text, *calls)))
                if copying := copying and seen:
                    message.role = "example"
                    self._counts[_COPIED] += 1


def _role_of(event: Event) -> str:
    return as_name(obj(event.item).get("role"))


def _leaves_reply(thread: _Thread, parent: _Position) -> bool:
    """Whether a prompt that follows this position leaves a reply of the thread behind."""
    reply = thread.last_reply
    return parent.thread is not thread or (reply is not None and reply.order > parent.order)


def _add_unread(thread: _Thread, value: Any) -> None:
    thread.gap, is_call = True, looks_like_call(value)
    if thread.last_reply:
        thread.last_reply.message.gap = True
        thread.last_reply.message.unread_call |= is_call
    else:
        thread.unread_call |= is_call
    if thread.own and value != {}:
        thread.own[-1].message.unread += (value,)


def _interrupt(thread: _Thread) -> None:
    """A reply that the user stopped may have been about to make its call."""
    reply = thread.open_reply
    if reply and reply is thread.own[-1] and not any(one.calls for one in (reply.message, *reply.pieces)):
        reply.message.cut = True


def _add_piece(entry: _Entry, piece: ParsedMessage) -> None:
    """Add a piece of a reply, which may repeat or complete the blocks that the reply has."""
    earlier = [entry.message, *entry.pieces] if len(entry.pieces) < _MAX_PIECES else []
    item, items = unwrap(piece.raw[0]), [unwrap(one.raw[0]) for one in earlier]
    if item in items:
        return
    blocks = [block for one in items for block in as_list(one.get("content"))]
    known, overlaps = len(blocks), False
    for block in as_list(item.get("content"))[:_MAX_PIECES]:
        same = (at for at in range(min(known, _MAX_PIECES)) if _same_block(obj(blocks[at]), obj(block)))
        at = next(same, len(blocks))
        overlaps |= at < known
        blocks[at : at + 1] = [block]
    blocks += as_list(item.get("content"))[_MAX_PIECES:]
    if not overlaps or (whole := parse_message(item | {"content": blocks})) is None:
        entry.pieces.append(piece)
        return
    whole.gap, whole.unread = entry.message.gap, entry.message.unread
    whole.unread_call |= entry.message.unread_call
    entry.message, entry.pieces = whole, []


def _same_block(old: Json, new: Json) -> bool:
    if old.get("type") != new.get("type") or old.get("id") != new.get("id"):
        return False
    key = "thinking" if "thinking" in old else "text"
    return bool(old.get("id")) or (key in old and as_name(new.get(key)).startswith(as_name(old[key])))


def _compacted(view: list[_Entry], summary: list[_Entry], compaction: Compaction) -> list[_Entry]:
    if (forget := compaction.forget) is not None:
        stays = [bool(entry.order) and entry.event.id not in forget for entry in view]
        start = stays.index(False) if False in stays else len(view)
        rest = (entry for entry, kept in zip(view[start:], stays[start:], strict=True) if kept)
        return [*view[:start], *summary, *rest]
    ids = [entry.event.id or None for entry in view]
    start = ids.index(compaction.keep_from) if compaction.keep_from in ids else len(view)
    return [*(entry for entry in view[:start] if entry.message.role == "system"), *summary, *view[start:]]


def _transcript(thread: _Thread, facts: Facts) -> Transcript:
    shared = [
        replace(entry.message, role="example") if entry.message.role == "assistant" else entry.message
        for entry in thread.inherited
    ]
    entries = [*shared, *(entry.message for entry in thread.own)]
    if not thread.name:
        facts.offer_prompt(entries)
    return Transcript(
        entries, thread.tools or [None if thread.name.startswith(_SUB_AGENT) else facts.tool_list]
    )


def _drafts(thread: _Thread, whole: Transcript) -> list[tuple[int, TurnDraft]]:
    """The thread's turns, each with its rank in the log and with what the model saw."""
    own, start = thread.own, len(thread.inherited)
    for number, entry in enumerate(own, 1):
        entry.message.number = number
    messages = [entry.message for entry in own]
    found, views = [], {id(thread.view): whole} if thread.view == thread.inherited + own else {}
    for draft in drafts_of(messages, lambda number: own[number - 1].place, PendingCalls(), whole, start):
        entry = own[draft.position - start]
        if id(entry.view) not in views:
            views[id(entry.view)] = Transcript([one.message for one in entry.view], whole.tool_lists)
        draft.transcript, draft.position = views[id(entry.view)], entry.position
        draft.thread, draft.time = thread.name, as_timestamp(entry.event.time)
        found.append((entry.order, draft))
    return found
