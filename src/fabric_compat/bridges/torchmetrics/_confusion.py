"""Build a confusion matrix, and compute the scores that follow from one."""

from __future__ import annotations

import torch
from torch import Tensor

from fabric_compat.bridges.torchmetrics._inputs import InputFormat, check_batch, check_choice, squeeze_batch

NORMALIZATIONS = ("true", "pred", "all", "none", None)
KAPPA_WEIGHTS = ("linear", "quadratic", None)
# The `reduction` of torchmetrics 0.8 and earlier, as the `average` that replaced it.
_AVERAGES_BY_REDUCTION = {"elementwise_mean": "macro", "sum": "sum", "none": "none", None: "none"}


def count_confusions(
    preds: Tensor, target: Tensor, num_classes: int, threshold: float, multilabel: bool = False
) -> Tensor:
    """Return a matrix with a row for each true class, or with `multilabel` a 2 x 2 matrix for each label."""
    preds, target = squeeze_batch(preds, target)
    input_format = InputFormat(threshold)
    kind = input_format.check(preds, target)
    labels = input_format.predict_labels(preds, target).long()
    shape = (num_classes, 2, 2) if multilabel else (num_classes, num_classes)
    cells = target.long() * shape[-1] + labels
    if multilabel:
        cells = cells.reshape(len(cells), -1) if kind.has_thresholded_scores else cells
        cells = cells + torch.arange(0, 4 * num_classes, 4, device=cells.device)
    size = torch.Size(shape).numel()
    counts = torch.bincount(cells.flatten(), minlength=size)
    check_batch(len(counts) == size, preds, target, f"Its labels do not fit `num_classes={num_classes}`. Raise that.")
    return counts.view(shape)


def normalize_matrix(matrix: Tensor, normalize: str | None) -> Tensor:
    check_choice("normalize", normalize, NORMALIZATIONS)
    if normalize in ("none", None):
        return matrix
    totals = matrix.sum() if normalize == "all" else matrix.sum(1 if normalize == "true" else 0, keepdim=True)
    return (matrix / totals).nan_to_num(0)


def has_reduction_order(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether the Jaccard index's arguments after `num_classes` are those of 0.8, with no `average` first."""
    has_ignore_index_first = any(isinstance(value, int) for value in args[:1])
    return "reduction" in kwargs or has_ignore_index_first or any(isinstance(value, float) for value in args[1:2])


def translate_reduction(reduction: str | None) -> str:
    check_choice("reduction", reduction, _AVERAGES_BY_REDUCTION)
    return _AVERAGES_BY_REDUCTION[reduction]


def reduce_scores(scores: Tensor, average: str | None) -> Tensor:
    return scores if average in ("none", None) else scores.sum() if average == "sum" else scores.mean()


def compute_jaccard(matrix: Tensor, average: str | None, ignore_index: int | None, absent_score: float) -> Tensor:
    """Return the intersection over union. An `ignore_index` that is no class has no effect."""
    check_choice("average", average, ("micro", "macro", "weighted", "sum", "none", None))
    is_kept = torch.arange(len(matrix), device=matrix.device) != (-1 if ignore_index is None else ignore_index)
    matrix = matrix * is_kept[:, None]
    support, hits = matrix.sum(1), matrix.diagonal()
    unions = support + matrix.sum(0) - hits
    if average == "micro":
        return hits.sum().float() / unions.sum().float()
    scores = (hits.float() / unions.float()).masked_fill(unions == 0, absent_score)[is_kept]
    if average != "weighted":
        return reduce_scores(scores, average)
    if 1 < len(scores) < len(matrix):
        raise ValueError('The Jaccard index cannot combine `average="weighted"` with `ignore_index`. Remove one.')
    return (support / support.sum() * scores).sum()


def compute_cohen_kappa(matrix: Tensor, weights: str | None) -> Tensor:
    check_choice("weights", weights, KAPPA_WEIGHTS)
    observed = matrix.float()
    by_chance = torch.outer(observed.sum(1), observed.sum(0)) / observed.sum()
    classes = torch.arange(len(matrix), device=matrix.device)
    distances = (classes[:, None] - classes).abs()
    penalties = distances > 0 if weights is None else distances if weights == "linear" else distances.square()
    return 1 - (penalties * observed).sum() / (penalties * by_chance).sum()


def compute_matthews(matrix: Tensor) -> Tensor:
    actual, predicted, total = matrix.sum(1).float(), matrix.sum(0).float(), matrix.sum().float()
    variances = (total**2 - actual.square().sum()) * (total**2 - predicted.square().sum())
    if variances == 0:
        return matrix.new_zeros(())
    covariance = matrix.diagonal().sum().float() * total - (actual * predicted).sum()
    return covariance / variances.sqrt()
