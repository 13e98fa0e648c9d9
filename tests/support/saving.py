"""The sample checkpoints, and what the tests of `save` and `load` share."""

import pytest
from torch import nn

from fabric_compat import Lite

OLD_RELEASES = ["1.5", "1.6", "1.7", "1.8", "1.9"]
STATES = [f"{release}/{name}.pt" for release in OLD_RELEASES for name in ("single", "ddp")]
WRAPPERS = [f"{release}/wrapper{kind}.pt" for release in OLD_RELEASES for kind in ("", "_bf16", "_double", "_ddp")]
OUR_WRAPPERS = ["format-1/wrapper.pt", "format-1/wrapper_bf16.pt"]


class Program(Lite):
    def run(self):
        pass


@pytest.fixture
def lite():
    return Program()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


def sample_model():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 1)).eval()


def tolerance(sample):
    return 2e-2 if "bf16" in sample else 1e-5
