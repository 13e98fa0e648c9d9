"""Set up metrics and gather samples. The imports are lazy, so that programs without metrics start faster."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.nn import Module

from fabric_compat.comm.peers import find_peers
from fabric_compat.diagnostics.errors import convert_errors
from fabric_compat.lite._launch import spawns
from fabric_compat.lite._state import LiteState


def set_up_metrics(state: LiteState, metrics: tuple[Module, ...]) -> None:
    from fabric_compat.metrics.synced import attach_metrics

    with convert_errors(state.release):
        state.fabric.require_launched()
        if spawns(state) and not state.started:
            raise RuntimeError(
                "`setup_metrics` needs this process's device, which it has only in `run`. Call it there."
            )
        attach_metrics(metrics, state.strategy, state.strategy.root_device)


def gather_samples(state: LiteState, data: object, as_objects: bool) -> object:
    from fabric_compat.metrics.gathering import gather_without_padding

    state.fabric.require_launched()
    return gather_without_padding(data, find_peers(state.strategy), state.strategy.root_device, as_objects)


def check_gather(state: LiteState, data: object, group: Any) -> None:
    from fabric_compat.comm.shapes import check_equal_shapes

    # Unlike a metric, `all_gather` spans all processes of a mesh.
    peers = find_peers(state.strategy, dist.group.WORLD if group is None else group)
    check_equal_shapes(data, peers)
