"""Starting a mesh, and stopping one that went wrong."""

import sys
from contextlib import ExitStack

import pytest

from support import PROGRAMS, Job, execute, free_port

pytestmark = pytest.mark.slow
PROGRAM = [sys.executable, PROGRAMS / "mesh_program.py"]


@pytest.mark.parametrize(
    ("how", "results"), [("script", 2), ("fork", 1), pytest.param("spawn", 1, marks=pytest.mark.full)]
)
def test_one_argument_shards_a_program(tmp_path, how, results):
    assert execute([*PROGRAM, how], tmp_path).results == [pytest.approx(0, abs=1e-6)] * results


def test_initialize_joins_processes_that_were_started_by_hand(tmp_path):
    shared = {"KERAS_DISTRIBUTION_JOB_ADDRESSES": f"127.0.0.1:{free_port()}", "KERAS_DISTRIBUTION_NUM_PROCESSES": "2"}
    with ExitStack() as stack:
        places = [{**shared, "KERAS_DISTRIBUTION_PROCESS_ID": rank} for rank in "01"]
        jobs = [stack.enter_context(Job([*PROGRAM, "initialize"], tmp_path, place)) for place in places]
        assert max(job.finish().result for job in jobs) < 1e-6


@pytest.mark.full
def test_initialize_joins_the_processes_of_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    assert execute([*torchrun, PROGRAM[1], "initialize"], tmp_path).results == [pytest.approx(0, abs=1e-6)] * 2


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("other_batch", "different inputs in its forward pass number 1"),
        pytest.param("other_seed", "different random numbers", marks=pytest.mark.full),
        pytest.param("lone_forward", "rank 0 began a forward pass that rank 1 went past", marks=pytest.mark.full),
    ],
)
def test_ranks_that_disagree_stop_the_job(tmp_path, how, message):
    finished = execute([*PROGRAM, how], tmp_path, timeout=120)
    assert finished.code != 0
    assert message in finished.stderr
