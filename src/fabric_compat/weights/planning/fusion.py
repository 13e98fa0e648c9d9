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
from fabric_compat.weights.files.text import shown
from fabric_compat.weights.planning.settings import Settings, count_of

Shape = tuple[int, ...]
Array = TypeVar("Array")
_CORRECT_THEM = "Correct them in config or config.json."


def groups_for(order: str, shapes: Sequence[Shape], settings: Settings, place: str) -> int:
    """The number of groups, if parts of these shapes can be fused in this order."""
    listed = ", ".join(str(list(shape)) for shape in shapes)
    if not all(shape and all(shape) for shape in shapes) or len({shape[1:] for shape in shapes}) > 1:
        raise ValueError(f"Cannot fuse {place}: parts of the shapes {listed} have no rows of one size.")
    if order == "interleaved" and len(set(shapes)) > 1:
        raise ValueError(f"Cannot interleave {place}: the parts have the shapes {listed}. Use the order 'stacked'.")
    # The flat order is the same for any head counts, so it can do without them.
    if order == "grouped" or (order == "flat" and settings.num_heads):
        whole = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        if qkv_rows(whole, settings, place) != tuple(shape[0] for shape in shapes):
            raise ValueError(f"{_heads(settings)} do not fit {place}, whose parts are {listed}. {_CORRECT_THEM}")
    return {"grouped": settings.n_kv_heads or settings.num_heads or 1, "interleaved": shapes[0][0]}.get(order, 1)


def shapes_of_parts(order: str, count: int, whole: Shape, settings: Settings, place: str) -> list[Shape]:
    """For a fused tensor of which nothing was recorded."""
    if order in QKV_ORDERS:
        return [(rows, *whole[1:]) for rows in qkv_rows(whole, settings, place)]
    if order == "stacked" or not whole or whole[0] % count:
        raise ValueError(
            f"Cannot tell where the {count} parts of {place} {list(whole)} end. "
            "Export from the Hugging Face folder or its conversion, with these weights as `weights`."
        )
    return [(whole[0] // count, *whole[1:])] * count


def qkv_rows(whole: Shape, settings: Settings, place: str) -> tuple[int, int, int]:
    """The rows of query, key and value. A head's size comes from the shape: it need not be hidden size by heads."""
    if settings.num_heads is None:
        raise ValueError(f"{place} needs the head counts. Put num_heads and n_kv_heads in config, or add config.json.")
    heads, kv_heads = settings.num_heads, settings.n_kv_heads or settings.num_heads
    size, rest = divmod(whole[0] if whole else 0, heads + 2 * kv_heads)
    if heads % kv_heads or rest or not size or settings.head_dim not in (None, size):
        raise ValueError(f"{_heads(settings)} do not fit {place}, of the fused shape {list(whole)}. {_CORRECT_THEM}")
    if len(whole) > 1 and settings.hidden_size not in (None, whole[1], heads * size):
        raise ValueError(
            f"hidden_size={settings.hidden_size} does not fit {place}, of the fused shape {list(whole)}. "
            "Correct it in config or config.json."
        )
    return heads * size, kv_heads * size, kv_heads * size


def _heads(settings: Settings) -> str:
    size = f" with head_dim={settings.head_dim}" if settings.head_dim else ""
    return f"num_heads={settings.num_heads} and n_kv_heads={settings.n_kv_heads or settings.num_heads}{size}"


def spans(rows: Sequence[int], groups: int) -> list[tuple[int, int]]:
    """Where each part starts and stops within one group of the fused tensor."""
    return list(pairwise(accumulate((row // groups for row in rows), initial=0)))


def qkv_concat_hf2mg(qkv_weights: Array, num_heads: int, n_kv_heads: int | None, hidden_size: int) -> Array:
    """Reorder the rows `[Q; K; V]` of a NumPy or torch weight or bias into one block for each KV head.

    Four query heads and two KV heads give `q0 q1 k0 v0 q2 q3 k1 v1`, which is Megatron's order.
    """
    array: Any = qkv_weights
    if not hasattr(array, "shape"):
        raise ValueError(f"qkv_weights must be a NumPy array or a tensor, not {shown(array)}.")
    groups = count_of(num_heads, "num_heads") if n_kv_heads is None else count_of(n_kv_heads, "n_kv_heads")
    settings = Settings(count_of(num_heads, "num_heads"), groups, count_of(hidden_size, "hidden_size"))
    query, key, _ = qkv_rows(tuple(array.shape), settings, "qkv_weights")
    parts = np.split(np.arange(array.shape[0]), [query, query + key])
    reordered: Array = array[np.hstack([part.reshape(groups, -1) for part in parts]).ravel()]
    return reordered
