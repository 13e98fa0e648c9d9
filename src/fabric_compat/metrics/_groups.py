"""Which metrics of a collection may share their states.

torchmetrics joins those whose states are equal after the first batch. A rank's batch can be one sample, after which
two thresholds look alike, so that rank would count one of them wrongly from then on.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from torchmetrics import Metric, SumMetric

from fabric_compat.metrics._link import Linked, children_of


def count_alike(first: Metric, second: Metric) -> bool:
    """Whether they run the same `update` with the same settings."""
    if type(first).update is not type(second).update or children_of(first) or children_of(second):
        return False
    ours, theirs = _settings(first), _settings(second)
    return all(_is_same(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())


def _settings(metric: Metric) -> dict[str, object]:
    held = {**vars(metric), **dict(metric.named_buffers()), **dict(metric.named_parameters())}
    return {
        name: member_metric
        for name, member_metric in held.items()
        if name not in _bookkeeping() and name not in metric._defaults
    }


@cache
def _bookkeeping() -> frozenset[str]:
    return frozenset({*vars(SumMetric()), *vars(Linked), "prefix", "postfix"} - {"nan_strategy"})


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and torch.equal(first, second)
    try:
        return first is second or (first == second) is True
    except (RuntimeError, ValueError):  # Lists of tensors or arrays.
        return False
