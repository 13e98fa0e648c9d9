"""Metrics as programs used them with torchmetrics 0.10."""

import copy
import io
import pickle
from functools import partial

import torch
import torchmetrics as tm
from recording import case, main
from torchmetrics import functional
from torchmetrics_inputs import describe, draw, feed, make_batch, unless_refused

PER_CLASS = [{"average": average, "num_classes": 3} for average in ("macro", "weighted", "none")]
IGNORING = [{"ignore_index": 0}, {"average": "macro", "num_classes": 3, "ignore_index": 1}]
COUNTING = [{"mdmc_average": "global", **options} for options in ({}, *PER_CLASS, *IGNORING)]
THREE = {"num_classes": 3}
COMMON = "binary scores absent multilabel pixels"
# A class, its function, the kinds of input and the sets of arguments.
MATRIX = [
    ("Accuracy", "accuracy", f"{COMMON} logits column labels label_rows", COUNTING),
    ("Accuracy", "accuracy", "scores multilabel pixels", [{"subset_accuracy": True}, {**COUNTING[0], "top_k": 2}]),
    ("Accuracy", "accuracy", "padded", [{"ignore_index": -100}, {}]),
    ("Precision", "precision", COMMON, COUNTING),
    ("Recall", "recall", "binary labels absent", [{}, *PER_CLASS, {"average": "samples"}]),
    ("Recall", "recall", "pixels", [{}, *({**options, "mdmc_average": "samplewise"} for options in COUNTING)]),
    ("F1Score", "f1_score", COMMON, COUNTING[:4]),
    ("F1Score", "f1_score", "binary labels", [{"average": None, "num_classes": 2, "multiclass": True}]),
    ("F1Score", "f1_score", "label_rows labels", [{"multiclass": False}, {**PER_CLASS[2], "multiclass": False}]),
    ("FBetaScore", "fbeta_score", "logits absent", [{"beta": 2.0, **options} for options in COUNTING]),
    ("Specificity", "specificity", "binary absent multilabel", COUNTING[:4]),
    ("Dice", "dice", "absent pixels", [{}, *PER_CLASS[:1], *IGNORING, {"zero_division": 1, "average": "samples"}]),
    ("StatScores", "stat_scores", "binary scores", [{}, {"reduce": "macro", "ignore_index": 1, **THREE}]),
    ("HammingDistance", "hamming_distance", COMMON, [{"threshold": 0.3}]),
    ("ConfusionMatrix", "confusion_matrix", "binary absent pixels", [THREE, {"normalize": "true", **THREE}]),
    ("ConfusionMatrix", "confusion_matrix", "multilabel label_rows", [{"multilabel": True, **THREE}]),
    ("JaccardIndex", "jaccard_index", "absent pixels", [*PER_CLASS, IGNORING[1], {"absent_score": 1.0, **THREE}]),
    ("CohenKappa", "cohen_kappa", "binary labels", [THREE, {"weights": "quadratic", **THREE}]),
    ("MatthewsCorrCoef", "matthews_corrcoef", "binary scores", [THREE, {"num_classes": 2}]),
    ("AUROC", "auroc", f"{COMMON} column", [{}, *PER_CLASS[:2], {"average": "micro"}, {"max_fpr": 0.4}]),
    ("AveragePrecision", "average_precision", "logits absent multilabel", [{"pos_label": 0}, *PER_CLASS]),
    ("ROC", "roc", "logits absent", [{}, THREE]),
    ("PrecisionRecallCurve", "precision_recall_curve", "logits scores", [{}, THREE]),
    ("CalibrationError", "calibration_error", f"{COMMON} logits", [{}, {"n_bins": 3, "norm": "l2"}]),
    ("HingeLoss", "hinge_loss", "logits scores pixels", [{}, {"squared": True, "multiclass_mode": "one-vs-all"}]),
]


def run_matrix_row(name, function, kind, options):
    batches = make_batch(kind, 1), make_batch(kind, 2, size=4)
    return [
        unless_refused(lambda: feed(getattr(tm, name)(**options), *batches)),
        unless_refused(lambda: describe(getattr(functional, function)(*batches[0], **options))),
    ]


for name, function, kinds, option_sets in MATRIX:
    for kind in kinds.split():
        for options in option_sets:
            label = ",".join(f"{key}={value}" for key, value in options.items())
            case(partial(run_matrix_row, name, function, kind, options), f"{name}({label}) {kind}")

SCORES = make_batch("scores", 1), make_batch("scores", 2)
IMAGES = [(draw(seed, 2, 2, 14, 14), draw(seed, 2, 2, 14, 14) * 0.7 + draw(9, 2, 2, 14, 14) * 0.2) for seed in (1, 2)]


class TopTwo(tm.Accuracy):
    def __init__(self, stage):
        super().__init__(top_k=2)
        self.stage = stage

    def compute(self):
        return super().compute() * 100


class MeanDiagonal(tm.ConfusionMatrix):
    def compute(self):
        return self.confmat.diagonal().float().mean()


class ShiftedPSNR(tm.PeakSignalNoiseRatio):
    def update(self, preds, target):
        super().update(preds + 1, target + 1)


@case
def positional_arguments():
    metrics = [tm.Accuracy(0.5, 3, "macro"), tm.F1Score(3, 0.5, "none"), tm.JaccardIndex(3, "none", 0), tm.AUROC(3)]
    values = [
        functional.accuracy(*SCORES[0], "macro", "global", 0.5, None, False, 3),
        functional.f1_score(*SCORES[0], 1.0, "macro", None, None, 3),
        functional.jaccard_index(*SCORES[0], 3, "none", 0),
        functional.auroc(*make_batch("binary", 1), None, 1, "macro", None, [1, 2, 3, 4, 5, 6]),
    ]
    return [feed(metric, *SCORES) for metric in metrics], describe(values)


@case
def subclasses():
    metrics = [TopTwo("val"), TopTwo(stage="test"), MeanDiagonal(3)]
    return [feed(metric, *SCORES) for metric in metrics], feed(ShiftedPSNR(), *IMAGES)


@case
def instances():
    classes = (tm.Accuracy, tm.StatScores, tm.FBetaScore, tm.Metric)
    metrics = (tm.Accuracy(), tm.F1Score(), TopTwo("val"), tm.AUROC())
    return [[type(metric).__name__, *(isinstance(metric, cls) for cls in classes)] for metric in metrics]


@case
def copies():
    def save_and_load(metric):
        file = io.BytesIO()
        torch.save(torch.nn.Sequential(metric), file)
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]

    values = []
    for metric in (tm.Accuracy(), TopTwo("val"), tm.AUROC(3)):
        metric.update(*SCORES[0])
        duplicates = [metric.clone(), copy.deepcopy(metric), pickle.loads(pickle.dumps(metric)), save_and_load(metric)]
        values += [feed(duplicate.to("cpu"), SCORES[1]) for duplicate in duplicates]
    return values


@case
def reset():
    metric = tm.Accuracy()
    before = unless_refused(metric.compute)
    metric(*SCORES[0])
    metric.reset()
    other_kind = unless_refused(lambda: metric.clone().update(*make_batch("binary", 1)))
    return before, other_kind, describe(metric.compute()), feed(metric, SCORES[1]), list(metric.state_dict())


@case
def collections():
    macro = {"average": "macro", "num_classes": 3}
    metrics = [tm.Accuracy(), tm.Precision(**macro), tm.Recall(**macro), tm.AUROC(3), tm.AveragePrecision(3)]
    collection = tm.MetricCollection(metrics).clone(prefix="val_")
    images = tm.MetricCollection([tm.PeakSignalNoiseRatio(), tm.StructuralSimilarityIndexMeasure()])
    return feed(collection, *SCORES, make_batch("scores", 3)), feed(images, *IMAGES)


@case
def arithmetic():
    return feed((tm.Precision(3, average="macro") + tm.Accuracy()) / 2, *SCORES)


@case
def gradients():
    values = []
    for metric, (preds, target) in ((tm.HingeLoss(), SCORES[0]), (tm.StructuralSimilarityIndexMeasure(), IMAGES[0])):
        preds = (preds + torch.arange(preds.shape[-1]) / 1000).requires_grad_()
        metric(preds, target).backward()
        values.append(preds.grad.abs().sum())
    return describe(values)


@case
def removed_names():
    from torchmetrics.classification.dice import Dice

    metrics = [Dice(), tm.classification.Dice()]
    for module in (tm, tm.classification):
        metrics += [module.BinnedAveragePrecision(3, 5), module.BinnedPrecisionRecallCurve(3, [0.2, 0.6])]
    values = [functional.precision_recall(*SCORES[0]), functional.dice_score(*SCORES[0])]
    values.append(functional.classification.dice_score(*make_batch("absent", 1), bg=True))
    return [feed(metric, *SCORES) for metric in metrics], describe(values)


@case
def psnr():
    classes = (tm.PeakSignalNoiseRatio, tm.image.PeakSignalNoiseRatio)
    functions = (functional.peak_signal_noise_ratio, functional.image.peak_signal_noise_ratio)
    return [feed(cls(), *IMAGES) for cls in classes], describe([function(*IMAGES[0]) for function in functions])


@case
def ssim():
    values = []
    for options in (
        {},
        {"data_range": 1.0, "reduction": "none", "sigma": (1.0, 0.5)},
        {"gaussian_kernel": False, "kernel_size": 5, "reduction": "sum"},
        {"return_contrast_sensitivity": True},
    ):
        for module, functions in ((tm, functional), (tm.image, functional.image)):
            values.append(feed(module.StructuralSimilarityIndexMeasure(**options), *IMAGES))
            values.append(describe(functions.structural_similarity_index_measure(*IMAGES[0], **options)))
    value, full = functional.structural_similarity_index_measure(*IMAGES[0], return_full_image=True)
    volumes = [images[None].repeat(1, 1, 3, 1, 1) for images in IMAGES[0]]
    return values, describe([value, full[0, 0, 0], functional.structural_similarity_index_measure(*volumes, sigma=0.5)])


@case
def retrieval_k():
    preds, target, indexes = torch.linspace(0.1, 1, 12), draw(1, 12, bound=2), draw(2, 12, bound=2)
    values = []
    for cls, function in (
        ("FallOut", "fall_out"),
        ("HitRate", "hit_rate"),
        ("NormalizedDCG", "normalized_dcg"),
        ("Precision", "precision"),
        ("Recall", "recall"),
    ):
        for module, functions in ((tm, functional), (tm.retrieval, functional.retrieval)):
            values.append(getattr(module, f"Retrieval{cls}")(k=2)(preds, target, indexes))
            values.append(getattr(functions, f"retrieval_{function}")(preds, target, k=2))
    return describe(values)


@case
def r2_num_outputs():
    return feed(tm.R2Score(num_outputs=3, multioutput="raw_values"), (draw(1, 6, 3), draw(2, 6, 3)))


@case
def tracker_maximizes():
    tracker = tm.MetricTracker(tm.MeanSquaredError())
    for error in (1.0, 3.0, 2.0):
        tracker.increment()
        tracker.update(torch.tensor([error]), torch.zeros(1))
    return float(tracker.best_metric(return_step=True)[0]), describe(tracker.compute_all())


@case
def differences_are_only_reported():
    images = [images.repeat(1, 1, 4, 4) for images in IMAGES[0]]
    ranked = torch.tensor([-1.0, 1.0]), torch.tensor([1, 0])
    values = [
        tm.MultiScaleStructuralSimilarityIndexMeasure(betas=(0.5, 0.5))(*images),
        functional.multiscale_structural_similarity_index_measure(*images, betas=(0.5, 0.5)),
        tm.ErrorRelativeGlobalDimensionlessSynthesis()(*images),
        functional.error_relative_global_dimensionless_synthesis(*images),
        tm.RetrievalMAP()(*ranked, torch.tensor([0, 0])),
        functional.retrieval_precision(*ranked),
        functional.retrieval_recall(*ranked),
        functional.retrieval_reciprocal_rank(*ranked),
    ]
    return [list(value.shape) for value in values]


main()
