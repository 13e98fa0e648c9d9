"""Convert a transformers model's `tp_plan` to the rules of a layout map."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch.nn import Module

from fabric_compat.distribution._mesh import Axes
from fabric_compat.distribution.planning.layer_types import find_features

# For each style: whether it splits a layer's outputs or its inputs, and whether the output stays split.
_STYLES = {
    "colwise": ("outputs", True),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep", "embedding_colwise"), ("outputs", False)),
    **dict.fromkeys(("rowwise", "rowwise_split_input", "rowwise_rep", "embedding_rowwise"), ("inputs", False)),
}
# Styles of replicated weights. `dtensor/full_inputs.py` sums their gradients where needed, without a rule.
_REPLICATED = ("replicate", "replicated_with_grad_allreduce")


def convert_tp_plan(model: Module, model_axis: str, data_axis: str | None) -> Iterator[tuple[str, Axes]]:
    plan = getattr(model, "tp_plan", None) or getattr(model, "_tp_plan", None)
    if not plan:
        raise ValueError(f"{type(model).__name__} has no `tp_plan`. Write the rules of its `LayoutMap` by hand.")
    for path, style in plan.items():
        pattern = re.escape(path).replace(r"\*", r"\d+")
        layer = next((layer for name, layer in model.named_modules() if re.fullmatch(pattern, name)), None)
        is_weight = any(re.fullmatch(pattern, name) for name, _ in model.named_parameters())
        # A plan lists the layers of every variant of its family.
        if style not in _REPLICATED and (layer is not None or is_weight):
            yield from _make_rules(f"^{pattern}", layer, style, (model_axis, data_axis), path)


def _make_rules(
    pattern: str, layer: Module | None, style: str, axes: tuple[str, str | None], path: str
) -> Iterator[tuple[str, Axes]]:
    features = None if layer is None else find_features(layer)
    if features is None or style not in _STYLES:
        raise ValueError(
            f"The `tp_plan` has {style!r} for {path}, which has no layout here. Delete that entry from "
            "`model.tp_plan`, and give its weights a rule of their own if they are to be split."
        )
    side, stays_split = _STYLES[style]
    yield rf"{pattern}\.weight$", axes if getattr(features, side) == 0 else axes[::-1]
    if stays_split:
        yield f"{pattern}/output$", (None, axes[0])
