# lightning: 1.5.10
"""A program that never calls run(): it starts the ranks through _strategy.setup_environment(), which reseeds."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler


def samples(count):
    x = np.random.RandomState(7).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def draws():
    return [torch.randint(10000, ()).item(), np.random.randint(10000), random.randrange(10000)]


class Lite(LightningLite):
    def run(self):
        pass


def order(lite, loader):
    return lite.all_gather(torch.cat(list(lite.setup_dataloaders(loader)))).tolist()


def main():
    lite = Lite(accelerator="cpu", devices=2, strategy="ddp")
    lite.seed_everything(9)
    result = {"world_size_before": lite.world_size, "draws_before": draws()}
    lite._strategy.setup_environment()
    result["draws_after"] = lite.all_gather(torch.tensor(draws())).tolist()

    net = nn.Linear(3, 1)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.2))
    for x, y in lite.setup_dataloaders(DataLoader(TensorDataset(*samples(8)), batch_size=2)):
        optimizer.zero_grad()
        lite.backward(F.mse_loss(model(x), y))
        optimizer.step()
    result["state"] = {key: value.tolist() for key, value in model.state_dict().items()}

    data = range(8)
    result["with_replacement"] = order(lite, DataLoader(data, sampler=RandomSampler(data, True, 4)))
    try:
        result["weighted"] = order(lite, DataLoader(data, sampler=WeightedRandomSampler([1.0] * 8, 4)))
    except MisconfigurationException:
        result["weighted"] = "refused"
    lite.barrier()
    lite.print("RESULT", json.dumps(result))


if __name__ == "__main__":
    main()
