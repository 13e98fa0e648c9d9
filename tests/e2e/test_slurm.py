"""An old program under a real Slurm, against plain torch."""

import shlex

import pytest

from e2e.test_clusters import PROGRAM, trained_on
from support import COMMAND, PROGRAMS, Finished, Job, execute, free_port, write
from support.processes import TORCHRUN
from support.slurm import cluster

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as environment:
        yield environment


def srun(slurm, folder, options, *words, release="default"):
    return execute(
        ["srun", *options.split(), *COMMAND, "run", "--lightning", release, PROGRAM, *words], folder, env=slurm
    )


@pytest.mark.parametrize(
    ("options", "devices", "nodes", "strategy"),
    [
        ("--nodes=1 --ntasks-per-node=2", 2, 1, "ddp"),
        ("--nodes=2 --ntasks-per-node=2", 2, 2, "ddp"),
        pytest.param("-n2", 2, 1, "ddp", marks=pytest.mark.full),
        pytest.param("-N2 -n2", 1, 2, "ddp_spawn", marks=pytest.mark.full),
        pytest.param("-n2", 2, 1, "deepspeed_stage_3", marks=pytest.mark.full),
    ],
)
def test_srun_trains(slurm, tmp_path, options, devices, nodes, strategy):
    assert srun(slurm, tmp_path, options, devices, nodes, strategy).result == trained_on(nodes, devices)


@pytest.mark.parametrize(
    ("options", "devices", "nodes", "advice"),
    [
        ("-n2", 1, 1, "has devices=1. Start it with `--nodes=1 --ntasks-per-node=1`, or pass `--devices 2`"),
        ("-N2 -n2", 1, 3, "has num_nodes=3. Start it with `--nodes=3 --ntasks-per-node=1`, or pass `--num-nodes 2`"),
    ],
)
def test_task_counts_that_disagree_fail_on_every_rank(slurm, tmp_path, options, devices, nodes, advice):
    finished = srun(slurm, tmp_path, options, devices, nodes)
    assert finished.code != 0
    assert finished.stderr.count(advice) == 2


@pytest.mark.full
def test_early_releases_start_their_ranks_inside_a_single_task(slurm, tmp_path):
    assert srun(slurm, tmp_path, "-n1", 2, 1, release="1.6").result == trained_on(1, 2)


@pytest.mark.parametrize("launcher", [pytest.param("srun", marks=pytest.mark.full), ""])
def test_a_batch_script_trains_with_and_without_srun(slurm, tmp_path, launcher):
    command = shlex.join(map(str, [*COMMAND, "run", PROGRAM, 2, 1]))
    script = write(tmp_path / "job.sh", f"#!/bin/sh\n#SBATCH --ntasks-per-node=2\n{launcher} {command}\n")
    submitted = execute(["sbatch", "--wait", "--output=log", script], tmp_path, env=slurm)
    assert Finished(submitted.code, (tmp_path / "log").read_text(), "").result == trained_on(1, 2)


@pytest.mark.parametrize("name", ["interactive", pytest.param("bash", marks=pytest.mark.full)])
def test_the_tasks_of_srun_inside_salloc_are_one_job(slurm, tmp_path, name):
    """An interactive `salloc` has one of these names, which Lightning takes to mean that there are no tasks."""
    command = ["salloc", "-n2", f"--job-name={name}", "srun", *COMMAND, "run", PROGRAM, 2, 1]
    assert execute(command, tmp_path, env=slurm).result == trained_on(1, 2)


@pytest.mark.full
def test_tasks_that_set_the_job_name_to_bash_train_alone(slurm, tmp_path):
    command = ["srun", "-n2", "env", "SLURM_JOB_NAME=bash", *COMMAND, "run", PROGRAM, 1, 1]
    assert execute(command, tmp_path, env=slurm).results == [trained_on(1, 1)] * 2


@pytest.mark.full
def test_torchrun_inside_srun(slurm, tmp_path):
    torchrun = shlex.join([*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", f"--master-port={free_port()}"])
    program = shlex.join(["-m", "fabric_compat", "run", str(PROGRAM), "2", "2"])
    command = ["srun", "-N2", "-n2", "sh", "-c", f"{torchrun} --node-rank=$SLURM_NODEID {program}"]
    assert execute(command, tmp_path, env=slurm).result == trained_on(2, 2)


def test_signals_from_slurm_reach_the_programs_own_handlers(slurm, tmp_path):
    with Job(["srun", "-n2", "-Jhandlers", *COMMAND, "run", PROGRAMS / "handlers.py", "ddp"], tmp_path, slurm) as job:
        job.wait_for(lambda: len(list(tmp_path.glob("rank?.pid"))) == 2)
        for signal, mark in (("USR1", "usr1"), ("TERM", "saved")):
            execute(["scancel", "--name=handlers", f"--signal={signal}"], tmp_path, env=slurm)
            job.wait_for(lambda mark=mark: len(list(tmp_path.glob(f"rank?.{mark}"))) == 2)
        assert job.finish().code == 0
