"""A job that carries out a plan of `distributed/test_soak.py`: `soak.py PLAN`, where PLAN is JSON.

In each step one rank is late. The steps are legal on every backend, and most of them are unusual.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torchmetrics import SumMetric

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(64, 64).matrix_power(2)


def wait_for_future(seconds):
    future = torch.futures.Future()
    threading.Timer(seconds, future.set_result, [None]).start()
    future.wait()


DELAYS = {
    "future": wait_for_future,
    "sleep": lambda seconds: time.sleep(seconds),
    "compute": compute,
    "event": lambda seconds: threading.Event().wait(seconds),
    "child": lambda seconds: subprocess.run(["sleep", str(seconds)], check=True),
}


class Steps:
    """Each public method is a step. It calls `delay` at the place where one rank is late, and checks its result."""

    def __init__(self, lite):
        self._lite, self._rank, self._size = lite, lite.global_rank, lite.world_size
        self._next, self._previous = (self._rank + 1) % self._size, (self._rank - 1) % self._size
        self._gloo, self._pair = dist.new_group(backend="gloo"), dist.new_group([0, self._size - 1])
        net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        self._model, self._optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), 0.1))
        self._checkpoint = Checkpoint("checkpoints")

    def _make(self, value, size=1):
        return torch.full((size,), float(value), device=self._lite.device)

    def all_reduce(self, delay):
        delay()
        dist.all_reduce(total := self._make(1))
        assert total.item() == self._size

    def barrier(self, delay):
        delay()
        self._lite.barrier()

    def monitored_barrier(self, delay):
        delay()
        dist.monitored_barrier(self._gloo)

    def work_beside_a_collective(self, delay):
        work = dist.all_reduce(total := self._make(1), async_op=True)
        delay()
        work.wait()
        assert total.item() == self._size

    def two_groups_in_either_order(self, delay):
        delay()
        calls = [(self._make(1), None), (torch.ones(1), self._gloo)][:: -1 if self._rank else 1]
        for work in [dist.all_reduce(total, group=group, async_op=True) for total, group in calls]:
            work.wait()
        assert [total.item() for total, _ in calls] == [self._size] * 2

    def send_down_a_chain(self, delay):
        delay()
        value = self._make(7 * (self._rank == 0))
        if self._rank > 0:
            dist.recv(value, self._previous)
        if self._next > 0:
            dist.send(value, self._next)
        assert value.item() == 7

    def send_round_a_ring(self, delay):
        delay()
        own, received = self._make(self._rank), self._make(-1)
        swap = [dist.P2POp(dist.isend, own, self._next), dist.P2POp(dist.irecv, received, self._previous)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        assert received.item() == self._previous

    def reduce_in_a_subgroup(self, delay):
        delay()
        if self._rank in (0, self._size - 1):
            dist.all_reduce(total := self._make(1), group=self._pair)
            assert total.item() == 2

    def reduce_in_a_thread(self, delay):
        def reduce():
            delay()
            dist.all_reduce(total, group=self._gloo)

        total, thread = torch.ones(1), threading.Thread(target=reduce, daemon=True)
        thread.run() if self._rank == 0 else thread.start()
        self._lite.barrier()
        if thread.is_alive():
            thread.join()
        assert total.item() == self._size

    def broadcast_an_object(self, delay):
        delay()
        assert self._lite.broadcast({"from": self._rank}, src=1) == {"from": 1}

    def all_gather(self, delay):
        delay()
        assert self._lite.all_gather(self._make(self._rank)).flatten().tolist() == list(range(self._size))

    def train(self, delay):
        loss = self._model(torch.randn(4, 2, device=self._lite.device)).square().mean()
        delay()
        self._lite.backward(loss)
        self._optimizer.step()

    def save(self, delay):
        delay()
        self._checkpoint.save({"model": self._model, "own": self._make(self._rank, 2**19)})

    def save_in_the_background(self, delay):
        self._checkpoint.save({"model": self._model}, blocking=False)
        delay()

    def compute_a_metric(self, delay):
        metric = self._lite.setup_metrics(SumMetric())
        metric.update(1)
        delay()
        assert metric.compute().item() == self._size


def inject(fault, steps):
    """Make this rank fail. Return whether it goes on."""
    Path("struck").touch()
    if fault == "raise":
        raise ValueError("the loss is not finite")
    if fault == "exit":
        sys.exit(7)
    if fault in ("kill", "crash"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSEGV)
    if fault == "fill the disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    if fault == "wait alone":
        dist.all_reduce(torch.ones(1), group=steps._gloo)
    return fault != "return"


class Soak(Lite, release="2"):
    def run(self, plan):
        steps = Steps(self)
        for number, (name, late_rank, delay, seconds) in enumerate(plan["steps"]):
            if [self.global_rank, number] == plan["fault_place"] and not inject(plan["fault"], steps):
                return
            own_seconds = seconds if self.global_rank == late_rank else 0
            getattr(steps, name)(lambda: DELAYS[delay](own_seconds))  # noqa: B023
        steps._checkpoint.wait()
        if self.global_rank == plan["last_rank"]:
            DELAYS[plan["last_delay"]](plan["last_seconds"])
        os.write(1, f"RESULT {self.global_rank}\n".encode())


if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    Soak(plan["accelerator"], plan["strategy"], plan["ranks"]).run(plan)
