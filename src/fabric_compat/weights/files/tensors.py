"""Tensors as bytes with a dtype and a shape, so that every dtype passes unchanged and nothing needs torch."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fabric_compat.weights.files.text import check_not_lfs_pointer

Bytes = NDArray[np.uint8]

# The name in a file's header, and the one that torch and the writer use.
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
}


@dataclass(frozen=True)
class Extent:
    path: Path
    start: int


@dataclass(frozen=True)
class TensorEntry:
    key: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    # A place in a file, or a function for a tensor that this process holds.
    data: Extent | Callable[[], Bytes]

    @property
    def path(self) -> Path | None:
        return self.data.path if isinstance(self.data, Extent) else None


@dataclass(frozen=True)
class Header:
    tensors: tuple[TensorEntry, ...]
    metadata: Mapping[str, str] | None


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            check_not_lfs_pointer(path, start := file.read(64))
            # The library checks the header against the file, but does not say where each tensor lies.
            with safe_open(path, "numpy"):
                file.seek(8)
                entries = json.loads(file.read(int.from_bytes(start[:8], "little")))
            base = file.tell()
    except SafetensorError as error:
        raise ValueError(
            f"{path} ({path.stat().st_size} bytes) is cut short or is not a safetensors file ({error}). "
            "Download or copy it again."
        ) from None
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}. Download or copy it again.") from None
    metadata, tensors = entries.pop("__metadata__", None), []
    for key, entry in entries.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{key} in {path} has the dtype {entry['dtype']}, which safetensors cannot write.")
        first, last = entry["data_offsets"]
        tensors.append(
            TensorEntry(key, entry["dtype"], tuple(entry["shape"]), last - first, Extent(path, base + first))
        )
    return Header(tuple(tensors), metadata)


class Reader:
    """Returns a tensor's bytes as a view of its memory-mapped file, which costs no private memory."""

    def __init__(self) -> None:
        self._files: dict[Path, Bytes] = {}

    def __call__(self, tensor: TensorEntry) -> Bytes:
        if not isinstance(where := tensor.data, Extent):
            return where()
        if where.path not in self._files:
            self._files[where.path] = np.asarray(np.memmap(where.path, np.uint8, "r"))
        data = self._files[where.path][where.start : where.start + tensor.size]
        if data.size != tensor.size:
            raise ValueError(
                f"{where.path} has been cut short since its header was read. Try again once it is complete."
            )
        return data


def are_equal(first: TensorEntry, second: TensorEntry) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.data == second.data:
        return True
    read, step = Reader(), 2**24
    one, other = read(first), read(second)
    return all(np.array_equal(one[at : at + step], other[at : at + step]) for at in range(0, first.size, step))
