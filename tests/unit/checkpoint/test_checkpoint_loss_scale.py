"""The loss scale of fp16 training belongs to the optimizer's state. A scaler also works on the CPU."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint


def train(folder, until, library=Lite, has_scaler=True):
    scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    plugins = MixedPrecision("16-mixed", "cpu", scaler) if has_scaler else None
    lite = library(accelerator="cpu", precision=None, plugins=plugins, **({"release": "2"} if library is Lite else {}))
    torch.manual_seed(0)
    net, inputs = torch.nn.Linear(4, 1), 5 * torch.randn(8, 4)
    model, optimizer = lite.setup(net, torch.optim.Adam(net.parameters(), 1e-2))
    checkpoint = Checkpoint(folder)
    state = checkpoint.restore_or_initialize({"model": model, "optimizer": optimizer, "step": 0})
    for _ in range(state["step"], until):
        optimizer.zero_grad()
        lite.backward(model(inputs).square().mean())
        optimizer.step()
    checkpoint.save({**state, "step": until})
    return net.weight.tolist(), scaler.state_dict()


@pytest.mark.parametrize("library", [Lite, Fabric])
def test_a_resumed_run_goes_on_with_its_loss_scale(tmp_path, library):
    _, halfway = train(tmp_path / "resumed", 10, library)
    assert halfway["scale"] < 2**16
    assert train(tmp_path / "resumed", 20, library) == train(tmp_path / "straight", 20, library)


def test_a_checkpoint_without_a_loss_scale_restores_with_a_warning(tmp_path):
    train(tmp_path, 1, has_scaler=False)
    with pytest.warns(RuntimeWarning, match="Not restored: the loss scale of"):
        train(tmp_path, 2)
