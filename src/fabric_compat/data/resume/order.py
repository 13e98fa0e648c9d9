"""The order in which all ranks together read a dataset, so that an iteration can go on under another split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from fabric_compat.data.resume.samplers import find_generators, get_index_source, iterates_as, remove_batching
from fabric_compat.data.samplers import count_per_rank, is_sampler_wrapper
from fabric_compat.utils.rng import GLOBAL_GENERATORS, get_states, preserve_states, set_states
from fabric_compat.utils.types import StateDict


@dataclass(frozen=True)
class Order:
    """How to make the order of one iteration again, and how it is dealt out. The fields are keys in checkpoints."""

    # The class of the sampler that gives the indices, or `None` if they count up.
    sampler: str | None
    # The states of the generators, and that sampler's epoch, when it began.
    generators: StateDict
    epoch: int | None
    # The seed with which a distributed sampler shuffles those indices, if it does.
    seed: int | None
    # Rank `index` of `count` gets every `count`-th sample from `origin` on. The rest is padded, unless it is dropped.
    index: int
    count: int
    drops_rest: bool
    batch_size: int | None
    origin: int = 0

    def continue_under(self, split: Order, batches: int) -> Order:
        """Return this order after `batches` steps, dealt out as `split` is."""
        origin = self.origin + batches * (self.batch_size or 1) * self.count
        return replace(
            split, sampler=self.sampler, generators=self.generators, epoch=self.epoch, seed=self.seed, origin=origin
        )


def _is_distributed(sampler: object) -> bool:
    return is_sampler_wrapper(sampler) or iterates_as(sampler, DistributedSampler)


def _find_base(sampler: Any) -> object:
    """Return the sampler that gives the indices before they are dealt out, or `None` if they count up."""
    if iterates_as(sampler, DistributedSampler):
        return None
    base = sampler.dataset._sampler if is_sampler_wrapper(sampler) else sampler
    return None if iterates_as(base, SequentialSampler) else base


def describe_order(loader: DataLoader[object]) -> Order | None:
    """Return the order that the loader is about to draw, or `None` if its batches are not slices of one."""
    batches: Any = loader.batch_sampler
    if batches is not None and not iterates_as(batches, BatchSampler):
        return None
    sampler: Any = loader.sampler if batches is None else batches.sampler
    base, is_split = _find_base(sampler), _is_distributed(sampler)
    if base is not None and (not hasattr(base, "__len__") or hasattr(base, "num_replicas")):
        return None  # It may be endless, or it splits the data in a way of its own.
    return Order(
        sampler=None if base is None else type(base).__name__,
        generators={} if base is None else get_states({**GLOBAL_GENERATORS, **find_generators(base)}),
        epoch=epoch if isinstance(epoch := getattr(base, "epoch", None), int) else None,
        seed=int(sampler.seed + sampler.epoch) if is_split and sampler.shuffle else None,
        index=sampler.rank if is_split else 0,
        count=sampler.num_replicas if is_split else 1,
        drops_rest=is_split and sampler.drop_last,
        batch_size=None if batches is None else batches.batch_size,
    )


def _make_base(order: Order, loader: DataLoader[object]) -> Any:
    """Return the sampler that gave the order's indices, or `None` if this loader has none like it."""
    own = _find_base(remove_batching(get_index_source(loader)))
    if own is not None and type(own).__name__ == order.sampler:
        return own
    if order.sampler == "RandomSampler":  # `setup_dataloaders` has replaced it.
        return RandomSampler(
            cast("Sized", loader.dataset), generator=torch.Generator() if "generator" in order.generators else None
        )
    return range(len(cast("Sized", loader.dataset))) if order.sampler is None else None


def can_list_samples(order: Order, loader: DataLoader[object]) -> bool:
    return _make_base(order, loader) is not None


def list_samples(order: Order, loader: DataLoader[object]) -> Sequence[object]:
    """Return the indices of all ranks, in order. The global generators stay as they are."""
    base = _make_base(order, loader)
    if order.epoch is not None and hasattr(base, "epoch"):
        base.epoch = order.epoch
    with preserve_states(GLOBAL_GENERATORS):
        set_states({**GLOBAL_GENERATORS, **find_generators(base)}, order.generators)
        samples = base if isinstance(base, range) else list(base)
    if order.seed is None:
        return samples
    shuffled: DistributedSampler[object] = DistributedSampler(samples, 1, 0, seed=order.seed)  # type: ignore[arg-type]
    return [samples[at] for at in shuffled]  # type: ignore[call-overload]


def deal_out(samples: Sequence[object], order: Order, *, skipped: int, drop_last: bool) -> Iterator[object]:
    """Return one rank's batches of indices after the first `skipped`. The padding is that of `DistributedSampler`."""
    rest = len(samples) - order.origin
    length = count_per_rank(rest, order.count, drops_rest=order.drops_rest)
    steps = range(skipped * (order.batch_size or 1), length)
    own = (samples[(order.origin + step * order.count + order.index) % len(samples)] for step in steps)
    return own if order.batch_size is None else iter(BatchSampler(own, order.batch_size, drop_last))  # type: ignore[arg-type]
