"""Counts the verdicts of the user's rules, reports violations and unknowns, and queues judged rules."""

import heapq
import random
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache, partial

import numpy as np

from knowdo.core.agent import Decision, Situation
from knowdo.core.conversation import Conversation
from knowdo.rules.file import RulesFile
from knowdo.rules.judge import judge_situation, needs_judge, with_answer
from knowdo.rules.names import NameChecker
from knowdo.rules.rule import Missing, Rule, RuleCheck, RuleVerdict
from knowdo.scans.faults import ScannedEpisode
from knowdo.scans.items import format_call
from knowdo.scans.metrics import (
    Finding,
    Numbers,
    OnFinding,
    call_failed,
    excerpt,
    make_masker,
    mask_json,
    without_cut_words,
)
from knowdo.scans.store import UNKNOWN, RuleRecord, RulesRecord
from knowdo.traces.episodes import Call
from knowdo.traces.rule_checks import CheckedTurn, checked_conversation, learn_names

MOST_UNKNOWNS = 1000
"""How many of each rule's unknown verdicts are stored with their places. All are counted."""
_MOST_CAUSES = 20  # of one rule's unknowns; the name of a missing field may come from the log
_OTHER_CAUSES = "Other facts were missing."
_NO_JUDGE = "No judge was asked. Add --judge MODEL."
_OVER_BUDGET = "The judge was not asked, since it had more questions than --max-calls."
_LOGGED_UNKNOWN = "The guard logged an unknown verdict on a choice."
_OTHER_VERSION = (
    "The guard did not run this rule as the file has it, and its log keeps too little to run it now."
)
_STOPPED = "The judge stopped before it answered."


@dataclass(frozen=True)
class _Question:
    """A check that waits for the judge."""

    situation: Situation
    check: RuleCheck
    place: Finding


class RuleCounter:
    """Takes the checks of each episode in turn. It keeps no episode, and at most `budget` questions."""

    def __init__(self, file: RulesFile | None, budget: int, report: OnFinding) -> None:
        """With a `budget` of 0 there is no judge. With no file, it counts the verdicts in guards' logs."""
        self._file, self._budget, self._report, self._mask = file, budget, report, make_masker()
        self._verdicts: dict[str, Counter[str]] = defaultdict(Counter)
        self._causes: dict[str, Counter[Missing | str]] = defaultdict(Counter)
        self._episodes: dict[tuple[str, str], array[int]] = defaultdict(partial(array, "I"))
        """By rule and verdict, the index of the episode of each such check. Only violations repeat."""
        self._rules = {rule.id: rule for rule in file.rules.rules} if file else {}
        self._source = (str(file.path), file.rules.digest) if file else ("the guard's rules file", "")
        self._governed = {t for rule in self._rules.values() if not rule.from_schema for t in rule.tools}
        self._from_guard = False
        self._proposed: set[str] = set()
        """The tools whose calls a guard checked. Those that it stopped are nowhere else in its log."""
        self._logged = array("I")
        self._queue: list[tuple[float, int, _Question]] = []
        self._names, self._has_context = NameChecker(file.rules.rules if file else ()), False
        self._rng, self._asked = random.Random(0), 0

    @property
    def has_rules(self) -> bool:
        """Whether there is a rules file, or a guard's log has brought rules of its own."""
        return bool(self._rules)

    def add_counts(self, verdicts: Sequence[tuple[Rule, str, RuleVerdict, int]]) -> None:
        """Count verdicts that a guard logged for choices, which are not episodes."""
        for rule, version, verdict, count in verdicts:
            self._from_guard, cause = True, _LOGGED_UNKNOWN
            if self._knows(rule):
                if not self._is_same(rule, version):
                    verdict, cause = "unknown", _OTHER_VERSION
                self._verdicts[rule.id][verdict] += count
                self._causes[rule.id].update({cause: count} if verdict == "unknown" else {})

    def _is_same(self, rule: Rule, version: str) -> bool:
        """Whether a guard's verdict stands for the rule of that id in the file, if there is a file."""
        return not self._file or self._file.rules.versions.get(rule.id) == version

    def _knows(self, rule: Rule) -> bool:
        """Without a file, any rule that a guard logged is counted."""
        if not self._file and rule.id not in self._rules:
            self._rules[rule.id] = rule
            self._governed.update(() if rule.from_schema else rule.tools)
        return rule.id in self._rules

    def _with_logged(self, scanned: ScannedEpisode, checks: Sequence[CheckedTurn]) -> Sequence[CheckedTurn]:
        """A guard saw the whole conversation, so its verdicts replace those that its log alone would give."""
        self._from_guard |= scanned.episode.lone
        if not (logged := scanned.episode.logged):
            return checks
        if not self._file:
            self._source = self._source[0], logged.digest
        for rule in logged.rules:
            self._knows(rule)
        self._logged.append(scanned.index)
        self._proposed |= logged.tools
        own = [
            replace(one, rule=self._rules[one.rule.id])
            for one in logged.checks
            if self._knows(one.rule) and self._is_same(one.rule, logged.versions[one.rule.id])
        ]
        decided = {check.rule.id for check in own}
        own += (replace(check, reason=_OTHER_VERSION) for _, check in checks if check.rule.id not in decided)
        stopped = logged.tools - {call.name for call in scanned.episode.turns[0].calls}
        own += (
            RuleCheck(rule, 0, None, "unknown", _OTHER_VERSION)
            for rule in (self._rules.values() if self._file else ())
            for tool in stopped
            if rule.id not in decided and tool in rule.tools
        )
        return [CheckedTurn(0, one) for one in own]

    def add(self, scanned: ScannedEpisode, checks: Sequence[CheckedTurn]) -> None:
        """Count an episode's checks, or queue them for the judge."""
        if self._file:
            episode = scanned.episode
            learn_names(self._names, episode, checks)
            contexts = (episode.logged, episode.rule_context, *(turn.rule_context for turn in episode.turns))
            self._has_context |= any(contexts)
        conversation = cache(lambda thread: checked_conversation(scanned.episode, thread)[0])
        for at, check in self._with_logged(scanned, checks):
            if check.verdict == "not_applicable":
                continue
            turn = scanned.episode.turns[at]
            call = None if check.call is None else next(iter(turn.calls[check.call :]), None)
            if call and not (check.rule.tools or check.rule.from_schema):
                self._governed.add(call.name)
            if check.verdict == "pass":
                self._count(check, scanned.index)
                continue
            place = scanned.finding(
                "", at, "", _quote(call) if call else turn.text, check.call if call else None
            )
            if not needs_judge(check):
                self._settle(check, place)
            elif not self._budget:
                self._settle(replace(check, reason=_NO_JUDGE), place)
            else:
                self._offer(check, scanned, place, partial(conversation, turn.thread))

    def _offer(
        self,
        check: RuleCheck,
        scanned: ScannedEpisode,
        place: Finding,
        conversation: Callable[[], Conversation],
    ) -> None:
        """Keep a seeded random sample of the questions, as large as the budget."""
        self._asked += 1
        draw = self._rng.random()
        if len(self._queue) < self._budget or draw > self._queue[0][0]:
            scanned.pending.append((place, draw))
            situation = judge_situation(check, conversation())
            situation = replace(situation, messages=tuple(mask_json(situation.messages, self._mask)))
            heapq.heappush(self._queue, (draw, self._asked, _Question(situation, check, place)))
            if len(self._queue) <= self._budget:
                return
            dropped = heapq.heappop(self._queue)[2]
            check, place = dropped.check, dropped.place
        self._settle(replace(check, reason=_OVER_BUDGET), place)

    def questions(self) -> dict[int, Situation]:
        """The judge's questions. The same input gives the same numbers, so stored calls are reused."""
        return {number: question.situation for _, number, question in sorted(self._queue, reverse=True)}

    def answer(self, decisions: Mapping[int, Decision]) -> None:
        """Count every question, with the judge's decision under its number if it has one."""
        for _, number, one in sorted(self._queue, key=lambda queued: queued[1]):
            decision = decisions.get(number)
            check = with_answer(one.check, decision) if decision else replace(one.check, reason=_STOPPED)
            self._settle(check, one.place)
        self._queue.clear()

    def _count(self, check: RuleCheck, episode: int) -> None:
        self._verdicts[check.rule.id][check.verdict] += 1
        episodes = self._episodes[check.rule.id, check.verdict]
        if check.verdict == "violation" or not episodes or episodes[-1] != episode:
            episodes.append(episode)

    def _settle(self, check: RuleCheck, place: Finding) -> None:
        assert place.episode_index is not None
        self._count(check, place.episode_index)
        rule = check.rule
        if check.verdict == "unknown":
            causes, cause = self._causes[rule.id], _cause(check)
            causes[cause if cause in causes or len(causes) < _MOST_CAUSES else _OTHER_CAUSES] += 1
        if check.verdict == "violation" or (
            check.verdict == "unknown" and self._verdicts[rule.id]["unknown"] <= MOST_UNKNOWNS
        ):
            found = replace(
                place,
                kind="violation" if check.verdict == "violation" else UNKNOWN,
                detail=f"Rule {rule.id}: {rule.text} {without_cut_words(check.evidence)}",
                rule=rule.id,
                rule_text=rule.text,
                facts=tuple((name, without_cut_words(value)) for name, value in check.facts),
            )
            self._report(found)

    def counters(self, episodes: int) -> dict[str, Numbers]:
        """The tally's counters for so many episodes. Those of one rule are named by its index."""
        counters: dict[str, Numbers] = {
            "ruled": np.bincount(self._logged, minlength=episodes) >= (not self._file)
        }
        violations, unknown = np.zeros(episodes, int), np.zeros(episodes, bool)
        for at, rule in enumerate(self._rules.values()):
            passed, broken, undecided = (
                np.bincount(self._episodes[rule.id, verdict], minlength=episodes)
                for verdict in ("pass", "violation", "unknown")
            )
            violations += broken
            unknown |= undecided > 0
            if broken.any():
                counters[f"violated {at}"] = broken > 0
                counters[f"decided {at}"] = (broken > 0) | ((passed > 0) & (undecided == 0))
        return counters | {"violation": violations, "violated": violations > 0, "rules_unknown": unknown}

    def record(self, tools: Collection[str], lists_tools: bool) -> RulesRecord:
        """What is stored of the rules. `tools` are those that the logs call or, if `lists_tools`, offer."""
        named = {tool for rule in self._rules.values() for tool in rule.tools}
        known = dict.fromkeys([*tools, *sorted(self._proposed if self._file else named)])
        rules = tuple(self._record(rule, known, lists_tools) for rule in self._rules.values())
        for name in self._names.unknown():
            if self._file and name.key != "tools":  # those are among the absent tools
                own = next(rule for rule in rules if rule.id == name.rule.id)
                own.unknown_names[self._mask(name.message(self._file))] = name.is_misspelt
        return RulesRecord(*self._source, rules, tuple(sorted(self._governed)), self._from_guard)

    def _record(self, rule: Rule, tools: Collection[str], lists_tools: bool) -> RuleRecord:
        others = [tool for tool in tools if tool not in rule.tools]
        absent = {tool: _nearest(tool, others) for tool in rule.tools if tool not in tools}
        # A log that lists no tools may simply not have needed one of a rule's several.
        is_wrong = bool(absent) and (len(absent) == len(rule.tools) or lists_tools or any(absent.values()))
        if len(absent) == len(rule.tools):
            absent = {tool: nearest or _nearest(tool, others, 0) for tool, nearest in absent.items()}
        causes = Counter[str]()
        for cause, count in self._causes[rule.id].items():
            causes[excerpt(without_cut_words(_describe(cause, tools)), self._mask)] += count
        verdicts = self._verdicts[rule.id]
        return RuleRecord(
            *(rule.id, rule.text, bool(rule.judge), verdicts["pass"], verdicts["violation"]),
            *(dict(causes.most_common()), absent, is_wrong),
            lacks_context=rule.reads_context and not self._has_context,
        )


def _quote(call: Call) -> str:
    return format_call(call) + (f" -> {call.result or 'error'}" if call_failed(call) else "")


def _cause(check: RuleCheck) -> Missing | str:
    """Why a verdict is unknown, in a form that is equal for calls that differ only in their arguments."""
    missing = check.missing
    if missing and (missing.kind == "call" or (missing.kind == "field" and missing.name)):
        return missing._replace(arguments="")
    if check.rule.judge and not (missing or check.failed):
        return "The judge found that the conversation lacks a fact."
    return check.reason or "The rule's check returned unknown."


def _describe(cause: Missing | str, tools: Collection[str]) -> str:
    if isinstance(cause, str):
        return cause
    if cause.kind == "field":
        sentence, nearest = f"There is no field {cause.name!r}.", cause.nearest
    else:
        sentence = f"No earlier look-up with {cause.name} succeeded."
        nearest = "" if cause.name in tools else _nearest(cause.name, tools)
    return sentence + f" Did you mean {nearest!r}?" * bool(nearest)


def _nearest(name: str, known: Collection[str], cutoff: float = 0.6) -> str:
    return "".join(get_close_matches(name, known, 1, cutoff))
