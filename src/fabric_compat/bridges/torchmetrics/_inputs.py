"""Tell the kind of a batch from its shapes and dtypes, as torchmetrics did before it had `task`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor


class InputKind(IntEnum):
    """The kinds are numbers, so that a metric can keep one in a state and share it with a rank that had no batch."""

    BINARY = 1
    MULTI_LABEL = 2
    MULTI_CLASS = 3
    MULTI_DIMENSIONAL = 4

    @property
    def has_thresholded_scores(self) -> bool:
        return self in (InputKind.BINARY, InputKind.MULTI_LABEL)

    def describe(self) -> str:
        return self.name.lower().replace("_", "-")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` is {value!r}. Pass one of {', '.join(map(repr, choices))}.")


def check_batch(is_valid: object, preds: Tensor, target: Tensor, rule: str) -> None:
    """Raise an error that shows the batch and the rule which it breaks."""
    if not is_valid:
        raise ValueError(
            f"The metric got `preds` of shape {tuple(preds.shape)} ({preds.dtype}) and `target` of shape "
            f"{tuple(target.shape)} ({target.dtype}). {rule}"
        )


def squeeze_batch(preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Drop every dimension of size 1 but that of the samples."""
    if preds.shape[:1] == (1,):
        return preds.squeeze()[None], target.squeeze()[None]
    return preds.squeeze(), target.squeeze()


def encode_one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """Return booleans with the classes in dimension 1."""
    if labels.numel() and not 0 <= int(labels.min()) <= int(labels.max()) < num_classes:
        raise ValueError(
            f"The labels range from {int(labels.min())} to {int(labels.max())}. Keep them in [0, {num_classes - 1}]."
        )
    classes = torch.arange(num_classes, device=labels.device)
    return labels.unsqueeze(1) == classes.view(-1, *[1] * (labels.ndim - 1))


def infer_kind(preds: Tensor, target: Tensor) -> InputKind:
    """Return the kind that the shapes and dtypes imply."""
    has_class_scores = preds.is_floating_point() and preds.ndim > 1 and preds.select(1, 0).shape == target.shape
    check_batch(
        target.ndim and (has_class_scores or preds.shape == target.shape),
        preds,
        target,
        "Give both the same shape, or give `preds` one floating-point score for each class in dimension 1.",
    )
    check_batch(not target.is_floating_point(), preds, target, "Pass `target` as integers.")
    if preds.is_floating_point() and not has_class_scores:
        return InputKind.BINARY if target.ndim == 1 else InputKind.MULTI_LABEL
    return InputKind.MULTI_CLASS if target.ndim == 1 else InputKind.MULTI_DIMENSIONAL


@dataclass(frozen=True)
class InputFormat:
    """The arguments of a metric that say how it reads a batch."""

    threshold: float = 0.5
    top_k: int | None = None
    num_classes: int | None = None
    multiclass: bool | None = None
    allows_negative_targets: bool = False

    def check(self, preds: Tensor, target: Tensor) -> InputKind:
        """Return the kind of a batch, after checking that its values and the arguments suit that kind."""
        kind = infer_kind(preds, target)
        has_labels, has_class_scores = not preds.is_floating_point(), preds.ndim > target.ndim

        def require(is_valid: object, rule: str) -> None:
            check_batch(is_valid, preds, target, rule)

        if not target.numel():
            require(has_labels and self.num_classes and not self.top_k, "Pass at least one sample that is not ignored.")
            return kind
        lowest, highest = int(target.min()), int(target.max())
        require(lowest >= 0 or self.allows_negative_targets, f"`target` holds {lowest}. Pass labels from 0.")
        require(not has_labels or preds.min() >= 0, "`preds` holds a negative label. Pass labels from 0.")

        width = preds.shape[1] if has_class_scores else preds[0].numel()
        if kind.has_thresholded_scores or self.multiclass is False:
            classes = 2
        else:
            classes = width if has_class_scores else self.num_classes or highest + 1
        require(highest < classes, f"`target` holds {highest}. Pass labels below {classes} for this input.")
        if self.multiclass is False and not kind.has_thresholded_scores:
            require(preds.max() <= 1 if has_labels else width == 2, "`multiclass=False` needs two classes at most.")
        if self.num_classes:
            require(
                self._fits_num_classes(kind, width, has_class_scores),
                f"`num_classes={self.num_classes}` with `multiclass={self.multiclass}` does not fit this "
                f"{kind.describe()} input. Pass the number of its classes, or `multiclass=True` with "
                "`num_classes=2` to count 0 and 1 as two classes.",
            )
        if self.top_k is not None:
            has_ranking = has_class_scores or not (has_labels or self.multiclass)
            require(
                has_ranking and self.multiclass is not False and isinstance(self.top_k, int) and 0 < self.top_k < width,
                f"`top_k={self.top_k}` needs scores for more classes than that, and `multiclass=None`.",
            )
        return kind

    def _fits_num_classes(self, kind: InputKind, width: int, has_class_scores: bool) -> bool:
        if kind.has_thresholded_scores:
            return self.num_classes == (2 if self.multiclass else width)
        if self.num_classes == 1:
            return self.multiclass is False
        return self.num_classes == width or not (has_class_scores or self.multiclass is False)

    def predict_labels(self, preds: Tensor, target: Tensor) -> Tensor:
        """Return the predicted label for each element of `target`. Logits meet the threshold without a sigmoid."""
        if not preds.is_floating_point():
            return preds
        if preds.ndim > target.ndim:
            return preds.argmax(1)
        return (preds.float() if preds.dtype == torch.float16 else preds) >= self.threshold

    def encode(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predicted and the true positives as booleans of shape (samples, classes[, positions])."""
        preds, target = squeeze_batch(preds, target)
        kind = self.check(preds, target)
        if kind.has_thresholded_scores and not self.multiclass:
            predicted = _mark_top_k(preds, self.top_k) if self.top_k else self.predict_labels(preds, target)
            # No prediction equals a negative target.
            actual = torch.where(target < 0, ~predicted, target > 0)
            return predicted.reshape(len(target), -1), actual.reshape(len(target), -1)
        if preds.ndim > target.ndim:
            predicted = _mark_top_k(preds, self.top_k or 1)
        else:
            labels = self.predict_labels(preds, target)
            num_classes = self.num_classes or max(int(labels.max()), int(target.max())) + 1
            predicted = encode_one_hot(labels, max(2, num_classes))
        actual = encode_one_hot(target, predicted.shape[1])
        if self.multiclass is False:
            return predicted[:, 1:2].flatten(1), actual[:, 1:2].flatten(1)
        return (predicted.flatten(2), actual.flatten(2)) if target.ndim > 1 else (predicted, actual)


def _mark_top_k(scores: Tensor, k: int) -> Tensor:
    # Of equal scores, `argmax` always takes the first, which `topk` does not.
    best = scores.argmax(1, keepdim=True) if k == 1 else scores.topk(k, dim=1).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True)


def list_scores_by_position(scores: Tensor) -> Tensor:
    """Return one row of class scores for each position, in the order that accuracy and calibration used.

    With two or more extra dimensions, this is not the order of `target.flatten()`. The old numbers depend on that.
    """
    return scores.transpose(1, -1).flatten(0, -2)
