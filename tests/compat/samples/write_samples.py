"""Write sample checkpoints through the `save` of a real old Lightning release.

Run it once per release, with the interpreter of an environment that has Python 3.10, torch 1.13.1, numpy 1.26 and
pytorch-lightning 1.5.10, 1.6.5, 1.7.7, 1.8.6 or 1.9.5:

    python tests/compat/samples/write_samples.py

The files go to a folder beside this script that is named after the release, such as `1.6/`:

- `single.pt`, `ddp.pt`: the state dicts of the wrapped model and optimizer after one step, with the kinds of values
  that programs keep beside them.
- `wrapper.pt`, `wrapper_bf16.pt`, `wrapper_double.pt`, `wrapper_ddp.pt`: the whole pickled wrapper.

Each also holds an `input` and the `output` that the wrapper gave for it in eval mode. The `ddp` files come from
two CPU processes.
"""

import argparse
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.lite import LightningLite
from torch import nn

FOLDER = Path(__file__).parent / ".".join(pl.__version__.split(".")[:2])


class Writer(LightningLite):
    def run(self, wrapper_file, state_file=None, dtype=torch.float32):
        torch.manual_seed(0)
        # Before 1.8, precision=64 left it to the program to convert the model.
        model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 1)).to(dtype)
        wrapper, optimizer = self.setup(model, torch.optim.Adam(model.parameters(), lr=0.1))
        x = 4 * torch.rand(4, 3) - 2
        self.backward((wrapper(x + self.global_rank) - 1).square().mean())
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

        wrapper.eval()
        example = {"input": x, "output": wrapper(x).detach()}
        if state_file is not None:
            state = {
                "model": wrapper.state_dict(),
                "optimizer": optimizer.state_dict(),
                "args": argparse.Namespace(lr=0.1),
                "best": np.float64(0.25),
                "history": np.arange(3),
            }
            self.save({**state, **example}, str(FOLDER / state_file))
        self.save({"wrapper": wrapper, **example}, str(FOLDER / wrapper_file))
        self.barrier()


if __name__ == "__main__":
    # Spawning, unlike "ddp", does not run this block again in the second process.
    Writer().run("wrapper.pt", "single.pt")
    Writer(precision="bf16").run("wrapper_bf16.pt")
    Writer(precision=64).run("wrapper_double.pt", dtype=torch.float64)
    Writer(accelerator="cpu", devices=2, strategy="ddp_spawn").run("wrapper_ddp.pt", "ddp.pt")
