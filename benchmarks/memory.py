"""Whether memory grows over 100,000 training steps, beside plain torch and Fabric. Run `make bench`.

The loop takes every path that could keep something: a loader with 2,000 passes, bf16 and a method of the model. Each
library has a process of its own.
"""

import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from _loops import Case, fabric, lite, plain_torch, prepare_process, training
from _measuring import heading, kilobytes, row

CASE = Case("All paths", is_bf16=True, has_loader=True, calls_method=True)
WAYS = {"torch": plain_torch, "Lite, default release": lite("default"), "Lite, release 2": lite("2"), "Fabric": fabric}
STEPS, WARM_UP = 100_000, 2_000


def in_use() -> tuple[int, int]:
    gc.collect()
    return kilobytes("VmRSS"), sys.getallocatedblocks()


def growth(name: str) -> tuple[int, int]:
    """In KiB of resident memory, and in blocks of Python's allocator."""
    train = training(CASE, WAYS[name])
    train(WARM_UP)
    before = in_use()
    train(STEPS)
    after = in_use()
    return after[0] - before[0], after[1] - before[1]


def main() -> None:
    prepare_process()
    heading(f"Growth over {STEPS:,} steps", "Resident KiB", "Python objects")
    with ProcessPoolExecutor(len(WAYS), multiprocessing.get_context("fork")) as pool:
        for name, (resident, blocks) in zip(WAYS, pool.map(growth, WAYS), strict=True):
            row(name, resident, blocks)


if __name__ == "__main__":
    main()
