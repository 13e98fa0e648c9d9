"""A bounded pool of workers: processes for a large job, and threads where starting processes would not pay.

`multiprocessing` would run the user's script again in each worker, importing torch and needing a `__main__` guard.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

from fabric_compat.weights.files.worker import REPLY, write_shard
from fabric_compat.weights.planning.plan import ConversionPlan, Shard

SMALL_JOB_BYTES = 2**30
# More writers than this gain nothing on one disk, and each may hold a shard.
MOST_BY_DEFAULT = 4
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from fabric_compat.weights.files.worker import serve; serve()"


class _Process:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )

    def __call__(self, shard: Shard, folder: Path) -> None:
        jobs, replies = self._process.stdin, self._process.stdout
        assert jobs is not None and replies is not None
        with suppress(BrokenPipeError):
            pickle.dump((shard, folder), jobs)
            jobs.flush()
        reply = next((line for line in replies if line.startswith(REPLY.encode())), None)
        if reply is None:
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
            raise RuntimeError(
                f"The worker that was writing {shard.name} {how}, and the destination is as it was. "
                "If memory ran out, use fewer workers."
            )
        if (error := pickle.loads(bytes.fromhex(reply[len(REPLY) :].decode()))) is not None:
            raise error

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError), self._process:
            pass


def pool_size(plan: ConversionPlan, workers: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(workers or min(cores, MOST_BY_DEFAULT), len(plan.shards)))


def write_shards(plan: ConversionPlan, folder: Path, workers: int | None, on_written: Callable[[int], object]) -> None:
    count = pool_size(plan, workers)
    if count == 1 or plan.size < SMALL_JOB_BYTES or not plan.reads_only_files:
        _distribute_shards(plan, folder, [write_shard] * count, on_written)
        return
    with ExitStack() as stack:
        processes = []
        for _ in range(count):
            processes.append(process := _Process())
            stack.callback(process.close)
        _distribute_shards(plan, folder, processes, on_written)


def _distribute_shards(
    plan: ConversionPlan,
    folder: Path,
    writers: Sequence[Callable[[Shard, Path], None]],
    on_written: Callable[[int], object],
) -> None:
    idle: SimpleQueue[Callable[[Shard, Path], None]] = SimpleQueue()
    for worker in writers:
        idle.put(worker)

    def write(shard: Shard) -> int:
        writer = idle.get()
        try:
            writer(shard, folder)
        finally:
            idle.put(writer)
        return shard.size

    threads = ThreadPoolExecutor(len(writers), "fabric-compat-weights")
    try:
        largest_first = sorted(plan.shards, key=lambda shard: -shard.size)
        for done in as_completed([threads.submit(write, shard) for shard in largest_first]):
            on_written(done.result())
    finally:
        for worker in writers:
            if isinstance(worker, _Process):
                worker.kill()
        threads.shutdown(cancel_futures=True)
