"""Metrics that give the same value on any number of processes."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabric_compat.metrics._metric import Metric

__all__ = ["Metric"]

if not TYPE_CHECKING:
    # `Metric` is imported on first use, so that `gather_for_metrics` does not load torchmetrics.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module("fabric_compat.metrics._metric").Metric
