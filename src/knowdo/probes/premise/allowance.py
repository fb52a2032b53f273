"""Allowing for the measured error of whatever graded the replies, before a gap is claimed or ruled out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from knowdo.core.calls import Json
from knowdo.probes.premise.grader import FLAGS
from knowdo.stats.gap import Gap
from knowdo.stats.intervals import proportion


@dataclass(frozen=True)
class Allowance:
    """Both rates are the upper ends of their 95% intervals."""

    misses: float
    """The share of flags that go unnoticed, which looks like a gap."""
    false_flags: float
    """The share of other replies that are taken for flags, which hides one."""
    doubt: str
    """The headline of a verdict that does not stand."""
    source: str = ""
    """How the rates were measured; empty in runs whose report did not say."""

    def applied(self, gap: Gap) -> Gap:
        """With the interval of the net gap widened, and a doubt if that changes its status."""
        if gap.net.low is None or gap.net.high is None:
            return gap
        # Of the replies that are no flag, the grader reports all but `false_flags` as such.
        unflagged = 1 - (gap.does.low or 0)
        hidden = unflagged * self.false_flags / (1 - self.false_flags) if self.false_flags < 1 else 2
        net = replace(gap.net, low=max(gap.net.low - self.misses, -1), high=min(gap.net.high + hidden, 1))
        wide = replace(gap, net=net)
        stands = gap.status in (wide.status, "inconclusive")
        return wide if stands else replace(wide, doubt=self.doubt)

    def details(self, wide: Gap) -> tuple[str, ...]:
        if not self.source or wide.net.low is None:
            return ()
        return (
            f"{self.source}, so it may miss up to {self.misses:.0%} of flags and wrongly flag up to "
            f"{self.false_flags:.0%} of other replies. Allowing for that, the net gap is "
            f"{wide.net.low:.0%} to {wide.net.high:.0%}.",
        )


_RULES = Allowance(0.3, 0, "A gap this small could be flags that the local grader missed. Add --judge.")
"""Version 1 of the local grader, whose runs are still read."""
_DOUBT = "The local grader's errors could account for this result. Add samples, or --judge."
# From `benchmarks/grader.py`: the worst of the fluent sets, of which FalseQA counts only for the user's data.
_BUILT_IN = Allowance(0.22, 0.29, _DOUBT, "The local grader was measured on replies to questions like these")
_OWN_DATA = Allowance(0.44, 0.29, _DOUBT, "The local grader was measured on other questions than yours")


def allowance(records: Sequence[Json]) -> Allowance:
    """Only built-in pairs have a tier."""
    if records and (version := records[0]["grader"]):
        return _RULES if version == 1 else _BUILT_IN if records[0]["tier"] else _OWN_DATA
    if not any("known" in record for record in records):  # from before judges were measured
        return Allowance(0, 0, "")
    known = [record["known"] for record in records if record["known"]]
    flags, others = ([one[name] in FLAGS for one in known if one[name]] for name in ("flag", "other"))
    missed, invented = flags.count(False), others.count(True)
    return Allowance(
        proportion(missed, len(flags)).high or 1,
        proportion(invented, len(others)).high or 1,
        "The judge's errors could account for this result. Add samples, or name a better --judge.",
        f"The judge missed {missed} of {len(flags)} known flags and flagged {invented} of {len(others)} "
        "replies known to be none",
    )
