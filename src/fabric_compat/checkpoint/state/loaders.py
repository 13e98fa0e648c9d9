"""The adapters that store the position of a loader. `data/resume` tracks it."""

from __future__ import annotations

from fabric_compat.checkpoint.state.adapters import StateAdapter
from fabric_compat.checkpoint.state.restore_plan import RestorePlan
from fabric_compat.checkpoint.store.values import encode_value
from fabric_compat.data.resume.stateful import StatefulLoader
from fabric_compat.data.resume.tracker import LoaderTracker, restart_iteration
from fabric_compat.utils.types import StateDict


class LoaderAdapter(StateAdapter):
    target: LoaderTracker
    is_per_rank = True

    def get_saved_state(self) -> StateDict:
        state = self.target.state_dict()
        try:
            encode_value(state.get("streams"), self.place, lambda *_: None)
        except TypeError:  # Without its state, a stream is read again up to the position.
            return {**state, "streams": None}
        return state

    def inspect(self) -> None:
        pass

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        state, layout = plan.read_full(data), self.target.layout()
        if not isinstance(state, dict) or "layout" not in state:
            raise ValueError(f"{self.place} is a loader, but something else was saved under that name.")
        changed = {name: was for name, was in state["layout"].items() if was != layout[name]}
        if changed or not plan.has_same_ranks:
            shards = None if plan.has_same_ranks else (plan.saved_shards, plan.shards)
            adapted = self.target.adapt_state(state, shards)
            if adapted is None:
                why = f" ({', '.join(f'{name} was {was}' for name, was in changed.items())})" if changed else ""
                plan.report(f"the position of {self.place}{why}, which starts its iteration again")
            elif state["workers"] and plan.has_same_ranks:
                plan.report(f"the random state of the workers of {self.place}")
            state = (adapted or restart_iteration(state)) | {"layout": layout}
        plan.add_change(lambda: self.load(state))


class StatefulLoaderAdapter(StateAdapter):
    target: StatefulLoader
    is_per_rank = True

    def inspect(self) -> None:
        pass

    def plan_restore(self, data: object, plan: RestorePlan) -> None:
        state = plan.read_full(data)
        if not isinstance(state, dict) or "own_state" not in state:
            raise ValueError(f"{self.place} is a loader with a state of its own, but something else was saved there.")
        if not plan.has_same_ranks or state["layout"] != self.target.layout():
            plan.report(f"the position of {self.place}, which starts its iteration again")
            state |= {"own_state": None, "generators": {}}
        plan.add_change(lambda: self.load(state))
