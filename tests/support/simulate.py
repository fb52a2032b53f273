"""Many audits in little time: the real probe, agent and statistics, without a server or a folder."""

import asyncio

from knowdo.core.model import ModelOutput
from knowdo.models.registry import make_subject
from knowdo.probes.registry import PROBES
from knowdo.providers import chat
from knowdo.providers.common import Params
from knowdo.runs.options import Options
from knowdo.runs.plan import make_plan
from knowdo.runs.sample import run_sample


def simulate(agent, probe, seed, samples, **settings):
    """`agent` goes from a prompt to a reply's text."""
    return simulate_bodies(
        lambda body: agent(body["messages"][-1]["content"]), probe, seed, samples, **settings
    )


def simulate_bodies(answer, probe, seed, samples, **settings):
    """`answer` is what a loopback server takes."""
    plan = make_plan("openai:m", Options(probes=[probe], seed=seed, samples=samples, settings=settings))
    audited = make_subject(plan.agent.model, plan.agent.settings, None)

    async def call(key, request):
        reply = answer(chat.build("m", request, Params(1)))
        return ModelOutput(reply) if isinstance(reply, str) else chat.parse(reply)

    async def play():
        return [
            (await run_sample(plan, probe, i, audited, call, lambda: None)).record for i in range(samples)
        ]

    return PROBES[probe].summarise(plan.probes[probe], asyncio.run(play()))
