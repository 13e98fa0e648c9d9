"""Writing one shard. It reads all that it needs by itself, so no worker ever waits for another."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, TensorSpec, serialize_file

from fabric_compat.weights.files.tensors import DTYPES, Bytes, Reader
from fabric_compat.weights.planning.plan import Recipe, Shard

# Sets a reply apart from whatever a site's start-up hooks print.
REPLY = "fabric-compat reply "


def write_shard(shard: Shard, folder: Path) -> None:
    read = Reader()
    # The specifications hold bare addresses, so this has to outlive the write.
    data = [_bytes_of(recipe, read) for recipe in shard.recipes]
    specifications = {
        source.key: _specification(source, held) for source, held in zip(shard.recipes, data, strict=True)
    }
    try:
        serialize_file(specifications, folder / shard.name, None if shard.metadata is None else dict(shard.metadata))
    except SafetensorError as error:
        raise OSError(f"{shard.name}: {error}") from None
    # The library makes the file private to its owner. The folder's mode shows what the umask allows.
    os.chmod(folder / shard.name, folder.stat().st_mode & 0o666)


def _bytes_of(recipe: Recipe, read: Reader) -> Bytes:
    sources = [read(source) for source in recipe.sources]
    if recipe.span is not None:
        rows = sources[0].reshape(recipe.groups, recipe.sources[0].shape[0] // recipe.groups, -1)
        return np.ascontiguousarray(rows[:, slice(*recipe.span)])
    if len(sources) > 1:
        return np.hstack([source.reshape(recipe.groups, -1) for source in sources])
    # Linux writes at less than half the speed from mapped pages that have not been touched.
    sources[0][:: mmap.PAGESIZE].sum()
    return sources[0]


def _specification(recipe: Recipe, data: Bytes) -> TensorSpec:
    shape = list(recipe.shape)
    if recipe.dtype == "F4":  # The header counts values, and the writer pairs of them.
        shape[-1] //= 2
    return TensorSpec(dtype=DTYPES[recipe.dtype], shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes)


def serve() -> None:
    """Answer each job on stdin with a line on stdout. stdin ends with the parent, however that ends."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            job, failure = pickle.load(sys.stdin.buffer), None
            try:
                write_shard(*job)
            except Exception as error:
                failure = error
            print(f"\n{REPLY}{pickle.dumps(failure).hex()}", flush=True)
