"""What a 1.9 program on two ranks sees of its strategy, accelerator, precision and model.

The real 1.9.5 runs all of it but `observe_ours` and what that calls.
"""

import os
import pickle
import sys
import warnings

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric, accelerators, plugins, strategies
from pytorch_lightning.accelerators import TPUAccelerator
from torch import nn


def take_means(reduce, rank):
    """Return the mean and what is left in the argument, for integers and for floats."""
    tensors = [torch.tensor(1 + rank), torch.tensor(1.0 + rank)]
    return [[reduce(tensor).item(), tensor.item()] for tensor in tensors]


class Doubling(strategies.DDPStrategy):
    def all_reduce(self, tensor, group=None, reduce_op="mean"):
        return 2 * super().all_reduce(tensor, group, reduce_op)


class Board(accelerators.Accelerator):
    setup_device = teardown = lambda self, *rest: None
    parse_devices = staticmethod(int)
    get_parallel_devices = staticmethod(lambda count: count * [torch.device("cpu")])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)


class WithoutAutocast(plugins.MixedPrecision):
    def _autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


def name_classes(value, package, names):
    return [name for name in names.split() if isinstance(value, getattr(package, name))]


def observe_classes():
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, precision=64)
    strategy = fabric.strategy
    return [
        *name_classes(strategy, strategies, "DDPStrategy DataParallelStrategy FSDPStrategy ParallelStrategy"),
        *name_classes(fabric.accelerator, accelerators, "Accelerator CPUAccelerator CUDAAccelerator"),
        *name_classes(strategy.precision, plugins, "Precision DoublePrecision MixedPrecision"),
        *name_classes(strategy.cluster_environment, plugins.environments, "ClusterEnvironment SLURMEnvironment"),
        *name_classes(strategy.checkpoint_io, plugins, "CheckpointIO TorchCheckpointIO XLACheckpointIO"),
        *name_classes(pickle.loads(pickle.dumps(plugins.Precision())), plugins, "Precision DoublePrecision"),
    ]


def observe_properties(fabric):
    part = pl.LightningModule()
    part.weight = nn.Parameter(torch.ones(1))
    model = fabric.setup(nn.Sequential(part))
    seen = []
    for change in (model.half, lambda: model.to(torch.float64), lambda: model.to("meta")):
        change()
        seen.append(f"{part.device} {part.dtype}")
    return seen


def observe(fabric):
    for name in [name for name in os.environ if name.startswith(("LT_", "FABRIC_COMPAT_OVERRIDES"))]:
        del os.environ[name]
    rank = fabric.global_rank
    with Fabric(plugins=WithoutAutocast("bf16", "cpu")).autocast():
        product = torch.ones(1, 1) @ torch.ones(1, 1)
    result = {
        "means": take_means(fabric.strategy.all_reduce, rank),
        "overridden_means": take_means(Fabric(strategy=Doubling(), devices=2).strategy.all_reduce, rank),
        "classes": observe_classes(),
        "properties": observe_properties(fabric),
        "own_accelerator": Fabric(accelerator=Board(), devices=1).device.type,
        "own_autocast": str(product.dtype),
        "tpu": [TPUAccelerator.auto_device_count(), TPUAccelerator.parse_devices("3,")],
    }
    return result if "fabric_compat" not in sys.modules else {**result, **observe_ours(rank)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)

    def step(self, x):
        return self.layer(x).square().sum()

    def call_self(self, x):
        return {"loss": self(x).sum()}

    def step_and_backward(self, x):
        self.layer(x).sum().backward()

    def criterion(self, output):
        return output.sum()

    def penalty(self):
        return self.layer.weight.square().sum()


def accumulate(lite, model, x):
    with lite.no_backward_sync(model):
        lite.backward(model.step(x))
    lite.backward(model(x).sum())


def mark(lite, model, x):
    model.mark_forward_method("step")
    lite.backward(model.step(x))


def follow_forward(lite, model, x):
    lite.backward(model(x).sum())
    for _ in range(2):
        lite.backward(model.step(x))


STEPS = {
    "step": lambda lite, model, x: lite.backward(model.step(x)),
    "call_self": lambda lite, model, x: model.call_self(x)["loss"].backward(),
    "step_and_backward": lambda lite, model, x: model.step_and_backward(x),
    "after_forward": follow_forward,
    "criterion": lambda lite, model, x: lite.backward(model.criterion(model(x))),
    "penalty": lambda lite, model, x: lite.backward(model(x).sum() + model.penalty()),
    "before_forward": lambda lite, model, x: lite.backward(model.step(x) + model(x).sum()),
    "accumulated": accumulate,
    "marked": mark,
    "no_backward": lambda lite, model, x: model.step(x),
    "gradient_of_input": lambda lite, model, x: torch.autograd.grad(model.step(x.requires_grad_()), x),
}


def observe_step(lite, step):
    """Return the warnings of the step, and whether the ranks have the same gradient after it."""
    model = lite.setup(Net())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(lite, model, torch.ones(2) + lite.global_rank)
    gradient = model.layer.weight.grad
    is_same = gradient is None or torch.equal(*lite.all_gather(gradient))
    return [[str(warning.message).split()[1] for warning in caught if "FC306" in str(warning.message)], is_same]


def observe_older_subclasses():
    """Use a strategy with the abstract methods of 1.8 and an accelerator with those of 1.6."""

    class Alone(strategies.Strategy):
        root_device, is_global_zero = torch.device("cpu"), True
        module_to_device = batch_to_device = all_gather = barrier = broadcast = lambda self, *rest: None

        def reduce(self, tensor, group=None, reduce_op="mean"):
            return tensor + 1

    class OldBoard(pl.accelerators.Accelerator):
        parse_devices = staticmethod(int)
        get_parallel_devices = staticmethod(Board.get_parallel_devices)
        auto_device_count = is_available = staticmethod(lambda: 1)

        def setup_environment(self, root_device):
            devices.append(root_device.type)

    devices = []
    Fabric(accelerator=OldBoard(), devices=1).launch()
    return [Fabric(strategy=Alone()).all_reduce(torch.tensor(1)).item(), devices]


def observe_ours(rank):
    from fabric_compat import Lite

    class Program(Lite):
        def run(self, function):
            return function(self)

    def run_on_both(function, release, **ddp_arguments):
        return Program("cpu", strategies.DDPStrategy(**ddp_arguments), 2, release=release).run(function)

    def observe_steps(lite):
        return {name: observe_step(lite, step) for name, step in STEPS.items()}

    def observe_means(lite):
        methods = [lite.all_reduce, lite.strategy.all_reduce, getattr(lite.strategy, "reduce", None)]
        return [take_means(method, rank) for method in methods if method]

    os.environ["LOCAL_RANK"] = str(rank)  # The processes exist, so no further `Lite` may start any.
    return {
        "older_subclasses": observe_older_subclasses(),
        "steps": run_on_both(observe_steps, "default"),
        "steps_with_bucket_views": run_on_both(observe_steps, "1.7", gradient_as_bucket_view=True),
        "means_by_release": {
            release: run_on_both(observe_means, release) for release in ("1.5", "1.9", "default", "2")
        },
    }
