"""Starting a mesh, stopping one that went wrong, and resuming on another."""

import sys
from contextlib import ExitStack

import pytest

from support import PROGRAMS, Job, execute, free_port, run, write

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
        pytest.param("lone_forward", "rank 1 went past it", marks=pytest.mark.full),
    ],
)
def test_ranks_that_disagree_stop_the_job(tmp_path, how, message):
    finished = execute([*PROGRAM, how], tmp_path, timeout=120)
    assert finished.code != 0
    assert message in finished.stderr


def results_of(folder, processes, *cases):
    (folder := folder / str(processes)).mkdir()
    found = run(PROGRAMS / "mesh_cases.py", processes, *cases, cwd=folder).result
    return [each for on_ranks in found.values() for each in on_ranks]


WITHOUT_A_MESH = """
    import json, sys, torch
    from fabric_compat.checkpoint import Checkpoint
    from mesh_models import adam, build, train
    from oracle import STEPS, PlainTorch, distance

    kind = sys.argv[1]
    train(PlainTorch(), expected := build(kind), adam(expected), kind)
    for source in ("checkpoint", "file"):
        state = {"model": (model := build(kind, 7)), "optimizer": adam(model)}
        if source == "checkpoint":
            Checkpoint(kind).restore(state)
        for name, saved in torch.load(f"{kind}.pt", weights_only=True).items() if source == "file" else ():
            state[name].load_state_dict(saved)
        train(PlainTorch(), *state.values(), kind, steps=range(2, STEPS))
        print("RESULT", json.dumps(distance(model.state_dict(), expected.state_dict())))
"""


@pytest.mark.parametrize("kind", ["mlp", pytest.param("llama", marks=pytest.mark.full)])
def test_a_run_saved_on_2x2_resumes_on_1x2_and_in_one_process(tmp_path, kind):
    resumes = [f"resumes:{kind}:{source}" for source in ("checkpoint", "file")]
    on_four = results_of(tmp_path, 4, f"2x2:saves:{kind}", *(f"2x2:{each}" for each in resumes))
    assert on_four[:4] == [f"../{kind}/ckpt-1"] * 4
    on_two = results_of(tmp_path, 2, *(f"1x2:{each}" for each in resumes))
    alone = [sys.executable, write(tmp_path / "alone.py", WITHOUT_A_MESH), kind]
    on_one = execute(alone, tmp_path, env={"PYTHONPATH": str(PROGRAMS)}).results
    assert [*on_four[4:], *on_two, *on_one] == [pytest.approx(0, abs=1e-6)] * (8 + 4 + 2)
