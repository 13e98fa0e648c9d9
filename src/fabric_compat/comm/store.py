"""Agree across ranks through the process group's key-value store.

Unlike a collective, a store operation may run in a background thread beside training, and does not wait for any other
rank or for the GPU. `coordinator` and `rank_monitor` build their waits on it.
"""

from __future__ import annotations

import socket
import threading
from weakref import WeakKeyDictionary

import torch.distributed as dist

from fabric_compat.comm.attempt import Attempt, is_store_kept_between_attempts
from fabric_compat.comm.waiting import read_timeout, wait_until
from fabric_compat.internals.torch_distributed import _get_default_store

_attempts: WeakKeyDictionary[dist.ProcessGroup, Attempt] = WeakKeyDictionary()
_attempts_lock = threading.Lock()
_is_store_fresh = False


def mark_store_as_fresh() -> None:
    """Record that the process group is being created on a store without the keys of earlier attempts."""
    global _is_store_fresh
    _is_store_fresh = True


def try_to_open_store(name: str) -> dist.Store | None:
    """Do what `open_store` does, but return `None` instead of waiting."""
    store, world = _get_default_store(), dist.group.WORLD
    if _is_store_fresh or world is None or not is_store_kept_between_attempts():
        return dist.PrefixStore(f"fabric-compat/{name}", store)
    with _attempts_lock:
        if world not in _attempts:
            _attempts[world] = Attempt(store, world.rank(), world.size())
        attempt = _attempts[world]
        return dist.PrefixStore(f"fabric-compat/{attempt.name}/{name}", store) if attempt.advance() else None


def open_store(name: str) -> dist.Store:
    """Return a view of the default process group's store, whose keys cannot clash with those of another `name`.

    If the program has created its own process group under torchrun, the first call waits for the other ranks.
    """
    wait_until(
        lambda: try_to_open_store(name) is not None, lambda waited: "timeout" if waited > read_timeout() else None
    )
    if (store := try_to_open_store(name)) is None:
        raise RuntimeError(f"Rank {dist.get_rank()} waited in vain for the other ranks. Make this call on every rank.")
    return store


def propose(store: dist.Store, key: str, value: str) -> str:
    """Store `value` under `key` unless another rank was first, and return the value of the first rank."""
    return store.compare_set(key, "", value).decode()


def has_server_ended(store: dist.Store) -> bool:
    """Return whether the process that hosted the store is gone. torch prints a C++ stack if the store is then used."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return False
    try:
        socket.create_connection((store.host, store.port), timeout=2).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)  # Any other error may pass.
    return False
