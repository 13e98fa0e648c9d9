"""Check that every rank has reached a call that needs them all, before any rank blocks in its collectives.

Each rank keeps these counters in the store, where adding 0 reads a counter without waiting for it to exist:

- `<call>/<n>/<rank>` is 1 once the rank has reached its n-th call of that name, and `<call>/<n>` is their sum.
- `collectives/<rank>` and `forwards/<rank>` say how many of those the rank had begun when it last stalled.
- `waiting/<rank>` is the number, counted over all names, of the call in which the rank has had to wait.
- `ended` counts the ranks that have stopped their monitor.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from contextlib import suppress

import torch.distributed as dist

from fabric_compat.comm.abort import fail_from_thread
from fabric_compat.comm.forward_counter import get_forward_count, is_in_forward
from fabric_compat.comm.store import open_store
from fabric_compat.comm.waiting import name_ranks, read_seconds, wait_until
from fabric_compat.config.settings import COLLECTIVE_TIMEOUT_VARIABLE
from fabric_compat.internals.torch_distributed import count_collectives
from fabric_compat.utils import patches

# How long a rank waits for the others to reach a call. Within a checkpoint, `CHECKPOINT_TIMEOUT_SECONDS` applies.
CALL_TIMEOUT_SECONDS = 600.0
_HEARTBEAT_SECONDS = 1.0
_SHUTDOWN_SECONDS = 5.0
# A rank that has ended publishes this as its count of collectives, so that it is past every call.
_ENDED = 2**62


class RankMonitor:
    """Detect ranks that skipped a call.

    A stalled rank publishes its count of collectives from a heartbeat thread. If a missing rank's count is higher than
    ours, that rank is blocked in a later collective and will never arrive.
    """

    def __init__(self) -> None:
        self.group, self.pid = dist.group.WORLD, os.getpid()
        self._store = open_store("rank monitor")
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._completed_calls: Counter[str] = Counter()
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._publish_stalls, name="fabric-compat-heartbeat", daemon=True)
        self._heartbeat.start()

    def _read(self, key: str) -> int:
        return self._store.add(key, 0)

    def _publish_stalls(self) -> None:
        """Publish the counts when they have not changed for one heartbeat. A running rank causes no traffic."""
        previous = published = (-1, -1)
        with suppress(dist.DistError):
            while not self._closed.wait(_HEARTBEAT_SECONDS) and dist.group.WORLD is self.group:
                counts = count_collectives(), get_forward_count().count
                if counts == previous:
                    if counts != published:
                        self._publish(counts[0])
                        published = counts
                    self._check_forward_is_shared(counts[0])
                previous = counts

    def _publish(self, collectives: int) -> None:
        # Readers look at the collectives first, so those are written last.
        self._store.set(f"forwards/{self._rank}", str(get_forward_count().count))
        self._store.set(f"collectives/{self._rank}", str(collectives))

    def _check_forward_is_shared(self, collectives: int) -> None:
        """End the job if this rank is blocked in a forward pass that another rank has skipped.

        Each rank checks only the next rank. If any ranks have skipped the forward, one of them follows a blocked rank.
        """
        forward = get_forward_count()
        other = (self._rank + 1) % self._world_size if forward.peer is None else forward.peer
        is_blocked = collectives > forward.began_at if forward.peer is None else is_in_forward()
        has_moved_on = is_blocked and self._read(f"collectives/{other}") > forward.began_at
        if has_moved_on and self._read(f"forwards/{other}") < forward.count and forward is get_forward_count():
            self._closed.set()
            fail_from_thread(
                RuntimeError(
                    f"A forward pass needs every rank because the weights are sharded. Rank {self._rank} began one, "
                    f"but rank {other} went past it. Evaluate on all ranks, each with the same number of batches."
                )
            )

    def close(self) -> None:
        """Stop the heartbeat, and tell the other ranks that this rank will reach no further call."""
        self._closed.set()
        self._heartbeat.join()
        with suppress(dist.DistError):
            self._publish(_ENDED)
            self._store.add("ended", 1)
            if self._rank == 0:  # The store ends with rank 0, and torch prints a long trace on a rank that is too late.
                wait_until(
                    lambda: self._read("ended") >= self._world_size,
                    lambda waited: "timeout" if waited >= _SHUTDOWN_SECONDS else None,
                )

    def wait_for_all(self, call: str, because: str, advice: str, yields_to_other_calls: bool) -> None:
        """Wait until every rank has reached this call. See `require_all_ranks`."""
        number = self._completed_calls[call]
        key = f"{call}/{number}"
        try:
            self._count_arrival(key, 1)
            failure = self._wait(key, yields_to_other_calls)
            if failure is not None:  # Withdraw, so that the program can catch the error and call again.
                self._store.set(f"waiting/{self._rank}", "0")
                self._count_arrival(key, -1)
        except dist.DistError:
            failure = "rank 0 has ended"
        if failure is not None:
            raise RuntimeError(
                f"{call} needs every rank because {because}. Rank {self._rank} called it, but {failure}. "
                f"Call it on all ranks, outside any `if self.is_global_zero`{advice}."
            )
        if number:  # All ranks have left the previous call. Its keys must go, because a metric may call in every step.
            with suppress(dist.DistError):
                self._store.delete_key(f"{call}/{number - 1}/{self._rank}")
                if self._rank == 0:
                    self._store.delete_key(f"{call}/{number - 1}")
        self._completed_calls[call] += 1

    def _count_arrival(self, key: str, change: int) -> None:
        self._store.add(f"{key}/{self._rank}", change)
        self._store.add(key, change)

    def _wait(self, key: str, yields_to_other_calls: bool) -> str | None:
        """Return `None` once all ranks have arrived, or else why some will not."""
        timeout = read_seconds(COLLECTIVE_TIMEOUT_VARIABLE, CALL_TIMEOUT_SECONDS)
        next_check = min(_HEARTBEAT_SECONDS, timeout)

        def has_skipped(rank: int) -> bool:
            return self._is_ahead(rank) or (yields_to_other_calls and self._is_in_other_call(key, rank))

        def check_missing_ranks(waited: float) -> str | None:
            nonlocal next_check
            if waited <= next_check:
                return None
            next_check = min(waited * 1.5, timeout)
            missing = [rank for rank in range(self._world_size) if not self._read(f"{key}/{rank}")]
            self._store.set(f"waiting/{self._rank}", str(self._completed_calls.total() + 1))
            if skipped := [rank for rank in missing if has_skipped(rank)]:
                return f"{name_ranks(skipped)} went past it"
            if missing and waited >= timeout:
                advice = f"set {COLLECTIVE_TIMEOUT_VARIABLE} to wait longer"
                return f"{name_ranks(missing)} did not within {timeout:g} s ({advice})"
            return None

        return wait_until(lambda: self._read(key) >= self._world_size, check_missing_ranks)

    def _is_ahead(self, rank: int) -> bool:
        """Return whether `rank` has stalled in a forward pass or a collective that this rank has not begun."""
        forward = get_forward_count()
        is_in_later_forward = rank == forward.peer and self._read(f"forwards/{rank}") > forward.count
        return is_in_later_forward or self._read(f"collectives/{rank}") > count_collectives()

    def _is_in_other_call(self, key: str, rank: int) -> bool:
        return self._read(f"waiting/{rank}") > self._completed_calls.total() and not self._read(f"{key}/{rank}")


_monitor: RankMonitor | None = None


def start_heartbeat() -> RankMonitor | None:
    """Return this rank's monitor, starting it if needed, or `None` in a job of one rank."""
    global _monitor
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if _monitor is None or _monitor.group is not dist.group.WORLD:
        _monitor = RankMonitor()
        patches.RANK_MONITOR.call_at_exit(stop_heartbeat)
    return _monitor


def stop_heartbeat() -> None:
    """Close this rank's monitor. A forked process leaves the monitor of its parent alone."""
    global _monitor
    if _monitor is not None and _monitor.pid == os.getpid():
        monitor, _monitor = _monitor, None
        monitor.close()


def require_all_ranks(
    call: str,
    *,
    because: str = "the state is sharded",
    advice: str = "; `save` then writes on rank 0 only",
    yields_to_other_calls: bool = False,
) -> None:
    """Wait until every rank has reached `call`, and raise a `RuntimeError` that names the ranks that will not.

    `because` and `advice` complete the error's message. With `yields_to_other_calls`, the wait also fails as soon as a
    missing rank waits in a different call.
    """
    if (monitor := start_heartbeat()) is not None:
        monitor.wait_for_all(call, because, advice, yields_to_other_calls)
