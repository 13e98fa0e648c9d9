"""Computing with sharded weights. Parameters are DTensors, but a model's code only ever meets ordinary tensors.

Linear layers and embeddings work on their own part. Any other use of a sharded weight gathers it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from fabric_compat.distribution._mesh import Axes
from fabric_compat.distribution.dtensor.collectives import averaging, cut, gathered, shared, summed
from fabric_compat.distribution.dtensor.full_inputs import sum_gradients_of_whole_inputs
from fabric_compat.distribution.dtensor.groups import Axis, MeshGroups, splits_of, trainable_local
from fabric_compat.distribution.planning.layer_types import Features, features_of
from fabric_compat.internals.torch_autograd import is_in_backward
from fabric_compat.strategies.base import CANNOT_COPY


@dataclass(eq=False)
class ForwardState:
    """What the layers of one model share."""

    grid: MeshGroups
    # How many calls of its modules are open.
    depth: int = 0
    # During a trial, it is shown each layer's part of the input, and returns what to go on with.
    watch: Callable[[Split, Tensor], Tensor] | None = None
    # The ids of the small weights whose gradients are summed, because each rank uses them for its part.
    summed_weights: set[int] = field(default_factory=set)

    @property
    def is_computing(self) -> bool:
        return self.depth > 0 or is_in_backward()

    def __reduce__(self) -> Any:
        raise TypeError(CANNOT_COPY)


@dataclass(eq=False)
class Split:
    """How one layer is split, over axes other than the data axis."""

    path: str
    features: Features
    shape: tuple[int, ...]
    inputs: Axis | None
    outputs: Axis | None
    # A rule asks that the output stay split. It does, once a trial has shown that the model computes the same.
    may_stay_split: bool = False
    stays_split: bool = False
    is_unaudited: bool = True

    @property
    def wanted(self) -> dict[str, int]:
        pairs = (self.inputs, self.features.inputs), (self.outputs, self.features.outputs)
        return {axis.name: dim for axis, dim in pairs if axis is not None}


def part_of(weight: Tensor, wanted: Mapping[str, int], grid: MeshGroups) -> Tensor:
    """An ordinary tensor that is split exactly as `wanted`, and passes its gradient on to `weight`."""
    part, splits = trainable_local(weight), splits_of(weight)
    if splits == wanted:
        return part
    for name, dim in splits.items():
        if wanted.get(name) != dim:
            part = gathered(part, grid.axes[name], dim, weight.shape[dim])
            # FSDP has gathered this axis already, unless the weight is used outside its block.
            part = averaging(part, grid.data) if name == grid.data.name else part
    for name, dim in wanted.items():
        if splits.get(name) != dim:
            part = cut(part, grid.axes[name], dim)
    return part


class _Gathering(nn.Module):
    _mesh_activity: ForwardState

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if isinstance(value, DTensor) and self._mesh_activity.is_computing:
            return part_of(value, {}, self._mesh_activity.grid)
        return value


def _finished(layer: Any, output: Tensor) -> Tensor:
    split, activity = layer._mesh_split, layer._mesh_activity
    if split.outputs is None or (split.stays_split and activity.is_computing):
        return output
    return gathered(output, split.outputs, -1, split.shape[split.features.outputs])


def _own_inputs(split: Split, axis: Axis, inputs: Tensor, activity: ForwardState) -> Tensor:
    length = split.shape[split.features.inputs]
    if inputs.shape[-1] == length:
        return cut(inputs, axis, -1)
    if inputs.shape[-1] * axis.size != length or not activity.is_computing:
        raise RuntimeError(f"{split.path} takes {length} features, but got the shape {tuple(inputs.shape)}.")
    if split.is_unaudited and inputs.requires_grad:
        sum_gradients_of_whole_inputs(inputs, axis, split.path, activity.summed_weights)
        split.is_unaudited = False
    return inputs


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    split, activity = layer._mesh_split, layer._mesh_activity
    weight, bias = part_of(layer._parameters["weight"], split.wanted, activity.grid), layer._parameters["bias"]
    weight = weight.t() if split.features.kind == "conv1d" else weight
    if bias is not None:
        bias = part_of(bias, {} if split.outputs is None else {split.outputs.name: 0}, activity.grid)
    if split.inputs is not None:
        inputs = _own_inputs(split, split.inputs, inputs, activity)
    if activity.watch is not None:
        inputs = activity.watch(split, inputs)
    if split.outputs is not None:
        inputs = shared(inputs, split.outputs)
    if split.inputs is None:
        return _finished(layer, functional.linear(inputs, weight, bias))
    output = summed(functional.linear(inputs, weight), split.inputs)
    return _finished(layer, output if bias is None else output + bias.to(output.dtype))


def _embedding(layer: Any, ids: Tensor) -> Tensor:
    split, activity = layer._mesh_split, layer._mesh_activity
    weight, axis = part_of(layer._parameters["weight"], split.wanted, activity.grid), split.inputs
    if activity.watch is not None:
        activity.watch(split, ids)
    if axis is None:
        return _finished(layer, functional.embedding(ids, weight, layer.padding_idx))
    start, count = axis.span(split.shape[0])
    # An id that is out of range is left so, for torch to refuse on every rank.
    is_elsewhere = ((ids < start) | (ids >= start + count)) & (ids >= 0) & (ids < split.shape[0])
    is_padded_here = layer.padding_idx is not None and start <= layer.padding_idx < start + count
    padding = layer.padding_idx - start if is_padded_here else None
    rows = functional.embedding((ids - start).masked_fill(is_elsewhere, 0), weight, padding)
    return _finished(layer, summed(rows.masked_fill(is_elsewhere.unsqueeze(-1), 0), axis))


class _SplitLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(self, input)


class _SplitEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return _embedding(self, input)


class _SplitConv1D(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _linear(self, x)


@cache
def _sharded_class(own: type, kind: str | None) -> Any:
    """Our `forward` goes below that of a subclass, where its `super()` call arrives."""
    bases: tuple[type, ...] = (own,)
    if kind == "conv1d":
        bases = (_SplitConv1D, own) if own.__name__ == "Conv1D" else bases
    elif kind is not None:
        ours = _SplitLinear if kind == "linear" else _SplitEmbedding
        bases = (ours,) if own is ours.__base__ else (own, ours)
    # Libraries look modules up by the names of their classes.
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    return type(own)(own.__name__, (_Gathering, *bases), names)


def split_of(layer: nn.Module, path: str, axes: Axes, grid: MeshGroups) -> Split | None:
    """`axes` is the layout of the layer's weight."""
    features = features_of(layer)
    if features is None or vars(layer).get("scale_grad_by_freq"):
        return None
    named = [None if name in (None, grid.data.name) else grid.axes[str(name)] for name in axes]
    shape, inputs = tuple(layer.get_parameter("weight").shape), named[features.inputs]
    leaves_a_rank_no_rows = inputs is not None and -(-shape[0] // inputs.size) * (inputs.size - 1) >= shape[0]
    if not any(named) or (features.kind == "embedding" and leaves_a_rank_no_rows):
        return None
    return Split(path, features, shape, inputs, named[features.outputs])


def compute_with_shards(layer: nn.Module, split: Split | None, activity: ForwardState) -> None:
    vars(layer).update(_mesh_split=split, _mesh_activity=activity)
    own: type = type(layer)
    layer.__class__ = _sharded_class(own, None if split is None else split.features.kind)


def is_ours(layer: nn.Module) -> bool:
    """Whether its `forward` is ours, which needs no gathering."""
    return type(layer).forward in (_SplitLinear.forward, _SplitEmbedding.forward, _SplitConv1D.forward)


def holds_shards(module: nn.Module) -> bool:
    return any(isinstance(param, DTensor) for param in module.parameters())
