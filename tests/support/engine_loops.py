"""Training loops that several engines are tested with. Each is a function of a Lite.

Unless a loop says otherwise it returns weights, which `measure` compares with those that it reaches under plain torch.
"""

import copy
import os

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from oracle import STEPS, PlainTorch, adam, batch, distance, loss_at, net_with, train
from support import SAMPLES
from support.engines import (
    CRITIC_SIZES,
    CRITIC_START,
    OTHER_START,
    START,
    make_strategy,
    run_under,
    set_up,
)


def plain(lite):
    return train(lite, *set_up(lite))


def accumulation(lite):
    """The engine is configured to take two batches for each step."""
    model, optimizer = set_up(lite)
    if not isinstance(lite, PlainTorch):
        return train(lite, model, optimizer, range(2 * STEPS), after_step=model.zero_grad)
    for step in range(STEPS):
        optimizer.zero_grad()
        ((loss_at(lite, model, 2 * step) + loss_at(lite, model, 2 * step + 1)) / 2).backward()
        optimizer.step()
    return model.state_dict()


def accumulation_by_hand(lite):
    model, optimizer = set_up(lite)
    return train(lite, model, optimizer, before_step=lambda: lite.backward(loss_at(lite, model, 99)))


def batch_size_in_config(lite):
    return plain(lite)


def small_loss_scale(lite):
    return plain(lite)


def clipping_in_config(lite):
    model, optimizer = set_up(lite)
    if isinstance(lite, PlainTorch):
        return train(lite, model, optimizer, before_step=lambda: clip_grad_norm_(model.parameters(), 0.5))
    return train(lite, model, optimizer)


def clipping(lite, clip=None):
    model, optimizer = set_up(lite)
    clip = clip or (lambda model: lite.clip_gradients(model, optimizer, max_norm=0.5))
    norms = []
    weights = train(lite, model, optimizer, before_step=lambda: norms.append(clip(model)))
    return {**weights, "norms": torch.tensor([float(norm or 0) / 10 for norm in norms])}


def clipping_by_hand(lite):
    return clipping(lite, lambda model: clip_grad_norm_(model.parameters(), 0.5))


def clipping_values_by_hand(lite):
    return clipping(lite, lambda model: clip_grad_value_(model.parameters(), 0.05))


def refusal(lite, call):
    net = net_with(START)
    given = adam(net)
    model, optimizer = lite.setup(net, given)
    try:
        call(model, optimizer, given)
    except (RuntimeError, TypeError) as error:
        return str(error)
    return "no error"


def stepping_the_given_optimizer(lite):
    return refusal(lite, lambda model, optimizer, given: given.step())


def saving_the_given_optimizer(lite):
    return refusal(lite, lambda model, optimizer, given: given.state_dict())


def scheduler_before_setup(lite):
    net = net_with(START)
    optimizer = adam(net)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return train(lite, *lite.setup(net, optimizer), after_step=scheduler.step)


def scheduler_after_setup(lite):
    model, optimizer = set_up(lite)
    return train(lite, model, optimizer, after_step=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5).step)


def load_after_setup(lite):
    model, optimizer = set_up(lite, OTHER_START)
    train(lite, model, optimizer, range(1))
    model.load_state_dict(START)
    return train(lite, model, optimizer)


def two_models(lite):
    """The first model's loss also leaves gradients in the second, which `zero_grad` has to remove."""
    model, optimizer = set_up(lite)
    net = net_with(CRITIC_START, **CRITIC_SIZES)
    critic, critic_optimizer = lite.setup(net, adam(net))
    for step in range(STEPS):
        x, y = (tensor.to(lite.device) for tensor in batch(step, lite.global_rank, lite.world_size))
        critic_optimizer.zero_grad()
        lite.backward((critic(y) - 1).square().mean(), model=critic)
        critic_optimizer.step()
        optimizer.zero_grad()
        lite.backward((critic(model(x)) - 1).square().mean(), model=model)
        optimizer.step()
    return {**model.state_dict(), **{f"critic.{key}": value for key, value in critic.state_dict().items()}}


def frozen_layer(lite):
    net = net_with(START)
    net.first.requires_grad_(False)
    model, optimizer = lite.setup(net, adam(net))
    train(lite, model, optimizer, range(2))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return train(lite, model, optimizer, range(2, STEPS))


def optimizer_state(lite):
    """It is that of the plain optimizer, on every rank."""
    model, optimizer = set_up(lite)
    train(lite, model, optimizer)
    state = optimizer.state_dict()["state"]
    return {f"{index}.{key}": value / 10 for index, values in state.items() for key, value in values.items()}


def saved_halfway(lite):
    model, optimizer = set_up(lite)
    train(lite, model, optimizer, range(2))
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "history": np.arange(3)}
    if lite.is_global_zero:
        lite.save(content, "halfway.pt")
    lite.barrier()
    loaded = lite.load("halfway.pt")
    return loaded, train(lite, model, optimizer, range(2, STEPS))


def resume(lite):
    """Returns the distance from the run that was not interrupted."""
    saved, uninterrupted = saved_halfway(lite)
    model, optimizer = set_up(lite, OTHER_START)
    optimizer.load_state_dict(saved["optimizer"])
    model.load_state_dict(saved["model"])
    return distance(train(lite, model, optimizer, range(2, STEPS)), uninterrupted)


def resume_before_setup(lite):
    saved, uninterrupted = saved_halfway(lite)
    net = net_with(saved["model"])
    optimizer = adam(net)
    optimizer.load_state_dict(saved["optimizer"])
    return distance(train(lite, *lite.setup(net, optimizer), range(2, STEPS)), uninterrupted)


def resume_from_sample(lite):
    """The sample is the middle of the same run, written at stage 3 on two processes."""
    if isinstance(lite, PlainTorch):
        return plain(lite)
    saved = lite.load(SAMPLES / "format-1" / "deepspeed.pt")
    model, optimizer = set_up(lite, OTHER_START)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return train(lite, model, optimizer, range(2, STEPS))


def share_of_state(lite):
    """Returns the largest share of the optimizer's state that a rank holds."""
    model, optimizer = set_up(lite)
    train(lite, model, optimizer, range(1))
    held = sum(state["exp_avg"].numel() for state in optimizer.state.values() if state)
    return lite.all_gather(held).max().item() / (sum(map(torch.numel, START.values())) - 13 * 13)


def alone(lite, call, meanwhile=lambda: None):
    """Returns the error of a call that only rank 0 makes. Afterwards the same call works on all ranks."""
    model, optimizer = set_up(lite)
    train(lite, model, optimizer, range(1))
    message = "no error"
    if lite.is_global_zero:
        try:
            call(model, optimizer)
        except RuntimeError as error:
            message = str(error)
    else:
        meanwhile()
    lite.barrier()
    os.environ.pop("FABRIC_COMPAT_COLLECTIVE_TIMEOUT", None)
    call(model, optimizer)
    return message


def model_state_alone(lite):
    return alone(lite, lambda model, optimizer: model.state_dict())


def optimizer_state_alone(lite):
    return alone(lite, lambda model, optimizer: optimizer.state_dict())


CONFIGS = {
    accumulation: {"gradient_accumulation_steps": 2},
    batch_size_in_config: {"train_batch_size": 8},
    small_loss_scale: {"fp16": {"enabled": True, "initial_scale_power": 6}},
    clipping_in_config: {"gradient_clipping": 0.5},
}


def measure(engine, loop, precision="32", devices=None):
    """Run the loop under an engine. Return the distance from plain torch if it gives weights, and else its result."""
    result = run_under(make_strategy(engine, **CONFIGS.get(loop, {})), loop, devices=devices, precision=precision)
    if not isinstance(result, dict):
        return result
    renamed = {key.replace("_module.module.", ""): value for key, value in result.items()}
    return distance(renamed, loop(PlainTorch()))


def measure_all(devices, *cases):
    """`measure` each case on ranks that the first one starts."""
    return [measure(*case, devices=devices) for case in cases]


def cases(engines, *loops, marks=()):
    return [
        pytest.param(engine, loop, marks=marks, id=f"{engine}-{loop.__name__}") for engine in engines for loop in loops
    ]
