"""The class to subclass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fabric_compat.comm.peers import Peers
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.metrics.synced import Synced


class Metric(Synced):
    """Lightning 1.2's `Metric`, on torchmetrics. Call `add_state` in the constructor, and write `update` and `compute`.

    `compute` combines the states of `process_group`, or else of one process for each part of the data. The ranks may
    have seen different amounts, or nothing. Further keywords are those of `torchmetrics.Metric`.
    """

    _is_element_first = True

    def __init__(
        self,
        compute_on_step: bool = True,
        dist_sync_on_step: bool = False,
        process_group: Any = None,
        dist_sync_fn: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(compute_on_step, bool):
            raise ValueError(f"`compute_on_step` must be True or False, not {compute_on_step!r}.")
        super().__init__(
            dist_sync_on_step=dist_sync_on_step, process_group=process_group, dist_sync_fn=dist_sync_fn, **kwargs
        )
        self.compute_on_step = compute_on_step
        start_heartbeat()

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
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

    def _has_company(self, peers: Peers, dist_sync_fn: Callable[..., Any] | None) -> bool:
        # A function of the program's own may need no process group, as Horovod's does not.
        is_by_hand = dist_sync_fn is not None and not torch.distributed.is_initialized()
        return is_by_hand or super()._has_company(peers, dist_sync_fn)
