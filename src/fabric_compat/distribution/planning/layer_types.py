"""Recognize the layers that can compute with a shard of their weight, and find attention heads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torch import nn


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
    parent_path, _, layer_name = layer_path.rpartition(".")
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
