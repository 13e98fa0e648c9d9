"""Notice that several data shards read the same samples from an iterable dataset. No rank waits for another."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.comm.data_axis import get_data_axis
from fabric_compat.comm.store import has_server_ended, propose, try_to_open_store
from fabric_compat.diagnostics.warning import warn_user
from fabric_compat.utils.tensors import view_as_bytes
from fabric_compat.utils.tree import leaves


def warn_of_repeated_batches(loader: Iterable[object]) -> Iterator[object]:
    """Yield the loader's batches, and warn if another data shard has begun with the same one."""
    batches = iter(loader)
    for first in batches:
        if (other := _find_shard_with(first)) is not None:
            warn_user(
                f"Data shards {other} and {get_data_axis().index} got the same first batch from an IterableDataset, so "
                "they probably repeat each other's work. Pass `split_iterable=True` to `setup_dataloaders`, or split "
                "the dataset by `data_rank`. If you want this, pass `use_distributed_sampler=False`."
            )
        yield first
        break
    yield from batches


def _find_shard_with(batch: object) -> int | None:
    parts = [part for leaf in leaves(batch) if (part := _to_bytes(leaf))]
    if (axis := get_data_axis()).size == 1 or not parts:
        return None
    with suppress(dist.DistError):
        if (store := try_to_open_store("first batches")) is not None and not has_server_ended(store):
            first = int(propose(store, hashlib.sha256(b"".join(parts)).hexdigest(), str(axis.index)))
            return None if first == axis.index else first
    return None


def _to_bytes(value: object) -> bytes | None:
    if isinstance(value, Tensor) and value.layout is torch.strided and not (value.is_nested or value.is_meta):
        return view_as_bytes(value.detach().cpu()).numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value).encode() if isinstance(value, (str, bytes, int, float)) else None
