"""Tries rules on logged episodes, and keeps counts and a few places for each rule, in flat memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from knowdo.analysis.drafting.logs import succeeded, task_of, threads
from knowdo.core.conversation import Conversation, ToolSpec
from knowdo.core.tool_effects import Effect, effect, read_only_hint
from knowdo.rules.judge import needs_judge
from knowdo.rules.names import NameChecker, UnknownName
from knowdo.rules.rule import Rule, RuleCheck
from knowdo.rules.rule_set import RuleSet
from knowdo.scans.metrics import excerpt, make_masker, without_cut_words
from knowdo.traces.episodes import Episode
from knowdo.traces.rule_checks import check_rules, learn_names

_SHOWN, _LONGEST_EVIDENCE = 3, 2000
_MOST_CAUSES, _MOST_TOOLS = 6, 10_000


class Case(NamedTuple):
    """A check, and where in the logs it was made."""

    place: str
    tool: str
    """Empty if the reply was checked as a whole."""
    evidence: str
    task: str
    succeeded: bool | None


@dataclass
class RuleTally:
    """What one rule said of the logs."""

    rule: Rule
    verdicts: Counter[str] = field(default_factory=Counter)
    """Counts of calls, or of replies for a rule about replies."""
    episodes_broken: Counter[bool | None] = field(default_factory=Counter)
    """The episodes with a violation, by whether they succeeded."""
    causes: Counter[str] = field(default_factory=Counter)
    """Why verdicts were unknown, apart from the rule's own failures."""
    first_of_cause: dict[str, Case] = field(default_factory=dict)
    failures: int = 0
    first_failure: Case | None = None
    awaiting_judge: int = 0
    questions: list[tuple[RuleCheck, Conversation]] = field(default_factory=list)
    """The first few checks that await a judge."""
    _breaks: dict[bool, list[Case]] = field(default_factory=lambda: {False: [], True: []})

    @property
    def decided(self) -> int:
        """How often it passed or was broken."""
        return self.verdicts["pass"] + self.verdicts["violation"]

    @property
    def applied(self) -> int:
        """How often it applied, whether or not it could decide."""
        return self.decided + self.verdicts["unknown"]

    @property
    def breaks(self) -> list[Case]:
        """A few violations, from different tasks. One in a successful episode says most about the rule."""
        in_successes, others = self._breaks[True], self._breaks[False]
        return [*in_successes[:1], *others, *in_successes[1:]][:_SHOWN]

    def add(self, check: RuleCheck, case: Case, conversation: Conversation) -> None:
        """Count a violation or an unknown."""
        if check.verdict == "violation":
            kept = self._breaks[bool(case.succeeded)]
            if len(kept) < _SHOWN and all(case.task != other.task for other in kept):
                kept.append(case)
        elif check.failed:
            self.failures += 1
            self.first_failure = self.first_failure or case
        elif needs_judge(check):
            self.awaiting_judge += 1
            self.questions += [(check, conversation)][: _SHOWN - len(self.questions)]
        else:
            cause = _cause(check)
            if cause not in self.causes and len(self.causes) >= _MOST_CAUSES:
                cause = "There were other causes."
            self.causes[cause] += 1
            self.first_of_cause.setdefault(cause, case)


def _cause(check: RuleCheck) -> str:
    """The reason for an unknown, without the values that differ from one conversation to the next."""
    rule, missing = check.rule, check.missing
    if not missing:
        return check.reason
    if missing.kind == "call":
        return f"No earlier call of {missing.name}{missing.arguments and ' with those arguments'} succeeded."
    if missing.kind != "field":
        return check.reason
    if missing.name and missing.name in rule.source:
        return f"There was no field {missing.name!r}."
    return "A key or a value that the rule reads was absent."


class ToolUse(NamedTuple):
    """A tool of the logs, and how often it was called."""

    name: str
    calls: int
    effect: Effect


class Trial:
    """The results of a set of rules on logs."""

    def __init__(self, rules: RuleSet, episodes: Iterable[Episode]) -> None:
        self.tallies = {rule.id: RuleTally(rule) for rule in rules.rules}
        self.calls: Counter[str] = Counter()
        """How often each tool was called."""
        self._effects: dict[str, Effect] = {}
        self._named = rules.governed
        self._governed = {tool for rule in rules.rules if not rule.from_schema for tool in rule.tools}
        self._mask = make_masker()
        names = NameChecker(rules.rules)
        for episode in episodes:
            checked, own = check_rules(rules, episode), threads(episode)
            self._add_tools(episode)
            learn_names(names, episode, checked)
            for at, check in checked:
                self._add(check, episode, at, own[episode.turns[at].thread][0])
            broken = {check.rule.id for _, check in checked if check.verdict == "violation"}
            for rule_id in broken:
                self.tallies[rule_id].episodes_broken[succeeded(episode)] += 1
        self.unknown_names: list[UnknownName] = names.unknown()

    def never_called(self, rule: Rule) -> list[str]:
        """The tools of a rule that the logs hold no call of."""
        return [tool for tool in rule.tools if not self.calls[tool]]

    def ungoverned(self) -> list[ToolUse]:
        """The tools that may change something and that no rule but a schema's governs, most called first."""
        found = (ToolUse(name, self.calls[name], kind) for name, kind in self._effects.items())
        loose = (tool for tool in found if tool.effect != "reads" and tool.name not in self._governed)
        return sorted(loose, key=lambda tool: (-tool.calls, tool.name))

    def _add_tools(self, episode: Episode) -> None:
        for spec in episode.tools:
            if (name := spec["function"]["name"]) in self._effects or len(self._effects) < _MOST_TOOLS:
                self._effects[name] = effect_of(name, spec)
        for call in (call for turn in episode.turns for call in turn.calls):
            if call.name not in self._effects and len(self._effects) < _MOST_TOOLS:
                self._effects[call.name] = effect(call.name)
            if call.name in self._effects or call.name in self._named:
                self.calls[call.name] += 1

    def _add(self, check: RuleCheck, episode: Episode, at: int, conversation: Conversation) -> None:
        tally, reply = self.tallies[check.rule.id], conversation.messages[check.position]
        tally.verdicts[check.verdict] += 1
        tool = "" if check.call is None else reply["tool_calls"][check.call]["function"]["name"]
        if check.verdict != "not_applicable" and tool in self._effects and not check.rule.from_schema:
            self._governed.add(tool)
        if check.stops:
            place, evidence = (
                str(episode.turns[at].place),
                excerpt(without_cut_words(check.evidence), self._mask, _LONGEST_EVIDENCE),
            )
            tally.add(check, Case(place, tool, evidence, task_of(episode), succeeded(episode)), conversation)


def effect_of(name: str, spec: ToolSpec | None) -> Effect:
    """Whether a tool only reads, going by its definition if there is one."""
    return effect(name, str((spec and spec["function"].get("description")) or ""), read_only_hint(spec))
