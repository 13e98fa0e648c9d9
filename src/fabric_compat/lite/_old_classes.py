"""`Lite` under its old import paths. Constructing one of these warns."""

from __future__ import annotations

from typing import Any

from fabric_compat.lite._lite import Lite

_ORDER_OF_1_9 = ("accelerator", "strategy", "devices", "num_nodes", "precision", "plugins", "callbacks", "loggers")


class Fabric(Lite):
    """The `Fabric` of 1.9, whose seventh and eighth arguments were `callbacks` and `loggers`."""

    _old_path = "lightning_fabric.Fabric of 1.9"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(_ORDER_OF_1_9):
            raise TypeError(f"Fabric() takes up to 8 positional arguments, not {len(args)}.")
        super().__init__(**dict(zip(_ORDER_OF_1_9, args, strict=False)), **kwargs)


class StandaloneLite(Lite):
    _old_path = "lightning_lite.LightningLite"


class LightningLite(StandaloneLite):
    _old_path = "pytorch_lightning.lite.LightningLite"


StandaloneLite.__name__ = LightningLite.__name__
Fabric.register(LightningLite)
