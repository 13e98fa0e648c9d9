"""The metric classes of torchmetrics 0.10 that keep a confusion matrix."""

# mypy: disable-error-code="misc, override"
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchmetrics import classification as today

from fabric_compat.bridges.torchmetrics import _confusion
from fabric_compat.bridges.torchmetrics._inputs import check_choice
from fabric_compat.bridges.torchmetrics._metric import OldMetric


class _MatrixMetric(OldMetric):
    confmat: Tensor
    _matrix_dtype = torch.long

    def __init__(self, num_classes: int, threshold: float, multilabel: bool, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.num_classes, self.threshold, self.multilabel = num_classes, threshold, multilabel
        shape = (num_classes, 2, 2) if multilabel else (num_classes, num_classes)
        self.add_state("confmat", torch.zeros(shape, dtype=self._matrix_dtype), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        self.confmat += _confusion.count_confusions(preds, target, self.num_classes, self.threshold, self.multilabel)


class ConfusionMatrix(_MatrixMetric, today.ConfusionMatrix):
    higher_is_better: bool | None = None

    def __init__(
        self,
        num_classes: int,
        normalize: str | None = None,
        threshold: float = 0.5,
        multilabel: bool = False,
        *args: object,
        **kwargs: object,
    ) -> None:
        super().__init__(num_classes, threshold, multilabel, *args, **kwargs)
        check_choice("normalize", normalize, _confusion.NORMALIZATIONS)
        self.normalize = normalize

    def compute(self) -> Tensor:
        return _confusion.normalize_matrix(self.confmat, self.normalize)


class JaccardIndex(ConfusionMatrix, today.JaccardIndex):
    higher_is_better = True

    def __init__(self, num_classes: int, *args: Any, **kwargs: Any) -> None:
        """Take the arguments of 0.10, or those of 0.8 and earlier if the call shows that it means those."""
        initialize = self._init_with_reduction if _confusion.has_reduction_order(args, kwargs) else self._init
        initialize(num_classes, *args, **kwargs)

    def _init(
        self,
        num_classes: int,
        average: str | None = "macro",
        ignore_index: int | None = None,
        absent_score: float = 0.0,
        threshold: float = 0.5,
        multilabel: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, None, threshold, multilabel, **kwargs)
        self.average, self.ignore_index, self.absent_score = average, ignore_index, absent_score

    def _init_with_reduction(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        absent_score: float = 0.0,
        threshold: float = 0.5,
        reduction: str | None = "elementwise_mean",
        **kwargs: Any,
    ) -> None:
        average = _confusion.translate_reduction(reduction)
        self._init(num_classes, average, ignore_index, absent_score, threshold, **kwargs)

    def compute(self) -> Tensor:
        if not self.multilabel:
            return _confusion.compute_jaccard(self.confmat, self.average, self.ignore_index, self.absent_score)
        if self.average not in ("none", None) or self.ignore_index in (0, 1):
            raise ValueError('A Jaccard index with `multilabel=True` needs `average="none"` and no `ignore_index`.')
        scores = [_confusion.compute_jaccard(matrix, None, None, self.absent_score) for matrix in self.confmat]
        return torch.stack(scores)[:, 1]


class IoU(JaccardIndex):
    def __init__(self, num_classes: int, *args: Any, **kwargs: Any) -> None:
        self._init_with_reduction(num_classes, *args, **kwargs)


class CohenKappa(_MatrixMetric, today.CohenKappa):
    def __init__(
        self, num_classes: int, weights: str | None = None, threshold: float = 0.5, *args: object, **kwargs: object
    ) -> None:
        super().__init__(num_classes, threshold, False, *args, **kwargs)
        check_choice("weights", weights, _confusion.KAPPA_WEIGHTS)
        self.weights = weights

    def compute(self) -> Tensor:
        return _confusion.compute_cohen_kappa(self.confmat, self.weights)


class MatthewsCorrCoef(_MatrixMetric, today.MatthewsCorrCoef):
    _matrix_dtype = torch.float32

    def __init__(self, num_classes: int, threshold: float = 0.5, *args: object, **kwargs: object) -> None:
        super().__init__(num_classes, threshold, False, *args, **kwargs)

    def compute(self) -> Tensor:
        return _confusion.compute_matthews(self.confmat)


class MatthewsCorrcoef(MatthewsCorrCoef):
    """The name until 0.7."""
