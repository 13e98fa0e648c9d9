"""Private names of torch's autograd engine."""

from __future__ import annotations

from collections.abc import Callable

import torch


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(function: Callable[[], None]) -> None:
    """From a hook, have `function` called when the backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)
