"""Two adjustments to torch itself, for what old programs do without going through Lite."""

from __future__ import annotations

from functools import wraps
from typing import Any

from fabric_compat._settings import read_overrides


def adjust_torch() -> None:
    import torch

    from fabric_compat.engines._plain_data import plain_data

    torch.serialization.add_safe_globals([(value, name) for name, value in plain_data().items()])
    _stay_on_cpu_when_told(torch.Tensor)


def _stay_on_cpu_when_told(cls: Any) -> None:
    """Under `--accelerator cpu`, make a hard-coded `.cuda()` leave tensors, and so models, where they are."""
    stock = cls.cuda
    if read_overrides().accelerator != "cpu" or hasattr(stock, "stays_on_cpu"):
        return

    @wraps(stock)
    def cuda(self: object, *args: object, **kwargs: object) -> object:
        from fabric_compat.translate._notes import Note
        from fabric_compat.translate._warn import warn

        warn(Note("FC302", ".cuda()", "`self.to_device(...)`"))
        return self

    vars(cuda)["stays_on_cpu"] = True
    cls.cuda = cuda
