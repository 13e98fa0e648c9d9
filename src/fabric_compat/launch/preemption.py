"""Notice the signal with which a scheduler announces the end of a job, and agree on it across ranks."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from fabric_compat.comm.collectives import is_true_on_any_rank
from fabric_compat.launch.supervisor.signals import SignalTap
from fabric_compat.utils import patches

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Preemption:
    """Handlers for SIGTERM and SIGUSR1 that record the signal and then call the program's earlier handlers."""

    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "preemptible=True installs signal handlers, so create the Checkpoint in the main thread."
            )
        self._was_signalled = False
        self._previous_handlers = {
            int(number): patches.PREEMPTION.set_signal_handler(number, self._on_signal) for number in _SIGNALS
        }

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._was_signalled = True
        previous = self._previous_handlers[number]
        # The supervisor's handler would end the job before it saves.
        if callable(previous) and not isinstance(getattr(previous, "__self__", None), SignalTap):
            previous(number, frame)

    def has_reached_any_rank(self) -> bool:
        return is_true_on_any_rank(self._was_signalled)


@contextmanager
def block_signals_in_new_workers() -> Iterator[bool]:
    """Block the preemption signals in loader workers that start inside the block.

    A scheduler signals every process of a job, and torch fails the rank when a worker dies of that signal. If this
    yields `True`, each worker must call `exit_only_on_parent_signal`.
    """
    is_listening = isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Preemption)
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
