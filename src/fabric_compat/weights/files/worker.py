"""Write one shard. A worker reads all that it needs by itself, so it never waits for another."""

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
from fabric_compat.weights.planning.plan import OutputTensor, Shard

# Sets a reply apart from whatever a site's start-up hooks print.
REPLY = "fabric-compat reply "


def write_shard(shard: Shard, folder: Path) -> None:
    read = Reader()
    # The specifications hold bare addresses, so this has to outlive the write.
    data = [_read_bytes(output, read) for output in shard.outputs]
    specifications = {source.key: _make_spec(source, held) for source, held in zip(shard.outputs, data, strict=True)}
    try:
        serialize_file(specifications, folder / shard.name, None if shard.metadata is None else dict(shard.metadata))
    except SafetensorError as error:
        raise OSError(f"{shard.name}: {error}") from None
    # The library makes the file private to its owner. The folder's mode shows what the umask allows.
    os.chmod(folder / shard.name, folder.stat().st_mode & 0o666)


def _read_bytes(output: OutputTensor, read: Reader) -> Bytes:
    sources = [read(source) for source in output.sources]
    if output.span is not None:
        rows = sources[0].reshape(output.groups, output.sources[0].shape[0] // output.groups, -1)
        return np.ascontiguousarray(rows[:, slice(*output.span)])
    if len(sources) > 1:
        return np.hstack([source.reshape(output.groups, -1) for source in sources])
    # Linux writes at less than half the speed from mapped pages that have not been touched.
    sources[0][:: mmap.PAGESIZE].sum()
    return sources[0]


def _make_spec(output: OutputTensor, data: Bytes) -> TensorSpec:
    shape = list(output.shape)
    if output.dtype == "F4":  # The header counts values, and the writer pairs of them.
        shape[-1] //= 2
    return TensorSpec(dtype=DTYPES[output.dtype], shape=shape, data_ptr=data.ctypes.data, data_len=data.nbytes)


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
