"""An old program on two nodes of this machine, under each launcher but Slurm, against plain torch."""

import contextlib
import signal

import pytest
from jupyter_client.manager import run_kernel

from support import COMMAND, PROGRAMS, Job, execute, free_port, write
from support.processes import TORCHRUN

pytestmark = pytest.mark.slow

PROGRAM = PROGRAMS / "cluster.py"


def trained_on(nodes, devices):
    places = [[node, index] for node in range(nodes) for index in range(devices)]
    return {"error": pytest.approx(0, abs=1e-6), "places": places}


def together(folder, launches):
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(command, folder, env)) for command, env in launches]
        return [job.finish() for job in jobs]


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        (2, "ddp"),
        pytest.param(1, "ddp_spawn", marks=pytest.mark.full),
        pytest.param(1, "ddp_sharded", marks=pytest.mark.full),
        pytest.param(1, "deepspeed_stage_2", marks=[pytest.mark.full, pytest.mark.deepspeed]),
    ],
)
def test_two_nodes_under_torchrun(tmp_path, devices, strategy):
    options = ["--nnodes=2", f"--nproc-per-node={devices}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = ["-m", "fabric_compat", "run", PROGRAM, devices, 2, strategy]
    first, second = together(tmp_path, [([*TORCHRUN, *options, f"--node-rank={n}", *program], {}) for n in (0, 1)])
    assert (first.result, second.results) == (trained_on(2, devices), [])


@pytest.mark.parametrize("library", ["lite", pytest.param("torch", marks=pytest.mark.full)])
def test_torchrun_restarts_two_nodes_after_a_worker_has_died(tmp_path, library):
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    command = [*TORCHRUN, "--nnodes=2", "--max-restarts=1", *meeting, PROGRAMS / "restarted.py", library, "die"]
    finished = together(tmp_path, [(command, {})] * 2)
    assert [node.result for node in finished] == [{"resumed at": 1}] * 2


@pytest.mark.full
def test_torchrun_passes_on_usr1_if_it_is_told_to(tmp_path):
    options = ["--nproc-per-node=2", f"--master-port={free_port()}", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"]
    with Job([*TORCHRUN, *options, PROGRAMS / "restarted.py", "lite", "await preemption"], tmp_path) as job:
        job.wait_for((tmp_path / "run" / "ckpt-2" / "fabric-compat.json").exists)
        job.process.send_signal(signal.SIGUSR1)
        job.finish(60)
    assert (tmp_path / "run" / "ckpt-3" / "fabric-compat.json").exists()


def by_hand(port, node, *words, **variables):
    return [*COMMAND, "run", PROGRAM, *words], {"MASTER_PORT": str(port), "NODE_RANK": str(node), **variables}


@pytest.mark.parametrize(
    ("devices", "strategy"),
    [
        pytest.param(2, "ddp", marks=pytest.mark.full),
        pytest.param(2, "ddp_spawn", marks=pytest.mark.full),
        pytest.param(1, "ddp", marks=pytest.mark.slow),
    ],
)
def test_two_nodes_with_variables_set_by_hand(tmp_path, devices, strategy):
    port = free_port()
    first, second = together(tmp_path, [by_hand(port, node, devices, 2, strategy) for node in (0, 1)])
    assert (first.result, second.results) == (trained_on(2, devices), [])


@pytest.mark.full
def test_a_stalled_rendezvous_names_the_address_and_the_ranks_and_can_still_succeed(tmp_path):
    port = free_port()
    command, env = by_hand(port, 0, 1, 2, FABRIC_COMPAT_RENDEZVOUS_REPORT="0.5")
    with Job(command, tmp_path, env) as first:
        first.wait_for(lambda: f"rank 0 waits at 127.0.0.1:{port} for rank 1. Check MASTER_ADDR" in first.stderr)
        together(tmp_path, [by_hand(port, 1, 1, 2)])
        assert first.finish().result == trained_on(2, 1)


def test_a_rank_that_is_still_preparing_causes_no_report(tmp_path):
    source = """
        import os, time
        from pytorch_lightning.lite import LightningLite

        class Program(LightningLite):
            def run(self):
                self.barrier()

        time.sleep(4 * int(os.environ.get("LOCAL_RANK", 0)))
        Program("cpu", "ddp", 2).run()
    """
    command = [*COMMAND, "run", write(tmp_path / "train.py", source)]
    finished = execute(command, tmp_path, env={"FABRIC_COMPAT_RENDEZVOUS_REPORT": "3"})
    assert finished.code == 0
    assert "waits at" not in finished.stderr


def test_a_rendezvous_ends_with_the_strategys_timeout(tmp_path):
    source = """
        from datetime import timedelta
        from pytorch_lightning.lite import LightningLite
        from pytorch_lightning.strategies import DDPStrategy

        LightningLite("cpu", DDPStrategy(timeout=timedelta(seconds=1)), 1, num_nodes=2).run()
    """
    port = free_port()
    command = [*COMMAND, "run", write(tmp_path / "train.py", source)]
    finished = execute(command, tmp_path, env={"MASTER_PORT": str(port), "NODE_RANK": "1"})
    assert f"TimeoutError: After 1 s, rank 1 waits at 127.0.0.1:{port} for rank 0." in finished.stderr


@pytest.mark.full
def test_machines_that_disagree_on_the_size_of_the_job_say_so(tmp_path):
    port = free_port()
    (command, env), other = by_hand(port, 0, 1, 2, FABRIC_COMPAT_RENDEZVOUS_REPORT="0.1"), by_hand(port, 1, 1, 3)
    with Job(command, tmp_path, env) as first:
        first.wait_for(lambda: "rank 0 waits" in first.stderr)
        (second,) = together(tmp_path, [other])
    assert "Rank 1 expects 3 processes, but others" in second.stderr


NOTEBOOK = """
import fabric_compat
fabric_compat.install()
from pytorch_lightning.lite import LightningLite
from oracle import distance, trained_weights

class Program(LightningLite):
    def run(self, fails=False):
        if fails and self.global_rank == 1:
            raise ValueError("only here")
        return self.world_size, trained_weights(self)
"""


def test_ddp_notebook_in_a_jupyter_kernel(monkeypatch, tmp_path):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS))
    with run_kernel(cwd=tmp_path) as kernel:

        def cell(code, **expressions):
            return kernel.execute_interactive(code, user_expressions=expressions, timeout=120)["content"]

        assert cell(NOTEBOOK)["status"] == "ok"
        failed = cell('Program("cpu", "ddp_notebook", 2).run(fails=True)')
        assert failed["evalue"].endswith("the job ended because rank 1 raised ValueError: only here")
        # The kernel lives on, and a program that names no strategy forks too.
        reply = cell(
            'results = [Program("cpu", strategy, 2).run() for strategy in ("ddp_notebook", None)]',
            found="[(size, distance(weights, trained_weights()) < 1e-6) for size, weights in results]",
        )
        assert reply["status"] == "ok", reply
        assert reply["user_expressions"]["found"]["data"]["text/plain"] == "[(2, True), (2, True)]"
