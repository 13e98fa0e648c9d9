"""The orders of rows in a fused tensor.

Each order is one number: every part is cut into that many groups of rows, and the fused tensor holds the first group
of each part, then the second of each, and so on. `flat` and `stacked` have one group, `grouped` has one for each KV
head, and `interleaved` one for each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from fabric_compat.weights._rules import QKV_ORDERS
from fabric_compat.weights.files.text import format_value
from fabric_compat.weights.planning.settings import Settings, parse_count

Shape = tuple[int, ...]
Array = TypeVar("Array")
_CORRECT_THEM = "Correct them in config or config.json."


def count_groups(order: str, shapes: Sequence[Shape], settings: Settings, place: str) -> int:
    """Return the number of groups, after checking that parts of these shapes can be fused in this order."""
    listed = ", ".join(str(list(shape)) for shape in shapes)
    if not all(shape and all(shape) for shape in shapes) or len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(f"Cannot fuse {place}: parts of the shapes {listed} have no rows of one size.")
    if order == "interleaved" and len(set(shapes)) > 1:
        raise ValueError(f"Cannot interleave {place}: the parts have the shapes {listed}. Use the order 'stacked'.")
    # The flat order is the same for any head counts, so it can do without them.
    if order == "grouped" or (order == "flat" and settings.num_heads):
        fused_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        if qkv_rows(fused_shape, settings, place) != tuple(shape[0] for shape in shapes):
            raise ValueError(
                f"{_describe_heads(settings)} do not fit {place}, whose parts are {listed}. {_CORRECT_THEM}"
            )
    return {"grouped": settings.n_kv_heads or settings.num_heads or 1, "interleaved": shapes[0][0]}.get(order, 1)


def shapes_of_parts(order: str, count: int, fused_shape: Shape, settings: Settings, place: str) -> list[Shape]:
    """Infer the shapes of the parts of a fused tensor that no manifest describes."""
    if order in QKV_ORDERS:
        return [(rows, *fused_shape[1:]) for rows in qkv_rows(fused_shape, settings, place)]
    if order == "stacked" or not fused_shape or fused_shape[0] % count:
        raise ValueError(
            f"Cannot tell where the {count} parts of {place} {list(fused_shape)} end. "
            "Export from the Hugging Face folder or its conversion, with these weights as `weights`."
        )
    return [(fused_shape[0] // count, *fused_shape[1:])] * count


def qkv_rows(fused_shape: Shape, settings: Settings, place: str) -> tuple[int, int, int]:
    """Return the rows of query, key and value. The head size comes from the shape, not from the hidden size."""
    if settings.num_heads is None:
        raise ValueError(f"{place} needs the head counts. Put num_heads and n_kv_heads in config, or add config.json.")
    heads, kv_heads = settings.num_heads, settings.n_kv_heads or settings.num_heads
    size, rest = divmod(fused_shape[0] if fused_shape else 0, heads + 2 * kv_heads)
    if heads % kv_heads or rest or not size or settings.head_dim not in (None, size):
        raise ValueError(
            f"{_describe_heads(settings)} do not fit {place}, of the fused shape {list(fused_shape)}. {_CORRECT_THEM}"
        )
    if len(fused_shape) > 1 and settings.hidden_size not in (None, fused_shape[1], heads * size):
        raise ValueError(
            f"hidden_size={settings.hidden_size} does not fit {place}, of the fused shape {list(fused_shape)}. "
            "Correct it in config or config.json."
        )
    return heads * size, kv_heads * size, kv_heads * size


def _describe_heads(settings: Settings) -> str:
    size = f" with head_dim={settings.head_dim}" if settings.head_dim else ""
    return f"num_heads={settings.num_heads} and n_kv_heads={settings.n_kv_heads or settings.num_heads}{size}"


def spans(rows: Sequence[int], groups: int) -> list[tuple[int, int]]:
    """Return where each part starts and stops within one group of the fused tensor."""
    return list(pairwise(accumulate((row // groups for row in rows), initial=0)))


def qkv_concat_hf2mg(qkv_weights: Array, num_heads: int, n_kv_heads: int | None, hidden_size: int) -> Array:
    """Reorder the rows `[Q; K; V]` of a weight or bias into Megatron's order, with one block for each KV head.

    Args:
        qkv_weights: A NumPy array or a tensor.
        num_heads: The number of query heads.
        n_kv_heads: The number of key and value heads. `None` means `num_heads`.
        hidden_size: The model's hidden size.

    Raises:
        ValueError: If the head counts do not fit the shape.

    Example:
        >>> import numpy as np
        >>> from fabric_compat.weights import qkv_concat_hf2mg
        >>> qkv_concat_hf2mg(np.arange(8), num_heads=4, n_kv_heads=2, hidden_size=4).tolist()
        [0, 1, 4, 6, 2, 3, 5, 7]
    """
    array: Any = qkv_weights
    if not hasattr(array, "shape"):
        raise ValueError(f"qkv_weights must be a NumPy array or a tensor, not {format_value(array)}.")
    groups = parse_count(num_heads, "num_heads") if n_kv_heads is None else parse_count(n_kv_heads, "n_kv_heads")
    settings = Settings(parse_count(num_heads, "num_heads"), groups, parse_count(hidden_size, "hidden_size"))
    query, key, _ = qkv_rows(tuple(array.shape), settings, "qkv_weights")
    parts = np.split(np.arange(array.shape[0]), [query, query + key])
    reordered: Array = array[np.hstack([part.reshape(groups, -1) for part in parts]).ravel()]
    return reordered
