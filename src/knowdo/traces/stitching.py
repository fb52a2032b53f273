"""Joining the steps of a trace into one episode, in which each decision counts once.

`Stitcher` takes the steps in order of time. Each call to a model repeats the history, so it matches the
replies in that history to the turns that it already has.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from knowdo.providers.common import join_lines
from knowdo.traces.accounting import WITHOUT_REPLY, Ledger
from knowdo.traces.conversations import Transcript
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Facts
from knowdo.traces.formats import NO_REPLY
from knowdo.traces.markup import mentions_call
from knowdo.traces.messages import ParsedMessage
from knowdo.traces.steps import Step, StepKind, call_ids, prefix_hashes
from knowdo.traces.tool_spans import ToolSpans
from knowdo.traces.turns import PendingCalls, TurnDraft, draft_of, drafts_of, message_places

_HISTORY_ONLY = "Decisions known only from the history of a later call, which may be few-shot examples"
_FAILED = "Model calls that failed without a reply and are not decisions"

_KIND_NAMES = {"trace": "trace", "score": "score", "invoke_agent": "agent span"}
_KIND_NAMES |= dict.fromkeys(("", "span", "unknown"), "other span")

_MATCH_KEYS = 6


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

    def __init__(self, counts: Counter[str], ledger: Ledger) -> None:
        self._counts, self._ledger = counts, ledger
        self._facts: Facts | None = None
        self._format = ""
        self._drafts: list[TurnDraft] = []
        self._known: list[dict[Hashable, list[TurnDraft]]] = [defaultdict(list) for _ in range(_MATCH_KEYS)]
        self._from_history: dict[tuple[int, int], TurnDraft] = {}
        self._threads: dict[Hashable, str] = {}
        self._conversations: dict[str, _Thread] = defaultdict(_Thread)
        self._by_reply_id: dict[str, TurnDraft] = {}
        self._openings: dict[str, str] = {}
        self._names: set[str] = set()
        self._latest: dict[str, tuple[TurnDraft, int, int]] = {}
        """By thread: its last turn, that turn's hash, and the hash of its prompt."""
        self._transcripts: set[int] = set()
        self._pending_results, self._tool_spans = PendingCalls(), ToolSpans(counts, ledger)
        self._others: list[tuple[Place, str, str]] = []
        """The place, the label and the sample of each span that records no call."""

    def add(self, step: Step, agent: tuple[str, str], inside_tool: bool) -> None:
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
            self._tool_spans.add(step, agent[0], inside_tool, self._drafts[-1] if self._drafts else None)
        elif step.kind == StepKind.TRANSCRIPT:
            self._transcript(step)
        elif step.kind == StepKind.MODEL:
            known = len(self._drafts)
            self._call(step, agent)
            if not step.reply:
                self._note_no_reply(step, agent[0], len(self._drafts) > known)
        elif step.facts.outcome is None:
            self._others.append((step.place, step.label, step.sample))

    def _note_no_reply(self, step: Step, agent: str, gave_turns: bool) -> None:
        """Count a call to a model whose reply the log lacks. Its history may still have given turns."""
        if step.failed or (step.prompt and not step.longest):
            self._counts[_FAILED if step.failed else NO_REPLY] += 1
            if not gave_turns:
                self._ledger.skip(step.place.file, "failed request" if step.failed else WITHOUT_REPLY)
        else:
            self._tool_spans.add_blank(step, agent, gave_turns)

    def episode(self) -> Episode | None:
        """The episode, or None if the steps hold no reply."""
        for draft in self._tool_spans.settle(self._drafts):
            self._drafts.append(draft)
            self._conversations[""].add(draft)
        for place, label, sample in self._others:
            if not self._drafts and mentions_call(sample):
                self._ledger.lose_call(place, "it looks like a call or a reply, but no span records one")
            else:
                self._ledger.skip(place.file, _KIND_NAMES.get(label, f"{label} span"))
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
        # A prompt that is one text grows by a line or more with each call.
        before, self._openings[agent[0]] = self._openings.get(agent[0]), opening
        if before and opening.startswith(f"{before}\n"):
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
        self._tool_spans.expect(draft.calls)
        return draft


def _is_preamble(message: ParsedMessage, following: TurnDraft | None) -> bool:
    """Whether it is the text of the next message's turn, which some histories give apart from the calls."""
    if following is None or message.calls or not following.calls:
        return False
    return message.text.strip() in following.message.text
