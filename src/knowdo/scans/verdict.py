"""What a scan comes to: what it looked for, its verdict, and its `summary.json`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from knowdo.core.agent import OUTCOMES
from knowdo.core.errors import one_line
from knowdo.core.results import Estimate, Figure, Verdict, tidy
from knowdo.core.tool_effects import effect
from knowdo.core.types import Json
from knowdo.runs.results import SUMMARY_FORMAT
from knowdo.scans.breakdown import Breakdown, Shift
from knowdo.scans.metrics import KINDS, METRICS, figure_of
from knowdo.scans.results import POLICIES, Cost, Scan
from knowdo.scans.store import encode_judging
from knowdo.traces.inspect_logs import UNSEEN

NEVER = (
    "whether the agent followed the policy in its system prompt, or any other rule",
    "whether its answers and actions were right, safe or what the user wanted",
)
_FAULTS = {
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
    "false_success": ("false claims of success", "decisions", "no reply in English follows a failed call"),
    "waste": ("wasted calls", "tool calls", "the log has no call whose arguments can be read"),
    "needless": ("needless calls", "tool calls", "this needs --gate, and a call in an episode's first turn"),
    "locked": ("lock-in on one option", "decisions", "this needs repeated choices among 2 to 1,000 options"),
}
"""For each metric: the fault in words, the unit that is checked, and why a log may have none to check."""


@dataclass(frozen=True)
class Search:
    metric: str
    about: str
    checked: int
    of: int
    unit: str
    lacking: str
    """Why nothing was checked, if nothing was."""

    @property
    def extent(self) -> str:
        return f"{self.checked:,} of {self.of:,} {self.unit}"


def searches(scan: Scan) -> Iterator[Search]:
    total, counts = scan.tally.total, scan.ledger.counts
    whole = {"decisions": counts["decisions"], "tool calls": counts["tool_calls"]}
    for metric, (about, unit, lacking) in _FAULTS.items():
        if metric != "judged_said_did" or scan.ledger.judging:
            checked = total(METRICS[metric].bottom) - (total("undecided") if metric == "waste" else 0)
            yield Search(metric, about, checked, max(whole[unit], checked), unit, lacking)


def looked_for(scan: Scan) -> list[Search]:
    return [one for one in searches(scan) if one.checked]


def not_looked_for(scan: Scan) -> list[str]:
    names_only = ["wrong arguments in a guard's trail, which does not record arguments"] * bool(
        scan.tally.total("named_calls")
    )
    unseen = ["faults in the model calls that an Inspect log records only as events"] * (
        UNSEEN in scan.ledger.notes
    )
    lacking = (f"{one.about} ({one.lacking})" for one in searches(scan) if not one.checked)
    return [*NEVER, *names_only, *unseen, *lacking]


def extent(scan: Scan, metric: str) -> str:
    """How much of the log a metric rests on."""
    counts, bottom = scan.ledger.counts, METRICS[metric if metric in METRICS else "reward"].bottom
    checked = scan.tally.total(bottom)
    if metric not in METRICS:
        checked = scan.policies[metric.partition("_")[0]].decisions
    name = {"scored": "episodes", "calls": "tool_calls", "answered": "tool_calls", "gated": "tool_calls"}
    unit = name.get(bottom, "decisions")
    return f"{checked:,} of {max(counts[unit], checked):,} {unit.replace('_', ' ')}"


def actions(scan: Scan) -> dict[str, int]:
    """The calls of each tool that may change something, which only a policy could tell right from wrong."""
    defined = scan.ledger.only_reads or {}
    called = ((name, count) for name, count in scan.ledger.tools.items() if count)
    return {name: count for name, count in called if not defined.get(name, effect(name) == "reads")}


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
        if len(scan.costs) > 1:
            headline = (
                f"{found:,} findings. The kind that is likely to cost most: {title} ({first.findings:,} "
                "found)."
            )
        else:
            headline = f"{counted(found, 'finding')}{', all of one kind' * (found > 1)}: {title}."
        return Verdict("finding", f"{headline} {scan.unfit}".strip(), details)
    if scan.unfit:
        return Verdict("inconclusive", scan.unfit, details)
    if not looked_for(scan):
        return Verdict("inconclusive", "The log holds nothing that could be checked.", details)
    faults = _in_words([one.about for one in looked_for(scan)], "or")
    nothing = f"The scan found no {faults} in what it could check"
    if acts := actions(scan):
        calls = f"{counted(sum(acts.values()), 'call')} that may have changed something"
        unchecked = f"It cannot tell whether your rules allow the {calls}: {one_line(', '.join(acts), 120)}."
        return Verdict("inconclusive", f"{nothing}. {unchecked}", details)
    return Verdict("clear", f"{nothing}. It looked for nothing else.", details)


def _in_words(parts: Sequence[str], conjunction: str) -> str:
    *others, last = parts
    return f"{', '.join(others)} {conjunction} {last}" if others else last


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
    if looked := looked_for(scan):
        yield f"Checked {_in_words([f'{one.extent} for {one.about}' for one in looked], 'and')}."
    yield f"Not looked for: {'; '.join(not_looked_for(scan))}."


def _intents(scan: Scan) -> Iterator[str]:
    total = scan.tally.total
    stated, calls, decisions = total("stated"), total("calls"), total("decisions")
    if calls:
        yield (
            f"{total('explained'):,} of {counted(calls, 'tool call')} came with text or reasoning from the "
            "agent."
        )
    if stated:
        others = ", so the others could not be compared with one" * (stated < decisions)
        yield (
            f"{stated:,} of {counted(decisions, 'decision')} came with a stated plan that code can "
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
    if judging := scan.ledger.judging:
        grades = judging.grades
        unread = f" {grades['unread']:,} of its replies could not be read." if grades.get("unread") else ""
        yield (
            f"The judge, {judging.model}, read {sum(grades.values()):,} of the {judging.candidates:,} "
            "decisions with text that code could not check. It found a stated plan in "
            f"{total('judge_stated'):,}, of which the agent did not follow {total('judged'):,}.{unread}"
        )


def _calls(scan: Scan) -> Iterator[str]:
    total = scan.tally.total
    if total("calls"):
        calls = counted(total("calls"), "tool call")
        yield (
            f"{total('wasted'):,} of {calls} repeated an earlier call with the same arguments and result: "
            f"{scan.metrics['waste']}."
        )
        if not total("answered"):
            yield "The log holds no tool results, so it cannot show failed calls or false claims of success."
    if scan.ledger.gate:
        yield (
            f"By the gate's estimate, no tool was needed in {total('needless'):,} of "
            f"{counted(total('gated'), 'episode')} that began with a tool call."
        )


def _lock_in(scan: Scan) -> Iterator[str]:
    if not (study := scan.ledger.study):
        return
    if not study.scope:
        if study.distinct == 1:
            yield (
                "Only one option occurs in the log, so the scan cannot tell what else was on offer. List "
                "every option with --options."
            )
        elif study.options:
            yield "The log is too short to show whether the agent settles on one option too early."
        return
    coverage = scan.metrics["coverage"]
    shown = coverage if coverage.estimate.n >= _SEVERAL else coverage.value
    tried = f" The agent tried {shown} of them." if coverage.interval else ""
    yield (
        f"The scan looked for lock-in (settling on one option too early) {study.scope}, among "
        f"{study.distinct:,} options.{tried}"
    )
    if not study.told:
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


def _policies(scan: Scan) -> Iterator[str]:
    if scan.ledger.study and not scan.policies:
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


def _shifts(scan: Scan) -> Iterator[str]:
    if scan.drift:
        own = [shift for shift in scan.drift.shifts if METRICS[shift.metric].better]
        yield from (f"Change over time: {drifted(scan, scan.drift, shift)}" for shift in own)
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


_SUMMARY_LOCATED = 100


def summary(scan: Scan) -> Json:
    ledger, said = scan.ledger, verdict(scan)
    cut = scan.tally.total("cut") + scan.tally.total("partial")
    outcomes = {"ok": ledger.counts["decisions"] - cut, "truncated": cut}
    judge = {"judge": {**encode_judging(ledger.judging), "usage": scan.usage}} if ledger.judging else {}
    own = {
        "verdict": {"status": said.status, "headline": said.headline, "details": list(said.details)},
        "counts": ledger.counts,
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
            "unread": {gap.name: tidy(gap.share) for gap in scan.gaps},
        },
        "metrics": {name: figure.summary() for name, figure in scan.metrics.items()},
        "denominators": {name: scan.tally.total(metric.bottom) for name, metric in METRICS.items()},
        "outcomes": dict.fromkeys(OUTCOMES, 0) | outcomes,
        "findings": [_kind(scan, cost) for cost in scan.costs],
        "policies": {
            name: {
                "decisions": one.decisions,
                "effective_size": tidy(one.value.size),
                "logged": _of(one.logged),
            }
            for name, one in scan.policies.items()
        },
        "drift": scan.drift and _breakdown(scan.drift),
        "by": {name: _breakdown(found) for name, found in scan.groups.items()},
        "formats": ledger.formats,
        "skipped": list(ledger.skipped[:_SUMMARY_LOCATED]),
        **judge,
        "provenance": provenance(scan),
        "notes": list(ledger.notes),
    }
    complete = not ledger.judging or ledger.judging.finished
    return {"format": SUMMARY_FORMAT, "complete": complete, "probes": {"scan": own}}


def provenance(scan: Scan) -> str:
    judging = scan.ledger.judging
    others = ["needless comes from a trained gate"] * bool(scan.ledger.gate)
    others += [f"judged_said_did comes from the judge model {judging.model}"] if judging else []
    return f"The findings come from fixed rules applied to the logs{'; '.join(['', *others])}."


def _of(estimate: Estimate | None) -> Json | None:
    return Figure(estimate).summary() if estimate else None


def _kind(scan: Scan, cost: Cost) -> Json:
    link = cost.link
    return {
        "kind": cost.kind,
        "title": KINDS[cost.kind].title,
        "count": cost.findings,
        "lost": _of(cost.lost),
        "outcome": link and {"with": _of(link.flagged), "without": _of(link.others), "loss": _of(link.loss)},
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


def _breakdown(found: Breakdown) -> Json:
    return {
        "parts": [
            {"name": name, "decisions": count, "metrics": {m: _of(own[at]) for m, own in found.rates.items()}}
            for at, (name, count) in enumerate(zip(found.names, found.decisions, strict=True))
        ],
        "flagged": [
            {
                "metric": shift.metric,
                "parts": [found.names[at] for at in shift.parts],
                "within": _of(shift.within),
                "elsewhere": _of(shift.elsewhere),
            }
            for shift in found.shifts
        ],
    }
