"""The position of a `DataLoader`. Only a loader that is registered is changed, and it yields what it did before."""

from __future__ import annotations

import copy
import copyreg
import itertools
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from fabric_compat.data.iterations import ResumableLoader
from fabric_compat.data.resume.sampler_replay import END, MAX_RECORDS, Position, SamplerReplay
from fabric_compat.data.resume.workers import CollateWithRngState, RestoreWorkerRng, ShiftedIterator
from fabric_compat.launch.preemption import block_signals_in_new_workers
from fabric_compat.utils.rng import GENERATOR_TYPES, GLOBAL_GENERATORS, get_state, get_states, set_state, set_states

_TRACKER = "_checkpoint_tracker"


def is_loader(value: object) -> bool:
    """One with a `state_dict` of its own is left to that."""
    inner = getattr(value, "_dataloader", value)
    return isinstance(inner, DataLoader) and not hasattr(inner, "state_dict")


def tracker_of(loader: Any, place: str) -> Tracker:
    inner = getattr(loader, "_dataloader", loader)
    if not inner.in_order and inner.num_workers:
        raise ValueError(f"{place} has in_order=False, so its batches depend on timing and it has no position.")
    tracker: Tracker | None = vars(inner).get(_TRACKER)
    if tracker is None or tracker.loader is not inner:  # A copy of a loader has the original's.
        tracker = vars(inner)[_TRACKER] = Tracker(inner)
        inner.__class__ = _tracked_class(inner.__class__)
    if loader is not inner:
        tracker.wrapper = loader
        loader.__class__ = _watched_class(loader.__class__)
    return tracker


class _Tracked(DataLoader[Any], ResumableLoader):
    def __iter__(self) -> Any:
        tracker = vars(self).get(_TRACKER)
        return _Pass(tracker) if tracker and tracker.loader is self else super().__iter__()

    def _pop_resumed_step(self) -> int | None:
        """With the first batch after a restore, how many the pass has given. Metrics find the padding by it."""
        tracker = self.__dict__.get(_TRACKER)
        if tracker is None or tracker.resumed_at is None:
            return None
        skipped, tracker.resumed_at = tracker.resumed_at, None
        return int(skipped) + 1

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and pickles are of the plain loader."""
        state = {name: value for name, value in vars(self).items() if name != _TRACKER}
        plain = DataLoader if type(self) is _Tracked else type(self).__bases__[0]
        return copyreg._reconstructor, (plain, object, None), state  # type: ignore[attr-defined]


class _Watched:
    """A wrapper starts its pass at the first batch. `zip` may drop it before that, and the pass is then over."""

    def __iter__(self: Any) -> Any:
        batches, tracker = super().__iter__(), vars(self._dataloader).get(_TRACKER)  # type: ignore[misc]
        if tracker is not None and tracker.pending is not None and tracker.pending["position"] is not None:
            weakref.finalize(batches, tracker.end_pending_pass, tracker.pending)
        return batches

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copyreg._reconstructor, (type(self).__bases__[1], object, None), vars(self)  # type: ignore[attr-defined]


@cache
def _watched_class(cls: type) -> type:
    return cls if issubclass(cls, _Watched) else type(cls.__name__, (_Watched, cls), {})


@cache
def _tracked_class(cls: type) -> type:
    """Ours goes below a subclass, whose own `__iter__` therefore stays on top."""
    if issubclass(cls, _Tracked) or cls is DataLoader:
        return _Tracked if cls is DataLoader else cls
    return type(cls)(cls.__name__, (cls, _Tracked), {})  # type: ignore[no-any-return, misc]


class _Indices:
    """Stands where torch expects the sampler. torch may ask twice for an iterator, and then uses the second."""

    def __init__(self, source: Callable[[], Iterator[Any]]) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        return self.source()


class Tracker:
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        # Lite's or Fabric's, which counts the passes and sets the sampler's epoch from that.
        self.wrapper: Any = None
        # What was restored, until a pass takes it up.
        self.pending: dict[str, Any] | None = None
        # How many batches a restored pass has skipped, until the wrapper has asked.
        self.resumed_at: int | None = None
        # The passes that the program still holds, with the one that it last used at the end.
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
        # The generator from which torch drew the workers' seeds, as it was then, and the state of each worker.
        self.seeding: bytes | None = None
        self.workers: dict[int, bytes] = {}
        # torch's iterator and our stand-in for its sampler, if the workers persist.
        self.persistent: tuple[Any, _Indices] | None = None

    @property
    def sampler(self) -> Any:
        return self.loader.sampler if self.loader.batch_sampler is None else self.loader.batch_sampler

    def note_use(self, current: _Pass) -> None:
        self._passes.pop(id(current), None)
        self._passes[id(current)] = current

    def end_pending_pass(self, state: dict[str, Any]) -> None:
        if self.pending is state:
            self.pending = {**state, "position": None, "passes": state["passes"] + 1}
            self.wrapper._num_iter_calls = state["passes"] + 1

    def _samplers(self) -> list[Any]:
        """From the outside in. Fabric's wrapper keeps the user's sampler in its dataset."""
        found = [self.sampler]
        while len(found) < 8:
            holder = getattr(found[-1], "dataset", None) if not hasattr(found[-1], "sampler") else found[-1]
            if (inner := getattr(holder, "sampler" if holder is found[-1] else "_sampler", None)) is None:
                break
            found.append(inner)
        return found

    def own_generators(self) -> dict[str, Any]:
        holders = enumerate([self.loader, *self._samplers()])
        values = ((f"{at}.{name}", each) for at, one in holders for name, each in getattr(one, "__dict__", {}).items())
        return {name: each for name, each in values if isinstance(each, GENERATOR_TYPES)}

    def epochs(self) -> list[int | None]:
        return [epoch if isinstance(epoch := getattr(each, "epoch", None), int) else None for each in self._samplers()]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, now, epoch in zip(self._samplers(), self.epochs(), epochs, strict=False):
            if None not in (now, epoch) and now != epoch:
                sampler.epoch = epoch

    def layout(self) -> dict[str, Any]:
        """What a position depends on."""
        loader = self.loader
        samples = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        return {"batch_size": loader.batch_size, "num_workers": loader.num_workers, "len(dataset)": samples}

    def state_dict(self) -> dict[str, Any]:
        if self.pending is not None:
            return self.pending
        live = next((each for each in reversed(list(self._passes.values())) if not each.is_over), None)
        workers = self.workers if live is None else live.workers_at_start if live.is_iterable else live.workers
        return {
            "layout": self.layout(),
            "passes": getattr(self.wrapper, "_num_iter_calls", 0) - (live is not None and self.wrapper is not None),
            "position": None if live is None else asdict(live.draws.position),
            "epochs": self.epochs(),
            "generators": get_states(self.own_generators()),
            "seeding": self.seeding if live is None else live.seeding,
            "workers": {worker: pickle.loads(state) for worker, state in workers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pending, self.persistent = state, None
        set_states(self.own_generators(), state["generators"])
        self.set_epochs(state["epochs"])
        if self.wrapper is not None:
            self.wrapper._num_iter_calls = state["passes"]


def from_the_start_of_its_pass(state: dict[str, Any]) -> dict[str, Any]:
    return {**state, "position": None, "generators": {}, "seeding": None, "workers": {}}


class _Pass:
    """The iterator of a registered loader. A restore rewinds it in place."""

    draws: SamplerReplay
    # The wrapper's count of passes before this one.
    _number: int

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._loader = tracker, tracker.loader
        self.is_iterable = isinstance(self._loader.dataset, IterableDataset)
        self._persists = self._loader.persistent_workers and self._loader.num_workers > 0
        self._begin()

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        tracker = self._tracker
        tracker.note_use(self)
        if tracker.pending is not None:
            if tracker.wrapper is not None:  # Its own part of starting a pass lies behind it.
                if tracker.pending["position"] is None and self._number in self.draws.position.epochs:
                    tracker.set_epochs([tracker.pending["passes"]] * len(tracker.epochs()))
                tracker.wrapper._num_iter_calls += 1
            self._begin()
        if (batch := self._next()) is END:
            self.is_over = True
            raise StopIteration
        return batch

    def _next(self) -> Any:
        batch = self.draws.draw(lambda: next(self._inner, END)) if self.is_iterable else next(self._inner, END)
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
        # Whether this pass had, or would have had, workers from before the checkpoint.
        self._continues = saved.get("seeding") is not None and (earlier is not None or self._persists)
        if self._continues:
            tracker.seeding = saved["seeding"]
            tracker.workers = {worker: pickle.dumps(state) for worker, state in saved["workers"].items()}
        elif tracker.persistent is None:
            tracker.seeding, tracker.workers = None, {}
        self.is_over, self.workers, self.workers_at_start = False, tracker.workers, dict(tracker.workers)
        self._number = getattr(tracker.wrapper, "_num_iter_calls", 0) - 1
        self.draws = SamplerReplay({**GLOBAL_GENERATORS, **tracker.own_generators()}, Position(tracker.epochs()))
        if earlier is None:
            self._inner = self.draws.draw(self._iterator) if self.is_iterable else self._iterator()
        else:
            self._resume(earlier)
        self.seeding = tracker.seeding
        tracker.note_use(self)

    def _resume(self, earlier: Position) -> None:
        draws = self.draws
        with draws.replaying(earlier):
            if self.is_iterable:
                self._inner = draws.draw(self._iterator)
                for _ in range(earlier.batches):
                    self._next()
            else:
                indices = draws.indices(self._tracker.sampler)
                # With workers, torch had drawn some batches ahead.
                ahead = list(itertools.islice(indices, earlier.batches, earlier.draws - 1))
                self._inner = self._iterator(itertools.chain(ahead, indices), earlier.batches)
                draws.position.batches = earlier.batches
                is_same = earlier.checksum == self._checksum_at_start
        if not (earlier.has_all_records and (self.is_iterable or is_same)):
            why = "its sampler gave other indices than before" if earlier.has_all_records else _TOO_MANY
            warnings.warn(f"A loader does not continue exactly, because {why}.", RuntimeWarning, stacklevel=4)

    def _iterator(self, rest: Iterator[Any] | None = None, skipped: int = 0) -> Any:
        tracker, draws = self._tracker, self.draws
        self._checksum_at_start = draws.position.checksum
        if tracker.persistent is not None:
            iterator, indices = tracker.persistent
            indices.source = _starting(tracker, draws, is_asked_twice=False)
            iterator._reset(self._loader)
            return iterator
        view = copy.copy(self._loader)
        indices = _Indices(_starting(tracker, draws, self._continues) if rest is None else lambda: rest)
        if self.is_iterable:
            _note_seeding(tracker)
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


_TOO_MANY = f"it drew from the shared generators in more than {MAX_RECORDS} batches of one pass"


def _note_seeding(tracker: Tracker) -> None:
    if tracker.seeding is None:
        tracker.seeding = get_state(tracker.loader.generator or torch.default_generator)


def _starting(tracker: Tracker, draws: SamplerReplay, is_asked_twice: bool) -> Callable[[], Iterator[Any]]:
    """New workers ask twice. If they stand in for persistent ones, which ask once, the first time must draw nothing."""
    ignored = iter([True] * is_asked_twice)

    def start() -> Iterator[Any]:
        if next(ignored, False):
            return iter(())
        draws.start_over()
        indices = draws.indices(tracker.sampler)
        _note_seeding(tracker)
        return indices

    return start
