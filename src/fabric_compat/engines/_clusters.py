"""Cluster environments: which one an old release would have picked, and 1.5's way of writing one."""

from __future__ import annotations

import os

from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LSFEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from fabric_compat.releases import Release

_KUBEFLOW_SETS = ("KUBERNETES_PORT", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")
_TORCHRUN_SETS = ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def detect_cluster(release: Release, world_size: int) -> type[ClusterEnvironment] | None:
    """The launcher that started this job's processes, in the old order, or `None` if we have to start them."""
    under_torchrun = TorchElasticEnvironment.detect()
    if "SLURM_NTASKS" in os.environ and os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        fits = os.environ["SLURM_NTASKS"] == str(world_size)
        # `srun torchrun` with fewer tasks than ranks can only mean torchrun; 1.8 and 1.9 hung there.
        if fits or (release.cluster_detection == "slurm first" and not under_torchrun):
            return SLURMEnvironment
    if under_torchrun:
        return TorchElasticEnvironment
    if all(name in os.environ for name in _KUBEFLOW_SETS) and not any(name in os.environ for name in _TORCHRUN_SETS):
        return KubeflowEnvironment
    return LSFEnvironment if LSFEnvironment.detect() else None
