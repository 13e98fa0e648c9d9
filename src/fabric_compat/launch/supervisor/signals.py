"""Receive signals in a background thread. Python runs a handler only once the main thread returns from a collective."""

from __future__ import annotations

import os
import select
import signal
import threading
from contextlib import suppress

from fabric_compat.utils import patches


class SignalTap:
    """Report each signal that has a Python handler, ours or the program's, without changing how it is handled."""

    def __init__(self, *, claims_term: bool = True) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._earlier: int | None = None
        self._took_term = False
        if threading.current_thread() is threading.main_thread():
            self._earlier = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
            if claims_term and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, self._on_term)
        patches.SUPERVISOR.record(self.restore)
        os.register_at_fork(after_in_child=self.restore)

    def _on_term(self, *_: object) -> None:
        # Also reached when a later handler of the program's passes the signal on to the one it replaced.
        self._took_term = True

    @property
    def program_handles_term(self) -> bool:
        return not self._took_term and signal.getsignal(signal.SIGTERM) != self._on_term

    def wait(self, seconds: float) -> set[int]:
        numbers = os.read(self._read, 512) if select.select([self._read], [], [], seconds)[0] else b""
        if numbers and self._earlier not in (None, -1):
            with suppress(OSError):
                os.write(self._earlier or 0, numbers)
        return {*numbers, *([signal.SIGTERM] if self._took_term else [])}

    def forget_term(self) -> None:
        self._took_term = False

    def restore(self) -> None:
        if self._earlier is not None:
            signal.set_wakeup_fd(self._earlier)
            self._earlier = None
            if signal.getsignal(signal.SIGTERM) == self._on_term:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def close(self) -> None:
        self.restore()
        os.close(self._read)
        os.close(self._write)
