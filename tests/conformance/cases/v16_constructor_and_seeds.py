# lightning: 1.6.5
"""The constructor resets torch's determinism switches, bad seeds are replaced, and step() returns the loss."""

import json
import os
import warnings

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins import DoublePrecisionPlugin, SingleDevicePlugin
from pytorch_lightning.utilities.seed import seed_everything
from torch import nn


def replaced(seed_function, seed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        used = seed_function(seed)
    return {
        "in_range": 0 <= used < 2**32,
        "exported": os.environ["PL_GLOBAL_SEED"] == str(used),
        "warned": bool(caught),
    }


class Lite(LightningLite):
    def run(self):
        net = nn.Linear(1, 1, bias=False)
        nn.init.ones_(net.weight)
        model = self.setup(model=net, move_to_device=False)
        _, optimizer = self.setup(net, torch.optim.SGD(net.parameters(), lr=0.25))

        def closure():
            loss = model(torch.tensor([[2.0]])).sum()
            self.backward(loss)
            return loss

        return [optimizer.step(closure).item(), optimizer.step(), net.weight.item()]


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.use_deterministic_algorithms(True)
    lite = Lite(num_nodes=None)
    result = {
        "benchmark": torch.backends.cudnn.benchmark,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "steps": lite.run(),
        "negative": replaced(lite.seed_everything, -1),
        "too_large": replaced(seed_everything, 2**32),
        "negative_at_top_level": replaced(pl.seed_everything, -1),
        "text": [Lite.seed_everything("12"), np.random.randint(1000), os.environ["PL_SEED_WORKERS"]],
        "from_environment": [seed_everything(), os.environ["PL_SEED_WORKERS"]],
        "strategy_in_plugins": str(Lite(plugins=[SingleDevicePlugin(torch.device("cpu"))]).device),
        "plugin_beats_flag": Lite(precision=32, plugins=DoublePrecisionPlugin())._precision_plugin.precision,
    }
    print("RESULT", json.dumps(result))
