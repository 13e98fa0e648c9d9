"""Short forms for the tests of the translation."""

from importlib import import_module

import lightning.fabric as fabric
import pytest
import torch

from fabric_compat.translate import (
    translate,
)

OLD = ["1.5", "1.6", "1.7", "1.8", "1.9"]
CPU = torch.device("cpu")
trainer_copies = pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
fabric_copies = pytest.mark.parametrize("package", ["lightning_fabric", "lightning.fabric"])


def call(*args, **kwargs):
    return str(translate(*args, **kwargs).arguments)


def codes(*args, **kwargs):
    """The codes of the notes that become warnings."""
    return [note.code for note in translate(*args, **kwargs).notes if note.warns]


def built(*args, **kwargs):
    return fabric.Fabric(**translate(*args, **kwargs).arguments.build())


def part(package, name):
    return import_module(f"{package}.{name}")
