"""What the short paths of a step must not skip."""

import collections
import dataclasses

import pytest
import torch
from lightning.fabric.plugins import Precision
from lightning.fabric.strategies import SingleDeviceStrategy
from lightning.fabric.utilities import move_data_to_device
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fabric_compat import Lite
from support.training import Spy, X, network, on_cpu, train, with_optimizer

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")

HOOKS = [
    *((SingleDeviceStrategy, name) for name in ("backward", "optimizer_step")),
    *((Precision, name) for name in ("pre_backward", "backward", "post_backward", "optimizer_step")),
]


def noting(calls, function):
    return lambda *args, **kwargs: calls.append(1) or function(*args, **kwargs)


@pytest.mark.parametrize(("base", "name"), HOOKS)
def test_a_subclass_is_called(base, name):
    calls = []
    own = type("Own", (base,), {name: noting(calls, getattr(base, name))})()
    lite = on_cpu(**{"plugins" if base is Precision else "strategy": own})
    assert_close(train(*lite.setup(*with_optimizer()), lite.backward), train(*with_optimizer()))
    assert len(calls) == 3


@pytest.mark.parametrize(("base", "name"), HOOKS)
def test_a_method_that_is_assigned_between_steps_is_called(base, name):
    calls, lite = [], on_cpu()
    parts = lite.setup(*with_optimizer())
    train(*parts, lite.backward)
    owner = lite._precision_plugin if base is Precision else lite._strategy
    setattr(owner, name, noting(calls, getattr(owner, name)))
    train(*parts, lite.backward)
    assert len(calls) == 3


def test_a_scaler_or_a_precision_that_is_assigned_between_steps_is_used():
    weight, lite = torch.ones((), requires_grad=True), on_cpu(precision="bf16")
    lite.backward(weight * 1)
    lite._precision_plugin.scaler = torch.amp.GradScaler("cpu", init_scale=4)
    lite.backward(weight * 1)
    assert weight.grad == 5
    lite = on_cpu()
    lite.backward(weight * 1)
    lite._strategy.precision = type("Idle", (Precision,), {"backward": lambda *_: None})()
    lite.backward(weight * 1)
    assert weight.grad == 6


def test_backward_passes_its_arguments_on():
    weight, lite = torch.ones(2, requires_grad=True), on_cpu()
    squares = weight.square()
    lite.backward(squares, torch.tensor([1.0, 2.0]), retain_graph=True)
    lite.backward(squares, gradient=torch.ones(2))
    assert weight.grad.tolist() == [4, 6]


class Heads(nn.Linear):
    def forward(self, x):
        return {"whole": (y := super().forward(x)), "parts": y.float().unbind(1), "leaf": self.bias}


@pytest.mark.parametrize("pick", [lambda y: y["whole"], lambda y: y["parts"][1], lambda y: y["leaf"]])
def test_every_output_is_guarded_and_any_lite_may_pass(pick):
    model = on_cpu("2", precision="bf16-mixed").setup(Heads(3, 2))
    output, seen = pick(model(X)), []
    output.register_hook(seen.append)
    on_cpu("2").backward(output.sum())
    assert len(seen) == 1
    with pytest.raises(RuntimeError, match=r"instead of `loss.backward\(\)`"):
        pick(model(X)).sum().backward()


def test_each_argument_is_cast_and_the_callers_containers_stay_its_own():
    class Both(Spy):
        def forward(self, first, second, *, batch):
            self.seen = [first.dtype, second.dtype, batch.pop("x").dtype]

    spy, batch = Both(), {"x": X.half()}
    on_cpu().setup(spy)(X, X.double(), batch=batch)
    assert (spy.seen, list(batch)) == ([torch.float32] * 3, ["x"])


class Wrapping(SingleDeviceStrategy):
    """Puts a module around the model, as DDP does."""

    def setup_module(self, module):
        return nn.Sequential(module)


class WithMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def apply_to(self, function, x):
        """Says what it does."""
        return function(x)


def test_release_2_refuses_a_method_only_if_it_runs_the_models_own_layers():
    model = on_cpu("2", strategy=Wrapping()).setup(WithMethods())
    assert model.apply_to.__doc__ == "Says what it does."
    assert_close(model.apply_to(nn.Tanh(), X), X.tanh())
    with pytest.raises(RuntimeError, match=r"WithMethods.apply_to\(\).*mark_forward_method\('apply_to'\)"):
        model.apply_to(model.layers[0], X)
    with pytest.raises(ZeroDivisionError):
        model.apply_to(lambda x: 1 / x, 0)
    assert not torch.nn.modules.module._global_forward_hooks


@dataclasses.dataclass
class Sample:
    x: torch.Tensor


class MovesItself(dict):
    def to(self, device):
        return str(device)


def test_a_batch_moves_as_under_fabric():
    class OnMeta(Lite):
        device = torch.device("meta")

    pair = collections.namedtuple("Pair", "x name")
    given = {"a": [X, (X, 1, None, "b")], "b": pair(X, "c"), "c": Sample(X), "d": MovesItself(x=X), "e": range}
    (batch,) = OnMeta("cpu").setup_dataloaders(DataLoader([given], None, collate_fn=lambda sample: sample))
    assert repr(batch) == repr(move_data_to_device(given, "meta"))
    assert given["a"][0] is X
