"""What every wait for other ranks needs: a time limit that can be set, pauses, and the names of the absent."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable


def seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise ValueError(f"{variable}={text!r} must be a number of seconds above 0.")
    return seconds


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, or `ranks 1, 4-7`."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def pauses() -> Iterable[float]:
    return itertools.chain((0.001 * 2**step for step in range(7)), itertools.repeat(0.1))
