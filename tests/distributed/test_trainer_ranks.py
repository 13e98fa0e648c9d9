"""An old Trainer program on real ranks: its numbers on each engine, and how it ends when a rank does not."""

import os
import signal

import pytest
import torch

from support import COMMAND, PROGRAMS, Job, run
from support.cards import needs_deepspeed

PROGRAM = PROGRAMS / "trainer_job.py"
DDP = "accelerator='ddp', num_processes=2"
SPAWN = "accelerator='ddp_cpu', num_processes=2"
pytestmark = pytest.mark.slow


def case(release, flags, *marks):
    return pytest.param(release, flags, marks=marks, id=f"{release} {flags}")


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        case("1.4", SPAWN),
        case("1.5", "num_processes=2, plugins=pl.plugins.DeepSpeedPlugin(stage=2)", *needs_deepspeed),
        case("1.2", DDP, pytest.mark.full),
        case("1.6", "accelerator='cpu', devices=2", pytest.mark.full),
        case("1.6", "accelerator='cpu', devices=2, strategy='ddp_sharded'", pytest.mark.full),
        case("1.7", "accelerator='cpu', devices=2, strategy='ddp_fork'", pytest.mark.full),
        case("1.9", "accelerator='cpu', devices=2, strategy='deepspeed_stage_3'", pytest.mark.full, *needs_deepspeed),
    ],
)
def test_two_ranks_have_the_losses_of_plain_torch(release, flags, tmp_path):
    finished = run("--lightning", release, PROGRAM, flags, cwd=tmp_path)
    assert finished.result["world_size"] == 2
    assert finished.result["losses"] == pytest.approx(finished.result["expected"], rel=1e-5)
    assert finished.stdout.count("after fit: interrupted=False learnt=True") == 1
    assert (tmp_path / "saved" / "last.ckpt").exists()


def test_overrides_move_a_program_for_eight_gpus_to_the_cpu(tmp_path):
    options = ["--lightning", "1.4", "--accelerator", "cpu", "--devices", "1"]
    result = run(*options, PROGRAM, "gpus=8, accelerator='ddp', precision=16", cwd=tmp_path).result
    assert result["ran_in"] == ["cpu", "torch.float32"]
    assert result["losses"] == pytest.approx(result["expected"], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "fault", "cause"),
    [
        (DDP, "raise", "the last rank has a bad batch"),
        (SPAWN, "kill", "SIGKILL"),
        pytest.param(DDP, "kill", "SIGKILL", marks=pytest.mark.full),
        pytest.param(SPAWN, "raise", "the last rank has a bad batch", marks=pytest.mark.full),
    ],
)
def test_a_dying_rank_ends_the_job_with_its_cause(flags, fault, cause, tmp_path):
    with Job([*COMMAND, "run", "--lightning", "1.5", PROGRAM, flags, fault], tmp_path) as job:
        finished = job.finish()
        job.wait_for(lambda: not job.survivors())
    assert finished.code != 0
    assert cause in finished.stderr
    assert "after fit" not in finished.stdout


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(tmp_path):
    assert run("--lightning", "1.6", PROGRAM, "", "kill-in-save", cwd=tmp_path).code != 0
    assert torch.load(tmp_path / "saved" / "last.ckpt")["global_step"] == 1


@pytest.mark.full
@pytest.mark.parametrize("flags", [DDP, SPAWN])
def test_ctrl_c_leaves_no_process(flags, tmp_path):
    with Job([*COMMAND, "run", "--lightning", "1.5", PROGRAM, flags, "wait"], tmp_path) as job:
        job.wait_for(lambda: "waiting" in job.stdout)
        os.killpg(job.process.pid, signal.SIGINT)
        finished = job.finish(timeout=90)
        job.wait_for(lambda: not job.survivors())
    assert "RESULT" not in finished.stdout
