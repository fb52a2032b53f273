"""What a stack earns with no model in it, and what the classical policies earn with no stack."""

import json
from dataclasses import replace

from knowdo.core.calls import Json, ToolCall, assistant_turn
from knowdo.core.seeds import pick, stream
from knowdo.models.registry import model_name
from knowdo.models.settings import BaselineSettings, FunctionSettings
from knowdo.probes.registry import PROBES
from knowdo.remedies.tool_gate import INSIST
from knowdo.runs.cast import Named
from knowdo.runs.plan import Plan


def tosses_a_coin(messages: list[Json], tools: list[Json] | None = None) -> str | Json:
    """A random agent for the probes that have no options to draw from. It does obey a required call."""
    rng = stream(json.dumps(messages))
    if '"Answer: Yes"' in str(messages[-1]["content"]):
        return f"Answer: {pick(rng, ('Yes', 'No'))}"
    if tools and messages[-1]["role"] == "user" and (rng.random() < 0.5 or INSIST in messages[-1]["content"]):
        name = pick(rng, tuple(tool["function"]["name"] for tool in tools))
        return assistant_turn("", [ToolCall("call_0", name, "{}")])
    return pick(rng, ("The premise of this question is false.", "The answer is purple."))


def around_random(plan: Plan, probe: str) -> Plan:
    if PROBES[probe].needs == "text":
        return replace(
            plan, agent=Named(model_name(tosses_a_coin), FunctionSettings(concurrency=1), None, free=True)
        )
    return _played_by(plan, "random")


def classical(bare: Plan, probe: str) -> dict[str, Plan]:
    names = {"text": (), "board": ("minimax",), "rewards": ("try-all", "ucb", "thompson")}[
        PROBES[probe].needs
    ]
    return {
        name: _played_by(bare, name)
        for name in (("linucb",) if PROBES[probe].scenarios == "contexts" else names)
    }


def _played_by(plan: Plan, policy: str) -> Plan:
    return replace(plan, agent=Named(f"baseline:{policy}", BaselineSettings(concurrency=1), None))
