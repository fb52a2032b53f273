"""What prefix caches save: in time on a rules replay, and as a share of each probe's input.

The replay is of the example airline's log, on one thread. It is run again with a different number at the
start of every prompt, so that nothing is shared. Then every sample costs the same, and fewer are run.

For the shares, a stand-in server remembers every prompt, in blocks of 64 characters, which is about vLLM's 16
tokens. It has no least length and never forgets, so real shares are lower.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import count
from pathlib import Path

from cpu_time import GGUF, HF, timed_audit

from knowdo.core.model import ModelOutput, Request
from knowdo.models.registry import make_subject
from knowdo.probes.registry import PROBES
from knowdo.runs.dry_run import random_reply
from knowdo.runs.options import Options
from knowdo.runs.plan import make_plan
from knowdo.runs.sample import run_sample

BLOCK, SAMPLES = 64, 16
AIRLINE = Path(__file__).parents[1] / "examples" / "airline"
NUMBERS = count()


def unshared(request: Request) -> Request:
    first, *rest = request.messages
    return replace(request, messages=({**first, "content": f"{next(NUMBERS)} {first['content']}"}, *rest))


def replay(model: str, samples: int, unshared_samples: int, max_tokens: int) -> None:
    settings = {"system": (AIRLINE / "prompt.txt").read_text(), "max_tokens": max_tokens, "rounds": 1}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, AIRLINE / "make_log.py", log := Path(folder, "log.jsonl")], check=True
        )
        options = {"rules": AIRLINE / "rules.toml", "data": log, "settings": settings}
        runs = (
            timed_audit(model, samples=samples, **options),
            timed_audit(model, unshared, samples=unshared_samples, **options),
        )
    for name, run in zip(("shared", "not shared"), runs, strict=True):
        read, written = (
            sum(usage[kind] for *_, usage in run.calls) / len(run.calls) for kind in ("input", "output")
        )
        each = f"{read:.0f} + {written:.0f} tokens, {run.seconds / len(run.calls):.3f} s"
        print(f"{model}, {name}: {len(run.calls)} calls, each {each}")
    ours, other = (run.seconds / len(run.calls) for run in runs)
    print(f"{other / ours:.1f} times as fast", flush=True)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[HF, GGUF])
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--unshared-samples", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=32, help="by default, enough for a tool call")
    args = parser.parse_args()
    for model in args.models:
        replay(model, args.samples, args.unshared_samples, args.max_tokens)
    print(", ".join(f"`{probe}` {asyncio.run(share(probe)):.0%}" for probe in PROBES if probe != "gym"))


if __name__ == "__main__":
    main()
