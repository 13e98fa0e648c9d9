"""Wait for other ranks: the polling loop, its time limit, and the names of the ranks that are missing."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from fabric_compat.config.settings import COLLECTIVE_TIMEOUT_VARIABLE
from fabric_compat.internals.torch_distributed import get_group_timeout

T = TypeVar("T")
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0001, 0.1
# For a process group whose backend does not tell its own.
_DEFAULT_TIMEOUT_SECONDS = 1800.0


def wait_until(is_done: Callable[[], bool], reason_to_give_up: Callable[[float], T | None]) -> T | None:
    """Poll until `is_done()` is true and return `None`, or return the reason for giving up.

    After each poll that fails, `reason_to_give_up` gets the seconds waited so far, and returns `None` to keep waiting.
    A pause is a tenth of that time, because the other ranks are usually only milliseconds behind.
    """
    start = time.monotonic()
    while not is_done():
        if (reason := reason_to_give_up(waited := time.monotonic() - start)) is not None:
            return reason
        time.sleep(min(max(waited / 10, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
    return None


def read_timeout(*, at_least: float = 0.0) -> float:
    """Return how many seconds to wait for other ranks: the user's variable, or else the process group's timeout."""
    own = get_group_timeout()
    default = _DEFAULT_TIMEOUT_SECONDS if own is None else own.total_seconds()
    return read_seconds(COLLECTIVE_TIMEOUT_VARIABLE, max(default, at_least))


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
