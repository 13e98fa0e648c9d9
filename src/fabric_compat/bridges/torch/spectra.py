"""Short-time Fourier transforms with spectra as real tensors, whose last dimension holds the two parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_call

if TYPE_CHECKING:
    from torch import Tensor


def _omits_return_complex(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    if len(args) > 9 or kwargs.get("return_complex") is not None:
        return False
    return not any(getattr(getattr(value, "dtype", None), "is_complex", False) for value in (*args, *kwargs.values()))


@bridge_call(
    "torch.functional:stft",
    old="torch.stft without return_complex",
    use="`torch.view_as_real(torch.stft(..., return_complex=True))`",
    when=_omits_return_complex,
    rewrite="{torch:view_as_real}({torch:stft}({arguments}, return_complex=True))",
)
def return_real_spectrum(today: Callable[..., Tensor], *args: object, **kwargs: object) -> object:
    import torch

    return torch.view_as_real(today(*args, **{**kwargs, "return_complex": True}))


def _takes_real_spectrum(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    spectrum = args[0] if args else kwargs.get("input")
    return getattr(getattr(spectrum, "dtype", None), "is_floating_point", False) is True


@bridge_call(
    "torch:istft",
    old="torch.istft of a real tensor",
    use="`torch.istft(torch.view_as_complex(spectrum), ...)`",
    when=_takes_real_spectrum,
    checked=False,
)
def accept_real_spectrum(today: Callable[..., object], input: Tensor, *args: object, **kwargs: object) -> object:
    import torch

    return today(torch.complex(*input.unbind(-1)), *args, **kwargs)
