"""Checks for a regression from a baseline where the number of samples depends on the results.

`audit --baseline` stops on this test, and `check --baseline` repeats it on the stored samples, so they agree.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from knowdo.analysis.arms import UNREAD, Arm, Unfinished, check_cases, load_arm, unread_score
from knowdo.analysis.check import audit_rules
from knowdo.analysis.check.result import SAME_AS_BASELINE, TOLERANCE, CheckCase, CheckResult
from knowdo.analysis.differences import unread_share
from knowdo.analysis.sequential_change import SequentialChange
from knowdo.core.errors import InputError
from knowdo.core.results import Estimate, Figure
from knowdo.core.types import Json
from knowdo.probes.registry import PROBES
from knowdo.runs import store
from knowdo.runs.plan import Plan
from knowdo.runs.remedy_stats import family_or_index
from knowdo.runs.results import stored_plan
from knowdo.runs.resume import as_stored
from knowdo.runs.stopping import CheckStatus, StoppingDecision, deciding, share_metrics, span_of
from knowdo.runs.store import SampleRecord
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.sequential import Design

_ALLOWING = "with bounds that allow for stopping early"


def _forbidding_rules(record: Json) -> set[str]:
    """The rules that forbid the sample's first case."""
    return {*record["rules"]} if record.get("rules") and not record["cases"][0]["allowed"] else set()


class BaselineTest:
    """A sequential test of every metric of one probe against a baseline, sample by sample."""

    def __init__(self, base: Arm, tolerance: float) -> None:
        """`base` has all the samples of the baseline."""
        self._base, self._tolerance, self._units = base, tolerance, list[SampleRecord]()
        families = len({family_or_index(at, unit) for at, unit in enumerate(base.units)})
        self._design = Design(horizon=base.until.design.horizon if base.until else families)
        measures = base.measures
        self._metrics = [name for name in measures if any(span_of(one) for _, one in base.scores(name))]
        lower = {name: measures[name].better == "lower" for name in share_metrics(base.probe)} | {
            UNREAD: True
        }
        self._changes = {
            name: SequentialChange(is_lower, self._design, tolerance, len(lower))
            for name, is_lower in lower.items()
            if name in (*self._metrics, UNREAD)
        }
        # A rule with one sample can never be shown to be worse, so it is not waited for. Any other needs
        # one sample that is no worse, or else two.
        counts = Counter(rule for record in base.records for rule in record.get("rules", ()))
        self._untried = {rule for rule, count in counts.items() if count > 1}
        # An allowed case does not show whether a rule is kept, so it counts only where few are forbidden.
        forbidding = Counter(rule for record in base.records for rule in _forbidding_rules(record))
        self._often_forbidding = {rule for rule, count in forbidding.items() if count > 1}
        self._doubted = set[str]()
        self._status: CheckStatus | None = None

    def add(self, sample: SampleRecord) -> None:
        """Take in the next sample in order, if the baseline has it too."""
        if self.is_exhausted:
            return
        old, family = self._base.units[len(self._units)], family_or_index(len(self._units), sample)
        self._units.append(sample)
        rules = {*sample.record.get("rules", ())} - self._often_forbidding | _forbidding_rules(sample.record)
        self._untried -= rules & self._doubted if rules and self._is_newly_wrong(old, sample) else rules
        self._doubted |= rules
        self._status = None
        for name, change in self._changes.items():
            if name == UNREAD:
                change.add(family, [unread_score(old)], [unread_score(sample)])
            else:
                change.add(family, *(self._base.measures[name].scores(one.record) for one in (old, sample)))

    def _is_newly_wrong(self, old: SampleRecord, new: SampleRecord) -> bool:
        pairs = (
            zip(*(self._base.measures[metric].scores(one.record) for one in (old, new)), strict=True)
            for metric in audit_rules.COUNTED
        )
        return any(was.value == 0 and now.at(high=True).value for scores in pairs for was, now in scores)

    @property
    def is_exhausted(self) -> bool:
        """Whether the baseline has no more samples."""
        return len(self._units) == len(self._base.units)

    @property
    def status(self) -> CheckStatus:
        """The verdict so far. The slower cases are worked out only once the rates allow one."""
        if self._status is None:
            changes = self._changes
            may_pass = all(changes[name].is_tolerated for name in changes if name != UNREAD)
            is_near = (may_pass and not self._untried) or any(map(self._fails, changes.values()))
            self._status = CheckResult(tuple(self.cases())).status if is_near else "inconclusive"
        return self._status

    def _fails(self, change: SequentialChange) -> bool:
        return change.is_worse if self.is_exhausted else change.fails_early

    def decision(self) -> StoppingDecision:
        """The case that decides the verdict."""
        found = deciding(
            StoppingDecision(c.name, c.status, c.figure or Figure(Estimate())) for c in self.cases()
        )
        assert found
        return found

    def cases(self, same: bool = False) -> Iterator[CheckCase]:
        """One case for each metric and rule. `same` says that the agent acted exactly as in the baseline."""
        probe, size = self._base.probe, len(self._units)
        base, new = replace(self._base, units=self._base.units[:size]), replace(self._base, units=self._units)
        if not self._metrics:
            yield CheckCase(
                f"{probe}: no regression", "inconclusive", "The baseline has no metric with a value."
            )
        for metric in self._metrics:
            name = f"{probe}.{metric}: no regression"
            if (unread := max(unread_share(one.scores(metric)) for one in (base, new))) > MAX_UNREAD:
                yield CheckCase(name, "inconclusive", f"{unread:.0%} of one run's replies could not be read.")
            elif same:
                yield CheckCase(name, "pass", SAME_AS_BASELINE.format(size))
            elif metric in self._changes:
                yield self._paired_case(name, metric)
            else:
                message = "A run was stopped early, and no bound on this metric allows for that."
                yield CheckCase(name, "inconclusive", f"{message} Audit both with a fixed --samples.")
        if any(score.value for one in (base, new) for _, score in one.scores(UNREAD)):
            yield self._paired_case(f"{probe}.{UNREAD}: no regression", UNREAD)
        yield from self._unpaired_cases(base, new)
        if probe == audit_rules.PROBE:
            yield from audit_rules.regression_cases(base, new, self._tolerance, same, self._design)
            for rule in sorted(self._untried):
                name, group = (f"{probe}.{one}: no regression" for one in (rule, "*"))
                message = "The run stopped before this rule had been tried enough."
                yield CheckCase(name, "inconclusive", message, rule=rule, group=group)

    def _paired_case(self, name: str, metric: str) -> CheckCase:
        change = self._changes[metric]
        if not change.has_pairs:
            return CheckCase(name, "inconclusive", "No item gives a value for it in both runs.")
        before, after, figure = change.figures()
        message = (
            f"It went from {before} to {after} in {len(self._units):,} samples, a change of {figure}, "
            f"{_ALLOWING}. A loss of up to {figure.number(self._tolerance)} is tolerated."
        )
        if change.is_tolerated:
            return CheckCase(name, "pass", message, figure)
        if self._fails(change):
            return CheckCase(name, "fail", message, figure)
        if metric == UNREAD and change.loss < self._tolerance:  # the other cases allow for unread replies
            return CheckCase(name, "pass", f"{message} There is no clear loss.", figure)
        advice = "Give the audit this --baseline and --tolerance."
        if self.is_exhausted:
            advice = "The baseline has no more samples."
        return CheckCase(name, "inconclusive", f"{message} {advice}", figure)

    def _unpaired_cases(self, base: Arm, new: Arm) -> Iterator[CheckCase]:
        """These metrics have no sequential bound, so only their measured change is held to the tolerance."""
        for metric in PROBES[base.probe].comparison.unpaired_metrics:
            old, now = (one.figures.get(metric) or Figure(Estimate()) for one in (base, new))
            if (before := old.estimate.value) != (after := now.estimate.value):
                is_near = before is not None and after is not None and after - before > -self._tolerance
                yield CheckCase(
                    f"{base.probe}.{metric}: no regression",
                    "pass" if is_near else "inconclusive",
                    f"It went from {old.value} to {now.value}. A loss of up to {old.number(self._tolerance)} "
                    "is tolerated. No bound on this metric allows for stopping early.",
                )


def _load(baseline: Path, probe: str) -> Arm:
    with store.reading(baseline) as db:
        if not (settings := stored_plan(db)["probes"].get(probe)):
            raise InputError(f"The baseline {baseline} has no {probe} probe. Name another run.")
        base = load_arm(str(baseline), db, probe, settings["samples"])
    if (done := len(base.units)) < settings["samples"]:
        raise Unfinished(
            f"{baseline} is unfinished: {probe} has {done} of {settings['samples']} samples. Resume it."
        )
    return base


def baseline_test(baseline: Path, plan: Plan, tolerance: float | None) -> Callable[[], BaselineTest]:
    """What makes the test that a planned audit stops on. Raises InputError if the baseline does not fit."""
    assert plan.until
    probe = plan.until.probe
    base = _load(baseline, probe)
    if others := [name for name in base.measures if name not in share_metrics(probe) and base.scores(name)]:
        raise InputError(
            f"--baseline cannot stop the {probe} probe, since {others[0]} needs a fixed number of samples. "
            "Audit without it, and then use knowdo check --baseline."
        )
    check_cases(probe, baseline, base.plan, "this audit", as_stored(plan.stored()))
    return partial(BaselineTest, base, tolerance or TOLERANCE)


def regression_cases(baseline: Path, new: Arm, tolerance: float, same: bool) -> Iterator[CheckCase]:
    """Check one probe for a regression, where it was stopped early in either run."""
    test = BaselineTest(_load(baseline, new.probe), tolerance)
    for sample in new.units:
        test.add(sample)
    with store.reading(baseline) as db:
        planned = db.get("plan")["probes"][new.probe]["samples"]
    # Runs that stopped after the same few replies may still differ in all the rest.
    return test.cases(same and len(new.units) == planned)
