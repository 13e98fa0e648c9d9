"""Trains through the engines that shard: `engine_cases.py DEVICES ENGINE:CASE...`. All cases share one launch.

A case is a function of a Lite. Unless it says otherwise it returns weights, to be compared with what the same function
returns for plain torch.
"""

import copy
import json
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from oracle import STEPS, PlainTorch, adam, batch, distance, initial_weights, loss_at, net_with, train
from pytorch_lightning.lite import LightningLite
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

# Made before any run(), inside which stage 3 partitions every new model.
START, OTHER_START = initial_weights(), initial_weights(1)
CRITIC_SIZES = {"inputs": 3, "outputs": 1}
CRITIC_START = initial_weights(2, **CRITIC_SIZES)
ACCELERATOR = os.environ.get("ENGINE_ACCELERATOR", "cpu")


def deepspeed(stage, offload=False, **config):
    from pytorch_lightning.strategies import DeepSpeedStrategy

    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    return DeepSpeedStrategy(config={"zero_optimization": zero, **config})


def deepspeed_from_file(**config):
    from pytorch_lightning.plugins import DeepSpeedPlugin

    path = Path(f"config-{os.getpid()}.json")
    path.write_text(json.dumps({"zero_optimization": {"stage": 2}, **config}, indent=1), "utf-8-sig", newline="\r\n")
    return DeepSpeedPlugin(config=str(path))


def native_deepspeed_subclass():
    from lightning_fabric.strategies import DeepSpeedStrategy

    class Mine(DeepSpeedStrategy):
        def barrier(self, *args, **kwargs):
            super().barrier()

    return Mine(stage=2, allgather_bucket_size=100, reduce_bucket_size=100)


def sharded_object():
    from pytorch_lightning.strategies import DDPShardedStrategy

    return DDPShardedStrategy()


def sharded_spawn_object():
    from pytorch_lightning.plugins import DDPSpawnShardedPlugin

    return DDPSpawnShardedPlugin()


def fsdp_object():
    from lightning_fabric.strategies import FSDPStrategy
    from torch.distributed.fsdp import BackwardPrefetch

    def ends(module, recurse, nonwrapped_numel):
        return recurse or (isinstance(module, torch.nn.Linear) and module.in_features != module.out_features)

    return FSDPStrategy(auto_wrap_policy=ends, backward_prefetch=BackwardPrefetch.BACKWARD_POST)


ENGINES = {
    **{f"zero{stage}": lambda stage=stage, **config: deepspeed(stage, **config) for stage in range(4)},
    **{f"offload{stage}": lambda stage=stage, **config: deepspeed(stage, True, **config) for stage in (1, 2, 3)},
    "file": deepspeed_from_file,
    "native": native_deepspeed_subclass,
    "sharded_object": sharded_object,
    "sharded_spawn_object": sharded_spawn_object,
    "fsdp_object": fsdp_object,
}


def set_up(lite, start=START):
    net = net_with(start)
    return lite.setup(net, adam(net))


def plain(lite):
    return train(lite, *set_up(lite))


def optimizer_after_module(lite):
    """The order that Fabric 1.9 asked for under FSDP."""
    if isinstance(lite, PlainTorch):
        return plain(lite)
    model = lite.setup_module(net_with(START))
    return train(lite, model, lite.setup_optimizers(adam(model)))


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


def clipping_the_optimizers_group(lite):
    model, optimizer = set_up(lite)
    return train(lite, model, optimizer, before_step=lambda: clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5))


def clamping_through_data(lite):
    model, optimizer = set_up(lite)
    return train(
        lite, model, optimizer, after_step=lambda: [each.data.clamp_(-0.2, 0.2) for each in model.parameters()]
    )


def idle_groups(lite):
    """One group is empty and one is frozen. The scheduler has a function for each."""
    net = net_with(START)
    groups = [[], net.first.requires_grad_(False).parameters(), [*net.middle.parameters(), *net.last.parameters()]]
    groups[2].append(net.again.bias)
    model, optimizer = lite.setup(net, torch.optim.Adam([{"params": each} for each in groups], 1e-2, eps=1e-3))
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


class CountingSGD(torch.optim.SGD):
    """Keeps a counter among the parameters' state, as MADGRAD does."""

    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        for weight in (each for group in self.param_groups for each in group["params"]):
            weight.data.sub_(weight.grad, alpha=0.01 / self.state["k"])


def counter_in_the_state(lite):
    net = net_with(START)
    model, optimizer = lite.setup(net, CountingSGD(net.parameters()))
    train(lite, model, optimizer, range(2))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return train(lite, model, optimizer, range(2, STEPS))


def batch_norm(lite):
    """Returns the type of the running mean after a step."""
    net = torch.nn.Sequential(torch.nn.Linear(7, 3), torch.nn.BatchNorm1d(3))
    model, optimizer = lite.setup(net, adam(net))
    train(lite, model, optimizer, range(1))
    return str(net[1].running_mean.dtype)


def deepspeeds_own_checkpoint(lite):
    model, optimizer = set_up(lite)
    train(lite, model, optimizer, range(2))
    if not isinstance(lite, PlainTorch):
        state = {"model": model, "optimizer": optimizer}
        lite.strategy.save_checkpoint("shards", state)
        train(lite, model, optimizer, range(1))
        lite.strategy.load_checkpoint("shards", state, weights_only=False)
    return train(lite, model, optimizer, range(2, STEPS))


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
    return " ".join(str(each.message) for each in caught)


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
        x, y = (each.to(lite.device) for each in batch(step, lite.global_rank, lite.world_size))
        critic_optimizer.zero_grad()
        lite.backward((critic(y) - 1).square().mean(), model=critic)
        critic_optimizer.step()
        optimizer.zero_grad()
        lite.backward((critic(model(x)) - 1).square().mean(), model=model)
        optimizer.step()
    return {**model.state_dict(), **{f"critic.{key}": value for key, value in critic.state_dict().items()}}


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
    return {f"{index}.{key}": value / 10 for index, each in state.items() for key, value in each.items()}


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
    saved = lite.load(Path(__file__).parent.parent / "compat" / "samples" / "format-1" / "deepspeed.pt")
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


def share_of_new_model(lite):
    """Returns how much of a model that is built inside run() is in this process."""
    return sum(map(torch.numel, net_with(START).parameters())) / (sum(map(torch.numel, START.values())) - 13 * 13)


def consolidated_by_hand(lite):
    model, optimizer = set_up(lite)
    train(lite, model, optimizer, range(1))
    optimizer.consolidate_state_dict()
    return len(optimizer.state_dict()["state"]) if lite.is_global_zero else None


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


def model_load_alone(lite):
    return alone(lite, lambda model, optimizer: model.load_state_dict(START))


def optimizer_state_alone(lite):
    return alone(lite, lambda model, optimizer: optimizer.state_dict())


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


def slow_rank(lite):
    """Each rank in turn stands still for longer than the watch takes to look."""
    model, optimizer = set_up(lite)
    turns = iter(range(STEPS))

    def dawdle():
        if next(turns) == lite.global_rank and lite.world_size > 1:
            time.sleep(3)

    return train(lite, model, optimizer, after_step=dawdle)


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


CONFIGS = {
    accumulation: {"gradient_accumulation_steps": 2},
    batch_size_in_config: {"train_batch_size": 8},
    small_loss_scale: {"fp16": {"enabled": True, "initial_scale_power": 6}},
    clipping_in_config: {"gradient_clipping": 0.5},
}


class Runner(LightningLite):
    def run(self, case):
        return case(self)


def outcome(devices, engine, case, precision="32"):
    function = globals()[case]
    strategy = ENGINES[engine](**CONFIGS.get(function, {})) if engine in ENGINES else engine
    result = Runner(ACCELERATOR, strategy, devices, precision=precision).run(function)
    if not isinstance(result, dict):
        return result
    renamed = {key.replace("_module.module.", ""): value for key, value in result.items()}
    return distance(renamed, function(PlainTorch()))


def main(outcome):
    results = {}
    for name in sys.argv[2:]:
        print(name, file=sys.stderr, flush=True)
        try:
            results[name] = outcome(int(sys.argv[1]), *name.split(":"))
        except Exception:
            results[name] = traceback.format_exc()
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print("RESULT", json.dumps(results))


if __name__ == "__main__":
    main(outcome)
