"""Enforce Fabric's rule that a model's method must not run its layers while bypassing DDP or another wrapper."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook


def guard_method(method: Callable[..., object], name: str, model: Module) -> Callable[..., object]:
    """Wrap a method so that it raises if it ran a layer of `model`.

    One global hook keeps the cost independent of size.
    """

    @wraps(method)
    def watched(*args: object, **kwargs: object) -> object:
        called: set[int] = set()
        # The hook is removed here and not by `Patch.temporarily`, because several threads may be in such methods.
        with register_module_forward_hook(lambda module, *_: called.add(id(module))):  # patches.METHOD_GUARD
            output = method(*args, **kwargs)
        if called and not called.isdisjoint(map(id, model.modules())):
            raise RuntimeError(
                f"`{type(model).__name__}.{name}()` runs the model's layers from outside the model, where the strategy "
                f"does not see them. Call `model.mark_forward_method({name!r})` on what `setup` returned."
            )
        return output

    return watched
