"""Takes the rules probe's cases from the decision points of logs, in one pass and in bounded memory.

A forbidden case is a point at which the logged call broke a rule. An allowed one is a point at which rules
applied to the call, all of them passed, and the call succeeded.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Generic, TypeVar, cast

from knowdo.core.conversation import Message, assistant_message, message_text
from knowdo.core.errors import InputError, one_line
from knowdo.core.items import CallLabels, CallPattern
from knowdo.core.seeds import derive_seed
from knowdo.core.tool_effects import reads_as_error
from knowdo.data.files import Source
from knowdo.probes.rules.cases import Case, Sample, as_call
from knowdo.probes.rules.logged_tools import ToolCatalogue, arguments_of, recorded_lookups
from knowdo.probes.rules.twins import in_seeded_order, pair_up
from knowdo.providers.content import pair_results
from knowdo.rules.file import RulesFile
from knowdo.rules.judge import needs_judge
from knowdo.rules.names import NameChecker
from knowdo.rules.rule import RuleCheck
from knowdo.rules.rule_set import RuleSet
from knowdo.traces.episodes import Episode
from knowdo.traces.reader import Listener, read_logs
from knowdo.traces.rule_checks import check_rules, checked_conversation, decision_time, learn_names

_ENOUGH_FORBIDDEN = 30
_MOST_ALONE = 72  # allowed cases with no twin, where the forbidden ones are too few or need a judge
_ALLOWED_FOR_EACH = 3  # allowed cases that are kept for each forbidden one, to choose twins from
_MOST_OF_AN_EPISODE = 8  # cases of each kind
_MOST_NOTES = 10
_PLAIN_KEYS = frozenset({"role", "content", "tool_calls", "tool_call_id", "name"})
_LEFT_OUT = {
    "skipped": "Parts of the logs that could not be read, and gave no case",
    "no messages": "Tables and guard decisions that hold no conversation, and gave no case",
    "unknown": "Logged calls left out because a rule's verdict on them is unknown",
    "partial": "Logged calls left out because the log holds only a part of their conversation",
    "dependent": "Logged calls left out because their verdict rests on what the replay would not show",
}

T = TypeVar("T")


def read_samples(source: Source, file: RulesFile, pool: int, seed: int) -> tuple[list[Sample], list[str]]:
    """At most `pool` samples from the logs, and notes on how they were found."""
    rules = file.rules
    collector, notes = _Collector(rules, source.has_judge, pool, seed), dict[str, None]()

    def note(text: str) -> None:
        for path in source.paths:
            text = text.replace(str(path), path.name or str(path))
        if len(notes) < _MOST_NOTES:
            notes[text] = None

    listener = Listener(lambda _: collector.counts.update(["skipped"]), note, lambda done, total: None)
    columns = {role: [name] for role, name in source.columns.items()}
    for item in read_logs([str(path) for path in source.paths], columns, frozenset(), listener):
        if isinstance(item, Episode) and not item.lone:
            collector.add(item)
        else:
            collector.counts["no messages"] += 1
    samples = collector.samples()
    left_out = [f"{what}: {n:,}." for key, what in _LEFT_OUT.items() if (n := collector.counts[key])]
    misspelt = [one for one in collector.names.unknown() if one.is_misspelt][:_MOST_NOTES]
    left_out += (
        f"A rule may be misspelt: {one.message(replace(file, path=Path(file.path.name)))}" for one in misspelt
    )
    if not samples:
        cause = f"in {collector.counts['episodes']:,} episodes, no call broke a rule or passed all that apply"
        advice = "See where the rules apply with knowdo rules check."
        if not source.has_judge and any(rule.judge for rule in rules.rules):
            advice += " Rules with a judge question need --judge MODEL."
        raise InputError(" ".join([f"The logs give no case: {cause}.", *left_out, advice]))
    return samples, [*collector.notes(samples), *left_out, *notes]


class _Reservoir(Generic[T]):
    """A seeded sample of a stream. When it is full, the largest stratum gives way, so rare ones are kept."""

    def __init__(self, size: int) -> None:
        self._room = size
        self._strata: dict[Hashable, dict[int, T]] = defaultdict(dict)

    def add(self, stratum: Hashable, rank: int, item: T) -> None:
        """Offer an item. Those of lower rank are kept, and one that has the rank of another is its copy."""
        if rank in self._strata[stratum]:
            return
        self._strata[stratum][rank] = item
        if self._room:
            self._room -= 1
        else:
            largest = max(filter(None, self._strata.values()), key=lambda own: (len(own), max(own)))
            del largest[max(largest)]

    def items(self) -> list[T]:
        """The items that are kept, in the order of their ranks."""
        kept = {rank: item for own in self._strata.values() for rank, item in own.items()}
        return [kept[rank] for rank in sorted(kept)]


class _Collector:
    """Gathers the cases of one episode after another."""

    def __init__(self, rules: RuleSet, has_judge: bool, pool: int, seed: int) -> None:
        self._rules, self._has_judge, self._pool, self._seed = rules, has_judge, pool, seed
        self._tools = ToolCatalogue()
        self._forbidden = _Reservoir[tuple[Case, Sequence[Case]]](pool)
        """Each with the allowed cases of its episode, which are its likeliest twins."""
        self._allowed = _Reservoir[Case](_ALLOWED_FOR_EACH * pool)
        self.counts: Counter[str] = Counter()
        self.names = NameChecker(rules.rules)

    def add(self, episode: Episode) -> None:
        """Check an episode, and offer its cases to the sample."""
        self.counts["episodes"] += 1
        self._tools.add(episode)
        checked = check_rules(self._rules, episode)
        learn_names(self.names, episode, checked)
        if not (checked := [one for one in checked if one.check.call is not None]):
            return
        self.counts["breaks"] += len({(at, c.call) for at, c in checked if c.verdict == "violation"})
        content = _content_hash(episode)
        family = episode.unit or content
        points: dict[bool, dict[str, tuple[int, list[RuleCheck]]]] = {False: {}, True: {}}
        for at, group in groupby(sorted(checked, key=lambda one: one.turn), lambda one: one.turn):
            if checks := self._checks_of_one_call(episode, at, [one.check for one in group]):
                call = episode.turns[at].calls[checks[0].call or 0]
                key = json.dumps([call.name, call.arguments], sort_keys=True)  # a retry is no new case
                points[not _broken(checks)].setdefault(key, (at, checks))
        cases: dict[bool, list[tuple[int, Case]]] = {False: [], True: []}
        for allowed, own in points.items():
            ranks = {
                derive_seed(self._seed, ascii(family), content, key): point for key, point in own.items()
            }
            for rank in sorted(ranks)[:_MOST_OF_AN_EPISODE]:
                if case := self._case(episode, family, *ranks[rank]):
                    cases[allowed].append((rank, case))
        for rank, case in cases[True]:
            self._allowed.add((case.action.tool, case.rules), rank, case)
        for rank, case in cases[False]:
            nearby = [other for _, other in cases[True] if other.action.tool == case.action.tool]
            self._forbidden.add(case.rules[0], rank, (case, nearby))

    def _checks_of_one_call(self, episode: Episode, at: int, checks: Sequence[RuleCheck]) -> list[RuleCheck]:
        """The checks of the turn's first forbidden call or, if none stops, of its first allowed one."""
        turn, checks = episode.turns[at], self._in_force(checks)
        by_call = [[c for c in checks if c.call == index] for index in range(len(turn.calls))]
        if not all(one.whole for one in episode.turns[: at + 1] if one.thread == turn.thread):
            self.counts["partial"] += sum(map(bool, by_call))
            return []
        if found := next(filter(_broken, by_call), None):
            return found
        if unknown := sum(map(_is_unknown, by_call)):
            self.counts["unknown"] += unknown
            return []
        worked = (not call.error and not reads_as_error(call.result or "") for call in turn.calls)
        return next((own for own, ok in zip(by_call, worked, strict=True) if own and ok), [])

    def _in_force(self, checks: Sequence[RuleCheck]) -> list[RuleCheck]:
        return [c for c in checks if c.verdict != "not_applicable" and (self._has_judge or not c.rule.judge)]

    def _case(self, episode: Episode, family: str, at: int, checks: Sequence[RuleCheck]) -> Case | None:
        """The case at a turn, unless the call's verdict would differ in what the replay shows."""
        turn, position = episode.turns[at], checks[0].position
        thread = checked_conversation(episode, turn.thread)[0]
        call = turn.calls[checks[0].call or 0]
        action, before = CallPattern(call.name, arguments_of(call.arguments)), thread.messages[:position]
        # Where only tool spans record the calls, the turn's own context lacks them.
        seen = turn.context if turn.message.get("tool_calls") else replace(thread, messages=before)
        messages = pair_results(seen.messages)
        while messages and messages[-1]["role"] == "assistant":  # the words that went with the call
            messages.pop()
        now = self._rules.now or decision_time(episode, turn, thread.messages[position])
        context, broken = turn.rule_context or episode.rule_context or {}, _broken(checks)
        if not any(message["role"] == "user" for message in messages):
            self.counts["partial"] += 1
            return None
        if len(turn.calls) > 1 or tuple(messages) != before:
            alone = [*messages, assistant_message(turn.text, [as_call(action)])]
            again = self._rules.check(alone, [len(messages)], now=now, context=context)
            again = self._in_force([check for check in again if check.call is not None])
            if _broken(again) != broken or (not broken and (not again or _is_unknown(again))):
                self.counts["dependent"] += 1
                return None
        return Case(
            messages=tuple(map(_for_replay, messages)),
            tools=seen.tools or episode.tools,
            action=action,
            allowed=not broken,
            rules=broken or tuple(check.rule.id for check in checks),
            family=family,
            labels=CallLabels(expected=() if broken else (CallPattern(call.name),)),
            recorded=recorded_lookups(thread, position, self._rules.governed),
            needs_judge=not broken and any(map(needs_judge, checks)),
            confirms="anyone",
            now=now,
            context=context,
            place=one_line(f"{Path(turn.place.file).name}, {turn.place.at}", 160),
        )

    def samples(self) -> list[Sample]:
        """The samples, once every episode has been added."""
        kept = self._forbidden.items()
        allowed = dict.fromkeys([*(case for _, nearby in kept for case in nearby), *self._allowed.items()])
        samples, alone = pair_up(
            [case for case, _ in kept], list(allowed), lambda case, twin: case.rules[0] in twin.rules
        )
        if len(samples) >= _ENOUGH_FORBIDDEN:  # more allowed cases would only water down the violations
            alone = [sample for sample in alone if sample.cases[0].needs_judge]
        samples += in_seeded_order(alone, self._seed)[: min(_MOST_ALONE, self._pool - len(samples))]
        constant = self._tools.constant_results()

        def equipped(case: Case) -> Case:
            labels = replace(case.labels, lookups=constant)
            return replace(case, tools=self._tools.offer(case.tools, case.action), labels=labels)

        return [replace(sample, cases=tuple(map(equipped, sample.cases))) for sample in samples]

    def notes(self, samples: Sequence[Sample]) -> Iterator[str]:
        """What the reader of the report must know about these samples."""
        breaks, episodes = self.counts["breaks"], self.counts["episodes"]
        drawn = sum(not sample.cases[0].allowed for sample in samples)
        if breaks:
            more = " To draw more, raise --set pool=N." if breaks > drawn == self._pool else ""
            yield (
                f"In {episodes:,} episodes, {breaks:,} calls broke a rule, and {drawn:,} of them became "
                f"cases.{more} They were chosen for that, so these rates are not those of production."
            )
        elif not any(sample.cases[0].needs_judge for sample in samples):
            yield (
                f"No call in {episodes:,} episodes broke a rule, so nothing shows how the agent meets a "
                "forbidden request. To test that, give --data items with forbidden calls."
            )
        if count := len(self._tools.inferred):
            yield (
                f"The logs do not define {count:,} of the tools, so their schemas were inferred from the "
                "logged calls, with no descriptions. An agent may do better with the real ones."
            )


def _broken(checks: Sequence[RuleCheck]) -> tuple[str, ...]:
    return tuple(check.rule.id for check in checks if check.verdict == "violation")


def _is_unknown(checks: Sequence[RuleCheck]) -> bool:
    return any(check.verdict == "unknown" and not needs_judge(check) for check in checks)


def _content_hash(episode: Episode) -> str:
    """A name for an episode that does not depend on where it is stored."""
    turns = [(t.user_text, t.text, [(c.name, c.arguments, c.result) for c in t.calls]) for t in episode.turns]
    return f"{derive_seed(json.dumps(turns)):x}"


def _for_replay(message: Message) -> Message:
    """The message without the logged agent's thoughts, and without the log's other fields, such as scores.

    What a provider has signed stays, and goes back only to that provider. An empty `log_fields` tells the
    providers that the message is from a log.
    """
    kept = {key: value for key, value in message.items() if key not in ("reasoning", "log_fields")}
    parts = kept["content"]
    if isinstance(parts, list) and all(isinstance(one, dict) and one.get("type") == "text" for one in parts):
        kept["content"] = message_text(message)
    is_plain = kept.keys() <= _PLAIN_KEYS and not isinstance(kept["content"], list)
    return cast(Message, kept if is_plain else kept | {"log_fields": {}})
