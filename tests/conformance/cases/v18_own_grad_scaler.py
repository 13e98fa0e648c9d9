# lightning: 1.8.6
"""A program's own GradScaler and clipping on the wrapped optimizer, dropped setup() results and model.zero_grad()."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.lite import LightningLite
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def samples(count):
    x = np.random.RandomState(7).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


class Lite(LightningLite):
    def scaled(self, x, y):
        net = nn.Linear(3, 1)
        model, optimizer = self.setup(net, torch.optim.AdamW(net.parameters(), lr=0.05))
        scaler = torch.cuda.amp.GradScaler(enabled=self.device.type == "cuda")
        norms = []
        for _ in range(3):
            optimizer.zero_grad(set_to_none=True)
            self.backward(scaler.scale(F.mse_loss(model(x), y)))
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
            scaler.step(optimizer)
            scaler.update()
            for group in optimizer.param_groups:
                group["lr"] /= 2
        return {"norms": norms, "weight": model.weight.tolist(), "lr": optimizer.optimizer.param_groups[0]["lr"]}

    def dropped(self, x, y):
        net = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
        loader = DataLoader(TensorDataset(x, y), batch_size=4)
        for _ in range(2):
            self.setup(net, optimizer)
            self.setup_dataloaders(loader)
            for inputs, targets in loader:
                optimizer.zero_grad()
                self.backward(F.mse_loss(net(inputs), targets))
                optimizer.step()
        return net.weight.tolist()

    def idle_head(self, x, y):
        heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
        model, optimizer = self.setup(heads, torch.optim.SGD(heads.parameters(), lr=0.1, weight_decay=0.5))
        for task in (0, 1, 1):
            model.zero_grad()
            self.backward(F.mse_loss(model.module[task](x), y))
            optimizer.step()
        return heads[0].weight.tolist()

    def own_autocast(self, x):
        model = self.setup(nn.Linear(3, 1))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return [str(model(x).dtype), str(model.module(x).dtype)]

    def run(self):
        self.seed_everything(6)
        x, y = samples(8)
        return {
            "scaled": self.scaled(x, y),
            "dropped": self.dropped(x, y),
            "idle_head": self.idle_head(x, y),
            "own_autocast": self.own_autocast(x),
        }


if __name__ == "__main__":
    print("RESULT", json.dumps(Lite(accelerator="auto", devices="auto").run()))
