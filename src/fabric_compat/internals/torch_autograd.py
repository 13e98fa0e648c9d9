"""Private names of torch's autograd engine."""

from __future__ import annotations

from collections.abc import Callable

import torch


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_after_backward(function: Callable[[], None]) -> None:
    """Call `function` when the running backward pass ends. Use this inside a backward hook."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_view_with_graph(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor._base is not None


def hide_base(view: torch.Tensor) -> torch.Tensor:
    """Return the same values in the same memory, as a tensor that autograd does not treat as a view."""
    result: torch.Tensor = torch.ops.aten._unsafe_view(view, view.shape)
    return result
