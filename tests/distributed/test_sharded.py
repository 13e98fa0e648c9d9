"""The sharded strategies and FSDP on two CPU processes, against plain torch in one."""

import copy

import pytest
import torch

from oracle import STEPS, PlainTorch, adam, net_with, train
from support.engine_loops import (
    accumulation_by_hand,
    cases,
    clipping,
    clipping_by_hand,
    clipping_values_by_hand,
    frozen_layer,
    load_after_setup,
    measure,
    measure_all,
    model_state_alone,
    optimizer_state,
    optimizer_state_alone,
    plain,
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
    START,
    set_up,
)
from support.ranks import run_as_program

ENGINES = ("ddp_sharded", "fsdp", "fsdp_object")


def optimizer_after_module(lite):
    """The order that Fabric 1.9 asked for under FSDP."""
    if isinstance(lite, PlainTorch):
        return plain(lite)
    model = lite.setup_module(net_with(START))
    return train(lite, model, lite.setup_optimizers(adam(model)))


class CountingSGD(torch.optim.SGD):
    """Keeps a counter among the parameters' state, as MADGRAD does."""

    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        for weight in (param for group in self.param_groups for param in group["params"]):
            weight.data.sub_(weight.grad, alpha=0.01 / self.state["k"])


def counter_in_the_state(lite):
    net = net_with(START)
    model, optimizer = lite.setup(net, CountingSGD(net.parameters()))
    train(lite, model, optimizer, range(2))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return train(lite, model, optimizer, range(2, STEPS))


TRAINING = (
    *(plain, accumulation_by_hand, frozen_layer, load_after_setup, clipping, clipping_by_hand),
    *(clipping_values_by_hand, scheduler_before_setup, scheduler_after_setup, optimizer_after_module),
)


@pytest.mark.parametrize(
    ("engine", "loop"),
    [
        *cases(ENGINES, *TRAINING),
        *cases(["ddp_sharded"], optimizer_state, resume_from_sample, two_models, counter_in_the_state),
        *cases(["sharded_object", "ddp_sharded_find_unused_parameters_false", "fsdp_full_shard_offload"], plain),
    ],
)
def test_weights_are_those_of_plain_torch(ranks, engine, loop):
    assert max(ranks(2).run(measure, engine, loop)) < 1e-6


@pytest.mark.parametrize("engine", ENGINES)
def test_bf16_is_close_to_plain_torch_and_not_equal(ranks, engine):
    assert 1e-5 < ranks(2).run(measure, engine, plain, "bf16")[0] < 2e-2


@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_resumed_run_is_exact(ranks, engine, precision):
    assert ranks(2).run(measure, engine, resume, precision) == [0, 0]


def test_state_that_was_loaded_before_setup_resumes_exactly(ranks):
    assert ranks(2).run(measure, "ddp_sharded", resume_before_setup) == [0, 0]


@pytest.mark.parametrize("engine", [*ENGINES, "sharded_object"])
def test_no_rank_holds_all_of_the_optimizer_state(ranks, engine):
    assert 0.45 < ranks(2).run(measure, engine, share_of_state)[0] < 0.6


@pytest.mark.parametrize(
    ("engine", "loop"), [*cases(ENGINES, optimizer_state_alone), *cases(["fsdp"], model_state_alone)]
)
def test_a_collective_call_on_one_rank_is_an_error(ranks, engine, loop):
    message = ranks(2).run(measure, engine, loop)[0]
    assert "state_dict()` needs every rank" in message
    assert "rank 1 went past it" in message


@pytest.mark.parametrize("loop", [stepping_the_given_optimizer, saving_the_given_optimizer])
def test_the_optimizer_that_went_into_setup_is_refused(ranks, loop):
    assert "Keep what it returns" in ranks(2).run(measure, "ddp_sharded", loop)[0]


def consolidated_by_hand(lite):
    model, optimizer = set_up(lite)
    train(lite, model, optimizer, range(1))
    optimizer.consolidate_state_dict()
    return len(optimizer.state_dict()["state"]) if lite.is_global_zero else None


def test_state_that_was_consolidated_needs_no_other_rank(ranks):
    assert ranks(2).run(measure, "ddp_sharded", consolidated_by_hand)[0] == 7


@pytest.mark.full
@pytest.mark.parametrize("engine", ["ddp_sharded_spawn", pytest.param("sharded_spawn_object", marks=pytest.mark.full)])
def test_the_spawn_form_trains_and_shards(tmp_path, engine):
    error, share = run_as_program(measure_all, 2, (engine, plain), (engine, share_of_state), cwd=tmp_path).result
    assert error < 1e-6
    assert 0.45 < share < 0.6
