"""The old arguments and results of torchvision's transforms and of `make_grid`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from fabric_compat.bridges.table import bridge_call, bridge_result, has_keyword, import_target
from fabric_compat.utils.types import Kwargs

_CLASSES, _FUNCTIONS = "torchvision.transforms.transforms", "torchvision.transforms.functional"
_NEW_KEYWORDS = {"resample": "interpolation", "fillcolor": "fill", "range": "value_range"}


def rename_keyword(old: str, today: Callable[..., object], *args: object, **kwargs: object) -> object:
    value = kwargs.pop(old)
    return today(*args, **(kwargs if value is None else {**kwargs, _NEW_KEYWORDS[old]: value}))


for _target, _keywords in {
    f"{_CLASSES}:RandomAffine.__init__": ("resample", "fillcolor"),
    f"{_CLASSES}:RandomRotation.__init__": ("resample",),
    f"{_FUNCTIONS}:affine": ("resample", "fillcolor"),
    f"{_FUNCTIONS}:rotate": ("resample",),
    "torchvision.utils:make_grid": ("range",),
    "torchvision.utils:save_image": ("range",),
}.items():
    for _old in _keywords:
        bridge_call(
            _target,
            old=f"{_target.partition(':')[2].removesuffix('.__init__')}({_old}=...)",
            use=f"`{_NEW_KEYWORDS[_old]}=`",
            when=has_keyword(_old),
            rewrite={_old: _NEW_KEYWORDS[_old]},
        )(partial(rename_keyword, _old))


def _omits_antialias(position: int, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return len(args) <= position and "antialias" not in kwargs


def pass_old_antialias(today: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Pass the old default, under which Pillow images are antialiased and tensors are not."""
    return today(*args, **kwargs, antialias=None)


# These four stay quiet, because nothing changes for Pillow images. The warning comes when a tensor is resized.
_ANTIALIAS: Kwargs = {"old": "resizing a tensor without antialias=", "use": "`antialias=False`"}
for _target, _position in {
    f"{_CLASSES}:Resize.__init__": 4,
    f"{_CLASSES}:RandomResizedCrop.__init__": 5,
    f"{_FUNCTIONS}:resize": 4,
    f"{_FUNCTIONS}:resized_crop": 7,
}.items():
    _when = partial(_omits_antialias, _position)
    bridge_result(_target, when=_when, checked=False, quiet=True, **_ANTIALIAS)(pass_old_antialias)


def _interpolates_with_old_default(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return kwargs.get("antialias", True) is None and kwargs.get("interpolation") in ("bilinear", "bicubic")


@bridge_result(
    "torchvision.transforms._functional_tensor:resize",
    when=_interpolates_with_old_default,
    checked=False,
    through=("",),
    **_ANTIALIAS,
)
def resize_tensor(today: Callable[..., object], *args: object, **kwargs: object) -> object:
    return today(*args, **kwargs)


@cache
def divides_by_width() -> bool:
    """Return whether the installed `ElasticTransform` divides the horizontal displacement by the image's width."""
    import inspect

    import torch

    get_params = inspect.unwrap(import_target(f"{_CLASSES}:ElasticTransform.get_params"))
    with torch.random.fork_rng(devices=[]):
        return bool(get_params([1.0, 1.0], [0.0, 0.0], [1, 100])[..., 0].abs().max() < 0.02)


def _displaces_differently(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    size = args[2] if len(args) > 2 else kwargs.get("size")
    return isinstance(size, (list, tuple)) and len(size) == 2 and size[0] != size[1] and divides_by_width()


@bridge_result(
    f"{_CLASSES}:ElasticTransform.get_params",
    old="ElasticTransform of an image that is not square",
    use="`alpha=[alpha * width / height, alpha * height / width]`",
    when=_displaces_differently,
    checked=False,
    through=("torch.", "torchvision."),
)
def swap_displacement_scales(
    today: Callable[..., object], alpha: list[float], sigma: object, size: list[float]
) -> object:
    """Divide the horizontal displacement by the height and the vertical one by the width, as torchvision 0.14 did."""
    height, width = size
    return today([alpha[0] * width / height, alpha[1] * height / width], sigma, size)
