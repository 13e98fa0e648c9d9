"""Record what a seeded call returns, and where it leaves torch's generator, in a few numbers."""

import random

import torch
from recording import case


def list_tensors(value):
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in list_tensors(item)]
    return [torch.as_tensor(value)]


def summarize(value):
    """Return the number of elements and a checksum. The checksum depends on their order, and tolerates rounding."""
    count, checksum = 0, 0.0
    for tensor in list_tensors(value):
        numbers = tensor.detach().flatten()[:4096].double()
        checksum += (numbers * torch.arange(count, count + len(numbers)).double().cos()).sum().item()
        count += tensor.numel()
    return [count, checksum]


def add_seeded_cases(prefix, functions):
    for name, function in functions.items():

        def run(function=function):
            torch.manual_seed(0)
            random.seed(0)
            return [*summarize(function()), torch.randint(10**6, ()).item()]

        case(run, f"{prefix} {name}")
