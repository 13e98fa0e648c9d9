# lightning: 1.9.5
"""What each kind of loader yields in 1.9, where two devices mean ddp and the generators carry on into run()."""

import json
import random

import numpy as np
import torch
from pytorch_lightning.lite import LightningLite
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

DATA = range(8)


def draws():
    return [torch.randint(10000, ()).item(), np.random.randint(10000), random.randrange(10000)]


class Lite(LightningLite):
    def passes(self, epochs=(None, None), **options):
        """Return every rank's indices for each pass, and what the global generator gives afterwards."""
        torch.manual_seed(1)
        loader = self.setup_dataloaders(DataLoader(DATA, batch_size=2, **options))
        orders = []
        for epoch in epochs:
            if epoch is not None:
                loader.sampler.set_epoch(epoch)
            orders.append(" | ".join(map(str, self.all_gather(torch.cat(list(loader))).tolist())))
        return {"orders": orders, "next_draw": torch.randint(10000, ()).item()}

    def run(self):
        return {
            "draws": self.all_gather(torch.tensor(draws())).tolist(),
            "unshuffled": self.passes(),
            "shuffled": self.passes(shuffle=True),
            "shuffled_with_set_epoch": self.passes((5, 6), shuffle=True),
            "own_generator": self.passes(shuffle=True, generator=torch.Generator().manual_seed(3)),
            "with_replacement": self.passes(sampler=RandomSampler(DATA, replacement=True, num_samples=5)),
            "weighted": self.passes(sampler=WeightedRandomSampler([1, 1, 1, 1, 4, 4, 4, 4], num_samples=6)),
            "subset": self.passes(sampler=SubsetRandomSampler([1, 3, 5, 7])),
            "own_distributed": self.passes(sampler=DistributedSampler(DATA, seed=2)),
            "own_distributed_with_set_epoch": self.passes((5, 6), sampler=DistributedSampler(DATA, seed=2)),
        }


if __name__ == "__main__":
    with open("starts.txt", "a") as file:
        file.write("start\n")
    Lite.seed_everything(12)
    before = draws()
    lite = Lite(devices=2)
    world_size = lite.world_size
    result = lite.run()
    with open("starts.txt") as file:
        result["main_block_runs"] = len(file.readlines())
    lite.print("RESULT", json.dumps({"before": before, "world_size_before": world_size, **result}))
