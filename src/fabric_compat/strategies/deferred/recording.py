"""Run a constructor on the meta device, and record what it does to its tensors.

`torch.device("meta")` is not used, because libraries such as transformers skip their initialization when they see it.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.overrides import TorchFunctionMode

from fabric_compat.internals.torch_dispatch import Operator, TorchDispatchMode, list_written_arguments
from fabric_compat.strategies.deferred.randomness import DrawRecorder
from fabric_compat.strategies.deferred.recipes import (
    Recipe,
    Step,
    attach_recipes,
    record_step,
    replay,
    replay_attributes,
)
from fabric_compat.utils import patches
from fabric_compat.utils.tree import leaves
from fabric_compat.utils.types import Args, Kwargs

# The functions that make a tensor of any size. What `torch.tensor` makes is in memory already, and stays there.
_FACTORIES = frozenset(
    {torch.empty, torch.empty_strided, torch.zeros, torch.ones, torch.full, torch.eye}
    | {torch.rand, torch.randn, torch.randint, torch.arange, torch.linspace, torch.logspace}
)


@contextmanager
def record_construction(device: torch.device) -> Iterator[None]:
    """Create the block's tensors on the meta device, with recipes. A value that the block reads is made on `device`."""
    modules: dict[int, nn.Module] = {}

    def note_module(module: nn.Module, *_: object) -> None:
        modules[id(module)] = module

    draws = DrawRecorder(device)
    with patches.RECORDED_CONSTRUCTION.temporarily(), ExitStack() as stack:
        for kind in ("parameter", "buffer", "module"):
            register = getattr(module_hooks, f"register_module_{kind}_registration_hook")
            patches.RECORDED_CONSTRUCTION.record(register(note_module).remove)
        stack.callback(draws.finish)
        stack.enter_context(_CreateOnMeta(draws))
        stack.enter_context(_RecordOperators(device, draws))
        yield
    # A layer that was copied has registered nothing, but its parent has.
    for layer in nn.ModuleList(modules.values()).modules():
        attach_recipes(layer)
        replay_attributes(layer, device)


class _CreateOnMeta(TorchFunctionMode):
    def __init__(self, draws: DrawRecorder) -> None:
        self._draws = draws

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if function in _FACTORIES and kwargs.get("device") is None and kwargs.get("out") is None:
            return function(*args, **{**kwargs, "device": "meta"})
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and _asks_for_meta(function, args, kwargs):
            # On the meta device the values would be dropped at once.
            return function(*args, **{**kwargs, "device": "cpu"}).to("meta")
        attribute = getattr(function, "__self__", None)
        if attribute is Tensor.data and len(args) == 2 and args[0].is_meta != args[1].is_meta:
            args = args[0], args[1].to(args[0].device)
        elif function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            args = (
                args[0],
                _convert_index(args[1]),
                *(torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:]),
            )
        elif function in (Tensor.numpy, Tensor.__array__) and args[0].is_meta:
            args = args[0].cpu(), *args[1:]
        result = function(*args, **kwargs)
        if result is True and attribute is Tensor.is_meta:
            _record_skipped_initializer(sys._getframe(1), self._draws)
        return result


def _convert_index(index: object) -> object:
    """Turn the lists in an index into real tensors. torch would make meta tensors of them, which have no values."""
    if isinstance(index, tuple):
        return tuple(map(_convert_index, index))
    if isinstance(index, list) and not any(isinstance(item, (slice, Tensor, type(None))) for item in index):
        return torch.tensor(index) if index else index
    return torch.as_tensor(index) if isinstance(index, (range, np.ndarray)) else index


def _asks_for_meta(function: object, args: Args, kwargs: Kwargs) -> bool:
    device = kwargs.get("device") or (args[0].device if function is Tensor.new_tensor else "cpu")
    return str(device) == "meta" and not any(isinstance(value, Tensor) for value in args[-1:])


def _record_skipped_initializer(frame: FrameType, draws: DrawRecorder) -> None:
    """Record a call of a function such as `trunc_normal_`, which asks for `is_meta` and then does nothing."""
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    if frame.f_globals.get("__name__") == "torch.nn.init":
        call = inspect.getargvalues(frame)
        kwargs = {name: call.locals[name] for name in call.args}
        target = Recipe(kwargs.pop("tensor"))
        draw = draws.record(kwargs["generator"]) if "generator" in kwargs else None
        record_step(Step(frame.f_globals[frame.f_code.co_name], (target,), kwargs, draw=draw), [target])


def _is_meta(value: object) -> bool:
    return (isinstance(value, Tensor) and value.is_meta) or (isinstance(value, torch.device) and value.type == "meta")


class _RecordOperators(TorchDispatchMode):
    def __init__(self, device: torch.device, draws: DrawRecorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._draws = device, draws

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not any(map(_is_meta, leaves((args, kwargs)))):
            return operator(*args, **kwargs)
        written = list(leaves(list_written_arguments(operator, args, kwargs)))
        targets = written or [kwargs.get("device") or torch.device("meta")]
        if not all(map(_is_meta, targets)):
            return self._run_on_values(operator, args, kwargs)
        # Before the call, because it may change a shape.
        recorded = apply_to_collection((args, kwargs), Tensor, _describe_input)
        meta_args, meta_kwargs = apply_to_collection((args, kwargs), Tensor, _move_to_meta)
        try:
            result = operator(*meta_args, **meta_kwargs)
        except RuntimeError:  # The result or its shape depends on the values, as with `item` and `nonzero`.
            if written:
                raise
            return self._run_on_values(operator, args, kwargs)
        _record_call(operator, recorded, result, written, self._draws)
        return result

    def _run_on_values(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        real = (value.device for value in leaves((args, kwargs)) if isinstance(value, Tensor) and not value.is_meta)
        device = next(real, torch.device("cpu"))

        def make_real(tensor: Tensor) -> Tensor:
            return replay([Recipe(tensor)], self._device)[0].to(device) if tensor.is_meta else tensor

        args, kwargs = apply_to_collection((args, kwargs), Tensor, make_real)
        return operator(*args, **kwargs)


def _describe_input(tensor: Tensor) -> object:
    return Recipe(tensor) if tensor.is_meta else tensor.detach().clone()


def _move_to_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta or tensor.ndim == 0 else tensor.to("meta")


def _record_call(
    operator: Operator, recorded: tuple[Args, Kwargs], result: object, written: list[object], draws: DrawRecorder
) -> None:
    inputs = {value.memory for value in leaves(recorded) if isinstance(value, Recipe)}
    results = [Recipe(value) if isinstance(value, Tensor) and value.is_meta else None for value in leaves(result)]
    # A result in the memory of an input is a view, or that input itself.
    results = [None if recipe is None or recipe.memory in inputs else recipe for recipe in results]
    if "empty" in operator.__name__ or torch.Tag.inplace_view in operator.tags or not (written or any(results)):
        return
    args, kwargs = recorded
    draw = draws.record(kwargs.get("generator")) if torch.Tag.nondeterministic_seeded in operator.tags else None
    step = Step(operator, args, kwargs, results, draw)
    record_step(step, [Recipe(tensor) for tensor in written if isinstance(tensor, Tensor)])
