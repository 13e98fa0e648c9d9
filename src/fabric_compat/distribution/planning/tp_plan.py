"""Convert a transformers model's `tp_plan` to the rules of a layout map."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch.nn import Module

from fabric_compat.distribution._mesh import Axes, DeviceMesh, check_axis, get_axis_sizes
from fabric_compat.distribution.planning.layer_types import can_shard, find_features, is_experts_layer

# For each style: whether it splits a layer's outputs or its inputs, and whether the output stays split.
_STYLES = {
    "colwise": ("outputs", True),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_colwise"), ("outputs", False)),
    **dict.fromkeys(("rowwise", "rowwise_split_input", "rowwise_rep", "embedding_rowwise"), ("inputs", False)),
}
# Styles of replicated weights. `dtensor/full_inputs.py` sums their gradients where needed, without a rule.
_REPLICATED = ("replicate", "replicated_with_grad_allreduce")
# The names under which peft keeps the layer that it has wrapped.
_WRAPPED = frozenset({"base_layer", "original_module"})
Rules = dict[str, Axes]


def convert_tp_plan(
    model: Module, mesh: DeviceMesh, model_axis: str, data_axis: str | None, expert_axis: str
) -> tuple[Rules, Rules]:
    """Return the rules of the plan, and those for the experts and the other weights, which a user may overrule."""
    for axis in filter(None, (model_axis, data_axis, expert_axis)):
        check_axis(axis, mesh, "Invalid axis for `from_tp_plan`")
    rules = dict(
        rule for prefix, owner in _find_plans(model) for rule in _convert(owner, prefix, model_axis, data_axis)
    )
    data_size = get_axis_sizes(mesh)[data_axis] if data_axis else 1
    defaults = dict(_make_expert_rules(model, expert_axis, data_axis, data_size))
    if not (rules or defaults):
        raise ValueError(
            f"{type(model).__name__} has no `tp_plan` that names one of its layers. Write the rules of its "
            "`LayoutMap` by hand, or use `FullyShard`."
        )
    for name, weight in model.named_parameters() if data_axis else ():
        has_rule = any(re.search(rule, name) for rule in (*rules, *defaults))
        if weight.ndim > 1 and can_shard(model, name) and not has_rule:
            rule = _make_pattern(name) if _are_layers_alike(model, name) else f"^{re.escape(name)}$"
            defaults[rule] = (data_axis, *[None] * (weight.ndim - 1))
    return rules, defaults


def _make_pattern(name: str) -> str:
    """Return a rule for this name and its like in all other layers."""
    return "^{}$".format(r"\.".join(r"\d+" if part.isdecimal() else re.escape(part) for part in name.split(".")))


def _are_layers_alike(model: Module, name: str) -> bool:
    pattern, ndim = re.compile(_make_pattern(name)), model.get_parameter(name).ndim
    alike = [(other, weight) for other, weight in model.named_parameters() if pattern.search(other)]
    return all(weight.ndim == ndim and can_shard(model, other) for other, weight in alike)


def _find_plans(module: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Yield the outermost modules with a plan. A wrapper such as peft's only passes on its model's attributes."""
    if _get_plan(module):
        yield prefix, module
    else:
        yield from (
            found for name, child in module.named_children() for found in _find_plans(child, f"{prefix}{name}.")
        )


def _get_plan(module: Module) -> dict[str, str]:
    places = vars(module), *map(vars, type(module).__mro__)
    plans = (place.get(name) for place in places for name in ("tp_plan", "_tp_plan"))
    return next((plan for plan in plans if isinstance(plan, dict)), {})


def _convert(model: Module, prefix: str, model_axis: str, data_axis: str | None) -> Iterator[tuple[str, Axes]]:
    layers, weights = dict(model.named_modules()), dict(model.named_parameters())
    experts = tuple(f"{path}." for path, layer in layers.items() if is_experts_layer(layer))
    adapted = [path for path in layers if path.endswith(".base_layer")]
    # An adapter's output is whole, so the outputs of the layers beside it have to be whole too.
    gathering = {path.rsplit(".", 2)[0] for path in adapted}
    for path, style in _get_plan(model).items():
        pattern = re.escape(path).replace(r"\*", r"\d+")
        # A plan lists the layers of every variant of its family.
        found = [name for name in (*layers, *weights) if re.fullmatch(pattern, name)]
        if style in _REPLICATED or not found or f"{found[0]}.".startswith(experts):
            continue
        layer = layers.get(found[0])
        inner = next((layer._modules[name] for name in _WRAPPED if layer and name in layer._modules), layer)
        whole_pattern = f"^{re.escape(prefix)}{pattern}"
        is_wrapped = any(not _WRAPPED.isdisjoint(layers[name]._modules) for name in found if name in layers)
        axes, stays_split = _convert_style(inner, style, (model_axis, data_axis), path)
        yield whole_pattern + (rf"(\.({'|'.join(sorted(_WRAPPED))}))?" if is_wrapped else "") + r"\.weight$", axes
        if stays_split and gathering.isdisjoint(name.rpartition(".")[0] for name in found):
            yield f"{whole_pattern}/output$", (None, model_axis)


def _make_expert_rules(
    model: Module, expert_axis: str, data_axis: str | None, data_size: int
) -> Iterator[tuple[str, Axes]]:
    for path, layer in model.named_modules():
        for name, weight in layer.named_parameters(path) if is_experts_layer(layer) else ():
            axes: list[str | None] = [expert_axis, *[None] * (weight.ndim - 1)]
            even = [dim for dim in range(1, weight.ndim) if weight.shape[dim] % data_size == 0]
            if even and data_axis != expert_axis:
                axes[even[0]] = data_axis
            yield _make_pattern(name), tuple(axes)


def _convert_style(layer: Module | None, style: str, axes: tuple[str, str | None], path: str) -> tuple[Axes, bool]:
    """Return the layout of the layer's weight, and whether its output stays split."""
    features = None if layer is None else find_features(layer)
    if features is None or style not in _STYLES:
        raise ValueError(
            f"The `tp_plan` has {style!r} for {path}, which has no layout here. Delete that entry from "
            "`model.tp_plan`, and give its weights a rule of their own if they are to be split."
        )
    side, stays_split = _STYLES[style]
    return axes if getattr(features, side) == 0 else axes[::-1], stays_split
