"""Look into the samplers of a loader: what they hold, and which of them are torch's and Fabric's own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fabric_compat.data.samplers import is_sampler_wrapper
from fabric_compat.utils.rng import GENERATOR_TYPES
from fabric_compat.utils.types import StateDict

_STOCK = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler, DistributedSampler)
_MAX_DEPTH = 8


def iterates_as(sampler: object, cls: type[Iterable[object]]) -> bool:
    return getattr(type(sampler), "__iter__", None) is cls.__iter__


def get_index_source(loader: DataLoader[object]) -> Iterable[object]:
    """Return what the loader asks for the indices of a batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def remove_batching(source: Iterable[object]) -> Iterable[object]:
    return source.sampler if isinstance(source, BatchSampler) and iterates_as(source, BatchSampler) else source


def draws_only_at_start(source: Iterable[object]) -> bool:
    """Return whether the sampler is known to use the global generators only for its first batch."""
    sampler = remove_batching(source)
    return is_sampler_wrapper(sampler) or any(iterates_as(sampler, cls) for cls in (*_STOCK, list, tuple, range))


def find_generators(holder: object) -> StateDict:
    fields = getattr(holder, "__dict__", {})
    return {name: value for name, value in fields.items() if isinstance(value, GENERATOR_TYPES)}


class Indices:
    """The sampler that torch sees. torch may ask it for an iterator twice, and then uses the second."""

    def __init__(self, source: Callable[[], Iterator[object]]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[object]:
        return self.source()


class LoaderSettings:
    """What a checkpoint holds of a loader apart from its position."""

    loader: DataLoader[object]

    @property
    def sampler(self) -> Iterable[object]:
        return get_index_source(self.loader)

    def _list_samplers(self) -> list[Any]:
        """Return the nested samplers, outermost first.

        Their depth is a key in checkpoints, so the order must not change.
        """
        found: list[object] = [self.sampler]
        while len(found) < _MAX_DEPTH:
            holder = getattr(found[-1], "dataset", None) if not hasattr(found[-1], "sampler") else found[-1]
            if (inner := getattr(holder, "sampler" if holder is found[-1] else "_sampler", None)) is None:
                break
            found.append(inner)
        return found

    def find_own_generators(self) -> StateDict:
        holders = enumerate([self.loader, *self._list_samplers()])
        return {
            f"{depth}.{name}": value for depth, holder in holders for name, value in find_generators(holder).items()
        }

    def epochs(self) -> list[int | None]:
        return [
            epoch if isinstance(epoch := getattr(sampler, "epoch", None), int) else None
            for sampler in self._list_samplers()
        ]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, now, epoch in zip(self._list_samplers(), self.epochs(), epochs, strict=False):
            if None not in (now, epoch) and now != epoch:
                sampler.epoch = epoch

    def layout(self) -> StateDict:
        """Return the settings that must be unchanged for a saved position to be valid."""
        loader = self.loader
        samples = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        return {"batch_size": loader.batch_size, "num_workers": loader.num_workers, "len(dataset)": samples}
