"""Hearing that the job is about to be ended, and agreeing on it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Preemption:
    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "preemptible=True installs signal handlers, so create the Checkpoint in the main thread."
            )
        self._was_heard = False
        self._earlier: dict[int, Any] = {number: signal.signal(number, self._hear) for number in _SIGNALS}

    def _hear(self, number: int, frame: FrameType | None) -> None:
        self._was_heard = True
        earlier = self._earlier[number]
        # The handler of the watch over ranks would end the job at once.
        if callable(earlier) and ".launch.supervisor." not in getattr(earlier, "__module__", ""):
            earlier(number, frame)

    def has_reached_any_rank(self) -> bool:
        if not (dist.is_available() and dist.is_initialized()):
            return self._was_heard
        has_cpu = "gloo" in str(dist.get_backend()) or not torch.cuda.is_available()
        flag = torch.tensor(int(self._was_heard), device="cpu" if has_cpu else "cuda")
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)


@contextmanager
def block_signals_in_new_workers() -> Iterator[bool]:
    """A scheduler signals every process of a job, and torch fails the rank when a worker dies of that.

    Workers inherit the mask, and have to call `obey_only_the_parent` if this yields `True`.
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
    def listen() -> None:
        while True:
            heard = signal.sigwaitinfo(_SIGNALS)
            if (heard.si_signo, heard.si_pid) == (signal.SIGTERM, os.getppid()):
                os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=listen, name="fabric-compat-signals", daemon=True).start()
