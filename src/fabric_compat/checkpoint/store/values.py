"""Encode plain values as JSON. The encoding names no class or function, so decoding it runs no code."""

from __future__ import annotations

import argparse
import base64
import collections
import datetime
import enum
import pathlib
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fabric_compat.strategies.shards import Shard
from fabric_compat.utils.devices import name_device

MAX_DEPTH = 100
Keep = Callable[[str, Tensor | Shard], None]

_SCALARS = frozenset((type(None), bool, int, float, str))
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
# The type, how it is written, and how it is read.
_SIMPLE: dict[str, tuple[type, Callable[..., object], Callable[..., object]]] = {
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "complex": (complex, repr, complex),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, lambda dtype: format_dtype(dtype), lambda text: parse_dtype(text)),
}


@dataclass(frozen=True)
class TensorRef:
    """A tensor in a checkpoint, which has not been read yet."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # What it becomes: "tensor", "sparse", "array" or "scalar" (NumPy's).
    kind: str
    # The result of `name_device`, if it was saved from an accelerator.
    device: str | None = None
    # The order of the dimensions in memory, if it is not row-major.
    dim_order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class FrozenRef:
    """A frozen weight that a checkpoint has left out."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: int


def has_only_scalars(values: object) -> bool:
    """Return whether this is a list or a tuple that JSON holds as it is. A long one then needs no walk."""
    return isinstance(values, (list, tuple)) and _SCALARS.issuperset(map(type, values))


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"The checkpoint has tensors of type {name}, which this torch lacks. Upgrade torch.")
    return dtype


def _make_unsupported_error(value: object, place: str) -> TypeError:
    return TypeError(
        f"Cannot serialize {place}, a {type(value).__name__}. Give it `state_dict` and `load_state_dict`, "
        "or store plain values."
    )


def encode_value(value: object, place: str, keep: Keep, depth: int = 0) -> object:
    """Return `value` as JSON data. Each tensor is passed to `keep`, with its place as the key."""

    def inner(item: object, key: object) -> object:
        return encode_value(item, f"{place}[{key!r}]", keep, depth + 1)

    def encode_items(items: Iterable[object]) -> list[object]:
        return list(items) if has_only_scalars(items) else [inner(item, index) for index, item in enumerate(items)]

    if depth > MAX_DEPTH:
        raise TypeError(f"Cannot serialize {place[:80]}...: it holds itself, or is over {MAX_DEPTH} levels deep.")
    if type(value) in _SCALARS:
        return value
    if isinstance(value, FrozenRef):
        return {"type": "frozen", **_describe(value), "checksum": value.checksum}
    if isinstance(value, Shard):
        keep(place, value)
        return {"type": "tensor", "key": place, **_describe(value), "kind": "tensor", **_name_device(value.values)}
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return _encode_tensor(value, place, keep)
    if isinstance(value, enum.Enum):
        return encode_value(value.value, place, keep, depth + 1)
    if isinstance(value, (int, float, str)):
        return next(kind(value) for kind in (int, float, str) if isinstance(value, kind))
    if isinstance(value, list):
        return encode_items(value)
    if isinstance(value, Mapping):
        tag = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        pairs = [[_encode_key(key, place), inner(item, key)] for key, item in value.items()]
        versions = getattr(value, "_metadata", None) if tag == "ordered" else None
        return {"type": tag, "value": pairs, "versions": inner(versions, "_metadata")}
    if isinstance(value, argparse.Namespace):
        return {"type": "namespace", "value": encode_value(vars(value), place, keep, depth + 1)}
    if isinstance(value, collections.deque):
        return {"type": "deque", "value": encode_value(list(value), place, keep, depth + 1), "limit": value.maxlen}
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {"type": tag, "value": encode_items(value)}
    for tag, (kind, write, _) in _SIMPLE.items():
        if isinstance(value, kind):
            return {"type": tag, "value": write(value)}
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):  # Such as a configuration's list.
        return encode_items(value)
    raise _make_unsupported_error(value, place)


def _encode_key(key: object, place: str) -> object:
    def reject_tensor(*_: object) -> None:
        raise _make_unsupported_error(key, f"a key of {place}")

    return encode_value(key.item() if isinstance(key, np.generic) else key, f"a key of {place}", reject_tensor)


def _encode_tensor(value: Any, place: str, keep: Keep) -> dict[str, object]:
    if isinstance(value, Tensor):
        if value.is_quantized or value.is_meta or value.is_nested or torch.nn.parameter.is_lazy(value):
            raise TypeError(f"Cannot serialize {place}: it is quantized, nested or has no values yet.")
        kind, tensor = ("tensor", value.detach()) if value.layout is torch.strided else ("sparse", value.to_dense())
    elif value.dtype.kind in "US":
        return {"type": "strings", "value": encode_value(value.tolist(), place, keep)}
    elif value.dtype.kind in "biufc" and value.dtype.type not in (np.longdouble, np.clongdouble):
        usable = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
        kind, tensor = "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(usable)
    else:
        raise TypeError(f"Cannot serialize {place}, an array of {value.dtype}. Convert it to numbers or a list.")
    keep(place, tensor)
    return {
        "type": "tensor",
        "key": place,
        **_describe(tensor),
        "kind": kind,
        **({} if tensor.is_contiguous() else {"dim_order": list(tensor.dim_order())}),
        **_name_device(tensor),
    }


def _describe(tensor: Tensor | Shard | FrozenRef) -> dict[str, object]:
    return {"shape": list(tensor.shape), "dtype": format_dtype(tensor.dtype)}


def _name_device(tensor: Tensor) -> dict[str, object]:
    return {} if tensor.is_cpu else {"device": name_device(tensor.device)}


def decode(data: object, fetch: Callable[[TensorRef], object], *, keeps_frozen: bool = False) -> Any:
    """Reverse `encode_value`. Frozen weights are left out of their mapping, or else stay a `FrozenRef`."""
    inner = partial(decode, fetch=fetch, keeps_frozen=keeps_frozen)
    if isinstance(data, list):
        return list(data) if has_only_scalars(data) else list(map(inner, data))
    if not isinstance(data, dict):
        return data
    tag = data["type"]
    if tag == "tensor":
        shape, dtype = tuple(data["shape"]), parse_dtype(data["dtype"])
        order = tuple(data["dim_order"]) if "dim_order" in data else None
        return fetch(TensorRef(data["key"], shape, dtype, data["kind"], data.get("device"), order))
    if tag == "frozen":
        return FrozenRef(tuple(data["shape"]), parse_dtype(data["dtype"]), data["checksum"])
    if tag in _SIMPLE:
        return _SIMPLE[tag][2](data["value"])
    value = inner(data["value"])
    if tag in _MAPPINGS:
        result = _MAPPINGS[tag]({key: item for key, item in value if keeps_frozen or not isinstance(item, FrozenRef)})
        if tag == "ordered" and data["versions"] is not None:
            result._metadata = inner(data["versions"])
        return result
    if tag == "namespace":
        return argparse.Namespace(**value)
    if tag == "strings":
        return np.array(value)[()]
    return collections.deque(value, data["limit"]) if tag == "deque" else _SEQUENCES[tag](value)


def read_outline(data: object) -> Any:
    """Return a saved value with a `TensorRef` or a `FrozenRef` in place of each tensor, so that none is read."""
    return decode(data, lambda stored: stored, keeps_frozen=True)


def restore_kind(tensor: Tensor, kind: str) -> object:
    if kind in ("array", "scalar"):
        return tensor.numpy() if kind == "array" else tensor.numpy()[()]
    return tensor.to_sparse() if kind == "sparse" else tensor
