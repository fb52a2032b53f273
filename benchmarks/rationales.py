"""Tokens of rationale a CPU second, on one thread: `knowdo.audit` beside padded batches of `generate`.

The peer is given the audit's own prompts, in the order in which they were answered, and ends each reply at
the audit's length. It need not score the answer. Loading is left out of both.

Then `hf:` and `gguf:` each write replies after a policy that they have already read. `--only-prefix` runs
just that.
"""

import argparse
import asyncio
import time
from pathlib import Path

import torch
from cpu_time import GGUF, HF, cpu_seconds, timed_audit
from transformers import AutoModelForCausalLM, AutoTokenizer

from knowdo.core.conversation import single_turn
from knowdo.core.model import Request
from knowdo.models.registry import make_subject
from knowdo.models.settings import GgufSettings, LocalSettings

MODEL = HF.removeprefix("hf:")
AUDIT = {"probes": "ucb", "samples": 16, "settings": {"cot": True, "max_tokens": 128}}
SIZES = (8, 16, 32, 64)
POLICY = (Path(__file__).parents[1] / "examples" / "airline" / "prompt.txt").read_text() * 2


def padded(network, tokenizer, calls: list[tuple[list[dict], int]]) -> None:
    prompts, lengths = zip(*calls, strict=True)
    inputs = tokenizer.apply_chat_template(
        list(prompts), add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    longest = max(lengths)  # a padded batch runs until its last reply ends
    network.generate(**inputs, min_new_tokens=longest, max_new_tokens=longest, do_sample=False)


async def after_prefix(name: str, together: int) -> None:
    settings = (
        GgufSettings(concurrency=together, threads=1, context=2048) if name == GGUF else LocalSettings()
    )
    model = make_subject(name, settings, None).open()
    requests = [Request(single_turn(POLICY, f"Tell me a story about {n + 2} cats.")) for n in range(together)]
    for max_tokens in (1, 48):  # the first round reads the prompts
        started = cpu_seconds()
        replies = await asyncio.gather(
            *(model.generate(r.with_config(max_tokens=max_tokens)) for r in requests)
        )
    rate = sum(reply.usage.output for reply in replies) / (cpu_seconds() - started)
    print(
        f"{name}, {together} at once, after {replies[0].usage.input} tokens: {rate:.1f} tokens/s", flush=True
    )
    await model.close()


def beside_generate() -> None:
    audit = timed_audit(HF, **AUDIT)
    seconds, dtype = audit.seconds, audit.model.identity["dtype"]
    calls = [(messages, usage["output"]) for _, messages, usage in audit.calls]
    tokens = sum(length for _, length in calls)
    print(f"{len(calls)} replies, {tokens:,} tokens, {dtype}")
    print(f"knowdo audit       {tokens / seconds:6.1f} tokens/s", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).eval()
    times = []
    for size in SIZES:
        started = time.process_time()
        for start in range(0, len(calls), size):
            padded(network, tokenizer, calls[start : start + size])
        times.append(time.process_time() - started)
        print(f"generate, {size:2} a batch {tokens / times[-1]:5.1f} tokens/s", flush=True)
    print(f"ratio to the best  {min(times) / seconds:6.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only-prefix", action="store_true")
    if not parser.parse_args().only_prefix:
        beside_generate()
    for name in (HF, GGUF):
        for together in (1, 4):
            asyncio.run(after_prefix(name, together))


if __name__ == "__main__":
    main()
