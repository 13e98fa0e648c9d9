"""The contract of Lightning's old `Metric`, and ranks that disagree about their states or calls."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torch.testing import assert_close

from fabric_compat.checkpoint import Checkpoint
from fabric_compat.metrics import Metric
from metric_zoo import Seen
from support.metric_ranks import (
    EVERYWHERE,
    on_ranks,
    part_of,
    refused,
)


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


@on_ranks(*EVERYWHERE)
def test_reductions_without_add_state(lite):
    metric, count = States(), part_of(lite)[1]
    metric._reductions = {"total": torch.sum, "rows": torch.cat}
    metric.total, metric.rows = torch.tensor(1), [torch.tensor([1])]
    metric._sync_dist()
    assert_close(metric.total, torch.tensor(count))
    assert_close(metric.rows, torch.tensor([1] * count))


@on_ranks(*EVERYWHERE)
def test_every_reduction(lite):
    (index, count), zero = part_of(lite), torch.zeros(2)
    reductions = {name: name for name in ("sum", "mean", "min", "max", "cat")}
    reductions |= {"none": None, "own": lambda stacked: stacked.prod(0)}
    metric = States(**{name: (zero, reduction) for name, reduction in reductions.items()})
    rows = torch.tensor([[rank + 1.0, -rank - 2.0] for rank in range(count)])
    metric.update(**dict.fromkeys(reductions, rows[index]))
    expected = {"sum": rows.sum(0), "mean": rows.mean(0), "min": rows.amin(0), "max": rows.amax(0)}
    assert_close(metric.compute(), expected | {"cat": rows.flatten(), "none": rows, "own": rows.prod(0)})
    assert_close(metric.sum, rows[index])


@on_ranks(*EVERYWHERE)
def test_lists_go_element_first(lite):
    index, count = part_of(lite)
    metric = States(joined=([], "cat"), apart=([], None))
    for step in range(index + 1):
        metric.update(joined=torch.tensor([index, step]), apart=torch.full((index + 2,), step))
    order = [(rank, step) for step in range(count) for rank in range(step, count)]
    apart = [torch.full((rank + 2,), step) for rank, step in order]
    assert_close(metric.compute(), {"joined": torch.tensor(order).flatten(), "apart": apart})
    assert len(metric.apart) == index + 1


@on_ranks(*EVERYWHERE)
def test_non_contiguous_state(lite):
    state, count = torch.arange(12.0).view(3, 4).T[::2], part_of(lite)[1]
    metric = States(total=(torch.zeros(2, 3), "sum"), rows=([], "cat"))
    metric.update(total=state, rows=state)
    assert not metric.total.is_contiguous()
    assert_close(metric.compute(), {"total": state * count, "rows": state.repeat(count, 1)})


@on_ranks(*EVERYWHERE)
def test_every_dtype(lite):
    dtypes = (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex64)
    values = {f"state{number}": torch.arange(3).to(dtype) for number, dtype in enumerate(dtypes)}
    metric = States(**{name: ([], "cat") for name in values})
    if part_of(lite)[0] == 1:  # The others have only an empty list.
        metric.update(**values)
    assert_close(metric.compute(), values)


@on_ranks(*EVERYWHERE)
def test_uneven_tensors(lite):
    index, count = part_of(lite)
    metric = States(rows=(torch.zeros(0), "cat"))
    metric.update(rows=torch.full((index * 2, 3), index))
    assert_close(metric.compute()["rows"], torch.cat([torch.full((rank * 2, 3), rank) for rank in range(count)]))


@on_ranks(*EVERYWHERE)
def test_forward_is_the_batch_value(lite):
    index, count = part_of(lite)
    pair = torch.tensor([index, index])
    local, quiet, synced = Seen(), Seen(compute_on_step=False), Seen(dist_sync_on_step=True)
    everyone = torch.arange(count).repeat_interleave(2)
    for _ in range(2):
        assert_close((local(pair), quiet(pair), synced(pair)), (pair, None, everyone))
    for metric in (local, quiet, synced):
        assert_close(metric.compute(), everyone.repeat(2))
        assert len(metric.ids) == 2


@on_ranks(*EVERYWHERE)
def test_own_process_group(lite):
    group = dist.new_group([0, 1])
    (metric := Seen(process_group=group)).update(torch.tensor([lite.global_rank] * 2))
    assert metric.compute().tolist() == ([0, 0, 1, 1] if lite.global_rank < 2 else [lite.global_rank] * 2)


@on_ranks(*EVERYWHERE)
def test_own_sync_function(lite):
    metric = States({"dist_sync_fn": lambda tensor, group: [tensor, tensor]}, total=(torch.tensor(0), "sum"))
    metric.update(total=torch.tensor(21))
    assert metric.compute() == {"total": 42}


@on_ranks(*EVERYWHERE)
def test_own_sync_method_in_place(lite):
    class Reduced(tm.SumMetric):
        def _sync_dist(self, dist_sync_fn=None, process_group=None):
            dist.all_reduce(self.sum_value, group=process_group)

    (metric := lite.setup_metrics(Reduced())).update(1)
    assert [metric.compute(), metric.compute(), metric.sum_value] == [part_of(lite)[1]] * 2 + [1]


@on_ranks(*EVERYWHERE)
def test_cached_on_some_ranks(lite):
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


@on_ranks(*EVERYWHERE)
def test_a_cached_value_on_one_rank_before_another_compute(lite):
    repeated_on_one_rank(lite, "compute")


@on_ranks("2", in_full=["2x2"])
@pytest.mark.parametrize("then", ["barrier", "save"])
def test_a_cached_value_on_one_rank_before_another_call(lite, then):
    repeated_on_one_rank(lite, then)


@on_ranks("2", in_full=["2x2"])
def test_compute_on_one_rank_does_not_hang(lite):
    (metric := lite.setup_metrics(tm.SumMetric())).update(1)
    if lite.is_global_zero:
        with refused("`compute`", "needs every rank", "went past it"):
            metric.compute()
    lite.barrier()
    assert metric.compute() == part_of(lite)[1]


@on_ranks(*EVERYWHERE)
def test_mismatched_shapes(lite):
    for default, reduction in ((torch.zeros(1), "sum"), ([], "cat"), (torch.zeros(1), None)):
        metric = States(fine=(torch.zeros(1), "sum"), counts=(default, reduction))
        metric.update(counts=torch.ones(2, 2 + part_of(lite)[0]))
        with refused("`counts` of States", r"\(2, 2\) and \(2, 3\)"):
            metric.compute()


@on_ranks(*EVERYWHERE)
def test_mismatched_states(lite):
    metric = States(**{"rare" if part_of(lite)[0] else "usual": (torch.zeros(1), "sum")})
    with refused("Only some ranks have the state `rare`"):
        metric.compute()


@on_ranks(*EVERYWHERE)
def test_mismatched_calls(lite):
    total, highest = lite.setup_metrics(tm.SumMetric(), tm.MaxMetric())
    with refused("Rank 0 is in `compute` of SumMetric, but rank 1 is in `compute` of MaxMetric"):
        (highest if lite.global_rank == 1 else total).compute()


@on_ranks(*EVERYWHERE)
def test_broken_on_one_rank(lite):
    metric = States(rows=([], "cat"))
    metric.update(rows=torch.ones(1, 2))
    metric.update(rows=torch.ones(1, 3 if lite.global_rank == 1 else 2))
    with refused("failed on rank 1", "`rows` of States"):
        metric.compute()


@contextmanager
def collectives():
    """Yields a list that has their number afterwards."""
    found, before = [], dist.group.WORLD._get_sequence_number_for_group()
    yield found
    found.append(dist.group.WORLD._get_sequence_number_for_group() - before)


@on_ranks("2", "3")
def test_the_number_of_collectives_is_fixed(lite):
    for metric_count, updates in ((1, 1), (20, 30)):
        kinds = (tm.SumMetric, tm.CatMetric, tm.MeanMetric, Seen)
        metrics = lite.setup_metrics(tm.MetricCollection({f"m{at}": kinds[at % 4]() for at in range(metric_count)}))
        with collectives() as found:
            for _ in range(updates):
                metrics.update(torch.arange(3))
            metrics.compute()
        assert found == [2]
