"""Private names of torch's optimizers, gradient scaler and clipping functions."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import FunctionType

import torch

from fabric_compat.utils import patches


def add_missing_hook_tables(optimizer: object) -> None:
    """Add what `Optimizer.__init__` has created since torch 2, to an optimizer that never calls it."""
    for event in ("step", "state_dict", "load_state_dict"):
        for name in (f"_optimizer_{event}_pre_hooks", f"_optimizer_{event}_post_hooks"):
            if isinstance(optimizer, torch.optim.Optimizer) and not hasattr(optimizer, name):
                vars(optimizer)[name] = OrderedDict()


def hand_over_unscaled(scaler: object, source: object, target: object) -> bool:
    """If `scaler.unscale_(source)` was called, make it count for `target`. Return whether it was."""
    states = getattr(scaler, "_per_optimizer_states", {})
    if id(source) not in states:
        return False
    states[id(target)] = states.pop(id(source))
    return True


def intercept_clipping(clipping_function: FunctionType, interceptor: Callable[..., object]) -> None:
    """Route one of torch's clipping functions to `interceptor(original, ...)`, even where it was imported by name."""
    (cell,) = clipping_function.__closure__ or ()
    patches.GRADIENT_CLIPPING.set_attribute(cell, "cell_contents", partial(interceptor, cell.cell_contents))
