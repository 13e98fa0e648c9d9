"""Let an iterable dataset with a `state_dict` seek, instead of being read again up to the position."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.types import StateDict


def is_from_hugging_face(dataset: object) -> bool:
    return has_base_named(type(dataset), "datasets.iterable_dataset", "IterableDataset")


def _has_shuffle_buffer(stage: object) -> bool:
    inner = [*getattr(stage, "ex_iterables", ()), *filter(None, [getattr(stage, "ex_iterable", None)])]
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def can_seek(dataset: Any) -> bool:
    """Return whether the dataset has a full state. That of a shuffled Hugging Face stream lacks its buffer."""
    has_state = all(callable(getattr(type(dataset), name, None)) for name in ("state_dict", "load_state_dict"))
    is_lossy = is_from_hugging_face(dataset) and _has_shuffle_buffer(dataset._ex_iterable)
    return isinstance(dataset, IterableDataset) and has_state and not is_lossy


def accepts(dataset: Any, state: StateDict) -> bool:
    """Return whether the dataset would seek. A Hugging Face stream ignores the state of another epoch."""
    return not is_from_hugging_face(dataset) or state.get("epoch", dataset.epoch) == dataset.epoch


def forget_seek(dataset: Any) -> None:
    """Make a Hugging Face stream start from its beginning. It would start from a loaded state in every iteration."""
    if is_from_hugging_face(dataset):
        dataset._starting_state_dict = None


def dump_stream(dataset: Any) -> bytes | None:
    """Return a copy of the dataset's state, or `None` if it has none to give."""
    try:
        return pickle.dumps(dataset.state_dict())
    except Exception:  # The stream is then read again, which needs no state.
        return None


class StreamPositions:
    """The state of the stream in each worker, or as worker 0 in this process, after the batches that were yielded."""

    def __init__(self, loaded: Mapping[int, bytes] = {}, last_worker: int = -1) -> None:
        self.latest: dict[int, bytes | None] = dict(loaded)
        self.last_worker = last_worker
        # A state that stays the same from batch to batch does not hold the position.
        self._has_moved = bool(loaded)

    def record(self, worker: int, state: bytes | None) -> None:
        earlier = self.latest.get(worker)
        self._has_moved = self._has_moved or (None not in (earlier, state) and earlier != state)
        self.latest[worker], self.last_worker = state, worker

    def describe(self, random_states: Mapping[int, bytes]) -> StateDict | None:
        """Return what a checkpoint holds, or `None` if the stream has to be read again."""
        if not self._has_moved or None in self.latest.values():
            return None
        states, randoms = (
            {worker: pickle.loads(state) for worker, state in table.items() if state}
            for table in (self.latest, random_states)
        )
        return {"states": states, "random_states": randoms, "last_worker": self.last_worker}
