"""A job whose global batch and results do not depend on the number of processes.

Under torchrun, `elastic.py` trains in the folder `run`. It waits after a step for as long as a file `pause-STEP`
exists.
"""

import json
import os
import time
from pathlib import Path

import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from oracle import adam, initial_weights, net_with

GLOBAL_BATCH, EPOCHS = 12, 2
START = initial_weights()


def make_data(size):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.arange(size), *(torch.randn(size, width, generator=generator) for width in (7, 3)))


def train(lite, folder, size=60, should_stop=lambda step: False):
    """Return the weights and, for each finished epoch, the samples that the metrics have counted, and their mean."""
    lite.seed_everything(0, verbose=False)
    model, optimizer = lite.setup(net := net_with(START), adam(net))
    loader = lite.setup_dataloaders(DataLoader(make_data(size), GLOBAL_BATCH // lite.world_size, shuffle=True))
    samples, mean = lite.setup_metrics(torchmetrics.CatMetric(), torchmetrics.MeanMetric())
    checkpoint = Checkpoint(folder, {"data": loader})
    state = {"model": model, "optimizer": optimizer, "metrics": [samples, mean], "step": 0, "epochs": [], "sizes": []}
    state = checkpoint.restore_or_initialize(state)
    while len(state["epochs"]) < EPOCHS:
        for index, inputs, targets in loader:
            optimizer.zero_grad()
            lite.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            samples.update(index.float()), mean.update(index.float())
            state["step"] += 1
            state["sizes"].append(lite.world_size)
            checkpoint.save(state)
            if should_stop(state["step"]):
                return None
        state["epochs"].append([sorted(samples.compute().tolist()), mean.compute().item()])
        samples.reset(), mean.reset()
    weights = {key: value.tolist() for key, value in model.state_dict().items()}
    return {"weights": weights, "epochs": state["epochs"], "sizes": state["sizes"]}


def pause(step):
    while Path(f"pause-{step}").exists():
        Path(f"paused-{step}").touch()
        time.sleep(0.1)
    return False


if __name__ == "__main__":
    lite = Lite("cpu", "ddp", 1, num_nodes=int(os.environ["WORLD_SIZE"]), release="2")
    lite.launch()
    result = train(lite, "run", should_stop=pause)
    if lite.is_global_zero:
        print("RESULT", json.dumps(result))
