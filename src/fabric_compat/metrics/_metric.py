"""`Metric`, the base class for a program's own metrics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from fabric_compat.comm.peers import Peers
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.metrics.synced import Synced


class Metric(Synced):
    """Lightning 1.2's `Metric`, on torchmetrics. Call `add_state` in the constructor, and write `update` and `compute`.

    `compute` combines the states of all ranks, which may have seen different amounts of data, or none.

    Args:
        compute_on_step: Whether calling the metric returns the value of that batch.
        dist_sync_on_step: Whether that value is computed over all ranks.
        process_group: The ranks to combine. The default is one process for each shard of the data.
        dist_sync_fn: A function that gathers a state, in place of ours.
        kwargs: The other keywords of `torchmetrics.Metric`.

    Example:
        >>> import torch
        >>> from fabric_compat.metrics import Metric
        >>> class Count(Metric):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")
        ...     def update(self, batch):
        ...         self.total += len(batch)
        ...     def compute(self):
        ...         return self.total
        >>> Count()(torch.zeros(3))
        tensor(3)
    """

    _is_element_first = True

    def __init__(
        self,
        compute_on_step: bool = True,
        dist_sync_on_step: bool = False,
        process_group: ProcessGroup | None = None,
        dist_sync_fn: Callable[..., object] | None = None,
        **kwargs: object,
    ) -> None:
        if not isinstance(compute_on_step, bool):
            raise ValueError(f"`compute_on_step` must be True or False, not {compute_on_step!r}.")
        super().__init__(
            dist_sync_on_step=dist_sync_on_step, process_group=process_group, dist_sync_fn=dist_sync_fn, **kwargs
        )
        self.compute_on_step = compute_on_step
        start_heartbeat()

    @torch.jit.unused
    def forward(self, *args: object, **kwargs: object) -> Any:
        """Add a batch, and return the value of that batch alone, or `None` with `compute_on_step=False`."""
        if self.compute_on_step:
            return super().forward(*args, **kwargs)
        self.update(*args, **kwargs)
        return None

    def reset(self) -> None:
        """Put every state back to its default."""
        # torchmetrics would empty a list in place, although the program may hold it, or have replaced it by a tensor.
        vars(self).update({name: [] for name, default in self._defaults.items() if isinstance(default, list)})
        super().reset()

    def _has_other_ranks(self, peers: Peers, dist_sync_fn: Callable[..., object] | None) -> bool:
        # A function of the program's own may need no process group, as Horovod's does not.
        is_by_hand = dist_sync_fn is not None and not torch.distributed.is_initialized()
        return is_by_hand or super()._has_other_ranks(peers, dist_sync_fn)
