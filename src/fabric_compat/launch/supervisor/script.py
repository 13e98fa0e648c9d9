"""Supervise `ddp`, where the script is the first rank of its machine and runs itself again for each other rank."""

from __future__ import annotations

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from subprocess import Popen

from fabric_compat.config.settings import PARENT_VARIABLE
from fabric_compat.launch.supervisor.child_processes import Child, ChildProcesses
from fabric_compat.launch.supervisor.rank import ChildRank, Parent, ThisRank, is_in_collective
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    CLEANUP_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
)
from fabric_compat.utils.exiting import call_after_exit_handlers, print_to_stderr

_this_rank: ThisRank | None = None


def join_parent() -> None:
    """Put this process under its parent's supervision, if `start_scripts` started it."""
    global _this_rank
    if (text := os.environ.pop(PARENT_VARIABLE, None)) is not None:
        folder, pid, first = json.loads(text)
        _this_rank = ChildRank(
            StatusDirectory(folder), first + int(os.environ["LOCAL_RANK"]), Parent(pid, f"rank {first}")
        )
        _this_rank.hook_into_exit(_this_rank.finish)


def record_failures() -> AbstractContextManager[None]:
    return _this_rank.recording_failures() if _this_rank is not None and _this_rank.is_this_process else nullcontext()


def list_finished_children() -> list[int]:
    """Return the ranks that this process has started and that have exited without an error."""
    return _this_rank.list_finished_children() if isinstance(_this_rank, _FirstRank) else []


def start_scripts(start: Callable[[], Sequence[Popen[bytes]]], rank: int) -> None:
    """Call `start`, which starts the ranks that follow `rank`, and supervise them until this process ends."""
    global _this_rank
    status = StatusDirectory.create()
    os.environ[PARENT_VARIABLE] = json.dumps([status.folder, os.getpid(), rank])
    try:
        started = start()
    finally:
        del os.environ[PARENT_VARIABLE]
    children = [Child(rank + index, process.pid, process.poll) for index, process in enumerate(started, 1)]
    _this_rank = _FirstRank(ChildProcesses(status, [rank], children))


class _FirstRank(ThisRank):
    def __init__(self, processes: ChildProcesses) -> None:
        super().__init__(processes.status, processes.own_ranks[0])
        self._processes = processes
        self._signals = SignalTap()
        self._deciding = threading.Lock()
        self._is_decided = False
        self._final_message: str | None = None
        self.listen()
        self.hook_into_exit(self._wait_for_children)
        call_after_exit_handlers(self._print_final_message)
        threading.Thread(target=self._watch, name="fabric-compat-watch", daemon=True).start()

    def _watch(self) -> None:
        while not self._is_decided:
            cause = self._handle_signals(self._signals.wait(POLL_SECONDS))
            if self._end_if_failed(cause):
                self.end()

    def _handle_signals(self, signals: set[int]) -> Failure | None:
        if signal.SIGTERM in signals:
            if not self._signals.program_handles_term:
                return Failure(self.rank, "received SIGTERM", 128 + signal.SIGTERM)
            self._processes.forward_term()
        if signal.SIGINT in signals and signal.getsignal(signal.SIGINT) == self.on_interrupt:
            # The program may catch KeyboardInterrupt, so step in only if the main thread is blocked and never raises
            # it.
            start = time.time()
            while not self.status.has_answered(self.rank, start - ANSWER_SECONDS):
                is_stuck = is_in_collective() or self._processes.has_failed()
                if time.time() - start > (ANSWER_SECONDS if is_stuck else CLEANUP_SECONDS):
                    return Failure.from_error(self.rank, KeyboardInterrupt(), is_final=True)
                time.sleep(POLL_SECONDS)
        return None

    def _end_if_failed(self, cause: Failure | None = None) -> bool:
        with self._deciding:
            if self._is_decided or not (cause or self._processes.has_failed()):
                return self._exit_status is not None
            first = cause or self._processes.find_first_cause()
            self.set_exit_status(first.exit_code, lambda: self._kill_and_describe(first))
            self._processes.end()
            self._is_decided = True
            return True

    def _kill_and_describe(self, cause: Failure) -> str:
        self._processes.send(signal.SIGKILL)
        self.status.close()
        return f"{'' if cause.is_printed else cause.traceback}{cause}"

    def list_finished_children(self) -> list[int]:
        return [rank for rank, code in self._processes.poll_exit_codes().items() if code == 0]

    def _wait_for_children(self) -> None:
        self.status.post_finish(self.rank)
        while not self._end_if_failed():
            if not self._processes.list_living() or self._end_after_caught_error():
                with self._deciding:
                    self._is_decided = not self._processes.has_failed() or self._final_message is not None
                if self._is_decided:
                    return
            time.sleep(POLL_SECONDS / 5)

    def _end_after_caught_error(self) -> bool:
        """End the other ranks if `run` failed only here and the script caught the error.

        The script's exit code stands.
        """
        own = self.status.failure(self.rank)
        if own is None or own.is_secondary or self._processes.was_told_to_terminate:
            return False
        others = [self.status.failure(child.rank) for child in self._processes.list_living()]
        if all(others) or time.time() - own.time < ANSWER_SECONDS:
            return False
        with self._deciding:
            self._is_decided, self._final_message = True, str(own)
            self._processes.end()
        return True

    def _print_final_message(self) -> None:
        if self.is_this_process and self._exit_status is None:
            self.status.close()
            if self._final_message is not None:
                print_to_stderr(self._final_message)
