"""The metric classes of torchmetrics 0.10 that count true and false positives and negatives."""

# mypy: disable-error-code="misc, override"
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torchmetrics import classification as today

from fabric_compat.bridges.torchmetrics._counts import Counter, Counts, Scorer, choose_reduce
from fabric_compat.bridges.torchmetrics._inputs import InputFormat, InputKind, check_batch
from fabric_compat.bridges.torchmetrics._metric import OldMetric

_KINDS_WITH_SUBSETS = (InputKind.MULTI_LABEL, InputKind.MULTI_DIMENSIONAL)


class StatScores(OldMetric, today.StatScores):
    higher_is_better: bool | None = None
    average: str | None

    def __init__(
        self,
        threshold: float = 0.5,
        top_k: int | None = None,
        reduce: str = "micro",
        num_classes: int | None = None,
        ignore_index: int | None = None,
        mdmc_reduce: str | None = None,
        multiclass: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.threshold, self.top_k, self.num_classes, self.multiclass = threshold, top_k, num_classes, multiclass
        self.reduce, self.mdmc_reduce, self.ignore_index = reduce, mdmc_reduce, ignore_index
        self._build_counter()
        for name in Counts._fields:
            if reduce == "samples" or mdmc_reduce == "samplewise":
                self.add_state(name, [], "cat")
            else:
                shape = [num_classes or 0] if reduce == "macro" else []
                self.add_state(name, torch.zeros(shape, dtype=torch.long), "sum")

    def _build_counter(self) -> Counter:
        """Check the arguments and return them. They are read for each batch, since a program may change them."""
        reading = (self.threshold, self.top_k, self.num_classes, self.multiclass)
        return Counter(self.reduce, self.mdmc_reduce, *reading, self.ignore_index)

    def update(self, preds: Tensor, target: Tensor) -> None:
        self._add_counts(self._build_counter().count(preds, target), preds, target)

    def _add_counts(self, counts: Counts, preds: Tensor, target: Tensor) -> None:
        if self.mdmc_reduce == "samplewise":
            has_samples = counts.tp.ndim > (self.reduce == "macro")
            rule = 'Only multi-dimensional multi-class input has a "samplewise" average. Remove `mdmc_average`.'
            check_batch(has_samples, preds, target, rule)
        for name, count in counts._asdict().items():
            state = getattr(self, name)
            state += [count] if isinstance(state, list) else count

    def _get_final_stats(self) -> Counts:
        """Return the counts of all batches. Subclasses of the old class call this method by its name."""
        states = (getattr(self, name) for name in Counts._fields)
        return Counts(*(self._concatenate(state) if isinstance(state, list) else state for state in states))

    def _build_scorer(self) -> Scorer:
        return Scorer(self._get_final_stats(), self.average, self.mdmc_reduce)

    def compute(self) -> Tensor:
        return self._get_final_stats().stack()


class _AveragedScore(StatScores):
    higher_is_better: bool | None = True

    def __init__(
        self,
        num_classes: int | None = None,
        threshold: float = 0.5,
        average: str | None = "micro",
        mdmc_average: str | None = None,
        ignore_index: int | None = None,
        top_k: int | None = None,
        multiclass: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        reduce = choose_reduce(average)
        super().__init__(threshold, top_k, reduce, num_classes, ignore_index, mdmc_average, multiclass, *args, **kwargs)
        self.average = average


class Accuracy(_AveragedScore, today.Accuracy):
    correct: Tensor
    total: Tensor
    input_kind: Tensor

    def __init__(
        self,
        threshold: float = 0.5,
        num_classes: int | None = None,
        average: str | None = "micro",
        mdmc_average: str | None = "global",  # The default until 0.8. The later `None` only refused more input.
        ignore_index: int | None = None,
        top_k: int | None = None,
        multiclass: bool | None = None,
        subset_accuracy: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            num_classes, threshold, average, mdmc_average, ignore_index, top_k, multiclass, *args, **kwargs
        )
        if top_k is not None and not (isinstance(top_k, int) and top_k > 0):
            raise ValueError(f"`top_k` is {top_k!r}. Pass a positive integer, or `None`.")
        self.subset_accuracy = subset_accuracy
        self.add_state("correct", torch.tensor(0), "sum")
        self.add_state("total", torch.tensor(0), "sum")
        # The formula depends on the kind of input, which a rank without a batch learns from the others.
        self.add_state("input_kind", torch.tensor(0), "max")

    def update(self, preds: Tensor, target: Tensor) -> None:
        counter = self._build_counter()
        kind = counter.input_format.check(preds, target)
        self._remember_kind(kind)
        self.input_kind = torch.full_like(self.input_kind, kind)
        if self.subset_accuracy and kind in _KINDS_WITH_SUBSETS:
            matches = counter.find_exact_matches(preds, target, kind)
            self.correct += matches.sum()
            self.total += len(matches)
        else:
            self._add_counts(counter.count_for_accuracy(preds, target, kind), preds, target)

    def compute(self) -> Tensor:
        kind = int(self.input_kind) or self._kind
        if kind is None:
            raise RuntimeError(f"{type(self).__name__} has no samples. Call `update` before `compute`.")
        if self.subset_accuracy and kind in _KINDS_WITH_SUBSETS:
            return self.correct.float() / self.total
        return self._build_scorer().compute_accuracy(InputKind(kind))


class Precision(_AveragedScore, today.Precision):
    def compute(self) -> Tensor:
        return self._build_scorer().compute_precision()


class Recall(_AveragedScore, today.Recall):
    def compute(self) -> Tensor:
        return self._build_scorer().compute_recall()


class Specificity(_AveragedScore, today.Specificity):
    def compute(self) -> Tensor:
        return self._build_scorer().compute_specificity()


class FBetaScore(_AveragedScore, today.FBetaScore):
    def __init__(self, num_classes: int | None = None, beta: float = 1.0, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_classes, *args, **kwargs)
        self.beta = beta

    def compute(self) -> Tensor:
        return self._build_scorer().compute_fbeta(self.beta)


class F1Score(FBetaScore, today.F1Score):
    def __init__(self, num_classes: int | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_classes, 1.0, *args, **kwargs)


class FBeta(FBetaScore):
    """The name until 0.7. It is a class of its own, because a collection names each result after the class."""


class F1(F1Score):
    """The name until 0.7."""


class Dice(_AveragedScore):
    def __init__(
        self,
        zero_division: float = 0,
        num_classes: int | None = None,
        threshold: float = 0.5,
        average: str | None = "micro",
        mdmc_average: str | None = "global",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, threshold, average, mdmc_average, *args, **kwargs)
        self.zero_division = zero_division

    def compute(self) -> Tensor:
        return self._build_scorer().compute_dice(self.zero_division)


class HammingDistance(OldMetric, today.HammingDistance):
    higher_is_better = False
    correct: Tensor
    total: Tensor

    def __init__(self, threshold: float = 0.5, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.threshold = threshold
        self.add_state("correct", torch.tensor(0), "sum")
        self.add_state("total", torch.tensor(0), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        matches = torch.eq(*InputFormat(self.threshold).encode(preds, target))
        self.correct += matches.sum()
        self.total += matches.numel()

    def compute(self) -> Tensor:
        return 1 - self.correct.float() / self.total
