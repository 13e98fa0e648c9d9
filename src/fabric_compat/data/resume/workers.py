"""Save and restore the random state of a loader's workers. Each batch carries its worker's state back."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch.utils.data import DataLoader, get_worker_info

from fabric_compat.internals.torch_data import _MultiProcessingDataLoaderIter
from fabric_compat.launch.preemption import exit_only_on_parent_signal
from fabric_compat.utils.rng import GLOBAL_GENERATORS, get_states, set_states


@dataclass(frozen=True)
class CollateWithRngState:
    collate: Callable[[object], object]

    def __call__(self, samples: list[object]) -> list[object]:
        batch, worker = self.collate(samples), get_worker_info()
        assert worker is not None
        # The state is sent as bytes, which `pin_memory` skips. Only the worker's own rank unpickles it.
        return [batch, worker.id, pickle.dumps(get_states(GLOBAL_GENERATORS))]


@dataclass(frozen=True)
class RestoreWorkerRng:
    initialise: Callable[[int], None] | None
    states: Mapping[int, bytes]
    is_shielded: bool

    def __call__(self, worker: int) -> None:
        if self.is_shielded:
            exit_only_on_parent_signal()
        if self.initialise is not None:
            self.initialise(worker)
        if worker in self.states:
            set_states(GLOBAL_GENERATORS, pickle.loads(self.states[worker]))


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
