"""Restore one checkpoint on all ranks, or on none."""

from __future__ import annotations

from collections.abc import Mapping

from fabric_compat.checkpoint.state.freezing import plan_freezing
from fabric_compat.checkpoint.state.restore_plan import RestorePlan, read_fields
from fabric_compat.checkpoint.state.snapshot import Branch, fill_state, list_modules
from fabric_compat.checkpoint.store.directory import CheckpointDirectory, Commit
from fabric_compat.checkpoint.store.payload import Payload
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.comm.data_axis import get_data_shards
from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.utils import rng
from fabric_compat.utils.devices import flush_xla, list_used_gpus
from fabric_compat.utils.types import Json

_NOTHING = Branch({}, "", {})


def restore_checkpoint(
    folder: CheckpointDirectory, number: int, trees: Mapping[str, Branch], coordinator: Coordinator
) -> object:
    """Return the main state, filled if `trees` has it and as plain values otherwise. Side state is rewound in place."""
    plan, state = coordinator.run_on_all(lambda: _plan_restore(folder, number, trees, coordinator))
    try:
        coordinator.run_on_all(plan.run_reversible)
    except Exception:
        plan.undo_reversible()
        raise
    if plan.reports and coordinator.rank == 0:
        message = f"Resuming from {folder.path(number)} is not exact. Not restored: {'; '.join(plan.reports)}."
        warn_user(message, RuntimeWarning)
    coordinator.run_on_all(plan.finish)
    flush_xla()
    return state


def _read_data_shards(folder: CheckpointDirectory, number: int, commit: Commit, coordinator: Coordinator) -> list[int]:
    """Return the data shard of each rank that saved. A rank's own state belongs to its data shard."""
    if len(commit.ranks) == 1:  # Also one host of a `MultihostCheckpoint`.
        return [0]
    with Payload(folder, number, commit, coordinator.rank if coordinator.rank < len(commit.ranks) else 0) as payload:
        return payload.tree.get("data_shards") or list(range(len(commit.ranks)))


def _plan_restore(
    folder: CheckpointDirectory, number: int, trees: Mapping[str, Branch], coordinator: Coordinator
) -> tuple[RestorePlan, object]:
    commit = folder.read_commit(number)
    saved = _read_data_shards(folder, number, commit, coordinator)
    now = (coordinator.size > 1 and get_data_shards()) or list(range(coordinator.size))
    has_same_ranks = max(saved) == max(now)
    source = coordinator.rank if saved == now else saved.index(now[coordinator.rank]) if has_same_ranks else 0
    claimed: set[int] = set()
    with Payload(folder, number, commit, source) as payload:
        # A job whose models are on the CPU gets no tensor on a GPU, even if the machine has one.
        may_use_gpu = bool(list_used_gpus()) or not list_modules(trees)
        plan, data = RestorePlan(payload, has_same_ranks=has_same_ranks, may_use_gpu=may_use_gpu), payload.tree["state"]
        state = fill_state(trees["state"], data, plan, claimed) if "state" in trees else plan.read_full(data)
        counted = read_fields(payload.tree["metrics"], plan)
        for place in counted.keys() & trees.get("metrics", _NOTHING).children.keys():
            fill_state(trees["metrics"].children[place], counted[place], plan, claimed)
        if "side" in trees:
            _rewind_side_state(trees["side"], payload.tree["side"], plan, claimed)
            for module in list_modules(trees):
                if (freezing := payload.tree.get("freezing", {}).get(module.place)) is not None:
                    plan_freezing(module.target, module.place, freezing, plan)
            if has_same_ranks:
                generators = plan.read_full(payload.tree["random"])
                plan.add_change(lambda: rng.set_process_states(generators))
            elif "state" in trees or trees["side"].children:
                unit = (
                    "process(es)" if all(len(set(names)) == len(names) for names in (saved, now)) else "data shard(s)"
                )
                plan.report(f"the random state, since it was saved on {max(saved) + 1} {unit}, not {max(now) + 1}")
    return plan, state


def _rewind_side_state(side: Branch, data: Json, plan: RestorePlan, claimed: set[int]) -> None:
    """Rewind the side state. The program may leave out saved side state, but cannot add any."""
    wanted = {**data, "value": [pair for pair in data["value"] if plan.read_outline(pair[0]) in side.children]}
    fill_state(side, wanted, plan, claimed, is_side_state=True)
