"""Becoming the Python that runs the user's script, so that nothing of ours stands between the two."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

_FLAGS = {"bytes_warning": "-b", "dont_write_bytecode": "-B", "no_user_site": "-s", "optimize": "-O", "safe_path": "-P"}


def become_python(arguments: Sequence[str]) -> NoReturn:
    command = [sys.executable, *_interpreter_options(), *arguments]
    for stream in filter(None, (sys.stdout, sys.stderr)):  # A closed stream is None.
        stream.flush()
    if sys.platform == "win32":  # There `exec` returns to the shell while the script is still running.
        process = subprocess.Popen(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(process.wait())
    os.execv(sys.executable, command)


def _interpreter_options() -> list[str]:
    """Those of `python -u -W error -m fabric_compat`. `-E`, `-I` and `-S` would keep the old paths away."""
    return [
        *(["-u"] if getattr(sys.stdout, "write_through", False) else []),
        *(option for flag, option in _FLAGS.items() for _ in range(getattr(sys.flags, flag, 0))),
        *(f"-W{option}" for option in sys.warnoptions),
        *(f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()),
    ]
