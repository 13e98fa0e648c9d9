"""Watch a rank from a background thread, and end the job when a deadlock is proven.

1. The thread looks twice a second whether the rank is blocked (`observing.py`). A running rank causes no traffic.
2. A blocked rank posts what it waits for (`state_board.py`), and so does a rank that ends.
3. The rank whose post makes all ranks blocked checks whether any can go on (`deadlock.py`).
4. If none can, a rank that waits in one of our own calls raises an error there (`all_ranks.py`). Without such a rank,
   every blocked rank ends the job.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch.distributed as dist

from fabric_compat.comm.abort import Cause, abort_job, find_cause, is_job_failing
from fabric_compat.comm.deadlock import Call, Collective, RankState, Wait, describe_early_end
from fabric_compat.comm.forward_counter import get_forward_count
from fabric_compat.comm.observing import ThreadObserver, is_gpu_waiting_for_ranks, read_collectives
from fabric_compat.comm.state_board import StateBoard
from fabric_compat.comm.store import has_server_ended, try_to_open_store
from fabric_compat.comm.waiting import wait_until
from fabric_compat.utils import patches

STORE_NAME = "rank monitor"
_HEARTBEAT_SECONDS = 0.5
# How many heartbeats a deadlock has to last, which gives a rank that has just gone on the time to say so.
_CONFIRMING_BEATS = 3
# The same for a wait on rank 0 after its store has gone, in which case the ranks cannot compare their states.
_CONFIRMING_BEATS_WITHOUT_STORE = 20
# How long rank 0 keeps the store for the others after it has finished, and after an error or `sys.exit`.
_LINGER_SECONDS, _HURRIED_LINGER_SECONDS = 5.0, 0.3
# No rank can finish one of these before all have begun it.
_SYNCHRONIZING = ("barrier", "all_reduce", "all_gather", "reduce_scatter")


class RankMonitor:
    """The monitor of this process. It holds neither the process group nor its store, so both can be destroyed."""

    def __init__(self) -> None:
        self._group, self.pid = weakref.ref(dist.group.WORLD), os.getpid()
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self.board = StateBoard(self._rank, self._world_size)
        self._observer = ThreadObserver()
        self._posting = threading.Lock()
        self._is_in_call = False
        self._errors: tuple[Cause, ...] = ()
        self._was_run_cut_short = False
        self._stall: object | None = None
        self._stalled_state: RankState | None = None
        self._deadlocked_beats = 0
        self._last_contact = 0.0
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._watch, name="fabric-compat-heartbeat", daemon=True)
        self._heartbeat.start()

    @property
    def is_current(self) -> bool:
        return (group := self._group()) is not None and group is dist.group.WORLD

    def _make_state(
        self, waits: tuple[Wait, ...], begun: dict[str, int] | None, can_give_up: bool = False
    ) -> RankState:
        if waits and self._observer.may_other_thread_communicate():
            begun = None
        return RankState(waits, begun, can_give_up, get_forward_count(), self._errors)

    def _watch(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS) and self.is_current:
            # The program may destroy the process group at any moment, and the store's host may be killed.
            with suppress(OSError, RuntimeError, ValueError), self._posting:
                if not self._is_in_call and (cause := self._take_heartbeat()) is not None:
                    self._closed.set()
                    abort_job(cause)

    def _take_heartbeat(self) -> Cause | None:
        if (store := try_to_open_store(STORE_NAME)) is None:
            return None
        if (stall := self._observer.find_stall()) != self._stall:
            self._stall, self._stalled_state = stall, None if stall is None else self._describe_stall()
            self._deadlocked_beats = 0
        if (state := self._stalled_state) is None and self.board.own_state is None:
            return None
        if time.monotonic() - self._last_contact > 2 * _HEARTBEAT_SECONDS and has_server_ended(store):
            return None if state is None else self._confirm(self._blame_host(state), _CONFIRMING_BEATS_WITHOUT_STORE)
        self.board.post(store, state)
        tally = self.board.read_tally(store)
        # Until a rank has ended, the host cannot be about to leave, and need not be probed.
        self._last_contact = 0.0 if tally.ended else time.monotonic()
        if tally.blocked + tally.ended < self._world_size:
            return self._confirm(self.board.read_stranding(store, tally), _CONFIRMING_BEATS)
        deadlock = self.board.read_deadlock(store)
        if deadlock is None or deadlock.version != tally.version or deadlock.absent:
            return self._confirm(None, _CONFIRMING_BEATS)
        return self._confirm(deadlock.cause, _CONFIRMING_BEATS)

    def _describe_stall(self) -> RankState | None:
        collectives, begun = read_collectives()
        waits = self._observer.list_waits(collectives)
        return self._make_state(waits, begun) if waits else None

    def _blame_host(self, state: RankState) -> Cause | None:
        """Return the cause if this rank waits for rank 0, which has left with the store."""
        needs_host = all(
            isinstance(wait, Collective) and 0 in wait.ranks and (wait.name in _SYNCHRONIZING or len(wait.ranks) == 2)
            for wait in state.waits
        )
        return Cause(0, describe_early_end(str(state.waits[0]))) if needs_host else None

    def _confirm(self, cause: Cause | None, beats: int) -> Cause | None:
        self._deadlocked_beats = 0 if cause is None else self._deadlocked_beats + 1
        return cause if self._deadlocked_beats > beats else None

    def post_call(self, store: dist.Store, call: Call | None, *, can_give_up: bool = False) -> None:
        """Post that the rank waits in `call`, or with `None` that it has left it."""
        with self._posting:
            if call is None or not self._is_in_call:
                self._is_in_call, self._stall, self._stalled_state = call is not None, None, None
                self.board.post(
                    store, None if call is None else self._make_state((call,), read_collectives()[1], can_give_up)
                )

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Remember an error that leaves the block. If the program catches it, it may explain a later deadlock."""
        self._was_run_cut_short = True
        try:
            yield
        except Exception as error:
            self._errors += (find_cause(error, self._rank),)
            raise
        self._errors, self._was_run_cut_short = (), False

    def close(self) -> None:
        """Stop the heartbeat, and tell the other ranks that this rank will begin no further collective."""
        is_hurried = self._was_run_cut_short or hasattr(sys, "last_value")
        if self.is_current and not is_hurried:
            # The heartbeat goes on meanwhile, because the last collectives may be ones that no other rank begins.
            self._observer.is_polling_gpu = True
            wait_until(lambda: is_job_failing() or not is_gpu_waiting_for_ranks(), lambda _: None)
        self._closed.set()
        self._heartbeat.join(_LINGER_SECONDS)
        if self.is_current and not is_job_failing():
            with suppress(dist.DistError):
                self._sign_off(_HURRIED_LINGER_SECONDS if is_hurried else _LINGER_SECONDS)

    def _sign_off(self, linger_seconds: float) -> None:
        state = self._make_state((), read_collectives()[1])
        if (store := try_to_open_store(STORE_NAME)) is None or has_server_ended(store):
            return
        self.board.post(store, state)
        if self._rank == 0:  # The store ends with rank 0, and another rank may still be reading from it.
            wait_until(
                lambda: is_job_failing() or self.board.read_tally(store).ended >= self._world_size,
                lambda waited: "timeout" if waited >= linger_seconds else None,
            )


_monitor: RankMonitor | None = None


def start_heartbeat() -> RankMonitor | None:
    """Return this rank's monitor, starting it if needed, or `None` in a job of one rank."""
    global _monitor
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if _monitor is None or not _monitor.is_current:
        _monitor = RankMonitor()
        # This runs before the earlier exit handler in which Fabric destroys an NCCL group.
        patches.RANK_MONITOR.call_at_exit(stop_heartbeat)
    return _monitor


def record_errors_of_run() -> AbstractContextManager[None]:
    return nullcontext() if _monitor is None else _monitor.recording_errors()


def stop_heartbeat() -> None:
    """Close this rank's monitor. A forked process leaves the monitor of its parent alone."""
    global _monitor
    if _monitor is not None and _monitor.pid == os.getpid():
        monitor, _monitor = _monitor, None
        monitor.close()
