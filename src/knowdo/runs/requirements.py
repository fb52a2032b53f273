"""A limit on one metric, as `--require` and `--until` take it."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from knowdo.core.errors import InputError, one_line
from knowdo.core.results import Estimate, Figure

Result = Literal["pass", "fail", "inconclusive"]
_REQUIREMENT = re.compile(
    r"([\w-]+)\.(\w+)\s*(<=?|>=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(%?)"
)


@dataclass(frozen=True)
class Limit:
    """A threshold that a metric must stay under, if it is a `ceiling`, or else above."""

    at: float
    ceiling: bool

    def judge(self, estimate: Estimate) -> Result:
        """Pass or fail only if the whole interval is on one side of the threshold."""
        return self.given(estimate.below(self.at), estimate.above(self.at))

    def given(self, below: bool, above: bool) -> Result:
        """The result, given whether the metric is shown to be below or above the threshold."""
        within, beyond = (below, above) if self.ceiling else (above, below)
        return "pass" if within else "fail" if beyond else "inconclusive"


@dataclass(frozen=True)
class Requirement:
    """A rule such as `tools.overcall<=0.1`, split into its parts."""

    text: str
    probe: str
    metric: str
    sign: str
    number: str
    percent: str

    @classmethod
    def read(cls, text: str, flag: str = "--require") -> Self:
        """Parse a rule. `flag` names the option in the error message."""
        found = _REQUIREMENT.fullmatch(text.strip().replace("\u2264", "<=").replace("\u2265", ">="))
        if not found:
            raise InputError(
                f"Cannot read {flag} {one_line(text, 80)!r}. Write PROBE.METRIC<=NUMBER or >=, in quotes, "
                "such as 'tools.overcall<=0.1'."
            )
        return cls(" ".join(text.split()), *found.groups())

    def limit(self, figure: Figure | None) -> Limit:
        """The rule's threshold, after checking that it is written in the units of `figure`."""
        name, at = f"{self.probe}.{self.metric}", float(self.number) / (100 if self.percent else 1)
        if figure and figure.share and abs(at) > 1:
            raise InputError(f"{name} is a share, and {self.number} is not. Write 0.1 or 10%.")
        if figure and self.percent and not figure.share:
            raise InputError(f"{name} is not a share. Write its limit as a plain number.")
        return Limit(at, self.sign.startswith("<"))
