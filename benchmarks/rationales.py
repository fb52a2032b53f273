"""Tokens of rationale a second: a whole `knowdo.audit` beside padded batches of `generate`.

The peer is given the audit's own prompts, in the order in which they were answered, and ends each reply at
the audit's length. It need not score the answer. Loading is left out of both. Run it on a quiet machine.
"""

import json
import sqlite3
import tempfile
import time
from contextlib import closing

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import knowdo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AUDIT = {"probes": "ucb", "samples": 16, "settings": {"cot": True, "max_tokens": 128}}
SIZES = (8, 16, 32, 64)


def audited() -> tuple[float, str, list[tuple[list[dict], int]]]:
    """The seconds, the precision, and each prompt with the tokens of its reply."""
    with tempfile.TemporaryDirectory() as out:
        knowdo.audit(f"hf:{MODEL}", out=out, **AUDIT)
        with closing(sqlite3.connect(f"{out}/run.db")) as db:
            meta = {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM meta")}
            rows = [
                map(json.loads, row) for row in db.execute("SELECT request, reply FROM calls ORDER BY rowid")
            ]
    calls = [(request["messages"], reply["usage"]["output"]) for request, reply in rows]
    return meta["seconds"], meta["identity"]["dtype"], calls


def padded(network, tokenizer, calls: list[tuple[list[dict], int]]) -> None:
    prompts, lengths = zip(*calls, strict=True)
    inputs = tokenizer.apply_chat_template(
        list(prompts), add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    longest = max(lengths)  # a padded batch runs until its last reply ends
    network.generate(**inputs, min_new_tokens=longest, max_new_tokens=longest, do_sample=False)


def main() -> None:
    seconds, dtype, calls = audited()
    tokens = sum(length for _, length in calls)
    print(f"{len(calls)} replies, {tokens:,} tokens, {dtype}, {torch.get_num_threads()} threads")
    print(f"knowdo audit       {tokens / seconds:6.1f} tokens/s", flush=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).eval()
    times = []
    for size in SIZES:
        started = time.perf_counter()
        for start in range(0, len(calls), size):
            padded(network, tokenizer, calls[start : start + size])
        times.append(time.perf_counter() - started)
        print(f"generate, {size:2} a batch {tokens / times[-1]:5.1f} tokens/s", flush=True)
    print(f"ratio to the best  {min(times) / seconds:6.1f}")


if __name__ == "__main__":
    main()
