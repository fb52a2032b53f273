"""Requirements about single rules of a policy, such as `rules.no-refund.violations<=0`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from knowdo.analysis.check.result import CheckCase
from knowdo.core.errors import InputError, unknown_name
from knowdo.runs.stopping import Requirement

_EVERY_RULE = "*"


@dataclass(frozen=True)
class RuleRequirement:
    """A requirement for one rule. The metric of `required` is without the rule's id."""

    rule: str
    required: Requirement
    group: str
    """The requirement as it was written, if that was for every rule."""

    def labelled(self, case: CheckCase) -> CheckCase:
        """The case, marked as being about this rule."""
        return replace(case, rule=self.rule, group=self.group)


def by_rule(required: Requirement, known: Collection[str]) -> list[RuleRequirement]:
    """The requirement for each rule that it names. Its path may also be written as in `summary.json`."""
    named, _, metric = required.metric.rpartition(".")
    named = named if named in known else named.removeprefix("rules.")
    if not known:
        raise InputError(f"{required.text} is about a rule, and this run has none. Give it --rules FILE.")
    if named == _EVERY_RULE:
        texts = {rule: required.text.replace(_EVERY_RULE, rule, 1) for rule in known}
        return [
            RuleRequirement(rule, replace(required, text=text, metric=metric), required.text)
            for rule, text in texts.items()
        ]
    if named not in known:
        raise unknown_name("rule among those that this run tested", named, known)
    return [RuleRequirement(named, replace(required, metric=metric), "")]


def forbids_any(required: Requirement) -> bool:
    """Whether its ceiling is zero. No interval can prove that, so it is held against the cases themselves."""
    return required.sign.startswith("<") and float(required.number) == 0


def is_asked_about(rule: str, metric: str, unmet: Sequence[CheckCase], probe: str) -> bool:
    """Whether one of the unmet requirements is about this rule, or about this metric of the whole probe."""
    return any(
        case.rule in (rule, "")
        and (required := Requirement.read(case.name)).probe == probe
        and required.metric.rpartition(".")[2] == metric
        for case in unmet
    )
