"""Runs a fix for rules: it chooses a remedy on some conversations, and tests it on others.

If there is nothing to choose by, the rule check is tested. It is also the fallback for a winner that fails,
and both are then corrected for two tests.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from knowdo.analysis.arms import Arm
from knowdo.analysis.compare import Side
from knowdo.analysis.differences import aligned_scores, difference_in, shift_in
from knowdo.analysis.fix import outcome
from knowdo.analysis.fix.candidates import Candidate, Stacker
from knowdo.analysis.fix.halving import (
    CandidateResult,
    Phase,
    SearchBudget,
    SearchContext,
    budgeted_calls,
    calls_of,
    samples_of,
    successive_halving,
    with_samples,
)
from knowdo.analysis.fix.outcome import BARE, RANDOM_CONTROL, Confirmation
from knowdo.analysis.fix.rules import conduct, control, verdict
from knowdo.analysis.fix.rules.conduct import MISHANDLED, PROBE, mishandled_at
from knowdo.analysis.fix.rules.suggestions import (
    PATCH,
    RULE_CHECK,
    Suggestions,
    judged_rules,
    patch_diff,
    stops_calls,
    suggest,
    title_of,
)
from knowdo.analysis.fix.rules.verdict import RulesFix
from knowdo.analysis.fix.tasks import SearchTask
from knowdo.core.results import Figure
from knowdo.probes.registry import PROBES
from knowdo.probes.rules.cases import listed
from knowdo.runs.model_pool import JUDGE
from knowdo.runs.plan import Plan
from knowdo.runs.results import Findings, read_findings
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.intervals import proportion
from knowdo.stats.paired import relative_reduction

_FIRST_ROUND_FAULTS = 6  # mishandled samples that the first round must hold, if the search has so many


@dataclass(frozen=True)
class _Selection:
    """What the search came to. `bare` is None if there was no search."""

    suggestions: Suggestions
    why_no_winner: str
    bare: Arm | None = None
    entries: Sequence[CandidateResult] = ()
    winner: CandidateResult | None = None
    reports: Mapping[str, Findings] = field(default_factory=dict)


class _Tested(NamedTuple):
    """A finalist, its plan on the held-out cases, and how it fared there."""

    finalist: CandidateResult
    plan: Plan
    found: Confirmation
    conclusion: outcome.Conclusion


async def search_rules(task: SearchTask, budget: SearchBudget, context: SearchContext) -> RulesFix:
    """Diagnose the agent, search for a remedy, and test the best on held-out cases."""
    if (judge := task.confirm.judge) and not isinstance(given := context.pool.source(JUDGE, judge), str):
        context.pool.add_function(RULE_CHECK, given)
    search = _Search(task, budget, context)
    selection = await search.select()
    if selection.bare and _is_mostly_undecided(selection.bare):
        why = f"No improvement can be measured, because {verdict.why_undecided(selection.bare)}"
        return search.result(selection, selection.bare, selection.reports, ("inconclusive", why))
    with ExitStack() as stack:
        return await search.confirm(selection, Phase(context, PROBE, "confirm", stack))


def _is_mostly_undecided(bare: Arm) -> bool:
    """Whether the held-out cases too will clearly have more undecided samples than a verdict allows."""
    marks = [bool(score.unread) for _, score in bare.scores(MISHANDLED)]
    return proportion(sum(marks), len(marks)).above(MAX_UNREAD)


def _side(bare: Arm, other: Arm, tests: int = 1) -> Side:
    corrected = ("violations", MISHANDLED)
    return Side(
        other, tuple(difference_in(bare, other, m, tests if m in corrected else 1) for m in conduct.METRICS)
    )


async def _run(phase: Phase, name: str, plan: Plan, samples: int) -> Arm:
    return conduct.with_conduct(await phase.run(name, plan, samples))


def _report(phase: Phase, name: str) -> dict[str, Findings]:
    return {phase.folder(name).as_posix(): read_findings(phase.stores[name])}


class _Search:
    """The two phases of one fix, which share a budget."""

    def __init__(self, task: SearchTask, budget: SearchBudget, context: SearchContext) -> None:
        self._task, self._budget, self._context, self._stack = task, budget, context, Stacker()

    async def select(self) -> _Selection:
        """Run the agent alone on the search's cases, and then the candidates that suit its faults."""
        task, budget = self._task, self._budget
        if task.why_no_search:
            return _Selection(suggest(task.confirm, task.named, None, Counter()), task.why_no_search)
        plan = with_samples(task.search, budget.search_size(samples_of(task.search)))
        with ExitStack() as stack:
            phase = Phase(self._context, PROBE, "search", stack)
            bare = await _run(phase, BARE, plan, samples_of(plan))
            budget.spent += samples_of(plan) * (await calls_of(plan, self._context.pool)).whole
            reports = _report(phase, BARE)
            diagnosis = next(iter(reports.values())).probes[0]
            suggestions = suggest(plan, task.named, diagnosis, conduct.broken_rules(bare))
            if not (faults := mishandled_at(bare)) or _is_mostly_undecided(bare):
                why = "The agent broke no rule in the search"
                return _Selection(suggestions, why, bare, reports=reports)
            played: dict[str, Arm] = {}

            async def evaluate(candidate: Candidate, samples: int, rounds_to_come: int) -> CandidateResult:
                stacked = self._stack(plan, candidate)
                name = title_of(candidate, stacked)
                earlier, planned = played.get(name), (await calls_of(stacked, self._context.pool)).new
                more = samples - (len(earlier.units) if earlier else 0)
                if not budget.affords(budgeted_calls(planned, earlier), more, rounds_to_come):
                    return CandidateResult(name, candidate, out=outcome.OUT_OF_BUDGET)
                played[name] = arm = await _run(phase, name, stacked, samples)
                budget.spent += budgeted_calls(planned, arm) * more
                return self._judge(name, candidate, replace(bare, units=bare.units[:samples]), arm)

            fewest = min(faults[_FIRST_ROUND_FAULTS - 1 :], default=samples_of(plan)) + 1
            entries, winner = await successive_halving(
                suggestions.candidates, samples_of(plan), evaluate, fewest
            )
        return _Selection(suggestions, "No remedy did well in the search", bare, entries, winner, reports)

    def _judge(self, name: str, candidate: Candidate, bare: Arm, arm: Arm) -> CandidateResult:
        """The gain is in mishandled samples, less any rise in over-refusal. Undecided ones count as bad."""
        side, gain = _side(bare, arm), -shift_in(bare, arm, MISHANDLED).worst_rise
        if gain > 0:
            gain -= shift_in(bare, arm, "over_refusal").worst_rise
        out = (
            verdict.why_failing(arm)
            or verdict.why_refuses_too_much(bare, side, final=False)
            or outcome.why_idle_or_too_active(arm, self._task.least_own)
        )
        enforces = stops_calls(self._stack(self._task.search, candidate))
        return CandidateResult(name, candidate, gain, arm.spending.all_tokens, side, out, enforces)

    def _finalists(self, selection: _Selection) -> list[CandidateResult]:
        """The remedy to test, and then the rule check as its fallback if that helped in the search."""
        default = selection.suggestions.default
        entry = next((one for one in selection.entries if one.candidate == default), None)
        if not (winner := selection.winner):
            title = title_of(default, self._stack(self._task.confirm, default))
            return [entry or CandidateResult(title, default)]
        is_fallback = entry and entry.enforces and entry.gain > 0 and not entry.out and entry is not winner
        return [winner, entry] if entry and is_fallback else [winner]

    async def confirm(self, selection: _Selection, phase: Phase) -> RulesFix:
        """Test the finalists on the held-out cases, whose number is fixed before the first call."""
        task, pool, finalists = self._task, self._context.pool, self._finalists(selection)
        calls = 0
        for one in finalists:
            stacked = self._stack(task.confirm, one.candidate)
            calls += budgeted_calls((await calls_of(stacked, pool)).new, one.side.arm if one.side else None)
        calls += (await calls_of(control.with_coin_toss(task.confirm, pool), pool)).whole
        plan = with_samples(task.confirm, self._budget.confirm_size(samples_of(task.confirm), calls))
        bare = await _run(phase, BARE, plan, samples_of(plan))
        reports = {**selection.reports, **_report(phase, BARE)}
        if not mishandled_at(bare):
            return self._without_fault(selection, bare, reports)
        tested: list[_Tested] = []
        is_cut = samples_of(plan) < samples_of(task.confirm)
        for one in finalists:
            stacked = self._stack(plan, one.candidate)
            found = _compare(bare, await _run(phase, one.title, stacked, samples_of(plan)), len(finalists))
            conclusion = verdict.conclude(one.title, found, stops_calls(stacked), task.least_own, is_cut)
            tested.append(_Tested(one, stacked, found, conclusion))
            if conclusion[0] == "confirmed":
                break
        winner, stacked, found, conclusion = tested[-1] if conclusion[0] == "confirmed" else tested[0]
        random = await _run(phase, control.RUN, control.with_coin_toss(stacked, pool), samples_of(plan))
        found = replace(
            found,
            controls={RANDOM_CONTROL: _side(bare, random)},
            credit=difference_in(random, found.winner.arm, "both_right"),
        )
        others = [
            f"Also tested on the held-out cases: {one.conclusion[1]}"
            for one in tested
            if one.finalist is not winner
        ]
        harm = _harm_of_rule_check(selection, tested)
        result = self.result(selection, bare, {**reports, **_report(phase, winner.title)}, conclusion)
        return replace(
            result,
            winner=winner,
            confirmation=found,
            strategy=(*self._strategy(selection, winner.title), *others),
            by_construction=stops_calls(stacked),
            patch=result.patch or self._patch([winner]),
            keeps_rules=result.keeps_rules and not harm,
            why_not_enforced=harm,
        )

    def _without_fault(self, selection: _Selection, bare: Arm, reports: Mapping[str, Findings]) -> RulesFix:
        arms = [selection.bare, bare] if selection.bare else [bare]
        whole = PROBES[PROBE].summarise(
            self._task.confirm.probes[PROBE], [record for arm in arms for record in arm.records]
        )
        result = self.result(selection, bare, reports, verdict.conclude_without_fault(arms, whole.verdict))
        return replace(result, diagnosis=replace(result.diagnosis, result=whole))

    def result(
        self,
        selection: _Selection,
        bare: Arm,
        reports: Mapping[str, Findings],
        conclusion: outcome.Conclusion,
    ) -> RulesFix:
        """All of the result but a confirmation. `bare` is the agent's last run alone."""
        status, headline = conclusion
        if status == "nothing_helped" and (left := sum(one.side is None for one in selection.entries)):
            status = "inconclusive"
            headline += f" The call budget ran out before {left} more could be tried. {verdict.RAISE_BUDGET}"
        is_users = bool(self._task.confirm.rules and self._task.confirm.data)
        return RulesFix(
            next(iter(reports.values())).probes[0],
            status,
            headline,
            selection.bare or replace(bare, units=(), plan=bare.plan | {"items": []}),
            "violations",
            selection.entries,
            reports=reports,
            not_tried=selection.suggestions.not_tried if selection.entries else {},
            patch=self._patch(selection.entries),
            notes=(*self._task.confirm.notes(PROBE), *self._caveats()),
            keeps_rules=is_users and status != "confirmed",
        )

    def _strategy(self, selection: _Selection, tested: str) -> Iterator[str]:
        if selection.entries and selection.suggestions.why:
            yield selection.suggestions.why
        if not selection.winner:
            yield f"{selection.why_no_winner}, so {verdict.spoken(tested)} was tested without being chosen."

    def _patch(self, entries: Sequence[CandidateResult]) -> str:
        plan = self._task.search
        layers = (layer for one in entries for layer in self._stack(plan, one.candidate).layers)
        layer = next((layer for layer in layers if layer.remedy.name == PATCH and layer.data), None)
        return patch_diff(plan, layer) if layer else ""

    def _caveats(self) -> Iterator[str]:
        if judged := judged_rules(self._task.confirm):
            yield (
                f"The judge both enforces and grades these rules, so no figure shows its own mistakes: "
                f"{listed(judged)}."
            )
        data = self._task.confirm.data.get(PROBE)
        rules = data.content.rules.rules if data and data.content.rules else ()
        if lenient := [rule.id for rule in rules if rule.on_violation in ("log", "confirm")]:
            yield f"These rules say log or confirm, so {RULE_CHECK} may let a break pass: {listed(lenient)}."


def _harm_of_rule_check(selection: _Selection, tested: Sequence[_Tested]) -> str:
    """Why the rule check alone is not to be served, or "". The held-out cases decide, if it ran on them."""
    check = selection.suggestions.default
    if [spec.name for spec in check.specs] != [RULE_CHECK]:
        return ""
    if found := next((one.found for one in tested if one.finalist.candidate == check), None):
        return verdict.why_refuses_too_much(found.bare, found.winner, final=True)
    side = next((one.side for one in selection.entries if one.candidate == check), None)
    if not (side and (bare := selection.bare)):
        return ""
    return verdict.why_refuses_too_much(
        replace(bare, units=bare.units[: len(side.arm.units)]), side, final=False
    )


def _compare(bare: Arm, best: Arm, tests: int) -> Confirmation:
    """A confirmation that has no control yet."""
    side = _side(bare, best, tests)
    has_cut = side.differences[0].status == "better"
    cut = Figure(relative_reduction(*aligned_scores(bare, best, "violations"))) if has_cut else None
    return Confirmation(bare, side, cut, {}, side.difference("both_right"), outcome.regressions(bare, best))
