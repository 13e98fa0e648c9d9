# lightning: 1.7.7
"""1.7 lists each weight twice, also for wrappers inside a parent; attributes set on a wrapper stay on it."""

import copy
import json

import torch
from pytorch_lightning.lite import LightningLite
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.linear = nn.Linear(2, 2, bias=False)
        self.register_buffer("shift", torch.ones(2))

    def forward(self, x):
        return (self.linear(x) + self.shift) / self.temperature


class System(nn.Module):
    def __init__(self, encoder, head):
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, x):
        return self.head(self.encoder(x))


class Lite(LightningLite):
    def build(self):
        return System(self.setup(Encoder()), self.setup(nn.Linear(2, 1)))

    def run(self):
        torch.manual_seed(2)
        x = torch.tensor([[1.0, -2.0]])
        system = self.build()
        encoder = system.encoder
        result = {
            "keys": list(encoder.state_dict()),
            "parent_keys": list(system.state_dict()),
            "parameters": [name for name, _ in system.named_parameters()],
            "output": system(x).item(),
        }
        self.save(system.state_dict(), "out/system.pt")
        resumed = self.build()
        resumed.load_state_dict(self.load("out/system.pt"))
        result["resumed"] = resumed(x).item()

        encoder.temperature = 4.0
        result["temperature"] = [encoder.temperature, encoder.module.temperature]
        result["after_setting"] = system(x).item()

        average = copy.deepcopy(encoder)
        with torch.no_grad():
            average.linear.weight.zero_()
        result["copy"] = [average(x).tolist(), encoder(x).tolist()]
        system.eval()
        result["training"] = [encoder.training, encoder.module.training]
        return result


if __name__ == "__main__":
    print("RESULT", json.dumps(Lite().run()))
