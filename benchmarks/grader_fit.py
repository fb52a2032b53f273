"""Fit the premise grader's adapter and head to the development replies, and write them into the package."""

import argparse
import runpy
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from knowdo.probes.premise.encoder import WEIGHTS, NliEncoder, Window, grade_logits, sentence_features
from knowdo.probes.premise.grader import GRADES, MODEL, REVISION

FROZEN = 6  # of the 12 layers; their output is computed once
RANK, SCALE = 8, 2
EPOCHS, RATE, HEAD_RATE, DROPOUT = 4, 1e-3, 5e-4, 0.1
BATCH_TOKENS, BATCHES_A_STEP = 260, 2

Example = tuple[list[Window], int]


class Adapter(nn.Module):
    """LoRA on one linear layer."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(RANK, linear.in_features) / (3 * linear.in_features) ** 0.5)
        self.up = nn.Parameter(torch.zeros(linear.out_features, RANK))
        linear.register_forward_hook(lambda _, given, out: out + given[0] @ self.down.T @ (SCALE * self.up.T))


class Batch:
    """Replies of like length, and what the frozen layers make of them."""

    def __init__(self, examples: list[Example], network: nn.Module) -> None:
        self.replies = [windows for windows, _ in examples]
        self.labels = torch.tensor([label for _, label in examples])
        rows = [torch.tensor(window.ids) for windows in self.replies for window in windows]
        self.mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        ids = pad_sequence(rows, batch_first=True)
        self.states = network(input_ids=ids, attention_mask=self.mask).last_hidden_state

    def features(self, network: nn.Module) -> list[Tensor]:
        layers = network.encoder(self.states, self.mask, output_hidden_states=True).hidden_states
        rows = iter(range(len(self.mask)))
        return [
            torch.cat([sentence_features(layers, next(rows), w) for w in windows]) for windows in self.replies
        ]


def grouped(examples: list[Example]) -> list[list[Example]]:
    groups: list[list[Example]] = []
    tokens = BATCH_TOKENS
    for example in sorted(examples, key=lambda example: sum(len(window.ids) for window in example[0])):
        if tokens >= BATCH_TOKENS:
            groups.append([])
            tokens = 0
        groups[-1].append(example)
        tokens += sum(len(window.ids) for window in example[0])
    return groups


def fit(network: nn.Module, examples: list[Example]) -> dict[str, Tensor]:
    layers = network.encoder.layer
    adapters = {
        path: Adapter(module)
        for path, module in layers.named_modules(prefix="encoder.layer")
        if isinstance(module, nn.Linear) and int(path.split(".")[2]) >= FROZEN
    }
    network.encoder.layer = layers[:FROZEN]
    batches = [Batch(group, network) for group in grouped(examples)]
    network.encoder.layer = layers[FROZEN:]
    with torch.no_grad():
        sample = torch.cat([rows for batch in batches[::12] for rows in batch.features(network)])
    centre, spread = sample.mean(0), sample.std(0)
    head = nn.Linear(len(centre), len(GRADES) - 1)
    nn.init.zeros_(head.weight)
    nn.init.constant_(head.bias, -1)

    tuned = list(nn.ModuleList(adapters.values()).parameters())
    optimiser = torch.optim.AdamW([{"params": tuned}, {"params": head.parameters(), "lr": HEAD_RATE}], RATE)
    steps = EPOCHS * -(-len(batches) // BATCHES_A_STEP)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda at: min((at + 1) / 20, 1 - at / steps))
    for epoch in range(EPOCHS):
        losses = []
        for step in torch.randperm(len(batches)).split(BATCHES_A_STEP):
            for batch in (batches[at] for at in step):
                read = [
                    nn.functional.dropout((f - centre) / spread, DROPOUT) for f in batch.features(network)
                ]
                logits = torch.stack([grade_logits(head(rows)) for rows in read])
                loss = nn.functional.cross_entropy(
                    logits, batch.labels, reduction="none", label_smoothing=0.02
                )
                (loss.sum() / len(loss) ** 0.5).backward()  # a long reply counts for more than a short one
                losses += loss.tolist()
            nn.utils.clip_grad_norm_(tuned, 1)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
        mean = sum(losses) / len(losses)
        print(f"epoch {epoch + 1}: loss {mean:.3f}, {time.process_time():.0f} s", flush=True)

    weights = {"head": head.weight / spread, "bias": head.bias - head.weight @ (centre / spread)}
    for path, adapter in adapters.items():
        weights |= {f"{path}.down": adapter.down.half(), f"{path}.up": (SCALE * adapter.up).half()}
    return {key: tensor.detach() for key, tensor in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds premise/mip")
    replies = runpy.run_path(str(Path(__file__).with_name("grader.py")))["development"](
        parser.parse_args().data
    )
    torch.manual_seed(0)
    encoder = NliEncoder(MODEL, REVISION)
    examples = [(list(encoder.windows(r.question, r.reply)), GRADES.index(r.label)) for r in replies]
    print(
        f"{len(examples)} replies, {sum(len(w.ids) for own, _ in examples for w in own)} tokens", flush=True
    )
    save_file(fit(encoder.network, examples), WEIGHTS)


if __name__ == "__main__":
    main()
