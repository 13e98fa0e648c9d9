"""Decide which samples each rank gets and in what order. The releases differ most on this point."""

from __future__ import annotations

from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from fabric_compat.config.releases import Release
from fabric_compat.config.settings import read_global_seed


class OldSamplerWrapper(DistributedSamplerWrapper):
    """Fabric's sampler wrapper as it was until 1.9, when `set_epoch` did not reach the sampler inside."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


def is_sampler_wrapper(sampler: object) -> bool:
    """Return whether the sampler iterates as the `DistributedSamplerWrapper` of either copy of Fabric does."""
    iterate = getattr(type(sampler), "__iter__", None)
    name = f"{getattr(iterate, '__module__', '')}.{getattr(iterate, '__qualname__', '')}"
    return name.endswith("fabric.utilities.distributed.DistributedSamplerWrapper.__iter__")


def has_own_plain_batch_sampler(loader: DataLoader[object]) -> bool:
    return type(loader.batch_sampler) is BatchSampler and loader.batch_size is None


def find_sampler_to_shard(loader: DataLoader[object], release: Release) -> Any:
    if has_own_plain_batch_sampler(loader) and not release.drops_plain_batch_sampler:
        return loader.batch_sampler.sampler  # type: ignore[union-attr]
    return loader.sampler


def build_distributed_sampler(
    loader: DataLoader[object], release: Release, **kwargs: Any
) -> DistributedSampler[object]:
    sampler = find_sampler_to_shard(loader, release)
    is_stock = isinstance(sampler, (RandomSampler, SequentialSampler))
    kwargs.setdefault("shuffle", release.shuffles_unshuffled_loaders or isinstance(sampler, RandomSampler))
    kwargs.setdefault("seed", read_global_seed())
    if is_stock and release.splits_sampler_output != "always":
        return DistributedSampler(loader.dataset, **kwargs)
    if release.splits_sampler_output == "never":
        raise ValueError(
            f"Lightning {release.name} could not split a {type(sampler).__name__} over processes. "
            "Pass `replace_sampler=False` to `setup_dataloaders` and split it yourself."
        )
    reaches_inside = release.set_epoch == "overwritten throughout"
    return (DistributedSamplerWrapper if reaches_inside else OldSamplerWrapper)(sampler, **kwargs)


class EpochWatch:
    """A replacement for a sampler's `set_epoch` that records whether the program calls it."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.called = getattr(sampler, "epoch", 0) not in (0, None)

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.called = True
        return type(self.sampler).set_epoch(self.sampler, *args, **kwargs)


def find_epoch_samplers(loader: object, release: Release) -> list[object]:
    """Return the samplers whose epoch this release sets to the number of finished iterations."""
    candidates = [] if release.set_epoch == "manual" else [getattr(loader, "sampler", None)]
    if release.set_epoch in ("until called", "overwritten throughout"):
        candidates.append(getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    samplers = list(
        {id(candidate): candidate for candidate in candidates if hasattr(type(candidate), "set_epoch")}.values()
    )
    if release.set_epoch != "until called":
        return samplers
    watchable = [sampler for sampler in samplers if hasattr(sampler, "__dict__")]
    for sampler in watchable:
        vars(sampler).setdefault("set_epoch", EpochWatch(sampler))
    return watchable


def advance_epoch(sampler: Any, number: int) -> None:
    if not isinstance(sampler.set_epoch, EpochWatch):
        sampler.set_epoch(number)
    elif not sampler.set_epoch.called:
        type(sampler).set_epoch(sampler, number)


def count_per_rank(samples: int, ranks: int, *, drops_rest: bool) -> int:
    """Return how many samples a `DistributedSampler` gives each rank, with the padding."""
    return samples // ranks if drops_rest else -(-samples // ranks)


def check_num_replicas(sampler: DistributedSampler[object], index: int, count: int) -> None:
    if sampler.num_replicas not in (1, count):
        raise ValueError(
            f"The loader's {type(sampler).__name__} splits the data {sampler.num_replicas} ways, but the mesh has "
            f"{count} data shard(s), and ranks in one shard need the same batch. Leave the sampler to "
            f"`setup_dataloaders`, or give it num_replicas={count} and, on this process, rank={index}."
        )
