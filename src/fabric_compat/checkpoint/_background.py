"""Run a save in a background thread. If the program never asks for its error, the error ends the process."""

from __future__ import annotations

import multiprocessing.util
import sys
import threading
import traceback
from collections.abc import Callable

from fabric_compat.utils.exiting import exit_now
from fabric_compat.utils.saves import SAVE_THREAD, finish_saves_before_teardown


class BackgroundSave:
    def __init__(self, work: Callable[[], None], path: str) -> None:
        self._error: BaseException | None = None
        self._path = path
        self._thread = threading.Thread(target=self._run, args=(work,), name=SAVE_THREAD)
        self._thread.start()
        finish_saves_before_teardown()
        # Unlike `atexit`, this also runs in a rank that was spawned or forked.
        self._at_exit = multiprocessing.util.Finalize(None, self._report, exitpriority=100)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error

    def wait(self) -> None:
        self._thread.join()
        self._at_exit.cancel()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _report(self) -> None:
        self._thread.join()
        if self._error is not None:
            traceback.print_exception(self._error, file=sys.stderr)
            exit_now(1, f"fabric-compat: saving {self._path} in the background failed: {self._error}")
