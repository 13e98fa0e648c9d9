"""Bridge the classification metrics that are called without `task`, which torchmetrics 0.11 made required."""

from __future__ import annotations

from collections.abc import Callable

from fabric_compat.bridges.table import bridge_call, import_target

_TASKS = ("binary", "multiclass", "multilabel")
# The strings that the old functions took where `task` is now.
_AVERAGES = ("micro", "macro", "weighted", "samples", "none")
# Today's module, class and function, and our module with the old class.
_METRICS = (
    ("accuracy", "Accuracy", "accuracy", "_count_metrics"),
    ("f_beta", "F1Score", "f1_score", "_count_metrics"),
    ("f_beta", "FBetaScore", "fbeta_score", "_count_metrics"),
    ("hamming", "HammingDistance", "hamming_distance", "_count_metrics"),
    ("precision_recall", "Precision", "precision", "_count_metrics"),
    ("precision_recall", "Recall", "recall", "_count_metrics"),
    ("specificity", "Specificity", "specificity", "_count_metrics"),
    ("stat_scores", "StatScores", "stat_scores", "_count_metrics"),
    ("cohen_kappa", "CohenKappa", "cohen_kappa", "_confusion_metrics"),
    ("confusion_matrix", "ConfusionMatrix", "confusion_matrix", "_confusion_metrics"),
    ("jaccard", "JaccardIndex", "jaccard_index", "_confusion_metrics"),
    ("matthews_corrcoef", "MatthewsCorrCoef", "matthews_corrcoef", "_confusion_metrics"),
    ("auroc", "AUROC", "auroc", "_score_metrics"),
    ("average_precision", "AveragePrecision", "average_precision", "_score_metrics"),
    ("calibration_error", "CalibrationError", "calibration_error", "_score_metrics"),
    ("hinge", "HingeLoss", "hinge_loss", "_score_metrics"),
    ("precision_recall_curve", "PrecisionRecallCurve", "precision_recall_curve", "_score_metrics"),
    ("roc", "ROC", "roc", "_score_metrics"),
)


def _lacks_task(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether the arguments from the place of `task` on are old ones. A misspelled task keeps today's error."""
    if kwargs.get("task") is not None:
        return False
    first = args[0] if args else None
    return first in _AVERAGES if isinstance(first, str) else first is None or hasattr(first, "__float__")


def _is_old_function_call(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return _lacks_task(args[2:], kwargs)


def _is_old_class_call(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    if args and isinstance(args[0], type) and not args[0].__module__.startswith("torchmetrics."):
        # A subclass has arguments of its own, so anything but a real task is an old call.
        tasks = (kwargs.get("task"), *args[1:2])
        return not any(isinstance(task, str) and task.lower() in _TASKS for task in tasks)
    return _lacks_task(args[1:], kwargs)


def _bridge_class(module: str, name: str, our_module: str) -> None:
    target = f"torchmetrics.classification.{module}:{name}"

    @bridge_call(
        f"{target}.__new__",
        old=f"torchmetrics.{name}() without task",
        use=f"`{name}(task=...)`, and give `average` explicitly where it has one",
        when=_is_old_class_call,
    )
    def create_old_metric(today: Callable[..., object], cls: type, /, *args: object, **kwargs: object) -> type:
        from fabric_compat.bridges.torchmetrics._subclasses import choose_class

        old = import_target(f"{__package__}.{our_module}:{name}")
        return object.__new__(choose_class(cls, old, import_target(target)))


def _bridge_function(module: str, name: str) -> None:
    @bridge_call(
        f"torchmetrics.functional.classification.{module}:{name}",
        old=f"torchmetrics.functional.{name}() without task",
        use=f"`{name}(preds, target, task=...)`, and give `average` explicitly where it has one",
        when=_is_old_function_call,
    )
    def call_old_function(
        today: Callable[..., object], /, *args: object, task: None = None, **kwargs: object
    ) -> object:
        return import_target(f"{__package__}._functions:{name}")(*args, **kwargs)


for _module, _class, _function, _our_module in _METRICS:
    _bridge_class(_module, _class, _our_module)
    _bridge_function(_module, _function)
