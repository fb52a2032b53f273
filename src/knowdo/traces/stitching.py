"""Joining the steps of a trace into one episode, in which each decision counts once.

`resolve_spans` finds the spans that only repeat another. `Stitcher` then takes the steps in order of time.
Each call to a model repeats the history, so it matches the replies in that history to the turns that it
already has.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from knowdo.providers.common import join_lines
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Facts
from knowdo.traces.messages import ParsedCall, ParsedMessage, ParsedResult
from knowdo.traces.steps import Step, StepKind, call_hash, call_ids, prefix_hashes
from knowdo.traces.turns import CallDraft, PendingCalls, TurnDraft, draft_of, drafts_of, message_places

_HISTORY_ONLY = "Decisions known only from the history of a later call, which may be few-shot examples"
_UNMATCHED_SPANS = "Tool spans left out because they match no call of a model"

_MATCH_KEYS = 6


class SpanNode(NamedTuple):
    """A step's place in its trace, without its messages."""

    id: int
    span: str
    parent: str
    kind: int
    name: str
    session: str
    start: float | None
    end: float | None
    replied: bool
    duplicate_key: int | None
    """Equal where two spans may be records of the same call."""


class ResolvedSpan(NamedTuple):
    """A span with its session and the nearest agent span above it."""

    node: SpanNode
    kind: int
    """OTHER if another span records the same call."""
    session: str
    agent: SpanNode | None


def resolve_spans(nodes: list[SpanNode]) -> Iterator[ResolvedSpan]:
    """Resolve the spans of one trace, which are given in order of time."""
    if len(nodes) == 1:
        node = nodes[0]
        yield ResolvedSpan(node, StepKind.MODEL if node.replied else node.kind, node.session, None)
        return
    spans = _without_cycles(nodes)
    # An agent's span repeats the replies of its model, and stands in only where those are missing.
    replier = (
        StepKind.MODEL
        if any(node.replied and node.kind == StepKind.MODEL for node in nodes)
        else StepKind.AGENT
    )
    above = _nearest(spans, lambda node: node.kind in (StepKind.TOOL, StepKind.AGENT) or node.replied)
    agent = _nearest(spans, lambda node: node.kind == StepKind.AGENT)
    owner = _nearest(spans, lambda node: bool(node.session))
    first_session = next((node.session for node in nodes if node.session), "")
    repeats: set[int] = set()
    by_key: dict[int, SpanNode] = {}
    for node in nodes:
        outer = above(node)
        if node.kind == replier and node.replied and outer and outer.kind == replier:
            repeats.add(outer.id)
        elif node.kind == StepKind.TOOL and outer and outer.kind == StepKind.TOOL and outer.name == node.name:
            repeats.add(node.id)
    for node in nodes:
        if node.duplicate_key is not None and node.kind == replier and node.id not in repeats:
            other = by_key.get(node.duplicate_key)
            if other and other.end and node.start and node.start < other.end:
                repeats.add(node.id)
            else:
                by_key[node.duplicate_key] = node
    wrapping = {outer.id for node in nodes if node.replied and (outer := _parent_call(node, spans))}
    for node in nodes:
        kind = StepKind.MODEL if node.kind == replier and node.replied else node.kind
        outer = above(node)
        within = outer is not None and outer.kind == StepKind.MODEL
        if node.id in repeats or (
            kind == StepKind.MODEL and not node.replied and (within or node.id in wrapping)
        ):
            kind = StepKind.OTHER
        session = node.session or (owner(node) or node).session or first_session
        yield ResolvedSpan(node, kind, session, agent(node))


def _without_cycles(nodes: list[SpanNode]) -> dict[str, SpanNode]:
    """By id, the spans that may count as parents."""
    spans = {node.span: node for node in nodes}
    reached: dict[str, int] = {}
    cyclic = []
    for node in nodes:
        at: SpanNode | None = node
        while at and at.span not in reached:
            reached[at.span] = node.id
            at = spans.get(at.parent)
        if at and reached[at.span] == node.id:
            cyclic.append(at.span)
    for span in cyclic:
        while span in spans:
            span = spans.pop(span).parent
    return spans


def _parent_call(node: SpanNode, spans: dict[str, SpanNode]) -> SpanNode | None:
    parent = spans.get(node.parent)
    return parent if parent and parent.kind == StepKind.MODEL else None


def _nearest(
    spans: dict[str, SpanNode], wanted: Callable[[SpanNode], bool]
) -> Callable[[SpanNode], SpanNode | None]:
    """A function that finds a node's nearest wanted ancestor. It visits each span once."""
    found: dict[str, SpanNode | None] = {}

    def nearest(node: SpanNode) -> SpanNode | None:
        path: list[str] = []
        at: SpanNode | None = node
        while at and at.span not in found:
            path.append(at.span)
            at = spans.get(at.parent)
            if at and wanted(at):
                result: SpanNode | None = at
                break
        else:
            result = found[at.span] if at else None
        found.update(dict.fromkeys(path, result))
        return found[node.span]

    return nearest


def _match_keys(message: ParsedMessage, own_hash: int, before: int) -> tuple[Hashable, ...]:
    """The keys by which a reply is recognised in a later history, surest first. None does not apply."""
    called = call_ids(message)
    return (
        (before, own_hash, called),
        (own_hash, called) if called else None,
        (before, own_hash),
        own_hash,
        before or None,
        (called, tuple(parsed.name for parsed in message.calls)) if called else None,
    )


class _Thread:
    """Gathers one thread's conversation from calls that each repeat its history."""

    def __init__(self) -> None:
        self._items: list[ParsedMessage | TurnDraft] = []
        self._inputs: dict[TurnDraft | None, list[ParsedMessage]] = {}
        """The messages that were added after each turn."""
        self._system_texts: set[str] = set()
        self._tool_lists: list[Any] = []
        self._last_prompt: list[ParsedMessage] = []
        self._shared: dict[Hashable, ParsedMessage] = {}

    def transcript(self, step: Step, earlier: Sequence[ParsedMessage] = ()) -> Transcript:
        """What one step holds. `earlier` is the history that the provider kept, and the step does not repeat.

        Equal messages of different steps become one object, so that memory grows with the conversation and
        not with the sum of its prompts.
        """
        prompt, last = step.system + step.prompt, self._last_prompt
        for at, message in enumerate(prompt):
            if at < len(last) and last[at].raw == message.raw and last[at].text == message.text:
                prompt[at] = last[at]
                continue
            key = (message.text, call_ids(message), *(result[:3] for result in message.results))
            if not _same(self._shared.setdefault(key, message), message):
                self._shared[key] = message
            prompt[at] = self._shared[key]
        self._last_prompt = prompt
        if earlier:  # The Responses API does not carry `instructions` over from one call to the next.
            own = sum(message.number == 0 for message in prompt[:1])
            prompt = [*prompt[:own], *(message for message in earlier if message.number), *prompt[own:]]
        if (tools := step.facts.tool_list) and [tools] != self._tool_lists[-1:]:
            self._tool_lists.append(tools)
        return Transcript(prompt + step.reply, self._tool_lists[-1:] if tools else ())

    def add_inputs(self, messages: list[ParsedMessage], after: TurnDraft | None) -> None:
        """Add the messages that follow a turn, without those that a retry or an earlier call has added."""
        old, repeated = self._inputs.get(after, ()), 0
        while repeated < min(len(old), len(messages)) and _same(old[repeated], messages[repeated]):
            repeated += 1
        self._inputs[after] = messages
        # A system prompt from outside the list must not come between a call and its result.
        self.add(*(message for message in messages[repeated:] if message.number or after is None))

    def add(self, *items: ParsedMessage | TurnDraft) -> None:
        """Add messages or turns."""
        self._items += items
        messages = (item for item in items if isinstance(item, ParsedMessage))
        self._system_texts.update(one.text or repr(one.raw) for one in messages if one.role == "system")

    def add_system_prompts(self, prompt: Sequence[ParsedMessage]) -> None:
        """Add those system messages of a prompt that the conversation does not have yet."""
        for message in prompt:
            if message.role == "system" and (message.text or repr(message.raw)) not in self._system_texts:
                self.add(message)

    def whole(self) -> Transcript:
        """Every message that was added, with the results that tool spans gave."""
        entries = [item.message if isinstance(item, TurnDraft) else item for item in self._items]
        results = {
            at: [call.span_result for call in item.calls if call.span_result]
            for at, item in enumerate(self._items)
            if isinstance(item, TurnDraft) and item.calls
        }
        return Transcript(entries, self._tool_lists, results)


def _same(one: ParsedMessage, other: ParsedMessage) -> bool:
    return one.raw == other.raw and one.text == other.text


class Stitcher:
    """Builds one episode. A reply is a new turn. A reply in a history is one only if no turn matches it."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._facts: Facts | None = None
        self._format = ""
        self._drafts: list[TurnDraft] = []
        self._known: list[dict[Hashable, list[TurnDraft]]] = [defaultdict(list) for _ in range(_MATCH_KEYS)]
        self._from_history: dict[tuple[int, int], TurnDraft] = {}
        self._threads: dict[Hashable, str] = {}
        self._conversations: dict[str, _Thread] = defaultdict(_Thread)
        self._by_reply_id: dict[str, TurnDraft] = {}
        self._names: set[str] = set()
        self._latest: dict[str, tuple[TurnDraft, int, int]] = {}
        """By thread: its last turn, that turn's hash, and the hash of its prompt."""
        self._transcripts: set[int] = set()
        self._pending_results, self._pending_spans = PendingCalls(), PendingCalls()
        self._unmatched: list[tuple[Place, ParsedCall, ParsedResult, TurnDraft | None]] = []

    def add(self, step: Step, agent: tuple[str, str]) -> None:
        """Add the next step. `agent` is the id and the name of the nearest agent span above it."""
        if step.kind == StepKind.MODEL and not step.reply:
            step.facts.models = ()
        if self._facts is None:
            self._facts = step.facts
        else:
            self._facts.add(step.facts)
            self._facts.session = self._facts.session or step.facts.session
        if step.kind >= StepKind.MODEL:
            self._format = self._format or step.format
        if step.tool:
            self._tool(step.place, *step.tool)
        elif step.kind == StepKind.TRANSCRIPT:
            self._transcript(step)
        elif step.kind == StepKind.MODEL:
            self._call(step, agent)

    def episode(self) -> Episode | None:
        """The episode, or None if the steps hold no reply."""
        self._settle_unmatched()
        if not self._drafts or self._facts is None:
            return None
        self._counts[_HISTORY_ONLY] += len(self._from_history)
        file, at = self._drafts[0].place.file, self._drafts[0].place.at
        place = Place(file, at.partition(", message ")[0])
        turns = tuple(draft.turn() for draft in self._drafts)
        threads = dict.fromkeys(turn.thread for turn in turns)
        transcripts = {name: self._conversations[name].whole() for name in threads}
        return self._facts.episode(place, self._format, turns, transcripts)

    def _transcript(self, step: Step) -> None:
        prefixes = prefix_hashes(step.prompt, step.hashes)
        earlier = (
            n for n, digest in enumerate(prefixes) if digest in self._transcripts and digest != prefixes[-1]
        )
        seen = max(earlier, default=0)
        if any(message.role == "assistant" for message in step.prompt):
            self._transcripts.add(prefixes[-1])
        conversation = self._conversations[""]
        transcript, start = conversation.transcript(step), len(step.system) + seen
        conversation.add_system_prompts(step.system)
        conversation.add(*step.prompt[seen:])
        self._drafts += drafts_of(
            step.prompt[seen:], message_places(step.place), self._pending_results, transcript, start
        )

    def _call(self, step: Step, agent: tuple[str, str]) -> None:
        messages = step.prompt + step.reply
        prefixes = prefix_hashes(messages, step.hashes)
        matched = self._match(step, prefixes)
        thread = matched[max(matched)].thread if matched else self._thread(step, agent)
        self._threads[agent[0]] = thread
        self._prefer_latest(step, matched, thread)
        conversation, previous = self._conversations[thread], self._by_reply_id.get(step.follows)
        transcript = conversation.transcript(step, previous.transcript.entries if previous else ())
        start = len(transcript.entries) - len(messages)
        pending, inputs = self._pending_results, list(step.system)
        for index, message in enumerate(messages):
            if message.role == "assistant":
                draft = matched.get(index)
                if draft is None and _is_preamble(message, matched.get(index + 1)):
                    continue
                if draft is None:
                    in_history = index < len(step.prompt)
                    place = message_places(step.place)(message.number) if in_history else step.place
                    user_text = join_lines(*(one.text for one in inputs if one.role == "user"))
                    new = draft_of(message, place, transcript, start + index, user_text, thread)
                    draft = self._keep(new, step.hashes[index], prefixes[index], in_history)
                    if not in_history:
                        draft.time, draft.rule_context = step.start, step.facts.context
                        # The provider kept the history, and the log lacks the response that led up to this.
                        message.gap |= bool(step.follows) and step.follows not in self._by_reply_id
                    if draft is new:
                        conversation.add_inputs(inputs, previous)
                        conversation.add_system_prompts(() if in_history else step.system + step.prompt)
                        conversation.add(draft)
                pending = PendingCalls() if pending is self._pending_results else pending
                pending.expect(draft.calls, message.calls)
                previous, inputs = draft, []
            else:
                inputs.append(message)
            for result in message.results:
                pending.answer(result)
        if inputs:
            conversation.add_inputs(inputs, previous)
        if step.reply and step.reply_id and previous:
            self._by_reply_id[step.reply_id] = previous

    def _match(self, step: Step, prefixes: list[int]) -> dict[int, TurnDraft]:
        """The turn that each reply in the step's history repeats, by the reply's index."""
        left = {
            index: _match_keys(message, step.hashes[index], prefixes[index])
            for index, message in enumerate(step.prompt)
            if message.role == "assistant"
        }
        matched: dict[int, TurnDraft] = {}
        used: set[TurnDraft] = set()
        for way, known in enumerate(self._known):
            equal = defaultdict(list)
            for index, keys in left.items():
                if keys[way] in known:
                    equal[keys[way]].append(index)
            for key, indices in equal.items():
                # A history that holds fewer than are known has lost its start, or passes over a retry.
                free: list[TurnDraft] = []
                for draft in reversed(known[key]):
                    if draft not in used:
                        free.append(draft)
                    if len(free) == len(indices):
                        break
                for index, draft in zip(indices, reversed(free), strict=False):
                    matched[index] = draft
                    used.add(draft)
                    del left[index]
        return matched

    def _prefer_latest(self, step: Step, matched: dict[int, TurnDraft], thread: str) -> None:
        """In a loop whose history is cut to a window, every prompt looks like an early one."""
        if matched and thread in self._latest:
            (draft, own_hash, _), last = self._latest[thread], max(matched)
            equal = step.hashes[last] == own_hash and call_ids(step.prompt[last]) == call_ids(draft.message)
            if equal and draft not in matched.values():
                matched[last] = draft

    def _thread(self, step: Step, agent: tuple[str, str]) -> str:
        opening = next((message.text for message in step.prompt if message.role == "user"), "")
        if (not opening or step.follows) and agent[0] in self._threads:
            return self._threads[agent[0]]
        system = next((message.text for message in step.prompt if message.role == "system"), "")
        key = (agent[0], hash(system), opening[:200])
        if key not in self._threads:
            self._threads[key] = f"{agent[1] or 'thread'} {len(self._names) + 1}" if self._names else ""
            self._names.add(self._threads[key])
        return self._threads[key]

    def _keep(self, draft: TurnDraft, own_hash: int, before: int, in_history: bool) -> TurnDraft:
        """Add a draft, or return the turn that a later call's history has already given for it."""
        if not in_history and (early := self._from_history.pop((before, own_hash), None)):
            # Clocks disagree: the call that repeats this reply was taken first.
            early.place, early.message = draft.place, draft.message
            early.transcript, early.position = draft.transcript, draft.position
            return early
        if in_history:
            self._from_history[before, own_hash] = draft
        if draft.thread in self._latest and self._latest[draft.thread][2] == before:
            draft.user_text = ""
        self._latest[draft.thread] = draft, own_hash, before
        self._drafts.append(draft)
        for known, key in zip(self._known, _match_keys(draft.message, own_hash, before), strict=True):
            if key is not None:
                known[key].append(draft)
        self._pending_results.expect(draft.calls, draft.message.calls)
        self._pending_spans.add((call, _span_keys(call.parsed)) for call in draft.calls)
        return draft

    def _tool(self, place: Place, parsed: ParsedCall, result: ParsedResult) -> None:
        if not self._answer(_span_keys(parsed), result):
            self._unmatched.append((place, parsed, result, self._drafts[-1] if self._drafts else None))

    def _answer(self, keys: list[Hashable], result: ParsedResult) -> bool:
        """Give a tool span's result to its call, unless a later history says what the model was told."""
        if call := self._pending_spans.take(keys):
            call.span_result = result._replace(id=call.parsed.id, name=call.parsed.name)
            if call.result is None:
                call.result, call.partial = result.text, result.partial
            call.error |= result.error
        return call is not None

    def _settle_unmatched(self) -> None:
        """If no reply has a call, the agent asks for tools in text, and the tool spans are its calls."""
        native = any(draft.calls for draft in self._drafts)
        alone = not self._drafts
        for place, parsed, result, draft in self._unmatched:
            if native and self._answer(_span_keys(parsed)[:-1], result):
                continue
            if alone and parsed.arguments != "":
                draft = self._turn_of_span(place, parsed)
            if draft and not native and parsed.arguments != "":
                draft.calls.append(
                    CallDraft(parsed, result.text, result.error, result.partial, result if alone else None)
                )
            elif not alone:
                self._counts[_UNMATCHED_SPANS] += 1

    def _turn_of_span(self, place: Place, parsed: ParsedCall) -> TurnDraft:
        """The turn that a tool span implies, in a trace that records no call to a model."""
        message = ParsedMessage("assistant", raw=({"role": "assistant", "tool_calls": [parsed._asdict()]},))
        self._drafts.append(draft := draft_of(message, place, Transcript([message]), 0, ""))
        self._conversations[""].add(draft)
        return draft


def _span_keys(parsed: ParsedCall) -> list[Hashable]:
    return [
        *([(parsed.id, parsed.name), ("id", parsed.id, 0)] if parsed.id else []),
        call_hash(parsed),
        (parsed.name,),
    ]


def _is_preamble(message: ParsedMessage, following: TurnDraft | None) -> bool:
    """Whether it is the text of the next message's turn, which some histories give apart from the calls."""
    if following is None or message.calls or not following.calls:
        return False
    return message.text.strip() in following.message.text
