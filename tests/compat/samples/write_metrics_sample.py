"""Write pickled metrics without `task`, in the current `PICKLE_FORMAT`, to `old-metrics-N/` beside this script.

    fabric-compat run --lightning 1.7 tests/compat/samples/write_metrics_sample.py

Run it once when the format changes. The folders of earlier formats stay as they are: users have such files.
"""

from pathlib import Path

import torch
import torchmetrics

from fabric_compat.bridges.torchmetrics._subclasses import PICKLE_FORMAT

OF_THREE_CLASSES = (
    *("Accuracy", "AUROC", "AveragePrecision", "CohenKappa", "ConfusionMatrix", "Dice", "F1", "F1Score", "FBeta"),
    *("FBetaScore", "IoU", "JaccardIndex", "MatthewsCorrCoef", "Precision", "PrecisionRecallCurve", "Recall", "ROC"),
    *("Specificity", "StatScores"),
)

torch.manual_seed(0)
scores, labels, image = torch.rand(9, 3).softmax(1), torch.arange(9) % 3, torch.rand(1, 1, 12, 12)
metrics = [getattr(torchmetrics, name)(num_classes=3) for name in OF_THREE_CLASSES]
metrics += [torchmetrics.CalibrationError(), torchmetrics.HammingDistance(), torchmetrics.HingeLoss()]
batches = [(scores, labels)] * len(metrics)
metrics += [torchmetrics.PeakSignalNoiseRatio(), torchmetrics.StructuralSimilarityIndexMeasure()]
batches += [(image.sqrt(), image)] * 2

entries = []
for metric, batch in zip(metrics, batches, strict=True):
    metric.update(*batch)
    continued = metric.clone()
    continued.update(batch[0].flip(0), batch[1])
    entries.append({"metric": metric, "next_batch": (batch[0].flip(0), batch[1]), "value": continued.compute()})

folder = Path(__file__).parent / f"old-metrics-{PICKLE_FORMAT}"
folder.mkdir(exist_ok=True)
torch.save(entries, folder / "metrics.pt")
