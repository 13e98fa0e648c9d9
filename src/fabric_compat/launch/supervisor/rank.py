"""The part of the watch that runs inside each rank."""

from __future__ import annotations

import atexit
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

from fabric_compat.comm.abort import set_abort_handler
from fabric_compat.internals.torch_distributed import collectives_entered
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.launch.supervisor.status_directory import (
    ANSWER_SECONDS,
    CLEANUP_SECONDS,
    POLL_SECONDS,
    Failure,
    StatusDirectory,
    last_line,
)
from fabric_compat.launch.supervisor.workers import end_workers_with_their_rank
from fabric_compat.utils.exiting import call_after_exit_handlers, exit_now

# Not TERM, which a program may answer by saving and putting its job back in the queue. By default URG does nothing.
STOP = getattr(signal, "SIGURG", signal.SIGTERM)
PARENT_FINISHED = "parent-finished"
_STUCK_SECONDS = 2.0


class Stopped(SystemExit):
    """Unwinds a rank because another has failed."""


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
    """Notes this process's failure in the ledger, and unwinds it when it is told to stop."""

    def __init__(self, ledger: StatusDirectory, rank: int) -> None:
        self.ledger, self.rank = ledger, rank
        self._pid = os.getpid()
        self._unwinding = False
        self._verdict: tuple[int, Callable[[], str | None]] | None = None
        self._leaving = threading.Lock()

    @property
    def is_this_process(self) -> bool:
        """False in a loader worker, which is forked with all our hooks in place."""
        return os.getpid() == self._pid

    def listen(self) -> None:
        set_abort_handler(lambda error: self.note(error, is_final=True))
        end_workers_with_their_rank()
        if threading.current_thread() is threading.main_thread():
            signal.signal(STOP, self._on_stop)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, self.on_interrupt)

    def _on_stop(self, *_: object) -> None:
        self.ledger.post_answer(self.rank)
        # A `finally` or `except` block that is already running may be saving a checkpoint.
        if not self._unwinding and sys.exc_info()[1] is None:
            self._unwinding = True
            raise Stopped(1)

    def on_interrupt(self, *_: object) -> None:
        if self.is_this_process:
            self.ledger.post_answer(self.rank)
        raise KeyboardInterrupt

    def note(self, error: BaseException, *, is_final: bool) -> None:
        is_peaceful = isinstance(error, Stopped) or (isinstance(error, SystemExit) and not error.code)
        if self.is_this_process and not is_peaceful:
            self._unwinding = self._unwinding or is_final
            self.ledger.post_failure(self.rank, Failure.of(self.rank, error, is_final=is_final))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Around `run`, because Hydra and others catch what it raises, and exit with no more than a code."""
        self.ledger.post_failure(self.rank, None)
        try:
            yield
        except BaseException as error:
            self.note(error, is_final=False)
            raise

    def hook_into_exit(self, at_exit: Callable[[], None]) -> None:
        """For a rank that is a whole script."""
        earlier = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            self._unwinding = True
            if isinstance(error, KeyboardInterrupt):
                _hide_echoes_behind(error)
            if not (self.is_this_process and Failure.of(self.rank, error, is_final=True).is_secondary):
                earlier(kind, error, trace)
            self.note(error, is_final=True)

        def on_exit() -> None:
            self._unwinding = True
            if self.is_this_process:
                at_exit()

        sys.excepthook = excepthook
        atexit.register(on_exit)
        call_after_exit_handlers(self.leave_if_ended)

    def set_exit_status(self, code: int, line: Callable[[], str | None]) -> None:
        self._verdict = self._verdict or (code, line)

    def end(self) -> NoReturn:
        """From another thread, after `set_exit_status`: make the main thread unwind, or exit without it."""
        start = time.time()
        while (waited := time.time() - start) < CLEANUP_SECONDS:
            if waited > ANSWER_SECONDS and not self.ledger.has_answered(self.rank, start):
                break
            if signal.getsignal(STOP) == self._on_stop:
                signal.pthread_kill(threading.main_thread().ident or 0, STOP)
            time.sleep(POLL_SECONDS)
        self._leave()

    def leave_if_ended(self) -> None:
        if self._verdict is not None and self.is_this_process:
            self._leave()

    def _leave(self) -> NoReturn:
        assert self._verdict is not None
        with self._leaving:
            exit_now(self._verdict[0], self._verdict[1]())


def _hide_echoes_behind(error: BaseException) -> None:
    """A rank that is interrupted in a collective notices only when that breaks, which is not worth a traceback."""
    while (earlier := error.__context__) is not None:
        if Failure.of(0, earlier, is_final=False).is_secondary:
            error.__suppress_context__ = True
        error = earlier


def is_in_collective() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.distributed")


class ChildRank(ThisRank):
    """A rank that our launcher started. It ends when the parent is killed, or has left it in a collective."""

    def __init__(self, ledger: StatusDirectory, rank: int, parent: Parent) -> None:
        super().__init__(ledger, rank)
        self._parent = parent
        self._signals = SignalTap(claims_term=False)
        self._handles_term = False
        self.listen()
        threading.Thread(target=self._watch_parent, name="fabric-compat-watch", daemon=True).start()

    def _watch_parent(self) -> None:
        stuck_for = 0.0
        while not self._is_orphan():
            self._tell_of(self._signals.wait(POLL_SECONDS))
            last = None if self._unwinding else self.ledger.read(PARENT_FINISHED)
            stuck_for = stuck_for + POLL_SECONDS if last is not None and collectives_entered() > last else 0.0
            if stuck_for > _STUCK_SECONDS:
                what = f"waited in a collective for {self._parent.name}, which had already reached its end"
                self.ledger.post_failure(self.rank, Failure(self.rank, what, is_secondary=True, time=time.time()))
                self.set_exit_status(1, lambda: None)
                break
        self.end()

    def _tell_of(self, signals: set[int]) -> None:
        if callable(signal.getsignal(signal.SIGTERM)) != self._handles_term:
            self._handles_term = not self._handles_term
            self.ledger.post(f"handles-term-{self.rank}", self._handles_term)
        if signal.SIGTERM in signals:
            self.ledger.post(f"term-{self.rank}", time.time())
        if signal.SIGINT in signals and not is_in_collective():
            self.ledger.post_answer(self.rank)  # A long operation will end, and the program may then save.

    def _is_orphan(self) -> bool:
        if self._parent.is_alive():
            return False
        line = last_line(f"{self._parent.name} (process {self._parent.pid}) was killed")
        self.set_exit_status(1, lambda: line if self.ledger.close() else None)
        return True

    def look_for_parent(self) -> None:
        """On the way out. A killed parent's connections close just before it is seen to be gone."""
        if (failure := self.ledger.failure(self.rank)) is not None and failure.is_secondary:
            time.sleep(2 * POLL_SECONDS)
        self._is_orphan()
