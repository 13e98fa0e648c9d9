"""Private names of Fabric's launchers."""

from __future__ import annotations

from subprocess import Popen

from lightning.fabric.strategies import Strategy

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("lightning", needed_for="Starting processes"):
    from lightning.fabric.strategies.launchers.multiprocessing import (
        _check_bad_cuda_fork,
        _check_missing_main_guard,
        _GlobalStateSnapshot,
    )
    from lightning.fabric.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
    from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
    from lightning.fabric.utilities.imports import _IS_INTERACTIVE

__all__ = [
    "_IS_INTERACTIVE",
    "_GlobalStateSnapshot",
    "_SubprocessScriptLauncher",
    "_check_bad_cuda_fork",
    "_check_missing_main_guard",
    "_set_num_threads_if_needed",
]


def start_method(strategy: Strategy) -> str | None:
    """Return how the strategy starts its processes, such as "popen" or "spawn", or `None` if it starts none."""
    if strategy.launcher is None:
        return None
    return getattr(strategy.launcher, "_start_method", "popen")


def start_child_scripts(launcher: _SubprocessScriptLauncher) -> list[Popen[bytes]]:
    launcher._call_children_scripts()
    return list(launcher.procs)
