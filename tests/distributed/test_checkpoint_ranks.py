"""`Checkpoint` on real ranks, under each strategy. The cases are in `programs/checkpoint_cases.py`."""

import random
import sys

import pytest

from support import PROGRAMS, execute, run

pytestmark = pytest.mark.deepspeed

ENGINES = ("ddp", "ddp_sharded", "fsdp_object", "stock_fsdp", "fsdp2", "zero1", "zero2", "zero3")
RESUMES = [*(f"{each}:resume" for each in ENGINES), "zero3:resume:bf16", "ddp:resume:bf16"]
CROSSINGS = [
    f"{each}:from_{source}"
    for each in ("ddp", "fsdp_object", "fsdp2", "zero3")
    for source in ("ddp", "fsdp_object", "fsdp2", "zero3")
]
OTHERS = (
    *("own_values", "full_disk_on_rank_1", "bad_state_on_rank_1", "damage_on_rank_1", "folders_that_are_not_shared"),
    *("save_on_rank_0", "hosts", "preemption", "large_tensors"),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def results(folder):
    cases = [*RESUMES, *CROSSINGS, *(f"ddp:{each}" for each in OTHERS)]
    return run(PROGRAMS / "checkpoint_cases.py", 2, *cases, cwd=folder).result


@pytest.mark.parametrize("name", RESUMES)
def test_a_resumed_run_is_exact(results, name):
    assert results[name] == 0


@pytest.mark.parametrize("name", CROSSINGS)
def test_a_run_continues_under_another_strategy(results, name):
    assert results[name] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.full)])
def test_a_run_continues_on_another_number_of_processes(results, folder, devices):
    names = [*(f"ddp:from_{each}" for each in ENGINES), "fsdp2:from_fsdp2", "zero3:from_zero3"]
    found = run(PROGRAMS / "checkpoint_cases.py", devices, "ddp:own_values_elsewhere", *names, cwd=folder).result
    report = found.pop("ddp:own_values_elsewhere")
    assert found == dict.fromkeys(names, pytest.approx(0, abs=1e-6))
    for lost in ("the counts of state['total']", "the position of side_state['data']", "the random state"):
        assert lost in report


def test_a_sharded_tensor_is_written_once_and_by_all(results, folder):
    sizes = [each.stat().st_size for each in sorted(folder.glob("fsdp2-32/*/*/*.bin"))]
    whole = next(folder.glob("ddp-32/*/*/rank-0.bin")).stat().st_size
    assert all(0.4 * whole < each < 0.6 * whole for each in sizes)


def test_each_rank_gets_its_own_values_back(results):
    assert results["ddp:own_values"] == [[True, 0, 0, 0, 0, 0, 2], [True, 1, 1, 1, 1, 1, 3]]
    assert results["ddp:large_tensors"] == [[100_000, 2], [100_001, 2]]


def test_a_full_disk_on_one_rank_raises_on_all_and_the_number_is_reused(results):
    error = "OSError: [Errno 28] No space left on device"
    assert results["ddp:full_disk_on_rank_1"] == [[error, error, "full/ckpt-2"]] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [("bad_state_on_rank_1", "TypeError: Cannot serialize"), ("folders_that_are_not_shared", "all machines share")],
)
def test_an_error_reaches_every_rank(results, name, message):
    assert [message in each for each in results[f"ddp:{name}"]] == [True, True]


def test_all_ranks_fall_back_from_damage_that_one_finds(results):
    assert results["ddp:damage_on_rank_1"] == [1, 1]


def test_a_save_on_one_rank_is_an_error(results):
    assert "`Checkpoint.save` needs every rank" in results["ddp:save_on_rank_0"]


def test_hosts_take_their_ids_from_the_group_and_wait_for_nobody(results):
    assert results["ddp:hosts"] == [["hosts-0/ckpt-2", 2], ["hosts-1/ckpt-3", 2]]


def test_a_signal_to_one_rank_makes_all_save_at_that_step(results):
    assert results["ddp:preemption"] == [[[3, 3]] * 3] * 2


def job(folder, *point):
    return execute([sys.executable, PROGRAMS / "killed.py", "run", *point], folder)


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    return job(tmp_path_factory.mktemp("whole")).result


@pytest.mark.parametrize(
    "seed", [each if each < 1 else pytest.param(each, marks=pytest.mark.full) for each in range(50)]
)
def test_a_killed_job_ends_with_the_same_weights(tmp_path, uninterrupted, seed):
    victim = int(seed % 3 == 1)
    point = random.Random(seed).randrange(uninterrupted["events"][victim])
    killed = job(tmp_path, point, victim)
    assert "was killed by SIGKILL" in killed.stderr
    resumed = job(tmp_path).result
    assert resumed["weights"] == uninterrupted["weights"]
    assert resumed["resumed at"] > 0 or point < uninterrupted["events"][victim] / 2
