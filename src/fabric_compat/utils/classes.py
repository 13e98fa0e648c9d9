"""Test classes by name, and make subclasses at run time."""

from __future__ import annotations


def class_key(cls: type) -> str:
    """A class's dotted name, the same in both copies of Lightning that can be installed side by side."""
    module = cls.__module__.replace("pytorch_lightning", "lightning.pytorch", 1)
    return f"{module.replace('lightning_fabric', 'lightning.fabric', 1)}.{cls.__qualname__}"
