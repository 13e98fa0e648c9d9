"""Compute ROC and precision-recall curves, and the areas under them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fabric_compat.bridges.torchmetrics._inputs import (
    InputFormat,
    InputKind,
    check_batch,
    check_choice,
    infer_kind,
    squeeze_batch,
)

AVERAGES = ("micro", "macro", "weighted", "none", None)
Curve = tuple[Tensor, Tensor, Tensor]
Weights = Sequence[float] | Tensor | None


def flatten_samples(preds: Tensor, target: Tensor, num_classes: int | None) -> tuple[Tensor, Tensor]:
    """Return one score for each sample, or a row of them if there are several classes."""
    check_batch(preds.dtype != torch.bool, preds, target, "Pass `preds` as scores.")
    if preds.ndim == target.ndim and num_classes in (None, 1):
        flat_preds, flat_target = preds.flatten(), target.flatten()
    else:
        check_batch(
            preds.ndim - target.ndim in (0, 1) and preds.shape[1:2] == (num_classes,),
            preds,
            target,
            f"`num_classes` is {num_classes}. Pass the size of dimension 1 of `preds`, or `None` for binary input.",
        )
        flat_preds = preds.movedim(1, -1).flatten(0, -2)
        flat_target = target.movedim(1, -1).flatten(0, -2) if preds.ndim == target.ndim else target.flatten()
    check_batch(len(flat_preds) == len(flat_target), preds, target, "Pass one target for each sample.")
    return flat_preds, flat_target


def _split_by_class(preds: Tensor, target: Tensor, pos_label: int | None) -> list[tuple[Tensor, Tensor]]:
    """Return the scores of each class of flattened samples, with the mask of its positive samples."""
    if preds.ndim == 1:
        return [(preds, target == (1 if pos_label is None else pos_label))]
    return [
        (scores, target[:, index] == 1 if target.ndim == 2 else target == index)
        for index, scores in enumerate(preds.unbind(1))
    ]


def _sweep_thresholds(scores: Tensor, is_positive: Tensor, sample_weights: Weights) -> Curve:
    """Return the false and true positives at each distinct score, from the highest down, and those scores."""
    scores, order = scores.detach().sort(descending=True)
    thresholds, repeats = scores.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    ends = repeats.cumsum(0) - 1
    outcomes = torch.stack([~is_positive, is_positive])
    if sample_weights is not None:
        if len(sample_weights) != len(scores):
            raise ValueError(
                f"There are {len(sample_weights)} `sample_weights`. Pass {len(scores)}, one for each score."
            )
        is_tensor = isinstance(sample_weights, Tensor)
        outcomes = outcomes * torch.as_tensor(sample_weights, dtype=None if is_tensor else torch.float32).to(
            order.device
        )
    totals = outcomes.detach()[:, order].cumsum(1)[:, ends]
    false_positives, true_positives = totals if totals.is_floating_point() else totals.float()
    return false_positives, true_positives, thresholds


def trace_roc(scores: Tensor, is_positive: Tensor, sample_weights: Weights = None) -> Curve:
    """Return the false and true positive rates and the thresholds. A rate without any sample is 0 throughout."""
    *counts, thresholds = _sweep_thresholds(scores, is_positive, sample_weights)
    thresholds = torch.cat([thresholds[:1] + 1, thresholds])
    fpr, tpr = (
        torch.cat([count.new_zeros(1), count / count[-1]]) if count[-1] > 0 else torch.zeros_like(thresholds)
        for count in counts
    )
    return fpr, tpr, thresholds


def trace_precision_recall(scores: Tensor, is_positive: Tensor, sample_weights: Weights = None) -> Curve:
    """Return precision, recall and thresholds, from the highest threshold that has full recall upwards."""
    fp, tp, thresholds = _sweep_thresholds(scores, is_positive, sample_weights)
    length = int((tp < tp[-1]).sum()) + 1
    fp, tp, thresholds = (values[:length].flip(0) for values in (fp, tp, thresholds))
    return torch.cat([tp / (tp + fp), tp.new_ones(1)]), torch.cat([tp / tp[0], tp.new_zeros(1)]), thresholds


def compute_curves(
    trace: Callable[..., Curve], preds: Tensor, target: Tensor, pos_label: int | None, sample_weights: Weights = None
) -> object:
    """Return the curve of flattened samples. With several classes, each of its three parts is a list."""
    if trace is trace_precision_recall:
        preds = _drop_only_column(preds)
    curves = [trace(*pair, sample_weights) for pair in _split_by_class(preds, target, pos_label)]
    return curves[0] if preds.ndim == 1 else tuple(map(list, zip(*curves, strict=True)))


def _drop_only_column(preds: Tensor) -> Tensor:
    return preds[:, 0] if preds.shape[1:] == (1,) else preds


def integrate_precision(precision: Tensor, recall: Tensor) -> Tensor:
    return -(recall.diff() * precision[:-1]).sum()


def compute_average_precision(preds: Tensor, target: Tensor, pos_label: int | None, average: str | None) -> object:
    """Return the average precision of flattened samples. An average leaves out classes without a positive sample."""
    if average == "micro":
        check_batch(preds.ndim == target.ndim, preds, target, 'Multi-class input has no "micro" average. Pass another.')
        preds, target = preds.flatten(), target.flatten()
    preds = _drop_only_column(preds)
    classes = _split_by_class(preds, target, pos_label)
    areas = [integrate_precision(*trace_precision_recall(*pair)[:2]) for pair in classes]
    if preds.ndim == 1:
        return areas[0]
    check_choice("average", average, ("macro", "weighted", "none", None))
    if average == "weighted":
        support = target.sum(0) if target.ndim == 2 else torch.bincount(target, minlength=len(areas))
        return (torch.stack(areas) * (support.float() / support.sum())).nansum()
    return torch.stack(areas).nanmean() if average == "macro" else areas


def check_auroc_batch(preds: Tensor, target: Tensor) -> InputKind:
    return InputFormat().check(*squeeze_batch(preds, target))


def compute_auroc(
    preds: Tensor,
    target: Tensor,
    num_classes: int | None,
    pos_label: int | None,
    average: str | None,
    max_fpr: float | None,
    sample_weights: Weights = None,
) -> Tensor:
    """Return the area under the ROC curve. A class without positive or without negative samples counts as 0."""
    kind = infer_kind(*squeeze_batch(preds, target))
    is_binary = kind is InputKind.BINARY
    check_batch(is_binary or max_fpr is None, preds, target, "`max_fpr` is for binary input only. Remove it.")
    if is_binary or (kind is InputKind.MULTI_LABEL and average == "micro"):
        preds, target, num_classes = preds.flatten(), target.flatten(), 1
    else:
        has_classes = num_classes and (num_classes > 1 or kind is not InputKind.MULTI_LABEL)
        check_batch(has_classes, preds, target, f"Pass the `num_classes` of this {kind.describe()} input.")
    preds, target = flatten_samples(preds, target, num_classes)
    classes = _split_by_class(_drop_only_column(preds), target, pos_label)
    curves = [trace_roc(*pair, sample_weights) for pair in classes]
    if max_fpr is not None and max_fpr != 1:
        return _compute_partial_auroc(*curves[0][:2], max_fpr)
    areas = torch.stack([torch.trapezoid(tpr, fpr) for fpr, tpr, _ in curves])
    if num_classes == 1:
        return areas[0]
    check_choice("average", average, ("macro", "weighted", "none", None))
    if average != "weighted":
        return areas.mean() if average == "macro" else areas
    support = torch.stack([is_positive.sum() for _, is_positive in classes])
    if kind is not InputKind.MULTI_LABEL:
        rule = "The weighted AUROC needs floating-point scores, and samples of two classes at least."
        check_batch(target.ndim == 1 and support.count_nonzero() > 1, preds, target, rule)
    return (areas * support / support.sum()).sum()


def _compute_partial_auroc(fpr: Tensor, tpr: Tensor, max_fpr: float) -> Tensor:
    """Return the area up to `max_fpr`, scaled so that chance is 0.5 and a perfect ranking is 1 (McClish, 1989)."""
    if not (0 < max_fpr < 1 and fpr[-1] > 0):
        raise ValueError(f"`max_fpr={max_fpr}` needs a value in (0, 1] and a negative sample. Change it or remove it.")
    inside = int((fpr <= max_fpr).sum())
    width = max_fpr - fpr[inside - 1]
    slope = (tpr[inside] - tpr[inside - 1]) / (fpr[inside] - fpr[inside - 1])
    area = torch.trapezoid(tpr[:inside], fpr[:inside]) + width * (tpr[inside - 1] + slope * width / 2)
    chance = max_fpr**2 / 2
    return 0.5 + (area - chance) / (max_fpr - chance) / 2
