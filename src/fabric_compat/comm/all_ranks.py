"""Wait in the store until every rank has reached a call, and name the ranks that never will.

This happens before any rank blocks in the call's collectives, so a call that only some ranks make raises an error that
the program can catch. Each rank adds to one key, `<call>/<n>` for its n-th call of that name, and polls it.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from fabric_compat.comm.abort import FINISHED_ATTRIBUTE, Cause, abort_job
from fabric_compat.comm.deadlock import Call
from fabric_compat.comm.rank_monitor import STORE_NAME, RankMonitor, start_heartbeat
from fabric_compat.comm.state_board import COUNT_LIMIT
from fabric_compat.comm.store import open_store
from fabric_compat.comm.waiting import name_ranks, read_timeout, wait_until
from fabric_compat.config.settings import COLLECTIVE_TIMEOUT_VARIABLE

# The values of `sum_over_ranks` are below this, so that the sum and the count of ranks fit into one key.
VALUE_LIMIT = 2**24
_CHECK_SECONDS = 0.5


class _Absence(NamedTuple):
    # Completes "Rank 0 called it, but".
    reason: str
    cause: Cause
    # Whether the rank of the cause has ended.
    has_finished: bool = False


class _Calls:
    """The calls of one process group. Holding its store keeps that alive until the other ranks have read the last."""

    def __init__(self) -> None:
        self._store = open_store(STORE_NAME)
        self._completed: Counter[str] = Counter()

    def wait(
        self, monitor: RankMonitor, name: str, value: int, group: dist.ProcessGroup | None, can_give_up: bool
    ) -> int | _Absence:
        """Return the sum of the ranks' values once all have arrived, or else why some will not."""
        is_world = group is None or group is dist.group.WORLD
        ranks: Sequence[int] = range(dist.get_world_size()) if is_world else tuple(dist.get_process_group_ranks(group))
        series = name if group is None or is_world else f"{name}/{group.group_name}"
        number = self._completed[series]
        try:
            outcome = self._wait(monitor, Call(name, ranks, f"{series}/{number}"), 1 + value * COUNT_LIMIT, can_give_up)
        except dist.DistError:
            return _Absence("rank 0 has ended", Cause(0, f"ended before {name}"), has_finished=True)
        if isinstance(outcome, int):
            self._completed[series] += 1
            if number and dist.get_rank() == ranks[0]:  # All ranks have left the previous call.
                self._store.delete_key(f"{series}/{number - 1}")
        return outcome

    def _wait(self, monitor: RankMonitor, call: Call, arrival: int, can_give_up: bool) -> int | _Absence:
        total, timeout = self._store.add(call.key, arrival), read_timeout()
        next_check, has_posted = min(_CHECK_SECONDS, timeout / 2), False

        def have_all_arrived() -> bool:
            nonlocal total
            if total % COUNT_LIMIT < len(call.ranks):
                total = self._store.add(call.key, 0)
            return total % COUNT_LIMIT >= len(call.ranks)

        def check_other_ranks(waited: float) -> _Absence | None:
            nonlocal next_check, has_posted
            if waited < next_check:
                return None
            next_check, has_posted = waited + _CHECK_SECONDS, True
            monitor.post_call(self._store, call, can_give_up=can_give_up)
            return self._find_absence(monitor, call, timeout if waited >= timeout else None)

        try:
            absence = wait_until(have_all_arrived, check_other_ranks)
            if absence is None or have_all_arrived():
                return total // COUNT_LIMIT
            self._store.add(call.key, -arrival)  # Withdraw, so that the program can catch the error and call again.
            return absence
        finally:
            if has_posted:
                with suppress(dist.DistError):
                    monitor.post_call(self._store, None)

    def _find_absence(self, monitor: RankMonitor, call: Call, expired_timeout: float | None) -> _Absence | None:
        board = monitor.board
        if (deadlock := board.read_deadlock(self._store)) is not None and dist.get_rank() in deadlock.absent:
            culprit = board.read_states(self._store, [deadlock.cause.rank])[deadlock.cause.rank]
            reason = f"{name_ranks(deadlock.absent[dist.get_rank()])} went past it"
            return _Absence(reason, deadlock.cause, has_finished=culprit is not None and not culprit.waits)
        if expired_timeout is None and not board.read_tally(self._store).ended:
            return None
        states = board.read_states(self._store, call.ranks)
        if ended := [rank for rank, state in states.items() if state is not None and not state.waits]:
            return _Absence(f"{name_ranks(ended)} went past it", Cause(ended[0], f"finished before {call}"), True)
        late = [rank for rank, state in states.items() if state is None or call not in state.waits]
        if expired_timeout is None or not late:
            return None
        within = f"within {expired_timeout:g} s (set {COLLECTIVE_TIMEOUT_VARIABLE} to wait longer)"
        return _Absence(f"{name_ranks(late)} did not {within}", Cause(late[0], f"did not reach {call} {within}"))


_calls: WeakKeyDictionary[RankMonitor, _Calls] = WeakKeyDictionary()


def _wait_for_ranks(
    name: str, value: int = 0, group: dist.ProcessGroup | None = None, *, can_give_up: bool = False
) -> int | _Absence:
    if (monitor := start_heartbeat()) is None:
        return value
    if monitor not in _calls:
        _calls[monitor] = _Calls()
    return _calls[monitor].wait(monitor, name, value, group, can_give_up)


def sum_over_ranks(
    value: int, call: str, *, because: str, advice: str = "", group: dist.ProcessGroup | None = None
) -> int:
    """Do what `require_all_ranks` does, and return the sum of the ranks' values. This never waits for a GPU."""
    outcome = _wait_for_ranks(call, value, group)
    if isinstance(outcome, _Absence):
        error = RuntimeError(
            f"{call} needs every rank because {because}. Rank {dist.get_rank()} called it, but {outcome.reason}. "
            f"Call it on all ranks, outside any `if self.is_global_zero`{advice}."
        )
        if outcome.has_finished:
            vars(error)[FINISHED_ATTRIBUTE] = outcome.cause.rank
        raise error
    return outcome


def require_all_ranks(
    call: str, *, because: str = "the state is sharded", advice: str = "; `save` then writes on rank 0 only"
) -> None:
    """Wait until every rank has reached `call`, and raise a `RuntimeError` that names the ranks that will not.

    `because` and `advice` complete the error's message.
    """
    sum_over_ranks(0, call, because=because, advice=advice)


def do_all_ranks_reach(call: str) -> bool:
    """Wait as `require_all_ranks` does, for a call that this rank can do without. Return whether all have come."""
    return not isinstance(_wait_for_ranks(call, can_give_up=True), _Absence)


def require_all_ranks_or_abort(call: str) -> None:
    """Do what `require_all_ranks` does, but end the job instead of raising an error that the caller would swallow."""
    if isinstance(outcome := _wait_for_ranks(call), _Absence):
        abort_job(outcome.cause)
        while True:  # The supervisor is about to end this process.
            time.sleep(_CHECK_SECONDS)
