"""The ranks that one process has started: finding the first cause among them, and ending them."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from fabric_compat.launch.supervisor.rank import STOP
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    CLEANUP_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
)

_SETTLE_SECONDS = 0.3
_GLANCE_SECONDS = 0.02


@dataclass(frozen=True)
class Child:
    rank: int
    pid: int
    poll: Callable[[], int | None]


@dataclass
class ChildProcesses:
    ledger: StatusDirectory
    # The parent's own rank, if it is one.
    own_ranks: Sequence[int] = ()
    children: list[Child] = field(default_factory=list)
    # Once the program's own TERM handler has been called, it decides when and how each rank exits.
    was_told_to_terminate: bool = False
    _reaping: threading.RLock = field(default_factory=threading.RLock)

    def exit_codes(self) -> dict[int, int | None]:
        with self._reaping:
            return {child.rank: child.poll() for child in self.children}

    def living(self) -> list[Child]:
        codes = self.exit_codes()
        return [child for child in self.children if codes.get(child.rank) is None]

    def send(self, number: int, to: Callable[[Child], bool] = lambda child: True) -> None:
        with self._reaping:  # An id is ours only until its process has been reaped.
            for child in filter(to, self.living()):
                with suppress(ProcessLookupError):
                    os.kill(child.pid, number)

    def handles_term(self) -> bool:
        return any(self.ledger.read(f"handles-term-{child.rank}") for child in self.children)

    def forward_term(self) -> None:
        """A scheduler sends it to every process, and `kill` only to this one. Each rank should get it once."""
        self.was_told_to_terminate = True
        since = time.time() - ANSWER_SECONDS
        time.sleep(2 * POLL_SECONDS)
        self.send(signal.SIGTERM, lambda child: (self.ledger.read(f"term-{child.rank}") or 0) < since)

    def has_failed(self) -> bool:
        final = [failure for failure in self._noted().values() if failure.is_final]
        if self.was_told_to_terminate:
            return any(
                each.rank in self.own_ranks or not (each.is_secondary or each.what.startswith("exited"))
                for each in final
            )
        return bool(final) or any(self.exit_codes().values())

    def first_cause(self) -> Failure:
        if (cause := self._likeliest()).is_secondary:
            time.sleep(_SETTLE_SECONDS)
            return self._likeliest()
        return cause

    def _noted(self) -> dict[int, Failure]:
        ranks = (*self.own_ranks, *(child.rank for child in self.children))
        return {rank: failure for rank in ranks if (failure := self.ledger.failure(rank)) is not None}

    def _likeliest(self) -> Failure:
        codes, noted, now = self.exit_codes(), self._noted(), time.time()
        # An old exception in a process that lives on was caught, and is the cause of nothing.
        current = {
            rank: each
            for rank, each in noted.items()
            if each.is_final or codes.get(rank) is not None or now - each.time < CLEANUP_SECONDS
        }
        silent = [_from_exit_code(rank, code, now) for rank, code in codes.items() if code and rank not in current]
        return min([*current.values(), *silent] or noted.values(), key=lambda each: (each.is_secondary, each.time))

    def end(self, *, since: float | None = None, number: int | None = STOP) -> None:
        """Have every child unwind. Kill one that does not answer, or takes too long."""
        start = time.time()
        since, told = start if since is None else since, 0.0
        while self.living():
            now = time.time()
            if number is not None and now - told > POLL_SECONDS:
                told = now
                self.send(number)
            if now - start > CLEANUP_SECONDS:
                self.send(signal.SIGKILL)
            elif now - start > ANSWER_SECONDS:
                self.send(signal.SIGKILL, lambda child: not self.ledger.has_answered(child.rank, since))
            time.sleep(_GLANCE_SECONDS)


def _from_exit_code(rank: int, code: int, now: float) -> Failure:
    if code > 0:
        return Failure(rank, f"exited with code {code}", code, time=now)
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    hint = " (the system does that when memory runs out)" if -code == signal.SIGKILL else ""
    return Failure(rank, f"was killed by {name}{hint}", 128 - code, time=now)
