"""The record of one optimizer step on one rank. It lives only as long as one `verify`, so it has no version."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from types import ModuleType
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from torch import Tensor


_CHUNK = 2**22
_MAX_DEPTH = 20
_MAX_PARTS = 5000


class Fingerprint(TypedDict):
    # Equal only if every bit is.
    digest: str
    # For each tensor, its projection on a fixed vector and its norm, from which a small difference can be estimated.
    sketches: list[tuple[float, float]]
    # For each tensor or other value, its name and its own digest.
    parts: list[tuple[str, str]]


@dataclass
class Step:
    rank: int = 0
    world_size: int = 1
    # All that happened since the step before.
    epochs: list[int] = field(default_factory=list)
    batches: list[Fingerprint] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    first_weights: Fingerprint | None = None
    weights: Fingerprint | None = None


def fingerprint(data: object, name: str = "batch") -> Fingerprint:
    return fingerprint_named(_list_leaves(data, name, 0))


def fingerprint_named(leaves: Iterable[tuple[str, object]]) -> Fingerprint:
    """Return the fingerprint of some values. Their names are only for the report."""
    torch = sys.modules["torch"]
    whole, sketches = hashlib.blake2b(digest_size=16), []
    parts: list[tuple[str, str]] = []
    for name, leaf in leaves:
        digest = hashlib.blake2b(digest_size=8)
        if isinstance(leaf, torch.Tensor):
            local = getattr(leaf, "to_local", lambda leaf=leaf: leaf)().detach()
            flat = (local if local.layout is torch.strided else local.to_dense()).cpu().flatten().contiguous()
            digest.update(f"{tuple(leaf.shape)}{leaf.dtype}".encode())
            digest.update(flat.view(torch.uint8).numpy() if flat.numel() else b"")
            sketches.append(_sketch(torch, flat.abs() if flat.is_complex() else flat))
        else:
            digest.update(leaf if isinstance(leaf, bytes) else repr(leaf).encode(errors="replace"))
        whole.update(digest.digest())
        parts += [(name, digest.hexdigest())] * (len(parts) < _MAX_PARTS)
    return {"digest": whole.hexdigest(), "sketches": sketches, "parts": parts}


def name_first_difference(old: Fingerprint | None, new: Fingerprint | None) -> str | None:
    """Return the name of the first tensor or value that differs."""
    pairs = zip_longest(old["parts"], new["parts"], fillvalue=("", "")) if old and new else ()
    return next((first[0] or second[0] for first, second in pairs if first[1] != second[1]), None)


def _sketch(torch: ModuleType, flat: Tensor) -> tuple[float, float]:
    projection = squares = 0.0
    for start in range(0, flat.numel(), _CHUNK):
        part = flat[start : start + _CHUNK].double()
        places = torch.arange(start, start + part.numel(), dtype=torch.float64, device="cpu")
        projection += (part * (places * places.sqrt()).cos()).sum().item()
        squares += part.square().sum().item()
    return projection, math.sqrt(squares)


def _list_leaves(data: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(data, (sys.modules["torch"].Tensor, str, bytes, int, float)) or data is None:
        yield name, data
    elif hasattr(data, "tobytes"):
        yield name, data.tobytes() if getattr(data, "dtype", None) != object else repr(data)  # noqa: E721
    elif depth < _MAX_DEPTH:
        for suffix, part in _list_parts(data):
            yield from _list_leaves(part, name + suffix, depth + 1)


def _list_parts(data: object) -> list[tuple[str, object]]:
    """Return what the object holds, each with the code that selects it. A mapping's keys count too."""
    if isinstance(data, Mapping):
        return [(f"[{key!r}]", part) for key, value in data.items() for part in (key, value)]
    if isinstance(data, (list, tuple)):
        return [(f"[{index}]", part) for index, part in enumerate(data)]
    if dataclasses.is_dataclass(data):
        return [(f".{field.name}", getattr(data, field.name)) for field in dataclasses.fields(data)]
    return [] if isinstance(data, type) else [(f".{key}", part) for key, part in getattr(data, "__dict__", {}).items()]


def distance(old: Fingerprint | None, new: Fingerprint | None) -> float:
    """Estimate the largest relative difference between two sets of tensors. It is 0 only if all are identical."""
    if old is None or new is None or old["digest"] == new["digest"]:
        return 0.0 if old is None or new is not None else math.inf
    if len(old["sketches"]) != len(new["sketches"]) or old["sketches"] == new["sketches"]:
        return math.inf
    pairs = zip(old["sketches"], new["sketches"], strict=True)
    gaps = [max(abs(a - b), abs(size - other)) / (max(size, other) or 1) for (a, size), (b, other) in pairs]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)
