"""Train a tiny transformer from nothing on the A* traces of one generator, for the trace-length probe.

    python benchmarks/tiny_search.py OUT [--steps N]

It sees only mazes that no audit asks. A word is a token, and its chat template keeps only the last message.
"""

import argparse
import math
import time

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from knowdo.core.seeds import stream
from knowdo.envs.mazes import GENERATORS, a_star, cell_name, maze
from knowdo.models.local.loading import pick_dtype

BATCH, SORTED_OVER = 16, 16


def tokenizer(side: int) -> PreTrainedTokenizerFast:
    squares = [cell_name((x, y)) for x in range(side) for y in range(side)]
    words = ["<end>", "?", "Walls:", "Start:", "Goal:", "none", "Go", "close", "create", "Answer:"]
    vocabulary = {word: at for at, word in enumerate([*words, *squares, *map(str, range(side * side))])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{{ messages[-1].content }} Go"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)


def batches(words: dict[str, int], generator: str, side: int):
    """Mazes of like length go together, which saves padding."""
    rng = stream("tiny search")
    while True:
        drawn = [maze(generator, rng, side, taught=True) for _ in range(BATCH * SORTED_OVER)]
        rows = [(f"{one.text} Go".split(), f"{a_star(one).text} <end>".split()) for one in drawn]
        rows.sort(key=lambda row: sum(map(len, row)))
        for at in rng.permutation(SORTED_OVER):
            own = rows[at * BATCH : (at + 1) * BATCH]
            ids = torch.zeros(BATCH, sum(map(len, own[-1])), dtype=torch.long)
            labels = torch.full_like(ids, -100)
            for row, (prompt, reply) in enumerate(own):
                end = len(prompt) + len(reply)
                ids[row, :end] = torch.tensor([words[word] for word in (*prompt, *reply)])
                labels[row, len(prompt) : end] = ids[row, len(prompt) : end]
            yield ids, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--generator", choices=GENERATORS, default="wilson")
    parser.add_argument("--side", type=int, default=7)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    torch.manual_seed(0)
    words = tokenizer(options.side)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=options.width,
        intermediate_size=2 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=4,
        max_position_embeddings=2048,
        initializer_range=0.05,
        bos_token_id=None,
        eos_token_id=0,
    )
    network = LlamaForCausalLM(config)
    matrices = [one for one in network.model.layers.parameters() if one.ndim == 2]
    others = [one for one in network.parameters() if all(one is not matrix for matrix in matrices)]
    optimisers = (
        torch.optim.Muon(matrices, lr=3e-3, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=3e-3, weight_decay=0),
    )
    fast, started, losses = pick_dtype("auto", torch.device("cpu")) == torch.bfloat16, time.monotonic(), []
    lessons = batches(words.get_vocab(), options.generator, options.side)
    for step, (ids, labels) in zip(range(1, options.steps + 1), lessons, strict=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=fast):
            loss = network(ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 3e-3 * min(
                step / 100, 1, 2.5 * (1 - step / options.steps) + 0.01
            )
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.item())
        if not step % 200:
            print(
                f"step {step}, {time.monotonic() - started:.0f} s, loss {math.fsum(losses[-200:]) / 200:.4f}",
                flush=True,
            )
    network.save_pretrained(options.out)
    words.save_pretrained(options.out)
    print(f"Saved {network.num_parameters():,} weights in {options.out}.")


if __name__ == "__main__":
    main()
