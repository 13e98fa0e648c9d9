"""Masks of type `uint8`, which torch's masking methods took for booleans."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_call

if TYPE_CHECKING:
    from torch import Tensor


def _has_byte_mask(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    mask = args[1] if len(args) > 1 else kwargs.get("mask")
    return getattr(mask, "dtype", None) is sys.modules["torch"].uint8


def convert_mask(today: Callable[..., object], self: object, mask: Tensor, *args: object, **kwargs: object) -> object:
    return today(self, mask.bool(), *args, **kwargs)


for _name in ("masked_fill", "masked_fill_", "masked_scatter", "masked_scatter_", "masked_select"):
    bridge_call(
        f"torch:Tensor.{_name}",
        old=f"tensor.{_name}(uint8_mask)",
        use="`mask.bool()`",
        when=_has_byte_mask,
        checked=False,
    )(convert_mask)
