"""The ranks that one process has started: find the first failure among them, and end them."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fabric_compat.comm.deadlock import describe_early_end
from fabric_compat.launch.supervisor.rank import STOP
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    CLEANUP_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
)

_SETTLE_SECONDS = 0.3
# How long another rank gets to report the exception of a rank that could not record it.
_WITNESS_SECONDS = 1.0
_EXIT_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Child:
    rank: int
    pid: int
    poll: Callable[[], int | None]


@dataclass
class ChildProcesses:
    status: StatusDirectory
    # The parent's own rank, if it is one.
    own_ranks: Sequence[int] = ()
    children: list[Child] = field(default_factory=list)
    # Once the program's own TERM handler has been called, it decides when and how each rank exits.
    was_told_to_terminate: bool = False
    _exit_times: dict[int, float] = field(default_factory=dict)
    _reaping: threading.RLock = field(default_factory=threading.RLock)

    def poll_exit_codes(self) -> dict[int, int | None]:
        with self._reaping:
            codes = {child.rank: child.poll() for child in self.children}
            for rank in (rank for rank, code in codes.items() if code is not None):
                self._exit_times.setdefault(rank, time.time())
            return codes

    def list_living(self) -> list[Child]:
        codes = self.poll_exit_codes()
        return [child for child in self.children if codes.get(child.rank) is None]

    def send(self, number: int, to: Callable[[Child], bool] = lambda child: True) -> None:
        with self._reaping:  # Once a process has been reaped, its id may belong to another.
            for child in filter(to, self.list_living()):
                with suppress(ProcessLookupError):
                    os.kill(child.pid, number)

    def handles_term(self) -> bool:
        return any(self.status.read(f"handles-term-{child.rank}") for child in self.children)

    def forward_term(self) -> None:
        """Forward SIGTERM to the children that did not get it.

        Slurm signals every process, but `kill` only the parent.
        """
        self.was_told_to_terminate = True
        since = time.time() - ANSWER_SECONDS
        time.sleep(2 * POLL_SECONDS)
        self.send(signal.SIGTERM, lambda child: (self.status.read(f"term-{child.rank}") or 0) < since)

    def has_failed(self) -> bool:
        final = [failure for failure in self._read_failures().values() if failure.is_final]
        if self.was_told_to_terminate:
            return any(
                failure.rank in self.own_ranks or not (failure.is_secondary or failure.what.startswith("exited"))
                for failure in final
            )
        return bool(final) or any(self.poll_exit_codes().values())

    def find_first_cause(self) -> Failure:
        if (cause := self._guess_cause()).is_secondary or self._may_blame_dying_rank(cause):
            time.sleep(_SETTLE_SECONDS)
            cause = self._guess_cause()
        deadline = time.monotonic() + _WITNESS_SECONDS
        while self._has_raised_silently(cause) and self.list_living() and time.monotonic() < deadline:
            time.sleep(_EXIT_POLL_SECONDS)
            cause = self._guess_cause()
        return self._blame_finished_rank(cause) if cause.is_secondary else cause

    def _has_raised_silently(self, cause: Failure) -> bool:
        """Return whether a rank has ended as an exception ends it, but left no record, as when its disk is full."""
        return cause.exit_code == 1 and self.status.failure(cause.rank) is None

    def _may_blame_dying_rank(self, cause: Failure) -> bool:
        """Return whether the failure names a rank that has not finished, and whose own end is yet to be seen."""
        culprit = cause.culprit
        return culprit is not None and culprit != cause.rank and self.status.read_finish_time(culprit) is None

    def _blame_finished_rank(self, lost_connection: Failure) -> Failure:
        """Explain a lost connection by the rank that had finished before it, if one had."""
        ranks = {*self.own_ranks, *(child.rank for child in self.children)} - self._read_failures().keys()
        exits = {rank: self._exit_times[rank] for rank, code in self.poll_exit_codes().items() if code == 0}
        times = {rank: seconds for rank in ranks if (seconds := self.status.read_finish_time(rank) or exits.get(rank))}
        first = min(times, key=times.__getitem__, default=None)
        if first is None or times[first] > lost_connection.time + _SETTLE_SECONDS:
            return lost_connection
        return replace(lost_connection, culprit=first, what=describe_early_end("a collective"))

    def _read_failures(self) -> dict[int, Failure]:
        ranks = (*self.own_ranks, *(child.rank for child in self.children))
        return {rank: failure for rank in ranks if (failure := self.status.failure(rank)) is not None}

    def _guess_cause(self) -> Failure:
        codes, recorded, now = self.poll_exit_codes(), self._read_failures(), time.time()
        # If a process is still alive long after an exception, the program caught it, so it is not the cause.
        current = {
            rank: failure
            for rank, failure in recorded.items()
            if failure.is_final or codes.get(rank) is not None or now - failure.time < CLEANUP_SECONDS
        }
        explained = {failure.culprit for failure in current.values() if failure.what.startswith("raised")}
        silent = [
            _describe_exit_code(rank, code, self._exit_times[rank])
            for rank, code in codes.items()
            if code and rank not in current and not (code == 1 and rank in explained)
        ]
        # A rank that has noticed another's death does not know how it died.
        witnesses = {rank for rank, failure in current.items() if any(dead.rank == failure.culprit for dead in silent)}
        return min(
            [*(failure for rank, failure in current.items() if rank not in witnesses), *silent] or recorded.values(),
            key=lambda failure: (failure.is_secondary, failure.time),
        )

    def end(self, *, since: float | None = None, number: int | None = STOP) -> None:
        """Signal every child to unwind its stack. Kill a child that does not respond or takes too long."""
        start = time.time()
        since, signalled_at = start if since is None else since, 0.0
        while self.list_living():
            now = time.time()
            if number is not None and now - signalled_at > POLL_SECONDS:
                signalled_at = now
                self.send(number)
            if now - start > CLEANUP_SECONDS:
                self.send(signal.SIGKILL)
            elif now - start > ANSWER_SECONDS:
                self.send(signal.SIGKILL, lambda child: not self.status.has_answered(child.rank, since))
            time.sleep(_EXIT_POLL_SECONDS)


def _describe_exit_code(rank: int, code: int, exit_time: float) -> Failure:
    if code > 0:
        return Failure(rank, f"exited with code {code}", code, time=exit_time)
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " (the system does that when memory runs out)" if -code == signal.SIGKILL else ""
    return Failure(rank, f"was killed by {name}{hint}", 128 - code, time=exit_time)
