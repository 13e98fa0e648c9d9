"""Which batch the program is working on. Loaders report each one that they hand over, and metrics ask."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")


class UnknownPadding(RuntimeError):
    """The samples that a sampler has repeated cannot be told from the others."""


@dataclass(frozen=True)
class Batch:
    # `None` for a loader that does not batch. Its item then counts as row 0.
    size: int | None
    # The rows that only fill up this rank's part.
    repeats: tuple[int, ...] = ()
    # Whether any rank may have such rows in this step.
    is_padded: bool = False
    # Whether the ranks got the samples of this step in turn, as from a `DistributedSampler`.
    is_dealt: bool = False

    @property
    def kept(self) -> list[int]:
        return [row for row in range(self.size or 1) if row not in self.repeats]

    @property
    def is_all_padding(self) -> bool:
        return len(self.repeats) == (self.size or 1)


class Layout(Protocol):
    """Where the padding of one pass lies. Steps count from 1."""

    @property
    def padded_length(self) -> int | None:
        """How many samples the pass has on this rank, or `None` if no rank has padding."""

    @property
    def last_step(self) -> int | None:
        """If the padding is known to be there."""

    def batch(self, step: int) -> Batch | None: ...


next_tick = itertools.count().__next__


class ResumableLoader:
    def _pop_resumed_step(self) -> int | None:
        raise NotImplementedError


class LoaderIteration:
    def __init__(self, loader: object, layout: Layout, created: int) -> None:
        self.layout, self.thread = layout, get_ident()
        # Tells the step of the first batch after a restore.
        self.jump = loader._pop_resumed_step if isinstance(loader, ResumableLoader) else None
        # When it handed over its latest batch, and the one before.
        self.latest = self.previous = created
        self.step, self.is_used = 0, False
        # One batch is remembered, so as to recognise it if it turns up at another time.
        self.marked_step = None if layout.padded_length is None else layout.last_step or 1
        self.marked: list[weakref.ref[Tensor]] = []
        # By reader, the rows that came in batches of its size since it ended. `None` once another pass has begun.
        self.late_rows: Counter[int] | None = None

    def record_batch(self, batch: T) -> T:
        self.previous, self.latest = self.latest, next_tick()
        self.step = (self.jump and self.jump()) or self.step + 1
        if self.step == self.marked_step:
            self.marked = [weakref.ref(each) for each in _leaves(batch) if isinstance(each, Tensor)]
        return batch

    def check_end(self) -> None:
        if self.is_used and self.layout.last_step not in (None, self.step):
            raise UnknownPadding(
                f"A loader gave {self.step} batches where its sampler has {self.layout.last_step}, so its padding was "
                "not left out of the metrics and `gather_for_metrics`. Use a loader that gives one batch for each."
            )


_live: list[LoaderIteration] = []
_ended: weakref.WeakKeyDictionary[Any, LoaderIteration] = weakref.WeakKeyDictionary()


@contextmanager
def track_iteration(loader: object, current: LoaderIteration) -> Iterator[None]:
    _ended.pop(loader, None)
    _live.append(current)
    for each in list(_ended.values()):
        each.late_rows = None
    try:
        yield
        current.check_end()
    finally:
        _live.remove(current)
        current.jump = None  # It leads back to the loader, which could then never be freed.
        if current.layout.padded_length is not None:
            _ended[loader], current.late_rows = current, Counter()


def find_current_batch(data: object, reader: object, *, in_this_thread: bool) -> Batch | None:
    """The batch from which the `data` of a metric or a gather was computed, if anything is known of one."""
    live, ended = (
        [each for each in passes if each.step and (each.thread == get_ident() or not in_this_thread)]
        for passes in (list(_live), list(_ended.values()))
    )
    current = max(live, key=lambda each: each.latest, default=None)
    batch = None if current is None else _batch_of(current, live)
    for each in (*live, *ended):
        if each.marked and not (each is current and each.step == each.marked_step):
            _refuse_late_use(each, data)
    for each in ended:
        if current is None or each.latest > current.latest:
            _refuse_whole_pass(each.layout.padded_length, data, batch)
            _refuse_kept_batches(each, data, batch, id(reader))
    return batch


def _batch_of(current: LoaderIteration, live: list[LoaderIteration]) -> Batch | None:
    current.is_used = True
    if current.thread != get_ident() and current.layout.padded_length is not None:
        raise UnknownPadding("its loader pads, and is read in another thread, which may be some batches ahead")
    # A loop around this one has stood still since before the previous batch. A loader in the same `zip` has not.
    batches = [each.layout.batch(each.step) for each in live if each.latest > current.previous]
    if len(batches) == 1:
        return batches[0]
    if any(each is not None and each.is_padded for each in batches):
        raise UnknownPadding("two loaders are being read in step, and the batch of one is padded")
    return None


def _refuse_late_use(earlier: LoaderIteration, data: object) -> None:
    marked = {id(each()) for each in earlier.marked} - {id(None)}
    if any(id(each) in marked or id(each._base) in marked for each in _leaves(data) if isinstance(each, Tensor)):
        raise UnknownPadding("it is from a loader that pads, but not from the batch which that loader gave last")


def _refuse_whole_pass(length: int | None, data: object, current: Batch | None) -> None:
    """What a program has collected in a loop, and hands over after it, has the padding in it."""
    if length and (current is None or current.size != length) and length in _lengths(data):
        raise UnknownPadding(f"it has {length} rows, as many as a padded pass over a loader that has ended")


def _refuse_kept_batches(ended: LoaderIteration, data: object, current: Batch | None, reader: int) -> None:
    """Outputs that a program has kept come in the sizes of the pass, and the last of them has the padding."""
    layout = ended.layout
    if ended.late_rows is None or layout.last_step != ended.step:
        return
    first, last, lengths = layout.batch(1), layout.batch(ended.step), set(_lengths(data))
    if not (first and first.size and last and last.size and layout.padded_length):
        return
    if ended.step == 1 and current is not None and current.size == last.size:
        return  # One call for each reader is also what the batch of a loop around that pass gets.
    if last.size in lengths and ended.late_rows[reader] + last.size >= layout.padded_length:
        ended.late_rows[reader] = 0
        raise UnknownPadding("its batches have the sizes of a padded pass over a loader that has ended")
    ended.late_rows[reader] += first.size * (first.size in lengths)


def _lengths(data: Any) -> Iterator[int]:
    if isinstance(data, (Mapping, tuple)):
        for each in data.values() if isinstance(data, Mapping) else data:
            yield from _lengths(each)
    elif isinstance(data, list):
        yield len(data)
        yield from (len(each) for each in data if getattr(each, "ndim", 0))
    elif getattr(data, "ndim", 0):
        yield len(data)


def _leaves(data: object) -> Iterator[object]:
    if isinstance(data, (Mapping, list, tuple)):
        for each in data.values() if isinstance(data, Mapping) else data:
            yield from _leaves(each)
    else:
        yield data
