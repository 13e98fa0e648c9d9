"""The private precision object that old programs use, with the attributes that it had in their release."""

from __future__ import annotations

from typing import Any

import torch
from lightning.fabric.plugins import Precision

from fabric_compat.config.releases import Release

_OLD_SPELLINGS = {"32-true": "32", "64-true": "64", "16-mixed": "16", "bf16-mixed": "bf16"}


class PrecisionView:
    """The Fabric precision in use, with `precision` in the release's spelling."""

    _real: Precision
    _instead: dict[str, object]

    def __init__(self, precision: Precision, release: Release, *, lost_its_scaler: bool) -> None:
        text = _OLD_SPELLINGS.get(precision.precision, precision.precision)
        instead: dict[str, object] = {}
        instead["precision"] = int(text) if release.precision_spelling == "number" and text.isdigit() else text
        if lost_its_scaler:
            instead["scaler"] = torch.amp.GradScaler("cpu", enabled=False)
        vars(self).update(_real=precision, _instead=instead)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> object:
        return self._instead[name] if name in self._instead else getattr(self._real, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._instead.pop(name, None)
        setattr(self._real, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._real), *self._instead})

    def __repr__(self) -> str:
        return repr(self._real)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _view, (self._real, self._instead)


def _view(precision: Precision, instead: dict[str, object]) -> PrecisionView:
    view = object.__new__(PrecisionView)
    vars(view).update(_real=precision, _instead=instead)
    return view


def unwrap_precision(precision: Any) -> Precision:
    real: Precision = precision._real if type(precision) is PrecisionView else precision
    return real
