"""Apply the rules to one model. Planning reads only names and shapes, so every rank gets the same plan."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from fabric_compat.distribution._layout_map import find_rule, is_default, matches
from fabric_compat.distribution._mesh import (
    Axes,
    DeviceMesh,
    TensorLayout,
    check_axis,
    get_axis_sizes,
)
from fabric_compat.distribution._protocol import DistributionLike
from fabric_compat.distribution.planning.blocks import choose_blocks, list_used_blocks
from fabric_compat.distribution.planning.layer_types import can_shard, find_features, find_heads
from fabric_compat.utils.suggest import suggest_nearest


@dataclass(frozen=True)
class Weight:
    # Several, if it is tied.
    names: tuple[str, ...]
    shape: tuple[int, ...]
    item_bytes: int
    is_trained: bool
    axes: Axes
    # Why it has this layout, in words.
    reason: str | None = None

    def local_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Return the shape of the largest shard."""
        return tuple(math.ceil(n / sizes[axis]) if axis else n for n, axis in zip(self.shape, self.axes, strict=True))


@dataclass(frozen=True)
class ShardingPlan:
    weights: tuple[Weight, ...]
    # The layers whose output stays split, and over which axis.
    split_outputs: Mapping[str, str]
    # The names of the modules whose weights are gathered together over the data axis.
    blocks: tuple[str, ...]
    # The rules, and the entries of `blocks=`, that have matched something.
    used_rules: frozenset[object]


def plan_sharding(
    model: nn.Module, distribution: DistributionLike, used_before: Collection[object] = ()
) -> ShardingPlan:
    rules = distribution._get_rules()
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    outputs = [f"{name}/output" for name, _ in model.named_modules(remove_duplicate=False)]
    for_weights = [rule for rule in rules if any(matches(rule, name) for name in names)]
    for_outputs = [
        rule for rule in rules if rule not in for_weights and any(matches(rule, output) for output in outputs)
    ]
    given_blocks = distribution._blocks or ()
    used_blocks = list_used_blocks(
        model, given_blocks, given_blocks if distribution._allow_unused_rules else used_before
    )
    if not distribution._allow_unused_rules:
        _check_no_unused_rules(
            [rule for rule in rules if rule not in (*for_weights, *for_outputs, *used_before) and not is_default(rule)],
            model,
            names,
        )
    weights = _plan_biases(model, list(_plan_weights(model, distribution, for_weights)), distribution.batch_dim_name)
    if distribution._shards_every_weight:
        weights = _shard_all_weights(model, weights, distribution.batch_dim_name)
    for weight in weights:
        _check_split(model, weight, distribution)
    found = {path: rule for path in outputs if (rule := find_rule(path, for_outputs)) is not None}
    split = dict(
        _plan_split_outputs(model, weights, {path: (rule, rules[rule]) for path, rule in found.items()}, distribution)
    )
    blocks = choose_blocks(model, distribution._blocks)
    return ShardingPlan(tuple(weights), split, blocks, frozenset((*for_weights, *for_outputs, *used_blocks)))


def _check_no_unused_rules(rules: Sequence[str], model: nn.Module, names: Sequence[str]) -> None:
    for rule in rules:
        plain = rule.replace("\\", "").strip("^$")
        endings = {".".join(name.split(".")[-plain.count(".") - 1 :]) for name in names}
        hint = suggest_nearest(plain, sorted(endings)) or f"The names are those of `named_parameters()`: {names[:3]}."
        raise ValueError(
            f"The rule `{rule}` matches nothing in {type(model).__name__}. {hint} Correct or remove it, or pass "
            "`allow_unused_rules=True` to `ModelParallel` if it is for another model."
        )


def _plan_weights(model: nn.Module, distribution: DistributionLike, rules: Sequence[str]) -> Iterator[Weight]:
    tied: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run one batch through the model before `setup`.")
        tied.setdefault(parameter, []).append(name)
    for parameter, names in tied.items():
        explicit = [name for name in names if not is_default(find_rule(name, rules))]
        given = _find_given_layouts(parameter, explicit, distribution, rules)
        given = given or _find_given_layouts(parameter, names, distribution, rules)[:1]
        if len({axes for axes, _ in given}) > 1:
            clash = " and ".join(f"{why} gives {axes}" for axes, why in given)
            raise ValueError(
                f"{' and '.join(names)} are one tied weight, but {clash}. "
                "Give them the same layout, or a rule for one name only."
            )
        axes, reason = given[0] if given else ((None,) * parameter.ndim, None)
        yield Weight(tuple(names), tuple(parameter.shape), parameter.itemsize, parameter.requires_grad, axes, reason)


def _find_given_layouts(
    parameter: nn.Parameter, names: Sequence[str], distribution: DistributionLike, rules: Sequence[str]
) -> list[tuple[Axes, str]]:
    return [layout for name in names if (layout := _find_given_layout(parameter, name, distribution, rules))]


def _find_given_layout(
    parameter: nn.Parameter, name: str, distribution: DistributionLike, rules: Sequence[str]
) -> tuple[Axes, str] | None:
    layout = distribution.get_variable_layout(parameter, path=name)
    rule = None if getattr(parameter, "_layout", None) else find_rule(name, rules)
    if rule is None and not any(layout.axes) and not getattr(parameter, "_layout", None):
        return None
    reason = "its own layout" if rule is None else f"`{rule}`"
    _check_layout(layout, distribution.device_mesh, f"The layout {layout.axes} for {name} ({reason})")
    if len(layout.axes) != parameter.ndim:
        raise ValueError(
            f"The layout {layout.axes} ({reason}) has {len(layout.axes)} dimension(s), but {name} has the shape "
            rf"{tuple(parameter.shape)}. Give one entry for each, or narrow the rule, for example with `\.weight$`."
        )
    return layout.axes, reason


def _check_layout(layout: TensorLayout, mesh: DeviceMesh, what: str) -> None:
    if layout.device_mesh is not None and get_axis_sizes(layout.device_mesh) != get_axis_sizes(mesh):
        raise ValueError(f"{what} is on {layout.device_mesh}, but a model trains on one mesh. Use {mesh}.")
    named = [axis for axis in layout.axes if axis is not None]
    for axis in named:
        check_axis(axis, mesh, what)
    if len(set(named)) < len(named):
        raise ValueError(f"{what} names an axis twice. An axis can split one dimension only.")


def _plan_biases(model: nn.Module, weights: Sequence[Weight], data_axis: str) -> list[Weight]:
    """Shard a bias that has no rule like its layer's outputs, which saves a gather in each backward pass."""
    by_name = {name: weight for weight in weights for name in weight.names}

    def plan_bias(bias: Weight) -> Weight:
        path, _, name = bias.names[0].rpartition(".")
        features = find_features(model.get_submodule(path))
        if name != "bias" or bias.reason or len(bias.names) > 1 or features is None:
            return bias
        axis = by_name[f"{bias.names[0].removesuffix('bias')}weight"].axes[features.outputs]
        return bias if axis in (None, data_axis) else replace(bias, axes=(axis,), reason="as its weight")

    return [plan_bias(weight) for weight in weights]


def _shard_all_weights(model: nn.Module, weights: Sequence[Weight], data_axis: str) -> list[Weight]:
    """Shard the first dimension of each weight that has no layout and that FSDP can take."""
    parameters = [model.get_parameter(weight.names[0]) for weight in weights]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad

    def plan_weight(weight: Weight, parameter: nn.Parameter) -> Weight:
        # FSDP reduces the gradients of a block in one dtype.
        has_odd_dtype = parameter.requires_grad and parameter.dtype != sizes.most_common(1)[0][0]
        if weight.reason or has_odd_dtype or not all(can_shard(model, name) for name in weight.names):
            return weight
        return replace(weight, axes=(data_axis, *weight.axes[1:]))

    return list(map(plan_weight, weights, parameters))


def _check_split(model: nn.Module, weight: Weight, distribution: DistributionLike) -> None:
    sizes, name = get_axis_sizes(distribution.device_mesh), weight.names[0]
    layer = model.get_submodule(name.rpartition(".")[0])
    if vars(layer).get("sparse") is True and weight.is_trained:
        raise ValueError(f"{name} has sparse gradients, which cannot be averaged over a mesh. Pass sparse=False.")
    if any(weight.axes) and vars(layer).get("max_norm") is not None:
        raise ValueError(f"{name} is renormalised in place (max_norm), so it cannot be split. Remove {weight.reason}.")
    if any(weight.axes) and isinstance(layer, nn.RNNBase):
        raise ValueError(f"{name} is part of an RNN's fused weights, so it cannot be split. Remove {weight.reason}.")
    for dim, (length, axis) in enumerate(zip(weight.shape, weight.axes, strict=True)):
        if axis is None or sizes[axis] == 1:
            continue
        ranks, splits = sizes[axis], f"The rule {weight.reason} splits {name}"
        if axis == distribution.batch_dim_name:
            if dim > 0 and length % ranks:
                raise ValueError(
                    f"{splits} ({length} long in dimension {dim}) over the {ranks} ranks of the data axis, which "
                    "can be uneven in dimension 0 only. Name the data axis there, or leave it out."
                )
        elif (heads := find_heads(model, name)) and heads[0] == dim and length % heads[1] == 0:
            count = length // heads[1]
            if count % ranks:
                raise ValueError(
                    f"{splits} ({count} attention heads of size {heads[1]}) over {ranks} ranks, which cuts through a "
                    f"head. Choose a size for the axis {axis!r} that divides {count}, or remove the rule."
                )


def _plan_split_outputs(
    model: nn.Module,
    weights: Sequence[Weight],
    found: Mapping[str, tuple[str, TensorLayout]],
    distribution: DistributionLike,
) -> Iterator[tuple[str, str]]:
    by_name = {name: weight for weight in weights for name in weight.names}
    data_axis, sizes = distribution.batch_dim_name, get_axis_sizes(distribution.device_mesh)

    def find_axis_and_length(path: str, side: str) -> tuple[str | None, int]:
        features = find_features(model.get_submodule(path))
        if features is None or (side == "inputs" and features.kind == "embedding"):
            return None, 0
        weight, dim = by_name[f"{path}.weight".lstrip(".")], getattr(features, side)
        return weight.axes[dim], weight.shape[dim]

    taken_split = {find_axis_and_length(path, "inputs")[0] for path, _ in model.named_modules()} if found else set()
    for output, (rule, layout) in found.items():
        path, what = output.removesuffix("/output"), f"The layout {layout.axes} for {output} (`{rule}`)"
        _check_layout(layout, distribution.device_mesh, what)
        axes = [None, *layout.axes[1:]] if layout.axes[:1] == (data_axis,) else [None, *layout.axes]
        if any(axes[:-1]) or axes[-1] == data_axis:
            raise ValueError(f"{what} can name the data axis first, and another axis last. Make the rest None.")
        if (axis := axes[-1]) is None:
            continue
        own_axis, length = find_axis_and_length(path, "outputs")
        if own_axis != axis:
            raise ValueError(f"{what} needs a layer whose weight has its outputs split over {axis!r}. Remove the rule.")
        if length % sizes[axis]:
            raise ValueError(f"{what} needs its {length} features to divide by {sizes[axis]}. Remove the rule.")
        if axis not in taken_split:
            raise ValueError(f"{what} needs a later layer whose inputs are split over {axis!r}. Add or remove a rule.")
        yield path, axis
