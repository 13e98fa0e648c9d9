"""Names and arguments that torchmetrics 0.6 had and 0.10 no longer had."""

from importlib import import_module

import torch
import torchmetrics as tm
from recording import case, main
from torchmetrics import functional
from torchmetrics_inputs import describe, draw, feed, make_batch

SCORES = make_batch("scores", 1), make_batch("scores", 2)
PIXELS = make_batch("pixels", 1), make_batch("pixels", 2)
VECTORS = [(draw(seed, 8), draw(seed + 5, 8)) for seed in (1, 2)]
IMAGES = [(draw(seed, 1, 2, 12, 12) * seed, draw(seed, 1, 2, 12, 12) + draw(9, 1, 2, 12, 12) / 4) for seed in (1, 2)]
TEXT = ["the cat sat", "on a mat"], ["the cat sat down", "on the mat"]


class Total(tm.Metric):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_state("total", torch.tensor(0.0), "sum")

    def update(self, preds, target):
        self.total = self.total + (preds - target).sum()

    def compute(self):
        return self.total


class Features(torch.nn.Module):
    def forward(self, images):
        return images.flatten(1)[:, :3].float()


def find(name, *modules):
    """Return a name from the root and from these modules. All must be the same object."""
    found = {getattr(import_module(f"torchmetrics{module}"), name) for module in ("", *modules)}
    (only,) = found
    return only


@case
def renamed_classes():
    collections = [
        (SCORES, [find("F1", ".classification", ".classification.f_beta")(3, average="macro")]),
        (SCORES, [find("FBeta", ".classification")(3, 2.0, average="macro"), find("Hinge", ".classification")()]),
        (PIXELS, [find("IoU", ".classification", ".classification.iou")(3, 0, reduction="none"), tm.Accuracy()]),
        (SCORES, [find("MatthewsCorrcoef", ".classification")(3)]),
        (VECTORS, [find("PearsonCorrcoef", ".regression")(), find("SpearmanCorrcoef", ".regression")()]),
        (VECTORS, [find(name, ".audio")() for name in ("SNR", "SI_SDR", "SI_SNR")]),
        (IMAGES, [find("PSNR", ".image", ".image.psnr")(), find("SSIM", ".image", ".image.ssim")()]),
        ([TEXT], [find("WER", ".text")()]),
    ]
    return [feed(tm.MetricCollection(metrics), *batches) for batches, metrics in collections]


@case
def area():
    cls = find("AUC", ".classification", ".classification.auc")
    x, y = torch.tensor([0.0, 3.0, 1.0, 2.0]), draw(1, 4)
    return feed(cls(reorder=True), (x, y), (x + 4, y)), describe(functional.auc(x, y, reorder=True))


@case
def renamed_functions():
    return describe(
        [
            [
                module.f1(*SCORES[0], average="macro", num_classes=3)
                for module in (functional, functional.classification)
            ],
            [module.fbeta(*SCORES[0], 0.5) for module in (functional, functional.classification)],
            functional.iou(*make_batch("labels", 1)),
            functional.iou(*PIXELS[0], 0, 1.0, num_classes=3, reduction="sum"),
            functional.hinge(*SCORES[0]),
            functional.dice_score(*make_batch("absent", 1), no_fg_score=0.5, reduction="none"),
            functional.psnr(*IMAGES[0]),
            functional.psnr(*IMAGES[0], 1.0, dim=(2, 3), reduction="none"),
            functional.ssim(*IMAGES[0], reduction="none"),
            functional.ssim(*IMAGES[0], (5, 5), data_range=1.0),
            [function(*VECTORS[0]) for function in (functional.snr, functional.si_sdr, functional.si_snr)],
            functional.wer(*TEXT),
            functional.pairwise_manhatten_distance(draw(1, 2, 3), draw(2, 2, 3)),
        ]
    )


@case
def generative_metrics():
    real, fake = draw(1, 12, 3, 2, 2), draw(2, 12, 3, 2, 2) * 2
    kid = find("KID", ".image", ".image.kid")(Features(), subsets=1, subset_size=12)
    score = find("IS", ".image", ".image.inception")(Features(), splits=1)
    steps = [kid(real, real=True), kid(fake, real=False), score(fake)]
    # The other two need SciPy or pretrained weights.
    names = [find("FID", ".image", ".image.fid").__name__, find("LPIPS", ".image", ".image.lpip_similarity").__name__]
    return steps, describe([kid.compute()[0], score.compute()[0]]), names


@case
def moved_modules():
    from torchmetrics.classification import KLDivergence
    from torchmetrics.classification.avg_precision import AveragePrecision
    from torchmetrics.classification.hamming_distance import HammingDistance
    from torchmetrics.regression.mean_absolute_error import MeanAbsoluteError
    from torchmetrics.regression.mean_squared_error import MeanSquaredError
    from torchmetrics.retrieval.retrieval_metric import RetrievalMetric

    classes = (KLDivergence, AveragePrecision, HammingDistance, MeanAbsoluteError, MeanSquaredError)
    return [cls is getattr(tm, cls.__name__) for cls in classes], issubclass(tm.RetrievalMAP, RetrievalMetric)


@case
def compute_on_step():
    metrics = [
        Total(compute_on_step=False),
        Total(False, True),
        Total(True),
        tm.MeanSquaredError(compute_on_step=False),
    ]
    flags = [[metric.compute_on_step, metric.dist_sync_on_step] for metric in metrics]
    accuracy = tm.Accuracy(compute_on_step=False).clone()
    return flags, [feed(metric, *VECTORS) for metric in metrics], feed(accuracy, *SCORES)


main()
