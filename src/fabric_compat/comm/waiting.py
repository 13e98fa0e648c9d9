"""Wait for other ranks: the polling loop, its time limit, and the names of the ranks that are missing."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterable

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.1


def wait_until(is_done: Callable[[], bool], reason_to_give_up: Callable[[float], str | None]) -> str | None:
    """Poll until `is_done()` is true and return `None`, or return the reason for giving up.

    After each poll that fails, `reason_to_give_up` gets the seconds waited so far, and returns `None` to keep waiting.
    The pauses start short and double, because the other ranks are usually only milliseconds behind.
    """
    start, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
    while not is_done():
        if (reason := reason_to_give_up(time.monotonic() - start)) is not None:
            return reason
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return None


def read_seconds(variable: str, default: float) -> float:
    """Return the positive number of seconds in an environment variable, or `default` if the variable is unset."""
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise ValueError(f"{variable}={text!r} must be a number of seconds above 0.")
    return seconds


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ascending ranks for a message, as in `rank 1` or `ranks 1, 4-7`."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"
