"""Metrics that give the same value on any number of processes."""

from fabric_compat.metrics._metric import Metric

__all__ = ["Metric"]
