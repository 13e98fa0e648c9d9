"""A job that waits to be struck: `faults.py STRATEGY VICTIM PEER [stock]`.

The victim's rank carries out the order that appears in the file `order`. The other rank is in a collective, or busy
elsewhere. Each has a loader worker.
"""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch


def work(lite, victim, peer):
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    if "WITH_MANAGER" in os.environ:
        lite.manager = multiprocessing.get_context("fork").Manager()
    lite.barrier()
    try:
        Path("draft" + str(lite.global_rank)).write_text(str(os.getpid()))
        Path("draft" + str(lite.global_rank)).rename(f"rank{lite.global_rank}.pid")
        if lite.global_rank == victim:
            obey(Path("order"))
        elif peer == "collective":
            lite.barrier()
        else:
            time.sleep(600)
    finally:
        Path(f"rank{lite.global_rank}.unwound").touch()


def obey(order):
    while not order.exists():
        time.sleep(0.01)
    if order.read_text() == "exit":
        sys.exit(7)
    raise ValueError("the loss is not finite")


if "stock" not in sys.argv:
    from pytorch_lightning.lite import LightningLite

    class Program(LightningLite):
        run = work


if __name__ == "__main__":
    strategy, victim, peer = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    if "stock" in sys.argv:
        from lightning.fabric import Fabric

        Fabric(accelerator="cpu", strategy=strategy, devices=2).launch(work, victim, peer)
    else:
        Program("cpu", strategy, 2).run(victim, peer)
