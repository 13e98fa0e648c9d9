"""Run programs written for `LightningLite` on Lightning Fabric 2."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabric_compat.diagnostics.warning import LiteDeprecationWarning
    from fabric_compat.lite import Lite
    from fabric_compat.lite import Lite as LightningLite
    from fabric_compat.runner import install

__all__ = ["LightningLite", "Lite", "LiteDeprecationWarning", "install"]

# Loaded on first use, because importing torch takes seconds and most commands never need it.
_HOMES = {
    "Lite": ("fabric_compat.lite", "Lite"),
    "LightningLite": ("fabric_compat.lite", "Lite"),
    "LiteDeprecationWarning": ("fabric_compat.diagnostics.warning", "LiteDeprecationWarning"),
    "install": ("fabric_compat.runner", "install"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, attribute = _HOMES[name]
        return getattr(import_module(module), attribute)
