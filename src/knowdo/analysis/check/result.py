"""The result of `check`: its cases, and the rules of a policy that did badly."""

from dataclasses import asdict, dataclass

from knowdo.core.results import Figure
from knowdo.core.types import Json
from knowdo.runs.stopping import CheckStatus

FORMAT = 1
TOLERANCE = 0.1
"""The default size of a loss that `--baseline` tolerates, as a share of the metric's scale."""
SAME_AS_BASELINE = "In all {} samples the agent acted exactly as in the baseline."
AGAINST_LIMIT: dict[CheckStatus, str] = {
    "pass": "The whole 95% interval satisfies the requirement.",
    "fail": "The whole 95% interval violates the requirement.",
    "inconclusive": "The 95% interval includes the limit.",
}


@dataclass(frozen=True)
class CheckCase:
    """The result of one check, such as one `--require` or one metric against the baseline."""

    name: str
    status: CheckStatus
    message: str
    figure: Figure | None = None
    more_samples: int | None = None
    """About how many more samples would decide it, if the figure stayed where it is."""
    rule: str = ""
    """The id of the policy's rule that it is about, if it is about one."""
    group: str = ""
    """The name of the same check for all rules, if it is made for each."""

    def summary(self) -> Json:
        """Its entry in the JSON output."""
        return {
            "name": self.name,
            "status": self.status,
            "message": self.message,
            "figure": self.figure and self.figure.summary(),
            "more_samples": self.more_samples,
            **({"rule": self.rule} if self.rule else {}),
        }


@dataclass(frozen=True)
class RuleFault:
    """A rule that did worse than in the baseline, or that was broken where a requirement is not met."""

    rule: str
    text: str
    metric: str
    before: str
    """Such as "2 of 20 samples". It is empty if the rule is not listed for a change."""
    now: str
    example: str


@dataclass(frozen=True)
class CheckResult:
    """The results of all the checks of one run."""

    cases: tuple[CheckCase, ...]
    faults: tuple[RuleFault, ...] = ()

    @property
    def status(self) -> CheckStatus:
        """The overall result. Every case must pass, so a pass needs no correction for their number."""
        statuses = {case.status for case in self.cases}
        return "fail" if "fail" in statuses else "pass" if statuses == {"pass"} else "inconclusive"

    def summary(self) -> Json:
        """The JSON output."""
        checks = [case.summary() for case in self.cases]
        faults = {"rules": [*map(asdict, self.faults)]} if self.faults else {}
        return {"format": FORMAT, "status": self.status, "checks": checks, **faults}
