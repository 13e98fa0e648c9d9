"""The samples that a distributed sampler repeats are left out, with every kind of loader and after a resume."""

import warnings

import lightning_fabric
import pytest
import torch
import torchmetrics as tm
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
)

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution import DataParallel
from metric_zoo import Seen
from support.caller import Caller
from support.metric_ranks import (
    EVERYWHERE,
    assert_each_once,
    is_mesh,
    loader_of,
    on_ranks,
    part_of,
    refused,
)

LOADERS = (
    *("plain", "shuffled", "one by one", "unbatched", "workers", "own sampler", "own DistributedSampler"),
    *("wrapper of the other copy", "several padded batches", "plain batch sampler", "own batch sampler"),
    *("own batch sampler and workers", "dataset that batches", "distributed loader", "DatasetPart"),
    *("shuffled DatasetPart", "StreamPart"),
)


GUESSES = (
    *("flattened", "mean", "number", "two loaders", "after the loop", "kept batches", "opaque sampler"),
    *("copied sampler", "part of a part", "stream in workers"),
)


class Backwards(Sampler):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return reversed(range(self.count))


class Buckets(BatchSampler):
    """Sorts its samples, so that a repeat may be in any batch."""

    def __iter__(self):
        return iter(BatchSampler(sorted(self.sampler), self.batch_size, self.drop_last))


class WholeBatches(DistributedSampler):
    """Pads until each rank has a multiple of six."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.num_samples += -self.num_samples % 6
        self.total_size = self.num_samples * self.num_replicas


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def distributed(lite, data):
    return (lite.strategy.distribution if is_mesh(lite) else DataParallel()).distribute_dataset(data)


def padding_loaders(lite, count):
    data, (index, parts) = range(count), part_of(lite)
    shard = {"num_replicas": parts, "rank": index}
    wrapper = lightning_fabric.utilities.distributed.DistributedSamplerWrapper
    return {
        "plain": lambda: DataLoader(data, 3),
        "shuffled": lambda: DataLoader(data, 3, shuffle=True),
        "one by one": lambda: DataLoader(data, 1),
        "unbatched": lambda: DataLoader(torch.arange(count), None),
        "workers": lambda: DataLoader(data, 3, shuffle=True, num_workers=1, persistent_workers=True),
        "own sampler": lambda: DataLoader(data, 3, sampler=Backwards(count)),
        "own DistributedSampler": lambda: DataLoader(data, 3, sampler=DistributedSampler(data, **shard)),
        "wrapper of the other copy": lambda: DataLoader(data, 3, sampler=wrapper(Backwards(count), **shard)),
        "several padded batches": lambda: DataLoader(data, 2, sampler=WholeBatches(data, **shard)),
        "plain batch sampler": lambda: DataLoader(data, batch_sampler=BatchSampler(Backwards(count), 3, False)),
        "own batch sampler": lambda: DataLoader(data, batch_sampler=Buckets(data, 3, False)),
        "own batch sampler and workers": lambda: DataLoader(data, batch_sampler=Buckets(data, 3, False), num_workers=1),
        "dataset that batches": lambda: DataLoader(torch.arange(count), None, sampler=BatchSampler(data, 3, False)),
        "distributed loader": lambda: distributed(lite, DataLoader(data, 3, shuffle=True)),
        "DatasetPart": lambda: DataLoader(distributed(lite, data), 3),
        "shuffled DatasetPart": lambda: DataLoader(distributed(lite, data), 3, shuffle=True),
        "StreamPart": lambda: DataLoader(distributed(lite, Stream(count)), 3),
    }


@on_ranks("3", in_full=["2", "2x2"])
@pytest.mark.parametrize("kind", LOADERS)
def test_each_sample_once(lite, kind):
    for count in (7,) if "workers" in kind else (1, 2, 7, 12, 13, 17):
        loader, metric = (
            lite.setup_dataloaders(padding_loaders(lite, count)[kind]()),
            lite.setup_metrics(tm.CatMetric()),
        )
        for _ in range(2):
            gathered = []
            for batch in loader:
                metric.update(batch)
                gathered.append(lite.gather_for_metrics(batch))
            assert_each_once(metric.compute(), count)
            assert_each_once(torch.cat(gathered), count)
            metric.reset()


@on_ranks("2")
def test_old_releases(lite):
    """They shuffle what was not shuffled, or wrap every sampler."""
    for release in ("1.5", "1.6", "1.7", "1.8", "1.9"):

        class Old(Lite, release=release):
            def run(self):
                metric = self.setup_metrics(tm.CatMetric())
                for batch in loader_of(self, range(7), 2):
                    metric.update(batch)
                return metric.compute()

        assert_each_once(Old(accelerator="cpu", strategy="ddp", devices=lite.world_size).run(), 7)


@on_ranks("3", in_full=["2", "2x2"])
def test_dropped_last_batch(lite):
    parts = part_of(lite)[1]
    for count in range(parts * 2 + 1, parts * 6):
        kept = min(count, -(-count // parts) // 3 * 3 * parts)
        for data in (range(count), distributed(lite, range(count)), distributed(lite, Stream(count))):
            metric = lite.setup_metrics(tm.CatMetric())
            for batch in loader_of(lite, data, 3, drop_last=True):
                metric.update(batch)
            assert metric.compute().tolist() == list(range(kept))


@on_ranks(*EVERYWHERE)
def test_validation_inside_training(lite):
    train, val = lite.setup_metrics(tm.CatMetric(), tm.CatMetric())
    inner = loader_of(lite, range(5), 2)
    for batch in loader_of(lite, range(7), 2):
        val.reset()
        for val_batch in inner:
            val.update(val_batch)
        train.update(batch)
        assert_each_once(val.compute(), 5)
    assert_each_once(train.compute(), 7)


@on_ranks(*EVERYWHERE)
def test_many_metrics_after_validation(lite):
    metrics = lite.setup_metrics(*(tm.CatMetric() for _ in range(4)))
    inner = loader_of(lite, range(4 * part_of(lite)[1] - 1), 2)
    for batch in loader_of(lite, range(7), 2):
        assert len(list(inner)) == 2
        for metric in metrics:
            metric.update(batch)
    for metric in metrics:
        assert_each_once(metric.compute(), 7)


@on_ranks(*EVERYWHERE)
def test_the_model_still_sees_the_padding(lite):
    sizes = [len(batch) for batch in loader_of(lite, range(7), 2)]
    assert sum(sizes) == -(-7 // part_of(lite)[1])


@on_ranks("2", in_full=["3", "2x2"])
@pytest.mark.parametrize("kind", GUESSES)
def test_padding_that_cannot_be_found_is_refused_on_every_rank(lite, kind):
    data = torch.arange(21.0).view(7, 3)
    halves, (index, count) = loader_of(lite, data, 2), part_of(lite)

    def in_the_loop(change, loader=None):
        return lambda use: [use(change(batch)) for batch in loader or loader_of(lite, data)]

    def after_the_loop(use):
        use(torch.cat([batch * 2 for batch in halves]))

    class Opaque(DistributedSampler):
        def __iter__(self):
            return iter(sorted(super().__iter__()))

    class Copied(Backwards):
        """As a program's copy of `DistributedSampler` looks."""

        def __init__(self):
            super().__init__(-(-len(data) // count))
            self.dataset, self.num_replicas, self.total_size = data, count, count * len(self)

    copied = lite.setup_dataloaders(DataLoader(data, sampler=Copied()), use_distributed_sampler=False)
    program = {
        "copied sampler": in_the_loop(abs, copied),
        "flattened": in_the_loop(torch.flatten),
        "mean": in_the_loop(torch.mean),
        "number": in_the_loop(lambda batch: batch.sum().item()),
        "two loaders": lambda use: [use(a) for a, _ in zip(loader_of(lite, data), loader_of(lite, data), strict=True)],
        "after the loop": after_the_loop,
        "kept batches": lambda use: [use(batch) for batch in list(halves)],
        "opaque sampler": in_the_loop(abs, loader_of(lite, data, sampler=Opaque(data, count, index))),
        "part of a part": in_the_loop(abs, loader_of(lite, Subset(distributed(lite, data), [0, 1]))),
        "stream in workers": lambda use: [use(x) for x in loader_of(lite, distributed(lite, Stream(7)), num_workers=1)],
    }[kind]
    metric = lite.setup_metrics(tm.SumMetric())
    with refused("SumMetric cannot leave out the samples", "`gather_for_metrics`"):
        program(metric.update)
    with refused("an update was refused"):
        metric.compute()
    with refused("`gather_for_metrics`", "padding"):
        program(lite.gather_for_metrics)
    metric.reset(), metric.update(1)
    assert metric.compute() == count


@on_ranks(*EVERYWHERE)
def test_anything_goes_without_padding(lite):
    metric, data = lite.setup_metrics(tm.SumMetric()), torch.ones(12, 3)
    for first, second in zip(loader_of(lite, data), loader_of(lite, data), strict=True):
        metric.update(first.flatten()), metric.update(second.sum())
    assert metric.compute() == 72


@on_ranks("2", in_full=["3", "2x2"])
@pytest.mark.parametrize("kind", ["shuffled", "own batch sampler", "shuffled DatasetPart", "StreamPart"])
def test_resuming_in_the_middle_of_an_iteration(lite, kind):
    """From after each step of a pass, into new objects and into the running ones."""

    def started():
        loader = lite.setup_dataloaders(padding_loaders(lite, 13)[kind]())
        metrics = lite.setup_metrics(tm.MetricCollection([tm.CatMetric(), tm.MeanMetric(), Seen()]))
        return Checkpoint(f"resumed/{kind}", {"loader": loader}, max_to_keep=None), loader, metrics

    checkpoints, loader, metrics = first = started()
    paths = []
    for batch in loader:
        metrics.update(batch)
        paths.append(checkpoints.save({"metrics": metrics}))
    expected = metrics.compute()
    assert_each_once(expected["CatMetric"], 13)
    assert len(paths) > 1
    for path in paths:
        for checkpoints, loader, metrics in (started(), first):
            checkpoints.restore({"metrics": metrics}, path)
            for batch in loader:
                metrics.update(batch)
            assert_close(metrics.compute(), expected)


@on_ranks("2", in_full=["3", "2x2"])
def test_rewound_in_the_loop(lite):
    loader, metric = loader_of(lite, range(13), 2), lite.setup_metrics(tm.CatMetric())
    checkpoints = Checkpoint("rewound", {"loader": loader})
    for step, batch in enumerate(loader):
        metric.update(batch)
        if step == 0:
            checkpoints.save({"metric": metric})
        if step == 2:
            checkpoints.restore({"metric": metric})
    assert metric.compute().tolist() == list(range(13))


def average_a_mean_loss(lite):
    metric = lite.setup_metrics(tm.MeanMetric())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in lite.setup_dataloaders(DataLoader(range(11), 2)):
            metric.update(batch.float().mean())
            break
    return [str(warning.message) for warning in caught]


def test_a_mean_that_the_last_batch_will_refuse_gets_a_warning_at_the_first(ranks):
    first, second = ranks(2).run(run_with_ddp, average_a_mean_loss)
    assert (["one value for the whole batch" in message for message in first], second) == ([True], [])


def run_with_ddp(function):
    return Caller("cpu", "ddp", 2).run(function)
