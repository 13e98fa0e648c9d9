"""A small model and its data, and the weights that plain torch reaches with them in one process."""

import torch
from torch import nn

STEPS = 4
BATCH = 8


class Net(nn.Module):
    """Odd sizes, which no number of ranks divides, and a tied weight."""

    def __init__(self, inputs=7, outputs=3):
        super().__init__()
        self.first = nn.Linear(inputs, 13)
        self.middle = nn.Linear(13, 13)
        self.again = nn.Linear(13, 13)
        self.last = nn.Linear(13, outputs)
        self.again.weight = self.middle.weight

    def forward(self, x):
        return self.last(self.again(self.middle(self.first(x).tanh()).tanh()))


def initial_weights(seed=0, **sizes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Net(**sizes).state_dict()


def net_with(weights, **sizes):
    net = Net(**sizes)
    net.load_state_dict(weights)
    return net


def adam(net):
    """With the usual tiny eps, Adam would hide a gradient of the wrong scale."""
    named = list(net.named_parameters())
    groups = [
        {"params": [weight for name, weight in named if "bias" not in name], "weight_decay": 0.1},
        {"params": [weight for name, weight in named if "bias" in name], "weight_decay": 0.0, "lr": 2e-2},
    ]
    return torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)


def batch(step, rank=0, world_size=1):
    """A rank's part of the global batch."""
    generator = torch.Generator().manual_seed(step)
    # Inside `run`, ZeRO 3 makes the GPU and the model's precision the defaults.
    on_cpu = {"generator": generator, "device": "cpu", "dtype": torch.float32}
    x, y = torch.randn(BATCH, 7, **on_cpu), 5 * torch.randn(BATCH, 3, **on_cpu)
    return x[rank::world_size], y[rank::world_size]


class PlainTorch:
    """Has the methods of Lite that the training loops use."""

    global_rank, world_size, device = 0, 1, torch.device("cpu")

    def setup(self, model, *optimizers):
        return (model, *optimizers) if optimizers else model

    def backward(self, loss, model=None):
        loss.backward()

    def clip_gradients(self, model, optimizer, max_norm):
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def loss_at(lite, model, step):
    x, y = batch(step, lite.global_rank, lite.world_size)
    return nn.functional.mse_loss(model(x.to(lite.device)), y.to(lite.device))


def train(lite, model, optimizer, steps=range(STEPS), before_step=lambda: None, after_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        lite.backward(loss_at(lite, model, step), model=model)
        before_step()
        optimizer.step()
        after_step()
    return model.state_dict()


def trained_weights(lite=None, start=None):
    lite = lite or PlainTorch()
    net = net_with(start or initial_weights())
    return train(lite, *lite.setup(net, adam(net)))


def distance(actual, expected):
    """The largest difference. Keys may have the prefix of an old wrapper."""
    plain = {key.removeprefix("_module.").removeprefix("module."): value for key, value in actual.items()}
    assert {key: value.shape for key, value in plain.items()} == {key: value.shape for key, value in expected.items()}
    return max((plain[key].cpu().double() - value.cpu().double()).abs().max().item() for key, value in expected.items())
