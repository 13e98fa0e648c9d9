"""The iterator of a tracked loader. It counts batches, and starts from a restored position."""

from __future__ import annotations

import copy
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from fabric_compat.data.iterations import IteratorWrapper, ResumePoint
from fabric_compat.data.resume import streams
from fabric_compat.data.resume.order import Order, deal_out, describe_order, list_samples
from fabric_compat.data.resume.sampler_replay import (
    END,
    FIRST_BATCH,
    MAX_RECORDS,
    Position,
    SamplerReplay,
    compute_checksum,
    read_position,
)
from fabric_compat.data.resume.samplers import (
    Indices,
    draws_only_at_start,
    find_generators,
    iterates_as,
)
from fabric_compat.data.resume.tracker import LoaderTracker
from fabric_compat.data.resume.workers import CollateWithState, RestoreWorker, ShiftedIterator
from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.utils.rng import GLOBAL_GENERATORS, get_state, get_states, preserve_states, set_state
from fabric_compat.utils.types import StateDict

T = TypeVar("T")
_OTHER_INDICES = "its sampler gave other indices than before"
_TOO_MANY_DRAWS = f"it drew from the shared generators in more than {MAX_RECORDS} batches of one epoch"


class TrackedIterator(IteratorWrapper):
    """The iterator of a tracked loader. A restore rewinds it in place."""

    draws: SamplerReplay
    # How many iterations the wrapper had counted before this one.
    _number: int
    _drew_when_started = False

    def __init__(self, tracker: LoaderTracker) -> None:
        self._tracker, self._loader = tracker, tracker.loader
        self.is_iterable = isinstance(self._loader.dataset, IterableDataset)
        self._can_seek = streams.can_seek(self._loader.dataset)
        self._persists = self._loader.persistent_workers and self._loader.num_workers > 0
        self._begin()

    def __iter__(self) -> TrackedIterator:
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

    def _next(self) -> object:
        batch: Any = self.draws.draw(lambda: next(self.inner, END)) if self.is_iterable else next(self.inner, END)
        if batch is not END:
            self.draws.position.batches += 1
            if self._loader.num_workers:
                batch, worker, self.workers[worker], stream = batch
                self._streams.record(worker, stream)
            elif self._can_seek and self.draws.position.batches == 1:
                self._record_own_stream()
        return batch

    def _record_own_stream(self) -> None:
        # After a short batch the stream has ended, and its state may be that of its next beginning.
        has_ended = getattr(getattr(self.inner, "_dataset_fetcher", None), "ended", False)
        has_drawn = self.draws.has_drawn_for_batches or self._drew_when_started
        is_usable = not has_ended and (not has_drawn or streams.is_from_hugging_face(self._loader.dataset))
        self._streams.record(0, streams.dump_stream(self._loader.dataset) if is_usable else None)

    def describe_position(self) -> StateDict:
        """Return the entries of the loader's state that belong to an iteration that is under way."""
        saves_stream = self._can_seek and (self._loader.num_workers or not self._tracker.is_dataset_saved)
        if saves_stream and not self._loader.num_workers and self.draws.position.batches:
            self._record_own_stream()
        return {
            "position": asdict(self.draws.position),
            # If so, the dataset's state elsewhere in the checkpoint holds the position, and no batch has to be skipped.
            "has_stream_moved": self.stream_at_start != self._tracker.describe_stream(),
            "streams": self._streams.describe(self.workers) if saves_stream else None,
            "seeding": self.seeding,
            "workers": self.workers_at_start if self.is_iterable else self.workers,
        }

    def _begin(self) -> None:
        tracker = self._tracker
        saved, tracker.pending = tracker.pending or {}, None
        earlier = read_position(saved["position"]) if saved.get("position") else None
        tracker.set_epochs(earlier.epochs if earlier else [])
        self._prepare_workers(saved, is_resumed=earlier is not None)
        self._number = getattr(tracker.wrapper, "_num_iter_calls", 0) - 1
        self.is_over, self.draws, self._streams = False, self._make_replay(), streams.StreamPositions()
        seeks = earlier is not None and tracker.describe_stream() is not None and saved.get("has_stream_moved", True)
        if tracker.end_seek is not None and not seeks:
            tracker.end_seek()
        if saved and not seeks:
            streams.forget_loaded_state(self._loader.dataset)
        # A Hugging Face stream that is in the checkpoint itself has loaded its state there.
        tracker.end_seek = partial(streams.forget_loaded_state, self._loader.dataset) if seeks else None
        self.stream_at_start = None if seeks else tracker.describe_stream()
        if earlier is None:
            self.inner = self.draws.draw(self._make_iterator) if self.is_iterable else self._make_iterator()
        elif self.is_iterable:
            self._resume_stream(earlier, has_sought=seeks or self._seek(saved.get("streams")))
        elif earlier.order and (earlier.order["origin"] or saved.get("is_split_anew")):
            self._resume_from_order(earlier, is_split_anew=saved.get("is_split_anew", False))
        else:
            self._replay_sampler(earlier)
        position, self.seeding = self.draws.position, tracker.seeding
        tracker.resume_point = (
            ResumePoint(position.batches + 1, (position.order or {}).get("origin", 0)) if saved else None
        )
        tracker.mark_used(self)

    def _prepare_workers(self, saved: StateDict, *, is_resumed: bool) -> None:
        tracker = self._tracker
        # Whether this iteration stands in for workers that were started earlier.
        self._continues = saved.get("seeding") is not None and (is_resumed or self._persists)
        if self._continues:
            tracker.seeding = saved["seeding"]
            tracker.workers = {worker: pickle.dumps(state) for worker, state in saved["workers"].items()}
        elif tracker.persistent is None:
            tracker.seeding, tracker.workers = None, {}
        self.workers, self.workers_at_start = tracker.workers, dict(tracker.workers)

    def _make_replay(self) -> SamplerReplay:
        own = self._tracker.find_own_generators()
        generators = later = {**GLOBAL_GENERATORS, **own}
        if self.is_iterable and self._loader.num_workers:
            later = {}
        elif not self.is_iterable and draws_only_at_start(self._tracker.sampler):
            later = own
        return SamplerReplay(generators, later, Position(self._tracker.epochs()))

    def _seek(self, saved: StateDict | None) -> bool:
        """Give the stream, or each worker's copy of it, its saved state. Return whether that was possible."""
        dataset = self._loader.dataset
        if not (
            saved and self._can_seek and all(streams.accepts(dataset, state) for state in saved["states"].values())
        ):
            return False
        states = {worker: pickle.dumps(state) for worker, state in saved["states"].items()}
        self._streams = streams.StreamPositions(states, saved["last_worker"])
        self.workers.update({worker: pickle.dumps(state) for worker, state in saved["random_states"].items()})
        if not self._loader.num_workers:
            self._tracker.end_seek = streams.seek(dataset, states[0])
        return True

    def _resume_stream(self, earlier: Position, *, has_sought: bool) -> None:
        draws = self.draws
        with draws.replaying(earlier):
            self.inner = draws.draw(partial(self._make_iterator, skipped=self._streams.last_worker + 1))
            for _ in range(0 if has_sought else earlier.batches):
                self._next()
        if has_sought:
            draws.position = copy.deepcopy(earlier)
        elif not earlier.has_all_records:
            _warn_of_inexact(_TOO_MANY_DRAWS)

    def _replay_sampler(self, earlier: Position) -> None:
        """Draw the indices again. torch's own samplers jump to the last batch that was yielded."""
        draws, source = self.draws, self._tracker.sampler
        can_jump = earlier.drawn and draws_only_at_start(source) and max(earlier.records, default=0) <= FIRST_BATCH
        jumped = earlier.batches - 1 if can_jump and earlier.batches > 1 else 0
        with draws.replaying(earlier):
            if jumped:
                indices = draws.continue_with(_jump(draws, source, jumped), jumped)
            else:
                indices = draws.indices(source, partial(_describe_order, self._loader))
            # With workers, torch had drawn some batches ahead.
            ahead = list(itertools.islice(indices, earlier.batches - jumped, earlier.draws - FIRST_BATCH - jumped))
            position = draws.position
            is_same = (
                position.last_checksum == earlier.last_checksum if jumped else position.checksum == earlier.checksum
            )
            if jumped:
                position.checksum, position.order = earlier.checksum, earlier.order
            self.inner = self._make_iterator(itertools.chain(ahead, indices), earlier.batches)
            position.batches = earlier.batches
        if not (earlier.has_all_records and is_same):
            _warn_of_inexact(_OTHER_INDICES if earlier.has_all_records else _TOO_MANY_DRAWS)

    def _resume_from_order(self, earlier: Position, *, is_split_anew: bool) -> None:
        """Deal out the rest of the saved order, which may have begun on other ranks or with another batch size."""
        order, skipped = Order(**earlier.order or {}), earlier.batches
        # The first listing leaves the sampler's own generators where the iteration would have, and they are saved so.
        with preserve_states({} if is_split_anew else self._tracker.find_own_generators()):
            samples = list_samples(order, self._loader)
        last = deal_out(samples, order, skipped=(earlier.drawn or 1) - 1, drop_last=False)
        if earlier.drawn and compute_checksum(next(last, None)) != earlier.last_checksum:
            _warn_of_inexact(f"{_OTHER_INDICES}, so its iteration starts again")
            self.inner = self._make_iterator()
            return
        if is_split_anew and (split := describe_order(self._loader)) is not None:
            order, skipped = order.continue_under(split, skipped), 0
        rest = deal_out(samples, order, skipped=skipped, drop_last=getattr(self._tracker.sampler, "drop_last", False))
        position = self.draws.position
        position.order, position.batches = dict(vars(order)), skipped
        indices = self.draws.continue_with(rest, skipped)
        if skipped:
            position.last_checksum = compute_checksum(
                next(deal_out(samples, order, skipped=skipped - 1, drop_last=False))
            )
        _record_seeding(self._tracker)
        self.inner = self._make_iterator(indices, skipped)

    def _start_seeking_stream(self, view: DataLoader[object]) -> Iterator[object]:
        """Make torch's iterator, and note whether the stream draws as it starts, beyond torch's one seed."""
        with preserve_states({**GLOBAL_GENERATORS, **find_generators(view)}):
            iter(DataLoader(range(0), generator=view.generator))  # type: ignore[arg-type]
            expected = get_states(GLOBAL_GENERATORS)
        iterator = view._get_iterator()
        self._drew_when_started = get_states(GLOBAL_GENERATORS) != expected
        return iterator

    def _make_iterator(self, rest: Iterator[object] | None = None, skipped: int = 0) -> Iterator[object]:
        tracker, draws = self._tracker, self.draws
        if tracker.persistent is not None:
            iterator, indices = tracker.persistent
            indices.source = _make_sampler_starter(tracker, draws, is_asked_twice=False)
            iterator._reset(self._loader)
            return iterator
        view = copy.copy(self._loader)
        indices = Indices(_make_sampler_starter(tracker, draws, self._continues) if rest is None else lambda: rest)
        if self.is_iterable:
            _record_seeding(tracker)
        else:
            vars(view)["sampler" if view.batch_sampler is None else "batch_sampler"] = indices
        if self._continues and (view.num_workers or not self.is_iterable):
            view.generator = torch.Generator()
            set_state(view.generator, tracker.seeding)
        if not view.num_workers:
            return self._start_seeking_stream(view) if self._can_seek else view._get_iterator()
        view.collate_fn = CollateWithState(view.collate_fn, view.batch_size, sends_stream=self._can_seek)
        sought = {worker: state for worker, state in self._streams.latest.items() if state is not None}
        view.worker_init_fn = RestoreWorker(view.worker_init_fn, dict(tracker.workers), sought, view.collate_fn)
        iterator = ShiftedIterator(view, skipped) if skipped else view._get_iterator()
        tracker.persistent = (iterator, indices) if self._persists else None
        return iterator


def _jump(draws: SamplerReplay, source: Iterable[object], batches: int) -> Iterator[object]:
    """Start a sampler and skip samples, without putting them into batches."""

    def skip(samples: Iterator[T], count: int) -> Iterator[T]:
        next(itertools.islice(samples, count, count), None)
        return samples

    if not (isinstance(source, BatchSampler) and iterates_as(source, BatchSampler)):
        return draws.draw(partial(skip, draws.draw(lambda: iter(source)), batches))
    draws.draw(lambda: None)  # A batch sampler starts the one inside it only for its first batch.
    rest = draws.draw(lambda: skip(iter(source.sampler), batches * source.batch_size))
    return iter(BatchSampler(rest, source.batch_size, source.drop_last))


def _warn_of_inexact(why: str) -> None:
    warn_user(f"A loader does not continue exactly, because {why}.", RuntimeWarning)


def _describe_order(loader: DataLoader[object]) -> StateDict | None:
    order = describe_order(loader)
    return None if order is None else dict(vars(order))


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
        indices = draws.indices(tracker.sampler, partial(_describe_order, tracker.loader))
        _record_seeding(tracker)
        return indices

    return start
