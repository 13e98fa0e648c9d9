"""Fabric's two ways of starting ranks, under our watch in place of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from subprocess import Popen
from typing import Any

from fabric_compat.internals.private import (
    GlobalState,
    refuse_bad_fork,
    refuse_missing_main_guard,
    share_out_threads,
    start_child_scripts,
    start_method,
)
from fabric_compat.launch.supervisor.script import start_scripts
from fabric_compat.launch.supervisor.spawn import run_ranks
from fabric_compat.strategies.xla import XLAStrategy


def _is_watchable(launcher: object, stock_name: str) -> bool:
    return os.name == "posix" and type(launcher).__name__ == stock_name


def start_other_scripts(strategy: Any) -> int:
    """Run the script again for each further rank of this machine, unless someone else has. Returns how many."""
    launcher, cluster = strategy.launcher, strategy.cluster_environment

    def start() -> list[Popen[bytes]]:
        return start_child_scripts(launcher)

    if not _is_watchable(launcher, "_SubprocessScriptLauncher") or cluster.creates_processes_externally:
        launcher.launch(lambda: None)
    else:
        cluster.validate_settings(num_devices=launcher.num_processes, num_nodes=launcher.num_nodes)
        if launcher.num_processes > 1:
            start_scripts(start, cluster.node_rank() * launcher.num_processes)
        else:
            start()
        share_out_threads(launcher.num_processes)
    return len(getattr(launcher, "procs", ()))


@dataclass(frozen=True)
class _InNewProcess:
    function: Callable[[], None]
    count: int
    inherited: Any

    def __call__(self, local_rank: int) -> None:
        if self.inherited is not None:
            self.inherited.restore()
        share_out_threads(self.count)
        os.environ["LOCAL_RANK"] = str(local_rank)
        self.function()


def call_in_new_processes(strategy: Any, function: Callable[[], None]) -> None:
    if isinstance(strategy, XLAStrategy):
        strategy.call_on_cores(function)
        return
    if not _is_watchable(strategy.launcher, "_MultiProcessingLauncher"):
        strategy.launcher.launch(function)
        return
    method, count = start_method(strategy) or "spawn", strategy.num_processes
    if method == "spawn":
        refuse_missing_main_guard()
    else:
        refuse_bad_fork()
    os.environ["MASTER_PORT"] = str(strategy.cluster_environment.main_port)
    first = strategy.cluster_environment.node_rank() * count
    inherited = GlobalState.capture() if method == "spawn" else None
    run_ranks(_InNewProcess(function, count, inherited), range(first, first + count), method)
