"""Track and restore the position of a `DataLoader`. Tracking does not change which batches the loader yields."""

from __future__ import annotations

import copy
import itertools
import pickle
import weakref
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fabric_compat.data.iterations import IteratorWrapper, ResumableLoader
from fabric_compat.data.resume.sampler_replay import END, MAX_RECORDS, Position, SamplerReplay
from fabric_compat.data.resume.workers import CollateWithRngState, RestoreWorkerRng, ShiftedIterator
from fabric_compat.data.resume.xla import is_device_loader, stop_reading_ahead
from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.launch.preemption import block_signals_in_new_workers
from fabric_compat.utils.classes import Reduction, make_subclass, reduce_as
from fabric_compat.utils.rng import GENERATOR_TYPES, GLOBAL_GENERATORS, get_state, get_states, set_state, set_states
from fabric_compat.utils.types import StateDict

_TRACKER = "_checkpoint_tracker"


def _unwrap(loader: object) -> Any:
    """Return the loader inside Fabric's wrapper and torch-xla's."""
    inner: Any = getattr(loader, "_dataloader", loader)
    is_from_strategy = inner is not loader and not isinstance(inner, DataLoader)
    return getattr(inner, "_loader", inner) if is_from_strategy or is_device_loader(inner) else inner


def needs_tracking(value: object) -> bool:
    """Return whether `value` is a loader that needs tracking. A loader with its own `state_dict` does not."""
    inner = _unwrap(value)
    return isinstance(inner, DataLoader) and not hasattr(inner, "state_dict")


def attach_tracker(loader: Any, place: str) -> LoaderTracker:
    """Return the loader's tracker, and attach one if it has none. `place` names the loader in errors."""
    inner, wrapped = _unwrap(loader), getattr(loader, "_dataloader", loader)
    if not inner.in_order and inner.num_workers:
        raise ValueError(f"{place} has in_order=False, so its batches depend on timing and it has no position.")
    tracker: LoaderTracker | None = vars(inner).get(_TRACKER)
    if tracker is None or tracker.loader is not inner:  # A copy of a loader holds the tracker of the original.
        tracker = vars(inner)[_TRACKER] = LoaderTracker(inner)
        inner.__class__ = _make_tracked_class(inner.__class__)
    if wrapped is not inner:
        stop_reading_ahead(wrapped)
    if loader is not wrapped:
        tracker.wrapper = loader
        loader.__class__ = _make_watched_class(loader.__class__)
    return tracker


class _Tracked(DataLoader[object], ResumableLoader):
    def __iter__(self) -> Any:
        tracker = vars(self).get(_TRACKER)
        return _TrackedIterator(tracker) if tracker and tracker.loader is self else super().__iter__()

    def _pop_resumed_step(self) -> int | None:
        """Return the step of the first batch after a restore, once. Metrics use it to find the padding."""
        tracker = self.__dict__.get(_TRACKER)
        if tracker is None or tracker.resumed_at is None:
            return None
        skipped, tracker.resumed_at = tracker.resumed_at, None
        return int(skipped) + 1

    def __reduce_ex__(self, protocol: object) -> Reduction:
        """Copies and pickles are of the plain loader."""
        state = {name: value for name, value in vars(self).items() if name != _TRACKER}
        plain = DataLoader if type(self) is _Tracked else type(self).__bases__[0]
        return reduce_as(plain, state)


class _Watched:
    """A mixin for Fabric's loader wrapper.

    `zip` may drop its iterator before the first batch, which ends the iteration.
    """

    def __iter__(self: Any) -> Any:
        batches, tracker = super().__iter__(), vars(_unwrap(self)).get(_TRACKER)  # type: ignore[misc]
        if tracker is not None and tracker.pending is not None and tracker.pending["position"] is not None:
            weakref.finalize(batches, tracker.end_pending_iteration, tracker.pending)
        return batches

    def __reduce_ex__(self, protocol: object) -> Reduction:
        return reduce_as(type(self).__bases__[1], vars(self))


@cache
def _make_watched_class(cls: type) -> type:
    return (
        cls if issubclass(cls, _Watched) else make_subclass(cls.__name__, (_Watched, cls), module=__name__, reduce=None)
    )


@cache
def _make_tracked_class(cls: type) -> type:
    """Return a subclass with `_Tracked` last among its bases, so that the user's own `__iter__` still runs first."""
    if issubclass(cls, _Tracked) or cls is DataLoader:
        return _Tracked if cls is DataLoader else cls
    return make_subclass(cls.__name__, (cls, _Tracked), module=__name__, reduce=None)


class _Indices:
    """The sampler that torch sees. torch may ask it for an iterator twice, and then uses the second."""

    def __init__(self, source: Callable[[], Iterator[object]]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[object]:
        return self.source()


class LoaderTracker:
    """The position of one loader. Its state counts finished iterations under the stored key "passes"."""

    # Whether the checkpoint saves and restores the dataset's own state.
    is_dataset_saved = False

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # Lite's or Fabric's wrapper, which counts the iterations and sets the sampler's epoch from that count.
        self.wrapper: Any = None
        # The restored state, until an iteration starts from it.
        self.pending: StateDict | None = None
        # How many batches a resumed iteration has skipped, until the wrapper has read the number.
        self.resumed_at: int | None = None
        # The iterators that the program still holds, with the most recently used one last.
        self._iterators: weakref.WeakValueDictionary[int, _TrackedIterator] = weakref.WeakValueDictionary()
        # The generator state from which torch drew the workers' seeds, and the random state of each worker.
        self.seeding: bytes | None = None
        self.workers: dict[int, bytes] = {}
        # torch's iterator and our stand-in for its sampler, if the workers persist.
        self.persistent: tuple[Any, _Indices] | None = None

    @property
    def sampler(self) -> Any:
        return self.loader.sampler if self.loader.batch_sampler is None else self.loader.batch_sampler

    def describe_stream(self) -> str | None:
        """Return the state of a saved iterable dataset that is read in this process, for comparing it."""
        dataset = self.loader.dataset
        is_read_here = isinstance(dataset, IterableDataset) and not self.loader.num_workers
        return repr(dataset.state_dict()) if self.is_dataset_saved and is_read_here else None

    def mark_used(self, current: _TrackedIterator) -> None:
        self._iterators.pop(id(current), None)
        self._iterators[id(current)] = current

    def end_pending_iteration(self, state: StateDict) -> None:
        if self.pending is state:
            self.pending = {**state, "position": None, "passes": state["passes"] + 1}
            self.wrapper._num_iter_calls = state["passes"] + 1

    def _list_samplers(self) -> list[Any]:
        """Return the nested samplers, outermost first.

        Their depth is a key in checkpoints, so the order must not change.
        """
        found = [self.sampler]
        while len(found) < 8:
            holder = getattr(found[-1], "dataset", None) if not hasattr(found[-1], "sampler") else found[-1]
            if (inner := getattr(holder, "sampler" if holder is found[-1] else "_sampler", None)) is None:
                break
            found.append(inner)
        return found

    def find_own_generators(self) -> StateDict:
        holders = enumerate([self.loader, *self._list_samplers()])
        values = (
            (f"{depth}.{name}", attribute)
            for depth, holder in holders
            for name, attribute in getattr(holder, "__dict__", {}).items()
        )
        return {name: attribute for name, attribute in values if isinstance(attribute, GENERATOR_TYPES)}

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

    def state_dict(self) -> StateDict:
        if self.pending is not None:
            return self.pending
        live = next((iterator for iterator in reversed(list(self._iterators.values())) if not iterator.is_over), None)
        workers = self.workers if live is None else live.workers_at_start if live.is_iterable else live.workers
        return {
            "layout": self.layout(),
            "passes": getattr(self.wrapper, "_num_iter_calls", 0) - (live is not None and self.wrapper is not None),
            "position": None if live is None else asdict(live.draws.position),
            # If so, the dataset's state holds the position, and no batch has to be skipped.
            "has_stream_moved": live is not None and live.stream_at_start != self.describe_stream(),
            "epochs": self.epochs(),
            "generators": get_states(self.find_own_generators()),
            "seeding": self.seeding if live is None else live.seeding,
            "workers": {worker: pickle.loads(state) for worker, state in workers.items()},
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.pending, self.persistent = state, None
        set_states(self.find_own_generators(), state["generators"])
        self.set_epochs(state["epochs"])
        if self.wrapper is not None:
            self.wrapper._num_iter_calls = state["passes"]


def restart_iteration(state: dict[str, object]) -> StateDict:
    """Return the state of a loader that restarts the interrupted iteration."""
    return {**state, "position": None, "generators": {}, "seeding": None, "workers": {}}


class _TrackedIterator(IteratorWrapper):
    """The iterator of a tracked loader. A restore rewinds it in place."""

    draws: SamplerReplay
    # How many iterations the wrapper had counted before this one.
    _number: int

    def __init__(self, tracker: LoaderTracker) -> None:
        self._tracker, self._loader = tracker, tracker.loader
        self.is_iterable = isinstance(self._loader.dataset, IterableDataset)
        self._persists = self._loader.persistent_workers and self._loader.num_workers > 0
        self._begin()

    def __iter__(self) -> _TrackedIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> object:
        tracker = self._tracker
        tracker.mark_used(self)
        if tracker.pending is not None:
            if tracker.wrapper is not None:  # The wrapper has already started this iteration, so repeat its steps here.
                if tracker.pending["position"] is None and self._number in self.draws.position.epochs:
                    tracker.set_epochs([tracker.pending["passes"]] * len(tracker.epochs()))
                tracker.wrapper._num_iter_calls += 1
            self._begin()
        if (batch := self._next()) is END:
            self.is_over = True
            raise StopIteration
        return batch

    def _next(self) -> Any:
        batch: Any = self.draws.draw(lambda: next(self.inner, END)) if self.is_iterable else next(self.inner, END)
        if batch is not END:
            self.draws.position.batches += 1
            if self._loader.num_workers:
                batch, worker, self.workers[worker] = batch
        return batch

    def _begin(self) -> None:
        tracker = self._tracker
        saved, tracker.pending = tracker.pending or {}, None
        earlier = Position(**saved["position"]) if saved.get("position") else None
        tracker.set_epochs(earlier.epochs if earlier else [])
        tracker.resumed_at = earlier.batches if earlier else 0 if saved else None
        # Whether this iteration uses workers that were started before the checkpoint.
        self._continues = saved.get("seeding") is not None and (earlier is not None or self._persists)
        if self._continues:
            tracker.seeding = saved["seeding"]
            tracker.workers = {worker: pickle.dumps(state) for worker, state in saved["workers"].items()}
        elif tracker.persistent is None:
            tracker.seeding, tracker.workers = None, {}
        self.is_over, self.workers, self.workers_at_start = False, tracker.workers, dict(tracker.workers)
        self._number = getattr(tracker.wrapper, "_num_iter_calls", 0) - 1
        self.draws = SamplerReplay({**GLOBAL_GENERATORS, **tracker.find_own_generators()}, Position(tracker.epochs()))
        seeks = earlier is not None and tracker.describe_stream() is not None and saved.get("has_stream_moved", True)
        self.stream_at_start = None if seeks else tracker.describe_stream()
        if earlier is None:
            self.inner = self.draws.draw(self._make_iterator) if self.is_iterable else self._make_iterator()
        else:
            self._resume(earlier, seeks)
        self.seeding = tracker.seeding
        tracker.mark_used(self)

    def _resume(self, earlier: Position, seeks: bool) -> None:
        draws = self.draws
        with draws.replaying(earlier):
            if self.is_iterable:
                self.inner = draws.draw(self._make_iterator)
                for _ in range(0 if seeks else earlier.batches):
                    self._next()
                draws.position.batches = earlier.batches if seeks else draws.position.batches
            else:
                indices = draws.indices(self._tracker.sampler)
                # With workers, torch had drawn some batches ahead.
                ahead = list(itertools.islice(indices, earlier.batches, earlier.draws - 1))
                self.inner = self._make_iterator(itertools.chain(ahead, indices), earlier.batches)
                draws.position.batches = earlier.batches
                is_same = earlier.checksum == self._checksum_at_start
        if not (seeks or (earlier.has_all_records and (self.is_iterable or is_same))):
            why = "its sampler gave other indices than before" if earlier.has_all_records else _TOO_MANY_DRAWS
            warn_user(f"A loader does not continue exactly, because {why}.", RuntimeWarning)

    def _make_iterator(self, rest: Iterator[object] | None = None, skipped: int = 0) -> Any:
        tracker, draws = self._tracker, self.draws
        self._checksum_at_start = draws.position.checksum
        if tracker.persistent is not None:
            iterator, indices = tracker.persistent
            indices.source = _make_sampler_starter(tracker, draws, is_asked_twice=False)
            iterator._reset(self._loader)
            return iterator
        view = copy.copy(self._loader)
        indices = _Indices(_make_sampler_starter(tracker, draws, self._continues) if rest is None else lambda: rest)
        if self.is_iterable:
            _record_seeding(tracker)
        else:
            vars(view)["sampler" if view.batch_sampler is None else "batch_sampler"] = indices
        if self._continues and (view.num_workers or not self.is_iterable):
            view.generator = torch.Generator()
            set_state(view.generator, tracker.seeding)
        if not view.num_workers:
            return view._get_iterator()
        view.collate_fn = CollateWithRngState(view.collate_fn)
        with block_signals_in_new_workers() as is_shielded:
            view.worker_init_fn = RestoreWorkerRng(view.worker_init_fn, dict(tracker.workers), is_shielded)
            iterator = ShiftedIterator(view, skipped) if skipped else view._get_iterator()
        tracker.persistent = (iterator, indices) if self._persists else None
        return iterator


_TOO_MANY_DRAWS = f"it drew from the shared generators in more than {MAX_RECORDS} batches of one epoch"


def _record_seeding(tracker: LoaderTracker) -> None:
    if tracker.seeding is None:
        tracker.seeding = get_state(tracker.loader.generator or torch.default_generator)


def _make_sampler_starter(
    tracker: LoaderTracker, draws: SamplerReplay, is_asked_twice: bool
) -> Callable[[], Iterator[object]]:
    """Return the function that starts the sampler.

    torch calls `iter(sampler)` twice for new workers and once for persistent ones. If new ones replace those after a
    restore, the first request must draw nothing.
    """
    ignored = iter([True] * is_asked_twice)

    def start() -> Iterator[object]:
        if next(ignored, False):
            return iter(())
        draws.start_over()
        indices = draws.indices(tracker.sampler)
        _record_seeding(tracker)
        return indices

    return start
