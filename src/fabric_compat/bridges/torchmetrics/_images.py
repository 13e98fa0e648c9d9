"""PSNR and SSIM with the values of torchmetrics 0.10.

PSNR took its range from the target if it was given none. SSIM left out the border, where its window does not fit.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import image
from torchmetrics.functional import image as functional

from fabric_compat.bridges.torchmetrics._confusion import reduce_scores, translate_reduction
from fabric_compat.bridges.torchmetrics._inputs import check_batch
from fabric_compat.bridges.torchmetrics._score_metrics import StoringMetric
from fabric_compat.bridges.torchmetrics._subclasses import OldBase


def _check_no_dim(dim: object) -> None:
    if dim is not None:
        raise ValueError(f"PSNR with `dim={dim!r}` cannot take its range from the target. Pass `data_range`.")


def psnr(
    preds: Tensor,
    target: Tensor,
    data_range: float | None = None,
    base: float = 10.0,
    reduction: Literal["elementwise_mean", "sum", "none"] | None = "elementwise_mean",
    dim: int | tuple[int, ...] | None = None,
) -> Tensor:
    if data_range is None:
        _check_no_dim(dim)
        data_range = (target.max() - target.min()).item()
    return functional.peak_signal_noise_ratio(preds, target, data_range, base, reduction, dim)


class PeakSignalNoiseRatio(OldBase, torchmetrics.PeakSignalNoiseRatio):
    _tracks_range = False
    min_target: Tensor
    max_target: Tensor

    def __init__(self, data_range: float | None = None, *args: Any, **kwargs: Any) -> None:
        image.PeakSignalNoiseRatio.__init__(self, 1.0 if data_range is None else data_range, *args, **kwargs)
        self._tracks_range = data_range is None
        if self._tracks_range:
            _check_no_dim(self.dim)
            # Both start at 0, so the range always includes 0.
            self.add_state("min_target", torch.tensor(0.0), "min")
            self.add_state("max_target", torch.tensor(0.0), "max")

    def update(self, preds: Tensor, target: Tensor) -> None:
        super().update(preds, target)
        if self._tracks_range:
            self.min_target = torch.minimum(self.min_target, target.min())
            self.max_target = torch.maximum(self.max_target, target.max())

    def compute(self) -> Tensor:
        if self._tracks_range:
            self.data_range = self.max_target - self.min_target
        return super().compute()


class PSNR(PeakSignalNoiseRatio):
    """The name until 0.7."""


def _build_gaussian(size: int, sigma: float, like: Tensor) -> Tensor:
    weights = (-((torch.arange(size).to(like) - (size - 1) / 2) / sigma).square() / 2).exp()
    return weights / weights.sum()


def _check_images(preds: Tensor, target: Tensor, sizes: Sequence[int], sigmas: Sequence[float]) -> None:
    is_pair = preds.shape == target.shape and preds.dtype == target.dtype and preds.ndim in (4, 5)
    check_batch(is_pair, preds, target, "Pass two batches of images with the same shape and dtype.")
    is_valid = len(sizes) == len(sigmas) == preds.ndim - 2 and min(*sizes, *sigmas) > 0 and all(n % 2 for n in sizes)
    rule = f"Pass an odd `kernel_size` and a positive `sigma` for each image dimension, not {sizes} and {sigmas}."
    check_batch(is_valid, preds, target, rule)


def _map_similarity(
    preds: Tensor, target: Tensor, windows: list[Tensor], data_range: float | None, k1: float, k2: float
) -> tuple[Tensor, Tensor]:
    """Return the similarity and the contrast sensitivity wherever the window, given for each dimension, fits."""
    channels = preds.shape[1]
    window = reduce(lambda product, factor: product[..., None] * factor, windows)
    convolve = torch.nn.functional.conv2d if window.ndim == 2 else torch.nn.functional.conv3d
    x, y, xx, yy, xy = (
        convolve(values, window.expand(channels, 1, *window.shape), groups=channels)
        for values in (preds, target, preds * preds, target * target, preds * target)
    )
    span = torch.maximum(preds.max() - preds.min(), target.max() - target.min()) if data_range is None else data_range
    c1, c2 = (k1 * span) ** 2, (k2 * span) ** 2
    contrast = (2 * (xy - x * y) + c2) / ((xx - x * x) + (yy - y * y) + c2)
    return (2 * x * y + c1) / (x * x + y * y + c1) * contrast, contrast


def ssim(
    preds: Tensor,
    target: Tensor,
    kernel_size: Sequence[int] = (11, 11),
    sigma: Sequence[float] = (1.5, 1.5),
    reduction: str | None = "elementwise_mean",
    data_range: float | None = None,
    k1: float = 0.01,
    k2: float = 0.03,
) -> Tensor:
    """Return the SSIM of 0.7 and earlier, which reduced over pixels and cut the Gaussian at `kernel_size`."""
    _check_images(preds, target, kernel_size, sigma)
    windows = [_build_gaussian(size, width, preds) for size, width in zip(kernel_size, sigma, strict=True)]
    return reduce_scores(_map_similarity(preds, target, windows, data_range, k1, k2)[0], translate_reduction(reduction))


def structural_similarity_index_measure(
    preds: Tensor,
    target: Tensor,
    gaussian_kernel: bool = True,
    sigma: float | Sequence[float] = 1.5,
    kernel_size: int | Sequence[int] = 11,
    reduction: str | None = "elementwise_mean",
    data_range: float | None = None,
    k1: float = 0.01,
    k2: float = 0.03,
    return_full_image: bool = False,
    return_contrast_sensitivity: bool = False,
) -> Any:
    if isinstance(gaussian_kernel, Sequence):
        raise TypeError(f"`gaussian_kernel` is {gaussian_kernel!r}. Pass `kernel_size` and what follows by keyword.")
    sizes = kernel_size if isinstance(kernel_size, Sequence) else [kernel_size] * (preds.ndim - 2)
    sigmas = sigma if isinstance(sigma, Sequence) else [sigma] * (preds.ndim - 2)
    _check_images(preds, target, sizes, sigmas)
    if return_full_image and return_contrast_sensitivity:
        raise ValueError("SSIM has both `return_full_image` and `return_contrast_sensitivity`. Pass only one.")
    if preds.ndim == 5 and (len(set(sigmas)) > 1 or return_contrast_sensitivity):
        raise NotImplementedError(
            "The old SSIM of volumes is not reproduced with unequal `sigma` or with `return_contrast_sensitivity`. "
            "Pass one `sigma` and no such flag, or select release 2 for today's value."
        )
    radii = [int(3.5 * width + 0.5) for width in sigmas]
    if gaussian_kernel:
        windows = [_build_gaussian(2 * radius + 1, width, preds) for radius, width in zip(radii, sigmas, strict=True)]
    else:
        windows = [preds.new_full((size,), 1 / size) for size in sizes]
    similarity, contrast = _map_similarity(preds, target, windows, data_range, k1, k2)
    value = reduce_scores(similarity.flatten(1).mean(1), translate_reduction(reduction))
    if return_full_image:
        padding = [radius for radius in reversed(radii) for _ in range(2)]
        preds, target = (torch.nn.functional.pad(images, padding, "reflect") for images in (preds, target))
        return value, _map_similarity(preds, target, windows, data_range, k1, k2)[0]
    return (value, contrast.flatten(1).mean(1)) if return_contrast_sensitivity else value


class StructuralSimilarityIndexMeasure(OldBase, torchmetrics.StructuralSimilarityIndexMeasure):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        inspect.unwrap(image.StructuralSimilarityIndexMeasure.__init__)(self, *args, **kwargs)

    def update(self, preds: Tensor, target: Tensor) -> None:
        state: Any = self
        window = (self.gaussian_kernel, self.sigma, self.kernel_size)
        extras = (self.return_full_image, self.return_contrast_sensitivity)
        values = structural_similarity_index_measure(
            preds, target, *window, "none", state.data_range, self.k1, self.k2, *extras
        )
        if any(extras):
            values, extra = values
            state.image_return.append(extra)
        state.similarity += [values] if isinstance(state.similarity, list) else values.sum()
        state.total += len(values)


class SSIM(StoringMetric):
    """The class of 0.7 and earlier, which kept all images and took a missing `data_range` from all of them."""

    def __init__(
        self,
        kernel_size: Sequence[int] = (11, 11),
        sigma: Sequence[float] = (1.5, 1.5),
        reduction: str | None = "elementwise_mean",
        data_range: float | None = None,
        k1: float = 0.01,
        k2: float = 0.03,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.kernel_size, self.sigma, self.reduction = kernel_size, sigma, reduction
        self.data_range, self.k1, self.k2 = data_range, k1, k2

    def update(self, preds: Tensor, target: Tensor) -> None:
        _check_images(preds, target, self.kernel_size, self.sigma)
        self._store(preds, target)

    def compute(self) -> Tensor:
        window = (self.kernel_size, self.sigma)
        return ssim(*self._read_stored(), *window, self.reduction, self.data_range, self.k1, self.k2)
