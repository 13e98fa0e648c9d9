"""Base classes by which a layer recognizes the objects of a layer that it cannot import, or only slowly."""

from __future__ import annotations


class MakesStrategy:
    """An object that `Lite` accepts as its `strategy`, and turns into one. Distributions are such objects."""

    def as_strategy(self) -> object:
        raise NotImplementedError


class NeedsProcessCount:
    """A strategy that may need a certain number of processes, which then serves as the default of `devices`."""

    @property
    def required_processes(self) -> int | None:
        raise NotImplementedError


class AdoptsInstances:
    """A subclass of ours whose constructor does more than Fabric's.

    When a program has built Fabric's class, `strategies.registry` changes the class of the object and calls `adopt`.
    """

    def adopt(self) -> None:
        raise NotImplementedError
