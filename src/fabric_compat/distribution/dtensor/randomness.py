"""The ranks of one data shard compute one thing together, so they need the same batch and the same random numbers."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.distribution.dtensor.groups import MeshGroups
from fabric_compat.internals.torch_distributed import _get_default_store
from fabric_compat.utils.rng import GLOBAL_GENERATORS, get_state, get_states, set_states
from fabric_compat.utils.tree import find_tensors

FIRST_CHECKS = 3
CHECK_EVERY = 50
_models = itertools.count()


def generators_of(device: torch.device) -> dict[str, Any]:
    if device.type != "cuda":
        return GLOBAL_GENERATORS
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return {**GLOBAL_GENERATORS, "cuda": torch.cuda.default_generators[device.index]}


def share_generators(grid: MeshGroups) -> None:
    """Give each rank the random state of the first in its data shard."""
    states = [get_states(generators_of(grid.device))]
    for axis in grid.model_axes:
        dist.broadcast_object_list(states, dist.get_global_rank(axis.group, 0), axis.group)
    set_states(generators_of(grid.device), states[0])


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    before = get_states(generators_of(device))
    try:
        yield
    finally:
        set_states(generators_of(device), before)


@contextmanager
def drawing_as_rank_zero(device: torch.device) -> Iterator[None]:
    """A rank that was seeded differently gets its own state back afterwards."""
    generators = generators_of(device)
    own = get_states(generators)
    first = [own]
    dist.broadcast_object_list(first, 0)
    set_states(generators, first[0])
    yield
    set_states(generators, {name: state for name, state in own.items() if state != first[0][name]})


class ConsistencyCheck:
    """Compares some forward passes among the ranks of a data shard. It goes through the store, and waits for nobody."""

    def __init__(self, grid: MeshGroups) -> None:
        self._store = dist.PrefixStore(f"fabric-compat/mesh/{next(_models)}/{grid.data.index}", _get_default_store())
        self._generator = generators_of(grid.device).get("cuda", torch.default_generator)
        self._passes = 0
        self._random_before: bytes | None = None

    def before_forward(self, arguments: Any) -> None:
        self._passes += 1
        self._random_before = None
        if self._passes <= FIRST_CHECKS or self._passes % CHECK_EVERY == 0:
            self._random_before = get_state(self._generator)
            self._compare(
                "inputs",
                [_digest(tensor) for tensor in find_tensors(arguments)],
                "Split the data with `setup_dataloaders` or `distribute_dataset`, not by `global_rank`, and call the "
                "model on all ranks.",
            )

    def after_forward(self) -> None:
        if self._random_before is not None and self._random_before != get_state(self._generator):
            self._compare(
                "random numbers",
                zlib.crc32(self._random_before),
                "After `setup`, do not seed by `global_rank` or draw random numbers on some ranks only.",
            )

    def _compare(self, what: str, value: object, advice: str) -> None:
        own = f"{dist.get_rank()} {value}"
        first, _, theirs = self._store.compare_set(f"{what}/{self._passes}", "", own).decode().partition(" ")
        if self._passes > 2 * CHECK_EVERY:
            self._store.delete_key(f"{what}/{self._passes - 2 * CHECK_EVERY}")
        if theirs != str(value):
            raise RuntimeError(
                f"Ranks {first} and {dist.get_rank()} are in one data shard and compute the model together, but had "
                f"different {what} in its forward pass number {self._passes}. {advice}"
            )


def _digest(tensor: Tensor) -> tuple[object, ...]:
    """A GPU may round differently on each rank, so its floats count by their shape and two coarse moments."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.numel() == 0:
        return ()
    if tensor.is_floating_point() and tensor.device.type != "cpu":
        values = tensor.detach().float()
        return tuple(tensor.shape), f"{values.abs().mean():.2e} {values.abs().max():.2e}"
    flat = tensor.detach().cpu().resolve_conj().contiguous().as_strided([tensor.numel()], [1])
    return tuple(tensor.shape), zlib.crc32(flat.view(torch.uint8).numpy().data)
