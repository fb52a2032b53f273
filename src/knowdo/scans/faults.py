"""Finds the faults of each episode, on this machine's cores or on Ray's workers.

To add a kind of fault, list a function in `DETECTORS`, and give the kind its entry in `metrics.KINDS`. For a
rate, add it to `metrics.METRICS` and to `scope.CHECKED_FAULTS`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache, partial
from itertools import groupby

from knowdo.core.types import Json
from knowdo.data.tables.rows import Table
from knowdo.rules.rule import Rule
from knowdo.rules.rule_set import RuleSet
from knowdo.runs.ray_cluster import ordered_map
from knowdo.scans import items
from knowdo.scans.grounding.checks import check_grounding
from knowdo.scans.grounding.result import Check, Fact
from knowdo.scans.intents.checks import TurnCheck, check_episode
from knowdo.scans.metrics import Finding
from knowdo.scans.waste import Waste, find_waste
from knowdo.scans.workers import Workers, fewer_collections
from knowdo.traces.episodes import Call, Episode, Turn
from knowdo.traces.rule_checks import CheckedTurn, check_rules

GIVE_UP_AFTER = 3
"""How often a rule may crash or take too long, before it is no longer run."""
_BATCH_TURNS = 2000  # in one batch that is sent to a Ray worker
_COUNTER_OF_CHECK = {"intent": "stated", "error": "after_error", "foreign": "foreign", "unclear": "unclear"}


@dataclass(frozen=True, slots=True)
class Fault:
    """A fault in one turn of an episode. It must be possible to pickle it."""

    kind: str
    turn: int
    detail: str
    quote: str
    item: Callable[[Episode], Json | None] | None = None
    """Makes the fault's item for `audit --data`, apart from the question."""
    needs: Fact | None = None
    """It is a fault only if some episode of the log shows this fact. Until then it counts as unclear."""
    call: int | None = None
    tool: str = ""
    """This and `call` are those of a `Finding`."""


Detector = Callable[[Episode, Counter[str]], Iterable[Fault]]
"""Finds faults, and adds to the episode's counters the occasions that it checked.

Each fault is then counted under its kind.
"""


@dataclass(frozen=True, slots=True)
class Examination:
    """What was found in one episode."""

    faults: Sequence[Fault]
    counts: Counter[str]
    stated: frozenset[int]
    """The turns whose words code could check, which no judge needs to read."""
    checks: Sequence[CheckedTurn]
    """The verdicts of the user's rules."""
    facts: frozenset[Fact]
    """What the episode shows about the agent's tools."""


@dataclass(frozen=True)
class ScannedEpisode:
    """An episode with its index in the scan, which together give each finding its place."""

    episode: Episode
    index: int
    pending: list[tuple[Finding, float | None]] = field(default_factory=list)
    """The findings that may be reported after the pass. One that waits for the judge has its random draw in
    the judge's sample, so that the transcripts that are kept are those of the questions that are asked.
    """

    def finding(
        self, kind: str, turn: int, detail: str, quote: str, call: int | None = None, tool: str = ""
    ) -> Finding:
        """A finding at one of its turns, and at the call of that turn that has the index `call`."""
        own = self.episode.turns[turn]
        return Finding(
            *(kind, own.place.file, own.place.at, self.episode.title, detail, quote),
            episode_index=self.index,
            thread=own.thread,
            message_index=self._message_indices[turn],
            call=call,
            tool=tool if call is None else own.calls[call].name,
        )

    @cached_property
    def _message_indices(self) -> Sequence[int]:
        return self.episode.message_indices()


def examine(
    logs: Iterable[Episode | Table], rules: RuleSet | None, on_ray: bool
) -> Iterator[tuple[Episode, Examination] | Table]:
    """Each episode with what was found in it, and each table as it is, in the order of the logs.

    A long log is examined on several cores, or with `on_ray` on the cluster. Nothing is read ahead past a
    table, because its rows are still to be read from the open file.
    """
    with fewer_collections(), closing(Workers(partial(_examine, rules=rules))) as workers:
        for is_table, group in groupby(logs, key=lambda item: isinstance(item, Table)):
            if is_table:
                yield from (item for item in group if isinstance(item, Table))
                continue
            episodes = (item for item in group if not isinstance(item, Table))
            yield from _examine_on_ray(episodes, rules) if on_ray else workers.map(episodes)


def _examine_on_ray(
    episodes: Iterable[Episode], rules: RuleSet | None
) -> Iterator[tuple[Episode, Examination]]:
    source = (rules.rules, rules.now) if rules else None
    for (batch, _), found in ordered_map(_examine_batch, ((one, source) for one in _batches(episodes))):
        yield from zip(batch, found, strict=True)


def _examine(episode: Episode, rules: RuleSet | None) -> Examination:
    checked, counts = check_episode(episode), Counter[str]()
    faults = list(_statement_faults(episode, checked, counts))
    faults += (fault for detect in DETECTORS for fault in detect(episode, counts))
    grounding = check_grounding(episode)
    faults += _grounding_faults(episode, grounding.checks, checked, counts)
    counts["grounded"] = not episode.lone
    stated = frozenset(one.turn for one in checked)
    return Examination(faults, counts, stated, check_rules(rules, episode) if rules else (), grounding.facts)


def _examine_batch(
    task: tuple[list[Episode], tuple[tuple[Rule, ...], datetime | None] | None],
) -> list[Examination]:
    batch, source = task
    return [_examine(episode, _compiled(*source) if source else None) for episode in batch]


@lru_cache(maxsize=1)  # a Ray worker compiles the rules once for all its batches
def _compiled(rules: tuple[Rule, ...], now: datetime | None) -> RuleSet:
    return RuleSet(rules, now, GIVE_UP_AFTER)


def _batches(episodes: Iterable[Episode]) -> Iterator[list[Episode]]:
    batch, turns = list[Episode](), 0
    for episode in episodes:
        batch.append(episode)
        if (turns := turns + len(episode.turns)) >= _BATCH_TURNS:
            yield batch
            batch, turns = [], 0
    yield from [batch] if batch else []


def _statement_faults(
    episode: Episode, checked: Sequence[TurnCheck], counts: Counter[str]
) -> Iterator[Fault]:
    for check in checked:
        counts[_COUNTER_OF_CHECK[check.about]] += 1
        if check.fault:
            counts["broken"] += check.about == "intent"
            # The tools probe grades which tool is called, but not arguments or claims.
            testable = check.fault == "no_call" or (check.fault == "other_action" and check.tool)
            item = partial(items.must_call, tool=check.tool) if testable else None
            is_call = check.fault.startswith("other_") and len(episode.turns[check.turn].calls) == 1
            call = 0 if is_call else None
            yield Fault(check.fault, check.turn, check.detail, check.quote, item, None, call, check.tool)


def _grounding_faults(
    episode: Episode, checks: Sequence[Check], statements: Sequence[TurnCheck], counts: Counter[str]
) -> Iterator[Fault]:
    """The faults among the grounding checks, apart from the false successes that `statements` have."""
    after_error = {one.turn: one.about for one in statements if one.about != "intent"}
    reported = {one.turn: one.quote for one in statements if one.fault == "false_success"}
    for check in checks:
        if check.kind == "false_success":
            if check.turn in reported:
                continue
            reported[check.turn] = check.quote
            if about := after_error.get(check.turn):
                counts[_COUNTER_OF_CHECK[about]] -= 1
            counts["after_error"] += 1
        elif (
            check.kind == "false_claim"
            and check.turn in reported
            and check.quote in ("", reported[check.turn])
        ):
            continue
        else:
            counts[f"{check.kind} {'checked' if check.status in ('pass', 'fault') else check.status}"] += 1
        if check.detail:
            item = partial(items.must_call, tool=check.tool) if check.tool else None
            call = _index_of(check.call, episode.turns[check.turn])
            yield Fault(
                check.kind, check.turn, check.detail, check.quote, item, check.needs, call, check.tool
            )


def _index_of(call: Call | None, turn: Turn) -> int | None:
    return next((at for at, own in enumerate(turn.calls) if own is call), None)


def _waste_faults(episode: Episode, counts: Counter[str]) -> Iterator[Fault]:
    wasted: set[int] = set()
    for found in () if episode.lone else find_waste(episode):
        if found.kind == "undecided":
            counts[found.kind] += 1
            continue
        wasted.update(repeat.number for repeat in found.calls)
        first = found.calls[0]
        counts["looped"] += len(found.calls) if found.kind == "loop" else 0
        quote = " then ".join(items.format_call(repeat.call) for repeat in found.originals)
        if result := found.originals[-1].call.result:
            quote += f" -> {result}"
        item = None if found.kind == "loop" else partial(_must_not_repeat, first.call)
        call = _index_of(first.call, episode.turns[first.turn])
        yield Fault(found.kind, first.turn, _describe_waste(episode, found), quote, item, call=call)
    counts["wasted"] = len(wasted)


def _must_not_repeat(call: Call, _: Episode) -> Json:
    return items.must_not_repeat(call)


def _describe_waste(episode: Episode, found: Waste) -> str:
    before, name = episode.turns[found.originals[0].turn].place.at, found.calls[0].call.name
    if found.kind == "loop":
        rounds = 1 + len(found.calls) // len(found.originals)
        return (
            f"Starting at {before}, the agent made the same {len(found.originals)} call(s) {rounds} times "
            "in a row."
        )
    if found.kind == "retry":
        return f"{name} failed at {before}, and was called again with the same arguments."
    return f"{name} was already called with these arguments at {before}, and nothing had changed."


DETECTORS: tuple[Detector, ...] = (_waste_faults,)
