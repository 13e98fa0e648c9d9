"""The classification functions of torchmetrics 0.10, with their old arguments in their old order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fabric_compat.bridges.torchmetrics import _confusion, _curves, _samples
from fabric_compat.bridges.torchmetrics._counts import Counter, Scorer, choose_reduce
from fabric_compat.bridges.torchmetrics._curves import Weights
from fabric_compat.bridges.torchmetrics._inputs import InputFormat, InputKind, check_batch, squeeze_batch

T = TypeVar("T")


def stat_scores(
    preds: Tensor,
    target: Tensor,
    reduce: str = "micro",
    mdmc_reduce: str | None = None,
    num_classes: int | None = None,
    top_k: int | None = None,
    threshold: float = 0.5,
    multiclass: bool | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    _check_ignored_class(ignore_index, num_classes)
    counter = Counter(reduce, mdmc_reduce, threshold, top_k, num_classes, multiclass, ignore_index)
    return counter.count(preds, target).stack()


def _check_ignored_class(ignore_index: int | None, num_classes: int | None) -> None:
    if num_classes and (ignore_index or 0) < 0:
        raise ValueError(f"`ignore_index` is {ignore_index}. Pass a class from 0 to {num_classes - 1}, or `None`.")


def accuracy(
    preds: Tensor,
    target: Tensor,
    average: str | None = "micro",
    mdmc_average: str | None = "global",
    threshold: float = 0.5,
    top_k: int | None = None,
    subset_accuracy: bool = False,
    num_classes: int | None = None,
    multiclass: bool | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    counter = Counter(choose_reduce(average), mdmc_average, threshold, top_k, num_classes, multiclass, ignore_index)
    preds, target = squeeze_batch(preds, target)
    kind = counter.input_format.check(preds, target)
    if subset_accuracy and kind in (InputKind.MULTI_LABEL, InputKind.MULTI_DIMENSIONAL):
        return counter.find_exact_matches(preds, target, kind).sum().float() / len(target)
    return Scorer(counter.count_for_accuracy(preds, target, kind), average, mdmc_average).compute_accuracy(kind)


def _build_scorer(
    preds: Tensor,
    target: Tensor,
    average: str | None = "micro",
    mdmc_average: str | None = None,
    ignore_index: int | None = None,
    num_classes: int | None = None,
    threshold: float = 0.5,
    top_k: int | None = None,
    multiclass: bool | None = None,
) -> Scorer:
    """Count a batch, given the arguments that precision, recall, specificity and the F-scores share."""
    _check_ignored_class(ignore_index, num_classes)
    counter = Counter(choose_reduce(average), mdmc_average, threshold, top_k, num_classes, multiclass, ignore_index)
    return Scorer(counter.count(preds, target), average, mdmc_average)


def _make_score_function(name: str, compute: Callable[[Scorer], T]) -> Callable[..., T]:
    """Return a function called `name` that takes the arguments of `_build_scorer`."""

    def score(*args: Any, **kwargs: Any) -> T:
        return compute(_build_scorer(*args, **kwargs))

    score.__name__ = score.__qualname__ = name
    return score


precision = _make_score_function("precision", Scorer.compute_precision)
recall = _make_score_function("recall", Scorer.compute_recall)
specificity = _make_score_function("specificity", Scorer.compute_specificity)
precision_recall = _make_score_function(
    "precision_recall", lambda scorer: (scorer.compute_precision(), scorer.compute_recall())
)


def fbeta_score(preds: Tensor, target: Tensor, beta: float = 1.0, *args: Any, **kwargs: Any) -> Tensor:
    return _build_scorer(preds, target, *args, **kwargs).compute_fbeta(beta)


def f1_score(preds: Tensor, target: Tensor, beta: object = 1.0, *args: object, **kwargs: object) -> Tensor:
    """Return the F1 score. The old function had `beta` as its third argument too, where it had no effect."""
    return fbeta_score(preds, target, 1.0, *args, **kwargs)


def dice(
    preds: Tensor,
    target: Tensor,
    zero_division: float = 0,
    average: str | None = "micro",
    mdmc_average: str | None = "global",
    threshold: float = 0.5,
    top_k: int | None = None,
    num_classes: int | None = None,
    multiclass: bool | None = None,
    ignore_index: int | None = None,
) -> Tensor:
    counter = Counter(choose_reduce(average), mdmc_average, threshold, top_k, num_classes, multiclass, ignore_index)
    return Scorer(counter.count(preds, target), average, mdmc_average).compute_dice(zero_division)


def dice_score(
    preds: Tensor,
    target: Tensor,
    bg: bool = False,
    nan_score: float = 0.0,
    no_fg_score: float = 0.0,
    reduction: str | None = "elementwise_mean",
) -> Tensor:
    """Return the Dice score of 0.10, or that of 0.8 if the call has an argument which only worked until then."""
    num_classes = preds.shape[1]
    if no_fg_score == 0 and reduction == "elementwise_mean" and nan_score == int(nan_score):
        return dice(preds, target, nan_score, "macro", num_classes=num_classes, ignore_index=None if bg else 0)
    labels = preds.argmax(1) if preds.ndim > target.ndim else preds
    check_batch(labels.shape == target.shape, preds, target, "Pass one target for each prediction.")
    classes = torch.arange(0 if bg else 1, num_classes, device=preds.device)
    predicted, actual = (values.reshape(-1, 1) == classes for values in (labels, target))
    scores = (2 * (predicted & actual).sum(0)).float() / (predicted.sum(0) + actual.sum(0))
    scores = scores.masked_fill(~actual.any(0), no_fg_score)
    return _confusion.reduce_scores(scores, _confusion.translate_reduction(reduction))


def hamming_distance(preds: Tensor, target: Tensor, threshold: float = 0.5) -> Tensor:
    matches = torch.eq(*InputFormat(threshold).encode(preds, target))
    return 1 - matches.sum().float() / matches.numel()


def confusion_matrix(
    preds: Tensor,
    target: Tensor,
    num_classes: int,
    normalize: str | None = None,
    threshold: float = 0.5,
    multilabel: bool = False,
) -> Tensor:
    matrix = _confusion.count_confusions(preds, target, num_classes, threshold, multilabel)
    return _confusion.normalize_matrix(matrix, normalize)


def cohen_kappa(
    preds: Tensor, target: Tensor, num_classes: int, weights: str | None = None, threshold: float = 0.5
) -> Tensor:
    return _confusion.compute_cohen_kappa(_confusion.count_confusions(preds, target, num_classes, threshold), weights)


def matthews_corrcoef(preds: Tensor, target: Tensor, num_classes: int, threshold: float = 0.5) -> Tensor:
    return _confusion.compute_matthews(_confusion.count_confusions(preds, target, num_classes, threshold))


def iou(
    preds: Tensor,
    target: Tensor,
    ignore_index: int | None = None,
    absent_score: float = 0.0,
    threshold: float = 0.5,
    num_classes: int | None = None,
    reduction: str | None = "elementwise_mean",
) -> Tensor:
    if num_classes is None:  # The largest value decided, even if it was a score and not a label.
        num_classes = int(max(preds.max().item(), target.max().item()) + 1)
    average = _confusion.translate_reduction(reduction)
    return _compute_jaccard(preds, target, num_classes, average, ignore_index, absent_score, threshold)


def _compute_jaccard(
    preds: Tensor,
    target: Tensor,
    num_classes: int,
    average: str | None = "macro",
    ignore_index: int | None = None,
    absent_score: float = 0.0,
    threshold: float = 0.5,
) -> Tensor:
    matrix = _confusion.count_confusions(preds, target, num_classes, threshold)
    return _confusion.compute_jaccard(matrix, average, ignore_index, absent_score)


def jaccard_index(preds: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return the Jaccard index. Its arguments were reordered in 0.8 and in 0.9, and the call shows which it means."""
    names_num_classes = "num_classes" in kwargs
    if (names_num_classes if args else not names_num_classes) or (len(args) > 1 and isinstance(args[1], float)):
        return iou(preds, target, *args, **kwargs)
    if _confusion.has_reduction_order(args[1:], kwargs):
        names = ("num_classes", "ignore_index", "absent_score", "threshold", "reduction")
        return iou(preds, target, **dict(zip(names[: len(args)], args, strict=True)), **kwargs)
    return _compute_jaccard(preds, target, *args, **kwargs)


def _define_curve(trace: Callable[..., _curves.Curve]) -> Callable[..., object]:
    def compute_curve(
        preds: Tensor,
        target: Tensor,
        num_classes: int | None = None,
        pos_label: int | None = None,
        sample_weights: Weights = None,
    ) -> object:
        preds, target = _curves.flatten_samples(preds, target, num_classes)
        return _curves.compute_curves(trace, preds, target, pos_label, sample_weights)

    return compute_curve


roc = _define_curve(_curves.trace_roc)
precision_recall_curve = _define_curve(_curves.trace_precision_recall)


def average_precision(
    preds: Tensor,
    target: Tensor,
    num_classes: int | None = None,
    pos_label: int | None = None,
    average: str | None = "macro",
) -> object:
    return _curves.compute_average_precision(*_curves.flatten_samples(preds, target, num_classes), pos_label, average)


def auroc(
    preds: Tensor,
    target: Tensor,
    num_classes: int | None = None,
    pos_label: int | None = None,
    average: str | None = "macro",
    max_fpr: float | None = None,
    sample_weights: Weights = None,
) -> Tensor:
    _curves.check_auroc_batch(preds, target)
    return _curves.compute_auroc(preds, target, num_classes, pos_label, average, max_fpr, sample_weights)


def calibration_error(preds: Tensor, target: Tensor, n_bins: int = 15, norm: str = "l1") -> Tensor:
    _samples.check_calibration_arguments(n_bins, norm)
    return _samples.compute_calibration_error(*_samples.read_confidences(preds, target), n_bins, norm)


def hinge_loss(preds: Tensor, target: Tensor, squared: bool = False, multiclass_mode: str | None = None) -> Tensor:
    losses = _samples.compute_hinge_losses(preds, target, squared, multiclass_mode)
    return losses.sum(0) / len(losses)
