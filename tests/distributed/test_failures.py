"""When a rank or its parent fails, every process ends and the first cause is printed last."""

import itertools
import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from fabric_compat.checkpoint import Checkpoint
from oracle import loss_at, train
from support import COMMAND, PROGRAMS, Job, run, write
from support.engine_loops import measure_all
from support.engines import set_up
from support.faults import EVENTS, PEERS, STRATEGIES, strike
from support.out_of_step import read_last_line
from support.ranks import run_as_program

pytestmark = pytest.mark.slow

CAUSES = {
    "raise": "rank {} raised ValueError: the loss is not finite",
    "exit": "rank {} exited with code 7",
    "kill": "was killed",
    "kill-parent": "was killed",
    "term": "received SIGTERM",
    "ctrl-c": "was interrupted by SIGINT",
    "int": "was interrupted by SIGINT",
}
FURTHER_EVENTS = ("exit 0", "exit 1", "int", "kill-parent")


def matrix():
    """The quick run has every event with one or two of the launch methods, and the peers in turn."""
    for (row, strategy), (column, event) in itertools.product(
        enumerate(STRATEGIES), enumerate(EVENTS + FURTHER_EVENTS)
    ):
        for index, peer in enumerate(PEERS):
            is_quick = (
                event in EVENTS and (row + column) % 3 == index and (strategy != "ddp_spawn" or event == "kill 1")
            )
            yield pytest.param(strategy, event, peer, marks=pytest.mark.slow if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("strategy", "event", "peer"), list(matrix()))
def test_nothing_is_left_and_the_cause_comes_last(tmp_path, strategy, event, peer):
    action, _, victim = event.partition(" ")
    aftermath = strike(tmp_path, strategy, event, peer)

    assert aftermath.seconds is not None, f"a process was left behind:\n{aftermath.stderr}"
    assert aftermath.code not in (0, None)
    assert "fabric-compat: the job ended because" in aftermath.last_line, aftermath.stderr
    assert CAUSES[action].format(victim) in aftermath.last_line, aftermath.stderr
    # Ctrl-C reaches all ranks at once, so either may be the first.
    assert re.search(f"rank {victim or ('[01]' if action == 'ctrl-c' else 0)} ", aftermath.last_line)
    assert "gloo/transport" not in aftermath.stderr
    assert not list(tmp_path.glob("fabric-compat-*")), "a temporary folder was left behind"
    if action == "raise":
        assert aftermath.stderr.count('raise ValueError("the loss is not finite")') == 1
    if victim and (peer == "busy" or (action, strategy) == ("raise", "ddp_fork")):
        assert (tmp_path / f"rank{1 - int(victim)}.unwound").exists(), "the peer's `finally` block did not run"


def test_a_killed_rank_leaves_no_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("WITH_MANAGER", "1")
    assert strike(tmp_path, "ddp_fork", "kill 1", "collective").seconds is not None


def handler_cases():
    quick = {("ddp", "top", "all"), ("ddp_fork", "inside", "parent")}
    for case in itertools.product(STRATEGIES, ("top", "inside"), ("parent", "all")):
        yield pytest.param(*case, marks=pytest.mark.slow if case in quick else pytest.mark.full)


@pytest.mark.parametrize(("strategy", "place", "receiver"), list(handler_cases()))
def test_the_programs_own_handlers_decide_and_are_called_once(tmp_path, strategy, place, receiver):
    with Job([*COMMAND, "run", PROGRAMS / "handlers.py", strategy, place], tmp_path) as job:
        job.wait_for(lambda: len(list(tmp_path.glob("rank?.pid"))) == 2)
        for path in tmp_path.glob("rank?.pid"):
            os.kill(int(path.read_text()), signal.SIGUSR1)
        job.wait_for(lambda: len(list(tmp_path.glob("rank?.usr1"))) == 2)
        (os.killpg if receiver == "all" else os.kill)(job.process.pid, signal.SIGTERM)
        finished = job.finish(60)
    assert finished.code == 0, finished.stderr
    assert [(tmp_path / f"rank{rank}.saved").read_text() for rank in (0, 1)] == ["1", "1"]


@pytest.mark.parametrize("strategy", [pytest.param("ddp", marks=pytest.mark.full), "ddp_fork"])
def test_ctrl_c_during_a_long_operation_still_reaches_the_program(tmp_path, strategy):
    source = f"""
        import hashlib, time
        from pathlib import Path
        from pytorch_lightning.lite import LightningLite

        class Program(LightningLite):
            def run(self):
                start = time.process_time()
                hashlib.pbkdf2_hmac("sha256", b"a", b"b", 200_000)
                rounds = int(200_000 * 2.5 / (time.process_time() - start))
                self.barrier()
                try:
                    Path(f"{{self.global_rank}}.busy").touch()
                    hashlib.pbkdf2_hmac("sha256", b"a", b"b", rounds)  # Native code that no signal interrupts.
                    time.sleep(60)
                except KeyboardInterrupt:
                    Path(f"{{self.global_rank}}.saved").touch()

        Program("cpu", "{strategy}", 2).run()
    """
    with Job([*COMMAND, "run", write(tmp_path / "train.py", source)], tmp_path) as job:
        job.wait_for(lambda: len(list(tmp_path.glob("*.busy"))) == 2)
        os.killpg(job.process.pid, signal.SIGINT)
        job.finish(50)
    assert len(list(tmp_path.glob("*.saved"))) == 2


@pytest.mark.full
def test_a_rank_may_work_on_after_rank_0_has_destroyed_the_group(tmp_path):
    source = """
        import time, torch
        from pytorch_lightning.lite import LightningLite

        class Program(LightningLite):
            def run(self):
                self.barrier()
                if self.global_rank == 0:
                    torch.distributed.destroy_process_group()
                else:
                    time.sleep(5)
                    print("RESULT 1")

        Program("cpu", "ddp", 2).run()
    """
    assert run(write(tmp_path / "train.py", source), cwd=tmp_path).result == 1


def forward_on_rank_0(lite, rank=0):
    """Does not return."""
    model, optimizer = set_up(lite)
    train(lite, model, optimizer)
    if lite.global_rank == rank:
        with torch.no_grad():
            loss_at(lite, model.eval(), 0)
    lite.barrier()


def forward_on_rank_1(lite):
    forward_on_rank_0(lite, 1)


@pytest.mark.parametrize(
    ("engine", "rank"),
    [
        pytest.param("zero3", 0, marks=pytest.mark.deepspeed),
        pytest.param("zero3", 1, marks=[pytest.mark.deepspeed, pytest.mark.full]),
        pytest.param("fsdp", 0, marks=pytest.mark.full),
        pytest.param("fsdp", 1, marks=pytest.mark.full),
    ],
)
def test_a_forward_pass_through_sharded_weights_on_one_rank_does_not_hang(tmp_path, engine, rank):
    loop = (forward_on_rank_0, forward_on_rank_1)[rank]
    finished = run_as_program(measure_all, 2, (engine, loop), cwd=tmp_path, timeout=200)
    assert finished.code == 1
    assert f"rank {rank} began a forward pass that rank {1 - rank} went past" in finished.stderr.splitlines()[-1]


def test_a_rank_that_fails_before_it_meets_the_others_is_named(tmp_path):
    source = """
        import os
        from pytorch_lightning.lite import LightningLite

        if os.environ.get("LOCAL_RANK") == "1":
            raise FileExistsError("runs/first")

        class Program(LightningLite):
            def run(self):
                self.barrier()

        Program("cpu", "ddp", 2).run()
    """
    finished = run(write(tmp_path / "train.py", source), cwd=tmp_path, timeout=100)
    assert finished.code == 1
    assert "FileExistsError: runs/first" in finished.stderr
    assert finished.stderr.endswith("the job ended because rank 1 exited with code 1\n")


def list_standstills():
    causes = {
        "return_early": "finished",
        "evaluate_alone": "is out of step. It waits in `broadcast`",
        "fill_disk": "raised OSError: [Errno 27] File too large",
    }
    quick = {("return_early", "ddp_fork", 0), ("evaluate_alone", "ddp_fork", 0), ("fill_disk", "ddp_fork", 1)}
    for case in itertools.product(causes, ("ddp", "ddp_fork"), (0, 1)):
        yield pytest.param(*case, causes[case[0]], marks=() if case in quick else pytest.mark.full)


@pytest.mark.parametrize(("case", "strategy", "rank", "words"), list(list_standstills()))
def test_the_rank_that_leaves_the_other_waiting_is_named(tmp_path, case, strategy, rank, words):
    assert f"the job ended because rank {rank} {words}" in read_last_line(tmp_path, case, "cpu", strategy, rank)


@pytest.mark.full
def test_a_late_rank_is_awaited_for_the_strategys_timeout(tmp_path):
    assert "but rank 1 did not within 20 s" in read_last_line(tmp_path, "outlast_timeout", "cpu", "ddp", 1)


@pytest.mark.full
def test_a_rank_that_exits_before_run_is_named(tmp_path):
    source = """
        import os
        from pytorch_lightning.lite import LightningLite

        class Program(LightningLite):
            def run(self):
                self.barrier()

        if os.environ.get("LOCAL_RANK") != "1":
            Program("cpu", "ddp", 2).run()
    """
    finished = run(write(tmp_path / "train.py", source), cwd=tmp_path, timeout=100)
    assert finished.code == 1
    assert "rank 1 exited without an error before it reached `run`" in finished.stderr.splitlines()[-1]


def save_after_unusual_collectives():
    """One rank makes more calls to torch than the other, and is then late."""
    value = torch.ones(1)
    for _ in range(3):
        dist.recv(value, 1) if dist.get_rank() == 0 else dist.send(value, 0)
    dist.monitored_barrier()
    time.sleep(4.5 * dist.get_rank())
    return os.path.basename(Checkpoint("late").save({"value": value}))


def test_a_late_rank_is_not_taken_for_one_that_has_skipped_a_save(ranks):
    assert ranks(2).run(save_after_unusual_collectives) == ["ckpt-1"] * 2


def reduce_from_late_thread():
    total, side = torch.ones(1), dist.new_group()
    if dist.get_rank() == 0:
        dist.all_reduce(total, group=side)
    else:
        (timer := threading.Timer(4.5, dist.all_reduce, [total], {"group": side})).start()
    dist.barrier()
    if dist.get_rank() == 1:
        timer.join()
    return total.item()


def test_a_collective_that_another_thread_will_begin_is_awaited(ranks):
    assert ranks(2).run(reduce_from_late_thread) == [2, 2]
