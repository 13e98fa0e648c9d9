"""The objects in a state: how each is saved, and how it is checked against a checkpoint before it is changed."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fabric_compat.checkpoint.state.restore_plan import Reading, check_fields
from fabric_compat.data.resume.loaders import LoaderTracker, restart_iteration
from fabric_compat.utils.rng import get_state, set_state

# What a metric that is set up notes about its updates.
_NOTES = ("_rows_by_update", "_refusal")


@dataclass
class Part:
    """Anything with `state_dict` and `load_state_dict`."""

    target: Any
    place: str
    # Whether large tensors differ between the ranks too.
    is_per_rank = False

    def saved(self) -> Any:
        """This and `look` may need every rank."""
        return self.target.state_dict()

    def look(self) -> None:
        """Before a restore."""
        self.before = copy.deepcopy(self.saved())

    def plan(self, data: Any, reading: Reading) -> None:
        # Only the object itself can tell whether the state fits, so it goes first and can be put back.
        state = reading.whole(data)
        reading.try_first(lambda: self.load(state), lambda: self.load(self.before))

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)


class SchedulerPart(Part):
    """It would take any other scheduler's state as well."""

    def saved(self) -> Any:
        return {**self.target.state_dict(), "class": type(self.target).__name__}

    def plan(self, data: Any, reading: Reading) -> None:
        saved, own = reading.outline(data), type(self.target).__name__
        if (was := saved.get("class") if isinstance(saved, dict) else type(saved).__name__) != own:
            raise ValueError(f"{self.place} is of the class {own}, but was saved from {was}.")
        super().plan(data, reading)

    def load(self, state: Any) -> None:
        super().load({key: value for key, value in state.items() if key != "class"})


class GeneratorPart(Part):
    def saved(self) -> Any:
        return get_state(self.target)

    def load(self, state: Any) -> None:
        set_state(self.target, state)

    def plan(self, data: Any, reading: Reading) -> None:
        if reading.has_same_ranks:
            super().plan(data, reading)
        else:
            reading.report(f"the random state of {self.place}")


class MetricPart(Part):
    """A torchmetrics metric or collection, whose `state_dict` leaves out what it has counted."""

    is_per_rank = True

    def metrics(self) -> dict[str, Any]:
        return {name: module for name, module in self.target.named_modules() if is_of(module, "torchmetrics", "Metric")}

    def saved(self) -> Any:
        return {name: _counts_of(metric) for name, metric in self.metrics().items()}

    def plan(self, data: Any, reading: Reading) -> None:
        check_fields(saved := reading.outline(data), self.before, self.place)
        for name, state in saved.items():
            check_fields(state["counts"], self.before[name]["counts"], f"{self.place}[{name!r}]")
        if reading.has_same_ranks:
            super().plan(data, reading)
        else:
            reading.report(f"the counts of {self.place}")
            reading.then(lambda: [metric.reset() for metric in self.metrics().values()])

    def load(self, state: Any) -> None:
        for name, metric in self.metrics().items():
            stale = dict.fromkeys(
                ("_computed", *(attribute for attribute in (*_NOTES, "_ticket") if attribute in vars(metric)))
            )
            for field, value in {**stale, **state[name]["counts"], **state[name]["others"]}.items():
                setattr(metric, field, apply_to_collection(value, Tensor, Tensor.to, metric.device))


def _counts_of(metric: Any) -> dict[str, Any]:
    """Wrappers such as `MinMaxMetric` and `Running` keep some of theirs in plain attributes."""
    held = {**dict(metric.named_buffers(recurse=False)), **vars(metric)}
    tensors = [name for name, value in held.items() if isinstance(value, Tensor) and not name.startswith("_")]
    names = (*tensors, *metric._reductions, "_update_count", "_num_vals_seen", *_NOTES)
    others = [name for name in names if held.get(name) is not None]
    return {
        "counts": metric.metric_state,
        "others": {name: held[name] for name in others if name not in metric.metric_state},
    }


class LoaderPart(Part):
    target: LoaderTracker
    is_per_rank = True

    def look(self) -> None:
        pass

    def plan(self, data: Any, reading: Reading) -> None:
        state, layout = reading.whole(data), self.target.layout()
        if not isinstance(state, dict) or "layout" not in state:
            raise ValueError(f"{self.place} is a loader, but something else was saved under that name.")
        changed = [f"{name} was {was}" for name, was in state["layout"].items() if was != layout[name]]
        if changed or not reading.has_same_ranks:
            why = f" ({', '.join(changed)})" if changed else ""
            reading.report(f"the position of {self.place}{why}, which starts its pass again")
            state = restart_iteration(state) | {"layout": layout}
        reading.then(lambda: self.load(state))


def is_of(value: object, package: str, name: str) -> bool:
    """By name, since the package may be missing or exist in two copies."""
    return any(base.__name__ == name and package in base.__module__ for base in type(value).__mro__)
