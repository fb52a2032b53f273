"""Splitting a network over the processes with FSDP."""

from typing import Any

import torch

from knowdo.train.engine.team import Team


def shard(network: Any, team: Team) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(team.device.type, (team.size,))
    blocks = [m for m in network.modules() if type(m).__name__ in (network._no_split_modules or ())]
    for module in (*blocks, network):
        # FSDP averages gradients. Each process's loss is already its part of the mean, so they must add.
        part: Any = fully_shard(module, mesh=mesh)
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)


def whole(tensor: Any) -> torch.Tensor:
    found: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return found


def like(tensor: torch.Tensor, weights: Any) -> torch.Tensor:
    """A whole tensor, split as these weights are if it has their shape."""
    if not hasattr(weights, "device_mesh") or tensor.shape != weights.shape:
        return tensor.clone()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weights.device_mesh, weights.placements)
