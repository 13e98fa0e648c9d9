"""`compute` over the ranks. The outermost call fetches the states of all metrics inside it, in one meeting."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import Running
from torchmetrics.wrappers.abstract import WrapperMetric

from fabric_compat.comm.exchange import ExchangeRequest, exchange_states
from fabric_compat.comm.peers import Peers
from fabric_compat.metrics._link import Linked, children_of
from fabric_compat.metrics._merging import Rules, Share, for_travel, is_default, merged
from fabric_compat.metrics._updating import activity


class _Fetched(threading.local):
    def __init__(self) -> None:
        # By the metric's id. `None` says that its cached value stands.
        self.shares: dict[int, list[Share] | None] = {}


_fetched = _Fetched()


def holds_states(metric: Any) -> bool:
    """A wrapper may show states, but those that are synced are in the metrics inside it."""
    return isinstance(metric, Metric) and not isinstance(metric, WrapperMetric) and bool(metric._reductions)


def over_all_ranks(root: Any, compute: Callable[[], Any]) -> Any:
    if id(root) in _fetched.shares:
        return compute()
    if isinstance(root, Metric) and not holds_states(root):
        root._computed = None  # Only the metrics inside can find out whether another rank has had an update.
    by_peers: dict[Peers, list[Any]] = {}
    for member in {id(member): member for member in _computed_by(root)}.values():
        if id(member) not in _fetched.shares and (peers := member._peers_for_compute()) is not None:
            by_peers.setdefault(peers, []).append(member)
    shares = {key: found for peers, group in by_peers.items() for key, found in _fetch(group, peers, may_cache=True)}
    with _offering([metric for metrics in by_peers.values() for metric in metrics], shares):
        return compute()


def synced_states(metric: Any, peers: Peers) -> dict[str, Any]:
    shares = _fetched.shares.get(id(metric)) or dict(_fetch([metric], peers, may_cache=False))[id(metric)]
    assert shares is not None
    # Detection metrics keep one element for each image.
    is_stock = _is_stock(metric, "compute") and ".detection." not in _home(metric.__class__, "compute")
    rules = Rules(type(metric).__name__, metric._reductions, metric._defaults, metric._is_element_first, is_stock)
    return merged(shares, rules)


def has_own_sync(metric: Any) -> bool:
    return not _is_stock(metric, "_sync_dist")


@cache
def _home(cls: Any, method: str) -> str:
    """The module of the class whose method it would be without ours."""
    homes = (base.__module__ for base in cls.__mro__ if method in vars(base))
    return str(next(home for home in homes if not home.startswith("fabric_compat.")))


def _is_stock(module: Any, method: str) -> bool:
    return _home(module.__class__, method).startswith("torchmetrics.")


def _computed_by(module: Module) -> Iterator[Any]:
    """`Running`, or a program's own wrapper, may change the metrics inside before it computes them. Those meet then."""
    if holds_states(module):
        if isinstance(module, Linked):
            yield module
    elif type(module) in (ModuleList, ModuleDict) or (
        isinstance(module, (Metric, MetricCollection))
        and _is_stock(module, "compute")
        and not isinstance(module, Running)
    ):
        # It is `values` that hands a compute group's states to its members.
        for member in module.values(copy_state=False) if isinstance(module, MetricCollection) else children_of(module):
            yield from _computed_by(member)


def _fetch(metrics: Sequence[Any], peers: Peers, *, may_cache: bool) -> list[tuple[int, list[Share] | None]]:
    kinds = Counter(type(metric).__name__ for metric in metrics)
    names = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in kinds.items())
    is_cached = may_cache and all(metric._computed is not None and metric._ticket is not None for metric in metrics)
    call = ExchangeRequest(f"`compute` of {names}", metrics[0]._ticket, is_cached)
    meeting = exchange_states(peers, call, lambda: _shares(metrics), metrics[0].device)
    if meeting is None:
        return [(id(metric), None) for metric in metrics]
    if activity.is_updating and torch.is_grad_enabled():  # With `dist_sync_on_step`, the value may be a loss.
        meeting.values[peers.index] = _shares(metrics)
    for metric in metrics:
        vars(metric).update(_ticket=meeting.ticket, _computed=None)
    return [(id(metric), [shares[index] for shares in meeting.values]) for index, metric in enumerate(metrics)]


def _shares(metrics: Sequence[Any]) -> list[Share]:
    # The members of a compute group share their lists, which then travel once.
    ready: dict[tuple[int, int], Any] = {}

    def state(metric: Any, name: str) -> Any:
        value = metric._defaults[name] if activity.is_on_padding else getattr(metric, name)
        if (key := (id(value), id(metric._reductions[name]))) not in ready:
            try:
                ready[key] = for_travel(value, metric._reductions[name])
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"in the state `{name}` of {type(metric).__name__}, {error}.") from error
        return ready[key]

    if refusal := next((metric._refusal for metric in metrics if metric._refusal), None):
        raise RuntimeError(f"an update was refused, so the value lacks a batch until `reset`. {refusal}")
    return [
        Share(
            {name: state(metric, name) for name in metric._reductions},
            metric.update_count,
            _is_idle(metric),
            _rows(metric),
        )
        for metric in metrics
    ]


def _is_idle(metric: Any) -> bool:
    if activity.is_on_padding or metric.update_called:
        return activity.is_on_padding
    return all(is_default(getattr(metric, name), metric._defaults.get(name)) for name in metric._reductions)


def _rows(metric: Any) -> list[int]:
    return [] if activity.is_updating else metric._rows_by_update or []


@contextmanager
def _offering(metrics: Sequence[Any], shares: dict[int, list[Share] | None]) -> Iterator[None]:
    counts, outer = [metric.update_count for metric in metrics], _fetched.shares
    _fetched.shares = {**outer, **shares}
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
        _fetched.shares = outer
        for metric, count in zip(metrics, counts, strict=True):
            vars(metric)["_update_count"] = count
