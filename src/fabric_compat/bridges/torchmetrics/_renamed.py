"""Metric classes under their names of torchmetrics 0.7 and earlier.

They are subclasses and not aliases, because a `MetricCollection` names each result after the class.
"""

from __future__ import annotations

from torchmetrics import Metric, audio, regression, text
from torchmetrics.image import fid, inception, kid, lpip


class PearsonCorrcoef(regression.PearsonCorrCoef):
    pass


class SpearmanCorrcoef(regression.SpearmanCorrCoef):
    pass


class SNR(audio.SignalNoiseRatio):
    pass


class SI_SDR(audio.ScaleInvariantSignalDistortionRatio):
    pass


class SI_SNR(audio.ScaleInvariantSignalNoiseRatio):
    pass


class WER(text.WordErrorRate):
    pass


class LPIPS(lpip.LearnedPerceptualImagePatchSimilarity):
    pass


class _WithoutStepValue(Metric):
    """One batch is too little for these metrics, so they had `compute_on_step=False` as their default."""

    def __init__(self, *args: object, compute_on_step: bool = False, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.compute_on_step = compute_on_step

    def forward(self, *args: object, **kwargs: object) -> object:
        return (super().forward if self.compute_on_step else self.update)(*args, **kwargs)


class FID(_WithoutStepValue, fid.FrechetInceptionDistance):
    pass


class IS(_WithoutStepValue, inception.InceptionScore):
    pass


class KID(_WithoutStepValue, kid.KernelInceptionDistance):
    pass
