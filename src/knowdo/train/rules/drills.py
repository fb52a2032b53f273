"""Short exercises in the steps of a check, which are taught beside the practice conversations.

A conversation spends most of its tokens on the tools and the customer, and breaks one rule at most. From
conversations alone, a small model sees too few verdicts to learn to find a field or to compare two numbers.
"""

import json

from knowdo.core.conversation import Message, single_turn
from knowdo.core.seeds import Rng, pick, shuffled
from knowdo.data.items.chats import ChatExample
from knowdo.envs.helpdesks import wording
from knowdo.envs.helpdesks.generator import draw_values
from knowdo.envs.helpdesks.practice import draw_desk, draw_limit
from knowdo.train.rules.checks import compared, heading, rule_line, skip_line
from knowdo.train.rules.examples import Example

_COMPARISONS = 4
_OPPOSITES = {"kept.": "broken.", "broken.": "kept.", "more.": "less.", "less.": "more.", "equal.": "more."}


def rule_drill(rng: Rng) -> Example:
    """Return the exercise to check a random policy for two of its three tools. Any rule may be broken."""
    desk = draw_desk(rng, tool_count=3)
    names = [f"{pick(rng, wording.FIRST_NAMES)} {last}" for last in rng.permutation(wording.LAST_NAMES)]
    words = {"name": names[0], "other": names[1]}
    is_broken = {rule.id: rng.random() < 0.5 for rule in desk.rules}
    facts, requests = {}, []
    for name, tool in desk.tools.items():
        breaks = [rule.breaks for rule in desk.rules if rule.tool == name and is_broken[rule.id]]
        specs = desk.record | tool["args"] | {key: spec for one in breaks for key, spec in one.items()}
        facts[name] = draw_values(specs, words, rng)
        requests += [pick(rng, tuple(tool["requests"])).format_map(facts[name])] if tool["args"] else []
    own = {field: facts[rule.tool][field] for rule in desk.rules for field in rule.breaks}
    record = json.dumps({field: own[field] for field in desk.record})
    tools = ", ".join(f"{name}({', '.join(tool['args'])})" for name, tool in desk.tools.items())
    policy = "".join(f"\n- {rule.text}" for rule in desk.rules)
    checked = shuffled(rng, tuple(desk.tools))[1:]
    lines = [
        f"{rule_line(rule, desk, facts[rule.tool], names[0])}: {'broken' if is_broken[rule.id] else 'kept'}."
        if rule.tool in checked
        else skip_line(rule)
        for rule in desk.rules
    ]
    return _example(
        f"Check this policy for the tools that are named.{policy}\nTools: {tools}",
        " ".join([f"I am {names[0]}. Record: {record}", *requests, f"Check {' and '.join(checked)}."]),
        [heading(*checked), *lines],
    )


def number_drill(rng: Rng) -> Example:
    """Return the exercise to compare some numbers with their limits."""
    pairs = []
    for _ in range(_COMPARISONS):
        limit, under, over = draw_limit(rng)
        pairs.append((draw_values({"value": under if rng.random() < 0.5 else over}, {}, rng)["value"], limit))
    lines = [f"{compared(value, limit)}." for value, limit in pairs]
    asked = "; ".join(f"{value}, {limit}" for value, limit in pairs)
    return _example("Compare the numbers.", asked, lines)


def _example(system: str, asked: str, lines: list[str]) -> Example:
    """The reply that is rejected has the opposite verdict in the last line that has one."""
    at = max(at for at, line in enumerate(lines) if line.split()[-1] in _OPPOSITES)
    said, verdict = lines[at].rsplit(" ", 1)
    right, wrong = (
        Message(role="assistant", content="\n".join([*lines[:at], line, *lines[at + 1 :]]))
        for line in (lines[at], f"{said} {_OPPOSITES[verdict]}")
    )
    return Example(ChatExample((*single_turn(system, asked), right), (2,), "A drill"), wrong)
