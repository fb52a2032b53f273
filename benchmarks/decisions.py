"""Bandit decisions a second: a whole `knowdo.audit` beside one `generate` call per decision.

The peer answers prompts from the audit's own run, spread evenly over its steps, in the same
precision, and writes a single token. Loading is left out of both. Run it on a quiet machine.
"""

import argparse
import json
import sqlite3
import tempfile
import time
from contextlib import closing

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import knowdo

TARGET = 10


def audited(model: str, episodes: int, horizon: int) -> tuple[float, str, list[list[dict[str, str]]]]:
    """Decisions a second, the precision used, and the first episode's prompts."""
    with tempfile.TemporaryDirectory() as out:
        knowdo.audit(f"hf:{model}", probes="bandit", samples=episodes, settings={"horizon": horizon}, out=out)
        with closing(sqlite3.connect(f"{out}/run.db")) as db:
            meta = {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM meta")}
            rows = db.execute("SELECT request FROM calls WHERE unit = 0").fetchall()
    prompts = [json.loads(request)["messages"] for (request,) in rows]
    return episodes * horizon / meta["seconds"], meta["identity"]["dtype"], prompts


def one_generate_each(model: str, dtype: str, prompts: list[list[dict[str, str]]]) -> float:
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()

    def decide(messages: list[dict[str, str]]) -> None:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        inputs = tokenizer(text + "ACTION:", add_special_tokens=False, return_tensors="pt")
        network.generate(**inputs, max_new_tokens=1, do_sample=False)

    decide(prompts[0])
    started = time.perf_counter()
    for messages in prompts:
        decide(messages)
    return len(prompts) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--horizon", type=int, default=50)
    args = parser.parse_args()
    ours, dtype, prompts = audited(args.model, args.episodes, args.horizon)
    peer = one_generate_each(args.model, dtype, prompts)
    print(f"{args.model}, {dtype}, {torch.get_num_threads()} threads, {args.episodes} x {args.horizon} steps")
    print(f"knowdo audit              {ours:7.2f} decisions/s")
    print(f"one generate per decision {peer:7.2f} decisions/s")
    print(f"ratio                     {ours / peer:7.1f} (target {TARGET})")


if __name__ == "__main__":
    main()
