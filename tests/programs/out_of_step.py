"""Jobs of two ranks that would stand still: `out_of_step.py CASE ACCELERATOR STRATEGY [RANK]`.

RANK is the one that is to blame. Every case ends in a collective that the other rank waits in.
"""

import resource
import sys
import time
from datetime import timedelta

import torch
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from fabric_compat.checkpoint import Checkpoint


def return_early(lite, is_odd):
    if not is_odd:
        lite.all_gather(torch.ones(1)).tolist()


def return_after_a_collective_of_its_own(lite, is_odd):
    """On a GPU the odd rank passes its collective, and reaches the end of the program."""
    if is_odd:
        torch.distributed.all_reduce(torch.ones(1, device=lite.device))


def evaluate_alone(lite, is_odd):
    """DDP broadcasts the buffers in the first forward pass after a step, while the other rank reduces its metric."""
    net, inputs = nn.BatchNorm1d(2), torch.randn(4, 2, device=lite.device)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    for _ in range(3):
        lite.backward(model(inputs).sum())
        optimizer.step()
    if is_odd:
        with torch.no_grad():
            model.eval()(inputs).sum().item()
    lite.barrier()


def fill_disk(lite, is_odd):
    """The rank cannot write its status either."""
    checkpoint = Checkpoint("run")
    if is_odd:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    checkpoint.save({"rank": lite.global_rank})


def outlast_timeout(lite, is_odd):
    if is_odd:
        time.sleep(600)
    Checkpoint("run").save({})


class Program(LightningLite):
    def run(self, case, rank):
        self.barrier()
        globals()[case](self, self.global_rank == rank)


if __name__ == "__main__":
    case, accelerator, strategy, rank = sys.argv[1:]
    strategy = DDPStrategy(timeout=timedelta(seconds=20)) if case == "outlast_timeout" else strategy
    Program(accelerator, strategy, 2).run(case, int(rank))
