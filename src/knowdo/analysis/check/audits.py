"""Checks an audit against limits on its metrics, and for regressions from a baseline."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from knowdo.analysis.arms import UNREAD, Arm, Unfinished, load_arm, paired_arms, unshared_probes
from knowdo.analysis.check import audit_rules, sequential_baseline
from knowdo.analysis.check.requirements import by_rule, forbids_any
from knowdo.analysis.check.result import AGAINST_LIMIT, SAME_AS_BASELINE, CheckCase, CheckResult
from knowdo.analysis.differences import (
    Difference,
    comparable_metrics,
    difference_in,
    fill_unread,
    paired_metrics,
    unread_share,
)
from knowdo.core.errors import unknown_name
from knowdo.core.results import Estimate, Figure
from knowdo.probes.registry import PROBES
from knowdo.runs import stopping
from knowdo.runs.results import ProbeFindings, read_findings, why_unusable
from knowdo.runs.resume import why_outdated
from knowdo.runs.stopping import Limit, Requirement
from knowdo.runs.store import Store
from knowdo.stats.gap import MAX_UNREAD
from knowdo.stats.paired import mean_score
from knowdo.stats.sequential import Design

_REPLIES_MIGHT_OVERTURN = "However, the replies that could not be read might overturn this result."
_NOT_ALL_RUN = "The run stopped early, so not every case was tried. Give the audit this limit with --until."
_NOT_ALL_RULES = "The run stopped early, so it may have missed a rule. Name each rule, or audit in full."


def check_audit(
    db: Store, folder: Path, requirements: Sequence[str], baseline: Path | None, tolerance: float
) -> CheckResult:
    """Check the audit that is stored in `folder`."""
    probes = {p.name: (p, load_arm(str(folder), db, p.name, p.units)) for p in read_findings(db).probes}
    if stale := why_outdated(db):
        return CheckResult((CheckCase("the agent is unchanged since the run", "inconclusive", stale),))
    required, planned = [*map(Requirement.read, requirements)], db.get("plan")["probes"]
    cut = {name for name, samples in db.early_stops().items() if samples < planned[name]["samples"]}
    cases = [case for one in required for case in _check_requirement(one, probes, cut)]
    unmet, arms = [case for case in cases if case.status != "pass"], dict[str, list[Arm]]()
    if baseline is not None:
        try:
            arms = paired_arms([baseline, folder])
        except Unfinished as error:
            cases.append(CheckCase("no regression", "inconclusive", str(error)))
        else:
            cases += _check_baseline(baseline, folder, arms, tolerance, {one.probe for one in required})
    for name, (probe, run) in probes.items():
        if why := why_unusable(probe, run.records):
            cases.append(CheckCase(f"{name}: the run is complete and readable", "inconclusive", why))
    if audit_rules.PROBE not in probes:
        return CheckResult(tuple(cases))
    faults = audit_rules.faults(db, probes[audit_rules.PROBE][1], arms.get(audit_rules.PROBE), unmet)
    return CheckResult(tuple(cases), tuple(faults))


def _check_requirement(
    required: Requirement, probes: Mapping[str, tuple[ProbeFindings, Arm]], cut: Collection[str]
) -> Iterator[CheckCase]:
    """Check one `--require`, which may stand for one case for each rule of a policy.

    The probes in `cut` were stopped before their last sample.
    """
    if required.probe not in probes:
        raise unknown_name("probe in this run", required.probe, probes)
    probe, run = probes[required.probe]
    if probe.name == audit_rules.PROBE and "." in required.metric:
        rules = audit_rules.rule_texts(run)
        if not rules and (why := why_unusable(probe, run.records)):
            yield CheckCase(required.text, "inconclusive", why)
            return
        named = by_rule(required, rules)
        for one in named:
            yield one.labelled(_check_limit(one.required, probe, run, one.rule, probe.name in cut))
        if named[0].group and probe.name in cut:
            yield CheckCase(required.text, "inconclusive", _NOT_ALL_RULES)
    else:
        yield _check_limit(required, probe, run, "", probe.name in cut)


def _check_limit(required: Requirement, probe: ProbeFindings, run: Arm, rule: str, is_cut: bool) -> CheckCase:
    """Check a limit on the whole probe or, if `rule` is set, on the samples of that rule of a policy."""
    name, metric, why = required.text, required.metric, why_unusable(probe, run.records)
    metrics = (probe.result.by_rule or {}).get(rule, {}) if rule else probe.result.metrics
    figure = metrics.get(metric)
    limit = required.limit(figure)
    if probe.name == audit_rules.PROBE and metric in audit_rules.COUNTED and forbids_any(required):
        return audit_rules.check_never(name, run, metric, rule, figure, why or _NOT_ALL_RUN * is_cut)
    if why:
        return CheckCase(name, "inconclusive", why, figure)
    if rule and not metrics:
        return CheckCase(name, "inconclusive", "No sample is about this rule, though a reply broke it.")
    if figure is None:
        raise unknown_name(f"metric of {'a rule' if rule else required.probe}", metric, metrics)
    if until := run.until:
        return _check_sequential(required, audit_rules.part(run, rule) if rule else run, until.design)
    if figure.estimate.value is None:
        message = f"This run has no value for this metric. {probe.result.verdict.headline}"
        return CheckCase(name, "inconclusive", message)
    return _check_interval(name, run, metric, figure, limit, audit_rules.part(run, rule) if rule else run)


def _check_sequential(rule: Requirement, run: Arm, design: Design) -> CheckCase:
    """Check a run made with `--until`. Its size depended on its results, so it needs a sequential bound."""
    if rule.metric not in (names := stopping.share_metrics(rule.probe)):
        message = f"This run was made with --until, so only these can be checked in it: {', '.join(names)}."
        return CheckCase(rule.text, "inconclusive", message)
    found = stopping.stopping_decision(rule, design, run.units, run.measures[rule.metric])
    return CheckCase(rule.text, found.status, found.explanation, found.figure)


def _check_interval(name: str, run: Arm, metric: str, figure: Figure, limit: Limit, part: Arm) -> CheckCase:
    """`part` has the samples of `run` that the figure is of."""
    status = limit.judge(figure.estimate)
    message = f"It is {figure}, n = {figure.estimate.n}. {AGAINST_LIMIT[status]}"
    if status == "inconclusive":
        return _undecided(name, message, figure, figure.estimate, limit.at, run)
    unread, extremes = _extremes(part, metric, figure)
    if unread > MAX_UNREAD or any(limit.judge(extreme) != status for extreme in extremes):
        return CheckCase(name, "inconclusive", f"{message} {_REPLIES_MIGHT_OVERTURN}", figure)
    return CheckCase(name, status, message, figure)


def _undecided(name: str, message: str, figure: Figure, found: Estimate, limit: float, run: Arm) -> CheckCase:
    """An inconclusive case, with an estimate of how many more samples would decide it.

    An interval narrows with the square root of n, or with n itself if every unit has the same value.
    """
    assert found.value is not None and found.low is not None and found.high is not None
    distance = abs(limit - found.value)
    if distance < 1e-9:
        return CheckCase(
            name,
            "inconclusive",
            f"{message} The value equals the limit, so no number of samples is likely to decide.",
            figure,
        )
    ratio = (found.high - found.value if limit > found.value else found.value - found.low) / distance
    unanimous = found.value in (found.low, found.high) or found.value == 0
    wanted = len(run.units) * (1.2 * ratio if unanimous else ratio**2)
    more = max(1, math.ceil(float(f"{wanted - len(run.units):.2g}")))
    is_own_data = bool((run.plan.get("data") or {}).get(run.probe))
    advice = f"Repeat the audit with --samples {len(run.units) + more}."
    if is_own_data and run.probe == audit_rules.PROBE:  # a replay takes all the cases that it finds
        advice = "Replay more logs or items, or allow a wider limit or --tolerance."
    message += f" About {more:,} more samples would decide. {advice}"
    if PROBES[run.probe].family and not is_own_data:
        message += (
            " Built-in items come from a fixed number of families, which limits how narrow the interval "
            "can get."
        )
    return CheckCase(name, "inconclusive", message, figure, more)


def _extremes(run: Arm, metric: str, figure: Figure) -> tuple[float, list[Estimate]]:
    """The share of the metric's replies that were unreadable, and the least and most that it could have been.

    For a metric with no item scores, each sample that has an unreadable reply is assumed able to move the
    metric by that sample's whole weight.
    """
    if measure := run.measures.get(metric):
        scores = run.scores(metric)
        unread = unread_share(scores)
        return unread, [
            mean_score(fill_unread(scores, high), measure.groups) for high in (False, True) if unread
        ]
    ungraded = PROBES[run.probe].grading.missing_grades
    affected = sum(u.outcomes["ok"] < sum(u.outcomes.values()) or any(ungraded(u.record)) for u in run.units)
    found = figure.estimate
    assert found.low is not None and found.high is not None
    slack = affected / min(len(run.units), found.n + affected) * max(1, abs(found.low), abs(found.high))
    return 0.0, [Estimate(found.value, found.low - slack, found.high + slack, found.n)]


def _check_baseline(
    baseline: Path,
    folder: Path,
    arms: Mapping[str, Sequence[Arm]],
    tolerance: float,
    limited: Collection[str],
) -> Iterator[CheckCase]:
    """Check an audit against a baseline. A probe in `limited` has a `--require`, so it needs no baseline."""
    for probe, lacking in unshared_probes([baseline, folder]).items():
        if folder in lacking:
            message = "The baseline has this probe, but the run does not. Audit the agent with it too."
        elif probe not in limited:
            message = (
                "The run has this probe, but the baseline does not. Add it to the baseline, or give it a "
                "--require."
            )
        else:
            continue
        yield CheckCase(f"{probe}: no regression", "inconclusive", message)
    count = sum(len(comparable_metrics(pair)) for pair in arms.values())
    for base, new in arms.values():
        if base.until or new.until:
            yield from sequential_baseline.regression_cases(baseline, new, tolerance, _is_same(base, new))
        else:
            yield from regression_cases(base, new, tolerance, count)


def regression_cases(base: Arm, new: Arm, tolerance: float, count: int) -> Iterator[CheckCase]:
    """Check each metric of one probe for a regression.

    A pass needs every case to pass, so it uses uncorrected intervals. A fail needs only one case to fail, so
    it uses intervals corrected for `count` comparisons, as `compare` does.
    """
    if not (metrics := paired_metrics([base, new])):
        yield CheckCase(
            f"{base.probe}: no regression", "inconclusive", "It has no metric with a value in both runs."
        )
    same = _is_same(base, new)
    uncorrected = [difference_in(base, new, metric) for metric in comparable_metrics([base, new])]
    for found in uncorrected:
        case = _check_regression(base, new, found, tolerance, count, same and found.metric in metrics)
        yield (
            _excuse_symptom(case, found, uncorrected)
            if found.measure.is_diagnostic and case.status != "pass"
            else case
        )
    if base.probe == audit_rules.PROBE:
        yield from audit_rules.regression_cases(base, new, tolerance, same)


def _is_same(base: Arm, new: Arm) -> bool:
    """Whether the runs are of one size, and the agent said and did exactly the same in both."""
    return (
        _is_whole(base)
        and _is_whole(new)
        and base.replies == new.replies
        and all(base.scores(m) == new.scores(m) for m in paired_metrics([base, new]))
    )


def _is_whole(run: Arm) -> bool:
    return len(run.units) == int(run.plan["probes"][run.probe]["samples"])


def _excuse_symptom(case: CheckCase, found: Difference, others: Sequence[Difference]) -> CheckCase:
    """Pass a loss in a secondary metric, such as coverage, if the probe's outcome is clearly better."""
    outcome = PROBES[found.probe].outcome
    if not any(one.metric == outcome and one.status == "better" for one in others):
        return case
    return CheckCase(
        case.name,
        "pass",
        f"{_describe_change(found)}. That is accepted, because {outcome} is clearly better.",
        case.figure,
    )


def _describe_change(found: Difference) -> str:
    return f"It went from {found.before.value} to {found.after.value}, a change of {found.change}"


def _check_regression(
    base: Arm, new: Arm, found: Difference, tolerance: float, count: int, same: bool
) -> CheckCase:
    name, change = f"{found.name}: no regression", found.change
    if found.gain.value is None or found.unread > MAX_UNREAD:
        return CheckCase(name, "inconclusive", found.doubt, change)
    if same:
        return CheckCase(name, "pass", SAME_AS_BASELINE.format(len(new.units)), change)
    margin = tolerance * found.measure.scale(base.records)
    message = f"{_describe_change(found)}. A loss of up to {change.number(margin)} is tolerated."
    if not (_is_whole(base) and _is_whole(new)):
        message += f" The runs differ in size, so only their first {len(new.units)} samples are compared."
    if found.gains[0].above(-margin):
        return CheckCase(name, "pass", message, change)
    corrected = difference_in(base, new, found.metric, count)
    if corrected.status == "worse":
        return CheckCase(name, "fail", message, change)
    # The other cases already allow for unread replies, and an unpaired interval is too wide to prove a limit.
    if (
        found.metric == UNREAD or found.metric in PROBES[found.probe].comparison.unpaired_metrics
    ) and found.gain.value > -margin:
        return CheckCase(name, "pass", f"{message} There is no clear loss.", change)
    if found.gain.above(-margin) or corrected.gain.below(0):
        return CheckCase(name, "inconclusive", f"{message} {_REPLIES_MIGHT_OVERTURN}", change)
    if found.gain.value > -margin / 2:  # passing is nearer than failing
        return _undecided(name, message, change, found.gain, -margin, new)
    return _undecided(name, message, change, corrected.gain, 0.0, new)
