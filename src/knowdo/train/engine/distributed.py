"""Data-parallel training under torchrun, and sharding a network over the processes with FSDP."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from knowdo.core.errors import InputError
from knowdo.models.local.loading import pick_device

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank, and the collective operations, which also work in a single process."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes files and reports progress."""
        return self.rank == 0

    def local_share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's slice of the items. Neighbours stay together, since they share prompts."""
        return items[
            len(items) * self.rank // self.world_size : len(items) * (self.rank + 1) // self.world_size
        ]

    def all_gather(self, items: Iterable[T]) -> list[T]:
        """Return the items of all processes, in the order of their ranks."""
        if self.world_size == 1:
            return list(items)
        from accelerate.utils import gather_object

        return list(gather_object(list(items)))

    def leave(self) -> None:
        """Wait for the other processes, and destroy the process group."""
        if self.world_size > 1:
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replace the tensor by its sum over all processes."""
        if self.world_size > 1:
            torch.distributed.all_reduce(tensor)


def init_distributed(wanted: str) -> DistributedContext:
    """Join the process group that torchrun started, if any. `wanted` is the `device` setting."""
    device, world_size = pick_device(wanted), int(os.environ.get("WORLD_SIZE", 1))
    if world_size == 1:
        return DistributedContext(device)
    from accelerate import PartialState

    state = PartialState(cpu=device.type == "cpu")
    if state.num_processes != world_size:  # each would train alone, and they would overwrite one folder
        raise InputError(f"{world_size} processes were started, and they cannot join on {device}. Start one.")
    return DistributedContext(
        device if device.type == "cpu" else state.device, state.process_index, world_size
    )


def apply_fsdp(network: Any, dist: DistributedContext) -> None:
    """Shard the network's blocks over the processes, in place."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(dist.device.type, (dist.world_size,))
    blocks = [m for m in network.modules() if type(m).__name__ in (network._no_split_modules or ())]
    for module in (*blocks, network):
        # FSDP averages gradients. Each process's loss is already its part of the mean, so they must add.
        part: Any = fully_shard(module, mesh=mesh)
        part.set_gradient_divide_factor(1.0)
        part.set_force_sum_reduction_for_comms(True)


def full_tensor(tensor: Any) -> torch.Tensor:
    """Return a tensor whole, gathering its shards if it has any."""
    full: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return full


def distribute_like(tensor: torch.Tensor, weights: Any) -> torch.Tensor:
    """Return a copy of a whole tensor, sharded as these weights are if it has their shape."""
    if not hasattr(weights, "device_mesh") or tensor.shape != weights.shape:
        return tensor.clone()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weights.device_mesh, weights.placements)
