# lightning: 1.6.5
"""Lite as a second base under an ABC and a mixin, set up in __init__, handed to a helper, with no main guard."""

import json
import signal
from abc import ABC, ABCMeta, abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning.lite import LightningLite
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def samples(count):
    x = np.random.RandomState(7).uniform(-1, 1, size=(count, 3))
    y = np.sin(x @ [[1.0], [-2.0], [0.5]])
    return torch.tensor(x, dtype=torch.float32), torch.tensor(y, dtype=torch.float32)


def outcome(action):
    try:
        action()
    except (ValueError, TypeError, RuntimeError) as error:
        return next(kind.__name__ for kind in (ValueError, TypeError, RuntimeError) if isinstance(error, kind))
    return "accepted"


class Journal:
    def log(self, name, value):
        self.log_dict.setdefault(name, []).append(value)

    @property
    def logger(self):
        return "journal"


class BaseTrainer(Journal, LightningLite, ABC):
    def __init__(self, lr, devices=None):
        LightningLite.__init__(self, "cpu", None, devices, 1, 32, None, None, None)
        self.log_dict = {}
        net = self.build()
        self.model, self.optimizer = self.setup(net, torch.optim.SGD(net.parameters(), lr=lr))
        self.loader = self.setup_dataloaders(DataLoader(TensorDataset(*samples(6)), batch_size=3))

    @abstractmethod
    def build(self): ...

    def save(self, tag):
        super().save(content={"tag": tag}, filepath=f"saved/{tag}.pt")

    def run(self, epochs):
        for _ in range(epochs):
            train_epoch(self, self.model, self.optimizer, self.loader)


class Regression(BaseTrainer):
    def build(self):
        return nn.Linear(3, 1)

    def run(self, epochs=1):
        super().run(epochs)
        self.save("last")
        return self.load(filepath="saved/last.pt")


class Mixin(metaclass=ABCMeta):
    def log(self, message):
        return "mixin " + message

    def call(self):
        return "mixin call"


class LiteFirst(LightningLite, Mixin):
    def run(self):
        self.setup(nn.Linear(1, 1))
        return [self.log("log"), self.call()]


class WithoutRun(LightningLite):
    pass


def train_epoch(lite, model, optimizer, loader):
    for x, y in loader:
        optimizer.zero_grad(True)
        loss = F.mse_loss(model(x), y)
        lite.backward(loss, model=model)
        optimizer.step()
        lite.log("loss", loss.item())


def requeue(signum, frame):
    pass


signal.signal(signal.SIGUSR1, requeue)
signal.signal(signal.SIGTERM, requeue)
torch.manual_seed(1)
trainer = Regression(0.1)
result = {
    "loaded": trainer.run(epochs=2),
    "journal": trainer.log_dict,
    "logger": trainer.logger,
    "handlers_kept": [signal.getsignal(number) is requeue for number in (signal.SIGUSR1, signal.SIGTERM)],
    "lite_first": LiteFirst().run(),
    "abstract_build": outcome(lambda: BaseTrainer(0.1)),
    "without_run": outcome(WithoutRun),
}
print("RESULT", json.dumps(result))
