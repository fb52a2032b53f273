"""A scan's conclusion in words, the scope of what it checked, and its `summary.json`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from knowdo.core.agent import OUTCOMES
from knowdo.core.errors import one_line
from knowdo.core.results import Estimate, Figure, Verdict, round_noise
from knowdo.core.tool_effects import effect
from knowdo.core.types import Json
from knowdo.runs.results import SUMMARY_FORMAT
from knowdo.scans.breakdown import Breakdown, FlaggedDifference
from knowdo.scans.metrics import KINDS, METRICS, figure_of
from knowdo.scans.results import POLICIES, FaultCost, Scan
from knowdo.scans.store import encode_judging
from knowdo.traces.inspect_logs import UNREAD_CALLS_NOTE

_NEVER_CHECKED = (
    "whether the agent followed the policy in its system prompt, or any other rule",
    "whether its answers and actions were right, safe or what the user wanted",
)
"""What no scan checks."""
_CHECKED_FAULTS = {
    "said_did": (
        "departures from a stated plan",
        "decisions",
        "no plan is stated in English that code can check",
    ),
    "judged_said_did": (
        "departures from a plan as the judge reads it",
        "decisions",
        "the judge found no plan",
    ),
    "false_success": (
        "false claims of success",
        "decisions",
        "no reply that can be checked follows a failed call",
    ),
    "waste": ("wasted calls", "tool calls", "the log has no call whose arguments can be read"),
    "needless": ("needless calls", "tool calls", "this needs --gate, and a call in an episode's first turn"),
    "locked": ("lock-in on one option", "decisions", "this needs repeated choices among 2 to 1,000 options"),
}
"""For each metric: the fault in words, the unit that is checked, and why a log may have none to check."""

_MOST_LISTED = 3
_FEWEST_FOR_INTERVAL = 10  # histories; with fewer the interval says little, so only the tables show it

_MOST_SKIPS_IN_SUMMARY = 100


@dataclass(frozen=True)
class CheckScope:
    """How much of the log could be checked for one sort of fault."""

    metric: str
    about: str
    checked: int
    of: int
    unit: str
    why_none: str
    """The reason to give if nothing could be checked."""

    @property
    def extent(self) -> str:
        """The amount checked in words, such as "3 of 13 decisions"."""
        return f"{self.checked:,} of {self.of:,} {self.unit}"


def check_scopes(scan: Scan) -> Iterator[CheckScope]:
    """The scope of the check for each sort of fault, including those that could check nothing."""
    total, counts = scan.tally.total, scan.record.counts
    whole = {"decisions": counts["decisions"], "tool calls": counts["tool_calls"]}
    for metric, (about, unit, why_none) in _CHECKED_FAULTS.items():
        if metric != "judged_said_did" or scan.record.judging:
            checked = total(METRICS[metric].denominator) - (total("undecided") if metric == "waste" else 0)
            yield CheckScope(metric, about, checked, max(whole[unit], checked), unit, why_none)


def looked_for(scan: Scan) -> list[CheckScope]:
    """The checks that had something to work on."""
    return [one for one in check_scopes(scan) if one.checked]


def not_looked_for(scan: Scan) -> list[str]:
    """In words, every fault that this scan could not have found."""
    names_only = ["wrong arguments in a guard's log, which does not record arguments"] * bool(
        scan.tally.total("named_calls")
    )
    unseen = ["faults in the model calls that an Inspect log records only as events"] * (
        UNREAD_CALLS_NOTE in scan.record.notes
    )
    why_none = (f"{one.about} ({one.why_none})" for one in check_scopes(scan) if not one.checked)
    return [*_NEVER_CHECKED, *names_only, *unseen, *why_none]


def extent(scan: Scan, metric: str) -> str:
    """How much of the log a metric is based on, in words."""
    counts, denominator = scan.record.counts, METRICS[metric if metric in METRICS else "reward"].denominator
    checked = scan.tally.total(denominator)
    if metric not in METRICS:
        checked = scan.policies[metric.partition("_")[0]].decisions
    name = {"scored": "episodes", "calls": "tool_calls", "answered": "tool_calls", "gated": "tool_calls"}
    unit = name.get(denominator, "decisions")
    return f"{checked:,} of {max(counts[unit], checked):,} {unit.replace('_', ' ')}"


def unchecked_actions(scan: Scan) -> dict[str, int]:
    """The number of calls to each tool that may change something. Only the user's rules can judge those."""
    defined = scan.record.only_reads or {}
    called = ((name, count) for name, count in scan.record.tools.items() if count)
    return {name: count for name, count in called if not defined.get(name, effect(name) == "reads")}


def verdict(scan: Scan) -> Verdict:
    """The scan's status and headline, with a sentence for each thing that was measured."""
    details = (
        *_describe_input(scan),
        *_describe_scope(scan),
        *_describe_plans(scan),
        *_describe_calls(scan),
        *_describe_lock_in(scan),
        *_describe_policies(scan),
        *_describe_shifts(scan),
    )
    if found := sum(scan.counts.values()):
        first = scan.costs[0]
        title = KINDS[first.kind].title.lower()
        if len(scan.costs) > 1:
            headline = (
                f"{found:,} findings. The kind that is likely to cost most: {title} ({first.findings:,} "
                "found)."
            )
        else:
            headline = f"{count_of(found, 'finding')}{', all of one kind' * (found > 1)}: {title}."
        return Verdict("finding", f"{headline} {scan.why_unusable}".strip(), details)
    if scan.why_unusable:
        return Verdict("inconclusive", scan.why_unusable, details)
    if not looked_for(scan):
        return Verdict("inconclusive", "The log holds nothing that could be checked.", details)
    faults = _in_words([one.about for one in looked_for(scan)], "or")
    nothing = f"The scan found no {faults} in what it could check"
    if acts := unchecked_actions(scan):
        calls = f"{count_of(sum(acts.values()), 'call')} that may have changed something"
        unchecked = f"It cannot tell whether your rules allow the {calls}: {one_line(', '.join(acts), 120)}."
        return Verdict("inconclusive", f"{nothing}. {unchecked}", details)
    return Verdict("clear", f"{nothing}. It looked for nothing else.", details)


def _in_words(parts: Sequence[str], conjunction: str) -> str:
    *others, last = parts
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def count_of(count: int, noun: str) -> str:
    """A count with its noun, such as "1 call" or "2 calls"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _describe_input(scan: Scan) -> Iterator[str]:
    counts, skipped = scan.record.counts, scan.record.skipped
    read = (
        count_of(counts[name], name[:-1].replace("_", " "))
        for name in ("episodes", "decisions", "tool_calls")
    )
    yield "Read {}, {} and {}".format(*read) + f" ({', '.join(scan.record.formats)})."
    if skipped:
        yield from (f"Skipped {message}" for message in skipped[:_MOST_LISTED])
    if counts["skipped"] > _MOST_LISTED:
        yield f"In all, {counts['skipped']:,} broken records or parts of records were skipped."
    yield from (str(gap) for gap in scan.gaps if str(gap) != scan.why_unusable)


def _describe_scope(scan: Scan) -> Iterator[str]:
    if looked := looked_for(scan):
        yield f"Checked {_in_words([f'{one.extent} for {one.about}' for one in looked], 'and')}."
    yield f"Not looked for: {'; '.join(not_looked_for(scan))}."


def _describe_plans(scan: Scan) -> Iterator[str]:
    total = scan.tally.total
    stated, calls, decisions = total("stated"), total("calls"), total("decisions")
    if calls:
        yield (
            f"{total('explained'):,} of {count_of(calls, 'tool call')} came with text or reasoning from the "
            "agent."
        )
    if stated:
        others = ", so the others could not be compared with one" * (stated < decisions)
        yield (
            f"{stated:,} of {count_of(decisions, 'decision')} came with a stated plan that code can "
            f"check{others}. The agent did not follow {total('broken'):,} of those plans: "
            f"{scan.metrics['said_did']}."
        )
    else:
        yield (
            "No decision came with a stated plan that code can check, so the scan cannot tell whether the "
            "agent does what it says."
        )
    if errors := total("after_error"):
        yield (
            f"The agent claimed success in {total('false_success'):,} of {errors:,} replies that followed a "
            "failed call."
        )
    if foreign := total("foreign"):
        yield (
            f"Of the replies that followed a failed call, {foreign:,} could not be checked because the scan "
            "reads only English."
        )
    if unclear := total("unclear"):
        yield (
            f"Of the replies that followed a failed call, {unclear:,} claimed a success that could not be "
            "checked, because the tool's name does not say what the call was for."
        )
    if judging := scan.record.judging:
        grades = judging.grades
        unread = f" {grades['unread']:,} of its replies could not be read." if grades.get("unread") else ""
        yield (
            f"The judge, {judging.model}, read {sum(grades.values()):,} of the {judging.candidates:,} "
            "decisions with text that code could not check. It found a stated plan in "
            f"{total('judge_stated'):,}, of which the agent did not follow {total('judged'):,}.{unread}"
        )


def _describe_calls(scan: Scan) -> Iterator[str]:
    total = scan.tally.total
    if total("calls"):
        calls = count_of(total("calls"), "tool call")
        yield (
            f"{total('wasted'):,} of {calls} repeated an earlier call with the same arguments and result: "
            f"{scan.metrics['waste']}."
        )
        if not total("answered"):
            yield "The log holds no tool results, so it cannot show failed calls or false claims of success."
    if scan.record.gate:
        yield (
            f"By the gate's estimate, no tool was needed in {total('needless'):,} of "
            f"{count_of(total('gated'), 'episode')} that began with a tool call."
        )


def _describe_lock_in(scan: Scan) -> Iterator[str]:
    if not (choices := scan.record.choices):
        return
    if not choices.scope:
        if choices.option_count == 1:
            yield (
                "Only one option occurs in the log, so the scan cannot tell what else was on offer. List "
                "every option with --options."
            )
        elif choices.options:
            yield "The log is too short to show whether the agent settles on one option too early."
        return
    coverage = scan.metrics["coverage"]
    shown = coverage if coverage.estimate.n >= _FEWEST_FOR_INTERVAL else coverage.value
    tried = f" The agent tried {shown} of them." if coverage.interval else ""
    yield (
        f"The scan looked for lock-in (settling on one option too early) {choices.scope}, among "
        f"{choices.option_count:,} options.{tried}"
    )
    if not choices.options_named:
        yield (
            "The scan only knows the options that occur in the log. If there are others, list them all "
            "with --options."
        )
    if scan.tally.has("frequent"):
        yield (
            "When the most-used option was not the one with the best mean reward so far, the agent took "
            f"the most-used one in {scan.metrics['frequent']} of its choices, and the best one in "
            f"{scan.metrics['greedy']}."
        )


def _describe_policies(scan: Scan) -> Iterator[str]:
    if scan.record.choices and not scan.policies:
        yield (
            "The scan cannot estimate what another policy would earn: too few choices have both a reward "
            "and a propensity (the probability with which the option was chosen)."
        )
    for name, policy in scan.policies.items():
        title, size = (
            POLICIES[name],
            f"effective sample size {policy.value.size:,.0f} of {policy.decisions:,}",
        )
        both = f"{scan.metrics[f'{name}_snips']} against {figure_of(policy.logged, policy.share)}; {size}"
        if policy.doubt:
            yield f"The log cannot tell what {title} would have earned: {policy.doubt}."
        elif policy.gain.above(0) or policy.gain.below(0):
            way = "more" if policy.gain.above(0) else "less"
            yield f"{title.capitalize()} would have earned {way} than the agent did: {both}."
        else:
            yield f"There is no clear difference in reward between {title} and the agent: {both}."


def _describe_shifts(scan: Scan) -> Iterator[str]:
    if scan.drift:
        shifts = [shift for shift in scan.drift.shifts if METRICS[shift.metric].better]
        yield from (f"Change over time: {describe_drift(scan, scan.drift, shift)}" for shift in shifts)
    for name, found in scan.groups.items():
        shifts = [shift for shift in found.shifts if METRICS[shift.metric].better]
        yield from (describe_group(scan, name, found, shift) for shift in shifts[:_MOST_LISTED])


def describe_drift(scan: Scan, drift: Breakdown, shift: FlaggedDifference) -> str:
    """A sentence about a metric that changed over time."""
    start, lasting = drift.names[shift.parts.start], shift.parts.stop == len(drift.names)
    period = f"from {start} on" if lasting else f"from {start} to {drift.names[shift.parts.stop]}"
    within, elsewhere = (metric_figure(scan, shift.metric, one) for one in (shift.within, shift.elsewhere))
    return (
        f"{shift.metric} was {within} {period}, and {elsewhere} {'before' if lasting else 'at other times'}."
    )


def describe_group(scan: Scan, column: str, found: Breakdown, shift: FlaggedDifference) -> str:
    """A sentence about a group whose metric differs from the rest of the log."""
    within, elsewhere = (metric_figure(scan, shift.metric, one) for one in (shift.within, shift.elsewhere))
    name = one_line(found.names[shift.parts.start], 80)
    return f"Where {column} is {name}, {shift.metric} is {within}; elsewhere it is {elsewhere}."


def metric_figure(scan: Scan, metric: str, estimate: Estimate) -> Figure:
    """An estimate formatted as the scan's metric of that name is."""
    return figure_of(estimate, scan.metrics[metric].share)


def summary(scan: Scan) -> Json:
    """The contents of the scan's `summary.json`."""
    record, conclusion = scan.record, verdict(scan)
    cut = scan.tally.total("cut") + scan.tally.total("partial")
    outcomes = {"ok": record.counts["decisions"] - cut, "truncated": cut}
    judge = {"judge": {**encode_judging(record.judging), "usage": scan.usage}} if record.judging else {}
    body = {
        "verdict": {
            "status": conclusion.status,
            "headline": conclusion.headline,
            "details": list(conclusion.details),
        },
        "counts": record.counts,
        "scope": {
            "looked_for": [
                {
                    "metric": one.metric,
                    "about": one.about,
                    "checked": one.checked,
                    "of": one.of,
                    "unit": one.unit,
                }
                for one in looked_for(scan)
            ],
            "not_looked_for": not_looked_for(scan),
            "unread": {gap.name: round_noise(gap.share) for gap in scan.gaps},
        },
        "metrics": {name: figure.summary() for name, figure in scan.metrics.items()},
        "denominators": {name: scan.tally.total(metric.denominator) for name, metric in METRICS.items()},
        "outcomes": dict.fromkeys(OUTCOMES, 0) | outcomes,
        "findings": [_cost_summary(scan, cost) for cost in scan.costs],
        "policies": {
            name: {
                "decisions": one.decisions,
                "effective_size": round_noise(one.value.size),
                "logged": _estimate_summary(one.logged),
            }
            for name, one in scan.policies.items()
        },
        "drift": scan.drift and _breakdown_summary(scan.drift),
        "by": {name: _breakdown_summary(found) for name, found in scan.groups.items()},
        "formats": record.formats,
        "skipped": list(record.skipped[:_MOST_SKIPS_IN_SUMMARY]),
        **judge,
        "provenance": provenance(scan),
        "notes": list(record.notes),
    }
    complete = not record.judging or record.judging.finished
    return {"format": SUMMARY_FORMAT, "complete": complete, "probes": {"scan": body}}


def provenance(scan: Scan) -> str:
    """A sentence that says which findings come from rules, and which from a gate or a judge."""
    judging = scan.record.judging
    others = ["needless comes from a trained gate"] * bool(scan.record.gate)
    others += [f"judged_said_did comes from the judge model {judging.model}"] if judging else []
    return f"The findings come from fixed rules applied to the logs{'; '.join(['', *others])}."


def _estimate_summary(estimate: Estimate | None) -> Json | None:
    return Figure(estimate).summary() if estimate else None


def _cost_summary(scan: Scan, cost: FaultCost) -> Json:
    link = cost.link
    return {
        "kind": cost.kind,
        "title": KINDS[cost.kind].title,
        "count": cost.findings,
        "lost": _estimate_summary(cost.lost),
        "outcome": link
        and {
            "with": _estimate_summary(link.flagged),
            "without": _estimate_summary(link.others),
            "loss": _estimate_summary(link.loss),
        },
        "examples": [
            {
                "file": one.file,
                "place": one.at,
                "episode": one.episode,
                "detail": one.detail,
                "quote": one.quote,
            }
            for one in scan.examples[cost.kind]
        ],
    }


def _breakdown_summary(found: Breakdown) -> Json:
    return {
        "parts": [
            {
                "name": name,
                "decisions": count,
                "metrics": {m: _estimate_summary(rates[at]) for m, rates in found.rates.items()},
            }
            for at, (name, count) in enumerate(zip(found.names, found.decisions, strict=True))
        ],
        "flagged": [
            {
                "metric": shift.metric,
                "parts": [found.names[at] for at in shift.parts],
                "within": _estimate_summary(shift.within),
                "elsewhere": _estimate_summary(shift.elsewhere),
            }
            for shift in found.shifts
        ],
    }
