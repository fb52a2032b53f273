"""Refusing, before any weight is read, a training run that cannot fit."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from knowdo.core.errors import InputError
from knowdo.train.engine.team import Team
from knowdo.train.engine.weights import trained
from knowdo.train.settings import TrainSettings

_GB = 1e9


def check(outline: Any, settings: TrainSettings, copies: int, team: Team) -> None:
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
