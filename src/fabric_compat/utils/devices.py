"""Find the GPUs and the TPU core that this process uses, without creating a context on any other."""

from __future__ import annotations

import os
import sys
from importlib import import_module

import torch
import torch.distributed as dist


def list_used_gpus() -> list[int]:
    """Return the indices of the GPUs on which this process has had a tensor."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]


def find_own_gpu() -> torch.device:
    """Return this rank's GPU. That need not be the current one, because a program may never call `set_device`."""
    world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if world is not None and world.bound_device_id is not None:
        return world.bound_device_id
    if torch.cuda.is_initialized() and (current := torch.cuda.current_device()):  # type: ignore[no-untyped-call]
        return torch.device("cuda", current)
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))) if world is not None else 0
    candidates = list_used_gpus() or range(torch.cuda.device_count())
    return torch.device("cuda", local_rank if local_rank in candidates else min(candidates, default=0))


def name_device(device: torch.device) -> str:
    """Return a name that means the same on every rank: `cuda` for the rank's own GPU, and `cuda:N` for another."""
    return str(device) if device.type == "cuda" and device != find_own_gpu() else device.type


def find_named_device(name: str) -> torch.device | None:
    """Reverse `name_device`. Return `None` if this process has no such kind of device."""
    device = torch.device(name)
    if device.type == "cuda" and torch.cuda.is_available():
        return find_own_gpu() if device.index is None or device.index >= torch.cuda.device_count() else device
    if device.type == "xla" and is_xla_running():
        return torch.device(import_module("torch_xla").device())
    return device if device.type == "mps" and torch.backends.mps.is_available() else None


def is_xla_running() -> bool:
    """Return whether torch-xla's runtime has started. Nearly any other call to torch-xla would start it."""
    return (xla := sys.modules.get("torch_xla")) is not None and bool(xla._XLAC._xla_runtime_is_initialized())


class XLAGenerator:
    """The random state of this thread's XLA device, with the methods of `random.Random` that copy it."""

    def getstate(self) -> int:
        """Return the state. The device also has a seed for its next step, which cannot be read and is set to match."""
        self.setstate(state := int(import_module("torch_xla.core.xla_model").get_rng_state()))
        return state

    def setstate(self, state: int) -> None:
        import_module("torch_xla.core.xla_model").set_rng_state(state)


def flush_xla() -> None:
    """Run the work that torch-xla has put off, if it is in use.

    That work may include collectives, so a core that ran it alone in order to read a tensor would hang. The step is not
    ended, because that would reseed the device and change all later random numbers.
    """
    if is_xla_running():
        xla = import_module("torch_xla")
        xla._XLAC._xla_sync_live_tensors(str(xla.device()), [], False)
