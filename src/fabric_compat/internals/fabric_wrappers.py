"""Private names of Fabric's wrappers of models, optimizers and loaders."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("lightning", needed_for="`Lite.setup`"):
    from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin, _update_properties
    from lightning.fabric.wrappers import (
        _LIGHTNING_MODULE_STEP_METHODS,
        _backward_hook,
        _FabricDataLoader,
        _FabricModule,
        _FabricOptimizer,
        _unwrap_compiled,
    )

__all__ = [
    "_LIGHTNING_MODULE_STEP_METHODS",
    "_DeviceDtypeModuleMixin",
    "_FabricDataLoader",
    "_FabricModule",
    "_FabricOptimizer",
    "_unwrap_compiled",
    "_update_properties",
]


def update_standalone_properties(root: torch.nn.Module, **properties: object) -> None:
    """Set `device` or `dtype` on the modules from `pytorch_lightning`, whose base class `lightning` does not know."""
    if (mixins := sys.modules.get("lightning_fabric.utilities.device_dtype_mixin")) is not None:
        mixins._update_properties(root, **properties)


# `_backward_hook` reads the flag "_in_fabric_backward" from these globals.
WRAPPER_GLOBALS = _backward_hook.__globals__

_GUARD = partial(_backward_hook, True)

# A node can share the hooks of any tensor, which costs a fraction of `register_hook`.
_GUARDED = torch.empty(0, device="cpu")
_GUARDED._backward_hooks = {0: _GUARD}


def guard_backward(tensor: torch.Tensor) -> torch.Tensor:
    """Make a backward pass through `tensor` fail unless Lite's or Fabric's `backward` started it."""
    node: Any = None if torch.compiler.is_compiling() else tensor.grad_fn
    if node is not None and type(tensor) is torch.Tensor and tensor.output_nr == 0:
        node._register_hook_dict(_GUARDED)
    elif tensor.requires_grad:
        tensor.register_hook(_GUARD)  # type: ignore[no-untyped-call]
    return tensor
