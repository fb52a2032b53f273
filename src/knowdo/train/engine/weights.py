"""Which of a network's weights are trained."""

import re
from typing import Any

import torch

from knowdo.core.errors import InputError
from knowdo.core.seeds import derive
from knowdo.train.settings import TrainSettings


def unfreeze(network: Any, settings: TrainSettings, seed: int) -> None:
    """Mark what is to be trained, adding the adapters if it is they."""
    if settings.lora:
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(
            r=settings.lora,
            lora_alpha=2 * settings.lora,
            target_modules="all-linear",
            exclude_modules="|".join(rf"{re.escape(name)}\..*" for name in _kept(network, settings)) or None,
        )
        with torch.random.fork_rng():
            torch.manual_seed(derive(seed, "lora"))
            inject_adapter_in_model(config, network)
        network.eval()
        return
    network.requires_grad_(False)
    for weight in trained(network, settings):
        weight.requires_grad_(True)


def trained(network: Any, settings: TrainSettings) -> set[torch.Tensor]:
    """Those of the network's own weights that change. It may be an outline."""
    kept = [network.get_submodule(name) for name in _kept(network, settings)]
    if settings.lora:
        return set()
    ends = [network.get_input_embeddings(), network.get_output_embeddings()]
    if settings.layers:  # a table of positions would take the backward pass through every layer
        kept += [one for one in network.modules() if isinstance(one, torch.nn.Embedding) and one not in ends]
    kept += [] if settings.embeddings else ends
    return set(network.parameters()) - {weight for one in kept for weight in one.parameters()}


def _kept(network: Any, settings: TrainSettings) -> list[str]:
    """The names of the layers below those that are trained."""
    if not settings.layers:
        return []
    depth = getattr(network.config.get_text_config(), "num_hidden_layers", 0)
    stacks = [
        name
        for name, one in network.named_modules()
        if isinstance(one, torch.nn.ModuleList) and len(one) == depth
    ]
    if not stacks:
        raise InputError("This model has no single stack of layers to count. Drop --set layers.")
    if settings.layers > depth:
        raise InputError(f"layers is {settings.layers}, and the model has {depth}. Lower it, or drop it.")
    return [f"{stacks[0]}.{at}" for at in range(depth - settings.layers)]
