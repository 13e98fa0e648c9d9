"""The adapter that stores what torchmetrics metrics have counted."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import starmap
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fabric_compat.checkpoint.state.adapters import StateAdapter
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, check_fields
from fabric_compat.checkpoint.store.values import read_outline
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.types import StateDict

if TYPE_CHECKING:
    from torchmetrics import Metric

# Our own attributes of a metric that has been set up. See `metrics/_link.py`.
_UPDATE_ATTRIBUTES = ("_rows_by_update", "_refusal")
# By the name of torchmetrics' reduction, how the counts of two ranks become those of one.
_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_min": torch.minimum,
    "dim_zero_max": torch.maximum,
}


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
        saved, expected = read_outline(data), dict.fromkeys(map(self._to_template_name, self.before))
        is_dict = isinstance(saved, dict)
        check_fields(
            dict.fromkeys(map(self._to_template_name, saved)) if is_dict else saved,
            expected,
            self.place,
            keeps_missing=plan.keeps_missing,
        )
        for name, state in saved.items():
            own = self.before[self._to_template_name(name)]
            check_fields(state["counts"], own["counts"], f"{self.place}[{name!r}]")
        if plan.has_same_ranks:
            super().plan_restore(data, plan)
        else:
            self._plan_takeover(plan.read_full(data), plan)

    def _plan_takeover(self, first: StateDict, plan: RestorePlan) -> None:
        """Spread the saved ranks' counts over this job's ranks, so that `compute` combines each of them once."""
        metrics, shares = self.metrics(), plan.inherited_counts[self.place]
        templates = {name: metrics[self._to_template_name(name)] for name in first}
        # A metric that does not sync is not combined by `compute`, so it is rank 0's, as other values are.
        synced = {name: metric for name, metric in templates.items() if metric.sync_on_compute}
        counts = ((metric, *pair) for name, metric in synced.items() for pair in first[name]["counts"].items())
        if plan.saved_shards > plan.shards and not all(starmap(_can_merge, counts)):
            plan.report(f"the counts of {self.place}, which are not sums, extremes or lists")
            plan.add_change(lambda: [metric.reset() for metric in self.metrics().values()])
            return
        merged = {
            name: _merge_counts(metric, first[name], [share[name] for share in shares])
            for name, metric in synced.items()
        }
        plan.add_change(lambda: self.load(first | merged))

    def load(self, state: StateDict) -> None:
        self._resize_trackers(state)
        for name, metric in (pair for pair in self.metrics().items() if pair[0] in state):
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


def _get_counts(metric: Metric) -> dict[str, object]:
    """Return a metric's states, and the plain attributes in which wrappers such as `MinMaxMetric` keep some."""
    attributes = {**dict(metric.named_buffers(recurse=False)), **vars(metric)}
    tensors = [name for name, value in attributes.items() if isinstance(value, Tensor) and not name.startswith("_")]
    names = (*tensors, *metric._reductions, "_update_count", "_num_vals_seen", *_UPDATE_ATTRIBUTES)
    others = [name for name in names if attributes.get(name) is not None]
    return {
        "counts": metric.metric_state,
        "others": {name: attributes[name] for name in others if name not in metric.metric_state},
    }


def _name_reduction(metric: Metric, name: str) -> str:
    return getattr(metric._reductions[name], "__name__", "")


def _can_merge(metric: Metric, name: str, value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, Tensor) and _name_reduction(metric, name) in _MERGES)


def _merge_counts(metric: Metric, first: StateDict, shares: Sequence[StateDict]) -> StateDict:
    """Return the state of a rank that takes over these ranks' counts. What does not add up is the `first` rank's."""
    counts = copy.deepcopy({name: metric._defaults[name] for name in first["counts"]})
    for name in counts if shares else ():
        values = [share["counts"][name] for share in shares]
        if len(values) == 1:
            counts[name] = values[0]
        elif all(isinstance(value, list) for value in values):
            counts[name] = [item for value in values for item in value]
        else:
            counts[name] = reduce(_MERGES[_name_reduction(metric, name)], values)
    others = {**first["others"], "_update_count": sum(share["others"].get("_update_count", 0) for share in shares)}
    if "_rows_by_update" in others:
        others["_rows_by_update"] = [-1]  # The order of the samples is no longer known.
    others["_refusal"] = next((share["others"]["_refusal"] for share in shares if "_refusal" in share["others"]), None)
    return {"counts": counts, "others": {name: value for name, value in others.items() if value is not None}}
