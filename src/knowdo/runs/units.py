"""Playing one unit of a probe."""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from knowdo.core.agent import OUTCOMES, Agent, Call, Context, Decision, Situation
from knowdo.core.calls import Reply, Request
from knowdo.core.seeds import derive
from knowdo.models.agents import ModelAgent
from knowdo.models.registry import Subject
from knowdo.probes.base import Trial, unit_stream
from knowdo.probes.registry import PROBES
from knowdo.runs.plan import Plan
from knowdo.runs.store import Unit

Caller = Callable[[str, Request], Awaitable[Reply]]
_JUDGE = "judge:"


def by_judge(key: str) -> bool:
    return key.split("/")[2].startswith(_JUDGE)


async def play_unit(
    plan: Plan, probe: str, index: int, subject: Subject, caller: Caller, on_turn: Callable[[], None]
) -> Unit:
    """Calls are keyed `probe/unit/step/draw`. Outcomes are counted here, so no probe can hide one."""
    rng = unit_stream(plan.seed, index, "agent")
    state: dict[str, Any] = {}
    outcomes: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
    unread: dict[str, str] = {}

    async def turn(agent: Agent, step: str, situation: Situation) -> Decision:
        name, draws = f"{probe}/{index}/{step}", itertools.count()

        async def call(request: Request) -> Call:
            key = f"{name}/{next(draws)}"
            return Call(key, await caller(key, replace(request, seed=derive(plan.seed, key))))

        decision = await agent.act(situation, Context(name, rng, state, call))
        on_turn()
        return decision

    async def ask(step: str, situation: Situation) -> Decision:
        decision = await turn(subject.agent, step, situation)
        outcomes[decision.outcome] += 1
        if decision.outcome != "ok" and decision.key:
            unread.setdefault(decision.outcome, decision.key)
        return decision

    async def judge(step: str, situation: Situation) -> Decision:
        return await turn(ModelAgent(), _JUDGE + step, situation)

    trial = Trial(
        plan.seed,
        index,
        plan.scenario,
        subject.abilities,
        does=ask,
        knows=ask,
        observe=subject.agent.observe,
        data=plan.data.get(probe),
        judge=judge if plan.judge else None,
    )
    return Unit(await PROBES[probe].play(plan.probes[probe], trial), outcomes, unread)
