"""Run `compute` over all ranks. The outermost call exchanges the states of all metrics inside it at once."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module, ModuleDict, ModuleList
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import Running
from torchmetrics.wrappers.abstract import WrapperMetric

from fabric_compat.comm.exchange import ExchangeRequest, exchange_states
from fabric_compat.comm.peers import Peers
from fabric_compat.metrics._link import Linked, list_children
from fabric_compat.metrics._merging import MergeRules, RankStates, is_default, merge_states, pack_state
from fabric_compat.metrics._updating import update_state

if TYPE_CHECKING:
    from fabric_compat.metrics._link import LinkedMetric


class _ExchangedStates(threading.local):
    def __init__(self) -> None:
        # By the metric's id. `None` means that its cached value is still valid.
        self.shares: dict[int, list[RankStates] | None] = {}


_exchanged = _ExchangedStates()


def holds_states(metric: object) -> bool:
    """Return whether the metric has states to sync. Those of a wrapper are in the metrics inside it."""
    return isinstance(metric, Metric) and not isinstance(metric, WrapperMetric) and bool(metric._reductions)


def compute_over_ranks(root: Module, compute: Callable[[], object]) -> Any:
    if id(root) in _exchanged.shares:
        return compute()
    if isinstance(root, Metric) and not holds_states(root):
        root._computed = None  # Only the metrics inside can find out whether another rank has had an update.
    by_peers: dict[Peers, list[LinkedMetric]] = {}
    for member in {id(member): member for member in _list_computed(root)}.values():
        if id(member) not in _exchanged.shares and (peers := member._peers_for_compute()) is not None:
            by_peers.setdefault(peers, []).append(member)
    shares = {key: found for peers, group in by_peers.items() for key, found in _exchange(group, peers, may_cache=True)}
    with _use_exchanged_states([metric for metrics in by_peers.values() for metric in metrics], shares):
        return compute()


def sync_states(metric: Any, peers: Peers) -> dict[str, object]:
    shares = _exchanged.shares.get(id(metric)) or dict(_exchange([metric], peers, may_cache=False))[id(metric)]
    assert shares is not None
    # Detection metrics keep one element for each image.
    is_stock = _is_stock(metric, "compute") and ".detection." not in _find_defining_module(metric.__class__, "compute")
    rules = MergeRules(type(metric).__name__, metric._reductions, metric._defaults, metric._is_element_first, is_stock)
    return merge_states(shares, rules)


def has_own_sync(metric: object) -> bool:
    return not _is_stock(metric, "_sync_dist")


@cache
def _find_defining_module(cls: type, method: str) -> str:
    """Return the module of the class whose method would run without ours."""
    homes = (base.__module__ for base in cls.__mro__ if method in vars(base))
    return str(next(home for home in homes if not home.startswith("fabric_compat.")))


def _is_stock(module: Any, method: str) -> bool:
    return _find_defining_module(module.__class__, method).startswith("torchmetrics.")


def _list_computed(module: Module) -> Iterator[Any]:
    """Yield the metrics that `module.compute()` will compute as they are now.

    `Running` or a program's own wrapper may change its inner metrics first, so those exchange their states later.
    """
    if holds_states(module):
        if isinstance(module, Linked):
            yield module
    elif type(module) in (ModuleList, ModuleDict) or (
        isinstance(module, (Metric, MetricCollection))
        and _is_stock(module, "compute")
        and not isinstance(module, Running)
    ):
        # It is `values` that hands a compute group's states to its members.
        for member in (
            module.values(copy_state=False) if isinstance(module, MetricCollection) else list_children(module)
        ):
            yield from _list_computed(member)


def _exchange(
    metrics: Sequence[LinkedMetric], peers: Peers, *, may_cache: bool
) -> list[tuple[int, list[RankStates] | None]]:
    kinds = Counter(type(metric).__name__ for metric in metrics)
    names = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in kinds.items())
    is_cached = may_cache and all(metric._computed is not None and metric._ticket is not None for metric in metrics)
    call = ExchangeRequest(f"`compute` of {names}", metrics[0]._ticket, is_cached)
    exchange = exchange_states(peers, call, lambda: _collect_states(metrics), metrics[0].device)
    if exchange is None:
        return [(id(metric), None) for metric in metrics]
    if update_state.is_updating and torch.is_grad_enabled():  # With `dist_sync_on_step`, the value may be a loss.
        exchange.values[peers.index] = _collect_states(metrics)
    for metric in metrics:
        vars(metric).update(_ticket=exchange.ticket, _computed=None)
    return [(id(metric), [shares[index] for shares in exchange.values]) for index, metric in enumerate(metrics)]


def _collect_states(metrics: Sequence[LinkedMetric]) -> list[RankStates]:
    # The members of a compute group share their lists, which are then sent once.
    ready: dict[tuple[int, int], object] = {}

    def state(metric: LinkedMetric, name: str) -> object:
        value = metric._defaults[name] if update_state.is_on_padding else getattr(metric, name)
        if (key := (id(value), id(metric._reductions[name]))) not in ready:
            try:
                ready[key] = pack_state(value, metric._reductions[name])
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"in the state `{name}` of {type(metric).__name__}, {error}.") from error
        return ready[key]

    if refusal := next((metric._refusal for metric in metrics if metric._refusal), None):
        raise RuntimeError(f"an update was refused, so the value lacks a batch until `reset`. {refusal}")
    return [
        RankStates(
            {name: state(metric, name) for name in metric._reductions},
            metric.update_count,
            _is_idle(metric),
            _get_rows_by_update(metric),
        )
        for metric in metrics
    ]


def _is_idle(metric: LinkedMetric) -> bool:
    if update_state.is_on_padding or metric.update_called:
        return update_state.is_on_padding
    return all(is_default(getattr(metric, name), metric._defaults.get(name)) for name in metric._reductions)


def _get_rows_by_update(metric: LinkedMetric) -> list[int]:
    return [] if update_state.is_updating else metric._rows_by_update or []


@contextmanager
def _use_exchanged_states(
    metrics: Sequence[LinkedMetric], shares: dict[int, list[RankStates] | None]
) -> Iterator[None]:
    counts, outer = [metric.update_count for metric in metrics], _exchanged.shares
    _exchanged.shares = {**outer, **shares}
    for metric in metrics:
        if found := shares[id(metric)]:  # torchmetrics would warn on a rank that has had no update.
            vars(metric)["_update_count"] = sum(share.updates for share in found)
    try:
        yield
    except BaseException:
        for metric in metrics:
            metric.unsync(should_unsync=metric._is_synced)
        raise
    finally:
        _exchanged.shares = outer
        for metric, count in zip(metrics, counts, strict=True):
            vars(metric)["_update_count"] = count
