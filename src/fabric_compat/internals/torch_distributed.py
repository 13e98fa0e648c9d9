"""Private names of `torch.distributed`."""

from __future__ import annotations

from typing import Any

from torch.distributed import distributed_c10d

from fabric_compat.internals.missing import explain_missing_name

with explain_missing_name("torch", needed_for="Distributed training"):
    from torch.distributed.distributed_c10d import _get_default_store

__all__ = ["_get_default_store"]


def count_collectives() -> int:
    """Return how many collectives this rank has begun in the process groups that span all ranks."""
    world = distributed_c10d._world
    try:
        sizes = {group: len(ranks) for group, ranks in list(world.pg_group_ranks.items())}
        groups: list[Any] = [group for group, size in sizes.items() if size == max(sizes.values())]
        return sum(group._get_sequence_number_for_group() for group in groups)
    except RuntimeError:  # A backend that does not count.
        return 0
