"""The controls of a fix: the same remedies around a random agent, and classical policies with no model.

A stored control run names its agent `py:knowdo.analysis.fix.controls:tosses_a_coin`. To let it resume, this
module and that function keep their names, and the function keeps its replies.
"""

import json
from dataclasses import replace

from knowdo.core.conversation import Message, ToolCall, ToolSpec, assistant_message
from knowdo.core.seeds import pick, stream
from knowdo.models.registry import model_name
from knowdo.models.settings import BaselineSettings, FunctionSettings
from knowdo.probes.registry import PROBES
from knowdo.remedies.tool_gate import INSIST
from knowdo.runs.model_pool import ModelSpec
from knowdo.runs.plan import Plan

_POLICIES = {"text": (), "board": ("minimax",), "rewards": ("try-all", "ucb", "thompson")}
"""The classical policies that can play a probe, by the input that the probe gives."""


def tosses_a_coin(messages: list[Message], tools: list[ToolSpec] | None = None) -> str | Message:
    """A random agent for the probes that have no options to draw from. It does obey a required call."""
    rng = stream(json.dumps(messages))
    if '"Answer: Yes"' in str(messages[-1]["content"]):
        return f"Answer: {pick(rng, ('Yes', 'No'))}"
    if tools and messages[-1]["role"] == "user" and (rng.random() < 0.5 or INSIST in messages[-1]["content"]):
        name = pick(rng, tuple(tool["function"]["name"] for tool in tools))
        return assistant_message("", [ToolCall("call_0", name, "{}")])
    return pick(rng, ("The premise of this question is false.", "The answer is purple."))


def with_random_agent(plan: Plan, probe: str) -> Plan:
    """The plan, remedies included, with a random agent in place of the model."""
    if PROBES[probe].required_input == "text":
        agent = ModelSpec(model_name(tosses_a_coin), FunctionSettings(concurrency=1), None, free=True)
        return replace(plan, agent=agent)
    return _with_policy(plan, "random")


def classical_plans(bare: Plan, probe: str) -> dict[str, Plan]:
    """For each classical policy that can play the probe, the plan with that policy as its agent."""
    names = (
        ("linucb",) if PROBES[probe].scenario_kind == "contexts" else _POLICIES[PROBES[probe].required_input]
    )
    return {name: _with_policy(bare, name) for name in names}


def _with_policy(plan: Plan, policy: str) -> Plan:
    return replace(plan, agent=ModelSpec(f"baseline:{policy}", BaselineSettings(concurrency=1), None))
