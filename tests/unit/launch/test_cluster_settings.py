"""Cluster settings that are checked before any process starts."""

import pytest

from fabric_compat import Lite
from fabric_compat.comm.waiting import name_ranks

TORCHRUN_OF_TWO = {"TORCHELASTIC_RUN_ID": "a", "RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0"}
TORCHRUN_OF_TWO |= {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2"}
SLURM = {"SLURM_PROCID": "0", "SLURM_NODEID": "0", "SLURM_LOCALID": "0", "SLURM_JOB_NAME": "train"}


@pytest.mark.parametrize(
    ("variables", "devices", "num_nodes", "message"),
    [
        (
            TORCHRUN_OF_TWO,
            4,
            1,
            r"has devices=4\. Start it with `--nnodes=1 --nproc-per-node=4`, or pass `--devices 2`",
        ),
        (TORCHRUN_OF_TWO, 2, 2, r"has num_nodes=2\. .* `--num-nodes 1`"),
        (TORCHRUN_OF_TWO, 1, 1, "has devices=1"),
        ({**SLURM, "SLURM_NTASKS": "3", "SLURM_TASKS_PER_NODE": "2,1"}, 2, 2, r"unequal numbers .* \(2, 1\)"),
        ({**SLURM, "SLURM_NTASKS": "4", "SLURM_TASKS_PER_NODE": "2(x2)"}, 4, 1, "has devices=4, num_nodes=1"),
        ({"NODE_RANK": "2", "MASTER_PORT": "1"}, 1, 2, "NODE_RANK=2 does not fit num_nodes=2"),
        ({}, 1, 2, "needs the address of the main node"),
    ],
)
def test_counts_that_disagree_fail_at_once(monkeypatch, variables, devices, num_nodes, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        Lite("cpu", None, devices, num_nodes).run()


@pytest.mark.parametrize(("ranks", "text"), [([1], "rank 1"), ([1, 2], "ranks 1, 2"), ([0, 2, 3, 4], "ranks 0, 2-4")])
def test_absent_ranks_are_named_briefly(ranks, text):
    assert name_ranks(ranks) == text
