"""Models whose parts run on some data shards only, and the same training in one process."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 6


def make_block(hidden=5):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, choice):
        return self.experts[choice](x)


class Constrained(nn.Linear):
    """Changes its own weights, and keeps a loss that is computed after its output."""

    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        self.bias.data = self.bias.data.clamp(-0.1, 0.1)
        output = super().forward(x)
        self.penalty = (output @ self.weight).square().mean()
        return output


class Branching(nn.Module):
    """`how` names what differs between the data shards. `draw` makes this shard's choices."""

    def __init__(self, how):
        super().__init__()
        self.how, self.stem = how, nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(make_block(4 + index) for index in range(3))
        self.mixtures = nn.ModuleList([Experts()])
        self.heads = nn.ModuleList(make_block() for _ in range(3))
        self.scales = nn.ParameterList(nn.Parameter(torch.tensor(1.0)) for _ in range(3))
        self.constrained = nn.ModuleList([Constrained(WIDTH, WIDTH)])
        self.unused = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, draw):
        how, x = self.how, self.stem(x)
        order = {
            "layerdrop": lambda: [index for index in range(3) if draw.random() < 0.5],
            "order": lambda: draw.sample(range(3), 3),
            "repeats": lambda: [0, *[1] * draw.randrange(3), 2],
        }.get(how.removesuffix("_recomputed").removesuffix("_reentrant"), lambda: range(3))()
        for layer in (self.layers[index] for index in order):
            recomputes = how.endswith(("_recomputed", "_reentrant"))
            x = x + (checkpoint(layer, x, use_reentrant=how.endswith("_reentrant")) if recomputes else layer(x))
        if how == "changed_view":
            x = self.layers[0](x[None]).relu_()[0]
        if how == "constrained":
            x = self.constrained[0](x) * (1 + self.constrained[0].penalty)
        choice = draw.randrange(3)
        x = self.mixtures[0](x, choice if how == "inner_experts" else 0)
        if how == "unused_outputs":
            return [head(x) for head in self.heads][choice]
        if how == "bare_weights":
            return self.heads[choice][2](x @ self.heads[choice][0].weight.t())
        if how == "replicated_weights":
            return x * self.scales[choice] if choice else x
        return self.heads[choice if how == "heads" else 0](x)


KINDS = (
    *("same", "heads", "layerdrop", "layerdrop_recomputed", "layerdrop_reentrant", "order", "repeats"),
    *("inner_experts", "unused_outputs", "bare_weights", "replicated_weights", "changed_view"),
    *("repeats_reentrant", "constrained"),
)


def compute_loss(model, step, shard, calm_steps):
    """In the first `calm_steps`, all shards make one and the same choice, which the ranks learn to expect."""
    x = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(100 * step + shard))
    draw = random.Random(1 if step < calm_steps else 100 * step + shard)
    return model(x.to(next(model.parameters()).device), draw).square().mean()


def measure_error(lite, how, calm_steps=0, steps=4, accumulates=False):
    """Return the distance from one process. Weight decay shows a gradient that is zero but should be absent."""
    torch.manual_seed(0)
    net, plain = Branching(how), Branching(how)
    plain.load_state_dict(net.state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, weight_decay=0.1) for model in (net, plain)]
    model, optimizers[0] = lite.setup(net, optimizers[0])
    # The first gather makes buffers that training has to be able to change. The simulated GPU has no inference mode.
    with torch.inference_mode(lite.device.type == "cpu"), torch.no_grad():
        for each in (model, plain):
            compute_loss(each, 0, 0, 1)
    for step in range(calm_steps + steps):
        waits = accumulates and step % 2 == 0
        with lite.no_backward_sync(model, waits):
            lite.backward(compute_loss(model, step, lite.data_rank, calm_steps))
        for shard in range(lite.data_world_size):
            (compute_loss(plain, step, shard, calm_steps) / lite.data_world_size).backward()
        for optimizer in () if waits else optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        losses = [compute_loss(each, 99, lite.data_rank, 0).item() for each in (model, plain)]
    actual = model.state_dict()
    errors = [(actual[key].cpu() - value).abs().max().item() for key, value in plain.state_dict().items()]
    dist.barrier()
    return max(*errors, abs(losses[0] - losses[1]))
