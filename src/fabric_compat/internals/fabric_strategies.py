"""Private names of Fabric's strategies."""

from __future__ import annotations

from datetime import timedelta

from lightning.fabric.strategies import Strategy

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("lightning", needed_for="Distributed training"):
    from lightning.fabric.strategies.strategy import _BackwardSyncControl, _Sharded

__all__ = ["_BackwardSyncControl", "_Sharded"]


def get_collective_timeout(strategy: Strategy) -> timedelta:
    return getattr(strategy, "_timeout", None) or timedelta(minutes=30)


def set_default_backend(strategy: Strategy, backend: str) -> bool:
    """Set the process group's backend, unless the strategy has no group or has chosen one.

    Return whether it was set.
    """
    if getattr(strategy, "_process_group_backend", "none") is not None:
        return False
    vars(strategy)["_process_group_backend"] = backend
    return True
