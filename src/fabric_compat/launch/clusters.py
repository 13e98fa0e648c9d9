"""Detect the cluster environment of a job, and check that its task counts fit the program's settings."""

from __future__ import annotations

import os
import re
import subprocess
from functools import cache

from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LSFEnvironment,
    MPIEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from fabric_compat.config.releases import Release
from fabric_compat.internals.fabric_launchers import _IS_INTERACTIVE

_KUBEFLOW_SETS = ("KUBERNETES_PORT", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")
_TORCHRUN_SETS = ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# Slurm numbers the step of a batch script, and that of `salloc`'s shell, from here.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Slurm(SLURMEnvironment):
    """Fabric's Slurm environment without its checks, which reject `srun -n2`. `check_task_counts` replaces them."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def _is_slurm_task(world_size: int) -> bool:
    """Return whether `srun` started this process as a rank. A batch script or a shell has Slurm's variables too."""
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if "SLURM_NTASKS" not in os.environ or "SLURM_PROCID" not in os.environ or is_batch_script or _IS_INTERACTIVE:
        return False
    # `salloc` gives the job one of these names, and so does `srun --pty bash`.
    if (name := os.environ.get("SLURM_JOB_NAME")) not in ("bash", "interactive"):
        return True
    has_several_tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    is_shell = int(os.environ.get("SLURM_STEP_ID", 0)) >= _FIRST_SPECIAL_STEP or _is_in_slurm_terminal()
    if world_size == 1 or is_shell or not has_several_tasks:
        return False
    # Users also set the name to "bash" themselves, in order to let each task train alone.
    is_batch_job = os.environ.get("ENVIRONMENT") == "BATCH"
    return name == "interactive" or (not is_batch_job and _ask_for_job_name(os.environ.get("SLURM_JOB_ID", "")) == name)


def _is_in_slurm_terminal() -> bool:
    """Return whether this process has the terminal of `srun --pty`. The tasks of a later `srun` have none."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


@cache
def _ask_for_job_name(job: str) -> str | None:
    try:
        return subprocess.check_output(["squeue", "--noheader", "--format=%j", f"--jobs={job}"], text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def detect_cluster(release: Release, world_size: int) -> type[ClusterEnvironment] | None:
    """Return the environment of the launcher that started this job's processes, or `None` if we must start them."""
    # `srun torchrun` has one task for each machine. 1.8 and 1.9 took that for Slurm's job, and hung.
    has_task_for_each_rank = _is_slurm_task(world_size) and int(os.environ["SLURM_NTASKS"]) == world_size
    if TorchElasticEnvironment.detect() and not (release.launches_inside_a_slurm_task and has_task_for_each_rank):
        return TorchElasticEnvironment
    if _is_slurm_task(world_size):
        tasks = int(os.environ["SLURM_NTASKS"])
        is_alone_on_its_machine = tasks == 1 or ("NODE_RANK" in os.environ and set(_read_tasks_per_node()) == {1})
        if tasks == world_size or not (release.launches_inside_a_slurm_task and is_alone_on_its_machine):
            return Slurm
    if LSFEnvironment.detect():
        return LSFEnvironment
    if not release.detects_kubeflow:
        return MPIEnvironment if MPIEnvironment.detect() else None
    is_kubeflow = all(name in os.environ for name in _KUBEFLOW_SETS) and os.environ.keys().isdisjoint(_TORCHRUN_SETS)
    return KubeflowEnvironment if is_kubeflow else None


def _read_tasks_per_node() -> list[int]:
    """Return the number of tasks on each node. Slurm writes 2, 2, 2, 1 as `2(x3),1`."""
    if text := os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE"):
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
        return [int(count) for count, times in runs for _ in range(int(times or 1))]
    tasks = int(os.environ["SLURM_NTASKS"])
    nodes = int(os.environ.get("SLURM_NNODES") or tasks // int(os.environ.get("SLURM_NTASKS_PER_NODE") or tasks))
    return [tasks // nodes + (index < tasks % nodes) for index in range(nodes)]


def check_task_counts(cluster: ClusterEnvironment | None, devices: int, num_nodes: int) -> None:
    """Raise if the job's processes would wait for ranks that never start, or would each train alone as rank 0."""
    kinds = {cls.__name__ for cls in type(cluster).__mro__ if cls.__module__.startswith("lightning")}
    if "SLURMEnvironment" in kinds and _is_slurm_task(devices * num_nodes):
        _check_counts_match(
            "Slurm", _read_tasks_per_node(), devices, num_nodes, f"--nodes={num_nodes} --ntasks-per-node={devices}"
        )
    elif "TorchElasticEnvironment" in kinds and "LOCAL_WORLD_SIZE" in os.environ:
        local, world = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        counts = [local] * (world // local) + [world % local] * (world % local > 0)
        _check_counts_match("torchrun", counts, devices, num_nodes, f"--nnodes={num_nodes} --nproc-per-node={devices}")
    elif "LightningEnvironment" in kinds and cluster is not None and num_nodes > 1:
        _check_manual_launch(cluster.node_rank(), num_nodes)


def _check_counts_match(launcher: str, counts: list[int], devices: int, num_nodes: int, options: str) -> None:
    if counts == [devices] * num_nodes:
        return
    if len(set(counts)) > 1:
        raise ValueError(
            f"{launcher} started unequal numbers of processes on its machines ({', '.join(map(str, counts))}), but "
            f"devices={devices} holds for each. Start it with `{options}`."
        )
    settings = {"devices": (devices, counts[0]), "num_nodes": (num_nodes, len(counts))}
    wrong = {name: values for name, values in settings.items() if values[0] != values[1]}
    has = ", ".join(f"{name}={given}" for name, (given, _) in wrong.items())
    flags = " ".join(f"--{name.replace('_', '-')} {started}" for name, (_, started) in wrong.items())
    raise ValueError(
        f"{launcher} started {counts[0]} process(es) on each of {len(counts)} machine(s), but the program has {has}. "
        f"Start it with `{options}`, or pass `{flags}` to `fabric-compat run`."
    )


def _check_manual_launch(node_rank: int, num_nodes: int) -> None:
    if not 0 <= node_rank < num_nodes:
        raise ValueError(f"NODE_RANK={node_rank} does not fit num_nodes={num_nodes}. Count the machines from 0.")
    if "MASTER_PORT" not in os.environ:
        raise ValueError(
            f"num_nodes={num_nodes} needs the address of the main node, but MASTER_PORT is not set. Start the program "
            "with `srun` or `torchrun`, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each machine."
        )
