"""Strategies by name, and a `LightningLite` that runs a function under one. For use on ranks."""

import json
import os
from pathlib import Path

import torch

from oracle import adam, initial_weights, net_with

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


def make_strategy(engine, **config):
    return ENGINES[engine](**config) if engine in ENGINES else engine


def run_under(strategy, function, *args, devices=None, precision="32"):
    """Return `function(lite, *args)`, called inside `run`. By default it uses the ranks that are already running."""
    from engine_runner import Runner  # Its old import works only under `fabric-compat run`.

    devices = devices or torch.distributed.get_world_size()
    return Runner(ACCELERATOR, strategy, devices, precision=precision).run(function, *args)
