"""Writes `checkpoint-2`, which has the keys that format 2 adds. It is committed, and is never written again."""

from pathlib import Path

import torch
from lightning.fabric.plugins import MixedPrecision
from torch.utils.data import DataLoader, IterableDataset

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint


class Stream(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield (self.position + torch.arange(18.0)).sin().view(2, 3, 3)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Decay(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.factor = lambda step: 0.9**step
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]


def sample_run(folder, steps, seed=0):
    torch.manual_seed(seed)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    lite = Lite("cpu", precision=None, plugins=MixedPrecision("16-mixed", "cpu", scaler), release="2")
    net = torch.nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    net.bias.requires_grad_(False)
    model, optimizer = lite.setup(net, torch.optim.Adam(net.parameters(), lr=0.1, fused=True))
    scheduler, loader = Decay(optimizer), DataLoader(Stream())
    checkpoint = Checkpoint(folder, {"data": loader, "stream": loader.dataset}, max_to_keep=1)
    state = checkpoint.restore_or_initialize({"model": model, "optimizer": optimizer, "rates": scheduler, "step": 0})
    for batch in loader:
        optimizer.zero_grad()
        lite.backward(model(batch).square().mean())
        optimizer.step()
        scheduler.step()
        state["step"] += 1
        if state["step"] == 1:
            net.bias.requires_grad_(True)
        if state["step"] == steps:
            checkpoint.save(state)
            return net.state_dict(), scaler.get_scale()
    raise AssertionError("The stream has ended early.")


if __name__ == "__main__":
    sample_run(Path(__file__).parent / "checkpoint-2", 3)
