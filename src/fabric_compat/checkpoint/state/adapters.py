"""One adapter for each kind of object in a state. It saves the object, and checks a checkpoint before loading it."""

from __future__ import annotations

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fabric_compat.checkpoint.state.restore_plan import RestorePlan, check_fields
from fabric_compat.checkpoint.store.shards import is_sharded
from fabric_compat.checkpoint.store.values import encode_value
from fabric_compat.data.resume.loaders import LoaderTracker, restart_iteration
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.rng import get_state, set_state
from fabric_compat.utils.types import StateDict

# Our own attributes of a metric that has been set up. See `metrics/_link.py`.
_UPDATE_ATTRIBUTES = ("_rows_by_update", "_refusal")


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

    def get_saved_state(self) -> Any:
        """Return what is saved. This and `inspect` may need every rank."""
        return self.target.state_dict()

    def inspect(self) -> None:
        """Record the object's present state, before a restore."""
        state, tensors = self.get_saved_state(), dict[str, Tensor]()
        with suppress(TypeError):  # A state that cannot be saved may still be restored into.
            encode_value(state, self.place, tensors.__setitem__)
        self._devices = {key: tensor.device for key, tensor in tensors.items() if not is_sharded(tensor)}
        self.before = copy.deepcopy(state)

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        # Only the object can tell whether the state fits, so it is loaded first, and put back if anything fails.
        state = plan.read_onto_devices(data, self._devices)
        plan.add_reversible(lambda: self.load(state), lambda: self.load(self.before))

    def load(self, state: object) -> None:
        self.target.load_state_dict(state)


class SchedulerAdapter(StateAdapter):
    """Adds the class name, because a scheduler would accept any other scheduler's state."""

    def get_saved_state(self) -> StateDict:
        return {**self.target.state_dict(), "class": type(self.target).__name__}

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        saved, own = plan.read_outline(data), type(self.target).__name__
        if (was := saved.get("class") if isinstance(saved, dict) else type(saved).__name__) != own:
            raise ValueError(f"{self.place} is of the class {own}, but was saved from {was}.")
        super().plan_restore(data, plan)

    def load(self, state: Any) -> None:
        super().load({key: value for key, value in state.items() if key != "class"})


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


class MetricAdapter(StateAdapter):
    """A torchmetrics metric or collection, whose `state_dict` leaves out what it has counted."""

    is_per_rank = True

    def metrics(self) -> dict[str, Any]:
        return {
            name: module
            for name, module in self.target.named_modules()
            if has_base_named(type(module), "torchmetrics", "Metric")
        }

    def get_saved_state(self) -> object:
        return {name: _get_counts(metric) for name, metric in self.metrics().items()}

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        check_fields(saved := plan.read_outline(data), self.before, self.place)
        for name, state in saved.items():
            check_fields(state["counts"], self.before[name]["counts"], f"{self.place}[{name!r}]")
        if plan.has_same_ranks:
            super().plan_restore(data, plan)
        else:
            plan.report(f"the counts of {self.place}")
            plan.add_change(lambda: [metric.reset() for metric in self.metrics().values()])

    def load(self, state: Any) -> None:
        for name, metric in self.metrics().items():
            stale = dict.fromkeys(
                (
                    "_computed",
                    *(attribute for attribute in (*_UPDATE_ATTRIBUTES, "_ticket") if attribute in vars(metric)),
                )
            )
            for field, value in {**stale, **state[name]["counts"], **state[name]["others"]}.items():
                setattr(metric, field, apply_to_collection(value, Tensor, Tensor.to, metric.device))


def _get_counts(metric: Any) -> dict[str, object]:
    """Return a metric's states, and the plain attributes in which wrappers such as `MinMaxMetric` keep some."""
    attributes = {**dict(metric.named_buffers(recurse=False)), **vars(metric)}
    tensors = [name for name, value in attributes.items() if isinstance(value, Tensor) and not name.startswith("_")]
    names = (*tensors, *metric._reductions, "_update_count", "_num_vals_seen", *_UPDATE_ATTRIBUTES)
    others = [name for name in names if attributes.get(name) is not None]
    return {
        "counts": metric.metric_state,
        "others": {name: attributes[name] for name in others if name not in metric.metric_state},
    }


class LoaderAdapter(StateAdapter):
    target: LoaderTracker
    is_per_rank = True

    def inspect(self) -> None:
        pass

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        state, layout = plan.read_full(data), self.target.layout()
        if not isinstance(state, dict) or "layout" not in state:
            raise ValueError(f"{self.place} is a loader, but something else was saved under that name.")
        changed = [f"{name} was {was}" for name, was in state["layout"].items() if was != layout[name]]
        if changed or not plan.has_same_ranks:
            why = f" ({', '.join(changed)})" if changed else ""
            plan.report(f"the position of {self.place}{why}, which starts its iteration again")
            state = restart_iteration(state) | {"layout": layout}
        plan.add_change(lambda: self.load(state))
