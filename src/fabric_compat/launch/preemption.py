"""Notice the signal with which a scheduler announces the end of a job, and agree on it across ranks."""

from __future__ import annotations

import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType

from fabric_compat.comm.peers import find_all_ranks
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.utils import patches

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Preemption:
    """Notices SIGTERM and SIGUSR1. The program's earlier handlers are still called."""

    # Outside the main thread, what the pipe of `_listen_from_thread` had received before this object existed.
    _earlier_bytes: int | None = None

    def __init__(self) -> None:
        self._was_signalled = False
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                int(number): patches.PREEMPTION.set_signal_handler(number, self._on_signal) for number in _SIGNALS
            }
        else:
            self._earlier_bytes = _listen_from_thread().count_bytes()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._was_signalled = True
        if callable(previous := self._previous_handlers[number]) and not _is_supervisors(previous):
            previous(number, frame)

    def has_reached_any_rank(self) -> bool:
        if self._earlier_bytes is not None and _listen_from_thread().count_bytes() > self._earlier_bytes:
            self._was_signalled = True
        call = "`Checkpoint.save_if_preempted`"
        return find_all_ranks().sum_on_host(int(self._was_signalled), call, because="any may have been signalled") > 0


def _is_supervisors(handler: object) -> bool:
    """Return whether the handler is the supervisor's, which would end the job before it saves."""
    return isinstance(getattr(handler, "__self__", None), SignalTap)


class _SignalPipe:
    """A pipe that receives some bytes at each signal.

    torch-xla runs a program outside the main thread, where Python allows no signal handler. `faulthandler` installs
    one from any thread. It writes a stack to a file, and only the fact that it wrote is used.
    """

    def __init__(self) -> None:
        self._read, write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(write, False)
        self._count = 0
        for number in _SIGNALS:
            previous = signal.getsignal(number)
            faulthandler.register(number, write, False, chain=callable(previous) and not _is_supervisors(previous))
            patches.PREEMPTION.record(partial(faulthandler.unregister, number))

    def count_bytes(self) -> int:
        with _pipe_lock, suppress(BlockingIOError):
            self._count += len(os.read(self._read, 2**16))
        return self._count


# By process id. Two TPU cores may be threads of one process, and then share the pipe.
_pipes: dict[int, _SignalPipe] = {}
_pipe_lock = threading.Lock()


def _listen_from_thread() -> _SignalPipe:
    with _pipe_lock:
        if os.getpid() not in _pipes:
            _pipes[os.getpid()] = _SignalPipe()
        return _pipes[os.getpid()]


@contextmanager
def block_signals_in_new_workers() -> Iterator[bool]:
    """Block the preemption signals in loader workers that start inside the block.

    A scheduler signals every process of a job, and torch fails the rank when a worker dies of that signal. If this
    yields `True`, each worker must call `exit_only_on_parent_signal`.
    """
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    is_listening = isinstance(owner, Preemption) or os.getpid() in _pipes
    if not (is_listening and hasattr(signal, "sigwaitinfo")):
        yield False
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield True
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_only_on_parent_signal() -> None:
    """Make this worker exit on a SIGTERM from its own rank, and ignore the scheduler's signals."""

    def listen() -> None:
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            if (received.si_signo, received.si_pid) == (signal.SIGTERM, os.getppid()):
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=listen, name="fabric-compat-signals", daemon=True).start()
