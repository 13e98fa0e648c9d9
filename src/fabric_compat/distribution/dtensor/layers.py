"""Compute with sharded weights. Parameters are DTensors, but a model's code sees only ordinary tensors.

Linear layers, embeddings and experts compute with their local shard. Any other use of a sharded weight gathers it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from fabric_compat.distribution._mesh import Axes
from fabric_compat.distribution.dtensor.collectives import (
    copy_to_region,
    gather_from_region,
    reduce_from_region,
    scatter_to_region,
)
from fabric_compat.distribution.dtensor.data_sharding import DataSharding
from fabric_compat.distribution.dtensor.full_inputs import sum_gradients_of_full_inputs
from fabric_compat.distribution.dtensor.groups import Axis, MeshGroups, get_shard_dims, span, to_trainable_local
from fabric_compat.distribution.planning.layer_types import Features, find_features, is_experts_layer
from fabric_compat.internals.torch_autograd import is_in_backward
from fabric_compat.strategies.base import CANNOT_COPY


@dataclass(eq=False)
class ForwardState:
    """The state of a running forward pass, shared by all sharded layers of one model."""

    groups: MeshGroups
    data_sharding: DataSharding | None
    # How many calls of its modules are open.
    depth: int = 0
    # During a trial (see `trial.py`), this gets each layer's local input and returns the input to use.
    watch: Callable[[LayerSharding, Tensor], Tensor] | None = None
    # The ids of the small weights whose gradients are summed, because each rank uses them for its part.
    summed_weights: set[int] = field(default_factory=set)

    @property
    def is_computing(self) -> bool:
        return self.depth > 0 or is_in_backward()

    def __reduce__(self) -> NoReturn:
        raise TypeError(CANNOT_COPY)


@dataclass(eq=False)
class LayerSharding:
    """How one layer is sharded over the model axes."""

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


def get_local_weight(weight: Tensor, wanted: Mapping[str, int], forward_state: ForwardState) -> Tensor:
    """Return an ordinary tensor that is sharded as `wanted` says, and that passes its gradient on to `weight`."""
    part, splits, groups = to_trainable_local(weight), get_shard_dims(weight), forward_state.groups
    if splits == wanted:
        return part
    for name, dim in splits.items():
        # FSDP has gathered the data axis already, unless the weight is used outside its block.
        if name == groups.data.name and forward_state.data_sharding is not None:
            part = forward_state.data_sharding.gather(weight, part)
        elif wanted.get(name) != dim:
            part = gather_from_region(part, groups.axes[name], dim, weight.shape[dim])
    for name, dim in wanted.items():
        if splits.get(name) != dim:
            part = scatter_to_region(part, groups.axes[name], dim)
    return part


class _GathersOnAccess(nn.Module):
    _mesh_forward_state: ForwardState
    # The dimensions that stay sharded, by axis.
    _mesh_kept_shards: Mapping[str, int] = {}
    # The shards, by name, of the weights that FSDP gathers in the dtype of autocast.
    _mesh_rounded: Mapping[str, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name in self._mesh_rounded and not torch.is_autocast_enabled(value.device.type):  # type: ignore[arg-type]
            value = self._mesh_rounded[name] if self._mesh_forward_state.is_computing else value
        if isinstance(value, DTensor) and self._mesh_forward_state.is_computing:
            return get_local_weight(value, self._mesh_kept_shards, self._mesh_forward_state)
        return value


def _gather_output(layer: Any, output: Tensor) -> Tensor:
    split, forward_state = layer._mesh_split, layer._mesh_forward_state
    if split.outputs is None or (split.stays_split and forward_state.is_computing):
        return output
    return gather_from_region(output, split.outputs, -1, split.shape[split.features.outputs])


def _scatter_input(split: LayerSharding, axis: Axis, inputs: Tensor, forward_state: ForwardState) -> Tensor:
    length = split.shape[split.features.inputs]
    if inputs.shape[-1] == length:
        return scatter_to_region(inputs, axis, -1)
    if inputs.shape[-1] * axis.size != length or not forward_state.is_computing:
        raise RuntimeError(f"{split.path} takes {length} features, but got the shape {tuple(inputs.shape)}.")
    if split.is_unaudited and inputs.requires_grad:
        if torch.compiler.is_compiling():
            raise RuntimeError(f"{split.path} is compiled, and was not checked. Remove the `/output` rules before it.")
        sum_gradients_of_full_inputs(inputs, axis, split.path, forward_state.summed_weights)
        split.is_unaudited = False
    return inputs


def _compute_linear(layer: Any, inputs: Tensor) -> Tensor:
    split, forward_state = layer._mesh_split, layer._mesh_forward_state
    weight, bias = (
        get_local_weight(layer._parameters["weight"], split.wanted, forward_state),
        layer._parameters["bias"],
    )
    weight = weight.t() if split.features.kind == "conv1d" else weight
    if bias is not None:
        bias = get_local_weight(bias, {} if split.outputs is None else {split.outputs.name: 0}, forward_state)
    if split.inputs is not None:
        inputs = _scatter_input(split, split.inputs, inputs, forward_state)
    if forward_state.watch is not None:
        inputs = forward_state.watch(split, inputs)
    if split.outputs is not None:
        inputs = copy_to_region(inputs, split.outputs)
    if split.inputs is None:
        return _gather_output(layer, functional.linear(inputs, weight, bias))
    output = reduce_from_region(functional.linear(inputs, weight), split.inputs)
    return _gather_output(layer, output if bias is None else output + bias.to(output.dtype))


def _compute_embedding(layer: Any, ids: Tensor) -> Tensor:
    split, forward_state = layer._mesh_split, layer._mesh_forward_state
    weight, axis = get_local_weight(layer._parameters["weight"], split.wanted, forward_state), split.inputs
    if forward_state.watch is not None:
        forward_state.watch(split, ids)
    if axis is None:
        return _gather_output(layer, functional.embedding(ids, weight, layer.padding_idx))
    start, count = axis.span(split.shape[0])
    # Leave an out-of-range index out of range, so that torch raises on every rank.
    is_elsewhere = ((ids < start) | (ids >= start + count)) & (ids >= 0) & (ids < split.shape[0])
    is_padded_here = layer.padding_idx is not None and start <= layer.padding_idx < start + count
    padding = layer.padding_idx - start if is_padded_here else None
    rows = functional.embedding((ids - start).masked_fill(is_elsewhere, 0), weight, padding)
    return _gather_output(layer, reduce_from_region(rows.masked_fill(is_elsewhere.unsqueeze(-1), 0), axis))


class _SplitLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _compute_linear(self, input)


class _SplitEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return _compute_embedding(self, input)


class _SplitConv1D(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _compute_linear(self, x)


class _SplitExperts(_GathersOnAccess):
    """Computes this rank's experts for the tokens that chose them, and sums the results over the axis."""

    num_experts: int

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        (name,), total = self._mesh_kept_shards, self.num_experts
        axis = self._mesh_forward_state.groups.axes[name]
        start, count = axis.span(total)
        is_own = (top_k_index >= start) & (top_k_index < start + count)
        # One pair is always computed, with a weight of zero if need be, so that every rank has a backward pass.
        is_computed = is_own.clone()
        is_computed[:1, :1] = True
        tokens, choices = is_computed.nonzero(as_tuple=True)
        hidden_states, weights = copy_to_region(hidden_states, axis), copy_to_region(top_k_weights, axis) * is_own
        experts = (top_k_index[tokens, choices, None] - start).clamp(0, count - 1)
        self.num_experts = count
        try:
            rows = super().forward(hidden_states[tokens], experts, weights[tokens, choices, None])
        finally:
            self.num_experts = total
        return reduce_from_region(rows.new_zeros(hidden_states.shape).index_add(0, tokens, rows), axis)


@cache
def _sharded_class(own: type, kind: str | None) -> type:
    """Return the class for a sharded layer.

    Our `forward` comes after a subclass's, so its `super()` call reaches ours.
    """
    # Libraries look modules up by the names of their classes.
    names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    bases: tuple[type, ...] = (own,)
    if kind == "experts":
        return type(own)(own.__name__, (_SplitExperts, own), names)
    if kind == "conv1d":
        bases = (_SplitConv1D, own) if own.__name__ == "Conv1D" else bases
    elif kind is not None:
        ours = _SplitLinear if kind == "linear" else _SplitEmbedding
        bases = (ours,) if own is ours.__base__ else (own, ours)
    return type(own)(own.__name__, (_GathersOnAccess, *bases), names)


def find_sharding(layer: nn.Module, path: str, axes: Axes, groups: MeshGroups) -> LayerSharding | None:
    """Return how a layer whose weight has the layout `axes` computes with its shard, or `None` if it cannot."""
    features = find_features(layer)
    if features is None or vars(layer).get("scale_grad_by_freq"):
        return None
    named = [None if name in (None, groups.data.name) else groups.axes[str(name)] for name in axes]
    shape, inputs = tuple(layer.get_parameter("weight").shape), named[features.inputs]
    leaves_a_rank_no_rows = inputs is not None and -(-shape[0] // inputs.size) * (inputs.size - 1) >= shape[0]
    if not any(named) or (features.kind == "embedding" and leaves_a_rank_no_rows):
        return None
    return LayerSharding(path, features, shape, inputs, named[features.outputs])


def compute_with_shards(
    layer: nn.Module, split: LayerSharding | None, forward_state: ForwardState, rounded: Collection[Tensor]
) -> None:
    own_rounded = {name: weight for name, weight in layer.named_parameters(recurse=False) if weight in rounded}
    vars(layer).update(_mesh_split=split, _mesh_forward_state=forward_state, _mesh_rounded=own_rounded)
    own: type = type(layer)
    kind: str | None = None if split is None else split.features.kind
    if kept := _find_expert_shards(layer, forward_state.groups):
        kind, vars(layer)["_mesh_kept_shards"] = "experts", kept
    layer.__class__ = _sharded_class(own, kind)


def _find_expert_shards(layer: nn.Module, groups: MeshGroups) -> dict[str, int]:
    """Return the model axis that gives each rank some of the layer's experts, with the dimension 0, if there is one."""
    for axis in groups.model_axes if is_experts_layer(layer) else ():
        has_some = span(vars(layer)["num_experts"], axis.size - 1, axis.size)[1] > 0
        if has_some and all(get_shard_dims(weight).get(axis.name) == 0 for weight in layer.parameters()):
            return {axis.name: 0}
    return {}


def has_sharded_forward(layer: nn.Module) -> bool:
    """Return whether the layer computes with its shard, and so needs no gathering."""
    return type(layer).forward in (_SplitLinear.forward, _SplitEmbedding.forward, _SplitConv1D.forward)


def holds_shards(module: nn.Module) -> bool:
    return any(isinstance(param, DTensor) for param in module.parameters())
