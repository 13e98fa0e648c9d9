"""The habits of public `LightningLite` programs that an alias of Fabric gets wrong, on two real processes."""

import json
from types import SimpleNamespace

import pytest

from support import PROGRAMS, free_port, run

pytestmark = pytest.mark.slow

# One step of SGD at rate 1 from a weight of 1, with the gradients 1 and 2 averaged.
AVERAGED = -0.5


@pytest.fixture(scope="module", params=["default", "1.6", "1.7"])
def job(request, tmp_path_factory):
    """One launch for each layout of the wrapper."""
    folder = tmp_path_factory.mktemp("idioms")
    options = ["--lightning", request.param, "--accelerator", "cpu"]
    finished = run(*options, PROGRAMS / "idioms.py", cwd=folder, env={"MASTER_PORT": str(free_port())})
    assert finished.code == 0, finished.stderr
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    found = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    return SimpleNamespace(release=request.param, finished=finished, **found)


def test_saving_and_loading_on_rank_zero_only_keeps_the_ranks_in_step(job):
    assert job.save_on_rank_zero == [[[0, 1], {"step": 1}, ["all-0.pt"]]] * 2


def test_module_module_is_the_model_in_1_6_and_module_is_from_1_7(job):
    expected = ["DistributedDataParallel", "Scale"] if job.release == "1.6" else ["Scale", "NoneType"]
    assert job.module_module == [expected] * 2


def test_checkpoint_keys_are_those_of_the_release(job):
    prefixes = {"default": [""], "1.6": ["_module.module."], "1.7": ["_forward_module.module.", "_original_module."]}
    assert job.checkpoint_keys == [[[f"{prefix}layer.weight" for prefix in prefixes[job.release]], AVERAGED]] * 2


def test_a_namespace_and_a_whole_wrapper_survive_a_checkpoint(job):
    assert job.objects_in_checkpoints == [[0.5, AVERAGED, 0.25]] * 2


def test_a_subclass_keeps_its_own_logger_log_log_dict_and_save(job):
    assert job.name_clashes == [["mine", {"hello": rank}, "best!"] for rank in range(2)]


def test_a_programs_own_grad_scaler_unscales_steps_and_skips(job):
    assert job.own_grad_scaler == [[[AVERAGED, 8], [AVERAGED, 4]]] * 2


def test_setup_works_in_the_constructor_and_before_run(job):
    assert job.work_outside_run == [[AVERAGED, AVERAGED]] * 2


def test_the_lite_object_works_in_other_hands(job):
    weights, samples = zip(*job.passed_around, strict=True)
    assert weights == (AVERAGED, AVERAGED)
    assert (len(samples[0]), sorted(samples[0] + samples[1])) == (2, [0, 1, 2, 3])


def test_results_of_setup_may_be_dropped_nested_or_made_again(job):
    # A model that is called without its wrapper keeps its gradients local, as it always did.
    assert job.results_of_setup == [[-rank, AVERAGED, [AVERAGED, -2]] for rank in range(2)]


def test_model_methods_on_the_wrapper_are_plain_calls_from_1_7(job):
    assert job.model_methods == ([None, None] if job.release == "1.6" else [[1, 1], [2, 2]])


def test_hard_coded_cuda_stays_on_the_cpu_when_told_to(job):
    assert job.hard_coded_cuda == [[1, "cpu"], [2, "cpu"]]
    assert "FC302" in job.finished.stderr


def test_signal_handlers_installed_before_run_stay_in_force(job):
    assert job.signals == [["TERM", "USR1"]] * 2


def test_an_abstract_two_level_subclass_with_lite_as_second_base_and_no_main_guard(job):
    assert job.class_shapes == [[["Trainer", "Base"], "Trainer on 2", True]] * 2


def test_ranks_and_collectives(job):
    for rank, found in enumerate(job.collectives):
        assert found == {
            "place": [rank, rank, 0, 2, rank == 0],
            "broadcast": {"from": 1},
            "all_gather": [[1], [2]],
            "all_reduce": [1.5, 3],
            "no_backward_sync": [rank + 1, 3],
            "rank_zero_first": "01",
        }
    assert [line for line in job.finished.stdout.splitlines() if "printed" in line] == ["printed by 0"]
