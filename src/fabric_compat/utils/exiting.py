"""Leaving the process with the last word."""

from __future__ import annotations

import atexit
import gc
import io
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NoReturn

_FLUSH_SECONDS = 1.0
_PAUSE_SECONDS = 0.1


def print_to_stderr(line: str) -> None:
    with suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="replace"))


def exit_now(code: int, line: str | None) -> NoReturn:
    """Skip the interpreter's teardown, in which a broken process group can hang, abort or print."""
    try:
        for worker in multiprocessing.active_children():
            worker.kill()
        # In a thread, because whatever the main thread is stuck in may hold a file's lock.
        flusher = threading.Thread(target=_flush_files, daemon=True)
        try:
            flusher.start()
            flusher.join(_FLUSH_SECONDS)
        except RuntimeError:  # From Python 3.12, no thread starts during shutdown.
            _flush_files()
        if line is not None:
            print_to_stderr(line)
    finally:
        os._exit(code)


def _flush_files() -> None:
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                each.flush()


@cache
def pause_at_exit() -> None:
    """A thread of gloo's needs the GIL to drop the last collective's tensors, and aborts if Python is ending."""
    atexit.register(time.sleep, _PAUSE_SECONDS)


class _CalledWhenDropped:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __del__(self) -> None:
        self.function()


def call_after_exit_handlers(function: Callable[[], None]) -> None:
    """`atexit` calls earlier handlers later, but drops their arguments only when it has called them all."""
    atexit.register(id, _CalledWhenDropped(function))
