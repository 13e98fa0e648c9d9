"""Let an iterable dataset with a `state_dict` seek, instead of being read again up to the position.

A stream that draws from the global generators is read again all the same. It may have drawn its order when it began,
and its state would not hold that.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import cast

from torch.utils.data import IterableDataset

from fabric_compat.utils.classes import has_base_named, make_subclass
from fabric_compat.utils.types import StateDict, Stateful, is_stateful


def is_from_hugging_face(dataset: object) -> bool:
    return has_base_named(type(dataset), "datasets.iterable_dataset", "IterableDataset")


def _has_shuffle_buffer(stage: object) -> bool:
    inner = [*getattr(stage, "ex_iterables", ()), *filter(None, [getattr(stage, "ex_iterable", None)])]
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def can_seek(dataset: object) -> bool:
    """Return whether the dataset has a full state. That of a shuffled Hugging Face stream lacks its buffer."""
    is_lossy = is_from_hugging_face(dataset) and _has_shuffle_buffer(vars(dataset)["_ex_iterable"])
    return isinstance(dataset, IterableDataset) and is_stateful(dataset) and not is_lossy


def accepts(dataset: object, state: StateDict) -> bool:
    """Return whether the dataset would seek. A Hugging Face stream ignores the state of another epoch."""
    epoch = getattr(dataset, "epoch", None)
    return not is_from_hugging_face(dataset) or state.get("epoch", epoch) == epoch


def forget_loaded_state(dataset: object) -> None:
    """Make a Hugging Face stream start from its beginning, whatever state it has loaded."""
    if is_from_hugging_face(dataset):
        vars(dataset)["_starting_state_dict"] = None


def seek(dataset: object, state: bytes) -> Callable[[], None]:
    """Load a state, and return the function to call before the iteration that follows the resumed one.

    Many streams keep the loaded position as a starting point, from which every later iteration would start too. So
    that function puts back each attribute that the loading has changed, the iteration has left alone, and the state
    does not show.
    """
    fields = getattr(dataset, "__dict__", {})
    before = dict(fields)
    cast("Stateful", dataset).load_state_dict(pickle.loads(state))
    loaded = {name: value for name, value in fields.items() if name not in before or value is not before[name]}

    def undo() -> None:
        at_end = dump_stream(dataset)
        for name in (name for name, value in loaded.items() if name in fields and fields[name] is value):
            if name in before:
                fields[name] = before[name]
            elif hasattr(type(dataset), name):  # The class has the default.
                del fields[name]
            if dump_stream(dataset) != at_end:
                fields[name] = loaded[name]

    return undo


def seek_in_worker(dataset: object, state: bytes) -> None:
    """Do what `seek` does, in a worker that may persist, and so iterate over its copy again."""
    own, undo, iterations = type(dataset), seek(dataset, state), itertools.count()

    def iterate(self: Iterable[object]) -> Iterator[object]:
        if next(iterations) == 1:
            undo()
        return cast("type[Iterable[object]]", own).__iter__(self)

    members = {"__iter__": iterate, "__slots__": ()}
    dataset.__class__ = make_subclass(own.__name__, (own,), module=own.__module__, reduce=None, members=members)


def dump_stream(dataset: object) -> bytes | None:
    """Return a copy of the dataset's state, or `None` if it has none to give."""
    try:
        return pickle.dumps(cast("Stateful", dataset).state_dict())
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
