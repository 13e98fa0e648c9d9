"""Replace this process with the Python that runs the user's script, so that no frame of ours remains."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

_FLAGS = {"bytes_warning": "-b", "dont_write_bytecode": "-B", "no_user_site": "-s", "optimize": "-O", "safe_path": "-P"}


def exec_python(arguments: Sequence[str]) -> NoReturn:
    command = [sys.executable, *_list_interpreter_options(), *arguments]
    for stream in filter(None, (sys.stdout, sys.stderr)):  # A closed stream is None.
        stream.flush()
    if sys.platform == "win32":  # There `exec` returns to the shell while the script is still running.
        process = subprocess.Popen(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(process.wait())
    os.execv(sys.executable, command)


def _list_interpreter_options() -> list[str]:
    """Return this interpreter's options, such as `-u`. `-E`, `-I` and `-S` are left out, as they disable our hook."""
    return [
        *(["-u"] if getattr(sys.stdout, "write_through", False) else []),
        *(option for flag, option in _FLAGS.items() for _ in range(getattr(sys.flags, flag, 0))),
        *(f"-W{option}" for option in sys.warnoptions),
        *(f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()),
    ]
