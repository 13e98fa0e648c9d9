"""The position of one loader, as a checkpoint stores it."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable
from typing import Any, Protocol, cast

from torch.utils.data import DataLoader, IterableDataset

from fabric_compat.data.iterations import ResumePoint
from fabric_compat.data.resume.order import Order, can_list_samples, describe_order
from fabric_compat.data.resume.samplers import Indices, LoaderSettings
from fabric_compat.data.resume.streams import can_seek
from fabric_compat.internals.torch_data import _BaseDataLoaderIter
from fabric_compat.utils.rng import get_states, set_states
from fabric_compat.utils.types import StateDict, Stateful


class LiveIterator(Protocol):
    is_over: bool

    def describe_position(self) -> StateDict: ...


class LoaderTracker(LoaderSettings):
    """The position of one loader. Its state counts finished iterations under the stored key "passes"."""

    # Whether the checkpoint saves and restores the dataset's own state.
    is_dataset_saved = False

    def __init__(self, loader: DataLoader[object]) -> None:
        self.loader = loader
        # Lite's or Fabric's wrapper, which counts the iterations and sets the sampler's epoch from that count.
        self.wrapper: Any = None
        # The restored state, until an iteration starts from it.
        self.pending: StateDict | None = None
        # Where a resumed iteration has begun, until the wrapper has read it.
        self.resume_point: ResumePoint | None = None
        # If the stream has loaded a position, what keeps the next iteration from starting there too.
        self.end_seek: Callable[[], None] | None = None
        # The iterators that the program still holds, with the most recently used one last.
        self._iterators: weakref.WeakValueDictionary[int, LiveIterator] = weakref.WeakValueDictionary()
        # The generator state from which torch drew the workers' seeds, and the random state of each worker.
        self.seeding: bytes | None = None
        self.workers: dict[int, bytes] = {}
        # torch's iterator and our stand-in for its sampler, if the workers persist.
        self.persistent: tuple[_BaseDataLoaderIter, Indices] | None = None

    def describe_stream(self) -> str | None:
        """Return the state of a saved iterable dataset that is read in this process, for comparing it."""
        dataset = self.loader.dataset
        is_read_here = can_seek(dataset) and not self.loader.num_workers
        return repr(cast("Stateful", dataset).state_dict()) if self.is_dataset_saved and is_read_here else None

    def mark_used(self, current: LiveIterator) -> None:
        self._iterators.pop(id(current), None)
        self._iterators[id(current)] = current

    def end_pending_iteration(self, state: StateDict) -> None:
        if self.pending is state:
            self.pending = {**state, "position": None, "passes": state["passes"] + 1}
            self.wrapper._num_iter_calls = state["passes"] + 1

    def state_dict(self) -> StateDict:
        if self.pending is not None:
            return self.pending
        live = next((iterator for iterator in reversed(list(self._iterators.values())) if not iterator.is_over), None)
        state: StateDict = {
            "layout": self.layout(),
            "passes": getattr(self.wrapper, "_num_iter_calls", 0) - (live is not None and self.wrapper is not None),
            "position": None,
            "has_stream_moved": False,
            "streams": None,
            "epochs": self.epochs(),
            "generators": get_states(self.find_own_generators()),
            "seeding": self.seeding,
            "workers": self.workers,
            **({} if live is None else live.describe_position()),
        }
        return {**state, "workers": {worker: pickle.loads(data) for worker, data in state["workers"].items()}}

    def load_state_dict(self, state: StateDict) -> None:
        self.pending, self.persistent = state, None
        set_states(self.find_own_generators(), state["generators"])
        self.set_epochs(state["epochs"])
        if self.wrapper is not None:
            self.wrapper._num_iter_calls = state["passes"]

    def adapt_state(self, state: StateDict, shards: tuple[int, int] | None) -> StateDict | None:
        """Return a state that goes on with other settings, or `None` if the iteration has to start again.

        `shards` is how many ways the data was split and is split now, if that has changed. `state` is then rank 0's.
        """
        # The loader's own generator seeds its workers, which differ between the ranks.
        generators = {name: value for name, value in state["generators"].items() if not (shards and name[:2] == "0.")}
        restarted, position = {**restart_iteration(state), "generators": generators}, state["position"]
        if position is None or not (position["batches"] or (position.get("order") or {}).get("origin")):
            return restarted
        is_same_data = state["layout"]["len(dataset)"] == self.layout()["len(dataset)"]
        now = None if isinstance(self.loader.dataset, IterableDataset) else describe_order(self.loader)
        if not (is_same_data and now and position.get("order")):
            return None
        old = Order(**position["order"])
        if shards not in (None, (old.count, now.count)) or not can_list_samples(old, self.loader):
            return None
        # The seed of the workers was drawn before the save, and drawing it again would move the restored generator.
        seeding = state["seeding"] if shards is None else None
        return {**restarted, "position": position, "seeding": seeding, "is_split_anew": True}


def restart_iteration(state: dict[str, object]) -> StateDict:
    """Return the state of a loader that restarts the interrupted iteration."""
    return {
        **state,
        "position": None,
        "generators": {},
        "seeding": None,
        "workers": {},
        "streams": None,
        "is_split_anew": False,
    }
