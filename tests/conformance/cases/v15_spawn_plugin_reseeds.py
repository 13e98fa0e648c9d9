# lightning: 1.5.10
"""DDPSpawnPlugin by position: the workers restart from the global seed and the parent's generators stand still."""

import json
import random

import numpy as np
import torch
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins.environments.lightning_environment import LightningEnvironment
from pytorch_lightning.plugins.training_type.ddp_spawn import DDPSpawnPlugin
from torch.utils.data import DataLoader


def draws():
    return [torch.randint(10000, ()).item(), np.random.randint(10000), random.randrange(10000)]


class Lite(LightningLite):
    def run(self, count, batch_size):
        self.started = True
        result = {"draws": self.all_gather(torch.tensor(draws())).tolist()}
        loader = self.setup_dataloaders(DataLoader(range(count), batch_size=batch_size, shuffle=True))
        result["orders"] = []
        for epoch in (0, 3):
            loader.sampler.set_epoch(epoch)
            result["orders"].append(self.all_gather(torch.cat(list(loader))).tolist())
        result["broadcast"] = self.broadcast({"rank": self.global_rank}, src=1)
        return result


if __name__ == "__main__":
    Lite.seed_everything(14)
    before = draws()
    strategy = DDPSpawnPlugin([torch.device("cpu")] * 2, None, LightningEnvironment())
    lite = Lite(accelerator="cpu", devices=2, strategy=strategy)
    lite.started = False
    result = lite.run(6, batch_size=2)
    print("RESULT", json.dumps({**result, "before": before, "after": draws(), "parent_started": lite.started}))
