"""The warning for a model's method that makes gradients outside DDP's `forward`, so that no rank averages them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from fabric_compat.data.moving import map_plain
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.internals.torch_autograd import call_after_backward
from fabric_compat.utils.tensors import list_leaves, walk_graph
from fabric_compat.utils.tree import find_tensors

# After this many calls that could have made gradients, a method is handed out as it is and costs nothing more.
WATCHED_CALLS = 20


class UnsyncedGradientCheck:
    """Watch the first calls of each method. This reads the graph and the gradients, and changes neither."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._calls: Counter[str] = Counter()
        self._reported: set[str] = set()

    def watch(self, name: str, method: MethodType) -> Callable[..., object]:
        """Return the method, wrapped if it is still being watched."""
        if torch.compiler.is_compiling() or self._calls[name] >= WATCHED_CALLS or hasattr(Module, name):
            return method

        @wraps(method.__func__)
        def watched(_: object, /, *args: object, **kwargs: object) -> object:
            return self._call(name, method, args, kwargs) if self._is_due(name) else method(*args, **kwargs)

        return MethodType(watched, method.__self__)

    def _is_due(self, name: str) -> bool:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or self._calls[name] >= WATCHED_CALLS:
            return False
        # Inside `no_backward_sync`, the program has asked for local gradients.
        return self._ddp.require_backward_grad_sync and self._ddp.process_group.size() > 1

    def _call(self, name: str, method: MethodType, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        self._calls[name] += 1
        weights: list[Any] = [weight for weight in self._ddp.parameters() if weight.requires_grad]
        inputs: set[object] = set()
        map_plain(lambda tensor: inputs.add(tensor.grad_fn), lambda other: None, (args, kwargs))
        # The method may run the backward pass itself.
        handles = [weight.register_post_accumulate_grad_hook(partial(self._await_sync, name)) for weight in weights]
        try:
            output = method(*args, **kwargs)
        finally:
            for handle in handles:
                handle.remove()
        for tensor in find_tensors(output):
            if (weight := _find_weight(tensor, weights, inputs)) is not None:
                node: Any = tensor.grad_fn
                node.register_prehook(partial(self._await_gradient, name, weight))
        return output

    def _await_gradient(self, name: str, weight: Any, _: object) -> None:
        """A backward pass has reached the method's output. `torch.autograd.grad` will not go on to `weight.grad`."""
        if weight.requires_grad:
            call_after_backward(weight.register_post_accumulate_grad_hook(partial(self._await_sync, name)).remove)

    def _await_sync(self, name: str, weight: Tensor) -> None:
        if weight.grad is not None and self._ddp.require_backward_grad_sync:
            check = partial(self._check, name, weight, weight.grad, weight.grad._version)
            # DDP writes its averages in a callback too. One that is queued from a callback runs after that.
            call_after_backward(partial(call_after_backward, check))

    def _check(self, name: str, weight: Tensor, gradient: Tensor, version: int) -> None:
        if weight.grad is gradient and gradient._version == version and name not in self._reported:
            self._reported.add(name)
            self._calls[name] = WATCHED_CALLS
            old = f"{type(self._ddp.module).__name__}.{name}()"
            warn(Note("FC306", old, f"`model(...)`, or `model.mark_forward_method({name!r})` after `setup`"))


def _find_weight(output: Tensor, weights: Iterable[Tensor], inputs: set[object]) -> Tensor | None:
    """Return one of the weights that the graph uses between the nodes `inputs` and `output`."""
    ids = set(map(id, weights))
    nodes = (node for node in walk_graph([output.grad_fn], inputs.__contains__) if node not in inputs)
    return next((leaf for leaf in list_leaves(nodes) if id(leaf) in ids), None)
