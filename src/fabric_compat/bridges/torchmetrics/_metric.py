"""The base of the old classification metrics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchmetrics.utilities.distributed import gather_all_tensors

from fabric_compat.bridges.torchmetrics._inputs import InputKind
from fabric_compat.bridges.torchmetrics._subclasses import OldBase
from fabric_compat.comm.collectives import all_gather_objects


class OldMetric(OldBase):
    """A metric without `task`. Its subclasses also derive from today's class of their name, for `isinstance`."""

    is_differentiable: bool | None = False
    higher_is_better: bool | None = True
    full_state_update: bool | None = False
    _kind: InputKind | None = None

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return object.__new__(cls)  # Today's `__new__` asks for the task.

    def __init__(self, *args: object, task: object = None, **kwargs: object) -> None:
        if task is not None:
            raise TypeError(f"{type(self).__name__} has the arguments of torchmetrics 0.10. Remove `task={task!r}`.")
        super().__init__(*args, **kwargs)

    def _remember_kind(self, kind: InputKind) -> None:
        if self._kind not in (None, kind):
            raise ValueError(
                f"{type(self).__name__} got a {kind.describe()} batch after {InputKind(self._kind or 0).describe()} "
                "ones. Use a separate metric for each kind of input."
            )
        self._kind = kind

    def _concatenate(self, state: Tensor | list[Tensor]) -> Tensor:
        """Return a list state as one tensor. After a sync, it is one already."""
        if not len(state):
            raise RuntimeError(f"{type(self).__name__} has no samples. Call `update` before `compute`.")
        return torch.cat(state) if isinstance(state, list) else state

    def sync(self, dist_sync_fn: Callable[..., object] | None = None, *args: Any, **kwargs: Any) -> None:
        if dist_sync_fn is None and any(isinstance(default, list) for default in self._defaults.values()):
            dist_sync_fn = _gather_from_idle_ranks_too
        super().sync(dist_sync_fn, *args, **kwargs)


def _gather_from_idle_ranks_too(tensor: Tensor, group: ProcessGroup | None = None) -> list[Tensor]:
    """Gather a state. A rank without a batch offers an empty float vector, which must first match the others."""
    layouts = all_gather_objects((tensor.shape[1:], tensor.dtype) if tensor.numel() else None, group)
    layout = next(filter(None, layouts), None)
    if layout is None:
        return [tensor]
    if not tensor.numel():
        tensor = tensor.new_empty((0, *layout[0]), dtype=layout[1])
    return gather_all_tensors(tensor, group)
