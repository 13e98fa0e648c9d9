"""Our sync as a base class. A stock metric gets it in place, and keeps it when it is cloned or pickled."""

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
from fabric_compat.metrics._computing import has_own_sync, holds_states, over_all_ranks, synced_states
from fabric_compat.metrics._groups import count_alike
from fabric_compat.metrics._link import Link, Linked, metrics_in, modules_in
from fabric_compat.metrics._updating import activity, without_padding

Function = Callable[..., Any]


class Synced(Linked, Metric):
    _is_element_first = False

    def _wrap_update(self, update: Function) -> Function:
        return _trimming(self, super()._wrap_update(update))

    def _wrap_compute(self, compute: Function) -> Function:
        return _meeting(self, super()._wrap_compute(compute))

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return without_padding(self, super().forward, (args, kwargs), has_value=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _unshare(self)

    def reset(self) -> None:
        super().reset()
        if not activity.is_updating:  # `forward` resets, and then puts the states back.
            for metric in metrics_in(self):
                vars(metric).update(_ticket=None, _rows_by_update=None, _refusal=None)

    def sync(
        self,
        dist_sync_fn: Function | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Function | None = None,
    ) -> None:
        if not should_sync or self._is_synced:
            return super().sync(dist_sync_fn, process_group, should_sync, distributed_available)
        peers = self._peers(process_group)
        if not (distributed_available() if distributed_available else self._has_company(peers, dist_sync_fn)):
            return None
        own = {name: getattr(self, name) for name in (*self._defaults, *self._reductions)}
        if has_own_sync(self) or dist_sync_fn or self.dist_sync_fn:  # Unlike ours, these may work in place.
            own |= self._copy_state_dict()
        group = peers.group if has_own_sync(self) else process_group
        self._sync_dist(dist_sync_fn or gather_all_tensors, process_group=group)
        self._cache, self._is_synced = own, True
        return None

    def _sync_dist(self, dist_sync_fn: Function | None = gather_all_tensors, process_group: Any = None) -> None:
        """Replace each state in `_reductions` by its reduction over the ranks."""
        peers = self._peers(process_group)
        gather = self.dist_sync_fn if dist_sync_fn in (None, gather_all_tensors) else dist_sync_fn
        if gather is not None or _has_own_sync_below(cast(Any, type(self))):
            if gather is None and peers.is_xla:
                raise RuntimeError(f"{type(self).__name__} has its own `_sync_dist`. On XLA, pass it a `dist_sync_fn`.")
            super()._sync_dist(gather or gather_all_tensors, process_group if peers.group is None else peers.group)
        elif holds_states(self):
            for name, value in synced_states(self, peers).items():
                setattr(self, name, value)

    def _peers(self, group: Any = None) -> Peers:
        return (self._link or Link()).peers(self.process_group if group is None else group)

    def _has_company(self, peers: Peers, dist_sync_fn: Function | None) -> bool:
        is_available = self.distributed_available_fn
        return peers.size > 1 if is_available is jit_distributed_available else bool(is_available())

    def _peers_for_compute(self) -> Peers | None:
        """Those with whom `compute` will meet, if it is ours that syncs."""
        if not self._to_sync or self._is_synced or not self._has_company(peers := self._peers(), self.dist_sync_fn):
            return None
        if self.dist_sync_fn is None and not has_own_sync(self):
            return peers
        self._computed = None  # Another rank may have had an update since.
        return None


class SyncedCollection(MetricCollection):
    _link: Link | None = None

    def update(self, *args: Any, **kwargs: Any) -> None:
        without_padding(self, super().update, (args, kwargs), has_value=False)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return without_padding(self, super().forward, (args, kwargs), has_value=True)

    def compute(self) -> Any:
        return over_all_ranks(self, super().compute)

    def add_module(self, name: str, module: Module | None) -> None:
        if self._link is not None and module is not None:
            _attach(module, self._link)
            module.to(next((metric.device for metric in metrics_in(self)), None))
        super().add_module(name, module)

    def _equal_metric_states(self, first: Metric, second: Metric) -> bool:  # type: ignore[override]
        return count_alike(first, second) and super()._equal_metric_states(first, second)


@cache
def _has_own_sync_below(cls: Any) -> bool:
    """Whether a class that was set up brings a `_sync_dist` of the program's own."""
    owner = next(base for base in cls.__mro__[cls.__mro__.index(Synced) + 1 :] if "_sync_dist" in vars(base))
    return not owner.__module__.startswith("torchmetrics.")


def _trimming(metric: Metric, update: Function) -> Function:
    @wraps(update)
    def trimming(*args: Any, **kwargs: Any) -> Any:
        start_heartbeat()
        return without_padding(metric, update, (args, kwargs), has_value=False)

    return trimming


def _meeting(metric: Metric, compute: Function) -> Function:
    @wraps(compute)
    def meeting(*args: Any, **kwargs: Any) -> Any:
        return over_all_ranks(metric, partial(compute, *args, **kwargs))

    return meeting


def attach_metrics(metrics: tuple[Any, ...], strategy: object, device: torch.device) -> None:
    if not metrics:
        raise ValueError("`setup_metrics` needs at least one metric.")
    for metric in metrics:
        if not isinstance(metric, (Metric, ModuleDict, ModuleList)) or not (
            metrics_in(metric) or hasattr(metric, "compute")
        ):
            raise TypeError(
                f"`setup_metrics` takes torchmetrics metrics and collections, not {type(metric).__name__}. "
                "Pass several as separate arguments, and those of a model one by one."
            )
    link = Link(strategy, is_alone=getattr(strategy, "world_size", 1) == 1)
    if link.peers().size > 2 and any(_is_wrong_beyond_two(metric) for root in metrics for metric in metrics_in(root)):
        raise ValueError(
            "torchmetrics' NormalizedRootMeanSquaredError is wrong on more than two processes. Do not set it up: give "
            "it `sync_on_compute=False`, and update it with the result of `gather_for_metrics`."
        )
    if not link.is_alone:
        start_heartbeat()
    for metric in metrics:
        _attach(metric.to(device), link)


def _is_wrong_beyond_two(metric: Metric) -> bool:
    """Its `compute` combines the first rank's states with those of the last only."""
    return isinstance(metric, NormalizedRootMeanSquaredError) and metric.sync_on_compute


def _attach(root: Module, link: Link) -> None:
    for module in modules_in(root):
        if not isinstance(module, (Metric, MetricCollection)):
            continue
        if not isinstance(module, (Synced, SyncedCollection)):
            module.__class__ = _synced_class(cast(Any, type(module)))
            if isinstance(module, Metric):
                vars(module).update(update=_trimming(module, module.update), compute=_meeting(module, module.compute))
        if isinstance(module, Metric):
            _unshare(module)
        vars(module)["_link"] = link


def _unshare(metric: Metric) -> None:
    """A spawn hands all processes the same memory, in which each would count the others' samples too."""
    for name in metric._defaults:
        if isinstance(state := vars(metric).get(name), torch.Tensor) and state.is_shared():  # type: ignore[no-untyped-call]
            vars(metric)[name] = state.clone()


@cache
def _synced_class(cls: Any) -> Any:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (cls,), self.__getstate__()

    # Collections and wrappers name their results after the class.
    members = {"__reduce_ex__": reduce, "__module__": __name__, "__qualname__": cls.__qualname__}
    if issubclass(cls, Metric):
        return type(cls)(cls.__name__, (Synced, cls), members)
    return type(cls)(cls.__name__, (SyncedCollection,) if cls is MetricCollection else (SyncedCollection, cls), members)


def _blank(cls: type) -> object:
    return object.__new__(_synced_class(cls))
