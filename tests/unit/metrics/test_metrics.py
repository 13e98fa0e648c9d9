"""Metrics in one process, the old import path, and the laws of the parts that need no ranks."""

import copy
import gc
import json
import pickle
import random
import weakref

import pytest
import torch
import torchmetrics as tm
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.comm.wire import pack, unpack
from fabric_compat.data.padding import find_padding
from fabric_compat.metrics import Metric
from programs.metric_zoo import COMPOUND, CORE, ZOO, Seen, samples
from support import write
from support.metric_program import OLD_PROGRAM
from support.migrating import command


@pytest.fixture
def lite():
    return Lite("cpu", release="2")


class Total(Metric):
    def __init__(self, persistent=False, **options):
        super().__init__(**options)
        self.add_state("total", torch.tensor(0), "sum", persistent)
        self.updates = self.computes = 0

    def update(self, value):
        self.total += value
        self.updates += 1

    def compute(self):
        self.computes += 1
        return self.total


# The old class


def test_forward_updates_twice_and_returns_the_batch_value():
    metric = Total()
    assert [metric(2), metric(3), metric.updates, metric.compute()] == [2, 3, 4, 5]


def test_forward_only_updates_without_compute_on_step():
    metric = Total(compute_on_step=False)
    assert [metric(2), metric.updates, metric.compute()] == [None, 1, 2]


def test_compute_is_cached_until_an_update_or_a_reset():
    (metric := Total()).update(1)
    assert [metric.compute(), metric.compute(), metric.computes] == [1, 1, 1]
    metric.reset(), metric.update(7)
    assert [metric.compute(), metric.computes] == [7, 2]


def test_the_old_order_of_arguments():
    class Old(Seen):
        def __init__(self, *args):
            Metric.__init__(self, *args)

    metric = Old(False, True, "group", print)
    assert (metric.compute_on_step, metric.dist_sync_on_step) == (False, True)
    assert (metric.process_group, metric.dist_sync_fn) == ("group", print)


def test_only_persistent_state_is_in_the_state_dict():
    assert [Total().state_dict(), Total(persistent=True).state_dict()] == [{}, {"total": 0}]


def test_reset_leaves_a_list_that_the_program_holds():
    (metric := Seen()).update(torch.ones(2))
    held = metric.ids
    metric.reset()
    assert (len(held), metric.ids) == (1, [])


def test_a_sync_function_needs_no_process_group():
    (metric := Total(dist_sync_fn=lambda tensor, group: [tensor] * 3)).update(2)
    assert [metric.compute(), metric.total] == [6, 2]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: Total(compute_on_step="yes"), "True or False, not 'yes'"),
        (lambda: Total(compute_on_stop=False), "`compute_on_stop`"),
        (lambda: Total().add_state("a", 0), "tensor or any empty list"),
        (lambda: Total().add_state("a", [1]), "tensor or any empty list"),
        (lambda: Total().add_state("a", [], "median"), "dist_reduce_fx"),
    ],
)
def test_bad_arguments(action, words):
    with pytest.raises(ValueError, match=words):
        action()


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda metric: pickle.loads(pickle.dumps(metric))])
def test_a_copy_counts_by_itself(lite, twin):
    for metric in (Total(), *lite.setup_metrics(Total(), tm.SumMetric())):
        metric.update(1)
        (other := twin(metric)).update(2)
        assert [metric.compute(), other.compute()] == [1, 3]


# Lite


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CORE | COMPOUND)
def test_one_process_gives_the_plain_values(lite, name):
    (make, columns), data = ZOO[name], samples(9)
    ours, plain = lite.setup_metrics(make()), make()
    for batch in lite.setup_dataloaders(DataLoader(data, 4)):
        assert_close(*(metric(*(batch[column] for column in columns)) for metric in (ours, plain)), equal_nan=True)
    assert_close(ours.compute(), plain.compute(), equal_nan=True)


def test_one_for_one_and_a_list_for_several(lite):
    first, second = tm.SumMetric(), tm.MetricCollection([tm.MaxMetric()])
    assert lite.setup_metrics(first) is first
    assert [id(metric) for metric in lite.setup_metrics(first, second)] == [id(first), id(second)]
    assert isinstance(first, tm.SumMetric)
    assert repr(second) == repr(tm.MetricCollection([tm.MaxMetric()]))


def test_metrics_move_to_the_device(lite, monkeypatch):
    monkeypatch.setattr(type(lite.strategy), "root_device", torch.device("meta"))
    assert lite.setup_metrics(tm.MetricCollection([tm.SumMetric()]))["SumMetric"].sum_value.is_meta


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((), ValueError, "at least one"),
        (([tm.SumMetric()],), TypeError, "not list. Pass several as separate arguments"),
        ((torch.nn.Linear(1, 1),), TypeError, "not Linear"),
        ((tm.SumMetric,), TypeError, "torchmetrics metrics"),
    ],
)
def test_what_setup_metrics_refuses(lite, arguments, kind, words):
    with pytest.raises(kind, match=words):
        lite.setup_metrics(*arguments)


def test_an_update_does_not_go_through_the_earlier_ones(lite):
    """A metric's hash reads its whole list, and `Module.modules` hashes."""

    class Unhashed(tm.CatMetric):
        def __hash__(self):
            hashed.append(1)
            return id(self)

    hashed = []
    metrics = lite.setup_metrics(tm.MetricCollection([Unhashed()]))
    hashed.clear()
    metrics.update(1), metrics(2), metrics.compute(), metrics.reset()
    assert not hashed


def test_a_gather_in_one_process_has_the_form_of_one_in_several(lite):
    batch = {name: column for name, column in default_collate(samples(3)).items() if name in ("id", "scores")}
    assert_close(lite.gather_for_metrics(batch), batch)
    assert_close(lite.gather_for_metrics(torch.tensor(3)), torch.tensor([3]))
    assert lite.gather_for_metrics(["a", "b"]) == ["a", "b"]
    assert lite.all_gather(torch.ones(2)).shape == (2,)
    with pytest.raises(TypeError, match="not dict"):
        lite.gather_for_metrics({}, use_gather_object=True)


def test_a_subclass_may_own_the_new_names():
    class Helpers:
        def gather_for_metrics(self):
            return "mixin"

    class Old(Lite, Helpers):
        def setup_metrics(self):
            return "own"

        def run(self):
            return self.setup_metrics(), self.gather_for_metrics()

    assert Old(accelerator="cpu").run() == ("own", "mixin")


def test_a_padded_loader_is_freed_after_its_pass(lite, tmp_path):
    loader = lite.setup_dataloaders(DataLoader(range(7), 2, sampler=DistributedSampler(range(7), 2, 1)))
    Checkpoint(tmp_path, {"loader": loader}).save({})
    assert len(list(loader)) == 2
    alive = weakref.ref(loader)
    del loader
    gc.collect()
    assert alive() is None


# Laws


@pytest.mark.parametrize("seed", range(40))
def test_the_rows_that_are_kept_are_the_dataset(seed):
    draw = random.Random(seed)
    data, count, size = range(draw.randint(1, 40)), draw.randint(1, 9), draw.randint(1, 6)
    kept, padded_steps = [], set()
    for index in range(count):
        loader = DataLoader(data, size, sampler=DistributedSampler(data, count, index, seed=seed))
        batches = [(batch, find_padding(loader).batch(step)) for step, batch in enumerate(loader, 1)]
        kept += [int(rows[row]) for rows, batch in batches for row in batch.kept]
        padded_steps.add(tuple(batch.is_padded for _, batch in batches))
    assert sorted(kept) == list(data)
    assert len(padded_steps) == 1


@pytest.mark.parametrize("seed", range(20))
def test_what_is_packed_comes_back(seed):
    draw = random.Random(seed)
    dtypes = (torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex128)

    def tensor():
        shape = [draw.randint(0, 3) for _ in range(draw.randint(0, 3))]
        return torch.randint(5, shape).to(draw.choice(dtypes)).permute(draw.sample(range(len(shape)), len(shape)))

    value = {"list": [tensor() for _ in range(draw.randint(0, 9))], "pair": (tensor(), 1.5), "nothing": None}
    buffer = torch.cat([pack(value, torch.device("cpu")), torch.zeros(seed, dtype=torch.uint8)])
    assert_close(unpack(buffer, torch.device("cpu")), value)


def findings(path):
    return [load["message"] for load in json.loads(command("check", "--format", "json", path).stdout)]


def test_migrating_to_lite_imports_our_class(tmp_path):
    script = write(tmp_path / "old.py", OLD_PROGRAM)
    assert command("migrate", "--write", "--to", "lite", script).exit_code == 0
    assert "from fabric_compat.metrics import Metric\n" in script.read_text()
    assert "pytorch_lightning" not in script.read_text()
    assert "install" not in script.read_text()


@pytest.mark.parametrize(("release", "expected"), [("1.1", 0.25), ("1.2", 1.0)])
def test_the_old_accuracy_reads_one_column_of_scores_as_its_release_did(monkeypatch, release, expected):
    from fabric_compat.bridges.torchmetrics._lightning_metrics import accuracy

    monkeypatch.setenv("FABRIC_COMPAT_LIGHTNING", release)
    assert accuracy(torch.tensor([[0.9], [0.8], [0.7], [0.1]]), torch.tensor([1, 1, 1, 0])) == expected


def test_check_names_the_successors(tmp_path):
    source = """
        from pytorch_lightning.metrics import Accuracy, Metric

        class Own(Metric): ...
        Accuracy()
    """
    found = "\n".join(findings(write(tmp_path / "old.py", source)))
    assert "Use `torchmetrics.Metric`, which has no `compute_on_step`" in found
    assert "Use its namesake in `torchmetrics`, with `task=`" in found


@pytest.mark.parametrize(("own", "count"), [("other", 2), ("setup_metrics", 1)])
def test_migrating_to_fabric_marks_the_methods_that_it_lacks(tmp_path, own, count):
    source = f"""
        from fabric_compat import Lite

        class Program(Lite):
            def {own}(self, metric): ...

            def run(self, metric):
                self.setup_metrics(metric).update(self.gather_for_metrics(1))
    """
    assert sum("repeated samples" in finding for finding in findings(write(tmp_path / "new.py", source))) == count
