"""Decide which metrics of a collection may share their states.

torchmetrics groups the metrics whose states are equal after the first batch. A rank's batch can be one sample, after
which two thresholds look alike, and that rank would count one of them wrongly from then on.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torchmetrics import Metric, SumMetric

from fabric_compat.metrics._link import Linked, list_children


def may_share_states(first: Metric, second: Metric) -> bool:
    """Return whether two metrics run the same `update` with the same settings."""
    if type(first).update is not type(second).update or list_children(first) or list_children(second):
        return False
    ours, theirs = _get_settings(first), _get_settings(second)
    return all(_is_same(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())


def _get_settings(metric: Metric) -> dict[str, object]:
    attributes = {**vars(metric), **dict(metric.named_buffers()), **dict(metric.named_parameters())}
    return {
        name: value
        for name, value in attributes.items()
        if name not in _list_bookkeeping_names() and name not in metric._defaults
    }


@cache
def _list_bookkeeping_names() -> frozenset[str]:
    return frozenset({*vars(SumMetric()), *vars(Linked), "prefix", "postfix"} - {"nan_strategy"})


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    try:
        return first is second or (first == second) is True
    except (RuntimeError, ValueError):  # Lists of tensors or arrays.
        return False
