"""End the job from a background thread, when the main thread is blocked in a collective and cannot raise."""

from __future__ import annotations

import os
from collections.abc import Callable

from fabric_compat.utils.exiting import exit_now

# By process id, because a fork inherits this module but not the supervisor.
_handlers: dict[int, Callable[[Exception], None]] = {}


def set_abort_handler(handler: Callable[[Exception], None]) -> None:
    """Let the supervisor end the job in its own way, so that it also ends the other ranks."""
    _handlers[os.getpid()] = handler


def fail_from_thread(error: Exception) -> None:
    """End the job with `error`, through the supervisor if this process has one."""
    if (handler := _handlers.get(os.getpid())) is None:
        exit_now(1, f"{type(error).__name__}: {error}")
    handler(error)
