"""LoRA adapters: adding them to a network of any architecture, turning them off, and merging them in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.pytorch_utils import Conv1D

_FUSED_OUTPUT = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""The architectures whose `out_proj` PEFT refuses to adapt, since a fused kernel may read its weight."""


def add_adapters(network: Any, rank: int, frozen_layers: Sequence[str], seed: int) -> None:
    """Add adapters to the linear layers and the fused experts that are not in the frozen layers."""
    frozen = tuple(f"{name}." for name in frozen_layers)
    modules = [name for name in _linear_layers(network) if not name.startswith(frozen)]
    experts = [
        name
        for name, weights in network.named_parameters()
        if weights.ndim == 3 and "expert" in name and not name.startswith(frozen)
    ]
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules, target_parameters=experts)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        inject_adapter_in_model(config, network)
    for layer in network.modules():
        if isinstance(layer, LoraLayer):  # autocast would only cast the inputs back
            layer.cast_input_dtype_enabled = False
    network.eval()


def _linear_layers(network: Any) -> Iterator[str]:
    """Yield the names of the linear layers on which an adapter takes effect.

    A state-space layer reads the weight of its `dt_proj` and never calls it. A router returns its choice of
    experts, and not a product.
    """
    bypassed = ("dt_proj", "out_proj") if network.config.model_type in _FUSED_OUTPUT else ("dt_proj",)
    for name, module in network.named_modules():
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) and "Router" not in type(module).__name__
        if is_linear and module is not network.get_output_embeddings() and not name.endswith(bypassed):
            yield name


@contextmanager
def adapters_off(network: Any) -> Iterator[None]:
    """Within the block, the network is the one that training began with."""
    layers = [layer for layer in network.modules() if isinstance(layer, BaseTunerLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def merge_adapters(network: Any) -> None:
    """Add each adapter to its weights, and remove it."""
    # The adapters of fused experts wrap one another, so the innermost goes first.
    for name, layer in reversed(list(network.named_modules())):
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())
