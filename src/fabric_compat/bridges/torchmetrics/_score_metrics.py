"""The metric classes of torchmetrics 0.10 that work on the scores themselves: curves, calibration and hinge loss."""

# mypy: disable-error-code="misc, override"
from __future__ import annotations

import torch
from torch import Tensor
from torchmetrics import classification as today
from torchmetrics.utilities.compute import auc

from fabric_compat.bridges.torchmetrics import _curves, _samples
from fabric_compat.bridges.torchmetrics._inputs import check_batch, check_choice, encode_one_hot
from fabric_compat.bridges.torchmetrics._metric import OldMetric


class StoringMetric(OldMetric):
    """A metric that keeps two tensors from every batch, in the states that `_stored` names."""

    _stored = ("preds", "target")

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        for name in self._stored:
            self.add_state(name, [], "cat")

    def _store(self, *tensors: Tensor) -> None:
        for name, tensor in zip(self._stored, tensors, strict=True):
            getattr(self, name).append(tensor)

    def _read_stored(self) -> tuple[Tensor, Tensor]:
        first, second = (self._concatenate(getattr(self, name)) for name in self._stored)
        return first, second


class _CurveMetric(StoringMetric):
    higher_is_better: bool | None = None

    def __init__(
        self, num_classes: int | None = None, pos_label: int | None = None, *args: object, **kwargs: object
    ) -> None:
        super().__init__(*args, **kwargs)
        self.num_classes, self.pos_label = num_classes, pos_label

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._store(*_curves.flatten_samples(preds, target, self.num_classes))


class ROC(_CurveMetric, today.ROC):
    def compute(self) -> object:
        return _curves.compute_curves(_curves.trace_roc, *self._read_stored(), self.pos_label)


class PrecisionRecallCurve(_CurveMetric, today.PrecisionRecallCurve):
    def compute(self) -> object:
        return _curves.compute_curves(_curves.trace_precision_recall, *self._read_stored(), self.pos_label)


class AveragePrecision(_CurveMetric, today.AveragePrecision):
    def __init__(
        self,
        num_classes: int | None = None,
        pos_label: int | None = None,
        average: str | None = "macro",
        *args: object,
        **kwargs: object,
    ) -> None:
        super().__init__(num_classes, pos_label, *args, **kwargs)
        check_choice("average", average, _curves.AVERAGES)
        self.average = average

    def compute(self) -> object:
        return _curves.compute_average_precision(*self._read_stored(), self.pos_label, self.average)


class AUROC(_CurveMetric, today.AUROC):
    higher_is_better = True

    def __init__(
        self,
        num_classes: int | None = None,
        pos_label: int | None = None,
        average: str | None = "macro",
        max_fpr: float | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        super().__init__(num_classes, pos_label, *args, **kwargs)
        check_choice("average", average, ("micro", "macro", "weighted", None))
        if max_fpr is not None and not (isinstance(max_fpr, float) and 0 < max_fpr <= 1):
            raise ValueError(f"`max_fpr` is {max_fpr!r}. Pass a float in (0, 1], or `None`.")
        self.average, self.max_fpr = average, max_fpr

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._remember_kind(_curves.check_auroc_batch(preds, target))
        self._store(preds, target)

    def compute(self) -> Tensor:
        return _curves.compute_auroc(*self._read_stored(), self.num_classes, self.pos_label, self.average, self.max_fpr)


class AUC(StoringMetric):
    higher_is_better = None
    _stored = ("x", "y")

    def __init__(self, reorder: bool = False, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.reorder = reorder

    def update(self, preds: Tensor, target: Tensor) -> None:
        is_valid = preds.squeeze().ndim < 2 and preds.squeeze().shape == target.squeeze().shape
        check_batch(is_valid, preds, target, "Pass two vectors of the same length.")
        self._store(preds.flatten(), target.flatten())

    def compute(self) -> Tensor:
        return auc(*self._read_stored(), self.reorder)


class BinnedPrecisionRecallCurve(OldMetric):
    higher_is_better = None
    TPs: Tensor
    FPs: Tensor
    FNs: Tensor

    def __init__(
        self, num_classes: int, thresholds: int | list[float] | Tensor = 100, *args: object, **kwargs: object
    ) -> None:
        super().__init__(*args, **kwargs)
        self.num_classes = num_classes
        self.thresholds = (
            torch.linspace(0, 1, thresholds) if isinstance(thresholds, int) else torch.as_tensor(thresholds)
        )
        for name in ("TPs", "FPs", "FNs"):
            self.add_state(name, torch.zeros(num_classes, len(self.thresholds), dtype=torch.float32), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        actual = encode_one_hot(target.long(), self.num_classes) if preds.ndim > target.ndim else target == 1
        check_batch(preds.ndim < 3 and preds.shape == actual.shape, preds, target, "Pass one score for each class.")
        # One threshold at a time, so that memory does not grow with their number.
        for index, threshold in enumerate(self.thresholds):
            predicted = preds >= threshold
            hits = (predicted & actual).sum(0)
            self.TPs[:, index] += hits
            self.FPs[:, index] += predicted.sum(0) - hits
            self.FNs[:, index] += actual.sum(0) - hits

    def _compute_rows(self) -> tuple[Tensor, Tensor]:
        """Return the precision and the recall, with a row for each class."""
        epsilon, pad = 1e-6, torch.nn.functional.pad
        precision = (self.TPs + epsilon) / (self.TPs + self.FPs + epsilon)
        return pad(precision, (0, 1), value=1), pad(self.TPs / (self.TPs + self.FNs + epsilon), (0, 1))

    def compute(self) -> object:
        precision, recall = self._compute_rows()
        parts = (list(precision), list(recall), [self.thresholds] * self.num_classes)
        return parts if self.num_classes > 1 else tuple(part[0] for part in parts)


class BinnedAveragePrecision(BinnedPrecisionRecallCurve):
    def compute(self) -> object:
        areas = list(map(_curves.integrate_precision, *self._compute_rows()))
        return areas if self.num_classes > 1 else areas[0]


class CalibrationError(StoringMetric, today.CalibrationError):
    higher_is_better = False
    _stored = ("confidences", "accuracies")

    def __init__(self, n_bins: int = 15, norm: str = "l1", *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        _samples.check_calibration_arguments(n_bins, norm)
        self.n_bins, self.norm = n_bins, norm

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._store(*_samples.read_confidences(preds, target))

    def compute(self) -> Tensor:
        return _samples.compute_calibration_error(*self._read_stored(), self.n_bins, self.norm)


class HingeLoss(OldMetric, today.HingeLoss):
    is_differentiable = True
    higher_is_better = False
    measure: Tensor
    total: Tensor

    def __init__(
        self, squared: bool = False, multiclass_mode: str | None = None, *args: object, **kwargs: object
    ) -> None:
        super().__init__(*args, **kwargs)
        check_choice("multiclass_mode", multiclass_mode, _samples.HINGE_MODES)
        self.squared, self.multiclass_mode = squared, multiclass_mode
        self.add_state("measure", torch.tensor(0.0), "sum")
        self.add_state("total", torch.tensor(0), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        losses = _samples.compute_hinge_losses(preds, target, self.squared, self.multiclass_mode)
        self.measure = self.measure + losses.sum(0)
        self.total += len(losses)

    def compute(self) -> Tensor:
        return self.measure / self.total


class Hinge(HingeLoss):
    """The name until 0.7."""
