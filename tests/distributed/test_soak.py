"""Seeded jobs beside a busy process. A healthy one is left alone, and a faulty one ends with the right rank named."""

import json
import random
import sys

import pytest

from soak import DELAYS, Steps
from support import COMMAND, PROGRAMS, Job, wait_until
from support.cards import ALL_CARDS, COUNT, IS_SIMULATED

STEPS = [name for name in vars(Steps) if not name.startswith("_")]
# The monitor ends a deadlocked job after about three seconds, so a rank that is this late would show a false alarm.
LONG_SECONDS = 4.5
# For the rest of the steps and the end of every process. torch's own timeouts are 10 and 30 minutes.
PATIENCE_SECONDS = 45
CAUSES = {
    "raise": "raised ValueError: the loss is not finite",
    "exit": "exited with code 7",
    "kill": "was killed",
    "crash": "was killed",
    "return": "",  # The words depend on the call in which the others wait.
    "fill the disk": "File too large",
    "wait alone": "is out of step",
}


def make_plan(seed, fault=None):
    """Return the job of a seed. Every third is on simulated cards, where collectives return at once."""
    draw = random.Random(seed)
    is_on_cards = seed % 3 == 0 and IS_SIMULATED and COUNT > 0
    ranks = 3 if fault == "wait alone" else draw.choice([2, 2, 3])  # Of two ranks, either could be the odd one.
    names = [*draw.sample(STEPS, 5), STEPS[seed % len(STEPS)]]
    steps = [[name, draw.randrange(ranks), draw.choice(list(DELAYS)), draw.uniform(0, 0.9) ** 3] for name in names]
    plan = {"fault": fault, "fault_place": None, "last_rank": draw.randrange(ranks)}
    plan |= {"last_delay": draw.choice(list(DELAYS)), "last_seconds": LONG_SECONDS * (seed % 5 == 0)}
    if fault is None:
        steps[-1][-1] = LONG_SECONDS
        draw.shuffle(steps)
    else:
        steps += [["save", 0, "sleep", 0], ["all_reduce", 0, "sleep", 0], ["barrier", 0, "sleep", 0]]
        place = len(names) + 1 if fault == "wait alone" else draw.randrange(len(names) + 1)
        plan["fault_place"] = [draw.randrange(ranks), place]
    strategy = draw.choices(["ddp_fork", "ddp", "ddp_spawn"], [6, 3, 1])[0]
    return {**plan, "steps": steps, "ranks": ranks, "strategy": strategy, "accelerator": ("cpu", "cuda")[is_on_cards]}


def carry_out(plan, folder):
    cards = {**ALL_CARDS, "FAKE_CUDA": "3", "CUDA_VISIBLE_DEVICES": None} if plan["accelerator"] == "cuda" else {}
    command = [*COMMAND, "run", "--lightning", "2", PROGRAMS / "soak.py", json.dumps(plan)]
    with (
        Job([sys.executable, "-c", "import os\nos.nice(5)\nwhile True: pass"], folder),
        Job(command, folder, {**cards, "TESTS_QUICK_EXIT": None}) as job,
    ):
        wait_until(lambda: (folder / "struck").exists() or job.process.poll() is not None, 180)
        assert wait_until(lambda: not job.survivors(), PATIENCE_SECONDS), f"the job has not ended:\n{job.stderr}"
        return job.finish()


@pytest.mark.full
@pytest.mark.parametrize("seed", range(50))
def test_a_healthy_job_is_neither_stopped_nor_warned(tmp_path, seed):
    plan = make_plan(seed)
    finished = carry_out(plan, tmp_path)
    assert sorted(finished.results) == list(range(plan["ranks"]))
    alarms = ("fabric-compat: after", "the job ended", "Traceback", "frame #", "Exception", "[W", "[E", "Warning")
    assert not [word for word in alarms if word in finished.stderr], finished.stderr


@pytest.mark.full
@pytest.mark.parametrize("seed", range(50, 100))
def test_a_faulty_job_ends_with_the_rank_named_last(tmp_path, seed):
    plan = make_plan(seed, list(CAUSES)[seed % len(CAUSES)])
    finished = carry_out(plan, tmp_path)
    last_line = finished.stderr.strip().rpartition("\n")[2]
    assert finished.code != 0, plan
    assert f"fabric-compat: the job ended because rank {plan['fault_place'][0]} " in last_line, (plan, finished.stderr)
    assert CAUSES[plan["fault"]] in last_line, (plan, finished.stderr)
