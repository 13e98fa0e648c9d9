"""Track which batch the program is working on, so that metrics can leave out its padding.

Loaders report each batch that they yield to a `LoaderIteration`, and metrics call `find_current_batch`.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.tree import leaves

T = TypeVar("T")


class UnknownPadding(RuntimeError):
    """The samples that a sampler has repeated cannot be told from the others."""


@dataclass(frozen=True)
class Batch:
    # `None` for a loader that does not batch. Its item then counts as row 0.
    size: int | None
    # The rows that are repeated samples, added so that all ranks get equally many.
    repeats: tuple[int, ...] = ()
    # Whether any rank may have such rows in this step.
    is_padded: bool = False
    # Whether the samples of this step went to the ranks round-robin, as from a `DistributedSampler`.
    is_round_robin: bool = False

    @property
    def kept(self) -> list[int]:
        return [row for row in range(self.size or 1) if row not in self.repeats]

    @property
    def is_all_padding(self) -> bool:
        return len(self.repeats) == (self.size or 1)


class Layout(Protocol):
    """Where the padding of one iteration over a loader lies. Steps count from 1."""

    @property
    def padded_length(self) -> int | None:
        """How many samples the iteration has on this rank, or `None` if no rank has padding."""

    @property
    def last_step(self) -> int | None:
        """The step that has the padding, if that is known in advance."""

    def batch(self, step: int) -> Batch | None: ...


next_tick = itertools.count().__next__


class ResumePoint(NamedTuple):
    """Where a resumed iteration begins."""

    # The step of its first batch.
    step: int
    # How many samples of the order of all ranks were trained on before step 1, under another split.
    origin: int = 0


class ResumableLoader:
    """A loader whose iteration may start in the middle, after a checkpoint was restored."""

    def _pop_resume_point(self) -> ResumePoint | None:
        raise NotImplementedError


def _find_resume_point_getter(loader: Any) -> Callable[[], ResumePoint | None] | None:
    if has_base_named(type(loader), "torchdata", "StatefulDataLoader"):
        return lambda: ResumePoint(loader._iterator._num_yielded)
    return loader._pop_resume_point if isinstance(loader, ResumableLoader) else None


class IteratorWrapper:
    """An iterator of ours around that of a `DataLoader`."""

    inner: Iterator[object]


class LoaderIteration:
    """One `for` loop over a loader. Times are ticks of `next_tick`."""

    def __init__(self, loader: object, layout: Layout, created: int) -> None:
        self._whole_layout, self.thread = layout, get_ident()
        self._set_layout(layout)
        self.pop_resume_point = _find_resume_point_getter(loader)
        # When the loader yielded its latest batch, and the one before.
        self.latest = self.previous = created
        self.step, self.is_used = 0, False
        self.marked: list[weakref.ref[Tensor]] = []
        # For each metric, the rows that it got in batches of this loader's size after the loop ended. `None` once
        # another loop has begun.
        self.late_rows: Counter[int] | None = None

    def _set_layout(self, layout: Layout) -> None:
        self.layout = layout
        # The tensors of one batch are remembered, to detect them if they reach a metric in another step.
        self.marked_step = None if layout.padded_length is None else layout.last_step or 1

    def record_batch(self, batch: T) -> T:
        self.previous, self.latest = self.latest, next_tick()
        self.step += 1
        if self.pop_resume_point is not None and (point := self.pop_resume_point()) is not None:
            self.step, whole = point.step, self._whole_layout
            self._set_layout(
                whole.skip_samples(point.origin) if point.origin and hasattr(whole, "skip_samples") else whole
            )
        if self.step == self.marked_step:
            self.marked = [weakref.ref(leaf) for leaf in leaves(batch) if isinstance(leaf, Tensor)]
        return batch

    def check_end(self) -> None:
        if self.is_used and self.layout.last_step not in (None, self.step):
            raise UnknownPadding(
                f"A loader gave {self.step} batches where its sampler has {self.layout.last_step}, so its padding was "
                "not left out of the metrics and `gather_for_metrics`. Use a loader that yields its sampler's batches."
            )


_live: list[LoaderIteration] = []
_ended: weakref.WeakKeyDictionary[object, LoaderIteration] = weakref.WeakKeyDictionary()


@contextmanager
def track_iteration(loader: object, current: LoaderIteration) -> Iterator[None]:
    _ended.pop(loader, None)
    _live.append(current)
    for iteration in list(_ended.values()):
        iteration.late_rows = None
    try:
        yield
        current.check_end()
    finally:
        _live.remove(current)
        current.pop_resume_point = None  # It refers to the loader, which could then never be freed.
        if current.layout.padded_length is not None:
            _ended[loader], current.late_rows = current, Counter()


def find_current_batch(data: object, reader: object, *, in_this_thread: bool) -> Batch | None:
    """Return the batch from which a metric's or a gather's `data` was computed, or `None` if that is unknown."""
    live, ended = (
        [
            iteration
            for iteration in iterations
            if iteration.step and (iteration.thread == get_ident() or not in_this_thread)
        ]
        for iterations in (list(_live), list(_ended.values()))
    )
    current = max(live, key=lambda iteration: iteration.latest, default=None)
    batch = None if current is None else _identify_batch(current, live)
    for other in (*live, *ended):
        if other.marked and not (other is current and other.step == other.marked_step):
            _check_not_earlier_batch(other, data)
    for other in ended:
        if current is None or other.latest > current.latest:
            _check_not_concatenated(other.layout.padded_length, data, batch)
            _check_not_stored_batches(other, data, batch, id(reader))
    return batch


def is_padding_ahead() -> bool:
    """Return whether the loop that has advanced last is at its first batch, and will end with a padded one."""
    current = max(_live, key=lambda iteration: iteration.latest, default=None)
    return current is not None and current.step == 1 and current.layout.padded_length is not None


def _identify_batch(current: LoaderIteration, live: list[LoaderIteration]) -> Batch | None:
    current.is_used = True
    if current.thread != get_ident() and current.layout.padded_length is not None:
        raise UnknownPadding("its loader pads, and is read in another thread, which may be some batches ahead")
    # An outer loop has not advanced since before the previous batch, whereas a loader in the same `zip` has.
    batches = [iteration.layout.batch(iteration.step) for iteration in live if iteration.latest > current.previous]
    if len(batches) == 1:
        return batches[0]
    if any(batch is not None and batch.is_padded for batch in batches):
        raise UnknownPadding("two loaders are being read side by side, and the batch of one is padded")
    return None


def _check_not_earlier_batch(earlier: LoaderIteration, data: object) -> None:
    marked = {id(reference()) for reference in earlier.marked} - {id(None)}
    if any(id(leaf) in marked or id(leaf._base) in marked for leaf in leaves(data) if isinstance(leaf, Tensor)):
        raise UnknownPadding(
            "these tensors come from an earlier batch, "
            "and duplicated samples can only be removed from the current batch"
        )


def _check_not_concatenated(length: int | None, data: object, current: Batch | None) -> None:
    """Raise if `data` looks like the concatenated outputs of a finished loop, which include its padding."""
    if length and (current is None or current.size != length) and length in _list_lengths(data):
        raise UnknownPadding(f"the data has {length} rows, as many as a finished loop over a padded loader")


def _check_not_stored_batches(ended: LoaderIteration, data: object, current: Batch | None, reader: int) -> None:
    """Raise if `data` looks like the stored batches of a finished loop, the last of which has the padding."""
    layout = ended.layout
    if ended.late_rows is None or layout.last_step != ended.step:
        return
    first, last, lengths = layout.batch(1), layout.batch(ended.step), set(_list_lengths(data))
    if not (first and first.size and last and last.size and layout.padded_length):
        return
    if ended.step == 1 and current is not None and current.size == last.size:
        return  # A single call of this size could also be the batch of an outer loop.
    if last.size in lengths and ended.late_rows[reader] + last.size >= layout.padded_length:
        ended.late_rows[reader] = 0
        raise UnknownPadding("the batches have the same sizes as those of a finished loop over a padded loader")
    ended.late_rows[reader] += first.size * (first.size in lengths)


def _list_lengths(data: Any) -> Iterator[int]:
    if isinstance(data, (Mapping, tuple)):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from _list_lengths(item)
    elif isinstance(data, list):
        yield len(data)
        yield from (len(item) for item in data if getattr(item, "ndim", 0))
    elif getattr(data, "ndim", 0):
        yield len(data)
