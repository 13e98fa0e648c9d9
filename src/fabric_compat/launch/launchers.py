"""Start ranks as Fabric does, by running the script again or by spawning, but under our supervisor."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from subprocess import Popen
from typing import Any, Protocol, runtime_checkable

from lightning.fabric.plugins.environments import ClusterEnvironment

from fabric_compat.internals.fabric_launchers import (
    _check_bad_cuda_fork,
    _check_missing_main_guard,
    _GlobalStateSnapshot,
    _set_num_threads_if_needed,
    start_child_scripts,
    start_method,
)
from fabric_compat.launch.hydra import pass_on_sweep_folder
from fabric_compat.launch.supervisor.script import start_scripts
from fabric_compat.launch.supervisor.spawn import run_ranks
from fabric_compat.launch.supervisor.status_directory import StatusDirectory
from fabric_compat.utils import patches


class MultiProcessStrategy(Protocol):
    """What launching needs of a strategy with several ranks. Fabric's DDP, FSDP and DeepSpeed strategies have it."""

    cluster_environment: ClusterEnvironment
    num_nodes: int
    num_processes: int


@runtime_checkable
class StartsOwnProcesses(Protocol):
    """A strategy whose engine starts the ranks itself, as torch-xla does."""

    def call_on_cores(self, function: Callable[[], None]) -> None: ...


def _can_supervise(launcher: object, stock_name: str) -> bool:
    return os.name == "posix" and type(launcher).__name__ == stock_name


def start_other_scripts(strategy: Any) -> int:
    """Run the script again for each further rank of this machine, unless a launcher has.

    Return how many were started.
    """
    launcher, cluster = strategy.launcher, strategy.cluster_environment

    def start() -> list[Popen[bytes]]:
        with pass_on_sweep_folder():
            return start_child_scripts(launcher)

    if not _can_supervise(launcher, "_SubprocessScriptLauncher") or cluster.creates_processes_externally:
        launcher.launch(lambda: None)
    else:
        cluster.validate_settings(num_devices=launcher.num_processes, num_nodes=launcher.num_nodes)
        if launcher.num_processes > 1:
            start_scripts(start, cluster.node_rank() * launcher.num_processes)
        else:
            start()
        _set_num_threads_if_needed(launcher.num_processes)
    return len(getattr(launcher, "procs", ()))


@dataclass(frozen=True)
class _InNewProcess:
    function: Callable[[], None]
    count: int
    inherited: _GlobalStateSnapshot | None

    def __call__(self, local_rank: int) -> None:
        if self.inherited is not None:
            self.inherited.restore()
        _set_num_threads_if_needed(self.count)
        patches.JOB_VARIABLES.set_item(os.environ, "LOCAL_RANK", str(local_rank))
        self.function()


def call_in_new_processes(strategy: Any, function: Callable[[], None], status: StatusDirectory) -> None:
    """Call `function` in one new process for each rank of this machine, and wait for them all.

    If a signal ends this process meanwhile, `status` is removed.
    """
    if isinstance(strategy, StartsOwnProcesses):
        strategy.call_on_cores(function)
        return
    if not _can_supervise(strategy.launcher, "_MultiProcessingLauncher"):
        strategy.launcher.launch(function)
        return
    method, count = start_method(strategy) or "spawn", strategy.num_processes
    if method == "spawn":
        _check_missing_main_guard()
    else:
        _check_bad_cuda_fork()
    patches.JOB_VARIABLES.set_item(os.environ, "MASTER_PORT", str(strategy.cluster_environment.main_port))
    first = strategy.cluster_environment.node_rank() * count
    inherited = _GlobalStateSnapshot.capture() if method == "spawn" else None
    run_ranks(_InNewProcess(function, count, inherited), range(first, first + count), method, status)
