"""One data shard's share of a loader or a dataset, for `distribute_dataset`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from fabric_compat.config.settings import read_global_seed
from fabric_compat.data.samplers import check_num_replicas


class DatasetShard(Subset[object]):
    """Every `count`-th sample, padded with repeats as `DistributedSampler` does so that all shards are equally long."""

    def __init__(self, dataset: Any, index: int, count: int) -> None:
        super().__init__(dataset, list(DistributedSampler(dataset, count, index, shuffle=False)))
        self.padded_samples = len(self) - len(range(index, len(dataset), count))
        self.any_padded = len(dataset) % count != 0


class IterableDatasetShard(IterableDataset[object]):
    """Every `count`-th item of a stream.

    Each shard reads the full stream, and the last items are repeated as padding.
    """

    def __init__(self, dataset: Dataset[object], index: int, count: int) -> None:
        self.dataset, self.index, self.count = dataset, index, count
        # How many items of the full stream this iteration has read. Metrics use it to find the padding.
        self.items_read = 0

    def __iter__(self) -> Iterator[object]:
        items, self.items_read = iter(self.dataset), 0
        while one_round := list(itertools.islice(items, self.count)):
            self.items_read += len(one_round)
            yield one_round[self.index % len(one_round)]


def shard_data(data: object, index: int, count: int) -> object:
    """Return shard `index` of `count` of a `DataLoader` or a dataset."""
    if count == 1 or isinstance(data, (DatasetShard, IterableDatasetShard)):
        return data
    if isinstance(data, DataLoader):
        return _shard_loader(data, index, count)
    if isinstance(data, IterableDataset):
        return IterableDatasetShard(data, index, count)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return DatasetShard(data, index, count)
    raise TypeError(
        f"`distribute_dataset` takes a torch DataLoader or Dataset, not {type(data).__name__}. "
        "Call it before `setup_dataloaders`, or use that alone."
    )


def _shard_loader(loader: DataLoader[object], index: int, count: int) -> DataLoader[object]:
    result, batches = copy.copy(loader), loader.batch_sampler
    if isinstance(loader.dataset, (IterableDataset, DatasetShard)):
        vars(result).update(dataset=shard_data(loader.dataset, index, count), _iterator=None)
        return result
    if not (batches is None or type(batches) is BatchSampler):
        raise TypeError(f"Cannot split a {type(batches).__name__}. Pass the loader to `setup_dataloaders` instead.")
    own_sampler = loader.sampler if batches is None else batches.sampler
    if isinstance(own_sampler, DistributedSampler):
        check_num_replicas(own_sampler, index, count)
        return loader
    sampler: DistributedSampler[int]
    if type(own_sampler) is SequentialSampler or (
        type(own_sampler) is RandomSampler and len(own_sampler) == len(own_sampler.data_source)
    ):
        seed = read_global_seed()
        sampler = DistributedSampler(loader.dataset, count, index, type(own_sampler) is RandomSampler, seed)
    else:
        sampler = DistributedSamplerWrapper(own_sampler, count, index, shuffle=False)
    batches = None if batches is None else BatchSampler(sampler, batches.batch_size, batches.drop_last)
    vars(result).update(sampler=sampler, batch_sampler=batches, _iterator=None)
    return result
