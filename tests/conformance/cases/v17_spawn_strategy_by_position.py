# lightning: 1.7.7
"""DDPSpawnStrategy with every argument by position, forking; generators seeded by hand carry on into run()."""

import json
from datetime import timedelta

import numpy as np
import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.lite import LightningLite
from pytorch_lightning.plugins import NativeMixedPrecisionPlugin
from pytorch_lightning.strategies.ddp_spawn import DDPSpawnStrategy
from pytorch_lightning.utilities.distributed import rank_zero_only
from torch import nn
from torch.utils.data import DataLoader


def draws():
    # The random module is left out: Python reseeds it from the system in every forked child.
    return [torch.randint(10000, ()).item(), np.random.randint(10000)]


class Probe(nn.Linear):
    """Remembers the dtypes of its input and of its result."""

    def __init__(self):
        super().__init__(2, 1)
        self.seen = None

    def forward(self, x):
        y = super().forward(x)
        self.seen = [str(x.dtype), str(y.dtype)]
        return y


@rank_zero_only
def on_rank_zero():
    return 1


def main():
    # A local class cannot be pickled, so this only works if the workers are forked.
    class Lite(LightningLite):
        def run(self):
            result = {"draws": self.all_gather(torch.tensor(draws())).tolist()}
            loader = self.setup_dataloaders(DataLoader(range(6), batch_size=3, shuffle=True))
            result["orders"] = [self.all_gather(torch.cat(list(loader))).tolist() for _ in range(2)]
            model = self.setup(Probe())
            model(torch.ones(1, 2))
            result["inside"] = model.seen
            result["backend"] = torch.distributed.get_backend()
            result["rank_zero_only"] = self.all_gather(on_rank_zero() or 0).tolist()
            return result

    np.random.seed(16)
    torch.manual_seed(16)
    before = draws()
    precision = NativeMixedPrecisionPlugin("bf16", "cpu")
    strategy = DDPSpawnStrategy(
        CPUAccelerator(), None, None, None, precision, None, None, None, "gloo", timedelta(minutes=1), "fork"
    )
    print("RESULT", json.dumps({"before": before, **Lite(devices=2, strategy=strategy).run()}))


if __name__ == "__main__":
    main()
