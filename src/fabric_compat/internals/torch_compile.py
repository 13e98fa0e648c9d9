"""Private names of `torch.compile`."""

from __future__ import annotations

import torch


def is_compiled(model: torch.nn.Module) -> bool:
    return isinstance(model, torch._dynamo.OptimizedModule) or model._compiled_call_impl is not None
