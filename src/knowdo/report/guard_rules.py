"""The rules' part of a guard's status."""

from collections import Counter

from knowdo.core.errors import one_line
from knowdo.core.results import Status, Table, Verdict
from knowdo.core.types import Json
from knowdo.guard.status.rules import RuleStatus
from knowdo.report.page import Section
from knowdo.rules.rule import VERDICTS

_COLUMNS = ("", "on violation", *(verdict.replace("_", " ") for verdict in VERDICTS))


def rules_summary(rules: RuleStatus) -> Json:
    """The counts by rule and verdict, and any reason why the file could not be reloaded."""
    counts = {rule: {name: own[name] for name in (*VERDICTS, "failed")} for rule, own in rules.counts.items()}
    return {"in_force": list(rules.in_force), "error": rules.error, "counts": counts}


def rules_section(rules: RuleStatus) -> Section:
    """The same as a section of the status page."""
    total = sum(rules.counts.values(), Counter[str]())
    checks = sum(total[verdict] for verdict in VERDICTS)
    broken, unknown = total["violation"], total["unknown"]
    headline = f"Of {checks:,} checks, {broken:,} found a violation and {unknown:,} were unknown."
    details = [f"{rules.in_shadow:,} of those were in shadow, and changed nothing."] * bool(rules.in_shadow)
    if failed := [rule for rule, own in rules.counts.items() if own["failed"]]:
        names = one_line(", ".join(failed))
        details.append(f"In {total['failed']:,}, a rule crashed, took too long or got no judgment: {names}.")
    if rules.error:
        details = [one_line(rules.error, 600), headline, *details]
        headline = "The rules file could not be reloaded, so the old rules are still in force."
    rows = tuple(
        (
            rule,
            rules.in_force.get(rule, {}).get("on_violation", "(removed)"),
            *(f"{own[one]:,}" for one in VERDICTS),
        )
        for rule, own in rules.counts.items()
    )
    caption = "Since the guard's state was created. A call that the agent repeats in a retry counts once."
    status: Status = "finding" if rules.error or failed else "does_not_know" if checks else "inconclusive"
    label = "Stale" if rules.error else "Failures" if failed else "Checking" if checks else "Waiting"
    return Section(
        "Rules",
        label,
        Verdict(status, headline, tuple(details)),
        (Table("By rule", _COLUMNS, rows, caption),),
    )
