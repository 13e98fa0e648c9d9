"""Save a scheduler, whose `state_dict` is nearly its `__dict__` and so may hold functions and other schedulers."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from fabric_compat.checkpoint.state.adapters import StateAdapter
from fabric_compat.checkpoint.state.restore_plan import RestorePlan
from fabric_compat.checkpoint.store.values import read_outline
from fabric_compat.utils.types import StateDict, is_stateful

# Stored in the place of code, and of an optimizer or a model. On a restore, the live scheduler provides those.
_LIVE = "<from the live object>"


class SchedulerAdapter(StateAdapter):
    """Adds the class name, because a scheduler would accept any other scheduler's state."""

    def get_saved_state(self) -> StateDict:
        return {**_replace_objects(self.target.state_dict()), "class": type(self.target).__name__}

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        saved, own = read_outline(data), type(self.target).__name__
        if (was := saved.get("class") if isinstance(saved, dict) else type(saved).__name__) != own:
            raise ValueError(f"{self.place} is of the class {own}, but was saved from {was}.")
        super().plan_restore(data, plan)

    def load(self, state: StateDict) -> None:
        saved = {key: value for key, value in state.items() if key != "class"}
        super().load(_put_objects_back(saved, self.target.state_dict(), self.place))


def _is_left_to_live_object(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, (type, partial, Optimizer, Module))


def _replace_objects(value: Any) -> Any:
    if _is_left_to_live_object(value):
        return _LIVE
    if is_stateful(value):
        return _replace_objects(value.state_dict())
    if type(value) is dict:
        return {key: _replace_objects(item) for key, item in value.items()}
    return type(value)(map(_replace_objects, value)) if type(value) in (list, tuple) else value


def _put_objects_back(saved: Any, live: Any, place: str) -> Any:
    """Reverse `_replace_objects`. An object with a state loads its own."""
    if isinstance(saved, str) and saved == _LIVE:
        if not _is_left_to_live_object(live):
            raise ValueError(f"{place} was a function or an object, which is not saved. Set it before the restore.")
        return live
    if is_stateful(live) and isinstance(saved, dict):
        live.load_state_dict(_put_objects_back(saved, live.state_dict(), place))
        return live
    if type(saved) not in (dict, list, tuple):
        return saved
    own = dict(enumerate(live)) if isinstance(live, (list, tuple)) else live if isinstance(live, dict) else {}
    pairs = saved.items() if isinstance(saved, dict) else enumerate(saved)
    items = {key: _put_objects_back(item, own.get(key), f"{place}[{key!r}]") for key, item in pairs}
    return items if isinstance(saved, dict) else type(saved)(items.values())
