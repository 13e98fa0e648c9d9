"""The part of `pytorch_lightning.metrics` that programs used most: the base class, and accuracy without a `task`."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from fabric_compat import metrics
from fabric_compat.bridges.torchmetrics._inputs import InputFormat, infer_kind, squeeze_batch
from fabric_compat.config.releases import choose_release


class Metric(metrics.Metric):
    """The base class. Under 1.0 and 1.1, the first update after a `compute` starts afresh."""

    def _start_afresh_if_computed(self) -> None:
        if self._computed is not None and choose_release().release.resets_metric_after_compute:
            self.reset()

    def forward(self, *args: object, **kwargs: object) -> Any:
        self._start_afresh_if_computed()
        return super().forward(*args, **kwargs)

    def _wrap_update(self, update: Callable[..., object]) -> Callable[..., object]:
        today = super()._wrap_update(update)

        @wraps(update)
        def call(*args: object, **kwargs: object) -> object:
            self._start_afresh_if_computed()
            return today(*args, **kwargs)

        return call


def _find_hits(preds: Tensor, target: Tensor, threshold: float, top_k: int | None, subset_accuracy: bool) -> Tensor:
    if choose_release().release.squeezes_input_of_accuracy:
        preds, target = squeeze_batch(preds, target)
    if preds.shape != target.shape:
        infer_kind(preds, target.long())  # Raises unless `preds` has a score for each class.
    reading = InputFormat(threshold, top_k)
    if top_k and preds.ndim > target.ndim:
        predicted, actual = reading.encode(preds, target)
        hits = (predicted & actual).any(1)
    else:
        hits = reading.predict_labels(preds, target) == target
    return hits.flatten(1).all(1) if subset_accuracy and hits.ndim > 1 else hits


def accuracy(
    preds: Tensor,
    target: Tensor,
    threshold: float = 0.5,
    top_k: int | None = None,
    subset_accuracy: bool = False,
    *,
    num_classes: int | None = None,
) -> Tensor:
    """Return the share of correct predictions. They are labels, probabilities, or scores for each class."""
    # In 1.0 and 1.1 the third argument was `num_classes`, which does not change the result.
    return (
        _find_hits(preds, target, threshold if threshold is not None and threshold < 1 else 0.5, top_k, subset_accuracy)
        .float()
        .mean()
    )


class Accuracy(Metric):
    correct: Tensor
    total: Tensor

    def __init__(
        self, threshold: float = 0.5, top_k: int | None = None, subset_accuracy: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.threshold, self.top_k, self.subset_accuracy = threshold, top_k, subset_accuracy
        for name in ("correct", "total"):
            self.add_state(name, torch.tensor(0), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        hits = _find_hits(preds, target, self.threshold, self.top_k, self.subset_accuracy)
        self.correct += hits.sum()
        self.total += hits.numel()

    def compute(self) -> Tensor:
        return self.correct / self.total
