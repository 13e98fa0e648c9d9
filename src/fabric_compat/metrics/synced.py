"""A mixin that syncs a torchmetrics metric across ranks.

Setting a metric up adds it, and cloning or pickling keeps it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, cast

import torch
from torch.nn import Module, ModuleDict, ModuleList
from torchmetrics import Metric, MetricCollection, NormalizedRootMeanSquaredError
from torchmetrics.metric import jit_distributed_available
from torchmetrics.utilities.distributed import gather_all_tensors

from fabric_compat.comm.peers import Peers
from fabric_compat.comm.rank_monitor import start_heartbeat
from fabric_compat.metrics._computing import compute_over_ranks, has_own_sync, holds_states, sync_states
from fabric_compat.metrics._groups import may_share_states
from fabric_compat.metrics._link import Link, Linked, list_metrics, list_modules
from fabric_compat.metrics._updating import call_without_padding, update_state
from fabric_compat.utils.classes import Reduction, make_subclass

Function = Callable[..., object]


class Synced(Linked, Metric):
    _is_element_first = False

    def _wrap_update(self, update: Function) -> Function:
        return _wrap_without_padding(self, super()._wrap_update(update))

    def _wrap_compute(self, compute: Function) -> Function:
        return _wrap_over_ranks(self, super()._wrap_compute(compute))

    @torch.jit.unused
    def forward(self, *args: object, **kwargs: object) -> object:
        return call_without_padding(self, super().forward, (args, kwargs), has_value=True)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        _unshare(self)

    def reset(self) -> None:
        super().reset()
        if not update_state.is_updating:  # `forward` resets, and then puts the states back.
            for metric in list_metrics(self):
                vars(metric).update(_ticket=None, _rows_by_update=None, _refusal=None)

    def sync(
        self,
        dist_sync_fn: Function | None = None,
        process_group: object = None,
        should_sync: bool = True,
        distributed_available: Function | None = None,
    ) -> None:
        if not should_sync or self._is_synced:
            return super().sync(dist_sync_fn, process_group, should_sync, distributed_available)
        peers = self._peers(process_group)
        if not (distributed_available() if distributed_available else self._has_other_ranks(peers, dist_sync_fn)):
            return None
        own = {name: getattr(self, name) for name in (*self._defaults, *self._reductions)}
        if has_own_sync(self) or dist_sync_fn or self.dist_sync_fn:  # Unlike ours, these may work in place.
            own |= self._copy_state_dict()
        group = peers.group if has_own_sync(self) else process_group
        self._sync_dist(dist_sync_fn or gather_all_tensors, process_group=group)
        self._cache, self._is_synced = own, True
        return None

    def _sync_dist(self, dist_sync_fn: Function | None = gather_all_tensors, process_group: object = None) -> None:
        """Replace each state in `_reductions` by its reduction over the ranks."""
        peers = self._peers(process_group)
        gather = self.dist_sync_fn if dist_sync_fn in (None, gather_all_tensors) else dist_sync_fn
        if gather is not None or _has_own_sync_below(cast(Any, type(self))):
            if gather is None and peers.is_xla:
                raise RuntimeError(f"{type(self).__name__} has its own `_sync_dist`. On XLA, pass it a `dist_sync_fn`.")
            super()._sync_dist(gather or gather_all_tensors, process_group if peers.group is None else peers.group)
        elif holds_states(self):
            for name, value in sync_states(self, peers).items():
                setattr(self, name, value)

    def _peers(self, group: object = None) -> Peers:
        return (self._link or Link()).peers(self.process_group if group is None else group)

    def _has_other_ranks(self, peers: Peers, dist_sync_fn: Function | None) -> bool:
        is_available = self.distributed_available_fn
        return peers.size > 1 if is_available is jit_distributed_available else bool(is_available())

    def _peers_for_compute(self) -> Peers | None:
        """Return the ranks with which `compute` will exchange states, or `None` if it will not use our exchange."""
        if not self._to_sync or self._is_synced or not self._has_other_ranks(peers := self._peers(), self.dist_sync_fn):
            return None
        if self.dist_sync_fn is None and not has_own_sync(self):
            return peers
        self._computed = None  # Another rank may have had an update since.
        return None


class SyncedCollection(MetricCollection):
    _link: Link | None = None

    def update(self, *args: object, **kwargs: object) -> None:
        call_without_padding(self, super().update, (args, kwargs), has_value=False)

    @torch.jit.unused
    def forward(self, *args: object, **kwargs: object) -> Any:
        return call_without_padding(self, super().forward, (args, kwargs), has_value=True)

    def compute(self) -> Any:
        return compute_over_ranks(self, super().compute)

    def add_module(self, name: str, module: Module | None) -> None:
        if self._link is not None and module is not None:
            _attach(module, self._link)
            module.to(next((metric.device for metric in list_metrics(self)), None))
        super().add_module(name, module)

    def _equal_metric_states(self, first: Metric, second: Metric) -> bool:  # type: ignore[override]
        return may_share_states(first, second) and super()._equal_metric_states(first, second)


@cache
def _has_own_sync_below(cls: type) -> bool:
    """Whether a class that was set up brings a `_sync_dist` of the program's own."""
    owner = next(base for base in cls.__mro__[cls.__mro__.index(Synced) + 1 :] if "_sync_dist" in vars(base))
    return not owner.__module__.startswith("torchmetrics.")


def _wrap_without_padding(metric: Metric, update: Function) -> Function:
    @wraps(update)
    def update_without_padding(*args: object, **kwargs: object) -> object:
        start_heartbeat()
        return call_without_padding(metric, update, (args, kwargs), has_value=False)

    return update_without_padding


def _wrap_over_ranks(metric: Metric, compute: Function) -> Function:
    @wraps(compute)
    def compute_on_all_ranks(*args: object, **kwargs: object) -> object:
        return compute_over_ranks(metric, partial(compute, *args, **kwargs))

    return compute_on_all_ranks


def attach_metrics(metrics: tuple[Module, ...], strategy: object, device: torch.device) -> None:
    if not metrics:
        raise ValueError("`setup_metrics` needs at least one metric.")
    for metric in metrics:
        if not isinstance(metric, (Metric, ModuleDict, ModuleList)) or not (
            list_metrics(metric) or hasattr(metric, "compute")
        ):
            raise TypeError(
                f"`setup_metrics` takes torchmetrics metrics and collections, not {type(metric).__name__}. "
                "Pass several as separate arguments, and those of a model one by one."
            )
    link = Link(strategy, is_alone=getattr(strategy, "world_size", 1) == 1)
    if link.peers().size > 2 and any(_is_wrong_beyond_two(metric) for root in metrics for metric in list_metrics(root)):
        raise ValueError(
            "torchmetrics' NormalizedRootMeanSquaredError is wrong on more than two processes. Do not set it up: give "
            "it `sync_on_compute=False`, and update it with the result of `gather_for_metrics`."
        )
    if not link.is_alone:
        start_heartbeat()
    for metric in metrics:
        _attach(metric.to(device), link)


def _is_wrong_beyond_two(metric: Metric) -> bool:
    """Return whether `compute` combines the first rank's states with those of the last rank only."""
    return isinstance(metric, NormalizedRootMeanSquaredError) and metric.sync_on_compute


def _attach(root: Module, link: Link) -> None:
    for module in list_modules(root):
        if not isinstance(module, (Metric, MetricCollection)):
            continue
        if not isinstance(module, (Synced, SyncedCollection)):
            module.__class__ = _synced_class(cast(Any, type(module)))
            if isinstance(module, Metric):
                vars(module).update(
                    update=_wrap_without_padding(module, module.update),
                    compute=_wrap_over_ranks(module, module.compute),
                )
        if isinstance(module, Metric):
            _unshare(module)
        vars(module)["_link"] = link


def _unshare(metric: Metric) -> None:
    """Copy states that are in shared memory. After a spawn, each process would count the others' samples too."""
    for name in metric._defaults:
        if isinstance(state := vars(metric).get(name), torch.Tensor) and state.is_shared():  # type: ignore[no-untyped-call]
            vars(metric)[name] = state.clone()


@cache
def _synced_class(cls: type) -> type:
    def reduce(metric: Any) -> Reduction:
        return _blank, (cls,), metric.__getstate__()

    bases: tuple[type, ...] = (Synced, cls)
    if not issubclass(cls, Metric):
        bases = (SyncedCollection,) if cls is MetricCollection else (SyncedCollection, cls)
    # Collections and wrappers name their results after the class.
    return make_subclass(
        cls.__name__, bases, module=__name__, reduce=reduce, members={"__qualname__": cls.__qualname__}
    )


def _blank(cls: type) -> object:
    return object.__new__(_synced_class(cls))
