"""Save and restore the state of a loader's workers. Each batch carries its worker's state back."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch.utils.data import DataLoader, get_worker_info

from fabric_compat.data.resume.streams import dump_stream, is_from_hugging_face, seek_in_worker
from fabric_compat.internals.torch_data import _MultiProcessingDataLoaderIter
from fabric_compat.utils.rng import GLOBAL_GENERATORS, StateProbe, set_states
from fabric_compat.utils.types import StateDict


class CollateWithState:
    """Adds to each batch its worker's number, its random state, and the state of its stream.

    The states are sent as bytes, which `pin_memory` skips. Only the worker's own rank unpickles them.
    """

    def __init__(
        self, collate: Callable[[list[object]], object], batch_size: int | None, *, sends_stream: bool
    ) -> None:
        self._collate, self._batch_size, self._sends_stream = collate, batch_size, sends_stream
        self._probes: dict[str, StateProbe] = {}
        self._last_sent: tuple[StateDict, bytes] = ({}, b"")

    def start(self) -> None:
        """Note the worker's random state before it reads anything."""
        self._probes = {name: StateProbe(generator) for name, generator in GLOBAL_GENERATORS.items()}
        self._update_random_state()

    def _update_random_state(self) -> bool:
        states = {name: probe.read() for name, probe in self._probes.items()}
        if has_changed := states != self._last_sent[0]:
            self._last_sent = states, pickle.dumps(states)
        return has_changed

    def __call__(self, samples: list[object]) -> list[object]:
        batch, worker = self._collate(samples), get_worker_info()
        assert worker is not None
        if self._update_random_state() and not is_from_hugging_face(worker.dataset):
            self._sends_stream = False
        # After a short batch the stream has ended, and its state may be that of its next beginning.
        is_short = self._batch_size is not None and len(samples) < self._batch_size
        stream = dump_stream(worker.dataset) if self._sends_stream and not is_short else None
        return [batch, worker.id, self._last_sent[1], stream]


@dataclass(frozen=True)
class RestoreWorker:
    initialise: Callable[[int], None] | None
    # By the number of the worker.
    random_states: Mapping[int, bytes]
    streams: Mapping[int, bytes]
    # The worker gets this and its own collate function in one pickle, so they are still the same object.
    collate: CollateWithState

    def __call__(self, worker: int) -> None:
        if self.initialise is not None:
            self.initialise(worker)
        if worker in self.streams:
            seek_in_worker(getattr(get_worker_info(), "dataset", None), self.streams[worker])
        if worker in self.random_states:
            set_states(GLOBAL_GENERATORS, pickle.loads(self.random_states[worker]))
        self.collate.start()


class ShiftedIterator(_MultiProcessingDataLoaderIter):
    """An iterator that assigns its first batch to the worker whose turn it is after `skipped` batches."""

    def __init__(self, loader: DataLoader[object], skipped: int) -> None:
        self._shift = skipped % loader.num_workers
        super().__init__(loader)

    def _try_put_index(self) -> None:
        for _ in range(self._shift):
            next(self._worker_queue_idx_cycle)
        self._shift = 0
        super()._try_put_index()
