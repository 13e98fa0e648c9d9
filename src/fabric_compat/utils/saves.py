"""Let saves in the background finish when the process ends. They are known by the name of their threads."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  Its own exit hook has to be registered first, so that it runs last.
import threading
import time
from contextlib import suppress
from functools import cache

SAVE_THREAD = "fabric-compat-save"


def list_running_saves() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == SAVE_THREAD and thread.is_alive()]


def wait_for_saves(seconds: float | None = None) -> None:
    start = time.monotonic()
    for thread in list_running_saves():
        thread.join(None if seconds is None else max(start + seconds - time.monotonic(), 0))


@cache
def finish_saves_before_teardown() -> None:
    """Wait at exit before Python shuts down its thread pools, which a client of an object store still needs."""
    with suppress(RuntimeError):  # Python is ending already.
        threading._register_atexit(wait_for_saves)  # type: ignore[attr-defined]
