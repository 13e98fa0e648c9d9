"""Turn Lite's old arguments into Fabric's. Nothing here imports torch until an object is built."""

from fabric_compat.translate._api import (
    register_precision,
    register_strategy,
    translate,
    translate_precision,
    translate_strategy,
)

__all__ = ["register_precision", "register_strategy", "translate", "translate_precision", "translate_strategy"]
