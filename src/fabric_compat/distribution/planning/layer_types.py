"""Recognize the layers that can compute with a sharded or a rounded weight, and find attention heads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Features:
    """Which dimension of a layer's weight goes with its inputs, and which with its outputs."""

    kind: Literal["linear", "conv1d", "embedding"]
    inputs: int
    outputs: int


def find_features(layer: nn.Module) -> Features | None:
    if "weight" not in layer._parameters:
        return None
    if isinstance(layer, nn.Linear):
        return Features("linear", inputs=1, outputs=0)
    if isinstance(layer, nn.Embedding):
        return Features("embedding", inputs=0, outputs=1)
    is_gpt2_conv1d = any(
        cls.__name__ == "Conv1D" and "transformers" in cls.__module__ for cls in type(layer).__mro__[:2]
    )
    return Features("conv1d", inputs=0, outputs=1) if is_gpt2_conv1d else None


def can_shard(model: nn.Module, path: str) -> bool:
    """Return whether the weight at `path` has a dimension to shard, and a layer that works with a gathered copy."""
    layer, weight = model.get_submodule(path.rpartition(".")[0]), model.get_parameter(path)
    keeps_its_weight = isinstance(layer, nn.RNNBase) or vars(layer).get("max_norm") is not None
    return weight.ndim > 0 and weight.numel() > 0 and weight.is_floating_point() and not keeps_its_weight


def is_experts_layer(layer: nn.Module) -> bool:
    """Return whether this is a transformers layer that has all experts in each weight, along the first dimension."""
    weights = list(layer.parameters())
    count = vars(layer).get("num_experts")
    is_stacked = len(weights) == len(layer._parameters) and all(weight.shape[:1] == (count,) for weight in weights)
    return "_is_expert_parallel" in vars(layer) and bool(weights) and is_stacked


def list_autocast_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights that autocast always rounds before using them, so that rounding earlier changes nothing."""
    kept = tuple(name for setting in _KEPT_IN_FP32 for name in getattr(model, setting, None) or ())
    rounded: set[Tensor] = set()
    exact: set[Tensor] = set()
    for path, layer in model.named_modules():
        features = find_features(layer)
        is_plain = isinstance(layer, _MULTIPLYING_LAYERS) or (features is not None and features.kind == "conv1d")
        # A subclass with a `forward` of its own, such as a router, may compute with the weight in fp32.
        is_plain = is_plain and type(layer).forward.__module__.startswith(("torch.", "transformers.pytorch_utils"))
        is_rounded = (is_plain or is_experts_layer(layer)) and not any(name in path for name in kept)
        for name, weight in layer.named_parameters(recurse=False):
            is_usual = not is_plain or name.endswith(("weight", "bias"))
            (rounded if is_rounded and is_usual and weight.dtype is torch.float32 else exact).add(weight)
    return rounded - exact


_MULTIPLYING_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_KEPT_IN_FP32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "d_head", "dim_head")
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "nhead", "heads")
_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "wo", "w_o", "o", "proj", "dense", "out", "to_out", "output")


def find_heads(model: nn.Module, path: str) -> tuple[int, int] | None:
    """Return the dimension along which the weight at `path` has attention heads, and the size of a head."""
    layer_path, _, name = path.rpartition(".")
    layer = model.get_submodule(layer_path)
    if isinstance(layer, nn.MultiheadAttention):
        return (0, layer.head_dim) if name.endswith("proj_weight") else None
    features = find_features(layer)
    if name != "weight" or not layer_path or features is None or features.kind == "embedding":
        return None
    parent_path, _, layer_name = layer_path.removesuffix(".base_layer").rpartition(".")
    size = _find_head_size(model.get_submodule(parent_path))
    return None if size is None else (_side_of_heads(layer_name, features), size)


def _side_of_heads(layer_name: str, features: Features) -> int:
    return features.inputs if layer_name.lower() in _OUTPUT_PROJECTIONS else features.outputs


def _find_head_size(parent: nn.Module) -> int | None:
    def read_first(names: tuple[str, ...]) -> int | None:
        return next((value for name in names if type(value := vars(parent).get(name)) is int and value > 0), None)

    # A whole model or block may note its number of heads too, beside layers that have none.
    if not any(word in type(parent).__name__.lower() for word in ("attention", "attn", "mha")):
        return None
    if (size := read_first(_HEAD_SIZES)) is not None or (count := read_first(_HEAD_COUNTS)) is None:
        return size
    for name, child in parent.named_children():
        if name.lower() in _OUTPUT_PROJECTIONS and (features := find_features(child)) is not None:
            return child.get_parameter("weight").shape[features.inputs] // count or None
    return None
