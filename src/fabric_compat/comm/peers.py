"""The group of ranks that pool their samples, and the gathers between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.comm.all_ranks import sum_over_ranks
from fabric_compat.comm.collectives import has_cpu_backend, is_distributed
from fabric_compat.comm.data_axis import get_data_axis
from fabric_compat.utils.devices import find_own_gpu, is_xla_running


@dataclass(frozen=True)
class Peers:
    """One rank for each shard of the data. The default is a single process."""

    index: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None
    # Whether every rank of the job makes the call, so that `require_all_ranks` can name those that do not.
    is_whole_job: bool = False
    # torch-xla's cores have no process group, and two of them may be threads of one process.
    is_xla: bool = False

    @property
    def device(self) -> torch.device:
        """The device on which the backend needs its tensors."""
        if self.size == 1 or self.is_xla or has_cpu_backend(self.group):
            return torch.device("cpu")
        accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
        return find_own_gpu() if accelerator.type == "cuda" else accelerator

    @property
    def callers(self) -> Peers:
        """All ranks that make a call together. On a mesh, they span several groups of peers."""
        return Peers(dist.get_rank(), dist.get_world_size()) if self.is_whole_job else self

    def gather_numbers(self, own: Sequence[int]) -> list[list[int]]:
        """Return each peer's list of integers. The lists must be equally long."""
        return torch.stack(self._all_gather(torch.tensor(own, dtype=torch.int64, device=self.device))).tolist()

    def sum_on_host(self, value: int, call: str, *, because: str) -> int:
        """Return the sum of the peers' values, each below `VALUE_LIMIT`, without making the host wait for a GPU.

        Under NCCL the values go through the store. A group without rank 0 cannot rely on it, since rank 0 may be gone.
        """
        if self.device.type != "cpu" and 0 in dist.get_process_group_ranks(self.group or dist.group.WORLD):
            return sum_over_ranks(value, call, because=because, group=self.group)
        return sum(number for (number,) in self.gather_numbers([value]))

    def gather_buffers(self, own: Tensor, longest: int) -> list[Tensor]:
        """Return each peer's bytes, padded with zeros to the length `longest`."""
        return self._all_gather(torch.cat([own, own.new_zeros(longest - len(own))]))

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        if self.size == 1:
            return [own]
        if self.is_xla:
            received = import_module("torch_xla.core.xla_model").rendezvous("metrics", own.numpy().tobytes())
            return [torch.frombuffer(bytearray(data), dtype=own.dtype) for data in received]
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own, self.group)
        return rows


def find_all_ranks() -> Peers:
    """Return all ranks of the job, or all its TPU cores."""
    return Peers(dist.get_rank(), dist.get_world_size(), is_whole_job=True) if is_distributed() else _find_xla_peers()


def find_peers(strategy: object = None, group: dist.ProcessGroup | None = None) -> Peers:
    """Return the members of `group`, or by default one rank for each shard of the data."""
    if strategy is not None and getattr(strategy, "world_size", 1) == 1:
        return Peers()
    if not dist.is_initialized():
        return _find_xla_peers()
    if group is None:
        axis = get_data_axis(strategy)
        return Peers(axis.index, axis.size, axis.group, is_whole_job=True)
    if (index := dist.get_rank(group)) < 0:
        return Peers()
    return Peers(index, dist.get_world_size(group), group, is_whole_job=group is dist.group.WORLD)


def _find_xla_peers() -> Peers:
    if not is_xla_running():
        return Peers()
    runtime = import_module("torch_xla.runtime")
    return Peers(runtime.global_ordinal(), runtime.world_size(), is_xla=True) if runtime.world_size() > 1 else Peers()
