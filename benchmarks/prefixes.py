"""The share of each probe's input that a provider's prefix cache could serve.

The stand-in server remembers every prompt, in blocks of 64 characters, which is about vLLM's 16 tokens. It
has no least length and never forgets, so real shares are lower.
"""

import asyncio
import json
from dataclasses import replace

from knowdo.core.model import ModelOutput, Request
from knowdo.models.registry import make_subject
from knowdo.probes.registry import PROBES
from knowdo.runs.dry_run import random_reply
from knowdo.runs.options import Options
from knowdo.runs.plan import make_plan
from knowdo.runs.sample import run_sample

BLOCK, SAMPLES = 64, 16


async def share(probe: str) -> float:
    plan = make_plan("openai:m", Options(probes=[probe], samples=SAMPLES))
    audited, seen, cached, total = make_subject("openai:m", plan.agent.settings, None), set(), 0, 0

    async def server(key: str, request: Request) -> ModelOutput:
        nonlocal cached, total
        text, block = json.dumps([request.tools, request.messages]), None
        for start in range(0, len(text) - BLOCK + 1, BLOCK):
            cached += BLOCK * ((block := hash((block, text[start : start + BLOCK]))) in seen)
            seen.add(block)
        total += len(text)
        return replace(random_reply(request, plan, audited), tool_calls=())

    for index in range(SAMPLES):
        await run_sample(plan, probe, index, audited, server, lambda: None, dry_run=True)
    return cached / total


if __name__ == "__main__":
    print(", ".join(f"`{probe}` {asyncio.run(share(probe)):.0%}" for probe in PROBES if probe != "gym"))
