"""Count true and false positives and negatives, and average the scores that are ratios of those counts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fabric_compat.bridges.torchmetrics._inputs import (
    InputFormat,
    InputKind,
    check_batch,
    check_choice,
    list_scores_by_position,
    squeeze_batch,
)

AVERAGES = ("micro", "macro", "weighted", "samples", "none", None)


class Counts(NamedTuple):
    """Where there are counts for each class, those of the ignored class are negative."""

    tp: Tensor
    fp: Tensor
    tn: Tensor
    fn: Tensor

    def stack(self) -> Tensor:
        """Return the counts and the support along a last dimension."""
        return torch.stack([*self, self.tp + self.fn], dim=-1).clamp(min=-1)


def choose_reduce(average: str | None) -> str:
    """Return how the counts must be kept for this average."""
    check_choice("average", average, AVERAGES)
    return str(average) if average in ("micro", "samples") else "macro"


@dataclass(frozen=True)
class Counter:
    """The arguments of a metric that say what it counts."""

    reduce: str
    mdmc_reduce: str | None
    threshold: float
    top_k: int | None
    num_classes: int | None
    multiclass: bool | None
    ignore_index: int | None

    def __post_init__(self) -> None:
        check_choice("reduce", self.reduce, ("micro", "macro", "samples"))
        check_choice("mdmc_average", self.mdmc_reduce, ("global", "samplewise", None))
        if self.reduce == "macro" and (self.num_classes or 0) < 1:
            raise ValueError(f"A score for each class needs `num_classes`, which is {self.num_classes!r}. Pass it.")
        if self.num_classes:
            self._check_ignore_index(self.num_classes)

    def _check_ignore_index(self, num_classes: int) -> None:
        if self.ignore_index is not None and (self.ignore_index >= num_classes or num_classes == 1):
            raise ValueError(
                f"`ignore_index={self.ignore_index}` does not fit {num_classes} class(es). "
                "Pass the index of one of several classes, or `None`."
            )

    @property
    def input_format(self) -> InputFormat:
        is_negative = (self.ignore_index or 0) < 0
        return InputFormat(self.threshold, self.top_k, self.num_classes, self.multiclass, is_negative)

    def count(self, preds: Tensor, target: Tensor, *, leaves_out_class: bool = True) -> Counts:
        """Return the counts of a batch."""
        predicted, actual = self.input_format.encode(preds, target)
        self._check_ignore_index(predicted.shape[1])
        if predicted.ndim == 3:
            rule = 'For multi-dimensional multi-class input, pass `mdmc_average="global"` or `"samplewise"`.'
            check_batch(self.mdmc_reduce, preds, target, rule)
            if self.mdmc_reduce == "global":
                predicted, actual = predicted.mT.flatten(0, 1), actual.mT.flatten(0, 1)
        ignored = self.ignore_index if leaves_out_class else None
        if ignored is not None and self.reduce != "macro":
            classes = list(range(predicted.shape[1]))
            kept = classes[:ignored] + classes[ignored + 1 :]
            predicted, actual = predicted[:, kept], actual[:, kept]
        pooled = 2 if predicted.ndim == 3 else 0
        dims = {"micro": (1, pooled), "macro": (pooled,), "samples": (1,)}[self.reduce]
        outcomes = (predicted & actual, predicted & ~actual, ~(predicted | actual), ~predicted & actual)
        counts = Counts(*(outcome.sum(dims) for outcome in outcomes))
        if ignored is not None and self.reduce == "macro":
            for count in counts:
                count[..., ignored] = -1
        return counts

    def count_for_accuracy(self, preds: Tensor, target: Tensor, kind: InputKind) -> Counts:
        """Return the counts of a batch. Only accuracy skipped the samples with a negative `ignore_index`."""
        self._check_top_k_of_accuracy(preds, target, kind)
        if self.ignore_index is None or self.ignore_index >= 0:
            return self.count(preds, target)
        preds, target = squeeze_batch(preds, target)
        if kind is InputKind.MULTI_DIMENSIONAL and preds.is_floating_point():
            rule = "With a negative `ignore_index`, pass multi-dimensional scores as float32."
            check_batch(preds.dtype == torch.float32 or preds.ndim == 2, preds, target, rule)
            preds, target = list_scores_by_position(preds), target.flatten()
        if not kind.has_thresholded_scores:
            is_kept = target != self.ignore_index
            preds, target = preds[is_kept], target[is_kept]
        return self.count(preds, target, leaves_out_class=False)

    def find_exact_matches(self, preds: Tensor, target: Tensor, kind: InputKind) -> Tensor:
        """Return whether each sample is right in all its labels or positions."""
        self._check_top_k_of_accuracy(preds, target, kind)
        allows_negative = self.input_format.allows_negative_targets
        predicted, actual = InputFormat(self.threshold, self.top_k, None, None, allows_negative).encode(preds, target)
        if kind is InputKind.MULTI_LABEL:
            check_batch(actual.shape[1] > 1, preds, target, "`subset_accuracy` needs several labels for each sample.")
            return (predicted == actual).all(1)
        return (predicted | ~actual).flatten(1).all(1)

    def _check_top_k_of_accuracy(self, preds: Tensor, target: Tensor, kind: InputKind) -> None:
        is_valid = not (self.top_k and kind is InputKind.MULTI_LABEL)
        check_batch(is_valid, preds, target, "The accuracy of multi-label input has no `top_k`. Remove it.")


def _divide(numerator: Tensor, denominator: Tensor, zero_division: float = 0) -> Tensor:
    return torch.where(denominator == 0, float(zero_division), numerator.float() / denominator.float())


@dataclass(frozen=True)
class Scorer:
    """Counts, with the way in which their scores are averaged."""

    counts: Counts
    average: str | None
    mdmc_average: str | None

    def compute_accuracy(self, kind: InputKind) -> Tensor:
        tp, fp, tn, fn = self.counts
        is_pooled = self.average in ("micro", "samples")
        if kind is InputKind.MULTI_LABEL or (kind is InputKind.BINARY and is_pooled):
            return self._average(_divide(tp + tn, tp + fp + tn + fn))
        return self.compute_recall()

    def compute_precision(self) -> Tensor:
        return self._average(_divide(self.counts.tp, self.counts.tp + self.counts.fp))

    def compute_recall(self) -> Tensor:
        return self._average(_divide(self.counts.tp, self.counts.tp + self.counts.fn))

    def compute_specificity(self) -> Tensor:
        negatives = self.counts.tn + self.counts.fp
        return self._average(_divide(self.counts.tn, negatives), support=negatives, skips_absent=False)

    def compute_fbeta(self, beta: float) -> Tensor:
        tp, fp, _, fn = self.counts
        precision, recall = _divide(tp, tp + fp), _divide(tp, tp + fn)
        return self._average(_divide((1 + beta**2) * precision * recall, beta**2 * precision + recall))

    def compute_dice(self, zero_division: float) -> Tensor:
        tp, fp, _, fn = self.counts
        return self._average(_divide(2 * tp, 2 * tp + fp + fn, zero_division), zero_division=zero_division)

    def _average(
        self, scores: Tensor, *, support: Tensor | None = None, skips_absent: bool = True, zero_division: float = 0
    ) -> Tensor:
        """Average the scores. A class is absent if it is neither predicted nor a target."""
        tp, fp, _, fn = self.counts
        is_samplewise = self.mdmc_average == "samplewise"
        is_ignored = tp < 0
        is_absent = (tp + fp + fn == 0) & (not is_samplewise)
        if self.average in ("none", None):
            scores = scores.masked_fill(is_ignored | is_absent, torch.nan)
        elif self.average != "micro":
            support = tp + fn if support is None else support
            weights = (support.float() if self.average == "weighted" else torch.ones_like(scores)) * ~is_ignored
            if self.average == "macro" and skips_absent and not is_samplewise:
                scores, weights = scores[~is_absent], weights[~is_absent]
            scores = (weights / weights.sum(-1, keepdim=True) * scores).nan_to_num(zero_division)
        if is_samplewise:
            scores = scores.mean(0)
        return scores if self.average in ("none", None) else scores.sum()
