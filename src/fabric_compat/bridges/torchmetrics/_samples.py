"""Compute the metrics that are a sum or a histogram over samples: hinge loss and calibration error."""

from __future__ import annotations

import torch
from torch import Tensor

from fabric_compat.bridges.torchmetrics._inputs import (
    InputFormat,
    InputKind,
    check_batch,
    check_choice,
    encode_one_hot,
    list_scores_by_position,
    squeeze_batch,
)

HINGE_MODES = ("crammer-singer", "one-vs-all", None)


def compute_hinge_losses(preds: Tensor, target: Tensor, squared: bool, multiclass_mode: str | None) -> Tensor:
    """Return the loss of each sample. The scores are taken as they are, with no sigmoid or softmax."""
    preds, target = squeeze_batch(preds, target)
    is_valid = preds.ndim in (1, 2) and preds.shape[:1] == target.shape
    check_batch(is_valid, preds, target, "Pass one label for each sample, and one score or a row of scores.")
    is_positive = target.bool() if preds.ndim == 1 else encode_one_hot(target.long(), preds.shape[1])
    if preds.ndim == 1 or multiclass_mode == "one-vs-all":
        margins = torch.where(is_positive, preds, -preds)
    else:
        check_choice("multiclass_mode", multiclass_mode, HINGE_MODES)
        margins = preds[is_positive] - preds.masked_fill(is_positive, -torch.inf).max(1).values
    losses = (1 - margins).clamp(min=0)
    return losses.square() if squared else losses


def check_calibration_arguments(n_bins: int, norm: str) -> None:
    check_choice("norm", norm, ("l1", "l2", "max"))
    if not isinstance(n_bins, int) or n_bins < 1:
        raise ValueError(f"`n_bins` is {n_bins!r}. Pass a positive integer.")


def read_confidences(preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the confidence of each prediction, and its outcome as 0 or 1."""
    squeezed = squeeze_batch(preds, target)
    kind = InputFormat().check(*squeezed)
    rule = "Pass binary or multi-class scores, with no extra dimension of size 1."
    is_scored = kind is InputKind.BINARY or squeezed[0].ndim > squeezed[1].ndim
    has_no_extra = kind is InputKind.MULTI_DIMENSIONAL or (preds.ndim, target.ndim) == tuple(x.ndim for x in squeezed)
    check_batch(is_scored and has_no_extra, preds, target, rule)
    if kind is not InputKind.MULTI_DIMENSIONAL and (preds.min() < 0 or preds.max() > 1):
        preds = preds.sigmoid() if kind is InputKind.BINARY else preds.softmax(1)
    if kind is InputKind.BINARY:
        return preds.float(), target.float()
    confidences, labels = list_scores_by_position(preds).max(1)
    rule = "Pass multi-dimensional scores as probabilities."
    check_batch(confidences.min() >= 0 and confidences.max() <= 1, preds, target, rule)
    return confidences.float(), (labels == target.flatten()).float()


def compute_calibration_error(confidences: Tensor, outcomes: Tensor, n_bins: int, norm: str) -> Tensor:
    """Return the gap between confidence and outcome. The bins are open below, so a confidence of 0 is in none."""
    bins = torch.bucketize(confidences, torch.linspace(0, 1, n_bins + 1, dtype=torch.float32, device=outcomes.device))
    columns = torch.stack([torch.ones_like(outcomes), confidences.detach(), outcomes])
    sizes, confidence_sums, outcome_sums = columns.new_zeros(3, n_bins + 1).index_add(1, bins, columns)[:, 1:]
    gaps: Tensor = (outcome_sums / sizes - confidence_sums / sizes).abs().nan_to_num(0)
    shares: Tensor = sizes / len(outcomes)
    if norm == "max":
        return gaps.max()
    return (gaps * shares).sum() if norm == "l1" else (gaps.square() * shares).sum().sqrt()
