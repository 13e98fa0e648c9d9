"""What the tests of metrics on real ranks share."""

import functools
import inspect
import os
import warnings
from unittest import mock

import pytest
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    default_collate,
)

from fabric_compat.data import iterations
from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from metric_zoo import ZOO
from support.caller import Caller

EVERYWHERE = ("2", "3", "2x2")


def call_test_body(job, test, arguments):
    warnings.simplefilter("ignore")
    iterations._ended.clear()  # A padded loop of an earlier test would make data of its length look suspicious.
    os.environ["FABRIC_COMPAT_COLLECTIVE_TIMEOUT"] = "60"
    strategy = "ddp"
    if job == "2x2":
        mesh = DeviceMesh((2, 2), ["data", "model"], [f"cpu:{rank}" for rank in range(4)])
        strategy = ModelParallel(layout_map=LayoutMap(mesh), batch_dim_name="data")
    Caller("cpu", strategy, dist.get_world_size()).run(test.__wrapped__, **arguments)


def on_ranks(*jobs, in_full=()):
    """Make a test of a function of a Lite, which runs on every rank of each job: a number of ranks, or a 2x2 mesh."""
    marked = [*jobs, *(pytest.param(job, marks=pytest.mark.full) for job in in_full)]

    def decorate(body):
        @functools.wraps(body)
        def test(ranks, job, **arguments):
            ranks(4 if job == "2x2" else int(job)).run(call_test_body, job, test, arguments)

        names = ["ranks", "job", *list(inspect.signature(body).parameters)[1:]]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return pytest.mark.slow(pytest.mark.parametrize("job", marked)(test))

    return decorate


def is_mesh(lite):
    return hasattr(lite.strategy, "distribution")


def part_of(lite):
    """Return the index of this rank's data shard, and the number of shards."""
    return (lite.global_rank // 2, 2) if is_mesh(lite) else (lite.global_rank, lite.world_size)


def loader_of(lite, data, batch_size=4, **options):
    return lite.setup_dataloaders(DataLoader(data, batch_size, **options))


def one_process(name, data):
    """Return the value that plain torchmetrics computes from all samples in one batch, without the other ranks."""
    make, columns = ZOO[name]
    with mock.patch("torch.distributed.is_initialized", lambda: False):
        metric, batch = make(), default_collate(data)
        metric.update(*(batch[column] for column in columns))
        return metric.compute()


def assert_same(actual, expected, name=""):
    assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True, msg=lambda text: f"{name}: {text}")


def assert_each_once(ids, count):
    assert sorted(ids.reshape(-1).tolist()) == list(range(count))


def refused(*words, kind=RuntimeError):
    return pytest.raises(kind, match=".*".join(words))
