"""A scan's conclusion, and what it measured, in words."""

from collections.abc import Iterator

from knowdo.core.errors import one_line
from knowdo.core.results import Estimate, Figure, Verdict
from knowdo.scans.breakdown import Breakdown, FlaggedDifference
from knowdo.scans.metrics import KINDS, METRICS, figure_of
from knowdo.scans.results import POLICIES, Scan, failure_rate
from knowdo.scans.scope import (
    count_of,
    in_words,
    looked_for,
    not_looked_for,
    unchecked_actions,
    why_rules_unsure,
)

_MOST_LISTED = 3
_FEWEST_FOR_INTERVAL = 10  # histories; with fewer the interval says little, so only the tables show it


def verdict(scan: Scan) -> Verdict:
    """The scan's status and headline, with a sentence for each thing that was measured."""
    details = (
        *_describe_input(scan),
        *_describe_tasks(scan),
        *_describe_rules(scan),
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
    doubts = [*_describe_unread_calls(scan), *why_rules_unsure(scan)]
    if unread := scan.tally.total("unread_call_turns"):
        doubts.append(f"What looks like a tool call could not be read in {count_of(unread, 'decision')}.")
    if not looked_for(scan):
        return Verdict(
            "inconclusive", " ".join(["The log holds nothing that could be checked.", *doubts]), details
        )
    faults = in_words([one.about for one in looked_for(scan)], "or")
    nothing = f"The scan found no {faults} in what it could check"
    if acts := unchecked_actions(scan):
        calls = f"{count_of(sum(acts.values()), 'call')} that may have changed something"
        lacks = "No rule governs" if scan.rules else "It cannot tell whether your rules allow"
        doubts.append(f"{lacks} the {calls}: {one_line(', '.join(acts), 120)}.")
    if doubts:
        return Verdict("inconclusive", f"{nothing}. {' '.join(doubts)}", details)
    return Verdict("clear", f"{nothing}. It looked for nothing else.", details)


def _describe_unread_calls(scan: Scan) -> Iterator[str]:
    if scan.record.unread_call and scan.record.accounts:
        records = count_of(scan.record.accounts["unread_calls"], "record")
        yield f"It could not read {records} that may hold a call or a reply. See {scan.record.unread_call}"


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


def _describe_tasks(scan: Scan) -> Iterator[str]:
    if tasks := scan.reliability and scan.reliability.tasks:
        k = max(k for k, chance in tasks.pass_k.items() if 2 * chance.n >= tasks.repeated)
        yield (
            f"Of {count_of(tasks.repeated, 'task')} with repeated trials, {tasks.always_fail:,} always "
            f"failed, {tasks.flaky:,} sometimes failed and {tasks.always_pass:,} always passed. The chance "
            f"that {k} trials all succeed (pass^{k}) is {figure_of(tasks.pass_k[k], True)}."
        )


def _describe_rules(scan: Scan) -> Iterator[str]:
    if not scan.tally.has("violations"):
        return
    total, rules = scan.tally.total, [rule.record for rule in scan.rules]
    broken, unknown = sum(rule.violations for rule in rules), sum(rule.unknown for rule in rules)
    yield (
        f"Of {count_of(sum(rule.applied for rule in rules), 'check')} by {count_of(len(rules), 'rule')}, "
        f"{broken:,} found a violation and {unknown:,} could not tell. The agent broke a rule in "
        f"{total('violated'):,} of {count_of(total('ruled'), 'episode')}: {scan.metrics['violations']}."
    )
    link = next((cost.link for cost in scan.costs if cost.kind == "violation"), None)
    if not link or link.others.value is None:
        return
    if link.is_binary:
        broke, others = (figure_of(failure_rate(side), True) for side in (link.flagged, link.others))
        ratio = figure_of(link.failure_ratio, False)
        likelier = f", so failure was {ratio} times as likely" * bool(ratio.interval)
        yield f"Of the episodes with a violation, {broke} failed, against {others} of the others{likelier}."
    else:
        broke, others = (figure_of(side, link.share) for side in (link.flagged, link.others))
        yield f"The mean outcome was {broke} in the episodes with a violation, and {others} in the others."


def _describe_scope(scan: Scan) -> Iterator[str]:
    if looked := looked_for(scan):
        yield f"Checked {in_words([f'{one.extent} for {one.about}' for one in looked], 'and')}."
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


def provenance(scan: Scan) -> str:
    """A sentence that says which findings come from rules, and which from a gate or a judge."""
    judging = scan.record.judging
    others = ["needless comes from a trained gate"] * bool(scan.record.gate)
    others += [f"judged_said_did comes from the judge model {judging.model}"] if judging else []
    if judging and (judged := [rule.record.id for rule in scan.rules if rule.record.is_judged]):
        others.append(f"that model also decided {one_line(in_words(judged, 'and'), 200)}")
    rules, source = scan.record.rules, ""
    if rules and rules.from_guard:
        path = one_line(rules.path, 120)
        others.insert(0, f"for {path}, a guard's log gives only the verdicts that the guard logged")
    elif rules:
        source = f" and those in {one_line(rules.path, 120)},"
    return f"The findings come from fixed rules{source} applied to the logs{'; '.join(['', *others])}."
