# lightning: 1.6.5
"""Without seed_everything the generators carry on into run(); a dropped setup() result leaves the ranks apart."""

import json
import random

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader


def samples(count):
    x = np.random.RandomState(7).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def draws():
    # NumPy is left out: the launcher takes its start-up delays from that generator, on rank 0 only.
    return [torch.randint(10000, ()).item(), random.randrange(10000)]


class Lite(LightningLite):
    def run(self):
        result = {"draws": self.all_gather(torch.tensor(draws())).tolist()}
        loader = self.setup_dataloaders(DataLoader(range(7), batch_size=2, shuffle=True))
        result["order"] = self.all_gather(torch.cat(list(loader))).tolist()
        x, y = (t[self.global_rank :: 2] for t in samples(8))

        torch.manual_seed(self.global_rank)
        net = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.2)
        self.setup(net, optimizer)
        result["bias_after_setup"] = self.all_gather(net.bias.detach()).tolist()
        self.backward(F.mse_loss(net(x), y))
        optimizer.step()
        result["bias_after_step"] = self.all_gather(net.bias.detach()).tolist()

        model = self.setup(nn.BatchNorm1d(3))
        model(x).sum().backward()
        model.eval()
        model(x)
        result["running_mean"] = self.all_gather(model.module.module.running_mean).tolist()
        result["keys"] = list(model.state_dict())
        return result


if __name__ == "__main__":
    random.seed(11)
    torch.manual_seed(11)
    before = draws()
    strategy = DDPStrategy(CPUAccelerator(), None, LightningEnvironment(), broadcast_buffers=False)
    lite = Lite(devices=2, strategy=strategy)
    world_size = lite.world_size
    result = lite.run()
    lite.print("RESULT", json.dumps({**result, "before": before, "world_size_before": world_size}))
