"""What `Lite` and the Trainer both do with their ranks: spawn them, and join this process to the job."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities import move_data_to_device

from fabric_compat.comm.data_axis import set_mesh_data_axis
from fabric_compat.comm.rank_monitor import start_heartbeat, stop_heartbeat
from fabric_compat.config.releases import Release
from fabric_compat.diagnostics.errors import convert_errors
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import Filter, export_filters, install_filters, warn
from fabric_compat.internals.fabric_launchers import start_method
from fabric_compat.launch.clusters import check_task_counts
from fabric_compat.launch.hydra import join_sweep_job
from fabric_compat.launch.launchers import call_in_new_processes
from fabric_compat.launch.rendezvous import rendezvous_for
from fabric_compat.launch.shared_memory import find_trainable_module, unshare_weights
from fabric_compat.launch.supervisor.status_directory import StatusDirectory
from fabric_compat.utils.exiting import pause_at_exit
from fabric_compat.utils.rng import GLOBAL_GENERATORS, get_states, set_states
from fabric_compat.utils.types import StateDict


def check_job(strategy: Any, cluster: ClusterEnvironment | None, release: Release) -> None:
    """Raise the release's kind of error if the cluster has started other processes than the strategy expects."""
    if not torch.distributed.is_initialized():  # Otherwise this is a later launch inside a job that has been checked.
        processes, nodes = (getattr(strategy, name, 1) for name in ("num_processes", "num_nodes"))
        with convert_errors(release):
            check_task_counts(cluster, processes, nodes)


def warn_of_unshared_weights(strategy: Any, release: Release, reachable: object, replacement: str) -> None:
    """Warn if the release's spawned ranks would all have trained the one model that `reachable` holds."""
    shares = start_method(strategy) == "spawn" and strategy.root_device.type == "cpu"
    if shares and release.shared_weights_under_spawn and (model := find_trainable_module(reachable)) is not None:
        warn(Note("FC404", f"{type(model).__name__}(...)", replacement))


def join_job(strategy: Any) -> None:
    """Make the strategy's process group once every rank has arrived, and start to watch for deadlocks."""
    if getattr(strategy, "world_size", 1) > 1:
        set_mesh_data_axis(None)
    with rendezvous_for(strategy):
        type(strategy).setup_environment(strategy)
    if torch.distributed.is_initialized():
        pause_at_exit()
    if getattr(strategy, "world_size", 1) > 1:
        start_heartbeat()
        join_sweep_job()


@dataclass
class _SpawnedCall:
    """The function that each spawned process runs.

    The result travels in a file, because a pipe would block on a large one and a tensor in shared memory dies with its
    process.
    """

    strategy: Any
    function: Callable[[], object]
    result: Path
    filters: list[Filter]
    carries_generators: bool
    # Set by unpickling: a spawned process's generators, before Fabric gives it the parent's.
    own_generators: StateDict | None = None

    def __setstate__(self, fields: StateDict) -> None:
        vars(self).update(fields, own_generators=get_states(GLOBAL_GENERATORS))

    def __call__(self) -> None:
        if self.own_generators is not None and start_method(self.strategy) != "fork":
            install_filters(self.filters)
            if self.strategy.root_device.type == "cpu":
                unshare_weights(gc.get_objects())
            if not self.carries_generators:
                set_states(GLOBAL_GENERATORS, self.own_generators)
        try:
            outcome = {"value": self.function()}
        except SystemExit as stop:
            if stop.code:
                raise
            outcome = {}  # The rank exited with code 0. Fabric would wait for its result for ever.
        if getattr(self.strategy, "local_rank", 0) == 0:
            torch.save(move_data_to_device(outcome, "cpu"), self.result)
        stop_heartbeat()


def spawn_ranks(strategy: Any, function: Callable[[], object], *, carries_generators: bool) -> Any:
    """Call `function` in a new process for each rank of this machine, and return what the first of them returns."""
    with StatusDirectory.create() as status:
        call = _SpawnedCall(strategy, function, Path(status.folder, "result.pt"), export_filters(), carries_generators)
        call_in_new_processes(strategy, call, status)
        outcome = torch.load(call.result, weights_only=False)
    if "value" not in outcome:
        raise SystemExit(0)
    return outcome["value"]
