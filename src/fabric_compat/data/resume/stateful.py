"""Resume torchdata's `StatefulDataLoader` inside the wrapper of `setup_dataloaders`.

The loader knows its position, but not the wrapper's count of epochs, nor how Fabric's sampler wrapper drew its indices.
"""

from __future__ import annotations

from typing import Any

from torch.utils.data import Dataset

from fabric_compat.data.resume.samplers import LoaderSettings, find_generators
from fabric_compat.data.samplers import is_sampler_wrapper
from fabric_compat.utils.classes import has_base_named, put_mixin_first
from fabric_compat.utils.rng import GLOBAL_GENERATORS, get_states, preserve_states, set_states
from fabric_compat.utils.types import StateDict


def is_stateful_loader(value: object) -> bool:
    return has_base_named(type(getattr(value, "_dataloader", None)), "torchdata", "StatefulDataLoader")


class _RecordsStart(Dataset[object]):
    """A mixin for the dataset inside Fabric's sampler wrapper, which lists the indices when an iteration starts."""

    _sampler: object
    states_at_start: StateDict | None = None
    is_replaying = False

    def reset(self) -> None:
        generators = {**GLOBAL_GENERATORS, **find_generators(self._sampler)}
        if self.is_replaying:
            set_states(generators, self.states_at_start or {})
        self.states_at_start = get_states(generators)
        super().reset()  # type: ignore[misc]


class StatefulLoader(LoaderSettings):
    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._stateful = wrapper, wrapper._dataloader
        self.loader = self._stateful
        self._start = _RecordsStart()
        for sampler in filter(is_sampler_wrapper, self._list_samplers()):
            self._start = sampler.dataset
            self._start.__class__ = put_mixin_first(_RecordsStart, self._start.__class__)

    def layout(self) -> StateDict:
        # A loader that `setup_dataloaders` has rebuilt keeps its batch size only in its batch sampler.
        return {**super().layout(), "batch_size": getattr(self.sampler, "batch_size", None)}

    def state_dict(self) -> StateDict:
        iterator = self._stateful._iterator
        is_under_way = iterator is not None and not (iterator._finished or self._stateful._initial_iter_for_state_dict)
        return {
            "layout": self.layout(),
            # Asking a loader that has not started would start it, before the wrapper has set the epoch.
            "own_state": None if iterator is None else self._stateful.state_dict(),
            "passes": self._wrapper._num_iter_calls - is_under_way,
            "epochs": self.epochs(),
            "generators": get_states(self.find_own_generators()),
            "sampler_start": self._start.states_at_start,
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._wrapper._num_iter_calls, self._start.states_at_start = state["passes"], state["sampler_start"]
        self.set_epochs(state["epochs"])
        self._stateful.load_state_dict(state["own_state"] or {})
        if state["own_state"] is not None:
            # This makes the iterator. If that were left to the loop, it would draw from the restored generators.
            self._start.is_replaying = True
            try:
                with preserve_states(GLOBAL_GENERATORS):
                    self._stateful.state_dict()
            finally:
                self._start.is_replaying = False
        set_states(self.find_own_generators(), state["generators"])
