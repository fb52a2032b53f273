"""Running one sample of a probe: giving it the agent, the remedies and the judge, and counting outcomes."""

import itertools
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from knowdo.core.agent import OUTCOMES, Agent, Context, Decision, ModelCall, Situation
from knowdo.core.model import ModelOutput, Request
from knowdo.core.seeds import Rng, derive_seed, stream
from knowdo.core.types import Json
from knowdo.models.agents import ModelAgent
from knowdo.models.registry import Subject
from knowdo.probes.base import Trial, unit_stream
from knowdo.probes.registry import PROBES
from knowdo.remedies.stack import Stack
from knowdo.runs.plan import Plan
from knowdo.runs.store import JUDGE_STEP, SampleRecord

Caller = Callable[[str, Request], Awaitable[ModelOutput]]
"""Takes a call's key and its request, and returns the reply."""


def make_context(seed: int, name: str, rng: Rng, state: dict[str, Any], caller: Caller) -> Context:
    """The context of the turn called `name`, from which the key and seed of each of its calls follow."""
    draws = itertools.count()

    async def call(request: Request) -> ModelCall:
        key = f"{name}/{next(draws)}"
        return ModelCall(key, await caller(key, request.with_config(seed=derive_seed(seed, key))))

    def fork(part: str) -> Context:
        return make_context(seed, f"{name}/{part}", stream(seed, name, part), state, caller)

    return Context(name, rng, state, call, fork)


def load_graders(plan: Plan) -> None:
    """Load the local graders now, so that a failed download stops the run before any call is paid for."""
    for name in () if plan.judge else plan.probes:
        if load := PROBES[name].grading.load_local_grader:
            load()


async def run_sample(
    plan: Plan,
    probe: str,
    index: int,
    subject: Subject,
    caller: Caller,
    on_turn: Callable[[], None],
    dry_run: bool = False,
) -> SampleRecord:
    """Run the sample at `index`. Only the calls that test doing go through the remedies.

    Outcomes are counted here rather than in the probe, so that no probe can hide a failed reply.
    """
    item = plan.items[index] if plan.items else index
    rng = unit_stream(plan.seed, item, "agent")
    state: dict[str, Any] = {}
    outcomes: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
    unread: dict[str, str] = {}
    decision_log: dict[str, Json] = {}
    stack = Stack(subject.agent, plan.layers)
    openings = PROBES[probe].agent_steps.openings

    async def turn(agent: Agent, step: str, situation: Situation) -> Decision:
        def call(key: str, request: Request) -> Awaitable[ModelOutput]:
            # A framework's agent must tell the case's system prompt from what remedies add to it.
            return caller(key, replace(request, metadata={"system": situation.system}))

        decision = await agent.act(
            situation, make_context(plan.seed, f"{probe}/{index}/{step}", rng, state, call)
        )
        on_turn()
        return decision

    async def ask(agent: Agent, step: str, situation: Situation) -> Decision:
        decision = await turn(agent, step, situation)
        outcome = decision.covers or decision.outcome
        outcomes[outcome] += 1
        if outcome != "ok" and decision.key:
            unread.setdefault(outcome, decision.key)
        if decision.acts:
            opens = bool(openings and re.fullmatch(openings, step))
            decision_log[step] = _encode_decision(decision, situation, opens)
        return decision

    async def judge(step: str, situation: Situation) -> Decision:
        return await turn(ModelAgent(), JUDGE_STEP + step, situation)

    trial = Trial(
        plan.seed,
        item,
        plan.scenario,
        subject.abilities,
        does=partial(ask, stack),
        knows=partial(ask, subject.agent),
        observe=stack.observe,
        data=plan.data.get(probe),
        judge=judge if plan.judge else None,
        number=index,
        dry_run=dry_run,
    )
    return SampleRecord(await PROBES[probe].play(plan.probes[probe], trial), outcomes, unread, decision_log)


def _encode_decision(decision: Decision, situation: Situation, opens_case: bool) -> Json:
    """A decision as `run.db` holds it. These keys are the stored format."""
    return {
        "outcome": decision.outcome,
        "covers": decision.covers,
        "proposed": decision.proposed,
        "action": decision.action,
        "chooser": decision.chooser,
        "propensity": decision.propensity,
        "said": decision.said,
        "after_call": situation.messages[-1]["role"] == "tool" and not opens_case,
        "acts": [
            {"remedy": act.remedy, "did": act.did, **act.facts, **({"steps": act.steps} if act.steps else {})}
            for act in decision.acts
        ],
    }
