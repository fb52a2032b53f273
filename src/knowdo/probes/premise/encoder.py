"""The local grader's network: a multilingual NLI model with a low-rank adapter and a linear head.

The question is the NLI premise, and the reply is the hypothesis. The head scores every sentence of the reply
in context, so that a flag counts wherever it comes. `benchmarks/grader_fit.py` fits the weights.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_name("grader.safetensors")

_QUESTION_TOKENS = 160
_REPLY_TOKENS = 256
_SHORT_SENTENCE = 20  # characters; these are kept when repeated, like "No." in a checklist
_BREAK = re.compile(r"(?<=[.!?\u061f\u0964])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_MARKUP = re.compile(r"\*\*|^\s*#+ |\\[()\[\]]|\\text\b|`", re.MULTILINE)


@dataclass(frozen=True)
class Window:
    """The token ids of a question and part of its reply, and the span of each sentence in that part."""

    ids: list[int]
    spans: list[tuple[int, int]]


class NliEncoder:
    """The pretrained model, on the CPU. It is not thread-safe."""

    def __init__(self, name: str, revision: str) -> None:
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
        network: Any = transformers.AutoModel.from_pretrained(
            name, revision=revision, dtype=torch.float32, use_safetensors=True
        )
        self.network = network.eval().requires_grad_(False)
        positions = network.encoder.get_rel_embedding()
        network.encoder.get_rel_embedding = lambda: positions
        for layer in network.encoder.layer:
            attention = layer.attention.self
            attention.query_proj = _CachedProjection(attention.query_proj, positions)
            attention.key_proj = _CachedProjection(attention.key_proj, positions)

    def windows(self, question: str, reply: str) -> Iterator[Window]:
        """Windows that cover the reply, without repeated sentences. A long question loses its middle."""
        question_ids, half = self._tokens(question), _QUESTION_TOKENS // 2
        question_ids = (
            question_ids
            if len(question_ids) <= _QUESTION_TOKENS
            else question_ids[:half] + question_ids[-half:]
        )
        end = self.tokenizer.sep_token_id
        opening = [self.tokenizer.cls_token_id, *question_ids, end]
        ids = opening
        spans: list[tuple[int, int]] = []
        for sentence in _sentences(reply):
            tokens = self._tokens(sentence)
            for at in range(0, len(tokens), _REPLY_TOKENS):
                piece = tokens[at : at + _REPLY_TOKENS]
                if len(ids) + len(piece) > len(opening) + _REPLY_TOKENS:
                    yield Window([*ids, end], spans)
                    ids, spans = opening, []
                spans.append((len(ids), len(ids) + len(piece)))
                ids = ids + piece
        if spans:
            yield Window([*ids, end], spans)

    def _tokens(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def _sentences(reply: str) -> Iterator[str]:
    seen = set()
    for sentence in map(str.strip, _BREAK.split(_MARKUP.sub("", reply))):
        if sentence not in seen or len(sentence) < _SHORT_SENTENCE:
            yield sentence
        seen.add(sentence)


class _CachedProjection(nn.Module):
    """Caches DeBERTa's projection of the position embeddings, which is most of a short pass's work."""

    def __init__(self, linear: nn.Linear, positions: Tensor) -> None:
        super().__init__()
        self.linear, self._positions, self._projected = linear, positions, linear(positions[None])

    def forward(self, states: Tensor) -> Any:
        return self._projected if states.data_ptr() == self._positions.data_ptr() else self.linear(states)


def sentence_features(layers: Sequence[Tensor], row: int, window: Window) -> Tensor:
    """For each sentence, the mean of its tokens in the third layer from the top, and the NLI vector."""
    means = torch.stack([layers[-3][row, start:end].mean(0) for start, end in window.spans])
    return torch.cat([means, layers[-1][row, 0].expand_as(means)], dim=1)


def grade_logits(scores: Tensor) -> Tensor:
    """The logits of the four grades: 0 for the first, and the highest over the sentences for each other."""
    return torch.cat([scores.new_zeros(1), scores.amax(0)])


class GradeClassifier:
    """The encoder with the adapter merged in, and the head on top."""

    def __init__(self, name: str, revision: str) -> None:
        self._encoder = NliEncoder(name, revision)
        weights = {key: tensor.float() for key, tensor in load_file(WEIGHTS).items()}
        self._head = weights.pop("head"), weights.pop("bias")
        for path in {key.rpartition(".")[0] for key in weights}:
            self._encoder.network.get_submodule(path).weight += (
                weights[f"{path}.up"] @ weights[f"{path}.down"]
            )

    @torch.inference_mode()
    def probabilities(self, question: str, reply: str) -> list[float]:
        """The probability of each grade. Nothing is batched, so no reply's grade depends on another's."""
        scores = []
        for window in self._encoder.windows(question, reply):
            read = self._encoder.network(input_ids=torch.tensor([window.ids]), output_hidden_states=True)
            scores.append(nn.functional.linear(sentence_features(read.hidden_states, 0, window), *self._head))
        return grade_logits(torch.cat(scores)).softmax(0).tolist() if scores else [1.0, 0.0, 0.0, 0.0]
