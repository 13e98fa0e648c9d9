"""End the forked children of a killed rank. Loader workers would live five more seconds, and a `Manager` for ever."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import threading
import time
from functools import cache

from fabric_compat.launch.supervisor.status_directory import POLL_SECONDS


@cache
def end_workers_with_their_rank() -> None:
    multiprocessing.util.register_after_fork(_exit_with_parent, _after_fork)


def _after_fork(_: object) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        threading.Thread(target=_exit_with_parent, args=(parent.pid,), name="fabric-compat-watch", daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(2 * POLL_SECONDS)
    os._exit(1)
