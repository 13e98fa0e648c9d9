# lightning: 1.8.6
"""In 1.8 two devices still mean spawn, but the workers carry on from the parent's generators."""

import json
import random

import numpy as np
import torch
from pytorch_lightning.lite import LightningLite
from torch.utils.data import DataLoader, Dataset


def draws():
    return [torch.randint(10000, ()).item(), np.random.randint(10000), random.randrange(10000)]


class Noise(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


class Lite(LightningLite):
    def run(self):
        result = {"draws": self.all_gather(torch.tensor(draws())).tolist()}
        loader = self.setup_dataloaders(DataLoader(Noise(), num_workers=1, multiprocessing_context="fork"))
        result["worker_draws"] = [self.all_gather(next(iter(loader))[0]).tolist() for _ in range(2)]
        return result


if __name__ == "__main__":
    with open("starts.txt", "a") as file:
        file.write("start\n")
    Lite.seed_everything(15)
    before = draws()
    result = Lite(accelerator="cpu", devices=2).run()
    with open("starts.txt") as file:
        result["main_block_runs"] = len(file.readlines())
    print("RESULT", json.dumps({**result, "before": before, "after": draws()}))
