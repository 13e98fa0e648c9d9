"""The time of a training step over plain torch's, beside Fabric and Accelerate. Run `make bench`.

The model is tiny, so that the libraries' own work shows. Time is the CPU time of the thread that trains.
"""

import argparse
import math
import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from _chart import bar_chart
from _loops import Case, accelerate, fabric, lite, plain_torch, prepare_process, training
from _measuring import Ratio, heading, in_turns, ratio, row

CASES = (
    Case("Tensors"),
    Case("Nested dicts", is_nested=True),
    Case("bf16", is_bf16=True),
    Case("Through a loader", has_loader=True),
    Case("DDP", processes=2),
    Case("Method of 1,000 modules", calls_method=True),
    Case("The same under DDP", calls_method=True, processes=2),
)
# Whether the release's `zero_grad()` leaves `None`. The others are told to do as it does.
SETS_TO_NONE = {"default": False, "2": True}
LIBRARIES = ("Lite", "Fabric", "Accelerate")
STEPS = 4


@dataclass(frozen=True)
class Result:
    microseconds: float
    ratios: dict[str, Ratio]
    # How far from 1 a second copy of the plain loop may come out: its median's distance and its 95% margin.
    noise: float


def seconds_a_step(train: Callable[[int], float], losses: list[float]) -> float:
    train(1)  # Another library's turn has just emptied the caches.
    start = time.thread_time()
    loss = train(STEPS)
    seconds = time.thread_time() - start
    losses.append(loss)
    return seconds / STEPS


def compare(case: Case, release: str, rounds: int) -> Result:
    peers = {"torch": plain_torch, "torch again": plain_torch, "Fabric": fabric, "Accelerate": accelerate}
    loops = {"Lite": training(case, lite(release))}
    loops |= {name: training(case, peer, set_to_none=SETS_TO_NONE[release]) for name, peer in peers.items()}
    losses = {name: [] for name in loops}
    samples = in_turns({name: partial(seconds_a_step, loops[name], losses[name]) for name in loops}, rounds)
    assert all(loss == losses["torch"] for loss in losses.values()), "the loops do not train alike"
    ratios = {name: ratio(times, samples["torch"]) for name, times in samples.items()}
    again = ratios["torch again"]
    noise = abs(again.median - 1) + 1.82 * (again.high - again.low) / math.sqrt(rounds)
    return Result(1e6 * statistics.median(samples["torch"]), ratios, noise)


def as_rank(case: Case, rounds: int, port: int, rank: int) -> dict[str, Result]:
    if case.processes > 1:
        job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": case.processes, "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in job.items()}, LOCAL_WORLD_SIZE=str(case.processes))
    return {release: compare(case, release, rounds) for release in SETS_TO_NONE}


def measure(case: Case, rounds: int) -> dict[str, Result]:
    """In new processes, because Accelerate keeps its precision, and torch its process group, until they end."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(case.processes, multiprocessing.get_context("fork")) as pool:
        first, *_ = pool.map(partial(as_rank, case, rounds // case.processes**2, port), range(case.processes))
    return first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1600, help="a quarter as many on two processes")
    parser.add_argument("--only", metavar="TEXT", default="", help="the steps whose names contain this")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the default release's overheads")
    options = parser.parse_args()
    prepare_process()
    heading("Step", "Release", "torch, µs", *LIBRARIES, "Noise")
    overheads = {}
    for case in (case for case in CASES if options.only in case.name):
        results = measure(case, options.rounds)
        overheads[case.name] = {name: 100 * (results["default"].ratios[name].median - 1) for name in LIBRARIES}
        for release, result in results.items():
            ratios = (result.ratios[name] for name in LIBRARIES)
            row(case.name, release, f"{result.microseconds:.0f}", *ratios, f"{result.noise:.3f}")
    if options.chart:
        options.chart.write_text(bar_chart("Time added to a step of plain torch", overheads), encoding="utf-8")


if __name__ == "__main__":
    main()
