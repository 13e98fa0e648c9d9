"""The wrapper that `setup_dataloaders` returns, and the rebuilding of the loader inside it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from fabric_compat.bridges.lightning.seeding import seed_workers_if_asked
from fabric_compat.config.releases import Release
from fabric_compat.data.iterations import LoaderIteration, next_tick, track_iteration
from fabric_compat.data.moving import make_object_mover, make_tensor_mover, map_plain
from fabric_compat.data.padding import find_padding
from fabric_compat.data.prefetch import prefetch_batches
from fabric_compat.data.repeats import warn_of_repeated_batches
from fabric_compat.data.samplers import advance_epoch, has_own_plain_batch_sampler
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.internals.fabric_data import _update_dataloader
from fabric_compat.internals.fabric_wrappers import _FabricDataLoader


class _LiteDataLoader(_FabricDataLoader):
    """A loader that moves each batch to the device, and has the attributes of the loader inside it."""

    _lite_prefetches = False
    # Whether the next batch is compared with those of the other data shards.
    _lite_looks_for_repeats = False

    def __init__(
        self,
        dataloader: DataLoader[object],
        device: torch.device | None = None,
        epoch_samplers: Sequence[object] = (),
        *,
        prefetch: bool = False,
    ) -> None:
        super().__init__(dataloader, device)
        self._epoch_samplers, self._lite_prefetches = epoch_samplers, prefetch

    def __iter__(self) -> Iterator[object]:
        # Record the time now: `zip` creates all its iterators before the first batch, unlike nested loops.
        return self._yield_batches(next_tick())

    def _yield_batches(self, created: int) -> Iterator[object]:
        for sampler in self._epoch_samplers:
            advance_epoch(sampler, self._num_iter_calls)
        self._num_iter_calls += 1
        loader, device = self._dataloader, self._device
        current = LoaderIteration(loader, find_padding(loader), created)
        with track_iteration(self, current):
            batches: Iterable[object] = loader
            if self._lite_looks_for_repeats:
                batches, self._lite_looks_for_repeats = warn_of_repeated_batches(loader), False
            if device is None:
                yield from map(current.record_batch, batches)
            elif self._lite_prefetches:
                yield from map(current.record_batch, prefetch_batches(iter(batches), device))
            else:
                on_tensor, on_other = make_tensor_mover(device), make_object_mover(device)
                for batch in batches:
                    yield current.record_batch(map_plain(on_tensor, on_other, batch))


def prepare_loader(loader: DataLoader[object], sampler: object, release: Release, rank: int) -> DataLoader[object]:
    """Return the loader to iterate. `sampler` is the distributed one, or `None` to keep the loader's own."""
    if sampler is not None:
        loader = _rebuild_with_sampler(loader, sampler, release)
    elif release.rebuilds_every_loader:
        loader = _copy_loader(loader, release)
    seed_workers_if_asked(loader, release, rank)
    return loader


def _copy_loader(loader: DataLoader[object], release: Release) -> DataLoader[object]:
    if isinstance(loader.dataset, IterableDataset):
        return copy.copy(loader)
    if has_own_plain_batch_sampler(loader) and not release.drops_plain_batch_sampler:
        _warn_of_kept_batches()
        return copy.copy(loader)
    try:
        return _rebuild_with_sampler(loader, loader.sampler, release)
    except Exception:  # Lightning cannot call every subclass's constructor again, and here nothing has to change.
        return copy.copy(loader)


def _rebuild_with_sampler(loader: DataLoader[object], sampler: Any, release: Release) -> DataLoader[object]:
    batches: Any = loader.batch_sampler
    is_plain = has_own_plain_batch_sampler(loader)
    if is_plain and not release.drops_plain_batch_sampler:
        if release.rebuilds_every_loader:
            _warn_of_kept_batches()
        result = copy.copy(loader)
        vars(result).update(sampler=sampler, batch_sampler=BatchSampler(sampler, batches.batch_size, batches.drop_last))
        return result
    result = _update_dataloader(loader, sampler)
    inner = getattr(batches, "sampler", loader.sampler)
    if is_plain:
        warn(Note("FC304", "batch_sampler=BatchSampler(...)", "`DataLoader(sampler=..., batch_size=...)`"))
    elif inner is not loader.sampler and type(inner) is not SequentialSampler:
        old = f"{type(inner).__name__} inside {type(batches).__name__}"
        warn(Note("FC304", old, '`release="2"`, and on several processes `use_distributed_sampler=False`'))
    return result


def _warn_of_kept_batches() -> None:
    warn(Note("FC406", "batch_sampler=BatchSampler(...)", "`DataLoader(sampler=..., batch_size=...)`"))
