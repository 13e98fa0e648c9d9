"""A job that comes back on another number of processes goes on with its epoch."""

import os
import signal
import warnings
from functools import partial
from operator import eq

import pytest
import torch

import elastic
from fabric_compat.checkpoint import Checkpoint
from support import PROGRAMS, Job, free_port
from support.caller import Caller
from support.processes import TORCHRUN

pytestmark = pytest.mark.slow


def train(strategy, folder, size, stop=None):
    lite = Caller("cpu", strategy, torch.distributed.get_world_size())
    return lite.run(elastic.train, folder, size, partial(eq, stop))


def assert_same_weights(found, expected):
    for key, value in expected["weights"].items():
        torch.testing.assert_close(torch.tensor(found["weights"][key]), torch.tensor(value), rtol=0, atol=1e-6)


def list_epochs(size):
    return [[list(range(size)), pytest.approx((size - 1) / 2)]] * elastic.EPOCHS


@pytest.mark.parametrize("counts", [(2, 1, 2), pytest.param((3, 4, 2), marks=pytest.mark.full)])
@pytest.mark.parametrize("strategy", ["ddp", "ddp_sharded"])
@pytest.mark.parametrize("size", [60, 53], ids=["even", "padded"])
def test_each_sample_is_trained_on_and_counted_once(ranks, tmp_path, counts, strategy, size):
    for count, stop in zip(counts, (2, 8, None), strict=True):
        result = ranks(count).run(train, strategy, tmp_path / "run", size, stop)[0]
    assert result["epochs"] == list_epochs(size)
    if size % elastic.GLOBAL_BATCH == 0:
        assert_same_weights(result, ranks(1).run(train, "ddp", tmp_path / "whole", size)[0])


def test_a_single_device_goes_on_with_the_epoch_of_two_ranks_and_hands_it_back(ranks, tmp_path):
    for count, strategy, stop in ((2, "ddp", 2), (1, "auto", 7), (2, "ddp", None)):
        result = ranks(count).run(train, strategy, tmp_path, 53, stop)[0]
    assert result["epochs"] == list_epochs(53)


def count_correlation(folder):
    import torchmetrics

    (metric := torchmetrics.PearsonCorrCoef()).update(torch.arange(3.0), torch.arange(3.0))
    with warnings.catch_warnings(record=True) as caught:
        Checkpoint(folder).restore_or_initialize({"metric": metric})
    return metric.update_count, " ".join(str(warning.message) for warning in caught)


def test_counts_that_cannot_be_added_up_are_reported(ranks, tmp_path):
    ranks(2).run(count_correlation, tmp_path)
    ((updates, report),) = ranks(1).run(count_correlation, tmp_path)
    assert (updates, "the counts of state['metric']" in report) == (0, True)


@pytest.mark.full
def test_a_node_leaves_and_joins_under_torchrun(ranks, tmp_path):
    meeting = [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    timing = "--rdzv-conf=last_call_timeout=10,keep_alive_interval=1"
    command = [*TORCHRUN, "--nnodes=1:2", "--max-restarts=5", *meeting, timing, PROGRAMS / "elastic.py"]
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # Without it, torchrun's own agents time out when one joins.
    for step in (2, 4, 7):
        (tmp_path / f"pause-{step}").touch()
    with Job(command, tmp_path, env) as first:
        first.wait_for((tmp_path / "paused-2").exists)
        with Job(command, tmp_path, env) as second:
            first.wait_for((tmp_path / "paused-4").exists)
            os.kill(second.process.pid, signal.SIGTERM)
            second.finish()
        (tmp_path / "pause-4").unlink()  # The worker that is left goes on, and finds its peer gone.
        first.wait_for((tmp_path / "paused-7").exists)
        with Job(command, tmp_path, env) as third:
            (result,) = first.finish().results + third.finish().results
    assert result["sizes"] == [1, 1, 2, 2, 1, 1, 1, 2, 2, 2]
    assert result["epochs"] == list_epochs(60)
    assert_same_weights(result, ranks(1).run(train, "ddp", tmp_path / "whole", 60)[0])
