"""In 1.5 and 1.6, the arguments of a `DataLoader` subclass that was constructed inside `run` became its attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps

from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import DataLoader

from fabric_compat.utils import patches


def store_loader_arguments() -> None:
    """Patch every subclass of `DataLoader`. The caller undoes this through `patches.LOADER_ARGUMENTS`."""
    for cls, init in [(cls, inspect.getattr_static(cls, "__init__")) for cls in get_all_subclasses(DataLoader)]:
        patches.LOADER_ARGUMENTS.set_attribute(cls, "__init__", _store_arguments_of(init))


def _store_arguments_of(init: Callable[..., None]) -> Callable[..., None]:
    names = list(inspect.signature(init).parameters.values())[1:]
    positional = [parameter.name for parameter in names if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]

    @wraps(init)
    def store_and_init(self: object, /, *args: object, **kwargs: object) -> None:
        # Straight into the dictionary, or Lightning would repeat each assignment on the loader that it rebuilds.
        vars(self).update(zip(positional, args, strict=False), **kwargs)
        init(self, *args, **kwargs)

    return store_and_init
