"""Making sure that every rank has come to a call that needs them all, before any of them blocks in it."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import Counter
from contextlib import suppress

import torch.distributed as dist

from fabric_compat.comm.abort import fail_from_thread
from fabric_compat.comm.forward_counter import forward_passes, is_in_a_pass
from fabric_compat.comm.waiting import name_ranks, pauses, seconds_from
from fabric_compat.internals.torch_distributed import _get_default_store, collectives_entered

TIMEOUT_VARIABLE = "FABRIC_COMPAT_COLLECTIVE_TIMEOUT"
_TIMEOUT_SECONDS = 600.0
_BEAT_SECONDS = 1.0
# What a rank that has ended reports as its count of collectives.
_GONE = 2**62
_FAREWELL_SECONDS = 5.0


class RankMonitor:
    """This rank's entries in the store. Whenever it stands still, it posts how many collectives it has entered:
    a rank that has entered more than one that waits for it is itself waiting, and will never come."""

    def __init__(self) -> None:
        self.group, self.pid = dist.group.WORLD, os.getpid()
        self.store = dist.PrefixStore("fabric-compat/roll call", _get_default_store())
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.calls: Counter[str] = Counter()
        self.closed = threading.Event()
        self.beat = threading.Thread(target=self._post_standstills, name="fabric-compat-roll-call", daemon=True)
        self.beat.start()

    def _post_standstills(self) -> None:
        seen = posted = (-1, -1)
        with suppress(dist.DistError):
            while not self.closed.wait(_BEAT_SECONDS) and dist.group.WORLD is self.group:
                counts = collectives_entered(), forward_passes().count
                if counts == seen != posted:
                    self._post((posted := counts)[0])
                if counts == seen:
                    self._refuse_lone_forward(counts[0])
                seen = counts

    def _post(self, entered: int) -> None:
        self.store.set(f"passes/{self.rank}", str(forward_passes().count))
        self.store.set(f"entered/{self.rank}", str(entered))

    def _refuse_lone_forward(self, entered: int) -> None:
        """Each rank looks at the next only. If some have skipped the pass, one of them follows one that waits."""
        passes = forward_passes()
        other = (self.rank + 1) % self.world_size if passes.peer is None else passes.peer
        is_waiting = entered > passes.began_at if passes.peer is None else is_in_a_pass()
        has_moved_on = is_waiting and self._entered_by(other) > passes.began_at
        if has_moved_on and self.store.add(f"passes/{other}", 0) < passes.count and passes is forward_passes():
            self.closed.set()
            fail_from_thread(
                RuntimeError(
                    f"A forward pass needs every rank because the weights are sharded. Rank {self.rank} began one, but "
                    f"rank {other} went past it. Evaluate on all ranks, each with the same number of batches."
                )
            )

    def _entered_by(self, rank: int) -> int:
        return self.store.add(f"entered/{rank}", 0)

    def _is_past(self, rank: int) -> bool:
        passes = forward_passes()
        is_in_a_later_pass = rank == passes.peer and self.store.add(f"passes/{rank}", 0) > passes.count
        return is_in_a_later_pass or self._entered_by(rank) > collectives_entered()

    def close(self) -> None:
        self.closed.set()
        self.beat.join()
        with suppress(dist.DistError):
            self._post(_GONE)
            self.store.add("gone", 1)
            # The store ends with rank 0, and torch prints a page for whoever comes too late.
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while self.rank == 0 and self.store.add("gone", 0) < self.world_size and time.monotonic() < deadline:
                time.sleep(0.02)

    def call(self, what: str, because: str, advice: str, gives_way: bool) -> None:
        key = f"{what}/{self.calls[what]}"
        try:
            self._sign(key, 1)
            absence = self._wait(key, gives_way)
            if absence is not None:
                self.store.set(f"waits in/{self.rank}", "0")
                self._sign(key, -1)
        except dist.DistError:
            absence = "rank 0 has ended"
        if absence is not None:
            raise RuntimeError(
                f"{what} needs every rank because {because}. Rank {self.rank} called it, but {absence}. "
                f"Call it on all ranks, outside any `if self.is_global_zero`{advice}."
            )
        if self.calls[what]:  # All have left the call before, and a metric may call in every step.
            with suppress(dist.DistError):
                for suffix in (f"/{self.rank}", "")[: 1 if self.rank else 2]:
                    self.store.delete_key(f"{what}/{self.calls[what] - 1}{suffix}")
        self.calls[what] += 1

    def _waits(self, rank: int, key: str) -> bool:
        """Whether it is in another roll call than that of `key`."""
        return self.store.add(f"waits in/{rank}", 0) > self.calls.total() and not self.store.add(f"{key}/{rank}", 0)

    def _sign(self, key: str, change: int) -> None:
        self.store.add(f"{key}/{self.rank}", change)
        self.store.add(key, change)

    def _wait(self, key: str, gives_way: bool) -> str | None:
        """Return why the others are not here, or `None` once they are."""
        start, timeout = time.monotonic(), seconds_from(TIMEOUT_VARIABLE, _TIMEOUT_SECONDS)
        next_look = min(_BEAT_SECONDS, timeout)
        for pause in pauses():
            if self.store.add(key, 0) >= self.world_size:
                break
            if (waited := time.monotonic() - start) > next_look:
                next_look = min(waited * 1.5, timeout)
                absent = [rank for rank in range(self.world_size) if not self.store.add(f"{key}/{rank}", 0)]
                self.store.set(f"waits in/{self.rank}", str(self.calls.total() + 1))
                if past := [rank for rank in absent if self._is_past(rank) or (gives_way and self._waits(rank, key))]:
                    return f"{name_ranks(past)} went past it"
                if absent and waited >= timeout:
                    return f"{name_ranks(absent)} did not within {timeout:g} s (set {TIMEOUT_VARIABLE} to wait longer)"
            time.sleep(pause)
        return None


_register: RankMonitor | None = None


def start_heartbeat() -> RankMonitor | None:
    """Take part in roll calls from now on. A strategy that shards calls this on every rank."""
    global _register
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    if _register is None or _register.group is not dist.group.WORLD:
        _register = RankMonitor()
        atexit.register(stop_heartbeat)
    return _register


def stop_heartbeat() -> None:
    global _register
    if _register is not None and _register.pid == os.getpid():
        register, _register = _register, None
        register.close()


def require_all_ranks(
    what: str,
    *,
    because: str = "the state is sharded",
    advice: str = "; `save` then writes on rank 0 only",
    gives_way: bool = False,
) -> None:
    """A call that `gives_way` also fails as soon as another rank waits in a different one."""
    if (register := start_heartbeat()) is not None:
        register.call(what, because, advice, gives_way)
