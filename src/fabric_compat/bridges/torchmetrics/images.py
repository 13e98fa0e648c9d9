"""Bridge the image metrics whose defaults or values have changed."""

from __future__ import annotations

from collections.abc import Callable

from fabric_compat.bridges.table import Predicate, bridge_call, bridge_difference, bridge_result, import_target

# Each metric is also in `_deprecated`, as the version that `torchmetrics` and `torchmetrics.functional` export.
_CLASSES, _FUNCTIONS = "torchmetrics.image", "torchmetrics.functional.image"
_PSNR, _SSIM = "PeakSignalNoiseRatio", "StructuralSimilarityIndexMeasure"
_USE_RANGE = "`data_range=...`, such as `1.0` for images in [0, 1]"
_USE_BORDER = "the same call if today's value will do, which includes the border of the image"


def _lacks_range(position: int) -> Predicate:
    return lambda args, kwargs: (args[position] if len(args) > position else kwargs.get("data_range")) is None


def _has_no_clamping_range(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether SSIM's `data_range` is an old one. Only today's can be a pair of bounds."""
    return not isinstance(kwargs.get("data_range"), tuple)


def _initialize_as_old(name: str) -> Callable[..., None]:
    def initialize(today: Callable[..., None], self: object, /, *args: object, **kwargs: object) -> None:
        from fabric_compat.bridges.torchmetrics._subclasses import choose_class

        old = import_target(f"{__package__}._images:{name}")
        classes = (import_target(f"torchmetrics:{name}"), import_target(f"{_CLASSES}:{name}"))
        self.__class__ = choose_class(type(self), old, *classes)
        old.__init__(self, *args, **kwargs)

    return initialize


def _call_old(name: str) -> Callable[..., object]:
    return lambda today, /, *args, **kwargs: import_target(f"{__package__}._images:{name}")(*args, **kwargs)


# In the short spellings, a missing range is 3.0 today.
bridge_result(
    f"{_CLASSES}._deprecated:_{_PSNR}.__init__",
    old=f"torchmetrics.{_PSNR}() without data_range",
    use=_USE_RANGE,
    when=_lacks_range(1),
)(_initialize_as_old(_PSNR))
bridge_result(
    f"{_FUNCTIONS}._deprecated:_peak_signal_noise_ratio",
    old="torchmetrics.functional.peak_signal_noise_ratio() without data_range",
    use=_USE_RANGE,
    when=_lacks_range(2),
)(_call_old("psnr"))
bridge_call(
    f"{_CLASSES}.psnr:{_PSNR}.__init__",
    old=f"{_CLASSES}.{_PSNR}() without data_range",
    use=_USE_RANGE,
    when=_lacks_range(1),
)(_initialize_as_old(_PSNR))
bridge_call(
    f"{_FUNCTIONS}.psnr:peak_signal_noise_ratio",
    old=f"{_FUNCTIONS}.peak_signal_noise_ratio() without data_range",
    use=_USE_RANGE,
    when=_lacks_range(2),
)(_call_old("psnr"))

_FUNCTION = "structural_similarity_index_measure"
for _target, _old, _bridge in (
    (f"{_CLASSES}._deprecated:_{_SSIM}.__init__", f"torchmetrics.{_SSIM}", _initialize_as_old(_SSIM)),
    (f"{_CLASSES}.ssim:{_SSIM}.__init__", f"{_CLASSES}.{_SSIM}", _initialize_as_old(_SSIM)),
    (f"{_FUNCTIONS}._deprecated:_{_FUNCTION}", f"torchmetrics.functional.{_FUNCTION}", _call_old(_FUNCTION)),
    (f"{_FUNCTIONS}.ssim:{_FUNCTION}", f"{_FUNCTIONS}.{_FUNCTION}", _call_old(_FUNCTION)),
):
    bridge_result(_target, old=_old, use=_USE_BORDER, when=_has_no_clamping_range)(_bridge)

for _target in (f"{_CLASSES}.ssim:MultiScale{_SSIM}.__init__", f"{_FUNCTIONS}.ssim:multiscale_{_FUNCTION}"):
    bridge_difference(_target, use="torchmetrics 0.10 for the value without the border of the image")
for _target in (
    f"{_CLASSES}.ergas:ErrorRelativeGlobalDimensionlessSynthesis.__init__",
    f"{_FUNCTIONS}.ergas:error_relative_global_dimensionless_synthesis",
):
    bridge_difference(_target, use="the inverse of the old `ratio`, so `ratio=0.25` for the old default")
