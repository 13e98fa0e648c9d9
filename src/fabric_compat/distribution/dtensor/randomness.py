"""Give the ranks of one data shard the same random numbers, and check that they also get the same batch."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fabric_compat.comm.store import open_store, propose
from fabric_compat.distribution.dtensor.groups import MeshGroups
from fabric_compat.utils.rng import get_device_generators, get_state, get_states, set_states
from fabric_compat.utils.tensors import view_as_bytes
from fabric_compat.utils.tree import find_tensors

FIRST_CHECKS = 3
CHECK_EVERY = 50
_models = itertools.count()


def share_generators(groups: MeshGroups) -> None:
    """Give each rank the random state of the first in its data shard."""
    states = [get_states(get_device_generators(groups.device))]
    for axis in groups.model_axes:
        dist.broadcast_object_list(states, dist.get_global_rank(axis.group, 0), axis.group)
    set_states(get_device_generators(groups.device), states[0])


@contextmanager
def use_rank_zero_generators(device: torch.device) -> Iterator[None]:
    """Draw rank 0's random numbers in the block. A rank with another seed gets its own state back afterwards."""
    generators = get_device_generators(device)
    own = get_states(generators)
    first = [own]
    dist.broadcast_object_list(first, 0)
    set_states(generators, first[0])
    yield
    set_states(generators, {name: state for name, state in own.items() if state != first[0][name]})


class ConsistencyCheck:
    """Compares the inputs and random state of some forward passes among the ranks of a data shard, without waiting."""

    def __init__(self, groups: MeshGroups) -> None:
        self._store = open_store(f"mesh/{next(_models)}/{groups.data.index}")
        self._generator = get_device_generators(groups.device).get("cuda", torch.default_generator)
        self._passes = 0
        self._random_before: bytes | None = None
        # A pass whose inputs are still on their way from the GPU: its number, their summaries, and the copy's event.
        self._pending: tuple[int, list[_Summary], torch.cuda.Event | None] | None = None

    def before_forward(self, arguments: object) -> None:
        self._passes += 1
        self._random_before = None
        is_due = self._passes <= FIRST_CHECKS or self._passes % CHECK_EVERY == 0
        self._compare_inputs(waits=is_due)
        if is_due:
            self._random_before, tensors = get_state(self._generator), find_tensors(arguments)
            summaries, event = [_summarize(tensor) for tensor in tensors], None
            if any(tensor.is_cuda for tensor in tensors):
                (event := torch.cuda.Event()).record()  # type: ignore[no-untyped-call]
            self._pending = self._passes, summaries, event
            self._compare_inputs(waits=self._passes <= FIRST_CHECKS)

    def _compare_inputs(self, *, waits: bool) -> None:
        """Compare the pending inputs if they have arrived. Waiting for them in every check would stall the GPU."""
        if self._pending is None:
            return
        number, summaries, event = self._pending
        if event is not None and not event.query():  # type: ignore[no-untyped-call]
            if not waits:
                return
            event.synchronize()
        self._pending = None
        self._compare(
            "inputs",
            number,
            [_digest(summary) for summary in summaries],
            "Split the data with `setup_dataloaders` or `distribute_dataset`, not by `global_rank`, and call the "
            "model on all ranks.",
        )

    def after_forward(self) -> None:
        if self._random_before is not None and self._random_before != get_state(self._generator):
            self._compare(
                "random numbers",
                self._passes,
                zlib.crc32(self._random_before),
                "After `setup`, do not seed by `global_rank` or draw random numbers on some ranks only.",
            )

    def _compare(self, what: str, number: int, value: object, advice: str) -> None:
        own = f"{dist.get_rank()} {value}"
        first, _, theirs = propose(self._store, f"{what}/{number}", own).partition(" ")
        if number > 2 * CHECK_EVERY:
            self._store.delete_key(f"{what}/{number - 2 * CHECK_EVERY}")
        if theirs != str(value):
            raise RuntimeError(
                f"Ranks {first} and {dist.get_rank()} are in one data shard and compute the model together, but had "
                f"different {what} in its forward pass number {number}. {advice}"
            )


class _Summary(NamedTuple):
    shape: tuple[int, ...]
    values: Tensor
    are_moments: bool = False


def _summarize(tensor: Tensor) -> _Summary:
    """Begin to copy what is compared to the CPU. GPUs may round differently, so two moments stand for their floats."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.numel() == 0:
        return _Summary((), torch.zeros(1, device="cpu"))
    values, are_moments = tensor.detach(), tensor.is_floating_point() and not tensor.is_cpu
    if are_moments:
        sizes = values.float().abs()
        values = torch.stack([sizes.mean(), sizes.max()])
    return _Summary(tuple(tensor.shape), values.to("cpu", non_blocking=tensor.is_cuda), are_moments)


def _digest(summary: _Summary) -> tuple[object, ...]:
    if summary.are_moments:
        return summary.shape, "{:.2e} {:.2e}".format(*summary.values.tolist())
    return summary.shape, zlib.crc32(view_as_bytes(summary.values).numpy().data)
