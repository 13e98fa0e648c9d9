"""Every strategy by name, for a model whose layers are all in `layers`. For use on ranks with a card each."""

import gc

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.strategies import DeepSpeedStrategy, FSDPStrategy

from fabric_compat.distribution import DeviceMesh, FullyShard, LayoutMap, ModelParallel
from support.caller import Caller
from support.cards import needs_deepspeed


def make_mesh_strategy(axis, rule):
    size = dist.get_world_size()
    layouts = LayoutMap(DeviceMesh((size, 1) if axis == "data" else (1, size), ["data", "model"]))
    layouts.update({r"layers\.\d+\.weight": rule} if rule else {})
    return ModelParallel(layout_map=layouts, batch_dim_name="data")


def make_zero_strategy(stage, offloads=False, **config):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000}
    offload = {"offload_optimizer": {"device": "cpu"}} if offloads else {}
    return DeepSpeedStrategy(config={"zero_optimization": zero | offload, **config})


STRATEGIES = {
    "ddp": lambda: "ddp",
    "ddp_sharded": lambda: "ddp_sharded",
    "fsdp": lambda: FSDPStrategy(auto_wrap_policy={torch.nn.Linear}),
    "fsdp_unwrapped": FSDPStrategy,
    "fsdp_offload": lambda: FSDPStrategy(auto_wrap_policy={torch.nn.Linear}, cpu_offload=True),
    "mesh_averaged": lambda: make_mesh_strategy("data", None),
    "mesh_fully_sharded": lambda: make_mesh_strategy("data", ("data", None)),
    "mesh_every_weight": FullyShard,
    "mesh_tensor_parallel": lambda: make_mesh_strategy("model", ("model", None)),
    **{f"zero{stage}": lambda stage=stage: make_zero_strategy(stage) for stage in range(4)},
    **{f"zero{stage}_offload": lambda stage=stage: make_zero_strategy(stage, True) for stage in (2, 3)},
}


def list_strategies(*, leaving_out=()):
    names = (name for name in STRATEGIES if not name.startswith(tuple(leaving_out)))
    return [pytest.param(name, marks=needs_deepspeed if name.startswith("zero") else ()) for name in names]


def run_on_cards(strategy, precision, function, *args):
    """Return `function(lite, *args)` under the strategy of that name."""
    gc.collect()  # An earlier test's model would otherwise be freed in the middle of a measurement.
    return Caller("cuda", STRATEGIES[strategy](), dist.get_world_size(), precision=precision).run(function, *args)
