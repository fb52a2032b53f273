"""Choosing the fastest way to run a network that still gives its own answers."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import torch

from knowdo.models.local.backend import Backend, PlainBackend, Query
from knowdo.models.local.chat import Chat, Tokens
from knowdo.models.local.packed import PackedBackend, lanes_for

# Past these lengths a model masks or rotates by rules that the packed backend does not apply.
_WINDOWS = ("sliding_window", "attention_chunk_size", "original_max_position_embeddings", "floor_scale")
_ATTENTION_ONLY = {"full_attention", "sliding_attention", "chunked_attention"}


def sample_of(chat: Chat) -> Tokens:
    return chat.encode("Two roads lead to the harbour, and one is much shorter than the other.")[:24]


def best_backend(network: Any, sample: Tokens, capacity: int) -> Backend:
    """The packed backend if it reproduces the plain one on `sample`, otherwise the plain one."""
    if network.device.type == "cpu" and network.dtype != torch.float32:
        _widen_head(network)
    if not (reach := _reach(network)):
        return PlainBackend(network)
    agrees = _agreement(network, sample, reach)
    swapped = _prepack(network)
    if agrees():
        return PackedBackend(network, capacity, reach, lanes_for(network.device))
    for parent, name, layer in swapped:
        setattr(parent, name, layer.unpacked())
    return PackedBackend(network, capacity, reach) if swapped and agrees() else PlainBackend(network)


def packed_reach(network: Any, sample: Tokens) -> int:
    """Up to what length sequences may share a pass, with the network left as it is. Zero if none may."""
    reach = _reach(network)
    return reach if reach and _agreement(network, sample, reach)() else 0


def _reach(network: Any) -> int:
    config = network.config.get_text_config()
    if (
        not network.is_backend_compatible()
        or set(getattr(config, "layer_types", None) or ()) - _ATTENTION_ONLY
    ):
        return 0
    rope = getattr(config, "rope_parameters", None) or {}
    windows = [getattr(config, name, None) or rope.get(name) for name in _WINDOWS]
    return min((int(window) for window in windows if window), default=2**62)


def _agreement(network: Any, sample: Tokens, reach: int) -> Callable[[], bool]:
    """A test of whether the packed backend gives what the plain one gives now."""
    plain, half = PlainBackend(network), len(sample) // 2
    paths = tuple(sorted({(), sample[:1], sample[:2], sample[-1:]}))
    rounds = [Query(sample[:half]), Query(sample[::-1], paths)], [Query(sample, paths)]
    expected = {query: rows for queries in rounds for query, rows in plain.run(queries).items()}

    def agrees() -> bool:
        packed = PackedBackend(network, 4 * len(sample), reach)
        try:
            found = {query: rows for queries in rounds for query, rows in packed.run(queries).items()}
        except Exception:
            return False
        tolerance = 1e-3 if network.dtype == torch.float32 else 0.25
        return all(
            float((rows.exp() * (rows - found[query]).abs().nan_to_num(torch.inf)).sum(-1).max()) < tolerance
            for query, rows in expected.items()
        )

    return agrees


class _PrepackedLinear(torch.nn.Module):
    """Weights laid out once for oneDNN, which about doubles the speed of small batches on x86."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, None)
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(
            x.to(self.weight.dtype), self.weight, self.bias, "none", [], ""
        )

    def unpacked(self) -> torch.nn.Linear:
        layer = _CastingLinear(1, 1, device="meta")
        layer.weight, layer.bias = torch.nn.Parameter(self.weight.to_dense(), False), self.bias
        return layer


class _CastingLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.to(self.weight.dtype))


def _prepack(network: Any) -> list[tuple[torch.nn.Module, str, _PrepackedLinear]]:
    swapped: list[tuple[torch.nn.Module, str, _PrepackedLinear]] = []
    if network.device.type != "cpu" or not torch.cpu.get_capabilities().get("avx2"):
        return swapped
    kinds = (torch.nn.Linear, _CastingLinear)
    places = [
        (m, name) for m in network.modules() for name, child in m.named_children() if type(child) in kinds
    ]
    with contextlib.suppress(RuntimeError, AttributeError):  # no such kernel in this build or precision
        for parent, name in places:
            layer = _PrepackedLinear(getattr(parent, name))
            setattr(parent, name, layer)
            swapped.append((parent, name, layer))
            _return_freed_memory()
    return swapped


def _return_freed_memory() -> None:
    """glibc keeps the blocks of replaced weights, which would leave a second copy of the model resident."""
    with contextlib.suppress(OSError, AttributeError, TypeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(0)


def _widen_head(network: Any) -> None:
    """Compute logits in float32: in 16 bits they move in steps of about 0.1, and close answers tie."""
    head = network.get_output_embeddings()
    if type(head) is torch.nn.Linear:
        wide = _CastingLinear(head.in_features, head.out_features, head.bias is not None, device="meta")
        wide.load_state_dict({name: w.float() for name, w in head.state_dict().items()}, assign=True)
        network.set_output_embeddings(wide.requires_grad_(False))
