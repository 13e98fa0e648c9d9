"""The helpers that models written for transformers 4 call, mostly copies of its BERT."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor


def _make_additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn ones and zeros for each key, or each query and key, into a term to add to the scores of all heads."""
    if mask.dim() not in (2, 3):
        raise ValueError(f"The attention mask has the shape {tuple(mask.shape)}. Pass one with 2 or 3 dimensions.")
    mask = mask[:, None] if mask.dim() == 3 else mask[:, None, None]
    return (1.0 - mask.to(dtype)) * torch.finfo(dtype).min


class _Model(Protocol):
    """The members of a transformers model that its old methods read."""

    config: object
    dtype: torch.dtype


def invert_attention_mask(model: _Model, encoder_attention_mask: Tensor) -> Tensor:
    return _make_additive(encoder_attention_mask, model.dtype)


def get_extended_attention_mask(
    model: _Model,
    attention_mask: Tensor,
    input_shape: Sequence[int],
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return the additive mask. In a decoder, each query sees the cached keys and the keys up to its own."""
    if attention_mask.dim() == 2 and getattr(model.config, "is_decoder", False):
        queries, keys = input_shape[1], attention_mask.shape[1]
        causal = torch.ones(queries, keys, dtype=attention_mask.dtype, device=device or attention_mask.device)
        attention_mask = causal.tril(keys - queries) * attention_mask[:, None]
    return _make_additive(attention_mask, dtype or model.dtype)


def get_head_mask(
    model: _Model, head_mask: Tensor | None, num_hidden_layers: int, is_attention_chunked: bool = False
) -> Tensor | list[None]:
    """Return a mask for each layer, which broadcasts over the batch, the queries and the keys."""
    if head_mask is None:
        return [None] * num_hidden_layers
    if head_mask.dim() == 1:
        head_mask = head_mask.expand(num_hidden_layers, -1)
    if head_mask.dim() == 2:
        head_mask = head_mask[:, None, :, None, None]
    if head_mask.dim() != 5:
        raise ValueError(f"`head_mask` has the shape {tuple(head_mask.shape)}. Pass (heads,) or (layers, heads).")
    head_mask = head_mask.to(dtype=model.dtype)
    return head_mask[..., None] if is_attention_chunked else head_mask


def find_pruneable_heads_and_indices(
    heads: Iterable[int], n_heads: int, head_size: int, already_pruned_heads: set[int]
) -> tuple[set[int], Tensor]:
    """Return the heads that are still to be pruned, and the indices of the features that stay."""
    to_prune = set(heads) - already_pruned_heads
    stays = torch.ones(n_heads, dtype=torch.bool)
    stays[[head - sum(pruned < head for pruned in already_pruned_heads) for head in to_prune]] = False
    return to_prune, torch.arange(n_heads * head_size).view(n_heads, head_size)[stays].flatten()


def torch_int_div(tensor1: Tensor, tensor2: Tensor | int) -> Tensor:
    return torch.div(tensor1, tensor2, rounding_mode="floor")


def top_k_top_p_filtering(
    logits: object, top_k: int = 0, top_p: float = 1.0, filter_value: float = -math.inf, min_tokens_to_keep: int = 1
) -> object:
    transformers = import_module("transformers")
    if top_k > 0:
        logits = transformers.TopKLogitsWarper(top_k, filter_value, min_tokens_to_keep)(None, logits)
    if 0 <= top_p <= 1:
        logits = transformers.TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)(None, logits)
    return logits
