"""`compute` of a collection of 20 metrics, set up and stock, on the same ranks. Run this file with numbers of ranks.

The two take turns, and every figure is the median over the rounds of the slowest rank's time. The sync is what a
`compute` takes beyond that of the same collection in one process with all the samples, which is timed in turn too.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.testing import assert_close
from torchmetrics import MetricCollection
from torchmetrics import classification as stock

from fabric_compat import Lite

ROUNDS, BATCHES, BATCH_SIZE, CLASSES = 40, 10, 64, 10
AVERAGED = ("Accuracy", "Precision", "Recall", "F1Score", "Specificity", "JaccardIndex", "HammingDistance")
SINGLE = ("CohenKappa", "MatthewsCorrCoef", "ConfusionMatrix", "CalibrationError", "AUROC", "HingeLoss")


def collection(**options: bool) -> MetricCollection:
    def made(name: str, **more: str) -> torch.nn.Module:
        return getattr(stock, f"Multiclass{name}")(CLASSES, compute_with_cache=False, **options, **more)

    averaged = {f"{name} {how}": made(name, average=how) for name in AVERAGED for how in ("micro", "macro")}
    return MetricCollection(averaged | {name: made(name) for name in SINGLE})


def count(metrics: MetricCollection, rank: int) -> None:
    random = torch.Generator().manual_seed(rank)
    for _ in range(BATCHES):
        scores = torch.rand(BATCH_SIZE, CLASSES, generator=random).softmax(1)
        metrics.update(scores, torch.randint(CLASSES, (BATCH_SIZE,), generator=random))


def measured(action: Callable[[], object]) -> tuple[float, int]:
    """The slowest rank's milliseconds, and the number of collectives."""
    entered = dist.group.WORLD._get_sequence_number_for_group
    dist.barrier()
    before, start = entered(), time.perf_counter()
    action()
    seconds, collectives = torch.tensor(time.perf_counter() - start), entered() - before
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return 1000 * seconds.item(), collectives


class Benchmark(Lite, release="2"):
    def run(self) -> None:
        ours, theirs, alone = self.setup_metrics(collection()), collection(), collection(sync_on_compute=False)
        count(ours, self.global_rank), count(theirs, self.global_rank)
        for rank in range(self.world_size):
            count(alone, rank)
        assert len(ours) == 20
        assert_close([ours.compute(), theirs.compute()], [alone.compute()] * 2)
        rounds = [[measured(metric.compute) for metric in (theirs, ours, alone)] for _ in range(ROUNDS)]
        slow, fast, formulas = (statistics.median(value for value, _ in column) for column in zip(*rounds, strict=True))
        self.print(
            f"| {self.world_size} | {rounds[0][0][1]} | {rounds[0][1][1]} | {slow:.1f} | {fast:.1f} | {formulas:.1f} "
            f"| {slow / fast:.1f}x | {(slow - formulas) / (fast - formulas):.1f}x |"
        )


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    print("| Ranks | Collectives: stock | Set up | Milliseconds: stock | Set up | One process | `compute` | Sync |")
    print("|---" * 8 + "|", flush=True)
    for ranks in map(int, sys.argv[1:] or (2, 4)):
        Benchmark("cpu", "ddp_spawn", ranks).run()
