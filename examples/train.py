"""A classifier trained the way it was done in 2022. Run it with `fabric-compat run examples/train.py`."""

import argparse
import os

import torch
from pytorch_lightning.lite import LightningLite
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_dataset(size=512, features=16, classes=4):
    inputs = torch.randn(size, features)
    labels = (inputs @ torch.randn(features, classes)).argmax(dim=1)
    return TensorDataset(inputs, labels)


class Lite(LightningLite):
    def run(self, args):
        self.seed_everything(args.seed)
        self.print(f"world size: {self.world_size}")

        loader = self.setup_dataloaders(DataLoader(make_dataset(), batch_size=args.batch_size, shuffle=True))
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
        model, optimizer = self.setup(model, optimizer)

        for epoch in range(1, args.epochs + 1):
            total = 0.0
            for inputs, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(inputs), labels)
                self.backward(loss)
                optimizer.step()
                total += loss.item()
            self.print(f"epoch {epoch}: loss {total / len(loader):.4f}")

        if self.is_global_zero:
            os.makedirs(args.output, exist_ok=True)
            path = os.path.join(args.output, "last.pt")
            self.save({"model": model.state_dict(), "args": args}, path)
            print(f"saved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2, help="on the CPU, when there are no GPUs")
    parser.add_argument("--precision", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output", default="runs")
    args = parser.parse_args()

    devices = None if args.gpus else args.processes
    Lite(strategy="ddp", gpus=args.gpus, devices=devices, precision=args.precision).run(args)
