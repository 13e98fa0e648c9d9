"""Private names of torch's autograd engine."""

from __future__ import annotations

from collections.abc import Callable

import torch


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_backward(function: Callable[[], None]) -> None:
    """Call `function` when the running backward pass ends. Use this inside a backward hook."""
    torch.autograd.Variable._execution_engine.queue_callback(function)
