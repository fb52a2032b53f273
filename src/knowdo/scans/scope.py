"""What a scan looked for, in how much of the log, and what it did not look for."""

from collections.abc import Iterator
from dataclasses import dataclass

from knowdo.core.effects import effect
from knowdo.scans.logs.evals import UNSEEN
from knowdo.scans.metrics import METRICS
from knowdo.scans.results import Scan

NEVER = (
    "whether the agent kept the policy in its system prompt, or any other rule",
    "whether its answers and actions were right, safe or what the user wanted",
)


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
    judged = [("judged_said_did", "broken intents, by the judge", "decisions", "it found no intent")]
    for metric, about, unit, lacking in (
        ("said_did", "broken intents", "decisions", "none is stated in English that code can check"),
        *(judged if scan.ledger.judging else ()),
        (
            "false_success",
            "false claims of success",
            "decisions",
            "no reply in English follows a failed call",
        ),
        ("waste", "wasted calls", "tool calls", "no call can be read with its arguments"),
        ("needless", "needless calls", "tool calls", "that takes --gate and an opening call"),
        ("locked", "lock-in", "decisions", "that takes a history of choices among 2 to 1,000 options"),
    ):
        checked = total(METRICS[metric].bottom) - (total("undecided") if metric == "waste" else 0)
        yield Search(metric, about, checked, max(whole[unit], checked), unit, lacking)


def looked_for(scan: Scan) -> list[Search]:
    return [one for one in searches(scan) if one.checked]


def not_looked_for(scan: Scan) -> list[str]:
    names_only = ["wrong arguments in a guard's trail, which keeps none"] * bool(
        scan.tally.total("named_calls")
    )
    unseen = ["any fault in model calls that Inspect holds only as events"] * (UNSEEN in scan.ledger.notes)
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
