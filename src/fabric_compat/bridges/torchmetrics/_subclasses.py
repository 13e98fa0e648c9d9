"""Give a program's subclass of today's metric the old metric as its base, also in a process that unpickles it."""

from __future__ import annotations

import torch
from torchmetrics import Metric

from fabric_compat.utils.types import StateDict

# The version of a pickled old metric, whose file names the classes of this folder and their attributes.
PICKLE_FORMAT = 1
# The new bases of each subclass that has been changed.
_NEW_BASES: dict[type, tuple[type, ...]] = {}


def choose_class(cls: type, old: type, *today: type) -> type:
    """Return the class for an old call of `cls`, which is one of today's classes or a subclass of one.

    A subclass gets the old metric as its base, so that its `super().__init__`, `update` and `compute` are the old ones.
    """
    if cls in today:
        return old
    for subclass in cls.__mro__:
        if not subclass.__module__.startswith(("torchmetrics.", f"{__package__}.")):
            _set_bases(subclass, tuple(old if base in today else base for base in subclass.__bases__))
    return cls


def _set_bases(subclass: type, bases: tuple[type, ...]) -> None:
    if subclass.__bases__ != bases:
        subclass.__bases__ = _NEW_BASES[subclass] = bases


class _PickledBases(torch.nn.Module):
    """Sets the bases of classes when it is unpickled. It is a module so that `Lite.load` admits it."""

    def __init__(self, bases: dict[type, tuple[type, ...]]) -> None:
        super().__init__()
        self.bases = bases

    def __setstate__(self, state: StateDict) -> None:
        for subclass, bases in state["bases"].items():
            _set_bases(subclass, bases)


class OldBase(Metric):
    """The base of every old metric that `choose_class` can put below a subclass."""

    def __getstate__(self) -> dict[str, object]:
        bases = {cls: _NEW_BASES[cls] for cls in type(self).__mro__ if cls in _NEW_BASES}
        state = super().__getstate__() | {"_pickle_format": PICKLE_FORMAT}
        return state | ({"_pickled_bases": _PickledBases(bases)} if bases else {})

    def __setstate__(self, state: StateDict) -> None:
        state = {name: value for name, value in state.items() if name != "_pickled_bases"}
        if (version := state.pop("_pickle_format", PICKLE_FORMAT)) > PICKLE_FORMAT:
            raise ValueError(f"This metric was pickled in format {version}. Upgrade fabric-compat to open it.")
        super().__setstate__(state)
