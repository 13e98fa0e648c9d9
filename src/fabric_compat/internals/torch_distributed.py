"""Private names of `torch.distributed`."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from fabric_compat.internals.missing import explain_missing_name
from fabric_compat.utils.types import Json

with explain_missing_name("torch", needed_for="Distributed training"):
    from torch.distributed.distributed_c10d import _get_default_store

__all__ = ["_get_default_store"]

RendezvousHandler = Callable[..., Iterator[tuple[dist.Store, int, int]]]
_DUMP_FUNCTIONS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}


def list_group_ranks() -> dict[str, tuple[int, ...]]:
    """Return the global ranks of each process group that this rank belongs to, by the group's name."""
    groups = list(distributed_c10d._world.pg_group_ranks.items())  # A group of other ranks is there as a number.
    return {group.group_name: tuple(ranks) for group, ranks in groups if isinstance(group, dist.ProcessGroup)}


def get_group_timeout() -> timedelta | None:
    """Return the timeout of the default process group, or `None` if its backend does not tell."""
    group = distributed_c10d._get_default_group()
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):
            timeout: timedelta = group._get_backend(device).options._timeout
            return timeout
    return None


def dump_flight_recorder(backend: str, *, with_entries: bool) -> Json:
    """Return torch's record of this rank's latest collectives, or nothing if this torch keeps none for `backend`.

    Without the entries, the dump only has a few counters for each group and takes no time.
    """
    dump = getattr(torch._C._distributed_c10d, _DUMP_FUNCTIONS[backend], None)
    return {} if dump is None else pickle.loads(dump(with_entries, False, False))


def get_rendezvous_handlers() -> MutableMapping[str, RendezvousHandler]:
    """Return the functions that create the store for `init_process_group`, by the scheme of its `init_method`."""
    handlers: MutableMapping[str, RendezvousHandler] = import_module(
        "torch.distributed.rendezvous"
    )._rendezvous_handlers
    return handlers
