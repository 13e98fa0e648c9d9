"""The part of the supervisor that runs inside each rank."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import NoReturn

from fabric_compat.comm.abort import Cause, last_line, mark_job_as_failing, set_abort_handler
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    CLEANUP_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
)
from fabric_compat.launch.supervisor.workers import end_workers_with_their_rank
from fabric_compat.utils import patches
from fabric_compat.utils.exiting import call_after_exit_handlers, exit_now
from fabric_compat.utils.saves import list_running_saves, wait_for_saves

# The signal that stops a rank. A program may answer SIGTERM by requeueing its job, whereas SIGURG does nothing by
# default.
STOP = getattr(signal, "SIGURG", signal.SIGTERM)


class Stopped(SystemExit):
    """Raised in a rank to unwind its stack, because another rank has failed."""


@dataclass(frozen=True)
class Parent:
    pid: int
    name: str
    is_direct: bool = True

    def is_alive(self) -> bool:
        if self.is_direct:
            return os.getppid() == self.pid
        try:
            os.kill(self.pid, 0)
        except OSError:
            return False
        return True


class ThisRank:
    """Record this process's failure in the status directory, and unwind the process when it is told to stop."""

    def __init__(self, status: StatusDirectory, rank: int) -> None:
        self.status, self.rank = status, rank
        self._pid = os.getpid()
        self._unwinding = False
        self._exit_status: tuple[int, Callable[[], str | None]] | None = None
        self._exit_lock = threading.Lock()

    @property
    def is_this_process(self) -> bool:
        """Whether this is the rank itself, and not a loader's worker, which inherits these hooks by fork."""
        return os.getpid() == self._pid

    def listen(self) -> None:
        set_abort_handler(self._on_abort)
        end_workers_with_their_rank()
        if threading.current_thread() is threading.main_thread():
            patches.SUPERVISOR.set_signal_handler(STOP, self._on_stop)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                patches.SUPERVISOR.set_signal_handler(signal.SIGINT, self.on_interrupt)

    def _on_abort(self, cause: Cause) -> None:
        self.status.post_failure(self.rank, Failure.from_cause(self.rank, cause))

    def _on_stop(self, *_: object) -> None:
        mark_job_as_failing()
        self.status.post_answer(self.rank)
        # A `finally` or `except` block that is already running may be saving a checkpoint.
        if not self._unwinding and sys.exc_info()[1] is None:
            self._unwinding = True
            raise Stopped(1)

    def on_interrupt(self, *_: object) -> None:
        if self.is_this_process:
            self.status.post_answer(self.rank)
        raise KeyboardInterrupt

    def record_failure(self, error: BaseException, *, is_final: bool) -> None:
        is_clean_exit = isinstance(error, Stopped) or (isinstance(error, SystemExit) and not error.code)
        if self.is_this_process and not is_clean_exit:
            self._unwinding = self._unwinding or is_final
            self.status.post_failure(self.rank, Failure.from_error(self.rank, error, is_final=is_final))

    @contextmanager
    def recording_failures(self) -> Iterator[None]:
        """Record an exception that leaves the block.

        Hydra and others catch what `run` raises, and exit with only a code.
        """
        self.status.post_failure(self.rank, None)
        try:
            yield
        except BaseException as error:
            self.record_failure(error, is_final=False)
            raise

    def hook_into_exit(self, at_exit: Callable[[], None]) -> None:
        """Record uncaught exceptions and call `at_exit` on exit. This is for a rank that runs a whole script."""
        earlier = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            self._unwinding = True
            if isinstance(error, KeyboardInterrupt):
                _hide_secondary_errors(error)
            if not (self.is_this_process and Failure.from_error(self.rank, error, is_final=True).is_secondary):
                earlier(kind, error, trace)
            self.record_failure(error, is_final=True)

        def on_exit() -> None:
            self._unwinding = True
            if self.is_this_process:
                at_exit()

        patches.SUPERVISOR.set_attribute(sys, "excepthook", excepthook)
        patches.SUPERVISOR.call_at_exit(on_exit)
        call_after_exit_handlers(self.exit_if_ended)

    def set_exit_status(self, code: int, line: Callable[[], str | None]) -> None:
        mark_job_as_failing()
        self._exit_status = self._exit_status or (code, line)

    def end(self) -> NoReturn:
        """Make the main thread unwind, or exit if it does not.

        Call this from another thread, after `set_exit_status`.
        """
        start = time.time()
        while (waited := time.time() - start) < CLEANUP_SECONDS:
            if waited > ANSWER_SECONDS and not self.status.has_answered(self.rank, start):
                break
            if signal.getsignal(STOP) == self._on_stop:
                signal.pthread_kill(threading.main_thread().ident or 0, STOP)
            time.sleep(POLL_SECONDS)
        self._exit()

    def exit_if_ended(self) -> None:
        if self._exit_status is not None and self.is_this_process:
            self._exit()

    def _may_finish_save(self) -> bool:
        return bool(list_running_saves()) and self.status.has_rank_raised()

    def _exit(self) -> NoReturn:
        assert self._exit_status is not None
        with self._exit_lock:
            if self._may_finish_save():
                wait_for_saves(CLEANUP_SECONDS)
            exit_now(self._exit_status[0], self._exit_status[1]())


def _hide_secondary_errors(error: BaseException) -> None:
    """Hide the connection error behind an interrupt, which a rank notices only when its collective breaks."""
    while (earlier := error.__context__) is not None:
        if Failure.from_error(0, earlier, is_final=False).is_secondary:
            error.__suppress_context__ = True
        error = earlier


def is_in_collective() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.distributed")


class ChildRank(ThisRank):
    """A rank that our launcher started. It exits if the parent is killed."""

    def __init__(self, status: StatusDirectory, rank: int, parent: Parent) -> None:
        super().__init__(status, rank)
        self._parent = parent
        self._signals = SignalTap(claims_term=False)
        self._handles_term = False
        self.listen()
        threading.Thread(target=self._watch_parent, name="fabric-compat-watch", daemon=True).start()

    def _watch_parent(self) -> None:
        while not self._is_orphan():
            self._report_signals(self._signals.wait(POLL_SECONDS))
        self.end()

    def _report_signals(self, signals: set[int]) -> None:
        if callable(signal.getsignal(signal.SIGTERM)) != self._handles_term:
            self._handles_term = not self._handles_term
            self.status.post(f"handles-term-{self.rank}", self._handles_term)
        if signal.SIGTERM in signals:
            self.status.post(f"term-{self.rank}", time.time())
        if signal.SIGINT in signals and not is_in_collective():
            self.status.post_answer(self.rank)  # A long operation will end, and the program may then save.
        if STOP in signals and self._may_finish_save():
            self.status.post_answer(self.rank)

    def _is_orphan(self) -> bool:
        if self._parent.is_alive():
            return False
        line = last_line(f"{self._parent.name} (process {self._parent.pid}) was killed")
        self.set_exit_status(1, lambda: line if self.status.close() else None)
        return True

    def finish(self) -> None:
        """Record that the script has reached its end, with or without an error."""
        self.status.post_finish(self.rank)
        self.check_parent()

    def check_parent(self) -> None:
        """Check, before exiting, whether the parent was killed.

        Its connections close just before its process is gone.
        """
        if (failure := self.status.failure(self.rank)) is not None and failure.is_secondary:
            time.sleep(2 * POLL_SECONDS)
        self._is_orphan()
