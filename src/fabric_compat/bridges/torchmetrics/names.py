"""Bridge the classes, functions and modules that torchmetrics has renamed or removed."""

from __future__ import annotations

from functools import partial
from importlib import import_module

from fabric_compat.bridges.table import bridge_alias, bridge_module, bridge_name, import_target

# The old name, the subpackage that exported it besides `torchmetrics`, our module with it, and the replacement.
_CLASSES = (
    ("F1", "classification", "_count_metrics", "`F1Score(task=...)`"),
    ("FBeta", "classification", "_count_metrics", "`FBetaScore(task=...)`"),
    ("Dice", "classification", "_count_metrics", "`F1Score(task=...)` or `torchmetrics.segmentation.DiceScore`"),
    ("IoU", "classification", "_confusion_metrics", "`JaccardIndex(task=...)`"),
    ("MatthewsCorrcoef", "classification", "_confusion_metrics", "`MatthewsCorrCoef(task=...)`"),
    ("Hinge", "classification", "_score_metrics", "`HingeLoss(task=...)`"),
    ("AUC", "classification", "_score_metrics", "`torchmetrics.utilities.compute.auc`"),
    ("BinnedAveragePrecision", "classification", "_score_metrics", "`AveragePrecision(task=..., thresholds=...)`"),
    (
        "BinnedPrecisionRecallCurve",
        "classification",
        "_score_metrics",
        "`PrecisionRecallCurve(task=..., thresholds=...)`",
    ),
    ("PSNR", "image", "_images", "`torchmetrics.image.PeakSignalNoiseRatio`"),
    ("SSIM", "image", "_images", "`torchmetrics.image.StructuralSimilarityIndexMeasure`"),
    ("FID", "image", "_renamed", "`torchmetrics.image.FrechetInceptionDistance`"),
    ("IS", "image", "_renamed", "`torchmetrics.image.InceptionScore`"),
    ("KID", "image", "_renamed", "`torchmetrics.image.KernelInceptionDistance`"),
    ("LPIPS", "image", "_renamed", "`torchmetrics.image.LearnedPerceptualImagePatchSimilarity`"),
    ("PearsonCorrcoef", "regression", "_renamed", "`PearsonCorrCoef`"),
    ("SpearmanCorrcoef", "regression", "_renamed", "`SpearmanCorrCoef`"),
    ("SNR", "audio", "_renamed", "`torchmetrics.audio.SignalNoiseRatio`"),
    ("SI_SDR", "audio", "_renamed", "`torchmetrics.audio.ScaleInvariantSignalDistortionRatio`"),
    ("SI_SNR", "audio", "_renamed", "`torchmetrics.audio.ScaleInvariantSignalNoiseRatio`"),
    ("WER", "text", "_renamed", "`torchmetrics.text.WordErrorRate`"),
)
# The modules that defined a class, where programs commonly imported it from there.
_HOMES = {
    "F1": "classification.f_beta",
    "PSNR": "image.psnr",
    "SSIM": "image.ssim",
    "FID": "image.fid",
    "IS": "image.inception",
    "KID": "image.kid",
}
# The old name, ours, the modules below `torchmetrics.functional` that had it too, and the replacement.
_FUNCTIONS = (
    ("f1", "_functions:f1_score", (".classification",), "`f1_score(preds, target, task=...)`"),
    ("fbeta", "_functions:fbeta_score", (".classification",), "`fbeta_score(preds, target, task=...)`"),
    ("iou", "_functions:iou", (), "`jaccard_index(preds, target, task=...)`"),
    ("hinge", "_functions:hinge_loss", (), "`hinge_loss(preds, target, task=...)`"),
    ("dice", "_functions:dice", (), "`f1_score(preds, target, task=...)`"),
    ("dice_score", "_functions:dice_score", (".classification",), "`torchmetrics.functional.segmentation.dice_score`"),
    ("precision_recall", "_functions:precision_recall", (), "`precision` and `recall` with `task`"),
    ("psnr", "_images:psnr", (), "`torchmetrics.functional.image.peak_signal_noise_ratio`"),
    ("ssim", "_images:ssim", (), "`torchmetrics.functional.image.structural_similarity_index_measure`"),
)
_ALIASES = {
    "functional:auc": "utilities.compute:auc",
    "functional:snr": "functional.audio:signal_noise_ratio",
    "functional:si_sdr": "functional.audio:scale_invariant_signal_distortion_ratio",
    "functional:si_snr": "functional.audio:scale_invariant_signal_noise_ratio",
    "functional:wer": "functional.text:word_error_rate",
    "functional:pairwise_manhatten_distance": "functional:pairwise_manhattan_distance",
    "classification:KLDivergence": "regression:KLDivergence",
}
_MOVED_MODULES = {
    "classification.avg_precision": "classification.average_precision",
    "classification.hamming_distance": "classification.hamming",
    "regression.mean_absolute_error": "regression.mae",
    "regression.mean_squared_error": "regression.mse",
    "retrieval.retrieval_metric": "retrieval.base",
}
# Removed modules, each with the one class that programs took from it.
_REMOVED_MODULES = {
    "classification.auc": "AUC",
    "classification.dice": "Dice",
    "classification.iou": "IoU",
    "image.lpip_similarity": "LPIPS",
}


def _import_ours(target: str) -> object:
    return import_target(f"{__package__}.{target}")


def _build_module(module: str, name: str) -> dict[str, object]:
    return {name: _import_ours(f"{module}:{name}")}


def _import_successor(module: str) -> object:
    return import_module(f"torchmetrics.{module}")


for _name, _subpackage, _ours, _use in _CLASSES:
    # The other classes compute what they used to with far more code than a project would want a copy of.
    _copy = f"{__package__}.{_ours}:{_name}" if _ours == "_renamed" else None
    for _place in ("", f".{_subpackage}", *([f".{_HOMES[_name]}"] if _name in _HOMES else [])):
        bridge_name(f"torchmetrics{_place}:{_name}", use=_use, rewrite=_copy)(partial(_import_ours, f"{_ours}:{_name}"))
    for _module in (module for module, name in _REMOVED_MODULES.items() if name == _name):
        bridge_module(f"torchmetrics.{_module}", use=_use, rewrite={_name: _copy})(partial(_build_module, _ours, _name))

for _name, _ours, _places, _use in _FUNCTIONS:
    for _place in ("", *_places):
        bridge_name(f"torchmetrics.functional{_place}:{_name}", use=_use)(partial(_import_ours, _ours))

for _old, _new in _ALIASES.items():
    bridge_alias(f"torchmetrics.{_old}", f"torchmetrics.{_new}")
for _old, _new in _MOVED_MODULES.items():
    bridge_module(f"torchmetrics.{_old}", use=f"`torchmetrics.{_new}`", rewrite=f"torchmetrics.{_new}:")(
        partial(_import_successor, _new)
    )
