"""Packs prompts and replies into a tree of tokens, and scores them all in one forward pass.

What the sequences share is computed once, and the log-probabilities are those that separate passes would
give. An item is a sequence of completions that belong together, such as a rationale and the answer after it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface

from knowdo.models.local.chat import Tokens
from knowdo.models.local.model import ChoiceCompletion, Completion, continuations
from knowdo.models.local.packed import attend, use_attention

ROOT = -1

_ATTENTION_NAME = "knowdo_pack"
_ENTROPY_ROWS = 32  # at once, so that no further tensor is as large as the logits
_CPU_BLOCK_ROWS = 128  # neighbouring nodes have few ancestors between them, so each block reads only those
_UNFUSED_COLUMNS = 2048  # beyond this, the weights that a backward pass keeps would take too much memory
_GPU_BLOCK_ROWS = 4096  # a GPU spends its time on starting each operation, and not on the arithmetic


class Pack:
    """The tokens of some items as a prefix tree, in which a node comes after its parent.

    A reply's last token has no node, since nothing is predicted from it. If `shared`, the tree goes through
    the network as one row without padding. Otherwise each path from the root to a leaf is a row of its own.
    """

    def __init__(self, items: Sequence[Sequence[Completion]] = (), shared: bool = True) -> None:
        self.shared = shared
        self.items: list[Sequence[Completion]] = []
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        self._prefixes: dict[Tokens, int] = {}
        for item in items:
            self.add(item)

    def add(self, item: Sequence[Completion]) -> None:
        """Add an item's tokens to the tree."""
        self.items.append(item)
        for completion in item:
            for branch in completion.branches:
                self.nodes(completion, branch)

    def nodes(self, completion: Completion, branch: Tokens) -> list[int]:
        """Return the node that predicts each token of a branch, and one more if another branch extends it."""
        if completion.prefix not in self._prefixes:
            self._prefixes[completion.prefix] = self._walk(ROOT, completion.prefix)[-1]
        is_extended = isinstance(completion, ChoiceCompletion) and continuations(branch, completion.branches)
        return self._walk(self._prefixes[completion.prefix], branch if is_extended else branch[:-1])

    def _walk(self, node: int, tokens: Tokens) -> list[int]:
        nodes = [node]
        for token in tokens:
            parent, node = node, self._children.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.parents.append(parent)
                self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
            nodes.append(node)
        return nodes

    def attention_mask(self) -> NDArray[np.bool_]:
        """Return the mask in which each node sees itself and its ancestors."""
        mask = np.eye(len(self.tokens), dtype=bool)
        for node, parent in enumerate(self.parents):
            if parent != ROOT:
                mask[node, :node] = mask[parent, :node]
        return mask

    def paths(self) -> list[list[int]]:
        """Return the nodes from the root to each leaf."""
        paths = []
        for leaf in sorted(set(range(len(self.tokens))) - set(self.parents)):
            path = [leaf]
            while self.parents[path[-1]] != ROOT:
                path.append(self.parents[path[-1]])
            paths.append(path[::-1])
        return paths


def longest_sequence(item: Sequence[Completion]) -> int:
    """Return the length in tokens of an item's longest prompt and reply."""
    return max(len(completion.prefix) + max(map(len, completion.branches)) for completion in item)


def make_packs(items: Sequence[Sequence[Completion]], max_tokens: int, max_length: int) -> Iterator[Pack]:
    """Yield packs of the items, in order, each of at most `max_tokens` tokens or else of one item.

    An item that is longer than `max_length` goes alone, through the model's own attention.
    """
    pack = Pack()
    for item in items:
        if longest_sequence(item) > max_length:
            yield from [pack] if pack.items else []
            yield Pack([item], shared=False)
            pack = Pack()
            continue
        pack.add(item)
        if len(pack.tokens) > max_tokens and len(pack.items) > 1:
            yield Pack(pack.items[:-1])
            pack = Pack([item])
    yield from [pack] if pack.items else []


@dataclass(frozen=True)
class TokenScores:
    """An item's scores under a network: one for each generated token, and one for each chosen answer."""

    logprobs: torch.Tensor
    entropies: torch.Tensor
    hidden_state: torch.Tensor
    """The last layer's output at the end of the item's first prompt, which the value head reads."""
    distributions: Callable[[], torch.Tensor]
    """Returns the log-probabilities of the whole vocabulary at each token of the item's first reply."""


def score_pack(network: Any, pack: Pack, temperature: float) -> list[TokenScores]:
    """Run one forward pass, and return the scores of each item in the pack."""
    nodes = {
        (completion, branch): pack.nodes(completion, branch)
        for item in pack.items
        for completion in item
        for branch in completion.branches
    }
    rows = {
        node: row
        for row, node in enumerate(sorted({n for branch_nodes in nodes.values() for n in branch_nodes}))
    }
    logits, states = _forward(network, pack, list(rows))
    # The sampler applies the temperature to each token of free text, but to whole answers when it picks one.
    untempered = logits.log_softmax(-1)
    tempered = untempered if temperature == 1 else (logits / temperature).log_softmax(-1)
    with torch.no_grad():
        entropy = torch.cat([-(p.softmax(-1) * p).nansum(-1) for p in tempered.split(_ENTROPY_ROWS)])

    # All tokens are looked up at once, since each lookup has a gradient as large as the logits.
    token_rows = [
        rows[node] for (_, branch), branch_nodes in nodes.items() for node in branch_nodes[: len(branch)]
    ]
    tokens = [token for _, branch in nodes for token in branch]
    sizes = [len(branch) for _, branch in nodes]
    answer_logprobs, text_logprobs = (
        dict(zip(nodes, t[token_rows, tokens].split(sizes), strict=True)) for t in (untempered, tempered)
    )

    def answer_score(completion: ChoiceCompletion, branch: tuple[int, ...]) -> torch.Tensor:
        total: torch.Tensor = answer_logprobs[completion, branch].sum()
        if longer := continuations(branch, completion.branches):
            after = untempered[rows[nodes[completion, branch][-1]]]
            stopping = after.index_fill(0, torch.tensor(longer).to(after.device), -torch.inf)
            total = total + stopping.logsumexp(0)
        return total

    def score_completion(completion: Completion) -> tuple[torch.Tensor, torch.Tensor]:
        if not isinstance(completion, ChoiceCompletion):
            return text_logprobs[completion, completion.tokens], entropy[
                [rows[node] for node in nodes[completion, completion.tokens]]
            ]
        choice = (
            torch.stack([answer_score(completion, b) for b in completion.branches]) / temperature
        ).log_softmax(0)
        return choice[completion.chosen][None], torch.special.entr(choice.detach().exp()).sum()[None]

    scores = []
    for item in pack.items:
        logprobs, entropies = zip(*map(score_completion, item), strict=True)
        first = [rows[node] for node in nodes[item[0], item[0].branches[0]]]
        distributions = partial(untempered.__getitem__, first)
        scores.append(TokenScores(torch.cat(logprobs), torch.cat(entropies), states[first[0]], distributions))
    return scores


def _forward(network: Any, pack: Pack, wanted: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits and the last hidden states of the wanted nodes, both in float32."""
    device = network.device
    paths = [list(range(len(pack.tokens)))] if pack.shared else pack.paths()
    width = max(map(len, paths))
    # Padding goes on the right, where no real token can see it.
    ids = [[pack.tokens[node] for node in path] + [0] * (width - len(path)) for path in paths]
    where = {node: row * width + at for row, path in enumerate(paths) for at, node in enumerate(path)}
    states: list[torch.Tensor] = []

    def keep_wanted(head: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        states.append(inputs[0].flatten(0, 1)[[where[node] for node in wanted]].float())
        return states[0][None]

    inputs: dict[str, Any] = {"input_ids": torch.tensor(ids, device=device), "use_cache": False}
    with network.get_output_embeddings().register_forward_pre_hook(keep_wanted):
        if pack.shared:
            positions = torch.tensor([pack.positions], device=device)
            with use_attention(network, _ATTENTION_NAME):
                output = network(**inputs, position_ids=positions, blocks=_attention_blocks(pack, device))
        else:
            output = network(**inputs)
    return output.logits[0].float(), states[0]


@dataclass(frozen=True)
class _Block:
    columns: torch.Tensor
    visible: torch.Tensor


def _attention_blocks(pack: Pack, device: torch.device) -> list[_Block]:
    blocks, rows = [], _CPU_BLOCK_ROWS if device.type == "cpu" else _GPU_BLOCK_ROWS
    for mask in torch.from_numpy(pack.attention_mask()).to(device).split(rows):
        columns = mask.any(0).nonzero()[:, 0]
        blocks.append(_Block(columns, torch.where(mask[:, columns], 0.0, -torch.inf)))
    return blocks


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
    is_cpu_autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    for block, rows in zip(blocks, query.split(len(blocks[0].visible), 2), strict=True):
        keys, values = key.index_select(2, block.columns), value.index_select(2, block.columns)
        if is_cpu_autocast and softcap is None and len(block.columns) <= _UNFUSED_COLUMNS:
            outputs.append(_attend_unfused(rows, keys, values, block.visible, scaling))
        else:
            outputs.append(attend(rows, keys, values, block.visible, scaling, softcap))
    return torch.cat(outputs, 1), None


def _attend_unfused(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor, scaling: float | None
) -> torch.Tensor:
    """Attention by plain products. In bfloat16 on an AMD CPU, the fused kernel is three times slower."""
    folded = q.reshape(len(q), k.shape[1], -1, q.shape[-1]) * (scaling or q.shape[-1] ** -0.5)
    # Taking the mean off the keys changes no weight, and leaves smaller scores to round.
    scores = folded @ (k - k.detach().mean(2, keepdim=True)).mT
    weights = (scores.view(*q.shape[:3], -1) + visible.to(scores.dtype)).softmax(-1)
    return (weights.view_as(scores) @ v).reshape(*q.shape[:3], -1).transpose(1, 2)


AttentionInterface.register(_ATTENTION_NAME, _attention)
