"""Samples, and metrics with the columns of a batch that each takes."""

from functools import cache

import torch
import torchmetrics as tm
from torchmetrics import classification as cls
from torchmetrics import clustering, image, nominal, regression, retrieval, segmentation, text, wrappers
from torchmetrics.aggregation import RunningMean

from fabric_compat.metrics import Metric

WORDS = ("a", "cat", "sat", "on", "the", "mat")


@cache
def samples(count, seed=0):
    random = torch.Generator().manual_seed(seed)

    def numbers(*shape):
        return torch.rand(shape, generator=random)

    def choices(high, *shape):
        return torch.randint(high, shape, generator=random)

    def sample(index):
        return {
            "id": torch.tensor(index),
            **{name: numbers() for name in ("p", "q")},
            **{name: numbers(4) for name in ("scores", "vector")},
            **{name: choices(4) for name in ("label", "guess")},
            **{name: numbers(1, 12, 12) for name in ("picture", "copy")},
            **{name: choices(3, 5, 5) for name in ("mask", "drawn")},
            **{name: " ".join(WORDS[choice] for choice in choices(6, 5 + index % 3)) for name in ("said", "heard")},
            "layers": choices(2, 3, 4, 4),
            "bit": choices(2),
            "bits": choices(2, 4),
            "logits": numbers(5, 4),
            "tokens": choices(4, 5),
        }

    return [sample(index) for index in range(count)]


class Seen(Metric):
    """Every id that it has counted."""

    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("ids", [], "cat")

    def update(self, ids):
        self.ids.append(ids)

    def compute(self):
        return torch.cat(self.ids) if isinstance(self.ids, list) else self.ids


BINARY, CLASSES, LABELS = ("p", "bit"), ("scores", "label"), ("scores", "bits")
NUMBERS, VECTORS, GUESSES = ("p", "q"), ("scores", "vector"), ("guess", "label")
PICTURES, SENTENCES = ("picture", "copy"), ("heard", "said")

CORE = {
    "Accuracy": (lambda: tm.Accuracy("multiclass", num_classes=4), CLASSES),
    "AUROC": (lambda: tm.AUROC("binary"), BINARY),
    "MeanSquaredError": (tm.MeanSquaredError, NUMBERS),
    "Seen": (Seen, ("id",)),
}
STOCK = {
    "F1": (lambda: cls.MulticlassF1Score(4), CLASSES),
    "ConfusionMatrix": (lambda: cls.MulticlassConfusionMatrix(4), CLASSES),
    "AveragePrecision": (lambda: cls.MultilabelAveragePrecision(4), LABELS),
    "binned AUROC": (lambda: cls.MulticlassAUROC(4, thresholds=9), CLASSES),
    "ROC": (cls.BinaryROC, BINARY),
    "CalibrationError": (cls.BinaryCalibrationError, BINARY),
    "CohenKappa": (lambda: cls.MulticlassCohenKappa(4), GUESSES),
    "MatthewsCorrCoef": (cls.BinaryMatthewsCorrCoef, BINARY),
    "ExactMatch": (lambda: cls.MultilabelExactMatch(4), LABELS),
    "HingeLoss": (cls.BinaryHingeLoss, BINARY),
    "samplewise Accuracy": (lambda: cls.MulticlassAccuracy(3, multidim_average="samplewise"), ("drawn", "mask")),
    "MeanAbsoluteError": (tm.MeanAbsoluteError, NUMBERS),
    "R2Score": (tm.R2Score, VECTORS),
    "ExplainedVariance": (tm.ExplainedVariance, VECTORS),
    "PearsonCorrCoef": (tm.PearsonCorrCoef, NUMBERS),
    "four PearsonCorrCoef": (lambda: tm.PearsonCorrCoef(4), VECTORS),
    "ConcordanceCorrCoef": (tm.ConcordanceCorrCoef, NUMBERS),
    "SpearmanCorrCoef": (tm.SpearmanCorrCoef, NUMBERS),
    "KendallRankCorrCoef": (tm.KendallRankCorrCoef, NUMBERS),
    "CosineSimilarity": (lambda: tm.CosineSimilarity("none"), VECTORS),
    "KLDivergence": (regression.KLDivergence, VECTORS),
    "MeanMetric": (tm.MeanMetric, NUMBERS),
    "MaxMetric": (tm.MaxMetric, ("p",)),
    "MinMetric": (tm.MinMetric, ("p",)),
    "CatMetric": (tm.CatMetric, ("p",)),
    "RetrievalMAP": (retrieval.RetrievalMAP, (*BINARY, "label")),
    "RetrievalNormalizedDCG": (retrieval.RetrievalNormalizedDCG, (*BINARY, "label")),
    "MutualInfoScore": (clustering.MutualInfoScore, GUESSES),
    "CramersV": (lambda: nominal.CramersV(4, bias_correction=False), GUESSES),
    "PeakSignalNoiseRatio": (lambda: image.PeakSignalNoiseRatio(1.0), PICTURES),
    "StructuralSimilarity": (lambda: image.StructuralSimilarityIndexMeasure(data_range=1.0), PICTURES),
    "TotalVariation": (image.TotalVariation, ("picture",)),
    "MeanIoU": (lambda: segmentation.MeanIoU(3, input_format="index"), ("drawn", "mask")),
    "DiceScore": (lambda: segmentation.DiceScore(3, average="macro", input_format="index"), ("drawn", "mask")),
    "SignalNoiseRatio": (tm.audio.SignalNoiseRatio, VECTORS),
    "WordErrorRate": (text.WordErrorRate, SENTENCES),
    "EditDistance": (lambda: text.EditDistance(reduction="none"), SENTENCES),
    "BLEUScore": (lambda: text.BLEUScore(2), SENTENCES),
    "Perplexity": (text.Perplexity, ("logits", "tokens")),
}
RARE = {
    **{
        name: (getattr(regression, name), NUMBERS)
        for name in (
            *("LogCoshError", "MeanSquaredLogError", "MeanAbsolutePercentageError", "TweedieDevianceScore"),
            *("RelativeSquaredError", "WeightedMeanAbsolutePercentageError"),
        )
    },
    **{
        name: (getattr(image, name), PICTURES)
        for name in (
            *("UniversalImageQualityIndex", "RelativeAverageSpectralError"),
            *("SpatialCorrelationCoefficient", "ErrorRelativeGlobalDimensionlessSynthesis"),
        )
    },
    **{name: (getattr(text, name), SENTENCES) for name in ("CharErrorRate", "WordInfoLost", "ExtendedEditDistance")},
    "CriticalSuccessIndex": (lambda: regression.CriticalSuccessIndex(0.5), VECTORS),
    "JensenShannonDivergence": (lambda: regression.JensenShannonDivergence(reduction="none"), VECTORS),
    "ContinuousRankedProbabilityScore": (lambda: regression.ContinuousRankedProbabilityScore(), ("scores", "p")),
    "MultilabelRankingLoss": (lambda: cls.MultilabelRankingLoss(4), LABELS),
    "BinaryGroupStatRates": (lambda: cls.BinaryGroupStatRates(2), (*BINARY, "bit")),
    "CalinskiHarabaszScore": (clustering.CalinskiHarabaszScore, CLASSES),
    "TheilsU": (lambda: nominal.TheilsU(4), GUESSES),
    "FleissKappa": (nominal.FleissKappa, ("bits",)),
    "GeneralizedDiceScore": (lambda: segmentation.GeneralizedDiceScore(3, input_format="index"), ("drawn", "mask")),
    "MeanIoU that finds its classes": (segmentation.MeanIoU, ("layers", "layers")),
    "PeakSignalNoiseRatio by image": (lambda: image.PeakSignalNoiseRatio(1.0, 10, "none", (1, 2, 3)), PICTURES),
    "RetrievalPrecisionRecallCurve": (lambda: retrieval.RetrievalPrecisionRecallCurve(2), (*BINARY, "label")),
}


def alike():
    return [cls.MulticlassPrecision(4), cls.MulticlassRecall(4), cls.MulticlassAUROC(4), cls.MulticlassROC(4)]


def thresholds():
    return tm.MetricCollection({f"over {percent}": cls.BinaryAccuracy(percent / 100) for percent in (45, 50, 55, 60)})


COMPOUND = {
    "compute groups": (lambda: tm.MetricCollection(alike(), prefix="val/"), CLASSES),
    "no compute groups": (lambda: tm.MetricCollection(alike(), compute_groups=False), CLASSES),
    "thresholds that look alike at first": (thresholds, BINARY),
    "ClasswiseWrapper": (lambda: wrappers.ClasswiseWrapper(cls.MulticlassRecall(4, average=None)), CLASSES),
    "wrapped in a collection": (
        lambda: tm.MetricCollection([wrappers.ClasswiseWrapper(cls.MulticlassAUROC(4, average=None)), *alike()]),
        CLASSES,
    ),
    "MultioutputWrapper": (lambda: wrappers.MultioutputWrapper(tm.MeanSquaredError(), 4), VECTORS),
    "MinMaxMetric": (lambda: wrappers.MinMaxMetric(cls.BinaryAccuracy()), BINARY),
    "LambdaInputTransformer": (lambda: wrappers.LambdaInputTransformer(tm.MeanSquaredError(), torch.sqrt), NUMBERS),
    "RunningMean": (lambda: RunningMean(200), ("p",)),
    "arithmetic": (lambda: 2 * cls.BinaryPrecision() + cls.BinaryAUROC(), BINARY),
}
ZOO = CORE | STOCK | RARE | COMPOUND
