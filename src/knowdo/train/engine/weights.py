"""Which of a network's weights are trained, and whether training them fits in memory."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from knowdo.core.errors import InputError
from knowdo.core.seeds import derive_seed
from knowdo.train.engine.distributed import DistributedContext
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
            torch.manual_seed(derive_seed(seed, "lora"))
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


_GB = 1e9


def check(outline: Any, settings: TrainSettings, copies: int, team: DistributedContext) -> None:
    """`outline` is the network without its weights, and `copies` counts its frozen copies.

    Activations are left out, so this is the least that the run needs.
    """
    weights = sum(p.numel() for p in outline.parameters())
    changed = sum(p.numel() for p in trained(outline, settings))
    own = weights + changed * (3 if settings.optimiser == "adamw" else 1)
    need = 4 * (own / (team.size if settings.shard else 1) + copies * weights)
    if need > (have := _capacity(team.device)):
        raise InputError(
            f"Training {weights / 1e6:,.0f} million weights needs at least {need / _GB:,.1f} GB, and "
            f"{team.device} has {have / _GB:,.1f} GB for this process. Try --set lora=16 or a smaller model."
        )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.mem_get_info(device)[1])
    total = float(psutil.virtual_memory().total)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no container, or no limit
            total = min(total, int(Path(limit).read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_exhausted(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
