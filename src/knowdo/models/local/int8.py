"""Runs a network's linear layers in 8-bit integers, which is faster than bfloat16 on x86 and half the size.

Each row of weights and each token's activations get a scale of their own. A few channels of a language model
are far larger than the rest, and would use up the 8 bits. So both sides are first rotated by a Hadamard
matrix, which spreads those channels out and leaves the product unchanged (QuaRot, Ashkboos et al., 2024).
"""

import math
from functools import cache
from typing import Any

import torch
from scipy.linalg import hadamard

from knowdo.core.errors import InputError

_ROTATED_CHANNELS = 64
_ROWS_AT_ONCE = 64  # of weights, so that the float32 copy stays in the processor's cache
_ZERO_POINT = 128  # oneDNN's fast kernel takes unsigned activations


def require_int8(device: torch.device) -> None:
    """Raise InputError unless the device has VNNI. Older instructions overflow on sums of 8-bit products."""
    capabilities = torch.cpu.get_capabilities()
    if device.type != "cpu" or not (capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")):
        raise InputError(
            "dtype=int8 needs an x86 processor with VNNI instructions, and device=cpu. "
            "Use --set dtype=auto, or a quantised gguf: model."
        )


def quantise(network: Any) -> None:
    """Replace the network's linear layers with 8-bit ones."""
    head = network.get_output_embeddings()
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear:
                setattr(parent, name, Int8Linear(child, widen=child is head))


def is_quantised(network: Any) -> bool:
    """Whether `quantise` has been applied to the network."""
    return any(isinstance(layer, Int8Linear) for layer in network.modules())


class Int8Linear(torch.nn.Module):
    """A linear layer with 8-bit weights and activations. With `widen`, its output is float32."""

    def __init__(self, layer: torch.nn.Linear, widen: bool) -> None:
        super().__init__()
        weights = torch.empty(layer.weight.shape, dtype=torch.int8)
        scales = torch.empty(len(weights), 1)
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            weights[rows], scales[rows] = _rotate_and_round(layer.weight[rows])
        self._weights = torch.ops.onednn.qlinear_prepack(weights, None)
        self._scales, self._zeros = scales.flatten(), torch.zeros(len(scales), dtype=torch.long)
        self._dtype = torch.float32 if widen else layer.weight.dtype
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the layer's output."""
        rounded, scales = _rotate_and_round(x.flatten(0, -2))
        product: torch.Tensor = torch.ops.onednn.qlinear_pointwise(
            rounded.add_(_ZERO_POINT).to(torch.uint8),
            *(1.0, _ZERO_POINT, self._weights, self._scales, self._zeros),
            *(None, 1.0, 0, torch.float32, "none", [], ""),
        )
        output: torch.Tensor = product.mul_(scales).to(self._dtype).unflatten(0, x.shape[:-1])
        return output if self.bias is None else output + self.bias


def _rotate_and_round(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rotated rows as whole numbers from -127 to 127, and the scale of each row."""
    size = math.gcd(rows.shape[1], _ROTATED_CHANNELS)
    rotated = (rows.reshape(-1, size) @ _hadamard(size, rows.dtype)).view(rows.shape)
    steps = rotated.abs().amax(1, keepdim=True).float().clamp_(min=1e-12).div_(127)
    return rotated.float().div_(steps).round_(), steps / math.sqrt(size)


@cache
def _hadamard(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(hadamard(size)).to(dtype)
