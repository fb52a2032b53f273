"""What to do about the checks of a proposed reply, and what to tell the model and the user.

The user is told only the rules' own words and, to confirm it, the call. The model is also told the facts that
decided a verdict, unless they may come from `context`, which it could repeat to the user.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from knowdo.core.conversation import ToolCall
from knowdo.core.errors import one_line
from knowdo.rules.cel_source import variables
from knowdo.rules.rule import Rule, RuleCheck, UserMessages

Action = Literal["allow", "confirm", "retry", "block"]
_BY_PRIORITY: tuple[Action, ...] = ("block", "retry", "confirm")
_BEYOND_THE_AGENT = ("context", "time", "history", "judge")
_MEND = "Correct it if the rules allow what the user wants. If they do not, tell the user so, and why."


def enforced(checks: Iterable[RuleCheck]) -> list[RuleCheck]:
    """The checks that stop a call or a reply. A rule that says `log` stops nothing."""
    return [check for check in checks if check.stops and check.rule.on_violation != "log"]


def action_for(checks: Iterable[RuleCheck], can_retry: bool = True) -> Action:
    """What these checks call for together. A call is mended before the user is asked to confirm any."""
    actions = {_action(check, can_retry) for check in enforced(checks)}
    return next((action for action in _BY_PRIORITY if action in actions), "allow")


def is_confirmable(check: RuleCheck) -> bool:
    """Whether the user's agreement overrides this check."""
    return check.rule.on_violation == "confirm" and check.call is not None and not check.failed


def _action(check: RuleCheck, can_retry: bool) -> Action:
    if check.failed:
        return "block"
    if check.verdict == "unknown":
        is_mendable = not (check.missing and check.missing.kind in _BEYOND_THE_AGENT)
    else:
        is_mendable = check.rule.on_violation == "retry"
    if is_mendable and can_retry:
        return "retry"
    return "confirm" if is_confirmable(check) else "block"


def governs_text(rule: Rule) -> bool:
    """Whether a rule can stop a reply for its text, which then must not be shown before it is checked."""
    return rule.on_violation != "log" and (not rule.tools or _reads(rule, "reply"))


def feedback(checks: Iterable[RuleCheck], calls: Sequence[ToolCall]) -> str:
    """What the model is told: which rule each call broke, and what to mend or to look up."""
    mendable = [check for check in enforced(checks) if _action(check, can_retry=True) != "confirm"]
    lines = [_explain(check, calls) for check in mendable]
    if any(check.verdict == "violation" for check in mendable):
        lines.append(_MEND)
    if len({check.call for check in mendable}) < len(calls):
        lines.append("The other calls were not run either. Make them again if they are still needed.")
    return "\n".join(dict.fromkeys(lines))


def _explain(check: RuleCheck, calls: Sequence[ToolCall]) -> str:
    subject, rule = "Your reply", check.rule
    if check.call is not None:
        call = calls[check.call]
        subject = f"The call of {call.name}"
        if sum(other.name == call.name for other in calls) > 1:
            subject += f" with {one_line(call.arguments, 200)}"
    is_private = _reads(rule, "context")
    evidence = "" if is_private else check.evidence
    if check.verdict == "violation":
        return f"{subject} breaks the rule {rule.id}: {rule.text} {evidence}".rstrip()
    parts = f"{subject} cannot be checked yet against the rule {rule.id}: {rule.text}", evidence
    return " ".join(filter(None, [*parts, _look_up(check, is_private)]))


def _look_up(check: RuleCheck, is_private: bool) -> str:
    missing = check.missing
    if missing and missing.kind == "call":
        arguments = f" with {missing.arguments}" if missing.arguments and not is_private else ""
        return f"First call {missing.name}{arguments} on its own, and read its result."
    if missing and missing.kind == "result":
        return f"First call {missing.name} on its own, and wait for its result."
    return "First look up the missing fact, or add the missing argument. If you cannot, tell the user so."


def _reads(rule: Rule, name: str) -> bool:
    in_python = bool(rule.check and f".{name}" in rule.check.source)
    return in_python or name in variables(rule.when) | variables(rule.require)


def blocked_text(checks: Iterable[RuleCheck], own: UserMessages, is_partial: bool = False) -> str:
    """What the user is told in place of a blocked reply. With `is_partial`, its other calls go ahead."""
    stopping, what = enforced(checks), "part of that" if is_partial else "that"
    if broken := [check for check in stopping if check.verdict == "violation"]:
        opening, default = own.blocked_message, f"I cannot do {what}."
    else:
        opening = own.unchecked_message or own.blocked_message
        default = f"I cannot do {what} now, because I could not check this rule:"
    return f"{own.partly_blocked_message * is_partial or opening or default} {rule_texts(broken or stopping)}"


def rule_texts(checks: Iterable[RuleCheck]) -> str:
    """The words of these checks' rules, each once."""
    return " ".join(dict.fromkeys(check.rule.text for check in checks))
