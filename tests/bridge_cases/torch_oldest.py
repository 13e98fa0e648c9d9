"""What torch 1.8 had and torch 1.13 had lost already. Record this program with torch 1.8."""

from functools import partial

import torch
from recording import case, main
from torch import nn, optim

torch.manual_seed(0)
SQUARE, TALL, TARGETS = (torch.randn(shape, dtype=torch.float64) for shape in [(3, 3), (4, 2), (4, 2)])
ROTATION = torch.tensor([[1.0, -2.0, 0.5], [3.0, 1.0, 0.0], [0.0, 1.0, 4.0]], dtype=torch.float64)


@case
def symeig():
    values, vectors = torch.symeig(SQUARE, eigenvectors=True)
    return [values, vectors.abs(), SQUARE.symeig(upper=False).eigenvalues, torch.symeig(SQUARE).eigenvectors]


@case
def eig():
    values, vectors = torch.eig(ROTATION, True)
    # The sign of each vector is arbitrary, but the product of a pair's two columns keeps its own.
    return [values, vectors.abs(), vectors[:, 0] * vectors[:, 1], *ROTATION.eig()]


@case
def solve():
    batch = torch.stack([SQUARE, ROTATION])
    return [*torch.solve(TARGETS[:3], SQUARE), TARGETS[:3].solve(SQUARE).solution, *torch.solve(SQUARE[:, :1], batch)]


@case
def lstsq():
    return [*torch.lstsq(TARGETS, TALL), *TARGETS[:2].lstsq(TALL.t()), torch.lstsq(TARGETS[:, 0], TALL).solution]


@case
def matrix_rank():
    flat = TALL @ TALL.t()
    return [torch.matrix_rank(flat), torch.matrix_rank(flat, symmetric=True), torch.matrix_rank(ROTATION, tol=3.0)]


@case
def qr_and_cholesky():
    positive = SQUARE @ SQUARE.t()
    return [*torch.qr(TALL), TALL.qr(some=False).Q, torch.cholesky(positive), positive.cholesky(upper=True)]


@case
def six():
    from torch._six import PY37, container_abcs, int_classes, queue

    return [PY37, isinstance([], container_abcs.Sequence), isinstance(1, int_classes), queue.__name__]


@case
def deterministic():
    torch.set_deterministic(True)
    was_on = torch.is_deterministic()
    torch.set_deterministic(False)
    return [was_on, torch.is_deterministic()]


@case
def moved_names():
    from torch.nn.modules.linear import _LinearWithBias

    torch.manual_seed(0)
    return [_LinearWithBias(2, 1).state_dict(), torch.testing.rand_like(TALL[0]), torch.testing.randn_like(TALL[0])]


@case
def zero_gradients():
    from torch.autograd.gradcheck import zero_gradients

    used, unused = (torch.ones(2, requires_grad=True) for _ in range(2))
    used.sum().backward()
    zero_gradients([used, (unused,)])
    return [used.grad, unused.grad]


@case
def iterator_next():
    iterator = iter(torch.utils.data.DataLoader(range(4), 2))
    return [iterator.next(), iterator.next()]


class WithoutDefaults(optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    def step(self):
        self.inner.step()


def train(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(2):
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()
    return weight


@case
def optimizer_without_defaults():
    return train(WithoutDefaults(optim.SGD([nn.Parameter(torch.ones(2))], lr=0.1)))


def resume_from_old_state(name):
    """Load a state as torch 1.8 saved it, with an integer for the step and none of the newer options."""
    newer = {"foreach", "maximize", "capturable", "differentiable", "fused", "decoupled_weight_decay"}
    weight = nn.Parameter(torch.ones(2))
    first, second = (getattr(optim, name)([weight], lr=0.1, weight_decay=0.1) for _ in range(2))
    train(first)
    saved = first.state_dict()
    state = {**saved["state"][0], "step": 2}
    group = {key: value for key, value in saved["param_groups"][0].items() if key not in newer}
    second.load_state_dict({"state": {0: state}, "param_groups": [group]})
    return train(second)


for name in ("Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop"):
    case(partial(resume_from_old_state, name), f"old state of {name}")

if __name__ == "__main__":
    main()
