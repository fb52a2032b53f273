"""The processes that train together, and splitting a network over them with FSDP."""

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
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's run of the items. Neighbours stay together, since they share prompts."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather(self, own: Iterable[T]) -> list[T]:
        """Every process's items, in order, on every process."""
        if self.size == 1:
            return list(own)
        from accelerate.utils import gather_object

        return list(gather_object(list(own)))

    def leave(self) -> None:
        if self.size > 1:
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            torch.distributed.all_reduce(tensor)


def join(wanted: str) -> DistributedContext:
    device, size = pick_device(wanted), int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        return DistributedContext(device)
    from accelerate import PartialState

    state = PartialState(cpu=device.type == "cpu")
    if state.num_processes != size:  # each would train alone, and they would overwrite one folder
        raise InputError(f"{size} processes were started, and they cannot join on {device}. Start one.")
    return DistributedContext(device if device.type == "cpu" else state.device, state.process_index, size)


def shard(network: Any, team: DistributedContext) -> None:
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
