"""Exit without interpreter teardown, and print the cause of the failure as the last line of stderr."""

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
from functools import cache, partial
from typing import NoReturn

from fabric_compat.utils import patches

_FLUSH_SECONDS = 1.0
_PAUSE_SECONDS = 0.1


def print_to_stderr(line: str) -> None:
    with suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="replace"))


def exit_now(code: int, line: str | None) -> NoReturn:
    """Flush files, print `line` and exit. In the interpreter's teardown, a broken process group can hang or abort."""
    try:
        for worker in multiprocessing.active_children():
            worker.kill()
        # Flush in another thread, because the blocked main thread may hold a file's lock.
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
    for value in gc.get_objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                value.flush()


@cache
def pause_at_exit() -> None:
    """Sleep briefly at exit.

    A gloo thread needs the GIL to free the last collective's tensors, and aborts without it.
    """
    patches.EXIT_PAUSE.call_at_exit(partial(time.sleep, _PAUSE_SECONDS))


class _CalledWhenDropped:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __del__(self) -> None:
        self.function()


def call_after_exit_handlers(function: Callable[[], None]) -> None:
    """Call `function` after all `atexit` handlers.

    `atexit` releases their arguments only when it has called them all.
    """
    atexit.register(id, _CalledWhenDropped(function))
