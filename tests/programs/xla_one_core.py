"""TPU programs of 2022 on one device of torch-xla's CPU backend. Each result is a key of the RESULT line."""

import json

import pytorch_lightning as pl
import torch
from pytorch_lightning.lite import LightningLite

from oracle import Net, PlainTorch, adam, distance, initial_weights, loss_at, net_with, train, trained_weights
from xla_resuming import resuming


class Runner(LightningLite):
    def run(self, case):
        return case(self)


def training(lite):
    net = net_with(initial_weights())
    model, optimizer = lite.setup(net, adam(net))
    weights = train(lite, model, optimizer)
    return {
        "error": distance(weights, trained_weights()),
        "device": str(net.first.weight.device),
        "dtype": str(net.first.weight.dtype),
        "tied": net.again.weight is net.middle.weight,
    }


def moved_first(lite):
    net = net_with(initial_weights())
    optimizer = adam(net)
    lite.to_device(net)
    return distance(train(lite, *lite.setup(net, optimizer)), trained_weights())


def moved_by_hand(lite):
    net = Net()
    optimizer = adam(net)
    try:
        lite.setup(net.to(lite.device), optimizer)
    except ValueError as error:
        return str(error)


def scheduled(lite):
    def weights(lite):
        net = net_with(initial_weights())
        optimizer = adam(net)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return train(lite, *lite.setup(net, optimizer), after_step=scheduler.step)

    return distance(weights(lite), weights(PlainTorch()))


def two_models_with_one_optimizer(lite):
    """The list of parameters is also from before the move."""

    def weights(lite):
        first, second = net_with(initial_weights()), net_with(initial_weights(1, inputs=3), inputs=3)
        parameters = [*first.parameters(), *second.parameters()]
        first, optimizer = lite.setup(first, torch.optim.SGD(parameters, lr=0.1, momentum=0.9))
        both = torch.nn.Sequential(first, lite.setup(second))
        for step in range(3):
            optimizer.zero_grad()
            lite.backward(loss_at(lite, both, step))
            torch.nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()
        return second.state_dict()

    return distance(weights(lite), weights(PlainTorch()))


def resumed(lite):
    net = net_with(initial_weights())
    model, optimizer = lite.setup(net, adam(net))
    train(lite, model, optimizer, range(2))
    lite.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "halfway.pt")
    stored = []
    saved = torch.load("halfway.pt", map_location=lambda storage, place: stored.append(place) or storage)
    errors = []
    for loads_before_setup in (True, False):
        net = net_with(saved["model"])
        optimizer = adam(net)
        if loads_before_setup:
            optimizer.load_state_dict(lite.load("halfway.pt")["optimizer"])
        model, optimizer = lite.setup(net, optimizer)
        if not loads_before_setup:
            optimizer.load_state_dict(lite.load("halfway.pt")["optimizer"])
        errors.append(distance(train(lite, model, optimizer, range(2, 4)), trained_weights()))
    return {"error": max(errors), "stored on": sorted({*stored, str(saved["model"]["first.weight"].device)})}


def batches(lite):
    return [
        str(dataloader.device)
        for dataloader in lite.setup_dataloaders(torch.utils.data.DataLoader(range(4), batch_size=2))
    ]


strategies, plugins = pl.strategies, pl.plugins
FORMS = {
    "tpu_cores=1": lambda: {"tpu_cores": 1},
    "accelerator": lambda: {"accelerator": "tpu", "devices": 1},
    "tpu_cores=[1]": lambda: {"tpu_cores": [1]},
    "tpu_cores=[2]": lambda: {"tpu_cores": [2]},
    "SingleTPUStrategy(2)": lambda: {"strategy": strategies.SingleTPUStrategy(2)},
    "TPUSpawnStrategy": lambda: {"strategy": strategies.TPUSpawnStrategy(), "tpu_cores": 1},
    "TPUPrecisionPlugin": lambda: {"tpu_cores": 1, "plugins": plugins.TPUPrecisionPlugin()},
    "native": lambda: {"strategy": native(), "accelerator": "tpu", "devices": 1},
    # After the others, since Fabric's way to bf16 stops working once an XLA tensor has been used.
    "TPUBf16PrecisionPlugin": lambda: {"tpu_cores": 1, "plugins": plugins.TPUBf16PrecisionPlugin()},
    "precision=bf16": lambda: {"tpu_cores": 1, "precision": "bf16"},
    "precision=16": lambda: {"tpu_cores": 1, "precision": 16},
}


def native():
    from lightning.fabric.strategies import SingleDeviceXLAStrategy

    return SingleDeviceXLAStrategy(0)


results = {name: Runner(**keywords()).run(training) for name, keywords in FORMS.items()}
for case in (moved_first, moved_by_hand, scheduled, two_models_with_one_optimizer, resumed, batches, resuming):
    results[case.__name__] = Runner(tpu_cores=1).run(case)
print("RESULT", json.dumps(results))
