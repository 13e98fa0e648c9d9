"""torch 1.x's `zero_grad()` left zeros where 2.x leaves `None`, so momentum and decay kept moving idle parameters."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

from fabric_compat.utils import patches


def _list_functions() -> list[FunctionType]:
    from torch.nn import Module
    from torch.optim import Optimizer

    return [inspect.unwrap(Optimizer.zero_grad), inspect.unwrap(Module.zero_grad)]


def leave_zeros() -> None:
    """Change the default itself, since programs also call it on objects that never went through `setup`."""
    for function in _list_functions():
        if function.__defaults__ != (False,):
            patches.ZERO_GRAD_DEFAULT.set_attribute(function, "__defaults__", (False,))


@contextmanager
def leaving_zeros() -> Iterator[None]:
    with patches.ZERO_GRAD_DEFAULT.temporarily():
        leave_zeros()
        yield
