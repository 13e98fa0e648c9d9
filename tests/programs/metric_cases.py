"""`metric_cases.py RANKS CASE...` runs each case, `function:argument:...`, in one set of processes.

RANKS is a number, or `2x2` for a mesh. A case that returns has passed.
"""

import dataclasses
import itertools
import json
import pickle
import random
import sys
import traceback
import warnings
from contextlib import contextmanager
from unittest import mock

import lightning_fabric
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from metric_zoo import CORE, ZOO, Seen, samples
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    default_collate,
)

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel
from fabric_compat.metrics import Metric

IS_MESH = sys.argv[1] == "2x2"


def part_of(lite):
    """This rank's part of the data, and how many there are."""
    return (lite.global_rank // 2, 2) if IS_MESH else (lite.global_rank, lite.world_size)


def loader_of(lite, data, batch_size=4, **options):
    return lite.setup_dataloaders(DataLoader(data, batch_size, **options))


def one_process(name, data):
    """Plain torchmetrics, kept from the other ranks. It sees all samples in one batch."""
    make, columns = ZOO[name]
    with mock.patch("torch.distributed.is_initialized", lambda: False):
        metric, batch = make(), default_collate(data)
        metric.update(*(batch[each] for each in columns))
        return metric.compute()


def assert_same(actual, expected, name=""):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True, msg=lambda text: f"{name}: {text}")


def assert_each_once(ids, count):
    assert sorted(ids.reshape(-1).tolist()) == list(range(count))


def refused(*words, kind=RuntimeError):
    return pytest.raises(kind, match=".*".join(words))


@contextmanager
def collectives():
    """Yields a list that has their number afterwards."""
    found, before = [], dist.group.WORLD._get_sequence_number_for_group()
    yield found
    found.append(dist.group.WORLD._get_sequence_number_for_group() - before)


# The value of one process


def over_a_loader(lite, name, count, call="update"):
    data, (make, columns) = samples(int(count)), ZOO[name]
    metric = lite.setup_metrics(make())
    loader = loader_of(lite, data)
    for _ in range(2):
        metric.reset()
        for batch in loader:
            getattr(metric, call)(*(batch[each] for each in columns))
        assert_same(metric.compute(), one_process(name, data))


def with_an_empty_rank(lite, name):
    data, (make, columns), (index, count) = samples(24), ZOO[name], part_of(lite)
    metric = lite.setup_metrics(make())
    if index:
        own = default_collate(data[(index - 1) * 24 // (count - 1) : index * 24 // (count - 1)])
        metric.update(*(own[each] for each in columns))
    assert_same(metric.compute(), one_process(name, data))


def random_splits(lite):
    (index, count), empty_ranks = part_of(lite), 0
    for seed in range(25):
        draw = random.Random(seed)
        data = samples(draw.randint(1, 30), seed)
        takers = draw.sample(range(count), draw.randint(1, count))
        cuts = sorted({0, len(data), *draw.choices(range(len(data)), k=draw.randint(0, 6))})
        batches = [(draw.choice(takers), data[start:end]) for start, end in itertools.pairwise(cuts)]
        empty_ranks += count - len({taker for taker, _ in batches})
        for name, (make, columns) in CORE.items():
            metric = lite.setup_metrics(make())
            for batch in (default_collate(batch) for taker, batch in batches if taker == index):
                (metric if seed % 2 else metric.update)(*(batch[each] for each in columns))
            value = metric.compute()
            assert_same(value.sort()[0] if name == "Seen" else value, one_process(name, data), f"{name}, seed {seed}")
    assert empty_ranks > 5


def tracked_over_epochs(lite):
    data = samples(7)
    tracker = lite.setup_metrics(tm.MetricTracker(tm.MeanSquaredError(), maximize=False))
    tasks = lite.setup_metrics(tm.MultitaskWrapper({"a": tm.MeanSquaredError(), "b": tm.AUROC("binary")}))
    for _ in range(2):
        tracker.increment()
        for batch in loader_of(lite, data):
            tracker.update(batch["p"], batch["q"])
            tasks.update({"a": batch["p"], "b": batch["p"]}, {"a": batch["q"], "b": batch["bit"]})
    error = one_process("MeanSquaredError", data)
    assert_same(tracker.compute_all(), error.repeat(2))
    assert_same(tasks.compute(), {"a": error, "b": one_process("AUROC", data)})


def wrong_in_torchmetrics(lite):
    """When its own sync is right on three ranks, the refusal can go."""
    index, count = part_of(lite)
    rows = torch.arange(1.0, 1 + 6 * count).view(count, 2, 3)
    stock, alone = (tm.NormalizedRootMeanSquaredError("mean", 3, sync_on_compute=each) for each in (True, False))
    alone.update(rows.flatten(0, 1) + 1, rows.flatten(0, 1))
    if count == 2:
        lite.setup_metrics(stock).update(rows[index] + 1, rows[index])
        assert_same(stock.compute(), alone.compute())
        return
    with refused("more than two processes", "`gather_for_metrics`", kind=ValueError):
        lite.setup_metrics(tm.MetricCollection([stock]))
    rows[1] *= 9
    alone.reset(), alone.update(rows.flatten(0, 1) + 1, rows.flatten(0, 1))
    stock.update(rows[index] + 1, rows[index])
    assert not torch.allclose(stock.compute(), alone.compute(), rtol=0.01)


def copies_stay_set_up(lite):
    first = lite.setup_metrics(tm.MetricCollection([tm.SumMetric()]))
    first.add_metrics(tm.CatMetric())
    for metrics in (first.clone(), pickle.loads(pickle.dumps(first)), first):
        for batch in loader_of(lite, range(7)):
            metrics.update(batch)
        assert_same(metrics.compute(), {"SumMetric": torch.tensor(21.0), "CatMetric": torch.arange(7.0)})


def synced_on_each_step(lite):
    metric, values = lite.setup_metrics(tm.SumMetric(dist_sync_on_step=True)), []
    count = part_of(lite)[1]
    for batch in loader_of(lite, range(1, 8), 1):
        values.append(metric(batch).item())
    assert values == [sum(range(1, 8)[start : start + count]) for start in range(0, 7, count)]
    assert metric.compute() == 28
    metric.update(1)
    assert metric.compute() == 28 + count


def gradient_of_a_synced_step(lite):
    (index, count), weight = part_of(lite), torch.ones(1, requires_grad=True)
    lite.setup_metrics(tm.MeanSquaredError(dist_sync_on_step=True))(weight, torch.tensor([index + 2.0])).backward()
    assert_same(weight.grad, torch.tensor([-2 * (index + 1) / count]))


# Lightning's old class


class States(Metric):
    """Has the states that it is given, and computes them."""

    def __init__(self, options=None, **states):
        super().__init__(**options or {})
        for name, (default, reduction) in states.items():
            self.add_state(name, default, reduction)

    def update(self, **values):
        for name, value in values.items():
            old = getattr(self, name)
            setattr(self, name, [*old, value] if isinstance(old, list) else value)

    def compute(self):
        return {name: getattr(self, name) for name in self._defaults}


def reductions_without_add_state(lite):
    metric, count = States(), part_of(lite)[1]
    metric._reductions = {"total": torch.sum, "rows": torch.cat}
    metric.total, metric.rows = torch.tensor(1), [torch.tensor([1])]
    metric._sync_dist()
    assert_close(metric.total, torch.tensor(count))
    assert_close(metric.rows, torch.tensor([1] * count))


def every_reduction(lite):
    (index, count), zero = part_of(lite), torch.zeros(2)
    reductions = {name: name for name in ("sum", "mean", "min", "max", "cat")}
    reductions |= {"none": None, "own": lambda stacked: stacked.prod(0)}
    metric = States(**{name: (zero, each) for name, each in reductions.items()})
    rows = torch.tensor([[each + 1.0, -each - 2.0] for each in range(count)])
    metric.update(**dict.fromkeys(reductions, rows[index]))
    expected = {"sum": rows.sum(0), "mean": rows.mean(0), "min": rows.amin(0), "max": rows.amax(0)}
    assert_close(metric.compute(), expected | {"cat": rows.flatten(), "none": rows, "own": rows.prod(0)})
    assert_close(metric.sum, rows[index])


def lists_go_element_first(lite):
    index, count = part_of(lite)
    metric = States(joined=([], "cat"), apart=([], None))
    for step in range(index + 1):
        metric.update(joined=torch.tensor([index, step]), apart=torch.full((index + 2,), step))
    order = [(rank, step) for step in range(count) for rank in range(step, count)]
    apart = [torch.full((rank + 2,), step) for rank, step in order]
    assert_close(metric.compute(), {"joined": torch.tensor(order).flatten(), "apart": apart})
    assert len(metric.apart) == index + 1


def non_contiguous_state(lite):
    state, count = torch.arange(12.0).view(3, 4).T[::2], part_of(lite)[1]
    metric = States(total=(torch.zeros(2, 3), "sum"), rows=([], "cat"))
    metric.update(total=state, rows=state)
    assert not metric.total.is_contiguous()
    assert_close(metric.compute(), {"total": state * count, "rows": state.repeat(count, 1)})


def every_dtype(lite):
    dtypes = (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex64)
    values = {f"state{number}": torch.arange(3).to(each) for number, each in enumerate(dtypes)}
    metric = States(**{name: ([], "cat") for name in values})
    if part_of(lite)[0] == 1:  # The others have only an empty list.
        metric.update(**values)
    assert_close(metric.compute(), values)


def uneven_tensors(lite):
    index, count = part_of(lite)
    metric = States(rows=(torch.zeros(0), "cat"))
    metric.update(rows=torch.full((index * 2, 3), index))
    assert_close(metric.compute()["rows"], torch.cat([torch.full((each * 2, 3), each) for each in range(count)]))


def forward_is_the_batch_value(lite):
    index, count = part_of(lite)
    pair = torch.tensor([index, index])
    local, quiet, synced = Seen(), Seen(compute_on_step=False), Seen(dist_sync_on_step=True)
    everyone = torch.arange(count).repeat_interleave(2)
    for _ in range(2):
        assert_close((local(pair), quiet(pair), synced(pair)), (pair, None, everyone))
    for each in (local, quiet, synced):
        assert_close(each.compute(), everyone.repeat(2))
        assert len(each.ids) == 2


def own_process_group(lite):
    group = dist.new_group([0, 1])
    (metric := Seen(process_group=group)).update(torch.tensor([lite.global_rank] * 2))
    assert metric.compute().tolist() == ([0, 0, 1, 1] if lite.global_rank < 2 else [lite.global_rank] * 2)


def own_sync_function(lite):
    metric = States({"dist_sync_fn": lambda tensor, group: [tensor, tensor]}, total=(torch.tensor(0), "sum"))
    metric.update(total=torch.tensor(21))
    assert metric.compute() == {"total": 42}


def own_sync_method_in_place(lite):
    class Reduced(tm.SumMetric):
        def _sync_dist(self, dist_sync_fn=None, process_group=None):
            dist.all_reduce(self.sum_value, group=process_group)

    (metric := lite.setup_metrics(Reduced())).update(1)
    assert [metric.compute(), metric.compute(), metric.sum_value] == [part_of(lite)[1]] * 2 + [1]


# Ranks that disagree


def cached_on_some_ranks(lite):
    class Outer(tm.Metric):
        def __init__(self):
            super().__init__()
            self.inner = tm.SumMetric()

        def update(self, value):
            self.inner.update(value)

        def compute(self):
            return self.inner.compute()

    index, count = part_of(lite)
    for metric in lite.setup_metrics(tm.SumMetric(), Outer()):
        metric.update(1)
        assert metric.compute() == count
        if index == 1:
            metric.update(10)
        assert [metric.compute(), metric.compute()] == [count + 10] * 2


def repeated_on_one_rank(lite, then):
    first, second = lite.setup_metrics(tm.SumMetric(), tm.SumMetric())
    first.update(1), second.update(5)
    count = part_of(lite)[1]
    assert first.compute() == count
    if lite.is_global_zero:
        assert first.compute() == count
    {"compute": lambda: None, "barrier": lite.barrier, "save": lambda: Checkpoint("repeated").save({})}[then]()
    assert second.compute() == 5 * count


def computed_on_one_rank(lite):
    (metric := lite.setup_metrics(tm.SumMetric())).update(1)
    if lite.is_global_zero:
        with refused("`compute`", "needs every rank", "went past it"):
            metric.compute()
    lite.barrier()
    assert metric.compute() == part_of(lite)[1]


def mismatched_shapes(lite):
    for default, reduction in ((torch.zeros(1), "sum"), ([], "cat"), (torch.zeros(1), None)):
        metric = States(fine=(torch.zeros(1), "sum"), counts=(default, reduction))
        metric.update(counts=torch.ones(2, 2 + part_of(lite)[0]))
        with refused("`counts` of States", r"\(2, 2\) and \(2, 3\)"):
            metric.compute()


def mismatched_states(lite):
    metric = States(**{"rare" if part_of(lite)[0] else "usual": (torch.zeros(1), "sum")})
    with refused("Only some ranks have the state `rare`"):
        metric.compute()


def mismatched_calls(lite):
    total, highest = lite.setup_metrics(tm.SumMetric(), tm.MaxMetric())
    with refused("Rank 0 is in `compute` of SumMetric, but rank 1 is in `compute` of MaxMetric"):
        (highest if lite.global_rank == 1 else total).compute()


def broken_on_one_rank(lite):
    metric = States(rows=([], "cat"))
    metric.update(rows=torch.ones(1, 2))
    metric.update(rows=torch.ones(1, 3 if lite.global_rank == 1 else 2))
    with refused("failed on rank 1", "`rows` of States"):
        metric.compute()


def two_collectives(lite):
    for metric_count, updates in ((1, 1), (20, 30)):
        kinds = (tm.SumMetric, tm.CatMetric, tm.MeanMetric, Seen)
        metrics = lite.setup_metrics(tm.MetricCollection({f"m{at}": kinds[at % 4]() for at in range(metric_count)}))
        with collectives() as found:
            for _ in range(updates):
                metrics.update(torch.arange(3))
            metrics.compute()
        assert found == [2]


# Padding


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
    return (lite.strategy.distribution if IS_MESH else DataParallel()).distribute_dataset(data)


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


def each_sample_once(lite, kind):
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


def old_releases(lite):
    """They shuffle what was not shuffled, or wrap every sampler."""
    for release in ("1.5", "1.6", "1.7", "1.8", "1.9"):

        class Old(Lite, release=release):
            def run(self):
                metric = self.setup_metrics(tm.CatMetric())
                for batch in loader_of(self, range(7), 2):
                    metric.update(batch)
                return metric.compute()

        assert_each_once(Old(accelerator="cpu", strategy="ddp", devices=lite.world_size).run(), 7)


def dropped_last_batch(lite):
    parts = part_of(lite)[1]
    for count in range(parts * 2 + 1, parts * 6):
        kept = min(count, -(-count // parts) // 3 * 3 * parts)
        for data in (range(count), distributed(lite, range(count)), distributed(lite, Stream(count))):
            metric = lite.setup_metrics(tm.CatMetric())
            for batch in loader_of(lite, data, 3, drop_last=True):
                metric.update(batch)
            assert metric.compute().tolist() == list(range(kept))


def validation_inside_training(lite):
    train, val = lite.setup_metrics(tm.CatMetric(), tm.CatMetric())
    inner = loader_of(lite, range(5), 2)
    for batch in loader_of(lite, range(7), 2):
        val.reset()
        for each in inner:
            val.update(each)
        train.update(batch)
        assert_each_once(val.compute(), 5)
    assert_each_once(train.compute(), 7)


def many_metrics_after_validation(lite):
    metrics = lite.setup_metrics(*(tm.CatMetric() for _ in range(4)))
    inner = loader_of(lite, range(4 * part_of(lite)[1] - 1), 2)
    for batch in loader_of(lite, range(7), 2):
        assert len(list(inner)) == 2
        for each in metrics:
            each.update(batch)
    for each in metrics:
        assert_each_once(each.compute(), 7)


def the_model_still_sees_the_padding(lite):
    sizes = [len(batch) for batch in loader_of(lite, range(7), 2)]
    assert sum(sizes) == -(-7 // part_of(lite)[1])


def never_guessed(lite, kind):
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


def anything_goes_without_padding(lite):
    metric, data = lite.setup_metrics(tm.SumMetric()), torch.ones(12, 3)
    for first, second in zip(loader_of(lite, data), loader_of(lite, data), strict=True):
        metric.update(first.flatten()), metric.update(second.sum())
    assert metric.compute() == 72


# Gathering


@dataclasses.dataclass(frozen=True)
class Output:
    scores: torch.Tensor
    names: list


def gathered_structures(lite):
    data = samples(7)
    (batch,) = [
        lite.gather_for_metrics({"pair": (each["id"], each["p"].numpy()), "out": Output(each["scores"], each["said"])})
        for each in loader_of(lite, data, 4)
    ]
    whole = default_collate(data)
    assert_close(batch["pair"], (whole["id"], whole["p"].numpy()))
    assert isinstance(batch["pair"][1], np.ndarray)
    assert_close(batch["out"].scores, whole["scores"])
    assert batch["out"].names == whole["said"]


def gathered_objects(lite):
    for batch in loader_of(lite, range(7), 4):
        ragged = lite.gather_for_metrics([torch.ones(each) for each in batch], use_gather_object=True)
        records = lite.gather_for_metrics([{"id": each} for each in batch.tolist()])
    assert [len(each) for each in ragged] == list(range(7))
    assert records == [{"id": each} for each in range(7)]


def gathered_strings(lite):
    pairs = [(f"q{each}", f"a{each}") for each in range(7)]
    found = []
    for batch in loader_of(lite, pairs, 2):
        with refused("list of samples or of columns"):
            lite.gather_for_metrics(batch)
        found += zip(*lite.gather_for_metrics(tuple(batch)), strict=True)
    assert found == pairs


def kept_outputs(lite):
    for size in (1, 2, 3):
        loader, metric = loader_of(lite, range(13), size), lite.setup_metrics(tm.SumMetric())
        for use in (metric.update, lite.gather_for_metrics):
            outputs = [2 * batch for batch in loader]
            with refused("padded pass over a loader that has ended"):
                for each in outputs:
                    use(each)
    # What has nothing to do with that pass is counted.
    metric.reset()
    for _ in range(9):
        metric.update(torch.ones(4))
    assert metric.compute() == 36 * part_of(lite)[1]


def gathered_uneven(lite):
    index, count = part_of(lite)
    rows = [torch.full((each, 2), each) for each in range(count)]
    assert_close(lite.gather_for_metrics(rows[index]), torch.cat(rows))
    assert_close(lite.gather_for_metrics({"a": rows[index]} if index else None), {"a": torch.cat(rows)})
    assert_close(lite.gather_for_metrics(torch.tensor(index)), torch.arange(count))
    assert lite.gather_for_metrics(["x"] * index) == ["x"] * sum(range(count))


def gathered_mismatches(lite):
    index = part_of(lite)[0]
    with refused(r"cannot join data\['a'\]", r"\(1, 1\) and \(1, 2\)"):
        lite.gather_for_metrics({"a": torch.ones(1, 1 + index)})
    with refused("one structure on all ranks"):
        lite.gather_for_metrics({index: torch.ones(1)})
    with refused("failed on rank 1", "pickle"):
        lite.gather_for_metrics([(lambda: 0) if lite.global_rank == 1 else 0])
    with refused("failed on rank 1", "not dict"):
        lite.gather_for_metrics({} if lite.global_rank == 1 else [0], use_gather_object=True)


def all_gather_as_before(lite):
    rank, world = lite.global_rank, lite.world_size
    found = lite.all_gather({"number": rank, "rows": [torch.full((2, 3), rank)], "name": "kept"})
    assert_close(found["number"], torch.arange(world, dtype=torch.int32))
    assert_close(found["rows"], [torch.arange(world).view(-1, 1, 1).expand(-1, 2, 3)])
    assert found["name"] == "kept"
    weight = torch.ones(2, requires_grad=True)
    assert not lite.all_gather(weight).requires_grad
    lite.all_gather(weight, sync_grads=True).sum().backward()
    assert_close(weight.grad, torch.full((2,), float(world)))
    group = dist.new_group([0, 1])
    if rank < 2:
        assert lite.all_gather(rank, group).tolist() == [0, 1]


def all_gather_of_unequal_shapes(lite):
    is_odd = lite.global_rank == 1
    for data, words in (
        (torch.ones(2 + is_odd), r"float32 of shape \(2,\) on rank 0 and float32 of shape \(3,\) on rank 1"),
        (0.5 if is_odd else 0, "int32 of shape .. on rank 0 and float32"),
        ([torch.ones(1)] * (1 + is_odd), "tensor 2 is missing on rank 0"),
    ):
        with refused(words, "`gather_for_metrics`"):
            lite.all_gather(data)


# Resuming


def resumed(lite, kind):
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


def rewound_in_the_loop(lite):
    loader, metric = loader_of(lite, range(13), 2), lite.setup_metrics(tm.CatMetric())
    checkpoints = Checkpoint("rewound", {"loader": loader})
    for step, batch in enumerate(loader):
        metric.update(batch)
        if step == 0:
            checkpoints.save({"metric": metric})
        if step == 2:
            checkpoints.restore({"metric": metric})
    assert metric.compute().tolist() == list(range(13))


def outcome(lite, case):
    name, *arguments = case.split(":")
    try:
        globals()[name](lite, *arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return "passed"


class Cases(Lite, release="2"):
    def run(self, cases):
        warnings.simplefilter("ignore")
        found, results = [None] * self.world_size, {}
        for case in cases:
            dist.all_gather_object(found, outcome(self, case))
            results[case] = list(found)
        self.print("RESULT", json.dumps(results))


if __name__ == "__main__":
    if IS_MESH:
        mesh = DeviceMesh((2, 2), ["data", "model"], [f"cpu:{each}" for each in range(4)])
        Cases("cpu", ModelParallel(layout_map=LayoutMap(mesh), batch_dim_name="data"), 4).run(sys.argv[2:])
    else:
        Cases("cpu", "ddp", int(sys.argv[1])).run(sys.argv[2:])
