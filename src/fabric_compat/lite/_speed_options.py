"""Check the `compile` and `prefetch` options, and say where they cannot work."""

from __future__ import annotations

import torch
from lightning.fabric.accelerators import CUDAAccelerator, XLAAccelerator
from lightning.fabric.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, Strategy
from torch.utils.data import DataLoader

from fabric_compat.config.settings import SpeedOptions
from fabric_compat.diagnostics.warning import warn_on_rank_zero
from fabric_compat.distribution.dtensor.strategy import MeshStrategy

_PREFETCH = "`--prefetch` (`prefetch=True`)"


def check_speed_options(options: SpeedOptions, strategy: Strategy) -> None:
    if options.compile and not _supports_compile(strategy):
        instead = ", or call `model.compile()` before `setup`" if isinstance(strategy, MeshStrategy) else ""
        raise ValueError(
            f"`--compile` (`compile=True`) works on one device and under DDP, not with {type(strategy).__name__}. "
            f"Leave it out{instead}."
        )
    if options.prefetch and not isinstance(strategy.accelerator, CUDAAccelerator):
        found = type(strategy.accelerator).__name__
        warn_on_rank_zero(f"{_PREFETCH} has no effect: it copies batches to a CUDA device, and this job uses {found}.")


def _supports_compile(strategy: Strategy) -> bool:
    """Return whether `compile` works. Other engines swap weights around each layer, or trace the model themselves."""
    is_engine = isinstance(strategy, (DeepSpeedStrategy, MeshStrategy)) or isinstance(
        strategy.accelerator, XLAAccelerator
    )
    return isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) and not is_engine


def can_prefetch(loader: DataLoader[object], device: torch.device, move: bool) -> bool:
    if device.type != "cuda":  # The constructor has already warned.
        return False
    if not move:
        warn_on_rank_zero(f"{_PREFETCH} has no effect on a loader that is set up with `move_to_device=False`.")
    elif not (loader.num_workers and loader.pin_memory):
        warn_on_rank_zero(
            f"{_PREFETCH} does little for a loader with num_workers={loader.num_workers} and "
            f"pin_memory={loader.pin_memory}. Only workers load ahead, and only pinned memory is copied without a wait."
        )
    return move
