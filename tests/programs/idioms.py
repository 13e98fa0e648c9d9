"""What public programs do with `LightningLite`, on two processes. It hard-codes GPUs and has no main guard, as they do.

Each `idiom` runs on every rank. Each rank writes what they returned to `rank-N.json`.
"""

import abc
import argparse
import json
import logging
import os
import signal
from pathlib import Path

import torch
from pytorch_lightning.lite import LightningLite
from torch import nn
from torch.utils.data import DataLoader

IDIOMS = []
SIGNALS = []
signal.signal(signal.SIGUSR1, lambda *_: SIGNALS.append("USR1"))
signal.signal(signal.SIGTERM, lambda *_: SIGNALS.append("TERM"))


class Scale(nn.Module):
    """Multiplies by its weight, so the gradient is the input: 1 on rank 0, 2 on rank 1, and 1.5 when averaged."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.layer.weight)

    def forward(self, x):
        return self.layer(x)

    def generate(self, x):
        return self.layer(self.layer(x))

    def training_step(self, x):
        return self.layer(x).sum()


def idiom(function):
    IDIOMS.append(function)
    return function


def own_input(lite):
    return torch.tensor([lite.global_rank + 1.0])


def with_optimizer():
    model = Scale()
    return model, torch.optim.SGD(model.parameters(), lr=1)


def step(lite, model, optimizer):
    optimizer.zero_grad()
    lite.backward(model(own_input(lite)).sum())
    optimizer.step()
    return optimizer.param_groups[0]["params"][0].item()


@idiom
def save_on_rank_zero(lite):
    if lite.is_global_zero:
        lite.save({"step": 1}, "zero.pt")
        lite.load("zero.pt")
    lite.save(lite.global_rank, f"all-{lite.global_rank}.pt")
    ranks = lite.all_gather(lite.global_rank).tolist()
    return [ranks, lite.load("zero.pt"), sorted(map(str, Path().glob("all-*")))]


@idiom
def module_module(lite):
    inner = lite.setup(Scale()).module
    return [type(inner).__name__, type(getattr(inner, "module", None)).__name__]


@idiom
def checkpoint_keys(lite):
    model, optimizer = lite.setup(*with_optimizer())
    step(lite, model, optimizer)
    resumed = lite.setup(Scale())
    resumed.load_state_dict(model.state_dict())
    return [list(model.state_dict()), next(resumed.parameters()).item()]


@idiom
def objects_in_checkpoints(lite):
    model, optimizer = lite.setup(*with_optimizer())
    step(lite, model, optimizer)
    lite.save({"args": argparse.Namespace(lr=0.5), "model": model}, "objects.pt")
    torch.save({"args": argparse.Namespace(lr=0.25)}, f"direct-{lite.global_rank}.pt")
    lite.barrier()
    saved = lite.load("objects.pt")
    direct = torch.load(f"direct-{lite.global_rank}.pt")
    return [saved["args"].lr, saved["model"].eval()(torch.ones(1)).item(), direct["args"].lr]


@idiom
def name_clashes(lite):
    lite.log("hello")
    lite.save("best", "named.pt")
    lite.barrier()
    return [lite.logger.name, lite.log_dict, lite.load("named.pt")]


@idiom
def own_grad_scaler(lite):
    model, optimizer = lite.setup(*with_optimizer())
    scaler, trace = torch.amp.GradScaler("cpu", init_scale=8), []
    for factor in (1, float("inf")):
        optimizer.zero_grad()
        lite.backward(scaler.scale(model(own_input(lite)).sum() * factor))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        scaler.step(optimizer)
        scaler.update()
        trace.append([next(model.parameters()).item(), scaler.get_scale()])
    return trace


@idiom
def work_outside_run(lite):
    return [step(lite, *lite.set_up_in_constructor), lite.weight_before_run]


class Helper:
    def __init__(self, lite):
        self.lite = lite
        self.loader = lite.setup_dataloaders(DataLoader(range(4)))
        self.model, self.optimizer = lite.setup(*with_optimizer())


@idiom
def passed_around(lite):
    helper = Helper(lite)
    return [step(helper.lite, helper.model, helper.optimizer), [int(item) for item in helper.loader]]


@idiom
def results_of_setup(lite):
    dropped = with_optimizer()
    lite.setup(*dropped)
    model, optimizer = lite.setup(*with_optimizer())
    parent = nn.Sequential(model)
    nested = step(lite, parent, optimizer)
    parent.load_state_dict(parent.state_dict())
    repeated = with_optimizer()
    return [step(lite, *dropped), nested, [step(lite, *lite.setup(*repeated)) for _ in range(2)]]


@idiom
def model_methods(lite):
    model = lite.setup(Scale())
    if not hasattr(model, "generate"):
        return None
    lite.backward(model.training_step(own_input(lite)))
    return [model.generate(own_input(lite)).item(), model.layer.weight.grad.item()]


@idiom
def hard_coded_cuda(lite):
    model = lite.setup(Scale().cuda()).cuda()
    return [model(own_input(lite).cuda(non_blocking=True)).item(), str(lite.device).split(":")[0]]


@idiom
def signals(lite):
    for number in (signal.SIGUSR1, signal.SIGTERM):
        os.kill(os.getpid(), number)
    lite.barrier()
    return sorted(set(SIGNALS))  # Rank 0 also passes its TERM on.


@idiom
def class_shapes(lite):
    try:
        Base()
    except TypeError as error:
        return [lite.entered, lite.describe(), "abstract" in str(error)]
    return None


@idiom
def collectives(lite):
    lite.print("printed by", lite.global_rank)
    model = lite.setup(Scale())
    gradients = []
    for enabled in (True, False):
        with lite.no_backward_sync(model, enabled):
            lite.backward(model(own_input(lite)).sum())
        gradients.append(next(model.parameters()).grad.item())
    with lite.rank_zero_first(), open("order.txt", "a") as file:
        file.write(str(lite.global_rank))
    return {
        "place": [lite.global_rank, lite.local_rank, lite.node_rank, lite.world_size, lite.is_global_zero],
        "broadcast": lite.broadcast({"from": lite.global_rank}, src=1),
        "all_gather": lite.all_gather({"x": own_input(lite)})["x"].tolist(),
        "all_reduce": [lite.all_reduce(own_input(lite), reduce_op=name).item() for name in ("mean", "sum")],
        "no_backward_sync": gradients,
        "rank_zero_first": Path("order.txt").read_text(),
    }


class Described:
    def describe(self):
        return f"{type(self).__name__} on {self.world_size}"


class Base(Described, LightningLite, abc.ABC):
    @abc.abstractmethod
    def work(self): ...

    def run(self):
        self.entered.append("Base")
        return self.work()


class Trainer(Base):
    def __init__(self):
        super().__init__(accelerator="gpu", devices=[0, 1], strategy="ddp")
        self.logger, self.log_dict, self.entered = logging.getLogger("mine"), {}, []
        self._strategy.setup_environment()
        self.set_up_in_constructor = self.setup(*with_optimizer())

    def log(self, message):
        self.log_dict[message] = self.global_rank

    def save(self, content, filepath):
        super().save(f"{content}!" if content == "best" else content, filepath)

    def work(self):
        return {function.__name__: function(self) for function in IDIOMS}

    def run(self):
        self.entered.append("Trainer")
        return super().run()


trainer = Trainer()
trainer.weight_before_run = step(trainer, *trainer.setup(*with_optimizer()))
Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps(trainer.run()))
trainer.barrier()
