"""What the benchmarks share: taking turns, ratios with their spread, memory, and Markdown tables."""

import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# One thread for each process, and traffic on loopback only.
QUIET = {
    "OMP_NUM_THREADS": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@dataclass(frozen=True)
class Ratio:
    """The median and the quartiles of the ratios within rounds, so that a slow spell of the machine cancels out."""

    low: float
    median: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.low:.2f} to {self.high:.2f})"


def ratio(samples: Sequence[float], baseline: Sequence[float]) -> Ratio:
    ratios = [sample / base for sample, base in zip(samples, baseline, strict=True)]
    return Ratio(*statistics.quantiles(ratios, method="inclusive"))


def in_turns(ways: Mapping[str, Callable[[], T]], rounds: int, *, warms_up: bool = True) -> dict[str, list[T]]:
    """Call each way once a round, after a round to warm up. The order changes, alike in every process."""
    samples = {name: [] for name in ways}
    for number in range(warms_up + rounds):
        for name in random.Random(number).sample(list(ways), len(ways)):
            samples[name].append(ways[name]())
    return {name: times[-rounds:] for name, times in samples.items()}


def kilobytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def seconds_and_growth(action: Callable[[], object]) -> tuple[float, int]:
    """The seconds, and the bytes by which the process grew at most."""
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = kilobytes("VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - start, 1024 * (kilobytes("VmHWM") - before)


def save_and_sync(state: object, path: Path) -> None:
    import torch

    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def heading(*names: str) -> None:
    row(*names)
    print("|" + "---|" * len(names), flush=True)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
