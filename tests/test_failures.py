"""When a rank or its parent fails, every process ends and the first cause is printed last."""

import itertools
import os
import signal

import pytest

from faults import EVENTS, PEERS, STRATEGIES, strike
from support import COMMAND, PROGRAMS, Job, run, write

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
    """The quick run has every launch method with every event, and the peers in turn."""
    for (row, strategy), (column, event) in itertools.product(
        enumerate(STRATEGIES), enumerate(EVENTS + FURTHER_EVENTS)
    ):
        for index, peer in enumerate(PEERS):
            is_quick = event in EVENTS and (row + column) % 2 == index
            yield pytest.param(strategy, event, peer, marks=pytest.mark.slow if is_quick else pytest.mark.full)


@pytest.mark.parametrize(("strategy", "event", "peer"), list(matrix()))
def test_nothing_is_left_and_the_cause_comes_last(tmp_path, strategy, event, peer):
    action, _, victim = event.partition(" ")
    aftermath = strike(tmp_path, strategy, event, peer)

    assert aftermath.seconds is not None, f"a process was left behind:\n{aftermath.stderr}"
    assert aftermath.code not in (0, None)
    assert "fabric-compat: the job ended because" in aftermath.last_line, aftermath.stderr
    assert CAUSES[action].format(victim) in aftermath.last_line, aftermath.stderr
    assert f"rank {victim or 0} " in aftermath.last_line
    assert "gloo/transport" not in aftermath.stderr
    if action == "raise":
        assert aftermath.stderr.count('raise ValueError("the loss is not finite")') == 1
    if victim and peer == "busy":
        assert (tmp_path / f"rank{1 - int(victim)}.unwound").exists(), "the peer's `finally` block did not run"


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_programs_own_handlers_decide(tmp_path, strategy):
    with Job([*COMMAND, "run", PROGRAMS / "handlers.py", strategy], tmp_path) as job:
        job.wait_for(lambda: len(list(tmp_path.glob("rank?.pid"))) == 2)
        for path in tmp_path.glob("rank?.pid"):
            os.kill(int(path.read_text()), signal.SIGUSR1)
        job.wait_for(lambda: len(list(tmp_path.glob("rank?.usr1"))) == 2)
        job.process.terminate()
        finished = job.finish(60)
    assert finished.code == 0, finished.stderr
    assert sorted(path.name for path in tmp_path.glob("*.saved")) == ["rank0.saved", "rank1.saved"]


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


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
@pytest.mark.parametrize("waiting", [0, 1])
def test_a_rank_that_the_other_has_left_in_a_collective_does_not_hang(tmp_path, strategy, waiting):
    source = f"""
        from pytorch_lightning.lite import LightningLite

        class Program(LightningLite):
            def run(self):
                if self.global_rank == {waiting}:
                    self.barrier()

        Program("cpu", "{strategy}", 2).run()
    """
    finished = run(write(tmp_path / "train.py", source), cwd=tmp_path, timeout=100)
    assert finished.code == 1
    assert f"the job ended because rank {waiting} " in finished.stderr.splitlines()[-1]
