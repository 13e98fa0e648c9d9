"""The processes that pool their samples, and how bytes travel between them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.comm.data_axis import get_data_axis


@dataclass(frozen=True)
class Peers:
    index: int = 0
    size: int = 1
    group: Any = None
    # Whether every rank of the job makes the call, so that a roll call can name those that do not.
    is_whole_job: bool = False
    # torch-xla's cores have no process group, and two of them may be threads of one process.
    is_xla: bool = False

    @property
    def device(self) -> torch.device:
        """Where the backend wants its tensors."""
        if self.size == 1 or self.is_xla or any(name in dist.get_backend(self.group) for name in ("gloo", "mpi")):
            return torch.device("cpu")
        return torch.accelerator.current_accelerator() or torch.device("cpu")

    @property
    def callers(self) -> Peers:
        """All who make a call together. On a mesh, these are several groups of peers."""
        return Peers(dist.get_rank(), dist.get_world_size()) if self.is_whole_job else self

    def numbers(self, own: Sequence[int]) -> list[list[int]]:
        """Each peer's numbers, of which all have equally many."""
        return torch.stack(self._equal_rows(torch.tensor(own, dtype=torch.int64, device=self.device))).tolist()

    def buffers(self, own: Tensor, longest: int) -> list[Tensor]:
        """Each peer's bytes, with zeros after the shorter ones."""
        return self._equal_rows(torch.cat([own, own.new_zeros(longest - len(own))]))

    def _equal_rows(self, own: Tensor) -> list[Tensor]:
        if self.size == 1:
            return [own]
        if self.is_xla:
            received = import_module("torch_xla.core.xla_model").rendezvous("metrics", own.numpy().tobytes())
            return [torch.frombuffer(bytearray(each), dtype=own.dtype) for each in received]
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own, self.group)
        return rows


def find_peers(strategy: object = None, group: Any = None) -> Peers:
    """The members of `group`, or else one process for each part of the data."""
    if strategy is not None and getattr(strategy, "world_size", 1) == 1:
        return Peers()
    if not dist.is_initialized():
        return _cores()
    if group is None:
        axis = get_data_axis(strategy)
        return Peers(axis.index, axis.size, axis.group, is_whole_job=True)
    if (index := dist.get_rank(group)) < 0:
        return Peers()
    return Peers(index, dist.get_world_size(group), group, is_whole_job=group is dist.group.WORLD)


def _cores() -> Peers:
    # Any other question would start the runtime.
    if (xla := sys.modules.get("torch_xla")) is None or not xla._XLAC._xla_runtime_is_initialized():
        return Peers()
    runtime = import_module("torch_xla.runtime")
    return Peers(runtime.global_ordinal(), runtime.world_size(), is_xla=True) if runtime.world_size() > 1 else Peers()
