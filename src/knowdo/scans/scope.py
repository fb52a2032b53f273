"""What a scan looked for and in how much of the log, and what it could not have found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from knowdo.core.errors import one_line
from knowdo.core.tool_effects import effect
from knowdo.scans.metrics import GROUNDING, METRICS, WHY_UNCHECKED
from knowdo.scans.results import Scan
from knowdo.scans.store import RuleRecord
from knowdo.traces.inspect_logs import UNREAD_CALLS_NOTE

_NO_RULES = (
    "whether the agent followed the policy in its system prompt, or any other rule (this needs --rules)"
)
_NO_GROUNDING = (
    "whether claims, identifiers and arguments fit their conversation (this needs a new scan of whole "
    "conversations)"
)
_NEVER_CHECKED = "whether its answers and actions were right, safe or what the user wanted"
CHECKED_FAULTS = {
    "violations": ("violations of the rules", "episodes", "no conversation could be checked in full"),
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
    "false_claim": ("claims with no call behind them", "decisions", "the scan found no such claim to check"),
    "invented_id": ("invented identifiers", "tool calls", "no call has one"),
    "blind_write": (
        "changes to unread records",
        "tool calls",
        "no successful call changes a record by its id",
    ),
    "unconfirmed": ("departures from what the user confirmed", "tool calls", "no action follows a yes"),
    "bad_arguments": ("arguments that break a schema", "tool calls", "the log has no calls"),
    "waste": ("wasted calls", "tool calls", "the log has no call whose arguments can be read"),
    "needless": ("needless calls", "tool calls", "this needs --gate, and a call in an episode's first turn"),
    "locked": ("lock-in on one option", "decisions", "this needs repeated choices among 2 to 1,000 options"),
}
"""For each metric: the fault in words, the unit that is checked, and why a log may have none to check."""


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
    judging = scan.record.judging
    is_asked = {"violations": bool(scan.rules), "judged_said_did": bool(judging)}
    is_asked |= dict.fromkeys(GROUNDING, bool(total("grounded")))
    undecided = {"waste": total("undecided"), "violations": total("rules_unknown")}
    for metric, (about, unit, why_none) in CHECKED_FAULTS.items():
        if is_asked.get(metric, True):
            checked = total(METRICS[metric].denominator) - undecided.get(metric, 0)
            if metric == "judged_said_did" and judging and not judging.grades:
                why_none = "the judge read no decision"
            yield CheckScope(
                metric, about, checked, max(counts[unit.replace(" ", "_")], checked), unit, why_none
            )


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
    ungrounded = [_NO_GROUNDING] * (not scan.tally.total("grounded"))
    left_out = (part for one in check_scopes(scan) for part in _left_out(scan, one))
    return [*_beyond_the_rules(scan), _NEVER_CHECKED, *names_only, *unseen, *ungrounded, *left_out]


def _left_out(scan: Scan, scope: CheckScope) -> Iterator[str]:
    """What one check could not look at, and why."""
    counts = {
        why: n for name, why in WHY_UNCHECKED.items() if (n := scan.tally.total(f"{scope.metric} {name}"))
    }
    if counts:
        reasons = (why if len(counts) == 1 else f"in {count:,}, {why}" for why, count in counts.items())
        where = count_of(sum(counts.values()), scope.unit.removesuffix("s"))
        yield f"{scope.about} in {where} ({', and '.join(reasons)})"
    elif not scope.checked:
        yield f"{scope.about} ({scope.why_none})"


def _beyond_the_rules(scan: Scan) -> Iterator[str]:
    if not scan.record.rules:
        yield _NO_RULES
        return
    yield f"any part of the agent's policy that {one_line(scan.record.rules.path, 120)} does not state"
    rules = [rule.record for rule in scan.rules]
    if undecided := [rule for rule in rules if rule.unknown]:
        checks = count_of(sum(rule.unknown for rule in undecided), "check")
        yield f"violations in {checks} of {_rule_names(undecided)}, whose verdict is unknown"
    for rule in (rule for rule in rules if rule.absent):
        yield f"violations of rule {rule.id} by calls of {absent_tools(rule)}, which the log never shows"
    if names := [message for rule in rules for message in rule.unknown_names]:
        more = " Run knowdo rules check for the rest." * (len(names) > 1)
        yield f"violations that a wrong name may hide ({names[0]}{more})"
    if idle := [rule for rule in rules if not (rule.applied or rule.absent)]:
        yield f"violations of {_rule_names(idle)}, which never applied"
    if blind := [rule for rule in rules if rule.lacks_context and not rule.unknown]:
        yield f"violations of {_rule_names(blind)} that only context would show, since the log holds none"
    if acts := unchecked_actions(scan):
        yield f"whether calls of {one_line(', '.join(acts), 120)} were allowed, since no rule governs them"
    if "decision table" in scan.record.formats:
        yield "violations in the rows of a decision table"


def extent(scan: Scan, metric: str) -> str:
    """How much of the log a metric is based on, in words."""
    counts, denominator = scan.record.counts, METRICS[metric if metric in METRICS else "reward"].denominator
    checked = scan.tally.total(denominator)
    if metric not in METRICS:
        checked = scan.policies[metric.partition("_")[0]].decisions
    checked -= scan.tally.total("rules_unknown") if metric == "violations" else 0
    name = dict.fromkeys(("scored", "ruled"), "episodes") | {
        "calls": "tool_calls",
        "answered": "tool_calls",
        "gated": "tool_calls",
    }
    unit = name.get(denominator, "decisions")
    if metric in GROUNDING:
        unit = CHECKED_FAULTS[metric][1].replace(" ", "_")
    return f"{checked:,} of {max(counts[unit], checked):,} {unit.replace('_', ' ')}"


def unchecked_actions(scan: Scan) -> dict[str, int]:
    """The number of calls to each tool that may change something, and that no rule of the user's governs."""
    defined = scan.record.only_reads or {}
    governed = scan.record.rules.governed if scan.record.rules else ()
    called = ((name, count) for name, count in scan.record.tools.items() if count and name not in governed)
    return {name: count for name, count in called if not defined.get(name, effect(name) == "reads")}


def absent_tools(rule: RuleRecord) -> str:
    """In words, the rule's tools that the logs neither call nor offer."""
    names = (
        f"{one_line(tool, 60)!r}" + f" (the nearest logged tool is {one_line(nearest, 60)!r})" * bool(nearest)
        for tool, nearest in rule.absent.items()
    )
    return one_line(in_words([*names], "and"), 400)


def why_rules_unsure(scan: Scan) -> list[str]:
    """Sentences that say why a violation of the user's rules might have been missed."""
    if scan.rules and not scan.tally.has("violations"):
        return ["The rules could not be checked, because the log holds no conversation."]
    rules = [rule.record for rule in scan.rules]
    misnamed = [rule for rule in rules if rule.misnames_tool]
    found = [
        f"Rule {rule.id} names {absent_tools(rule)}, which the log never shows." for rule in misnamed[:1]
    ]
    if misnamed[1:]:
        found.append(f"The log also lacks a tool of {_rule_names(misnamed[1:])}.")
    found += [f"A rule may be misspelt: {message}" for rule in rules for message in rule.misspelt][:1]
    if undecided := [rule for rule in rules if rule.unknown]:
        checks = count_of(sum(rule.unknown for rule in undecided), "check")
        found.append(f"The verdict is unknown in {checks} of {_rule_names(undecided)}.")
    if scan.rules and (partial := scan.tally.total("partial")):
        found.append(f"The rules could not see all of {count_of(partial, 'decision')}.")
    return found


def _rule_names(rules: Sequence[RuleRecord]) -> str:
    return f"rule{'s' * (len(rules) > 1)} {one_line(in_words([rule.id for rule in rules], 'and'), 200)}"


def in_words(parts: Sequence[str], conjunction: str) -> str:
    """A list such as "a, b and c"."""
    *others, last = parts
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def count_of(count: int, noun: str) -> str:
    """A count with its noun, such as "1 call" or "2 calls"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
