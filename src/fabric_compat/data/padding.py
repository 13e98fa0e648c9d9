"""Where a loader's sampler, or its dataset, has repeated samples so that all ranks get equally many."""

from __future__ import annotations

import copyreg
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from fabric_compat.data.datasets import DatasetShard, IterableDatasetShard
from fabric_compat.data.iterations import Batch, Layout, UnknownPadding

_RECORD = "_fabric_compat_record"
_DEPTH = 4


@dataclass(frozen=True)
class _Part:
    """This rank's samples. All but the first `real` are repeats, and no rank has fewer than `real_on_all`."""

    length: int
    real: int
    real_on_all: int

    @property
    def any_padded(self) -> bool:
        return self.real_on_all < self.length


def _dealt(length: int, total: int, index: int, count: int) -> _Part:
    return _Part(length, len(range(index, total, count)), total // count)


@dataclass(frozen=True)
class _Unknown:
    """No padding, or if there is a reason, padding that cannot be found."""

    reason: str | None = None
    padded_length: int | None = None
    last_step = None

    def batch(self, step: int) -> None:
        if self.reason is not None:
            raise UnknownPadding(self.reason)


@dataclass(frozen=True)
class _InOrder:
    """Batches of one size, with the repeats at the end. Counting them is enough, however far workers are ahead."""

    part: _Part
    batch_size: int | None
    drop_last: bool

    @cached_property
    def padded_length(self) -> int | None:
        length = self.part.length - (self.part.length % (self.batch_size or 1) if self.drop_last else 0)
        return length if length > self.part.real_on_all else None

    @property
    def last_step(self) -> int | None:
        return None if self.padded_length is None else -(-self.padded_length // (self.batch_size or 1))

    def batch(self, step: int) -> Batch:
        start = (step - 1) * (self.batch_size or 1)
        size = max(1, min(self.batch_size or 1, self.part.length - start))
        is_padded = self.padded_length is not None and start + size > self.part.real_on_all
        repeats = range(max(0, self.part.real - start), size) if is_padded else ()
        return Batch(self.batch_size and size, tuple(repeats), is_padded, is_dealt=True)


@dataclass(frozen=True)
class _Streamed:
    """Only the last round of a stream can be short, and it has been read by the time its batch is handed over."""

    stream: IterableDatasetShard
    batch_size: int | None
    last_step = None

    @property
    def padded_length(self) -> int | None:
        return self._so_far().padded_length

    def batch(self, step: int) -> Batch:
        return self._so_far().batch(step)

    def _so_far(self) -> _InOrder:
        read, count = self.stream.items_read, self.stream.count
        return _InOrder(_dealt(-(-read // count), read, self.stream.index, count), self.batch_size, drop_last=False)


class _Recorded:
    """Batches in any order, whose indices are noted as they are drawn. A rank cannot know in which step another
    has its repeat, so every batch counts as padded."""

    last_step = None

    def __init__(self, source: Any, length: int, find_repeats: Callable[[], list[int]], is_batched: bool) -> None:
        source.__class__ = _recording_class(source.__class__)
        self._record = vars(source)[_RECORD] = list[Any]()
        self._source, self._find_repeats, self._is_batched = source, find_repeats, is_batched
        self.padded_length = length
        self._found: list[tuple[int, int, int]] = []
        self._searched = 0

    @cached_property
    def _repeats(self) -> Counter[int]:
        return Counter(self._find_repeats())

    def batch(self, step: int) -> Batch:
        if vars(self._source).get(_RECORD) is not self._record or step > len(self._record):
            raise UnknownPadding(f"its loader pads, and the {type(self._source).__name__} is also read elsewhere")
        if step < self._searched:  # A restore has rewound the pass.
            self._found, self._searched = [], 0
        # A weighted sampler may give the repeated index for real as well, so it is left out only as often as repeated.
        for earlier in range(self._searched + 1, step + 1):
            for row, index in enumerate(self._indices(earlier)):
                if index in self._repeats and self._repeats[index] > sum(each[0] == index for each in self._found):
                    self._found.append((index, earlier, row))
        self._searched = step
        rows = tuple(row for _, found, row in self._found if found == step)
        return Batch(len(self._indices(step)) if self._is_batched else None, rows, is_padded=True)

    def _indices(self, step: int) -> list[Any]:
        drawn = self._record[step - 1]
        indices = drawn.tolist() if hasattr(drawn, "tolist") else drawn
        indices = indices if self._is_batched else [indices]
        if not isinstance(indices, (list, tuple)) or not all(isinstance(each, Integral) for each in indices):
            raise UnknownPadding(f"its loader pads, and {type(self._source).__name__} gives other things than indices")
        return list(indices)


@cache
def _recording_class(cls: Any) -> Any:
    def iterate(self: Any) -> Iterator[Any]:
        record = vars(self).get(_RECORD, [])
        record.clear()
        return _noting(cls.__iter__(self), record)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """Copies and pickles are of the plain class."""
        state = {name: value for name, value in vars(self).items() if name != _RECORD}
        return copyreg._reconstructor, (cls, object, None), state  # type: ignore[attr-defined]

    if cls.__module__ == __name__:
        return cls
    return type(cls)(cls.__name__, (cls,), {"__iter__": iterate, "__reduce_ex__": reduce, "__module__": __name__})


def _noting(batches: Iterator[Any], record: list[Any]) -> Iterator[Any]:
    for indices in batches:
        record.append(indices.copy() if isinstance(indices, list) else indices)
        yield indices


def find_padding(loader: Any) -> Layout:
    """For the pass that is about to begin."""
    loader = loader if isinstance(loader, DataLoader) else getattr(loader, "_loader", None)  # torch-xla's wrapper
    if not isinstance(loader, DataLoader):
        return _Unknown()
    source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = _distributed_sampler(source)
    parts = [each for each in _datasets(loader.dataset) if isinstance(each, (DatasetShard, IterableDatasetShard))]
    if parts and parts[0] is loader.dataset and sampler is None:
        return (
            _by_stream(loader, parts[0]) if isinstance(parts[0], IterableDatasetShard) else _by_dataset(loader, source)
        )
    if any(isinstance(each, IterableDatasetShard) or each.any_padded for each in parts):
        return _Unknown("a padded part from `distribute_dataset` is inside another dataset, or is split again", 0)
    return _Unknown() if sampler is None else _by_sampler(loader, source, sampler)


def _by_stream(loader: DataLoader[Any], stream: IterableDatasetShard) -> Layout:
    if loader.num_workers:
        return _Unknown("a stream from `distribute_dataset` may pad, which is seen only with `num_workers=0`", 0)
    stream.items_read = 0
    return _Streamed(stream, loader.batch_size)


def _by_sampler(loader: DataLoader[Any], source: Any, sampler: Any) -> Layout:
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__ and not _wraps(sampler):
        if not _may_pad(sampler):
            return _Unknown()
        why = "has its own `__iter__` and may pad (if it does not, set its `total_size` to the dataset's length)"
        return _Unknown(f"{type(sampler).__name__} {why}", getattr(sampler, "num_samples", 0))
    total = min(len(sampler.dataset), sampler.total_size)
    part = _dealt(sampler.num_samples, total, sampler.rank, sampler.num_replicas)
    is_direct = _unbatched(loader, source) is sampler
    if part.any_padded and not is_direct and loader.batch_sampler is None:
        return _Unknown(f"{type(source).__name__} stands between the loader and a sampler that pads", part.length)
    return _layout(loader, source, part, is_direct, lambda: _repeated_indices(sampler, part.real))


def _by_dataset(loader: Any, source: Any) -> Layout:
    length, dataset = len(loader.dataset), loader.dataset
    part = _Part(length, length - dataset.padded_samples, length - 1 if dataset.any_padded else length)
    inner = _unbatched(loader, source)
    is_direct = type(inner) is SequentialSampler and len(inner) == length
    return _layout(loader, source, part, is_direct, lambda: list(range(part.real, length)))


def _layout(loader: Any, source: Any, part: _Part, is_direct: bool, repeats: Callable[[], list[int]]) -> Layout:
    if loader.num_workers and not loader.in_order:
        return _Unknown("its loader pads, and has `in_order=False`", part.length) if part.any_padded else _Unknown()
    if is_direct:
        return _InOrder(part, source.batch_size, source.drop_last) if _is_plain(source) else _InOrder(part, None, False)
    if not part.any_padded:
        return _Unknown()
    with suppress(TypeError):  # A built-in type, or a class with slots.
        return _Recorded(source, part.length, repeats, loader.batch_sampler is not None or _is_plain(source))
    return _Unknown(f"its loader pads, and takes its indices from a {type(source).__name__}", part.length)


def _unbatched(loader: DataLoader[Any], source: Any) -> Any:
    """The sampler whose order the batches keep, if that is known."""
    return source.sampler if _is_plain(source) else source if loader.batch_sampler is None else None


def _is_plain(source: object) -> bool:
    own = type(source).__base__ if type(source).__module__ == __name__ else type(source)
    return getattr(own, "__iter__", None) is BatchSampler.__iter__


def _may_pad(sampler: Any) -> bool:
    """From what all ranks have in common."""
    with suppress(AttributeError, TypeError):
        return bool(sampler.total_size > len(sampler.dataset))
    return True


def _repeated_indices(sampler: Any, real: int) -> list[int]:
    """The order follows from the seed and the epoch, so asking again changes nothing."""
    positions = list(DistributedSampler.__iter__(sampler))[real:]
    return [int(sampler.dataset[each]) for each in positions] if _wraps(sampler) else positions


def _wraps(sampler: object) -> bool:
    """By name, because Lightning is installed twice."""
    iterate = getattr(type(sampler), "__iter__", None)
    name = f"{getattr(iterate, '__module__', '')}.{getattr(iterate, '__qualname__', '')}"
    return name.endswith("fabric.utilities.distributed.DistributedSamplerWrapper.__iter__")


def _distributed_sampler(source: object, depth: int = _DEPTH) -> Any:
    """Programs often copy torch's class instead of subclassing it, and then keep its attributes."""
    fields = getattr(source, "__dict__", {})
    if isinstance(source, DistributedSampler) or ("num_replicas" in fields and "total_size" in fields):
        return source
    held = fields.values() if depth else ()
    inner = (_distributed_sampler(each, depth - 1) for each in held if hasattr(type(each), "__iter__"))
    return next((each for each in inner if each is not None), None)


def _datasets(dataset: object, depth: int = _DEPTH) -> Iterator[Any]:
    """It, and those inside a `Subset`, a `ConcatDataset` or the like."""
    yield dataset
    held = getattr(dataset, "__dict__", {}) if depth else {}
    several = held.get("datasets")
    for each in (held.get("dataset"), *(several if isinstance(several, (list, tuple)) else ())):
        yield from _datasets(each, depth - 1) if each is not None else ()
