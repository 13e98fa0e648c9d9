"""The keys of the store in which blocked ranks post their states, and find the proof of a deadlock.

- `state/<rank>` is the rank's pickled `RankState`, or `None` once it runs again.
- `tally` packs three counts into one number, so that a single `add` changes and reads them all.
- `deadlock` is written by the rank whose post made all ranks blocked, if their states prove one.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from fabric_compat.comm.abort import Cause
from fabric_compat.comm.deadlock import Call, Collective, RankState, find_deadlock, find_stranding

# A count of ranks fits below this.
COUNT_LIMIT = 2**19


class Tally(NamedTuple):
    blocked: int
    ended: int
    # How many posts there have been.
    version: int


class Deadlock(NamedTuple):
    version: int
    cause: Cause
    # For each rank that has to give up its call, the ranks that will not reach that call.
    absent: dict[int, list[int]]


class StateBoard:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self.own_state: RankState | None = None
        self.own_version = 0
        # The version of the tally at which `read_stranding` last looked, and what it found.
        self._stranding: tuple[int, Cause | None] = (-1, None)

    def post(self, store: dist.Store, state: RankState | None) -> None:
        """Post what this rank waits for, or `None` if it runs. Posting the same state again costs nothing."""
        if state == self.own_state:
            return
        store.set(f"state/{self._rank}", pickle.dumps(state))  # type: ignore[arg-type]
        tally = _unpack(store.add("tally", COUNT_LIMIT**2 + _weigh(state) - _weigh(self.own_state)))
        self.own_state, self.own_version = state, tally.version
        if tally.blocked and tally.blocked + tally.ended == self._world_size:
            self._look_for_deadlock(store, tally)

    def _look_for_deadlock(self, store: dist.Store, tally: Tally) -> None:
        posted = store.multi_get([f"state/{rank}" for rank in range(self._world_size)])
        states = [state for data in posted if (state := pickle.loads(data)) is not None]
        if len(states) == self._world_size and (cause := find_deadlock(states)) is not None:
            absent = _list_absent_ranks(states)
            store.set("deadlock", pickle.dumps(Deadlock(tally.version, cause, absent)))  # type: ignore[arg-type]

    def read_tally(self, store: dist.Store) -> Tally:
        return _unpack(store.add("tally", 0))

    def read_deadlock(self, store: dist.Store) -> Deadlock | None:
        """Return the latest deadlock, if this rank's present state is part of it."""
        deadlock: Deadlock | None = pickle.loads(store.get("deadlock")) if store.check(["deadlock"]) else None
        return deadlock if deadlock is not None and deadlock.version >= self.own_version else None

    def read_stranding(self, store: dist.Store, tally: Tally) -> Cause | None:
        """Return the cause if this rank waits in a collective that an ended rank has never begun."""
        own = self.own_state
        if own is None or not tally.ended or not all(isinstance(wait, Collective) for wait in own.waits):
            return None
        if self._stranding[0] != tally.version:
            states = self.read_states(store, sorted({rank for wait in own.waits for rank in wait.ranks}))
            ended = {rank: state for rank, state in states.items() if state is not None and not state.waits}
            self._stranding = tally.version, find_stranding(own, self._rank, ended, self._world_size)
        return self._stranding[1]

    def read_states(self, store: dist.Store, ranks: Sequence[int]) -> dict[int, RankState | None]:
        keys = {rank: f"state/{rank}" for rank in ranks}
        return {rank: pickle.loads(store.get(key)) if store.check([key]) else None for rank, key in keys.items()}


def _list_absent_ranks(states: Sequence[RankState]) -> dict[int, list[int]]:
    calls = {rank: wait for rank, state in enumerate(states) for wait in state.waits if isinstance(wait, Call)}
    absent = {call: [rank for rank in call.ranks if calls.get(rank) != call] for call in set(calls.values())}
    volunteers = [rank for rank in calls if states[rank].can_give_up]
    return {rank: absent[calls[rank]] for rank in volunteers or calls}


def _weigh(state: RankState | None) -> int:
    return 0 if state is None else 1 if state.waits else COUNT_LIMIT


def _unpack(number: int) -> Tally:
    return Tally(number % COUNT_LIMIT, number // COUNT_LIMIT % COUNT_LIMIT, number // COUNT_LIMIT**2)
