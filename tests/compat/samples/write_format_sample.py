"""Write our own pickled wrapper, in the current `PICKLE_FORMAT`, to `format-N/` beside this script.

    python tests/compat/samples/write_format_sample.py

Run it once when the format changes. The folders of earlier formats stay as they are: users have such files.
"""

from pathlib import Path

import torch
from torch import nn

from fabric_compat import Lite
from fabric_compat.lite._module import PICKLE_FORMAT

FOLDER = Path(__file__).parent / f"format-{PICKLE_FORMAT}"


class Writer(Lite):
    def run(self, name):
        torch.manual_seed(0)
        wrapper = self.setup(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 1))).eval()
        x = 4 * torch.rand(4, 3) - 2
        self.save({"wrapper": wrapper, "input": x, "output": wrapper(x).detach()}, FOLDER / name)


if __name__ == "__main__":
    Writer("cpu", release="default").run("wrapper.pt")
    Writer("cpu", release="1.6", precision="bf16-mixed").run("wrapper_bf16.pt")
