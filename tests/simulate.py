"""Many audits in little time: the real probe, agent and statistics, without a server or a folder."""

import asyncio

from knowdo.core.calls import Reply
from knowdo.models.registry import subject
from knowdo.probes.registry import PROBES
from knowdo.runs.options import Options
from knowdo.runs.plan import make_plan
from knowdo.runs.units import play_unit


def simulate(agent, probe, seed, samples, **settings):
    plan = make_plan("openai:m", Options(probes=[probe], seed=seed, samples=samples, settings=settings))
    audited = subject(plan.model, plan.model_settings, None)

    async def call(key, request):
        return Reply(agent(request.messages[-1]["content"]))

    async def play():
        return [(await play_unit(plan, probe, i, audited, call, lambda: None)).record for i in range(samples)]

    return PROBES[probe].summarise(plan.probes[probe], asyncio.run(play()))
