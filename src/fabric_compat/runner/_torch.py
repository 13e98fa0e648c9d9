"""Two adjustments to torch itself, for what old programs do without going through Lite."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

from fabric_compat._settings import read_overrides

# The classes with a `cuda` method of their own. That of `torch.nn.Module` only calls its tensors'.
CUDA_METHODS = {
    "torch": "Tensor",
    "lightning.fabric.utilities.device_dtype_mixin": "_DeviceDtypeModuleMixin",
    "lightning_fabric.utilities.device_dtype_mixin": "_DeviceDtypeModuleMixin",
}


def allow_plain_data() -> None:
    import torch

    from fabric_compat.engines._plain_data import plain_data

    torch.serialization.add_safe_globals([(value, name) for name, value in plain_data().items()])


def stay_on_cpu_when_told() -> None:
    """Under `--accelerator cpu`, make a hard-coded `.cuda()` leave tensors and models where they are."""
    for module, name in CUDA_METHODS.items() if _told_to_stay() else ():
        if cls := getattr(sys.modules.get(module), name, None):
            _replace_cuda(cls)


def _told_to_stay() -> bool:
    return read_overrides().accelerator == "cpu"


def _replace_cuda(cls: Any) -> None:
    stock = cls.cuda
    if hasattr(stock, "stays_on_cpu"):
        return

    @wraps(stock)
    def cuda(self: object, *args: object, **kwargs: object) -> object:
        from fabric_compat.translate._notes import Note
        from fabric_compat.translate._warn import warn

        if not _told_to_stay():  # A later `install` chose other hardware.
            return stock(self, *args, **kwargs)
        warn(Note("FC302", ".cuda()", "`self.to_device(...)`"))
        return self

    vars(cuda)["stays_on_cpu"] = True
    cls.cuda = cuda
