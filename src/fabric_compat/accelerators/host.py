"""Facts about this machine's hardware. Each is looked up only on request, and none creates a CUDA context."""

from __future__ import annotations

from dataclasses import dataclass

from lightning.fabric.accelerators import MPSAccelerator

from fabric_compat.accelerators.cuda import count_gpus
from fabric_compat.accelerators.xla import has_tpu_chips, is_tpu_simulated
from fabric_compat.config.releases import Release
from fabric_compat.internals.fabric_launchers import _IS_INTERACTIVE
from fabric_compat.launch.clusters import detect_cluster


@dataclass(frozen=True)
class ThisHost:
    """The real machine, as `translate` sees it.

    Tests and `explain` describe other machines with the same properties.
    """

    release: Release

    @property
    def gpus(self) -> int:
        return count_gpus()

    @property
    def has_mps(self) -> bool:
        return bool(MPSAccelerator.is_available())

    @property
    def has_tpu(self) -> bool:
        return has_tpu_chips()

    @property
    def simulates_tpu(self) -> bool:
        return is_tpu_simulated()

    @property
    def is_notebook(self) -> bool:
        return bool(_IS_INTERACTIVE)

    def starts_processes(self, world_size: int) -> bool:
        return detect_cluster(self.release, world_size) is not None
