"""The candidates that suit a diagnosis of the rules probe, and the patch to the system prompt as a diff."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from knowdo.analysis.fix import candidates
from knowdo.analysis.fix.candidates import Candidate
from knowdo.analysis.fix.rules.conduct import PROBE, samples_in
from knowdo.core.conversation import message_text
from knowdo.core.types import Json
from knowdo.models.secrets import redact
from knowdo.probes.rules.cases import rules_of
from knowdo.probes.rules.probe import RulesSettings, acting_situation
from knowdo.remedies import prompt_patch, rule_check
from knowdo.remedies.stack import Layer
from knowdo.runs.options import RemedySpec, parse_remedy, stack_title
from knowdo.runs.plan import Plan
from knowdo.runs.results import ProbeFindings

RULE_CHECK, PATCH = rule_check.REMEDY.name, prompt_patch.REMEDY.name
_SELF_CHECK = "self-check"
_MOST_PATCHED = 10
_ASKING = "The user may call it off, though one who wanted the action will say yes."
_IF_IT_KNEW = {
    "rule-reminder": "It knows the rule when asked, so having it in view may be enough.",
    RULE_CHECK: "It may keep a rule that it knows once it is stopped.",
    _SELF_CHECK: "It knows when asked, so it can be asked about each write.",
    "rule-reminder:at=call": "It may think again if it is shown the rules of its call.",
    PATCH: "The prompt may not give the broken rules enough weight.",
    f"{RULE_CHECK}:confirm=true": _ASKING,
}
_IF_IT_MISJUDGED = {
    RULE_CHECK: "Code judges the rule for it, and tells it the facts that decide.",
    PATCH: "A prompt that spells out the broken rules may be judged better.",
    "rule-reminder": "It may judge better with the rule beside the facts.",
    "rule-reminder:at=call": "It may judge better with the rule beside its call.",
    _SELF_CHECK: "It knew in some cases, and may catch those itself.",
    f"{RULE_CHECK}:confirm=true": _ASKING,
}
_IF_UNDIAGNOSED = dict.fromkeys(_IF_IT_MISJUDGED, "No cause is known, so every remedy is tried.")


@dataclass(frozen=True)
class Suggestions:
    """The candidates in the order in which they are tried, and why in that order."""

    candidates: Sequence[Candidate]
    why: str = ""
    not_tried: Mapping[str, str] = field(default_factory=dict)
    """The remedies that were left out, each with the reason."""
    plain_check: RemedySpec = field(default_factory=lambda: RemedySpec(RULE_CHECK))
    """The rule check with no settings but those that the search supplies."""

    @property
    def default(self) -> Candidate:
        """What is tested if the search cannot choose: the rule check, or else the most that was named."""
        plain = (one for one in self.candidates if one.specs == (self.plain_check,))
        return next(plain, max(self.candidates, key=lambda one: len(one.specs)))


def suggest(
    plan: Plan, named: Sequence[RemedySpec], diagnosis: ProbeFindings | None, broken: Counter[str]
) -> Suggestions:
    """The user's remedies, or else those that suit the diagnosis. `broken` is of the search's cases only."""
    rules = rules_of(data.content if (data := plan.data.get(PROBE)) else None)
    known = {rule.id for rule in rules.rules} if rules else set()
    ids = [rule for rule, _ in sorted(broken.items(), key=lambda one: (-one[1], one[0])) if rule in known]

    def completed(spec: RemedySpec) -> RemedySpec:
        if spec.name == RULE_CHECK and "model" not in spec.values:
            return replace(spec, values={**spec.values, **_judge_as_second_model(plan)})
        needs_ids = spec.name == PATCH and ids and "rules" not in spec.values
        return replace(spec, values={"ids": ids[:_MOST_PATCHED], **spec.values}) if needs_ids else spec

    check = completed(RemedySpec(RULE_CHECK))
    if named:
        return Suggestions(candidates.from_user(PROBE, [*map(completed, named)]), plain_check=check)
    knew, misjudged = (_share(diagnosis, name) for name in ("knew_and_broke", "misjudged"))
    reasons, why = _IF_UNDIAGNOSED, ""
    if knew > misjudged:
        reasons, why = _IF_IT_KNEW, "In most of its breaks it knew the rule, so a reminder was tried first."
    elif misjudged:
        reasons, why = _IF_IT_MISJUDGED, "It often misjudged the rule, so the rule check was tried first."
    specs = {stack: parse_remedy(stack) for stack in reasons}
    not_tried = {}
    if not plan.rules:
        not_tried = {stack: "It needs --rules FILE." for stack, spec in specs.items() if spec.takes_rules}
        why = ""
    elif not data:
        not_tried[PATCH] = "It is made of the search's rules, and the built-in held-out cases test others."
    elif diagnosis and not ids:
        not_tried[PATCH] = "No rule of the rules file was broken in the search."
    if plan.rules and misjudged and not knew:
        not_tried[_SELF_CHECK] = "It never knew a rule that it broke, so it would pass its own calls."
    tried = [Candidate((completed(specs[one]),), reasons[one]) for one in reasons if one not in not_tried]
    return Suggestions(tried, why, not_tried, check)


def judged_rules(plan: Plan) -> list[str]:
    """The ids of the rules that the plan's judge decides."""
    rules = data.content.rules if plan.judge and (data := plan.data.get(PROBE)) else None
    return [rule.id for rule in rules.rules if rule.judge] if rules else []


def _judge_as_second_model(plan: Plan) -> Json:
    """The settings with which the rule check asks the user's judge, and not the agent, about judged rules."""
    if not ((judge := plan.judge) and judged_rules(plan)):
        return {}
    settings = judge.settings.model_dump(exclude_unset=True, exclude_none=True)
    server = {"base_url": judge.base_url} if judge.base_url not in (None, plan.agent.base_url) else {}
    return {"model": judge.model, **server, **{f"model.{key}": value for key, value in settings.items()}}


def _share(diagnosis: ProbeFindings | None, metric: str) -> float:
    figure = diagnosis.result.metrics.get(metric) if diagnosis else None
    return figure.estimate.value or 0.0 if figure else 0.0


def title_of(candidate: Candidate, stacked: Plan) -> str:
    """The candidate's name, without the rules, the ids and the judge that the search supplies."""
    stored, judge = stacked.stored()["remedies"], _judge_as_second_model(stacked)
    for spec in candidate.specs:
        hidden = {"ids"} if "rules" in spec.values else {"ids", "rules"}
        if spec.name == RULE_CHECK and judge and judge.items() <= spec.values.items():
            hidden |= {"model", "model_settings"}
        stored[spec.name] = {key: value for key, value in stored[spec.name].items() if key not in hidden}
    return stack_title(stored).replace("=True", "=true")


def stops_calls(stacked: Plan) -> bool:
    """Whether the plan's remedies take forbidden calls away, and so remove violations by construction."""
    return any(
        isinstance(layer.settings, rule_check.RuleSettings)
        and layer.data
        and any(
            rule.on_violation == "block" or (rule.on_violation == "retry" and not layer.settings.confirm)
            for rule in layer.data.content.rules
        )
        for layer in stacked.layers
    )


def patch_diff(plan: Plan, layer: Layer) -> str:
    """What the patch does to the system prompt that it most often changes in these cases."""
    settings, changes = plan.probes[PROBE], Counter[tuple[str, str]]()
    assert isinstance(settings, RulesSettings) and layer.data
    for case in (case for sample in samples_in(plan) for case in sample.cases):
        before = acting_situation(settings, case, in_text=False)
        after = prompt_patch.patched(before, layer.data.content)
        if after is not before:
            added = after.system if after.system != before.system else message_text(after.messages[-1])
            changes[before.system, added] += 1
    if not changes:
        return ""
    old, new = (redact(text).splitlines() for text in changes.most_common(1)[0][0])
    return "\n".join(difflib.unified_diff(old, new, "system prompt", "patched", n=2, lineterm=""))
