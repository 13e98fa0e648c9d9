"""Trying out activation layouts on the first batch.

Between two split layers the model's own code runs on a part of the features. That is right for an activation function
or for attention by head, and silently wrong for a softmax or a `chunk`. Only running it can tell.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fabric_compat.distribution.dtensor.layers import ForwardState, Split
from fabric_compat.distribution.dtensor.randomness import keeping_generators
from fabric_compat.utils.tree import find_tensors, map_tensors


def try_split_outputs(module: nn.Module, arguments: Any, splits: Sequence[Split], activity: ForwardState) -> None:
    """Run `module` with gathered outputs, then with split ones. Each layer has to get the same input both times."""
    expected: list[Tensor] = []
    reached: set[Split] = set()
    faults: list[str] = []

    def record(split: Split, inputs: Tensor) -> Tensor:
        reached.add(split)
        if split.inputs is not None:
            expected.append(inputs.clone())
        return inputs

    def compare(split: Split, inputs: Tensor) -> Tensor:
        if split.inputs is None:
            return inputs
        right = expected.pop(0)
        faults.extend([] if _is_close(inputs, right) else [f"the input of {split.path} changes"])
        return right  # So that rounding does not add up from layer to layer.

    whole = _outputs(module, arguments, activity, record)
    tried = [split for split in splits if split in reached and not split.stays_split]
    _set(tried, True)
    cause = None
    try:
        parted = _outputs(module, arguments, activity, compare)
        if len(parted) != len(whole) or not all(map(_is_close, parted, whole)):
            faults.append(f"the output of {type(module).__name__} changes")
    except Exception as error:
        faults.append(f"the model fails ({error})")
        cause = error
    if fault := _first_of_any_rank(faults, activity):
        _set(tried, False)
        names = ", ".join(split.path for split in tried[:4]) + ", ..." * (len(tried) > 4)
        raise ValueError(
            f"With the outputs of {names} left split, {fault}. The code up to the next split layer has to treat each "
            "feature or head by itself, and must not rely on how many there are. Remove the `/output` rules there."
        ) from cause


def _set(splits: Sequence[Split], stays_split: bool) -> None:
    for split in splits:
        split.stays_split = stays_split


def _outputs(
    module: nn.Module, arguments: Any, activity: ForwardState, watch: Callable[[Split, Tensor], Tensor]
) -> list[Tensor]:
    args, kwargs = _copied(arguments)
    activity.watch = watch
    try:
        with torch.no_grad(), keeping_generators(activity.grid.device), _evaluating(module):
            return find_tensors(module(*args, **kwargs))
    finally:
        activity.watch = None
        torch.clear_autocast_cache()  # Casts that were made without gradients must not be used for the real pass.


def _copied(arguments: Any) -> Any:
    """A model may change its arguments, as it does a cache of keys and values."""
    args, kwargs = map_tensors(lambda tensor: tensor.detach().clone(), arguments)

    def copy_of(value: Any) -> Any:
        try:
            return value if isinstance(value, (Tensor, nn.Module)) else copy.deepcopy(value)
        except Exception:
            return value

    return [copy_of(arg) for arg in args], {name: copy_of(value) for name, value in kwargs.items()}


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """No dropout and no new statistics. The root keeps its mode, on which its arguments and results may depend."""
    modes = {layer: layer.training for layer in module.modules() if layer is not module}
    for layer in modes:
        layer.training = False
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not actual.is_floating_point() or actual.numel() == 0:
        return actual.shape == expected.shape
    is_coarse = actual.itemsize < 4 or torch.is_autocast_enabled(actual.device.type)
    rounds_products = actual.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = 2e-2 if is_coarse else 2e-3 if rounds_products else 1e-4
    actual, expected = (tensor.float().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool(torch.dist(actual, expected) <= tolerance * torch.linalg.vector_norm(expected))


def _first_of_any_rank(faults: Sequence[str], activity: ForwardState) -> str | None:
    fault = next(iter(faults), None)
    for axis in activity.grid.model_axes:
        found: list[str | None] = [None] * axis.size
        dist.all_gather_object(found, fault, group=axis.group)
        fault = next(filter(None, found), None)
    return fault
