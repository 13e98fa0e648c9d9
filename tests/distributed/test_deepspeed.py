"""Real DeepSpeed on two CPU processes, against plain torch in one. The cases are in `programs/engine_cases.py`."""

import pytest

from support import PROGRAMS, run

pytestmark = pytest.mark.deepspeed

STAGES = ("zero0", "zero1", "zero2", "zero3")
OFFLOADS = ("offload1", "offload2", "offload3")
TRAINING = (
    *("plain", "accumulation", "accumulation_by_hand", "batch_size_in_config", "two_models", "frozen_models"),
    *("frozen_layer", "clipping_in_config", "clipping", "clipping_by_hand", "clipping_values_by_hand"),
    *("scheduler_before_setup", "scheduler_after_setup", "load_after_setup", "optimizer_state", "resume_from_sample"),
    *("clipping_the_optimizers_group", "idle_groups", "zeroing_the_inner_model", "deepspeeds_own_checkpoint"),
)
NAMES = ("deepspeed", *(f"deepspeed_stage_{each}" for each in (1, 2, 3, "2_offload", "3_offload")))


def cases(engines, *names, marks=()):
    return [pytest.param(f"{engine}:{name}", marks=marks) for engine in engines for name in names]


@pytest.mark.parametrize(
    "case",
    [
        *cases(STAGES, *TRAINING),
        *cases([*STAGES[:3], "offload2"], "clamping_through_data"),
        *cases(OFFLOADS, *TRAINING[:2]),
        *cases(OFFLOADS, *TRAINING[2:], marks=pytest.mark.full),
        *cases(["zero3"], "slow_rank"),
        *cases(["file"], "plain", "accumulation"),
        *cases(["native", *NAMES], "plain"),
    ],
)
def test_weights_are_those_of_plain_torch(outcome):
    assert outcome < 1e-6


@pytest.mark.parametrize("case", [*cases(STAGES, "plain:bf16"), *cases(OFFLOADS, "plain:bf16", marks=pytest.mark.full)])
def test_bf16_is_close_to_plain_torch_and_not_equal(outcome):
    assert 1e-4 < outcome < 2e-2


@pytest.mark.parametrize("case", cases(STAGES, "batch_norm:bf16"))
def test_buffers_are_cast_with_the_weights(outcome):
    assert outcome == "torch.bfloat16"


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("zero2:stepping_the_given_optimizer", "Keep what it returns"),
        ("zero2:saving_the_given_optimizer", "Keep what it returns"),
        ("zero2:copying_the_model", "Copy it before `setup`"),
        ("zero2:adding_a_group", "cannot add or remove a parameter group"),
        ("zero2:optimizer_of_layers", "hands Adafactor flat pieces"),
    ],
)
def test_what_deepspeed_cannot_do_is_said(outcome, message):
    assert message in outcome


RESUMES = ("resume", "resume:bf16", "resume_before_setup")


@pytest.mark.parametrize("case", [*cases(STAGES, *RESUMES), *cases(OFFLOADS, *RESUMES, marks=pytest.mark.full)])
def test_a_resumed_run_is_exact(outcome):
    assert outcome == 0


@pytest.mark.parametrize("case", cases(STAGES[1:], "share_of_state"))
def test_each_rank_holds_half_of_the_optimizer_state(outcome):
    assert 0.45 < outcome < 0.55


@pytest.mark.parametrize(("case", "share"), [("zero2:share_of_new_model", 1), ("zero3:share_of_new_model", 0)])
def test_run_is_inside_the_sharded_context(outcome, share):
    assert outcome == share


@pytest.mark.parametrize(
    ("case", "call"),
    [
        ("zero3:model_state_alone", "model.state_dict()"),
        ("zero3:model_load_alone", "model.load_state_dict()"),
        ("zero1:optimizer_state_alone", "optimizer.state_dict()"),
        ("zero3:optimizer_state_alone", "optimizer.state_dict()"),
    ],
)
def test_a_collective_call_on_one_rank_is_an_error(outcome, call):
    assert f"`{call}` needs every rank" in outcome
    assert "Rank 0 called it, but rank 1 went past it" in outcome


@pytest.mark.parametrize("case", ["zero2:alone_until_timeout"])
def test_the_wait_for_other_ranks_has_a_limit_that_can_be_set(outcome):
    assert "rank 1 did not within 0.5 s" in outcome


@pytest.mark.parametrize("case", ["zero2:model_state_alone", "zero0:optimizer_state_alone"])
def test_state_that_is_not_sharded_needs_no_other_rank(outcome):
    assert outcome == "no error"


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.full)])
def test_a_checkpoint_of_two_processes_resumes_on_another_number(tmp_path, devices):
    names = [f"{stage}:resume_from_sample" for stage in STAGES]
    result = run(PROGRAMS / "engine_cases.py", devices, *names, cwd=tmp_path).result
    assert result == dict.fromkeys(names, pytest.approx(0, abs=1e-6))
