"""The group of ranks that pool their samples, and the gathers between them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.comm.data_axis import get_data_axis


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
        if self.size == 1 or self.is_xla or any(name in dist.get_backend(self.group) for name in ("gloo", "mpi")):
            return torch.device("cpu")
        return torch.accelerator.current_accelerator() or torch.device("cpu")

    @property
    def callers(self) -> Peers:
        """All ranks that make a call together. On a mesh, they span several groups of peers."""
        return Peers(dist.get_rank(), dist.get_world_size()) if self.is_whole_job else self

    def gather_numbers(self, own: Sequence[int]) -> list[list[int]]:
        """Return each peer's list of integers. The lists must be equally long."""
        return torch.stack(self._all_gather(torch.tensor(own, dtype=torch.int64, device=self.device))).tolist()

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
    # Any other call to torch-xla would start its runtime.
    if (xla := sys.modules.get("torch_xla")) is None or not xla._XLAC._xla_runtime_is_initialized():
        return Peers()
    runtime = import_module("torch_xla.runtime")
    return Peers(runtime.global_ordinal(), runtime.world_size(), is_xla=True) if runtime.world_size() > 1 else Peers()
