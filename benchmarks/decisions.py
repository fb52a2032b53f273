"""Bandit decisions a CPU second, on one thread: a whole `knowdo.audit` beside `generate` and llama.cpp.

The peers get the tokens of the audit's own prompts, and write a single token, whereas the audit scores every
answer and stores every call. Loading is left out of all. llama.cpp's server keeps each episode in a slot of
its own, and runs if the GGUF files exist: `make models/SmolLM2-135M-Instruct-Q8_0.gguf`.
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import httpx2
import torch
from cpu_time import GGUF, HF, cpu_seconds, timed_audit
from transformers import AutoModelForCausalLM, AutoTokenizer

from knowdo.models.gguf import LlamaServer
from knowdo.models.settings import GgufSettings

Episodes = list[list[list[int]]]
EVERY = 5  # `generate` keeps nothing between decisions, so it is timed on one in so many


def one_generate_each(network, episode: list[list[int]]) -> float:
    def decide(tokens: list[int]) -> None:
        ids = torch.tensor([tokens])
        network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)

    decide(episode[0])
    started, timed = time.process_time(), episode[EVERY // 2 :: EVERY]
    for tokens in timed:
        decide(tokens)
    return len(timed) / (time.process_time() - started)


def product_limit(network, episodes: Episodes) -> tuple[float, float, float]:
    """The new tokens of a decision, the best GFLOP/s of a large product, and the decisions that allows."""
    pairs = [pair for own in episodes for pair in pairwise(own)]
    new = [len(pair[1]) - len(os.path.commonprefix(pair)) for pair in pairs]  # noqa: RUF071
    square, best = torch.randn(1024, 1024).to(network.dtype), 0.0
    for _ in range(20):
        started = time.process_time()
        square @ square
        best = max(best, 2 * 1024**3 / (time.process_time() - started))
    head, tokens = network.get_output_embeddings().weight.numel(), sum(new) / len(new)
    body = network.num_parameters(exclude_embeddings=True)
    return tokens, best / 1e9, best / (2 * (tokens * body + head))


def on_llama(path: Path, episodes: Episodes) -> float:
    """Decisions a second, with all these episodes at once."""
    context = max(len(own[-1]) for own in episodes) + 256
    server = LlamaServer(path, GgufSettings(concurrency=len(episodes), context=context, threads=1))
    client = httpx2.Client(headers={"authorization": f"Bearer {server.key}"}, trust_env=False, timeout=None)

    def play(slot: int) -> None:
        for tokens in episodes[slot]:
            body = {"prompt": tokens, "n_predict": 1, "temperature": 0, "id_slot": slot}
            client.post(f"{server.url}/completion", json=body).raise_for_status()

    started = cpu_seconds()
    with client, ThreadPoolExecutor(len(episodes)) as pool:
        list(pool.map(play, range(len(episodes))))
    seconds = cpu_seconds() - started
    server.stop()
    return sum(map(len, episodes)) / seconds


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=HF.removeprefix("hf:"))
    parser.add_argument("--gguf", type=Path, nargs="*", default=[Path(GGUF.removeprefix("gguf:"))])
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--horizon", type=int, default=50)
    args = parser.parse_args()
    bandit = {"probes": "bandit", "settings": {"horizon": args.horizon}}
    audit = timed_audit(f"hf:{args.model}", samples=args.episodes, **bandit)
    ours, dtype = len(audit.calls) / audit.seconds, audit.model.identity["dtype"]

    def row(name: str, rate: float) -> None:
        print(f"{name:58} {rate:6.2f} {ours / rate:6.2f}", flush=True)

    tokenizer, episodes = AutoTokenizer.from_pretrained(args.model), [[] for _ in range(args.episodes)]
    for episode, messages, _ in audit.calls:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        episodes[episode].append(tokenizer.encode(text + "ACTION:", add_special_tokens=False))
    network = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, dtype)).eval()
    print(f"{args.model}, {dtype}, {args.episodes} x {args.horizon} steps: a second, and knowdo over that")
    row("knowdo audit hf:", ours)
    row("one generate per decision", one_generate_each(network, episodes[0]))
    tokens, speed, limit = product_limit(network, episodes)
    row(f"matrix products alone, {tokens:.1f} new tokens at {speed:.0f} GFLOP/s", limit)
    computed = audit.model.batcher.backend.tokens_computed / len(audit.calls)
    print(
        f"  knowdo computes {computed:.1f} tokens a decision, with first prompts and the answers' own tokens"
    )
    for path in filter(Path.exists, args.gguf):
        for together in (1, 4):
            row(f"llama.cpp, {path.name}, {together} at once", on_llama(path, episodes[:together]))
        audit = timed_audit(f"gguf:{path}", samples=1, **bandit)
        row(f"knowdo audit gguf:{path.name}", len(audit.calls) / audit.seconds)


if __name__ == "__main__":
    main()
