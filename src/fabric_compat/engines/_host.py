"""What this machine has. Each fact is looked up only if it is asked for, and none creates a CUDA context."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import torch
from lightning.fabric.accelerators import MPSAccelerator

from fabric_compat.engines._clusters import detect_cluster
from fabric_compat.engines._private import IS_INTERACTIVE
from fabric_compat.releases import Release


@dataclass(frozen=True)
class ThisHost:
    release: Release

    @property
    def gpus(self) -> int:
        return torch.cuda.device_count()

    @property
    def has_mps(self) -> bool:
        return bool(MPSAccelerator.is_available())

    @property
    def has_tpu(self) -> bool:
        # Counting chips reads PCI ids. Every other question to torch-xla goes to a cloud metadata server.
        return find_spec("torch_xla") is not None and import_module("torch_xla._internal.tpu").num_available_chips() > 0

    @property
    def is_notebook(self) -> bool:
        return bool(IS_INTERACTIVE)

    def starts_processes(self, world_size: int) -> bool:
        return detect_cluster(self.release, world_size) is not None
