"""Turning recipes into Fabric objects: the only part of the translation that imports torch."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from fabric_compat.engines._copies import adopt
from fabric_compat.engines._extras import require_engine_for
from fabric_compat.translate._recipe import STRATEGY_ATTRIBUTES, Recipe


def build(value: object) -> Any:
    if isinstance(value, tuple):
        return [build(item) for item in value]
    if not isinstance(value, Recipe):
        return adopt(value)
    parts = ("accelerator", "precision", "cluster_environment", "checkpoint_io")
    arguments = {name: build(item) if name in parts else item for name, item in value.arguments.items()}
    if value.source is None:
        require_engine_for(value.name)
        cls = getattr(import_module(f"lightning.fabric.{value.package}"), value.name)
        return cls(**{name: item for name, item in arguments.items() if item is not None})
    adopted = adopt(value.source)
    vars(adopted).update({STRATEGY_ATTRIBUTES[name]: item for name, item in arguments.items()})
    return adopted
