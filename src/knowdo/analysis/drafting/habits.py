"""Drafts rules from what an agent habitually does before it changes something, in episodes that went well.

Much holds by coincidence. So a relation between a call and an earlier result counts only if it would seldom
hold had the call been paired with the result from another task.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter, contains, eq, ge, le
from typing import Any, NamedTuple

from scipy.special import bdtrc

from knowdo.analysis.drafting.drafts import Draft, Pattern, merged
from knowdo.analysis.drafting.fields import (
    Categories,
    Field,
    fields_of,
    has,
    is_field_name,
    is_number,
    is_scalar,
    literal,
    select,
)
from knowdo.analysis.drafting.logs import succeeded, task_of, threads
from knowdo.core.tool_effects import Effect
from knowdo.core.types import Json
from knowdo.core.words import words
from knowdo.rules.history import EarlierCall, raw_calls
from knowdo.scans.scope import in_words
from knowdo.traces.episodes import Episode

MIN_TASKS = 5
"""In how many distinct tasks a habit must hold. One whose chance cannot be estimated needs twice as many."""
_MIN_TRUSTED_TASKS = 2
_IN_SUCCESSES, _IN_TASKS, _SIGNIFICANCE = 0.9, 0.75, 0.01
_WITHOUT_CHANCE = 0.95
_MOST_USES, _MOST_IN_EPISODE, _MOST_EARLIER, _MOST_SHIFTS, _MOST_VALUES = 300, 10, 100, 20, 3
_MOST_BOUNDS = 2
_KEY_WORDS = ("id", "number", "key", "path", "ref", "reference")


@dataclass(frozen=True)
class _Use:
    """A call that may have changed something."""

    task: str
    is_trusted: bool
    """It was made in an episode that is not known to have failed."""
    ok: bool
    args: Json
    earlier: Sequence[EarlierCall]
    """The successful calls before it, latest first."""

    @cached_property
    def fields(self) -> dict[Field, Any]:
        return {field: value for field, value in fields_of(self.args).items() if field.keys}

    def passed(self, tool: str, name: str) -> list[Any]:
        """The values that earlier calls of a tool had for an argument."""
        return [call.args[name] for call in self.earlier if call.tool == tool and name in call.args]


class _LookUp(NamedTuple):
    """The latest result of a tool, or the latest whose argument `theirs` was the call's argument `ours`."""

    tool: str
    theirs: str = ""
    ours: str = ""

    def result(self, use: _Use) -> Any:
        for call in use.earlier:
            if call.tool == self.tool and (not self.ours or self.matches(call, use)):
                return call.result
        return None

    def matches(self, call: EarlierCall, use: _Use) -> bool:
        return self.ours in use.args and call.args.get(self.theirs) == use.args[self.ours]

    @property
    def cel(self) -> str:
        key = self.ours and f", {{{literal(self.theirs)}: {select('args', self.ours)}}}"
        return f"calls.last({literal(self.tool)}{key})"

    def describe(self, field: Field) -> str:
        subject = f"the {field} that" if str(field) else "what"
        return f"{subject} {self.tool} returned{self.ours and f' for that {self.ours}'}"


class _Relation(NamedTuple):
    """How an argument may stand to a looked-up field. Relations of one `kind` compete for it."""

    kind: str
    fits: Callable[[Any, Any], bool]
    holds: Callable[[Any, Any], bool]
    cel: str
    clause: str


def _is_values(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and all(map(is_scalar, value)))


def _are_numbers(ours: Any, theirs: Any) -> bool:
    return is_number(ours) and is_number(theirs)


_RELATIONS = (
    _Relation("source", lambda a, b: is_scalar(a) and is_scalar(b), eq, "{0} == {1}", "{0} must equal {1}"),
    _Relation(
        "source",
        lambda a, b: is_scalar(a) and _is_values(b),
        lambda a, b: a in b,
        "{0} in {1}",
        "{0} must be among {1}",
    ),
    _Relation(
        "source",
        lambda a, b: isinstance(a, list) and _is_values(a) and _is_values(b),
        lambda a, b: all(value in b for value in a),
        "{0}.all(value, value in {1})",
        "all of {0} must be among {1}",
    ),
    _Relation(
        "source",
        lambda a, b: isinstance(a, str) and isinstance(b, str),
        lambda a, b: len(a) > 3 and a in b,
        "{1}.contains({0})",
        "{0} must appear in {1}",
    ),
    _Relation("limit", _are_numbers, le, "{0} <= {1}", "{0} must be at most {1}"),
    _Relation("floor", _are_numbers, ge, "{0} >= {1}", "{0} must be at least {1}"),
    _Relation(
        "count",
        lambda a, b: isinstance(a, list) and isinstance(b, list),
        lambda a, b: len(a) == len(b),
        "size({0}) == size({1})",
        "{0} must have as many items as {1}",
    ),
)


class _Support(NamedTuple):
    """How well a habit holds. Tasks are counted by one call each, since their episodes are alike."""

    trusted_kept: int
    trusted_calls: int
    trusted_tasks: int
    tasks_kept: int
    tasks: int

    @classmethod
    def of(cls, cases: Sequence[tuple[_Use, bool]]) -> "_Support":
        trusted = [(use.task, holds) for use, holds in cases if use.is_trusted]
        by_task = {use.task: holds for use, holds in reversed(cases)}
        kept = sum(holds for _, holds in trusted)
        return cls(kept, len(trusted), len(dict(trusted)), sum(by_task.values()), len(by_task))

    @property
    def is_regular(self) -> bool:
        return (
            self.trusted_tasks >= _MIN_TRUSTED_TASKS
            and self.trusted_kept >= _IN_SUCCESSES * self.trusted_calls
            and self.tasks_kept >= max(MIN_TASKS, _IN_TASKS * self.tasks)
        )

    def beats(self, chance: float) -> bool:
        return self.is_regular and bool(bdtrc(self.tasks_kept - 1, self.tasks, chance) < _SIGNIFICANCE)

    @property
    def is_ample(self) -> bool:
        return (
            self.trusted_tasks >= 2 * MIN_TASKS and self.trusted_kept >= _WITHOUT_CHANCE * self.trusted_calls
        )


class _Habit(NamedTuple):
    pattern: Pattern
    support: _Support
    chance: float | None = None


class HabitDrafter:
    """Collects calls and what came before them, and finds the habits among them."""

    def __init__(self, effects: Mapping[str, Effect], has_outcomes: bool) -> None:
        """Without outcomes, every episode is taken to have gone well."""
        self._effects, self._has_outcomes = effects, has_outcomes
        self._uses: dict[str, list[_Use]] = defaultdict(list)
        self.categories = Categories()
        self.examples: dict[str, EarlierCall] = {}
        """A successful call of each tool."""

    def add(self, episode: Episode) -> None:
        """Take in one episode."""
        is_trusted, taken = not self._has_outcomes or succeeded(episode) is not False, Counter[str]()
        for conversation, turn_at in threads(episode).values():
            calls = [(raw, EarlierCall(raw)) for raw in raw_calls(conversation.messages)]
            calls = [
                (raw, one) for raw, one in calls if one.tool in self._effects and isinstance(one.args, dict)
            ]
            done = [(raw.answered_at, call) for raw, call in calls if call.answered and call.ok]
            for _, call in done:
                self.categories.add(task_of(episode), call)
                if call.tool not in self.examples or not self.examples[call.tool].result:
                    self.examples[call.tool] = call
            for raw, call in calls:
                is_wanted = self._effects[call.tool] != "reads" and len(self._uses[call.tool]) < _MOST_USES
                is_whole = raw.position in turn_at and episode.turns[turn_at[raw.position]].whole
                if is_wanted and is_whole and taken[call.tool] < _MOST_IN_EPISODE:
                    taken[call.tool] += 1
                    earlier = [one for at, one in reversed(done) if at < raw.position][:_MOST_EARLIER]
                    self._uses[call.tool].append(
                        _Use(task_of(episode), is_trusted, call.ok, call.args, earlier)
                    )

    def drafts(self) -> Iterator[Draft]:
        """A draft for each habit."""
        found = ((tool, habit) for tool in sorted(self._uses) for habit in self._habits(tool))
        return merged("habit", ((tool, habit.pattern, self._grounds(tool, habit)) for tool, habit in found))

    def rarely_used(self) -> list[str]:
        """The tools that may change something, and were used in too few tasks to show a habit."""
        support = {
            tool: _Support.of([(use, True) for use in own if use.ok]) for tool, own in self._uses.items()
        }
        return sorted(tool for tool, found in support.items() if not found.is_regular)

    def _grounds(self, tool: str, habit: _Habit) -> str:
        support, where = habit.support, " in successful episodes" if self._has_outcomes else ""
        chance = "" if habit.chance is None else f" Chance is {max(habit.chance, 0.01):.0%}."
        return (
            f"Habit of {tool}: held in {support.trusted_kept} of {support.trusted_calls} calls{where} "
            f"and in {support.tasks_kept} of {support.tasks} tasks.{chance}"
        )

    def _habits(self, tool: str) -> Iterator[_Habit]:
        # A call that the tool refused is no habit. Trusted calls come first, and so stand for their tasks.
        uses = sorted((use for use in self._uses[tool] if use.ok), key=lambda use: not use.is_trusted)
        before = Counter(name for use in uses for name in {call.tool for call in use.earlier} - {tool})
        usual = sorted(name for name, count in before.items() if 2 * count >= len(uses))
        keyed = _keyed_look_ups(uses, [name for name in usual if self._effects[name] != "acts"])
        look_ups = [*keyed, *(_LookUp(name) for name in usual if all(name != one.tool for one in keyed))]
        records = {one: [(use, fields_of(one.result(use))) for use in uses] for one in look_ups}
        looked_up = {one.tool: habit for one in keyed for habit in _looks_first(one, uses)}
        yield from looked_up.values()
        for name in usual:
            if name not in looked_up and self.examples[name].result not in ("", None):
                yield from _comes_first(name, uses)
        yield from _relations(records, uses)
        for one in look_ups:
            yield from _states(one, records[one], self.categories, uses)
        for name in dict.fromkeys(one.ours for one in keyed):
            yield from _only_once(tool, name, self._uses[tool])


def _keyed_look_ups(uses: Sequence[_Use], tools: Sequence[str]) -> list[_LookUp]:
    """For each tool, how it is most often asked for the record that a call then names, if it usually is."""
    counts = Counter(one for use in uses for one in sorted(set(_links(use))) if one.tool in tools)
    best = {one.tool: one for one, count in reversed(counts.most_common()) if 2 * count >= len(uses)}
    return sorted(best.values())


def _links(use: _Use) -> Iterator[_LookUp]:
    for call in use.earlier:
        for theirs, value in call.args.items():
            is_key = len(call.args) == 1 or "".join(words(theirs)[-1:]) in _KEY_WORDS
            if is_key and type(value) in (str, int) and is_field_name(theirs):
                same = (ours for ours, own in use.args.items() if own == value and is_field_name(ours))
                yield from (_LookUp(call.tool, theirs, ours) for ours in same)


def _when(uses: Sequence[_Use], *names: str) -> str:
    """CEL for whether the call has those of these arguments that some calls leave out."""
    tests = []
    for name in filter(None, dict.fromkeys(names)):
        tests += [has("args", name)] * any(name not in use.args for use in uses)
        tests += [f"{select('args', name)} != null"] * any(use.args.get(name, 0) is None for use in uses)
    return " && ".join(tests)


def _tested(
    cases: Sequence[tuple[_Use, Any, Any]], holds: Callable[[Any, Any], bool]
) -> tuple[_Support, float] | None:
    """The support for a relation between two values, and its chance, if it holds more often than that."""
    support = _Support.of([(use, holds(ours, theirs)) for use, ours, theirs in cases])
    if not support.is_regular:
        return None
    pairs = [*{use.task: (ours, theirs) for use, ours, theirs in reversed(cases)}.values()]
    shifts = range(1, min(len(pairs), _MOST_SHIFTS))
    mixed = [holds(ours, pairs[at - shift][1]) for shift in shifts for at, (ours, _) in enumerate(pairs)]
    chance = (sum(mixed) + 1) / (len(mixed) + 2)
    return (support, chance) if support.beats(chance) else None


def _looks_first(look_up: _LookUp, uses: Sequence[_Use]) -> Iterator[_Habit]:
    tool, theirs, ours = look_up
    cases = [
        (use, use.passed(tool, theirs), use.args[ours]) for use in uses if use.args.get(ours) is not None
    ]
    if found := _tested(cases, contains):
        same = f"{has('c.args', theirs)} && {select('c.args', theirs)} == {select('args', ours)}"
        pattern = Pattern(
            f"{tool}-first",
            f"the {ours} must have been looked up with {tool} first",
            f"calls.exists(c, c.ok && c.tool == {literal(tool)} && {same})",
            _when(uses, ours),
        )
        yield _Habit(pattern, *found)


_Records = Sequence[tuple[_Use, Mapping[Field, Any]]]


def _usual_fields(found: Iterable[Mapping[Field, Any]], least: float) -> list[Field]:
    counts = Counter(field for fields in found for field in fields)
    return [field for field, count in counts.items() if count >= least]


def _relations(records: Mapping[_LookUp, _Records], uses: Sequence[_Use]) -> Iterator[_Habit]:
    """For each argument, its best relations to earlier results. One that equals a field needs no bound."""
    offered = {one: _usual_fields((own for _, own in found), len(uses) / 2) for one, found in records.items()}
    for ours in _usual_fields((use.fields for use in uses), MIN_TASKS):
        candidates = [
            candidate
            for look_up, fields in offered.items()
            if ours.keys != (look_up.ours,)
            for theirs in fields
            for candidate in _related(ours, theirs, look_up, records[look_up], uses)
        ]
        candidates.sort(key=attrgetter("kind", "rank"))
        best = {kind: [*group] for kind, group in groupby(candidates, attrgetter("kind"))}
        for kind, group in best.items():
            is_bound = kind in ("limit", "floor")
            if not (is_bound and "source" in best):
                yield from (candidate.habit for candidate in group[: _MOST_BOUNDS if is_bound else 1])


class _Candidate(NamedTuple):
    kind: str
    rank: tuple[float, ...]
    habit: _Habit


def _related(
    ours: Field, theirs: Field, look_up: _LookUp, records: _Records, uses: Sequence[_Use]
) -> Iterator[_Candidate]:
    cases = [
        (use, use.fields[ours], own[theirs]) for use, own in records if theirs in own and ours in use.fields
    ]
    for order, relation in enumerate(_RELATIONS):
        if (relation.kind == "count" and (ours.item or theirs.item)) or not cases:
            continue
        if all(relation.fits(a, b) for _, a, b in cases) and (found := _tested(cases, relation.holds)):
            pattern = Pattern(
                f"{ours.name}-{relation.kind}",
                relation.clause.format(ours, look_up.describe(theirs)),
                relation.cel.format(ours.cel("args"), theirs.cel(look_up.cel)),
                _when(uses, ours.keys[0], look_up.ours),
            )
            support, chance = found
            shared_words = len({*words(ours.name)} & {*words(theirs.name)})
            rank = (-support.trusted_kept, order, -shared_words, not look_up.ours, chance)
            yield _Candidate(relation.kind, rank, _Habit(pattern, support, chance))


def _states(
    look_up: _LookUp, records: _Records, categories: Categories, uses: Sequence[_Use]
) -> Iterator[_Habit]:
    """Fields that have only some of their usual values when the tool is used."""
    for field, shares in categories.of(look_up.tool).items():
        cases = [(use, own[field]) for use, own in records if is_scalar(own.get(field))]
        seen = Counter(value for use, value in cases if use.is_trusted)
        allowed: list[Any] = []
        for value, _ in seen.most_common(_MOST_VALUES):
            if value in shares and sum(seen[one] for one in allowed) < _IN_SUCCESSES * seen.total():
                allowed.append(value)
        support, chance = (
            _Support.of([(use, v in allowed) for use, v in cases]),
            sum(map(shares.__getitem__, allowed)),
        )
        if 2 * len(cases) >= len(uses) and support.beats(min(chance, 1.0)):
            allowed.sort(key=str)
            test = f"in {literal(allowed)}" if len(allowed) > 1 else f"== {literal(allowed[0])}"
            pattern = Pattern(
                field.name,
                f"{look_up.describe(field)} must be {in_words([*map(literal, allowed)], 'or')}",
                f"{field.cel(look_up.cel)} {test}",
                _when(uses, look_up.ours),
            )
            yield _Habit(pattern, support, chance)


def _comes_first(tool: str, uses: Sequence[_Use]) -> Iterator[_Habit]:
    support = _Support.of([(use, any(call.tool == tool for call in use.earlier)) for use in uses])
    if support.is_ample:
        require = f"calls.exists(c, c.ok && c.tool == {literal(tool)})"
        yield _Habit(Pattern(f"{tool}-first", f"{tool} must have succeeded first", require), support)


def _only_once(tool: str, name: str, all_uses: Sequence[_Use]) -> Iterator[_Habit]:
    """Few calls are ever repeated, so repeats must have gone wrong, or be unable to mean anything new."""
    uses = sorted((use for use in all_uses if name in use.args), key=lambda use: not use.is_trusted)
    cases = [(use, use.args[name] not in use.passed(tool, name)) for use in uses]
    went_wrong = {use.task for use, is_first in cases if not is_first and not (use.ok and use.is_trusted)}
    support = _Support.of([case for case in cases if case[0].ok])
    is_kept = support.is_regular and support.trusted_kept == support.trusted_calls
    is_whole_call = all(len(use.args) == 1 for use in uses)
    if is_kept and ((is_whole_call and support.is_ample) or len(went_wrong) >= _MIN_TRUSTED_TASKS):
        same = f"{has('c.args', name)} && {select('c.args', name)} == {select('args', name)}"
        pattern = Pattern(
            f"once-per-{name}",
            f"that tool must not have succeeded for the same {name} already",
            f"!calls.exists(c, c.ok && c.tool == tool && {same})",
            _when(uses, name),
        )
        yield _Habit(pattern, support)
