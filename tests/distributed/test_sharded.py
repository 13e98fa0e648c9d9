"""The sharded strategies and FSDP on two CPU processes, against plain torch in one."""

import pytest

from support import PROGRAMS, run

ENGINES = ("ddp_sharded", "fsdp", "fsdp_object")
TRAINING = (
    *("plain", "accumulation_by_hand", "frozen_layer", "load_after_setup", "clipping", "clipping_by_hand"),
    *("clipping_values_by_hand", "scheduler_before_setup", "scheduler_after_setup", "optimizer_after_module"),
)


def cases(engines, *names):
    return [f"{engine}:{name}" for engine in engines for name in names]


@pytest.mark.parametrize(
    "case",
    [
        *cases(ENGINES, *TRAINING),
        *cases(["ddp_sharded"], "optimizer_state", "resume_from_sample", "two_models", "counter_in_the_state"),
        *cases(["sharded_object", "ddp_sharded_find_unused_parameters_false", "fsdp_full_shard_offload"], "plain"),
    ],
)
def test_weights_are_those_of_plain_torch(outcome):
    assert outcome < 1e-6


@pytest.mark.parametrize("case", cases(ENGINES, "plain:bf16"))
def test_bf16_is_close_to_plain_torch_and_not_equal(outcome):
    assert 1e-5 < outcome < 2e-2


@pytest.mark.parametrize("case", [*cases(ENGINES, "resume", "resume:bf16"), "ddp_sharded:resume_before_setup"])
def test_a_resumed_run_is_exact(outcome):
    assert outcome == 0


@pytest.mark.parametrize("case", cases([*ENGINES, "sharded_object"], "share_of_state"))
def test_no_rank_holds_all_of_the_optimizer_state(outcome):
    assert 0.45 < outcome < 0.6


@pytest.mark.parametrize("case", [*cases(ENGINES, "optimizer_state_alone"), "fsdp:model_state_alone"])
def test_a_collective_call_on_one_rank_is_an_error(outcome):
    assert "state_dict()` needs every rank" in outcome
    assert "rank 1 went past it" in outcome


@pytest.mark.parametrize("case", cases(["ddp_sharded"], "stepping_the_given_optimizer", "saving_the_given_optimizer"))
def test_the_optimizer_that_went_into_setup_is_refused(outcome):
    assert "Keep what it returns" in outcome


@pytest.mark.parametrize("case", ["ddp_sharded:consolidated_by_hand"])
def test_state_that_was_consolidated_needs_no_other_rank(outcome):
    assert outcome == 7


@pytest.mark.parametrize("engine", ["ddp_sharded_spawn", pytest.param("sharded_spawn_object", marks=pytest.mark.full)])
@pytest.mark.slow
def test_the_spawn_form_trains_and_shards(tmp_path, engine):
    plain, share = run(
        PROGRAMS / "engine_cases.py", 2, *cases([engine], "plain", "share_of_state"), cwd=tmp_path
    ).result.values()
    assert plain < 1e-6
    assert 0.45 < share < 0.6
