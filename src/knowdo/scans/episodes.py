"""Reports the faults of each episode as findings and counts them, one episode at a time."""

import hashlib
import json
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from knowdo.core.conversation import ToolSpec
from knowdo.core.tool_effects import effect, read_only_hint
from knowdo.core.types import Json
from knowdo.models.gate import Gate
from knowdo.scans import items
from knowdo.scans.faults import Examination, Fault, ScannedEpisode
from knowdo.scans.grounding.result import Fact
from knowdo.scans.judge import Reservoir
from knowdo.scans.metrics import (
    MOST_GROUPS,
    Categorical,
    Finding,
    LabelEncoder,
    Numbers,
    OnFinding,
    Tally,
    call_failed,
    excerpt,
    make_masker,
    mask_json,
)
from knowdo.stats.gap import MAX_UNREAD
from knowdo.traces.episodes import Episode

MOST_ITEMS = 1000
"""The most findings of each kind that get an item for `audit --data`."""
_MOST_TOOLS = 10_000
_LARGEST_ITEM = 200_000  # characters
_MOST_ODD_OUTCOMES = 5
_MOST_WAITING = 10_000
_LONGEST_WAITING = 4000  # characters of a quote; more than is ever stored
_GATE_THRESHOLD = 0.7


class EpisodeCounter:
    """Counts the faults of episodes as they are added, and reports each as a finding. It keeps no episode."""

    def __init__(
        self, by: Sequence[str], gate: Gate | None, sample: Reservoir | None, report: OnFinding
    ) -> None:
        self._gate, self._sample, self._report, self._mask = gate, sample, report, make_masker()
        self._counters: dict[str, array[int]] = {}
        self._units, self._times, self._outcomes = array("q"), array("d"), array("d")
        self._groups = {name: (LabelEncoder(MOST_GROUPS), array("H")) for name in by}
        self._items: Counter[str] = Counter()
        self._odd_outcomes, self._named_units = set[str](), array("q")
        self._first_unread_call = ""
        self._facts: set[Fact] = set()
        self._waiting: list[tuple[Fact, int, Finding]] = []
        """The findings that stand only if a later episode shows a fact, each with its entry."""
        self.formats: Counter[str] = Counter()
        self.fields: set[str] = set()
        self.tools: Counter[str] = Counter()
        """How often each tool was called. One that was on offer but never called has 0."""
        self.only_reads: dict[str, bool] = {}

    def __len__(self) -> int:
        return len(self._units)

    def add(self, scanned: ScannedEpisode, examined: Examination) -> None:
        """Count the next episode, and report its findings."""
        episode, entry = scanned.episode, scanned.index
        counts = self._basic_counts(episode)
        counts.update(examined.counts)
        self._facts.update(examined.facts if len(self._facts) < _MOST_TOOLS else ())
        for fault in (*examined.faults, *self._needless(episode, counts)):
            found = scanned.finding(fault.kind, fault.turn, fault.detail, fault.quote, fault.call, fault.tool)
            if fault.needs and fault.needs not in self._facts:
                if len(self._waiting) < _MOST_WAITING:
                    short = replace(found, quote=found.quote[:_LONGEST_WAITING])
                    self._waiting.append((fault.needs, entry, short))
                    scanned.pending.append((short, None))
                continue
            counts.update(_settled(fault.kind) if fault.needs else {fault.kind: 1})
            if fault.item and self._items[fault.kind] < MOST_ITEMS:
                self._items[fault.kind] += 1
                found = replace(found, item=self._item(episode, fault.turn, fault.item(episode)))
            self._report(found)
        if self._sample:
            self._sample.offer(scanned, examined.stated)
        self._count(entry, counts)
        self._units.append(_unit_hash(episode.unit) if episode.unit else entry)
        self._times.append(math.nan if episode.time is None else episode.time)
        self._outcomes.append(math.nan if episode.outcome is None else episode.outcome)
        fields = {"file": episode.place.file, **episode.fields}
        for name, (coder, codes) in self._groups.items():
            codes.append(coder[fields.get(name, "")])
        self.formats[episode.format] += 1
        if episode.odd_outcome and len(self._odd_outcomes) < _MOST_ODD_OUTCOMES:
            self._odd_outcomes.add(excerpt(episode.odd_outcome, self._mask, 30))
        if episode.unit and not episode.task:
            self._named_units.append(self._units[-1])
        self.fields.update(fields if len(self.fields) < 100 else ())

    def finish(self) -> None:
        """Report the findings that waited for a fact, if the rest of the log has shown it."""
        for needs, entry, found in self._waiting:
            if needs in self._facts:
                self._count(entry, _settled(found.kind))
                self._report(found)
        self._waiting.clear()

    def _count(self, entry: int, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            if count:
                column = self._counters.setdefault(name, array("I"))
                column.frombytes(bytes(column.itemsize * max(entry + 1 - len(column), 0)))
                column[entry] += count

    def _basic_counts(self, episode: Episode) -> Counter[str]:
        counts = Counter(decisions=len(episode.turns), unscored=int(bool(episode.odd_outcome)))
        counts["lone"], counts["has_task"] = episode.lone, bool(episode.task)
        for turn in episode.turns:
            counts["cut" if turn.cut else "partial"] += turn.cut or turn.partial
            if turn.unread_call:
                counts["unread_call_turns"] += 1
                self._first_unread_call = self._first_unread_call or str(turn.place)
            for call in turn.calls:
                counts["named_calls" if episode.lone else "unread_calls" if turn.partial else "calls"] += 1
                if not (episode.lone or turn.partial):
                    counts["explained"] += bool(turn.text.strip() or turn.reasoning.strip())
                    counts["answered"] += call.error or call.result is not None
                    counts["failed"] += call_failed(call)
                if len(self.tools) < _MOST_TOOLS or call.name in self.tools:
                    self.tools[call.name] += 1
        for tool in episode.tools if len(self.tools) < _MOST_TOOLS else ():
            self.tools[name := tool["function"]["name"]] += 0
            if self.only_reads.get(name, True):
                description = tool["function"].get("description") or ""
                self.only_reads[name] = effect(name, description, read_only_hint(tool)) == "reads"
        return counts

    def _needless(self, episode: Episode, counts: Counter[str]) -> Iterator[Fault]:
        """A first call that the gate finds needless.

        The gate reads one request, so later turns are skipped.
        """
        turn = episode.turns[0]
        if self._gate and turn.calls and turn.user_text.strip() and turn.whole:
            counts["gated"] += 1
            tools = [ToolSpec(type="function", function=tool) for tool in items.tools_on_offer(episode)]
            if (
                chance := self._gate.classify(self._mask(turn.user_text), tools)["internal"]
            ) >= _GATE_THRESHOLD:
                detail = (
                    f"The agent called {turn.calls[0].name}, but the gate is {chance:.0%} sure that no tool "
                    "was needed."
                )
                yield Fault("needless", 0, detail, turn.user_text, items.must_not_call, call=0)

    def _item(self, episode: Episode, turn: int, rest: Json | None) -> Json | None:
        if not rest or not (question := items.retell_until(episode, turn, self._mask)):
            return None
        try:
            if len(json.dumps(rest, allow_nan=False)) > _LARGEST_ITEM:
                return None
        except ValueError:
            return None
        family = f"{_unit_hash(episode.unit or str(episode.place)):x}"
        return {"question": question, **mask_json(rest, self._mask), "family": family}

    def notes(self) -> Iterator[str]:
        """Warnings about calls and outcomes that could not be read, and about ids that occur again."""
        if self._first_unread_call:
            yield f"The first tool call that could not be read is at {self._first_unread_call}."
        if self._odd_outcomes:
            yield (
                f"{sum(self._counters['unscored']):,} episode(s) have an outcome that is neither a number "
                f"nor a known word, such as {', '.join(map(repr, sorted(self._odd_outcomes)))}. "
                "To read the outcome from another key, use --column reward=NAME."
            )
        if repeated := len(self._named_units) - len(np.unique(self._named_units)):
            yield (
                f"{repeated:,} episode(s) have the id of an earlier one. If they are snapshots of one "
                "conversation, its decisions are counted again: join them with --column episode=NAME."
            )

    def tally(self) -> Tally:
        """The counters of all the episodes. It hands them over, so it can be called only once."""
        counters: dict[str, Numbers] = {}
        while self._counters:
            name, column = self._counters.popitem()
            counters[name] = np.zeros(len(self), np.min_scalar_type(max(column)))
            counters[name][: len(column)] = column
        outcomes = np.array(self._outcomes)
        if "unscored" in counters and counters["unscored"].sum() > MAX_UNREAD * np.isfinite(outcomes).sum():
            outcomes[:] = np.nan  # the outcomes that can be read are not a fair sample
        if "lone" in counters:
            rewards = np.where(lone := counters.pop("lone") > 0, outcomes, np.nan)
            counters |= {"reward": np.nan_to_num(rewards), "rewarded": ~np.isnan(rewards)}
            outcomes[lone] = np.nan
        counters |= {"outcome": np.nan_to_num(outcomes), "scored": ~np.isnan(outcomes)}
        groups = {
            name: Categorical(np.array(codes), list(coder)) for name, (coder, codes) in self._groups.items()
        }
        units = np.unique(np.array(self._units), return_inverse=True)[1]
        return Tally(units, np.array(self._times), counters, groups)

    def units_named(self, names: Sequence[str]) -> Numbers:
        """The tally's unit for each of these task or episode names, or -1 if there is none."""
        known, wanted = np.unique(np.array(self._units)), np.array([*map(_unit_hash, names)])
        return np.where(np.isin(wanted, known), np.searchsorted(known, wanted), -1)


def _settled(kind: str) -> dict[str, int]:
    """How the counters change when a check that was unclear turns out to be a fault."""
    return {kind: 1, f"{kind} checked": 1, f"{kind} unclear": -1}


def _unit_hash(name: str) -> int:
    """A hash of a unit's name. It is larger than any entry's index, which an unnamed unit uses."""
    digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=7).digest()
    return int.from_bytes(digest) | 1 << 56
