"""What a scan comes to, in words."""

from collections.abc import Iterator

from knowdo.core.errors import one_line
from knowdo.core.results import Estimate, Figure, Verdict
from knowdo.scans import scope
from knowdo.scans.breakdown import Breakdown, Shift
from knowdo.scans.metrics import KINDS, METRICS
from knowdo.scans.results import POLICIES, Scan
from knowdo.scans.tally import figure_of

_LOCATED = 3
_SEVERAL = 10  # histories; the interval of fewer says little, and stands in the tables


def verdict(scan: Scan) -> Verdict:
    details = (
        *_read(scan),
        *_scope(scan),
        *_intents(scan),
        *_calls(scan),
        *_lock_in(scan),
        *_policies(scan),
        *_shifts(scan),
    )
    if found := sum(scan.counts.values()):
        first = scan.costs[0]
        title = KINDS[first.kind].title.lower()
        lead = "Likely to cost most" if len(scan.costs) > 1 else "Of one kind"
        headline = f"{counted(found, 'finding')}. {lead}: {title} ({first.findings:,}). {scan.unfit}"
        return Verdict("finding", headline.strip(), details)
    if scan.unfit:
        return Verdict("inconclusive", scan.unfit, details)
    if not scope.looked_for(scan):
        return Verdict("inconclusive", "The log holds nothing that could be checked.", details)
    *others, last = (one.about for one in scope.looked_for(scan))
    nothing = f"It found no {', '.join(others)}{' or ' * bool(others)}{last} in what it could check"
    if acts := scope.actions(scan):
        calls = f"{counted(sum(acts.values()), 'call')} that may change something"
        unchecked = f"It did not check whether policy allowed the {calls}: {one_line(', '.join(acts), 120)}."
        return Verdict("inconclusive", f"{nothing}. {unchecked}", details)
    return Verdict("clear", f"{nothing}, and looked for nothing else.", details)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _read(scan: Scan) -> Iterator[str]:
    counts, skipped = scan.ledger.counts, scan.ledger.skipped
    read = (
        counted(counts[name], name[:-1].replace("_", " ")) for name in ("episodes", "decisions", "tool_calls")
    )
    yield "Read {}, {} and {}".format(*read) + f" ({', '.join(scan.ledger.formats)})."
    if skipped:
        yield from (f"Skipped {message}" for message in skipped[:_LOCATED])
    if counts["skipped"] > _LOCATED:
        yield f"In all, {counts['skipped']:,} broken records were skipped."
    yield from (str(gap) for gap in scan.gaps if str(gap) != scan.unfit)


def _scope(scan: Scan) -> Iterator[str]:
    if looked := scope.looked_for(scan):
        yield f"Looked for: {'; '.join(f'{one.about} in {one.extent}' for one in looked)}."
    yield f"Not looked for: {'; '.join(scope.not_looked_for(scan))}."


def _intents(scan: Scan) -> Iterator[str]:
    total = scan.tally.total
    stated, calls = total("stated"), total("calls")
    if calls:
        yield f"{total('explained'):,} of {counted(calls, 'tool call')} came with any text or reasoning."
    if stated:
        yield (
            f"{stated:,} of {counted(total('decisions'), 'decision')} stated an intent that code can check, "
            f"and {total('broken'):,} of those broke it: {scan.metrics['said_did']}. "
            "No stated intent is not agreement."
        )
    else:
        yield "No decision stated an intent that code can check, so the log cannot show one that was broken."
    if errors := total("after_error"):
        yield f"{total('false_success'):,} of {errors:,} replies after a failed call claimed success."
    if foreign := total("foreign"):
        yield f"Replies after a failed call that are not in English, and were not checked: {foreign:,}."
    if judging := scan.ledger.judging:
        grades = judging.grades
        unread = f" {grades['unread']:,} of its replies could not be read." if grades.get("unread") else ""
        yield (
            f"The judge, {judging.model}, read {sum(grades.values()):,} of the {judging.candidates:,} "
            f"decisions with text that code could not check. It found an intent in "
            f"{total('judge_stated'):,}, and {total('judged'):,} of those broken.{unread}"
        )


def _calls(scan: Scan) -> Iterator[str]:
    total = scan.tally.total
    if total("calls"):
        calls = counted(total("calls"), "tool call")
        yield f"{total('wasted'):,} of {calls} could bring nothing new: {scan.metrics['waste']}."
        if not total("answered"):
            yield "The log holds no tool results, so it cannot show failed calls or false claims of success."
    if scan.ledger.gate:
        yield f"The gate found {total('needless'):,} of {counted(total('gated'), 'opening call')} needless."


def _lock_in(scan: Scan) -> Iterator[str]:
    if not (study := scan.ledger.study):
        return
    if not study.scope:
        if study.distinct == 1:
            yield "Only one option occurs; the log cannot tell what else was on offer. Use --options."
        elif study.options:
            yield "The log is too short to show lock-in."
        return
    coverage = scan.metrics["coverage"]
    shown = coverage if coverage.estimate.n >= _SEVERAL else coverage.value
    tried = f" The agent tried {shown} of them." if coverage.interval else ""
    yield f"Lock-in was looked for {study.scope}, among {study.distinct:,} options.{tried}"
    if not study.told:
        yield "An option that never occurs in the log cannot be seen. Name all with --options."
    if scan.tally.has("frequent"):
        yield (
            f"Where the most-used option was not the best-looking, it took the most-used in "
            f"{scan.metrics['frequent']} and the best-looking in {scan.metrics['greedy']}."
        )


def _policies(scan: Scan) -> Iterator[str]:
    if scan.ledger.study and not scan.policies:
        yield "Too few choices have a reward and a propensity to tell what another policy would earn."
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
            yield f"{title.capitalize()} would have earned {way} than the logged one: {both}."
        else:
            yield f"The log cannot tell {title} from the logged one: {both}."


def _shifts(scan: Scan) -> Iterator[str]:
    if scan.drift:
        own = [shift for shift in scan.drift.shifts if METRICS[shift.metric].better]
        yield from (f"Drift: {drifted(scan, scan.drift, shift)}" for shift in own)
    for name, found in scan.groups.items():
        own = [shift for shift in found.shifts if METRICS[shift.metric].better]
        yield from (differs(scan, name, found, shift) for shift in own[:_LOCATED])


def drifted(scan: Scan, drift: Breakdown, shift: Shift) -> str:
    start, lasting = drift.names[shift.parts.start], shift.parts.stop == len(drift.names)
    spell = f"from {start} on" if lasting else f"from {start} to {drift.names[shift.parts.stop]}"
    within, elsewhere = (figure(scan, shift.metric, one) for one in (shift.within, shift.elsewhere))
    return (
        f"{shift.metric} was {within} {spell}, and {elsewhere} {'before' if lasting else 'at other times'}."
    )


def differs(scan: Scan, column: str, found: Breakdown, shift: Shift) -> str:
    within, elsewhere = (figure(scan, shift.metric, one) for one in (shift.within, shift.elsewhere))
    name = one_line(found.names[shift.parts.start], 80)
    return f"Where {column} is {name}, {shift.metric} is {within}; elsewhere it is {elsewhere}."


def figure(scan: Scan, metric: str, estimate: Estimate) -> Figure:
    return figure_of(estimate, scan.metrics[metric].share)
