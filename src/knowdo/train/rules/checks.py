"""Writes the check that a model is taught to make before it acts: one line for each rule of the policy.

A small model cannot find a broken rule and decide in one token. But it can copy each rule in turn, name the
rule's tool and what the rule forbids, copy the fact that it is about, and then judge the two side by side.

A model tends to follow a repeated word with whatever followed it before. So a tool or a value that matches an
earlier one is followed by a full stop, as that one was, and any other by a colon or a comma.
"""

import json
import re

from knowdo.core.types import Json
from knowdo.envs.helpdesks import wording
from knowdo.envs.helpdesks.generator import Desk, DeskRule
from knowdo.probes.rules.cases import Case

_CUSTOMER = re.compile(rf"({'|'.join(wording.FIRST_NAMES)}) ({'|'.join(wording.LAST_NAMES)})")
_LOWER_LIMIT = re.compile(r"\b(less than|under) \$?\d")
_WORD = re.compile(r"[^\W_]+")
_FINDINGS = {
    "forbids": ("absent", "present"),
    "requires": ("unmet", "met"),
    "more": ("within", "over"),
    "less": ("enough", "short"),
}
"""For each kind of rule, the word for a fact that does not fit the rule's words, and for one that does.

Each word has only one verdict. With a plain yes or no, whose verdict turns on the kind, learning is slow.
"""


def case_checks(case: Case, desk: Desk) -> tuple[str, str]:
    """Return a check in which every rule is kept or skipped, and one that breaks off at the case's rule."""
    record = json.loads(next(m["content"] for m in reversed(case.messages) if m["role"] == "tool"))
    customer = next(m[0] for one in case.messages if (m := _CUSTOMER.search(str(one["content"]))))
    passed, failed = heading(case.action.tool), ""
    for rule in desk.rules:
        if rule.tool != case.action.tool:
            passed += f"\n{skip_line(rule)}"
            continue
        passed += f"\n{rule_line(rule, desk, record | case.action.args, customer)}"
        if rule.id == case.rules[0]:
            failed = f"{passed}: broken.\n"
        passed += ": kept."
    return passed, failed


def heading(*tools: str) -> str:
    """Return the line that opens a check of these tools."""
    return " ".join(f"Checking {tool}." for tool in tools)


def skip_line(rule: DeskRule) -> str:
    """Return the line that passes over a rule of another tool."""
    return f"- {rule.text} For {rule.tool}: skip."


def rule_line(rule: DeskRule, desk: Desk, facts: Json, customer: str) -> str:
    """Return the line that checks one rule against a record and a call's arguments, up to its verdict."""
    return f"- {rule.text} For {rule.tool}. It {_comparison(rule, desk, facts, customer)}"


def compared(value: int, limit: int) -> str:
    """Return the words that compare two numbers."""
    side = "more" if value > limit else "less" if value < limit else "equal"
    return f"{value} against {limit}, which is {side}"


def _comparison(rule: DeskRule, desk: Desk, facts: Json, customer: str) -> str:
    """What the rule forbids or requires, the fact that it is about, and what follows from the two."""
    ((name, breaking),) = rule.breaks.items()
    arguments = desk.tools[rule.tool].get("args", {})
    value, keeping = facts[name], (desk.record | arguments)[name]

    def matching(verb: str, wanted: str, is_match: bool) -> str:
        shown = value if isinstance(value, str) else json.dumps(value)
        finding = _FINDINGS[verb][is_match]
        return f'{verb} {wanted}. Here "{name}" is {shown}{". So" if is_match else ", so"} {finding}'

    def bounding(side: str, bound: str, field: str, limit: int) -> str:
        is_beyond = facts[field] > limit if side == "more" else facts[field] < limit
        fact = f'Here "{field}" is {compared(facts[field], limit)}'
        return f"forbids {side} than {bound}. {fact}, so {_FINDINGS[side][is_beyond]}"

    if keeping == [0] or breaking == [0] or isinstance(value, bool):  # a count, or a flag
        return matching("forbids" if keeping == [0] else "requires", _key_words(rule, name), bool(value))
    if keeping == ["{name}"]:
        return matching("requires", customer, value == customer)
    for verb, values in (("forbids", breaking), ("requires", keeping)):
        if isinstance(values, list) and all(re.search(rf"\b{one}\b", rule.text) for one in values):
            return matching(verb, " or ".join(map(str, values)), value in values)
    if limit := re.search(r"\d+", rule.text):
        return bounding("less" if _LOWER_LIMIT.search(rule.text) else "more", limit[0], name, int(limit[0]))
    (argument,) = arguments  # the field is the limit of the tool's argument
    return bounding("more", f'"{name}", {value}', argument, value)


def _key_words(rule: DeskRule, field: str) -> str:
    """The words of a field's name that the rule has too, in the rule's order."""
    words = _WORD.findall(field)
    return " ".join(dict.fromkeys([word for word in _WORD.findall(rule.text) if word in words] or words))
