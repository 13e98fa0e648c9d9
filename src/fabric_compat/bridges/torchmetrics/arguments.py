"""Bridge the arguments that torchmetrics has removed or renamed, outside classification and images."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_call, bridge_difference, bridge_result, has_keyword

if TYPE_CHECKING:
    from torchmetrics import Metric


_OLD_POSITIONS = ("compute_on_step", "dist_sync_on_step", "process_group", "dist_sync_fn")
_ONLY_UPDATES = "_only_updates_on_step"


@bridge_call(
    "torchmetrics.metric:Metric.__init__",
    old="torchmetrics.Metric(compute_on_step, ...)",
    use="keywords for the other arguments, and leave `compute_on_step` out",
    when=lambda args, kwargs: len(args) > 1 or "compute_on_step" in kwargs,
)
def accept_compute_on_step(today: Callable[..., None], self: Metric, /, *args: object, **kwargs: object) -> None:
    if len(args) > len(_OLD_POSITIONS):
        raise TypeError(f"{type(self).__name__} got too many positional arguments: {args!r}. Pass them by keyword.")
    options = dict(**dict(zip(_OLD_POSITIONS, args, strict=False)), **kwargs)
    compute_on_step = options.pop("compute_on_step", None)
    today(self, **options)
    self.compute_on_step = compute_on_step is None or bool(compute_on_step)
    if not self.compute_on_step:
        setattr(self, _ONLY_UPDATES, True)


@bridge_call(
    "torchmetrics.metric:Metric.forward",
    old="metric(...) with compute_on_step=False",
    use="`metric.update(...)`",
    when=lambda args, kwargs: bool(args) and getattr(args[0], "__dict__", {}).get(_ONLY_UPDATES, False),
    checked=False,
)
def update_without_value(today: Callable[..., object], self: Metric, /, *args: object, **kwargs: object) -> None:
    self.update(*args, **kwargs)


@bridge_call(
    "torchmetrics.regression.r2:R2Score.__init__",
    old="torchmetrics.R2Score(num_outputs)",
    use="the call without `num_outputs`, which is now inferred",
    when=has_keyword("num_outputs"),
)
def drop_num_outputs(
    today: Callable[..., None], self: object, /, *args: object, num_outputs: int, **kwargs: object
) -> None:
    today(self, *args, **kwargs)


@bridge_result(
    "torchmetrics.wrappers.tracker:MetricTracker.__init__",
    old="torchmetrics.MetricTracker() without maximize",
    use="`maximize=True`",
    when=lambda args, kwargs: len(args) < 3 and "maximize" not in kwargs,
)
def maximize_by_default(today: Callable[..., None], self: object, /, *args: object, **kwargs: object) -> None:
    today(self, *args, maximize=True, **kwargs)


def rename_k(today: Callable[..., object], /, *args: object, k: int | None, **kwargs: object) -> object:
    return today(*args, top_k=k, **kwargs)


def _has_score_below_zero(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    preds: object = args[0] if args else kwargs.get("preds")
    return hasattr(preds, "le") and bool(preds.le(0).any())


for _module, _class, _function in (
    ("fall_out", "RetrievalFallOut", "retrieval_fall_out"),
    ("hit_rate", "RetrievalHitRate", "retrieval_hit_rate"),
    ("ndcg", "RetrievalNormalizedDCG", "retrieval_normalized_dcg"),
    ("precision", "RetrievalPrecision", "retrieval_precision"),
    ("recall", "RetrievalRecall", "retrieval_recall"),
):
    # `_deprecated` has the versions that `torchmetrics` and `torchmetrics.functional` export.
    for _target, _old in (
        (f"retrieval._deprecated:_{_class}.__init__", _class),
        (f"retrieval.{_module}:{_class}.__init__", f"retrieval.{_class}"),
        (f"functional.retrieval._deprecated:_{_function}", f"functional.{_function}"),
        (f"functional.retrieval.{_module}:{_function}", f"functional.retrieval.{_function}"),
    ):
        bridge_call(f"torchmetrics.{_target}", old=f"torchmetrics.{_old}(k)", use="`top_k`", when=has_keyword("k"))(
            rename_k
        )

# Today these never count a document whose score is 0 or less. The classes call them too.
for _module in ("average_precision", "precision", "recall", "reciprocal_rank"):
    bridge_difference(
        f"torchmetrics.functional.retrieval.{_module}:retrieval_{_module}",
        old=f"retrieval_{_module} with scores of 0 or less",
        use="positive scores, such as `preds.sigmoid()`",
        when=_has_score_below_zero,
        checked=False,
    )
