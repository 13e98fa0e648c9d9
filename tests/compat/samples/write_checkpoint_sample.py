"""Writes `format-1/run`, a `Checkpoint` from the middle of a pass. It is committed, and is never written again."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader

from fabric_compat.checkpoint import Checkpoint


def sample_run(folder, steps, seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loader = DataLoader(torch.arange(10.0).reshape(10, 1), batch_size=2, shuffle=True)
    ckpt = Checkpoint(folder, {"data": loader}, max_to_keep=1)
    state = ckpt.restore_or_initialize({"model": model, "optimizer": optimizer, "step": 0})
    while True:
        for x in loader:
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
            state["step"] += 1
            if state["step"] == steps:
                ckpt.save(state, metric=1.0)
                return model.state_dict()


if __name__ == "__main__":
    sample_run(Path(__file__).parent / "format-1" / "run", 2)
