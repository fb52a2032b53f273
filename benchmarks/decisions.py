"""Bandit decisions a second: a whole `knowdo.audit` beside one `generate` call per decision, and llama.cpp.

The peers answer prompts from the audit's own run, and write a single token. Loading is left out of all.
llama.cpp runs if llama-cpp-python and gguf are installed. Run it on a quiet machine.
"""

import argparse
import json
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import knowdo


def audited(model: str, episodes: int, horizon: int) -> tuple[float, str, list[list[list[int]]]]:
    """Decisions a second, the precision used, and each episode's prompts as tokens."""
    with tempfile.TemporaryDirectory() as out:
        knowdo.audit(f"hf:{model}", probes="bandit", samples=episodes, settings={"horizon": horizon}, out=out)
        with closing(sqlite3.connect(f"{out}/run.db")) as db:
            meta = {name: json.loads(value) for name, value in db.execute("SELECT name, value FROM meta")}
            rows = db.execute("SELECT unit, request FROM calls ORDER BY rowid").fetchall()
    tokenizer, prompts = AutoTokenizer.from_pretrained(model), [[] for _ in range(episodes)]
    for unit, request in rows:
        messages = json.loads(request)["messages"]
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompts[unit].append(tokenizer.encode(text + "ACTION:", add_special_tokens=False))
    return episodes * horizon / meta["seconds"], meta["identity"]["dtype"], prompts


def one_generate_each(network, prompts: list[list[int]]) -> float:
    def decide(tokens: list[int]) -> None:
        ids = torch.tensor([tokens])
        network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)

    decide(prompts[0])
    started = time.perf_counter()
    for tokens in prompts:
        decide(tokens)
    return len(prompts) / (time.perf_counter() - started)


def product_limit(network, episodes: list[list[list[int]]]) -> tuple[float, float, float]:
    """The new tokens of a decision, the best GFLOP/s of a large product, and the decisions that allows."""
    pairs = [pair for own in episodes for pair in pairwise(own)]
    new = [len(pair[1]) - len(os.path.commonprefix(pair)) for pair in pairs]  # noqa: RUF071
    square, best = torch.randn(1536, 1536).to(network.dtype), 0.0
    for _ in range(20):
        started = time.perf_counter()
        square @ square
        best = max(best, 2 * 1536**3 / (time.perf_counter() - started))
    head, tokens = network.get_output_embeddings().weight.numel(), sum(new) / len(new)
    body = network.num_parameters(exclude_embeddings=True)
    return tokens, best / 1e9, best / (2 * (tokens * body + head))


def with_llama(network, episodes: list[list[list[int]]], ours: float) -> None:
    import llama_peer

    expected = network.float()(torch.tensor([episodes[-1][-1]])).logits[0, -1].log_softmax(-1)
    for kind in llama_peer.KINDS:
        with tempfile.TemporaryDirectory() as folder:
            llama_peer.convert(network, kind, path := Path(folder, "model.gguf"))
            alone = [llama_peer.rate(path, episodes[:1], 1, on, len(expected))[0] for on in (False, True)]
            flash = alone[1] > alone[0]  # flash attention is used where it is the faster
            for together in (1, 4, len(episodes)):
                own = episodes[-max(together, 2) :]
                peer, logits = llama_peer.rate(path, own, together, flash, len(expected))
                off = (torch.from_numpy(logits).log_softmax(-1) - expected)[expected.topk(10).indices]
                name = f"llama.cpp, {kind}, {together} at once"
                print(f"{name:30} {peer:6.2f} {ours / peer:5.2f}  logs off by {off.abs().max():.3f}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--horizon", type=int, default=50)
    args = parser.parse_args()
    ours, dtype, episodes = audited(args.model, args.episodes, args.horizon)
    network = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, dtype)).eval()
    peer, (tokens, speed, limit) = one_generate_each(network, episodes[0]), product_limit(network, episodes)
    print(f"{args.model}, {dtype}, {torch.get_num_threads()} threads, {args.episodes} x {args.horizon} steps")
    print(f"{'':30} a second, and knowdo over that")
    print(f"{'knowdo audit':30} {ours:6.2f}")
    print(f"{'one generate per decision':30} {peer:6.2f} {ours / peer:5.2f}")
    print(f"{'matrix products alone':30} {limit:6.2f} {ours / limit:5.2f}")
    print(f"  at {tokens:.1f} new tokens a decision, and {speed:.0f} GFLOP/s")
    if find_spec("llama_cpp") and find_spec("gguf"):
        with_llama(network, episodes, ours)


if __name__ == "__main__":
    main()
