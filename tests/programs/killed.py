"""A job that resumes: `killed.py FOLDER [POINT RANK]`. That rank dies at its POINT-th step or file operation."""

import hashlib
import itertools
import json
import os
import signal
import sys
from functools import partial

import torch
from torch.utils.data import DataLoader

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint


class Augmented:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.full((3,), index / 20) + torch.randn(3)


class Program(Lite, release="2"):
    def run(self, folder, point=-1, victim=0):
        events = itertools.count()

        def event():
            if next(events) == point and self.global_rank == victim:
                os.kill(os.getpid(), signal.SIGKILL)

        def after_event(function, *args, **kwargs):
            event()
            return function(*args, **kwargs)

        for name in ("fsync", "link", "replace", "remove", "rmdir"):
            setattr(os, name, partial(after_event, getattr(os, name)))
        self.seed_everything(0, workers=True)
        net = torch.nn.Sequential(
            torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 3)
        )
        model, optimizer = self.setup(net, torch.optim.Adam(net.parameters(), lr=0.01))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        torch.manual_seed(self.global_rank)
        loader = DataLoader(Augmented(), batch_size=2, shuffle=True, num_workers=2, multiprocessing_context="fork")
        loader = self.setup_dataloaders(loader)
        ckpt = Checkpoint(folder, {"data": loader}, max_to_keep=2)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0, "step": 0}
        state = ckpt.restore_or_initialize(state)
        first = state["step"]
        for epoch in range(state["epoch"], 3):
            state["epoch"] = epoch
            for x in loader:
                optimizer.zero_grad()
                self.backward((model(x) - x).square().mean())
                event()
                optimizer.step()
                state["step"] += 1
                if state["step"] % 5 in (0, 2):
                    ckpt.save(state, blocking=state["step"] % 2 == 0)
            scheduler.step()
        ckpt.wait()
        digest = hashlib.sha256(
            b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        ).hexdigest()
        counts = self.all_gather(next(events)).tolist()
        self.print("RESULT", json.dumps({"weights": digest, "events": counts, "resumed at": first}))


if __name__ == "__main__":
    Program("cpu", "ddp_fork", 2).run(sys.argv[1], *map(int, sys.argv[2:]))
