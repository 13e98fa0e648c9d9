"""On any number of ranks, a metric has the value of plain torchmetrics in one process."""

import itertools
import pickle
import random

import pytest
import torch
import torchmetrics as tm
from torch.utils.data import (
    default_collate,
)

from metric_zoo import COMPOUND, CORE, RARE, STOCK, ZOO, samples
from support.metric_ranks import (
    EVERYWHERE,
    assert_same,
    loader_of,
    on_ranks,
    one_process,
    part_of,
    refused,
)


def over_a_loader(lite, name, count, call="update"):
    data, (make, columns) = samples(count), ZOO[name]
    metric = lite.setup_metrics(make())
    loader = loader_of(lite, data)
    for _ in range(2):
        metric.reset()
        for batch in loader:
            getattr(metric, call)(*(batch[column] for column in columns))
        assert_same(metric.compute(), one_process(name, data))


def with_an_empty_rank(lite, name):
    data, (make, columns), (index, count) = samples(24), ZOO[name], part_of(lite)
    metric = lite.setup_metrics(make())
    if index:
        own = default_collate(data[(index - 1) * 24 // (count - 1) : index * 24 // (count - 1)])
        metric.update(*(own[column] for column in columns))
    assert_same(metric.compute(), one_process(name, data))


@on_ranks(*EVERYWHERE)
@pytest.mark.parametrize("count", [1, 7, 101])
@pytest.mark.parametrize("name", CORE)
def test_core_metrics(lite, name, count):
    over_a_loader(lite, name, count)


@on_ranks("3", in_full=["2", "2x2"])
@pytest.mark.parametrize("name", STOCK | COMPOUND)
def test_stock_metrics_collections_and_wrappers(lite, name):
    over_a_loader(lite, name, 37)
    with_an_empty_rank(lite, name)


@on_ranks(in_full=["3"])
@pytest.mark.parametrize("name", RARE)
def test_rarer_stock_metrics(lite, name):
    over_a_loader(lite, name, 37)
    with_an_empty_rank(lite, name)


# torchmetrics' `MinMaxMetric.forward` forgets the earlier batches, in one process too.
@on_ranks("2", "2x2", in_full=["3"])
@pytest.mark.parametrize("name", [name for name in CORE | COMPOUND if name != "MinMaxMetric"])
def test_calling_a_metric(lite, name):
    over_a_loader(lite, name, 13, "forward")


@on_ranks(*EVERYWHERE)
def test_random_splits(lite):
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
                (metric if seed % 2 else metric.update)(*(batch[column] for column in columns))
            value = metric.compute()
            assert_same(value.sort()[0] if name == "Seen" else value, one_process(name, data), f"{name}, seed {seed}")
    assert empty_ranks > 5


@on_ranks("2", "3")
def test_a_metric_that_torchmetrics_combines_wrongly_is_refused(lite):
    """When its own sync is right on three ranks, the refusal can go."""
    index, count = part_of(lite)
    rows = torch.arange(1.0, 1 + 6 * count).view(count, 2, 3)
    stock, alone = (tm.NormalizedRootMeanSquaredError("mean", 3, sync_on_compute=syncs) for syncs in (True, False))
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


@on_ranks("2", "2x2", in_full=["3"])
def test_tracked_over_epochs(lite):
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


@on_ranks("2", "2x2", in_full=["3"])
def test_copies_stay_set_up(lite):
    first = lite.setup_metrics(tm.MetricCollection([tm.SumMetric()]))
    first.add_metrics(tm.CatMetric())
    for metrics in (first.clone(), pickle.loads(pickle.dumps(first)), first):
        for batch in loader_of(lite, range(7)):
            metrics.update(batch)
        assert_same(metrics.compute(), {"SumMetric": torch.tensor(21.0), "CatMetric": torch.arange(7.0)})


@on_ranks("2", "2x2", in_full=["3"])
def test_synced_on_each_step(lite):
    metric, values = lite.setup_metrics(tm.SumMetric(dist_sync_on_step=True)), []
    count = part_of(lite)[1]
    for batch in loader_of(lite, range(1, 8), 1):
        values.append(metric(batch).item())
    assert values == [sum(range(1, 8)[start : start + count]) for start in range(0, 7, count)]
    assert metric.compute() == 28
    metric.update(1)
    assert metric.compute() == 28 + count


@on_ranks("2", "2x2", in_full=["3"])
def test_gradient_of_a_synced_step(lite):
    (index, count), weight = part_of(lite), torch.ones(1, requires_grad=True)
    lite.setup_metrics(tm.MeanSquaredError(dist_sync_on_step=True))(weight, torch.tensor([index + 2.0])).backward()
    assert_same(weight.grad, torch.tensor([-2 * (index + 1) / count]))
