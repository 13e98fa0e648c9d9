"""Agree across ranks through the process group's key-value store.

Unlike a collective, a store operation may run in a background thread beside training, and does not wait for any other
rank. `coordinator` and `rank_monitor` build their waits on it.
"""

from __future__ import annotations

import torch.distributed as dist

from fabric_compat.internals.torch_distributed import _get_default_store


def open_store(name: str) -> dist.Store:
    """Return a view of the default process group's store, whose keys cannot clash with those of another `name`."""
    return dist.PrefixStore(f"fabric-compat/{name}", _get_default_store())


def propose(store: dist.Store, key: str, value: str) -> str:
    """Store `value` under `key` unless another rank was first, and return the value of the first rank."""
    return store.compare_set(key, "", value).decode()
