"""One adapter for each kind of object in a state. It saves the object, and checks a checkpoint before loading it."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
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


def is_stateful(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))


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

    def metrics(self, class_name: str = "Metric") -> dict[str, Any]:
        return {
            name: module
            for name, module in self.target.named_modules()
            if has_base_named(type(module), "torchmetrics", class_name)
        }

    def _to_template_name(self, name: str) -> str:
        """Return the name of the metric of which a `MetricTracker` has made this one a copy, or else `name`."""
        for tracker in self.metrics("MetricTracker"):
            name = re.sub(_match_step(tracker), r"\1_base_metric", name)
        return name

    def _resize_trackers(self, names: Collection[str]) -> None:
        for name, tracker in self.metrics("MetricTracker").items():
            steps = max((int(found[2]) for key in names if (found := re.match(_match_step(name), key))), default=0)
            while tracker.n_steps != steps:
                tracker.increment() if tracker.n_steps < steps else tracker._modules.popitem()
            tracker._increment_called = steps > 0

    def get_saved_state(self) -> object:
        return {name: _get_counts(metric) for name, metric in self.metrics().items()}

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        saved, expected = plan.read_outline(data), dict.fromkeys(map(self._to_template_name, self.before))
        is_dict = isinstance(saved, dict)
        check_fields(dict.fromkeys(map(self._to_template_name, saved)) if is_dict else saved, expected, self.place)
        for name, state in saved.items():
            own = self.before[self._to_template_name(name)]
            check_fields(state["counts"], own["counts"], f"{self.place}[{name!r}]")
        if plan.has_same_ranks:
            super().plan_restore(data, plan)
        else:
            plan.report(f"the counts of {self.place}")
            plan.add_change(lambda: [metric.reset() for metric in self.metrics().values()])

    def load(self, state: Any) -> None:
        self._resize_trackers(state)
        for name, metric in self.metrics().items():
            stale = dict.fromkeys(
                (
                    "_computed",
                    *(attribute for attribute in (*_UPDATE_ATTRIBUTES, "_ticket") if attribute in vars(metric)),
                )
            )
            for field, value in {**stale, **state[name]["counts"], **state[name]["others"]}.items():
                setattr(metric, field, apply_to_collection(value, Tensor, Tensor.to, metric.device))


def _match_step(tracker: str) -> str:
    """Return the pattern of the names of a tracker's steps, with a group for its own name and one for the number."""
    return rf"^({re.escape(tracker and tracker + '.')})(\d+)(?=\.|$)"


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
