"""Find the samples that a loader's sampler or dataset has repeated so that all ranks get equally many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from numbers import Integral
from typing import Any, cast

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from fabric_compat.data.datasets import DatasetShard, IterableDatasetShard
from fabric_compat.data.iterations import Batch, Layout, UnknownPadding
from fabric_compat.data.samplers import count_per_rank, is_sampler_wrapper
from fabric_compat.utils.classes import Reduction, make_subclass, reduce_as

_RECORD = "_fabric_compat_record"
_DEPTH = 4


@dataclass(frozen=True)
class _Shard:
    """This rank's samples. All but the first `real` are repeats, and no rank has fewer than `real_on_all`."""

    length: int
    real: int
    real_on_all: int

    @property
    def any_padded(self) -> bool:
        return self.real_on_all < self.length


def _shard_round_robin(length: int, total: int, index: int, count: int) -> _Shard:
    return _Shard(length, len(range(index, total, count)), total // count)


@dataclass(frozen=True)
class _Unknown:
    """The layout of a loader without padding or, if `reason` is set, with padding that cannot be located."""

    reason: str | None = None
    padded_length: int | None = None
    last_step = None

    def batch(self, step: int) -> None:
        if self.reason is not None:
            raise UnknownPadding(self.reason)


@dataclass(frozen=True)
class _InOrder:
    """Equally large batches with the repeats at the end. The step number locates them, even if workers read ahead."""

    shard: _Shard
    batch_size: int | None
    drop_last: bool
    # The distributed sampler that has dealt out the samples, if one has.
    sampler: DistributedSampler[object] | None = None

    @cached_property
    def padded_length(self) -> int | None:
        length = self.shard.length - (self.shard.length % (self.batch_size or 1) if self.drop_last else 0)
        return length if length > self.shard.real_on_all else None

    @property
    def last_step(self) -> int | None:
        return None if self.padded_length is None else -(-self.padded_length // (self.batch_size or 1))

    def skip_samples(self, skipped: int) -> _InOrder:
        """Return the layout of an iteration that goes on after `skipped` samples of the order of all ranks."""
        if (sampler := self.sampler) is None:
            return self
        rest, count = max(len(cast("Sized", sampler.dataset)) - skipped, 0), sampler.num_replicas
        length = count_per_rank(rest, count, drops_rest=sampler.drop_last)
        return replace(self, shard=_shard_round_robin(length, min(rest, length * count), sampler.rank, count))

    def batch(self, step: int) -> Batch:
        start = (step - 1) * (self.batch_size or 1)
        size = max(1, min(self.batch_size or 1, self.shard.length - start))
        is_padded = self.padded_length is not None and start + size > self.shard.real_on_all
        repeats = range(max(0, self.shard.real - start), size) if is_padded else ()
        return Batch(self.batch_size and size, tuple(repeats), is_padded, is_round_robin=True)


@dataclass(frozen=True)
class _Streamed:
    """A sharded stream. Only its last round can be short, and that round has been read when its batch is yielded."""

    stream: IterableDatasetShard
    batch_size: int | None
    last_step = None

    @property
    def padded_length(self) -> int | None:
        return self._layout_so_far().padded_length

    def batch(self, step: int) -> Batch:
        return self._layout_so_far().batch(step)

    def _layout_so_far(self) -> _InOrder:
        read, count = self.stream.items_read, self.stream.count
        return _InOrder(
            _shard_round_robin(-(-read // count), read, self.stream.index, count), self.batch_size, drop_last=False
        )


class _Recorded:
    """Batches in any order, whose indices are recorded as they are drawn.

    A rank cannot know in which step another rank has its repeat, so every batch counts as padded.
    """

    last_step = None

    def __init__(self, source: Any, length: int, find_repeats: Callable[[], list[int]], is_batched: bool) -> None:
        source.__class__ = _make_recording_class(source.__class__)
        self._record = vars(source)[_RECORD] = list[object]()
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
        if step < self._searched:  # A restore has rewound the iteration.
            self._found, self._searched = [], 0
        # A weighted sampler may also draw this index as a real sample, so drop it only as often as it was repeated.
        for earlier in range(self._searched + 1, step + 1):
            for row, index in enumerate(self._indices(earlier)):
                if index in self._repeats and self._repeats[index] > sum(entry[0] == index for entry in self._found):
                    self._found.append((index, earlier, row))
        self._searched = step
        rows = tuple(row for _, found, row in self._found if found == step)
        return Batch(len(self._indices(step)) if self._is_batched else None, rows, is_padded=True)

    def _indices(self, step: int) -> list[int]:
        drawn = self._record[step - 1]
        indices = drawn.tolist() if hasattr(drawn, "tolist") else drawn
        indices = indices if self._is_batched else [indices]
        if not isinstance(indices, (list, tuple)) or not all(isinstance(index, Integral) for index in indices):
            raise UnknownPadding(
                f"its loader pads, and {type(self._source).__name__} yields something other than indices"
            )
        return list(indices)


@cache
def _make_recording_class(cls: Any) -> Any:
    def iterate(self: object) -> Iterator[object]:
        record = vars(self).get(_RECORD, [])
        record.clear()
        return _record_indices(cls.__iter__(self), record)

    def reduce(self: object) -> Reduction:
        """Copies and pickles are of the plain class."""
        state = {name: value for name, value in vars(self).items() if name != _RECORD}
        return reduce_as(cls, state)

    if cls.__module__ == __name__:
        return cls
    return make_subclass(cls.__name__, (cls,), module=__name__, reduce=reduce, members={"__iter__": iterate})


def _record_indices(batches: Iterator[object], record: list[object]) -> Iterator[object]:
    for indices in batches:
        record.append(indices.copy() if isinstance(indices, list) else indices)
        yield indices


def find_padding(loader: object) -> Layout:
    """Return where the padding lies in the iteration over `loader` that is about to begin."""
    loader = loader if isinstance(loader, DataLoader) else getattr(loader, "_loader", None)  # torch-xla's wrapper
    if not isinstance(loader, DataLoader):
        return _Unknown()
    source = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = _find_distributed_sampler(source)
    shards = [
        dataset
        for dataset in _list_datasets(loader.dataset)
        if isinstance(dataset, (DatasetShard, IterableDatasetShard))
    ]
    if shards and shards[0] is loader.dataset and sampler is None:
        return (
            _find_in_stream(loader, shards[0])
            if isinstance(shards[0], IterableDatasetShard)
            else _find_in_dataset(loader, source)
        )
    if any(isinstance(shard, IterableDatasetShard) or shard.any_padded for shard in shards):
        return _Unknown("a padded shard from `distribute_dataset` is inside another dataset, or is sharded again", 0)
    return _Unknown() if sampler is None else _find_in_sampler(loader, source, sampler)


def _find_in_stream(loader: DataLoader[object], stream: IterableDatasetShard) -> Layout:
    if loader.num_workers:
        return _Unknown("a stream from `distribute_dataset` may pad, which is seen only with `num_workers=0`", 0)
    stream.items_read = 0
    return _Streamed(stream, loader.batch_size)


def _find_in_sampler(loader: DataLoader[object], source: object, sampler: Any) -> Layout:
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__ and not is_sampler_wrapper(sampler):
        if not _may_pad(sampler):
            return _Unknown()
        why = "has its own `__iter__` and may pad (if it does not, set its `total_size` to the dataset's length)"
        return _Unknown(f"{type(sampler).__name__} {why}", getattr(sampler, "num_samples", 0))
    total = min(len(sampler.dataset), sampler.total_size)
    shard = _shard_round_robin(sampler.num_samples, total, sampler.rank, sampler.num_replicas)
    is_direct = _find_ordering_sampler(loader, source) is sampler
    if shard.any_padded and not is_direct and loader.batch_sampler is None:
        return _Unknown(f"{type(source).__name__} stands between the loader and a sampler that pads", shard.length)
    layout = _choose_layout(loader, source, shard, is_direct, lambda: _find_repeated_indices(sampler, shard.real))
    return replace(layout, sampler=sampler) if isinstance(layout, _InOrder) else layout


def _find_in_dataset(loader: Any, source: object) -> Layout:
    length, dataset = len(loader.dataset), loader.dataset
    shard = _Shard(length, length - dataset.padded_samples, length - 1 if dataset.any_padded else length)
    inner = _find_ordering_sampler(loader, source)
    is_direct = type(inner) is SequentialSampler and len(inner) == length
    return _choose_layout(loader, source, shard, is_direct, lambda: list(range(shard.real, length)))


def _choose_layout(
    loader: DataLoader[object], source: Any, shard: _Shard, is_direct: bool, repeats: Callable[[], list[int]]
) -> Layout:
    if loader.num_workers and not loader.in_order:
        return _Unknown("its loader pads, and has `in_order=False`", shard.length) if shard.any_padded else _Unknown()
    if is_direct:
        return (
            _InOrder(shard, source.batch_size, source.drop_last)
            if _is_plain_batch_sampler(source)
            else _InOrder(shard, None, False)
        )
    if not shard.any_padded:
        return _Unknown()
    with suppress(TypeError):  # A built-in type, or a class with slots.
        return _Recorded(
            source, shard.length, repeats, loader.batch_sampler is not None or _is_plain_batch_sampler(source)
        )
    return _Unknown(f"its loader pads, and takes its indices from a {type(source).__name__}", shard.length)


def _find_ordering_sampler(loader: DataLoader[object], source: Any) -> object:
    """Return the sampler whose order the batches keep, or `None` if that is unknown."""
    return source.sampler if _is_plain_batch_sampler(source) else source if loader.batch_sampler is None else None


def _is_plain_batch_sampler(source: object) -> bool:
    own = type(source).__base__ if type(source).__module__ == __name__ else type(source)
    is_torchdatas = own is not None and own.__name__ == "BatchSampler" and own.__module__.startswith("torchdata.")
    return is_torchdatas or getattr(own, "__iter__", None) is BatchSampler.__iter__


def _may_pad(sampler: Any) -> bool:
    """Return whether the sampler may repeat samples, judging only by values that are equal on all ranks."""
    with suppress(AttributeError, TypeError):
        return bool(sampler.total_size > len(sampler.dataset))
    return True


def _find_repeated_indices(sampler: Any, real: int) -> list[int]:
    """Return the indices that pad this rank.

    The order depends only on the seed and the epoch, so this draws nothing.
    """
    positions = list(DistributedSampler.__iter__(sampler))[real:]
    return [int(sampler.dataset[position]) for position in positions] if is_sampler_wrapper(sampler) else positions


def _find_distributed_sampler(source: object, depth: int = _DEPTH) -> object:
    """Find a distributed sampler in `source`. Programs often copy torch's class, so its attributes are enough."""
    fields = getattr(source, "__dict__", {})
    if isinstance(source, DistributedSampler) or ("num_replicas" in fields and "total_size" in fields):
        return source
    held = fields.values() if depth else ()
    inner = (
        _find_distributed_sampler(attribute, depth - 1) for attribute in held if hasattr(type(attribute), "__iter__")
    )
    return next((sampler for sampler in inner if sampler is not None), None)


def _list_datasets(dataset: object, depth: int = _DEPTH) -> Iterator[object]:
    """Yield the dataset, and those inside it if it is a `Subset`, a `ConcatDataset` or the like."""
    yield dataset
    held = getattr(dataset, "__dict__", {}) if depth else {}
    several = held.get("datasets")
    for inner in (held.get("dataset"), *(several if isinstance(several, (list, tuple)) else ())):
        yield from _list_datasets(inner, depth - 1) if inner is not None else ()
