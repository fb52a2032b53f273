"""One forward pass over a pack, giving the log-probabilities that separate prompts would."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from knowdo.models.local.model import ChoiceCompletion, Completion, continuations
from knowdo.models.local.packed import attend, use_attention
from knowdo.train.engine.packing import Pack

_NAME = "knowdo_pack"
_ROWS = 128  # neighbouring nodes have few ancestors between them, so each block reads only those


@dataclass(frozen=True)
class Scored:
    """An item's draws under a network: one entry for each written token, and one for each pick."""

    logprobs: torch.Tensor
    entropies: torch.Tensor
    state: torch.Tensor
    """The last layer at the end of the first prompt."""


@dataclass(frozen=True)
class _Block:
    columns: torch.Tensor
    visible: torch.Tensor


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    blocks: list[_Block],
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    outputs = []
    for block, rows in zip(blocks, query.split(_ROWS, 2), strict=True):
        keys, values = key.index_select(2, block.columns), value.index_select(2, block.columns)
        outputs.append(attend(rows, keys, values, block.visible, scaling, softcap))
    return torch.cat(outputs, 1), None


AttentionInterface.register(_NAME, _attention)


def score(network: Any, pack: Pack, temperature: float) -> list[Scored]:
    nodes = {
        (draw, branch): pack.nodes(draw, branch)
        for item in pack.items
        for draw in item
        for branch in draw.branches
    }
    rows = {node: row for row, node in enumerate(sorted({n for own in nodes.values() for n in own}))}
    logits, states = _forward(network, pack, list(rows))
    # The sampler tempers each token that it writes, but whole answers when it picks one.
    plain = logits.log_softmax(-1)
    tempered = plain if temperature == 1 else (logits / temperature).log_softmax(-1)
    with torch.no_grad():
        entropy = torch.special.entr(tempered.exp()).sum(-1)

    # One lookup for all: the gradient of each further one would be as large as the logits.
    places = [rows[node] for (_, branch), own in nodes.items() for node in own[: len(branch)]]
    tokens = [token for _, branch in nodes for token in branch]
    sizes = [len(branch) for _, branch in nodes]
    whole, warm = (dict(zip(nodes, t[places, tokens].split(sizes), strict=True)) for t in (plain, tempered))

    def answer(draw: ChoiceCompletion, branch: tuple[int, ...]) -> torch.Tensor:
        total: torch.Tensor = whole[draw, branch].sum()
        if longer := continuations(branch, draw.branches):
            after = plain[rows[nodes[draw, branch][-1]]]
            total = total + after.index_fill(0, torch.tensor(longer).to(after.device), -torch.inf).logsumexp(
                0
            )
        return total

    def drawn(draw: Completion) -> tuple[torch.Tensor, torch.Tensor]:
        if not isinstance(draw, ChoiceCompletion):
            return warm[draw, draw.tokens], entropy[[rows[node] for node in nodes[draw, draw.tokens]]]
        shares = (torch.stack([answer(draw, b) for b in draw.branches]) / temperature).log_softmax(0)
        return shares[draw.chosen][None], torch.special.entr(shares.detach().exp()).sum()[None]

    found = []
    for item in pack.items:
        logprobs, entropies = zip(*map(drawn, item), strict=True)
        first = rows[nodes[item[0], item[0].branches[0]][0]]
        found.append(Scored(torch.cat(logprobs), torch.cat(entropies), states[first]))
    return found


def _forward(network: Any, pack: Pack, wanted: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits and the last hidden states of the wanted nodes, both in float32."""
    device = network.device
    lines = [list(range(len(pack.tokens)))] if pack.shared else pack.lines()
    width = max(map(len, lines))
    # Padding goes on the right, where no real token can see it.
    ids = [[pack.tokens[node] for node in line] + [0] * (width - len(line)) for line in lines]
    where = {node: row * width + at for row, line in enumerate(lines) for at, node in enumerate(line)}
    states: list[torch.Tensor] = []

    def keep_wanted(head: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        states.append(inputs[0].flatten(0, 1)[[where[node] for node in wanted]].float())
        return states[0][None]

    inputs: dict[str, Any] = {"input_ids": torch.tensor(ids, device=device), "use_cache": False}
    with network.get_output_embeddings().register_forward_pre_hook(keep_wanted):
        if pack.shared:
            positions = torch.tensor([pack.positions], device=device)
            with use_attention(network, _NAME):
                output = network(**inputs, position_ids=positions, blocks=_blocks(pack, device))
        else:
            output = network(**inputs)
    return output.logits[0].float(), states[0]


def _blocks(pack: Pack, device: torch.device) -> list[_Block]:
    blocks = []
    for sees in torch.from_numpy(pack.ancestry()).split(_ROWS):
        columns = sees.any(0).nonzero()[:, 0]
        blocks.append(_Block(columns.to(device), torch.where(sees[:, columns], 0.0, -torch.inf).to(device)))
    return blocks
