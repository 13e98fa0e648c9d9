"""Fabric's rule that a model's method must not run its layers behind the back of DDP or another wrapper."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook


def guarded(method: Callable[..., Any], name: str, model: Module) -> Callable[..., Any]:
    """One hook for all modules, where Fabric puts one on each: the cost does not grow with the model."""

    @wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        called: set[int] = set()
        handle = register_module_forward_hook(lambda module, *_: called.add(id(module)))
        try:
            output = method(*args, **kwargs)
        finally:
            handle.remove()
        if called and not called.isdisjoint(map(id, model.modules())):
            raise RuntimeError(
                f"`{type(model).__name__}.{name}()` runs the model's layers from outside the model, where the strategy "
                f"does not see them. Call `model.mark_forward_method({name!r})` on what `setup` returned."
            )
        return output

    return watched
