"""Check on the first batch that a layer's output can stay sharded.

Between two sharded layers, the model's own code runs on a part of the features. That is right for an activation
function or for attention by head, but silently wrong for a softmax or a `chunk`. Only running the model can tell.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fabric_compat.comm.collectives import all_gather_objects
from fabric_compat.distribution.dtensor.layers import ForwardState, LayerSharding
from fabric_compat.utils.rng import get_device_generators, preserve_states
from fabric_compat.utils.tree import find_tensors, map_tensors
from fabric_compat.utils.types import Kwargs


def try_split_outputs(
    module: nn.Module, arguments: object, splits: Sequence[LayerSharding], forward_state: ForwardState
) -> None:
    """Run `module` with gathered outputs, then with split ones. Each layer has to get the same input both times."""
    expected: list[Tensor] = []
    reached: set[LayerSharding] = set()
    faults: list[str] = []

    def record(split: LayerSharding, inputs: Tensor) -> Tensor:
        reached.add(split)
        if split.inputs is not None:
            expected.append(inputs.clone())
        return inputs

    def compare(split: LayerSharding, inputs: Tensor) -> Tensor:
        if split.inputs is None:
            return inputs
        reference = expected.pop(0)
        faults.extend([] if _is_close(inputs, reference) else [f"the input of {split.path} changes"])
        return reference  # So that rounding does not add up from layer to layer.

    gathered = _run_module(module, arguments, forward_state, record)
    tried = [split for split in splits if split in reached and not split.stays_split]
    _set_stays_split(tried, True)
    cause = None
    try:
        sharded = _run_module(module, arguments, forward_state, compare)
        if len(sharded) != len(gathered) or not all(map(_is_close, sharded, gathered)):
            faults.append(f"the output of {type(module).__name__} changes")
    except Exception as error:
        faults.append(f"the model fails ({error})")
        cause = error
    if fault := _gather_first_fault(faults, forward_state):
        _set_stays_split(tried, False)
        names = ", ".join(split.path for split in tried[:4]) + ", ..." * (len(tried) > 4)
        raise ValueError(
            f"With the outputs of {names} left split, {fault}. The code up to the next split layer has to treat each "
            "feature or head by itself, and must not rely on how many there are. Remove the `/output` rules there."
        ) from cause


def audit_gradients(module: nn.Module, arguments: object, forward_state: ForwardState) -> None:
    """Run `module` with a graph that keeps no tensors, for `full_inputs.py` to read. A compiled one hides too much."""
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
        _run_module(module, arguments, forward_state, lambda _, inputs: inputs, with_graph=True)


def _set_stays_split(splits: Sequence[LayerSharding], stays_split: bool) -> None:
    for split in splits:
        split.stays_split = stays_split


def _run_module(
    module: nn.Module,
    arguments: object,
    forward_state: ForwardState,
    watch: Callable[[LayerSharding, Tensor], Tensor],
    *,
    with_graph: bool = False,
) -> list[Tensor]:
    args, kwargs = _copy_arguments(arguments)
    forward_state.watch = watch
    try:
        with (
            torch.set_grad_enabled(with_graph),
            torch.compiler.set_stance("force_eager"),
            preserve_states(get_device_generators(forward_state.groups.device)),
            _evaluate_layers(module),
        ):
            return find_tensors(module(*args, **kwargs))
    finally:
        forward_state.watch = None
        torch.clear_autocast_cache()  # Casts that were made without gradients must not be used for the real pass.


def _copy_arguments(arguments: object) -> tuple[list[object], Kwargs]:
    """Copy the arguments, because a model may change them, as it does a key-value cache."""
    args, kwargs = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad).clone(), arguments)

    def try_to_copy(value: object) -> object:
        try:
            return value if isinstance(value, (Tensor, nn.Module)) else copy.deepcopy(value)
        except Exception:
            return value

    return [try_to_copy(arg) for arg in args], {name: try_to_copy(value) for name, value in kwargs.items()}


@contextmanager
def _evaluate_layers(module: nn.Module) -> Iterator[None]:
    """Switch off dropout and batch statistics. The root keeps its mode, on which its results may depend."""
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


def _gather_first_fault(faults: Sequence[str], forward_state: ForwardState) -> str | None:
    fault = next(iter(faults), None)
    for axis in forward_state.groups.model_axes:
        fault = next(filter(None, all_gather_objects(fault, axis.group)), None)
    return fault
