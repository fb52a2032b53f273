"""Telling what a JSON record is, and reading it as that."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from knowdo.core.errors import one_line
from knowdo.core.types import Json
from knowdo.providers.common import objects
from knowdo.traces import chats, spans
from knowdo.traces import inspect_logs as evals
from knowdo.traces import spans as genai
from knowdo.traces.chats import EVENT
from knowdo.traces.episodes import Episode, Place
from knowdo.traces.facts import Columns, Facts, find
from knowdo.traces.json_stream import CONTAINERS, Record, surrounding
from knowdo.traces.messages import is_conversation, is_message
from knowdo.traces.spill import COPIES, NO_REPLY, Spill
from knowdo.traces.steps import Half, Kind, Step
from knowdo.traces.turns import turns_of
from knowdo.traces.values import Piece, first, moment, word

_MAX_LEVELS = 10
_OTLP = frozenset({"resourceSpans", "scopeSpans", "resourceLogs", "scopeLogs", "logRecords"})
_NEVER = frozenset({"resource", "scope", "processes", "eval", "plan", "reductions"})
"""Keys beside a list of records, which hold none."""

Found = tuple[str | None, Any, str, Json]
"""A record's kind (None if it is unknown), the record, its place, and the keys around it."""


class Traces:
    """An episode that one record holds comes out at once, and the others from `rest`."""

    def __init__(self, columns: Columns, note: Callable[[str], None]) -> None:
        self.counts: Counter[str] = Counter()
        self._columns, self._note = columns, note
        self._spill = Spill(self.counts)
        self._samples: set[int] = set()
        self._messages = 0
        self.lines = self.records = 0
        """How many lines or items were read, and how many records those held."""

    def gap(self) -> None:
        """Note that a record could not be read here."""
        if self._messages:
            self._spill.gaps.add(self._messages)

    def close(self) -> None:
        self._spill.close()

    def kind(self, value: Any, around: Json | None = None) -> str | None:
        if not isinstance(value, dict):
            return "list" if is_conversation(value) else None
        if around and evals.is_sample(value, around):
            return "sample"
        if not _OTLP.isdisjoint(value):
            return None
        if "messages" not in value:
            if spans.is_span(value):
                return "span"
            if spans.is_langfuse(value):
                return "langfuse"
            if is_message(value):
                return None if self._acts(value) else "message"
            if "eval" in value and "samples" in value:
                return None
        return "chat" if chats.is_chat(value, self._columns) else None

    def _acts(self, value: Json) -> bool:
        return any(word(find(value, name)) for name in self._columns.get("action", ())) or bool(
            word(value.get("action"))
        )

    def holds(self, record: Record) -> bool:
        return any(kind for kind, *_ in self._found(record.value, record.at, record.around, 0))

    def _found(self, value: Any, at: str, around: Json, level: int) -> Iterator[Found]:
        """The record itself, or those that it wraps."""
        if kind := self.kind(value, around):
            yield kind, value, at, around
            if kind == "langfuse":
                parts = objects(value.get("observations")) + objects(value.get("scores"))
                yield from ((kind, part, at, around) for part in parts if spans.is_langfuse(part))
            return
        if level == _MAX_LEVELS or not isinstance(value, dict | list):
            yield None, value, at, around
        elif isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield from self._found(item, f"{at}, item {number}", around, level + 1)
        else:
            wraps, around = False, surrounding(around, value)
            for name, child in value.items():
                if not isinstance(child, dict | list):
                    continue
                where = at if name in CONTAINERS else f"{at}, key {one_line(name, 40)}"
                if name in CONTAINERS and isinstance(child, list):
                    wraps = True
                    yield from self._found(child, where, around, level + 1)
                elif name not in _NEVER:
                    inner = list(self._found(child, where, around, level + 1))
                    if any(kind and kind != "message" for kind, *_ in inner):
                        wraps = True
                        yield from inner
            if not wraps:
                yield None, value, at, around

    def read(self, record: Record, file: str, skip: Callable[[str], None]) -> Iterator[Episode]:
        before = self.records
        for kind, value, at, around in self._found(record.value, record.at, record.around, 0):
            place = Place(file, at)
            self.records += kind is not None
            if kind is None:
                if not record.remnant:
                    skip(Piece(f"{place}: not a conversation, a span or a call to a model.", 1))
            elif kind == "sample":
                yield from self._sample(value, around, file, skip)
            elif kind == "span":
                self._span(value, around, file)
            elif kind == "langfuse":
                self._spill.add(
                    genai.step_of(spans.langfuse_span(value, self._columns), file, {}, self._columns)
                )
            elif kind == "message":
                self._messages += 1
                self._spill.add(
                    replace(chats.single_message(value, place, self._columns), number=self._messages)
                )
            else:
                whole = value if kind == "chat" else {"messages": value}
                yield from self._chat(chats.chat_step(whole, place, self._columns, skip))
        self.lines += self.records > before

    def rest(self) -> Iterator[Episode]:
        return self._spill.episodes()

    def _chat(self, step: Step | Half) -> Iterator[Episode]:
        if (
            isinstance(step, Half)
            or step.kind == Kind.MODEL
            or (step.facts.session and self._columns.get("episode"))
        ):
            self._spill.add(step)
        elif turns := turns_of(step.prompt, step.place):
            yield step.facts.episode(step.place, step.format, turns)
        else:
            self.counts[NO_REPLY] += 1

    def _span(self, record: Json, around: Json, file: str) -> None:
        span = spans.span_of(record)
        event = spans.event_of(record)
        if event is None:
            self._spill.add(genai.step_of(span, file, spans.resource_of(record, around), self._columns))
        elif event[0].startswith("gen_ai."):
            start = moment(
                first(record, "timeUnixNano", "timestamp", "observedTimeUnixNano", "observed_timestamp")
            )
            facts = Facts(name=span.trace, time=start)
            step = Step(Kind.MODEL, Place(file, f"span {span.id}"), span.format, facts, span.trace, span.id)
            self._spill.add(Half(EVENT, replace(step, start=start), *genai.event_messages([event])))

    def _sample(
        self, sample: Json, around: Json, file: str, skip: Callable[[str], None]
    ) -> Iterator[Episode]:
        identities = evals.identities(sample, around)
        if not self._samples.isdisjoint(identities):
            self.counts[COPIES] += 1
            return
        if around.get("status") != "success":
            self._note(f"{file} is the log of an evaluation that did not finish.")
        place = evals.sample_place(sample, file)
        try:
            episode = evals.sample_episode(sample, around, place, self._columns, skip, self._note)
        except evals.TooLarge as error:
            skip(f"{place}: {error}.")
            return
        if episode:
            self._samples.update(identities)
            yield episode
        else:
            self.counts[NO_REPLY] += 1
