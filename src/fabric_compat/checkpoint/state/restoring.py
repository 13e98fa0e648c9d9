"""Restoring one checkpoint on all ranks, or on none."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from fabric_compat.checkpoint.state.restore_plan import Reading
from fabric_compat.checkpoint.state.snapshot import Branch, filled, saved_fields
from fabric_compat.checkpoint.store.directory import CheckpointDirectory, Commit
from fabric_compat.checkpoint.store.payload import Payload
from fabric_compat.comm.coordinator import Coordinator
from fabric_compat.comm.data_axis import get_data_shards
from fabric_compat.utils import rng

_NOTHING = Branch({}, "", {})


def restored(series: CheckpointDirectory, number: int, trees: Mapping[str, Branch], team: Coordinator) -> Any:
    """The main state: filled if `trees` has it, else as plain values. The process is rewound if it has side state."""
    reading, state = team.run_on_all(lambda: _read(series, number, trees, team))
    try:
        team.run_on_all(reading.run_trials)
    except Exception:
        reading.undo_trials()
        raise
    if reading.reports and team.rank == 0:
        message = f"Resuming from {series.path(number)} is not exact. Not restored: {'; '.join(reading.reports)}."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    team.run_on_all(reading.finish)
    return state


def _shards_saved(series: CheckpointDirectory, number: int, commit: Commit, team: Coordinator) -> list[int]:
    """The data shard of each rank that wrote. What a rank keeps for itself belongs to its shard."""
    if len(commit.ranks) == 1:  # Also one host of a `MultihostCheckpoint`.
        return [0]
    with Payload(series, number, commit, team.rank if team.rank < len(commit.ranks) else 0) as payload:
        return payload.tree.get("data_shards") or list(range(len(commit.ranks)))


def _read(
    series: CheckpointDirectory, number: int, trees: Mapping[str, Branch], team: Coordinator
) -> tuple[Reading, Any]:
    commit = series.commit_of(number)
    saved = _shards_saved(series, number, commit, team)
    now = (team.size > 1 and get_data_shards()) or list(range(team.size))
    has_same_ranks = max(saved) == max(now)
    source = team.rank if saved == now else saved.index(now[team.rank]) if has_same_ranks else 0
    claimed: set[int] = set()
    with Payload(series, number, commit, source) as payload:
        reading, data = Reading(payload, has_same_ranks=has_same_ranks), payload.tree["state"]
        state = filled(trees["state"], data, reading, claimed) if "state" in trees else reading.whole(data)
        counted = saved_fields(payload.tree["metrics"], reading)
        for place in counted.keys() & trees.get("metrics", _NOTHING).children.keys():
            filled(trees["metrics"].children[place], counted[place], reading, claimed)
        if "side" in trees:
            _rewind_side_state(trees["side"], payload.tree["side"], reading, claimed)
            if has_same_ranks:
                generators = reading.whole(payload.tree["random"])
                reading.then(lambda: rng.set_states(rng.get_process_generators(), generators))
            elif "state" in trees or trees["side"].children:
                unit = (
                    "process(es)" if all(len(set(names)) == len(names) for names in (saved, now)) else "data shard(s)"
                )
                reading.report(f"the random state, since it was saved on {max(saved) + 1} {unit}, not {max(now) + 1}")
    return reading, state


def _rewind_side_state(side: Branch, data: Any, reading: Reading, claimed: set[int]) -> None:
    """A reader may leave out side state, but not add any."""
    wanted = {**data, "value": [pair for pair in data["value"] if reading.outline(pair[0]) in side.children]}
    filled(side, wanted, reading, claimed, is_side=True)
