"""The base of the adapters. Each saves one kind of object, and checks a checkpoint before loading it."""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fabric_compat.checkpoint.state.restore_plan import RestorePlan
from fabric_compat.checkpoint.store.shards import is_sharded
from fabric_compat.checkpoint.store.values import encode_value
from fabric_compat.utils.rng import get_state, set_state
from fabric_compat.utils.types import StateDict


@dataclass
class StateAdapter:
    """Adapts any object with `state_dict` and `load_state_dict`.

    `place`, such as `state['model']`, names the object in errors. It is also a stored key, so its format must not
    change.
    """

    target: Any
    place: str
    # Whether large tensors differ between the ranks too.
    is_per_rank = False
    # Whether each rank needs the full state, because it saves alone.
    gathers = False

    def get_saved_state(self) -> Any:
        """Return what is saved. This and `inspect` may need every rank."""
        return self.target.state_dict()

    def inspect(self) -> None:
        """Record the object's present state, before a restore."""
        state, tensors = self.get_saved_state(), StateDict()
        with suppress(TypeError):  # A state that cannot be saved may still be restored into.
            encode_value(state, self.place, tensors.__setitem__)
        self._devices = {key: tensor.device for key, tensor in tensors.items() if not is_sharded(tensor)}
        self.before = copy.deepcopy(state)

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        # Only the object can tell whether the state fits, so it is loaded first, and put back if anything fails.
        state = plan.read_onto_devices(data, self._devices)
        plan.add_reversible(lambda: self.load(state), lambda: self.load(self.before))

    def load(self, state: StateDict) -> None:
        self.target.load_state_dict(state)


class GeneratorAdapter(StateAdapter):
    def get_saved_state(self) -> object:
        return get_state(self.target)

    def load(self, state: object) -> None:
        set_state(self.target, state)

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        if plan.has_same_ranks:
            super().plan_restore(data, plan)
        else:
            plan.report(f"the random state of {self.place}")
