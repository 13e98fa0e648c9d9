# lightning: 1.9.5
"""In 1.9 LightningLite is a Fabric: run is optional, Fabric's methods are there, and set_epoch is overwritten."""

import json

import torch
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins import MixedPrecisionPlugin
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Probe(nn.Linear):
    """Remembers the dtypes of its input and of its result."""

    def __init__(self):
        super().__init__(2, 1)
        self.seen = None

    def forward(self, x):
        y = super().forward(x)
        self.seen = [str(x.dtype), str(y.dtype)]
        return y


def outcome(action):
    try:
        action()
    except (ValueError, TypeError, RuntimeError) as error:
        return next(kind.__name__ for kind in (ValueError, TypeError, RuntimeError) if isinstance(error, kind))
    return "accepted"


class Helper(LightningLite):
    pass


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    lite = Helper(strategy="auto", plugins=MixedPrecisionPlugin("bf16", "cpu"))
    net = Probe()
    model = lite.setup_module(net)
    optimizer = lite.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1))
    output = model(torch.ones(1, 2))
    model.seen = "set on the wrapper"

    sampler = DistributedSampler(range(6), num_replicas=1, rank=0)
    loader = lite.setup_dataloaders(DataLoader(range(6), batch_size=6, sampler=sampler))
    orders = []
    for epoch in (7, 7):
        sampler.set_epoch(epoch)
        orders.append(next(iter(loader)).tolist())

    result = {
        "benchmark": torch.backends.cudnn.benchmark,
        "run": lite.run(),
        "inside": net.seen,
        "output": str(output.dtype),
        "optimizer": type(optimizer).__name__,
        "keys": list(model.state_dict()),
        "parameters": [name for name, _ in model.named_parameters()],
        "orders": orders,
        "gathered": lite.all_gather({"count": 3, "loss": torch.tensor([0.5])})["loss"].tolist(),
        "gathered_int": str(lite.all_gather(3).dtype),
        "loggers": lite.loggers,
        "model_twice": outcome(lambda: lite.setup_module(model)),
        "no_optimizers": outcome(lite.setup_optimizers),
        "no_loaders": outcome(lite.setup_dataloaders),
        "launch_without_parameter": outcome(lambda: lite.launch(lambda: None)),
        "bad_strategy": outcome(lambda: Helper(strategy="round_robin")),
        "no_gpu": outcome(lambda: Helper(accelerator="cuda")),
    }
    print("RESULT", json.dumps(result))
