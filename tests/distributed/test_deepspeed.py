"""Real DeepSpeed on two CPU processes, against plain torch in one."""

import copy
import os
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from fabric_compat import Lite
from oracle import STEPS, PlainTorch, adam, batch, loss_at, net_with, train
from support.engine_loops import (
    accumulation,
    accumulation_by_hand,
    alone,
    batch_size_in_config,
    cases,
    clipping,
    clipping_by_hand,
    clipping_in_config,
    clipping_values_by_hand,
    frozen_layer,
    load_after_setup,
    measure,
    measure_all,
    model_state_alone,
    optimizer_state,
    optimizer_state_alone,
    plain,
    refusal,
    resume,
    resume_before_setup,
    resume_from_sample,
    saving_the_given_optimizer,
    scheduler_after_setup,
    scheduler_before_setup,
    share_of_state,
    stepping_the_given_optimizer,
    two_models,
)
from support.engines import (
    CRITIC_SIZES,
    CRITIC_START,
    OTHER_START,
    START,
    set_up,
)
from support.ranks import run_as_program

pytestmark = pytest.mark.deepspeed
full = pytest.mark.full

STAGES = ("zero0", "zero1", "zero2", "zero3")
OFFLOADS = ("offload1", "offload2", "offload3")
NAMES = ("deepspeed", *(f"deepspeed_stage_{stage}" for stage in (1, 2, 3, "2_offload", "3_offload")))


def frozen_models(lite):
    model, optimizer = set_up(lite)
    teacher = lite.setup(net_with(OTHER_START).requires_grad_(False))
    judge = lite.setup(net_with(CRITIC_START, **CRITIC_SIZES).requires_grad_(False))
    for step in range(STEPS):
        x = batch(step, lite.global_rank, lite.world_size)[0].to(lite.device)
        optimizer.zero_grad()
        lite.backward(judge(model(x) - teacher(x)).square().mean())
        optimizer.step()
    return model.state_dict()


def clipping_the_optimizers_group(lite):
    model, optimizer = set_up(lite)
    return train(lite, model, optimizer, before_step=lambda: clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5))


def clamping_through_data(lite):
    model, optimizer = set_up(lite)
    return train(
        lite, model, optimizer, after_step=lambda: [param.data.clamp_(-0.2, 0.2) for param in model.parameters()]
    )


def idle_groups(lite):
    """One group is empty and one is frozen. The scheduler has a function for each."""
    net = net_with(START)
    groups = [[], net.first.requires_grad_(False).parameters(), [*net.middle.parameters(), *net.last.parameters()]]
    groups[2].append(net.again.bias)
    model, optimizer = lite.setup(net, torch.optim.Adam([{"params": group} for group in groups], 1e-2, eps=1e-3))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step, k=k: k**step for k in (0.1, 0.3, 0.5)])
    train(lite, model, optimizer, range(2), after_step=scheduler.step)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return train(lite, model, optimizer, range(2, STEPS), after_step=scheduler.step)


def zeroing_the_inner_model(lite):
    net = net_with(START)
    model, optimizer = lite.setup(net, adam(net))
    for step in range(STEPS):
        lite.backward(loss_at(lite, model, 99))
        net.zero_grad()
        lite.backward(loss_at(lite, model, step))
        optimizer.step()
    return model.state_dict()


def deepspeeds_own_checkpoint(lite):
    model, optimizer = set_up(lite)
    train(lite, model, optimizer, range(2))
    if not isinstance(lite, PlainTorch):
        state = {"model": model, "optimizer": optimizer}
        lite.strategy.save_checkpoint("shards", state)
        train(lite, model, optimizer, range(1))
        lite.strategy.load_checkpoint("shards", state, weights_only=False)
    return train(lite, model, optimizer, range(2, STEPS))


def slow_rank(lite):
    """Each rank in turn stands still for longer than the watch takes to look."""
    model, optimizer = set_up(lite)
    turns = iter(range(STEPS))

    def dawdle():
        if next(turns) == lite.global_rank and lite.world_size > 1:
            time.sleep(3)

    return train(lite, model, optimizer, after_step=dawdle)


TRAINING = (
    *(plain, accumulation, accumulation_by_hand, batch_size_in_config, two_models, frozen_models),
    *(frozen_layer, clipping_in_config, clipping, clipping_by_hand, clipping_values_by_hand),
    *(scheduler_before_setup, scheduler_after_setup, load_after_setup, optimizer_state, resume_from_sample),
    *(clipping_the_optimizers_group, idle_groups, zeroing_the_inner_model, deepspeeds_own_checkpoint),
)


@pytest.mark.parametrize(
    ("engine", "loop"),
    [
        *cases(STAGES, *TRAINING),
        *cases([*STAGES[:3], "offload2"], clamping_through_data),
        *cases(OFFLOADS, *TRAINING[:2]),
        *cases(OFFLOADS, *TRAINING[2:], marks=full),
        *cases(["zero3"], slow_rank),
        *cases(["file"], plain, accumulation),
        *cases(["native", *NAMES], plain),
    ],
)
def test_weights_are_those_of_plain_torch(ranks, engine, loop):
    assert max(ranks(2).run(measure, engine, loop)) < 1e-6


@pytest.mark.parametrize(("engine", "loop"), [*cases(STAGES, plain), *cases(OFFLOADS, plain, marks=full)])
def test_bf16_is_close_to_plain_torch_and_not_equal(ranks, engine, loop):
    assert 1e-4 < ranks(2).run(measure, engine, loop, "bf16")[0] < 2e-2


def batch_norm(lite):
    """Returns the type of the running mean after a step."""
    net = torch.nn.Sequential(torch.nn.Linear(7, 3), torch.nn.BatchNorm1d(3))
    model, optimizer = lite.setup(net, adam(net))
    train(lite, model, optimizer, range(1))
    return str(net[1].running_mean.dtype)


@pytest.mark.parametrize("engine", STAGES)
def test_buffers_are_cast_with_the_weights(ranks, engine):
    assert ranks(2).run(measure, engine, batch_norm, "bf16") == ["torch.bfloat16"] * 2


def copying_the_model(lite):
    return refusal(lite, lambda model, optimizer, given: copy.deepcopy(model))


def adding_a_group(lite):
    def call(model, optimizer, given):
        optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
        train(lite, model, optimizer)

    return refusal(lite, call)


def optimizer_of_layers(lite):
    """Returns the warnings."""
    net = net_with(START)
    with warnings.catch_warnings(record=True) as caught:
        lite.setup(net, torch.optim.Adafactor(net.parameters()))
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (stepping_the_given_optimizer, "Keep what it returns"),
        (saving_the_given_optimizer, "Keep what it returns"),
        (copying_the_model, "Copy it before `setup`"),
        (adding_a_group, "cannot add or remove a parameter group"),
        (optimizer_of_layers, "hands Adafactor flat pieces"),
    ],
)
def test_what_deepspeed_cannot_do_is_said(ranks, loop, message):
    assert message in ranks(2).run(measure, "zero2", loop)[0]


def test_compiling_is_refused_at_once():
    with pytest.raises(ValueError, match="not with DeepSpeedStrategy"):
        Lite("cpu", "deepspeed_stage_2", 2, release="2", compile=True)


@pytest.mark.parametrize(("loop", "precision"), [(resume, "32"), (resume, "bf16"), (resume_before_setup, "32")])
@pytest.mark.parametrize("engine", [*STAGES, *(pytest.param(engine, marks=full) for engine in OFFLOADS)])
def test_a_resumed_run_is_exact(ranks, engine, loop, precision):
    assert ranks(2).run(measure, engine, loop, precision) == [0, 0]


@pytest.mark.parametrize("engine", STAGES[1:])
def test_each_rank_holds_half_of_the_optimizer_state(ranks, engine):
    assert 0.45 < ranks(2).run(measure, engine, share_of_state)[0] < 0.55


def share_of_new_model(lite):
    """Returns how much of a model that is built inside run() is in this process."""
    return sum(map(torch.numel, net_with(START).parameters())) / (sum(map(torch.numel, START.values())) - 13 * 13)


@pytest.mark.parametrize(("engine", "share"), [("zero2", 1), ("zero3", 0)])
def test_run_is_inside_the_sharded_context(ranks, engine, share):
    assert ranks(2).run(measure, engine, share_of_new_model) == [share, share]


def model_load_alone(lite):
    return alone(lite, lambda model, optimizer: model.load_state_dict(START))


@pytest.mark.parametrize(
    ("engine", "loop", "call"),
    [
        ("zero3", model_state_alone, "model.state_dict()"),
        ("zero3", model_load_alone, "model.load_state_dict()"),
        ("zero1", optimizer_state_alone, "optimizer.state_dict()"),
        ("zero3", optimizer_state_alone, "optimizer.state_dict()"),
    ],
)
def test_a_collective_call_on_one_rank_is_an_error(ranks, engine, loop, call):
    message = ranks(2).run(measure, engine, loop)[0]
    assert f"`{call}` needs every rank" in message
    assert "Rank 0 called it, but rank 1 went past it" in message


def alone_until_timeout(lite):
    os.environ["FABRIC_COMPAT_COLLECTIVE_TIMEOUT"] = "0.5"
    done = Path("rank 0 has given up")
    done.unlink(missing_ok=True)

    def call(model, optimizer):
        try:
            optimizer.state_dict()
        finally:
            done.touch()

    def wait():
        while not done.exists():
            time.sleep(0.1)

    return alone(lite, call, wait)


def test_the_wait_for_other_ranks_has_a_limit_that_can_be_set(ranks):
    assert "rank 1 did not within 0.5 s" in ranks(2).run(measure, "zero2", alone_until_timeout)[0]


@pytest.mark.parametrize(("engine", "loop"), [("zero2", model_state_alone), ("zero0", optimizer_state_alone)])
def test_state_that_is_not_sharded_needs_no_other_rank(ranks, engine, loop):
    assert ranks(2).run(measure, engine, loop)[0] == "no error"


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=full)])
def test_a_checkpoint_of_two_processes_resumes_on_another_number(tmp_path, devices):
    finished = run_as_program(measure_all, devices, *((stage, resume_from_sample) for stage in STAGES), cwd=tmp_path)
    assert finished.result == pytest.approx([0] * len(STAGES), abs=1e-6)
