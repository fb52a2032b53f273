"""Replaces a network's linear layers with ones that are faster on x86 processors, or more exact."""

import ctypes
from contextlib import suppress
from typing import Any

import torch

_HALF_ERROR = 2.0**-24  # the smallest step of float16, which only the tiniest bfloat16 values fall between
_ROWS_AT_ONCE = 1024


class PrepackedLinear(torch.nn.Module):
    """Weights laid out once for oneDNN, which about doubles the speed of small batches on x86."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, None)
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> Any:
        """Return the layer's output."""
        return torch.ops.mkldnn._linear_pointwise(
            x.to(self.weight.dtype), self.weight, self.bias, "none", [], ""
        )

    def unpacked(self) -> torch.nn.Linear:
        """Return an ordinary layer with these weights."""
        return _plain_layer(self.weight.to_dense(), self.bias)


class HalfWeightLinear(torch.nn.Module):
    """Computes in float32 from weights that are stored in 16 bits, which halves the memory that a pass reads.

    It is for weights that were published in 16 bits, so that nothing is lost.
    """

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(layer.weight, layer.bias)
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> Any:
        """Return the layer's output."""
        return torch.ops.quantized.linear_dynamic_fp16(x.float(), self._packed)

    def unpacked(self) -> torch.nn.Linear:
        """Return an ordinary layer with these weights."""
        return _plain_layer(torch.ops.quantized.linear_unpack_fp16(self._packed)[0].float(), self.bias)


FastLinear = PrepackedLinear | HalfWeightLinear


def _plain_layer(weight: torch.Tensor, bias: torch.nn.Parameter) -> torch.nn.Linear:
    layer = _CastingLinear(1, 1, device="meta")
    layer.weight, layer.bias = torch.nn.Parameter(weight, False), bias
    return layer


def _fastest(layer: torch.nn.Linear) -> FastLinear:
    parts = layer.weight.split(_ROWS_AT_ONCE)
    if layer.weight.dtype == torch.float32 and all((p - p.half()).abs().max() <= _HALF_ERROR for p in parts):
        with suppress(RuntimeError, AttributeError):  # this build has no FBGEMM
            return HalfWeightLinear(layer)
    return PrepackedLinear(layer)


class _CastingLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.to(self.weight.dtype))


def prepack_linear_layers(network: Any) -> list[tuple[torch.nn.Module, str, FastLinear]]:
    """Replace the linear layers where the processor allows, and return each new one with its place."""
    swapped: list[tuple[torch.nn.Module, str, FastLinear]] = []
    if network.device.type != "cpu" or not torch.cpu.get_capabilities().get("avx2"):
        return swapped
    kinds = (torch.nn.Linear, _CastingLinear)
    places = [
        (m, name) for m in network.modules() for name, child in m.named_children() if type(child) in kinds
    ]
    with suppress(RuntimeError, AttributeError):  # no such kernel in this build or precision
        for parent, name in places:
            layer = _fastest(getattr(parent, name))
            setattr(parent, name, layer)
            swapped.append((parent, name, layer))
            _return_freed_memory()
    return swapped


def _return_freed_memory() -> None:
    """glibc keeps the blocks of replaced weights, which would leave a second copy of the model resident."""
    with suppress(OSError, AttributeError, TypeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(0)


def use_float32_head(network: Any) -> None:
    """Compute logits in float32: in 16 bits they move in steps of about 0.1, and close answers tie."""
    head = network.get_output_embeddings()
    if type(head) is torch.nn.Linear:
        wide = _CastingLinear(head.in_features, head.out_features, head.bias is not None, device="meta")
        wide.load_state_dict({name: w.float() for name, w in head.state_dict().items()}, assign=True)
        network.set_output_embeddings(wide.requires_grad_(False))
