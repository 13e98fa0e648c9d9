"""`load_hf_weights` on real ranks: `weights_cases.py DEVICES ENGINE:CASE...`. A case returns a value for each rank."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from engine_cases import ENGINES, Runner, main
from lightning.fabric.strategies import FSDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from fabric_compat.weights import convert_hf_safetensors_multiprocess, export_hf_safetensors, load_hf_weights
from fabric_compat.weights.live.slices import SliceReader

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from support.hf_folders import CONFIG, EMBEDDING, FUSE, FusedLlama, tensors_in, write_folder

# A mesh keeps heads whole, so there are two KV heads. Nothing else divides by four.
TIED = {**CONFIG, "tie_word_embeddings": True, "num_key_value_heads": 2, "intermediate_size": 6}
SOURCE = write_folder(Path(f"source-{os.getpid()}"), config=TIED)
CONVERTED = convert_hf_safetensors_multiprocess(SOURCE, f"converted-{os.getpid()}", "mindformers", FUSE)
LOADED = {**tensors_in(CONVERTED), "lm_head.weight": tensors_in(CONVERTED)[EMBEDDING]}
TOKENS = torch.arange(10).view(2, 5)


def distance(state, expected):
    assert state.keys() == expected.keys()
    return max(float((each - expected[key]).abs().max()) for key, each in state.items())


def step(model, optimizer, backward):
    optimizer.zero_grad()
    backward(model(TOKENS).square().mean())
    optimizer.step()


def after_one_step():
    (model := FusedLlama(TIED)).load_state_dict(LOADED)
    step(model, torch.optim.SGD(model.parameters(), 0.5), torch.Tensor.backward)
    return model.state_dict()


# Made before any run(), inside which stage 3 partitions every new model.
STEPPED = after_one_step()


def set_up(lite, config=TIED):
    model = FusedLlama(config)
    return lite.setup(model, torch.optim.SGD(model.parameters(), 0.5))


def trained(lite):
    """The step before the load gives an engine weights of its own, which must not come back."""
    model, optimizer = set_up(lite)
    step(model, optimizer, lite.backward)
    assert load_hf_weights(model, SOURCE) == ([], [])
    step(model, optimizer, lite.backward)
    return distance(model.state_dict(), STEPPED)


def distributed(shape, placements_for):
    mesh, model, done = init_device_mesh("cpu", shape), FusedLlama(TIED), {}
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight not in done and not isinstance(layer, torch.nn.RMSNorm):
                done[weight] = torch.nn.Parameter(distribute_tensor(weight.detach(), mesh, placements_for(weight)))
            setattr(layer, name, done.get(weight, weight))
    return model


def measured(model):
    sizes, stock = [], SliceReader._read

    def read(*arguments):
        sizes.append((tensor := stock(*arguments)).numel())
        return tensor

    with mock.patch.object(SliceReader, "_read", read), mock.patch.object(torch.nn.Module, "state_dict", None):
        assert load_hf_weights(model, SOURCE) == ([], [])
    named = getattr(model, "module", model).named_parameters(remove_duplicate=False)
    whole = {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in named}
    return {
        "distance": distance({key: each.detach() for key, each in whole.items()}, LOADED),
        "read": sum(sizes),
        "held": sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in model.parameters()),
        "whole": sum(each.numel() for each in model.parameters()),
    }


def rows(lite):
    """Eleven tokens are cut unevenly, and four ranks also cut through a KV group and through a pair."""
    return measured(distributed((lite.world_size,), lambda weight: [Shard(0)]))


def columns(lite):
    return measured(distributed((lite.world_size,), lambda weight: [Shard(weight.ndim - 1)]))


def two_axes(lite):
    shape = (lite.world_size // 2, 2)
    return measured(distributed(shape, lambda weight: [Shard(1) if weight.ndim > 1 else Replicate(), Shard(0)]))


def three_axes(lite):
    return measured(distributed((1, lite.world_size, 1), lambda weight: [Replicate(), Shard(0), Replicate()]))


def fully_sharded(lite):
    model = fully_shard(FusedLlama(TIED), mesh=init_device_mesh("cpu", (lite.world_size,)))
    model(TOKENS)
    return measured(model)


def fully_sharded_columns(lite):
    """torch's own way to combine the two, in which both axes cut the rows."""
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model")), FusedLlama(TIED)
    for block in model.model.layers:
        plan = {name: ColwiseParallel() for name in ("attention.w_qkv", "feed_forward.w_gate_hidden")}
        parallelize_module(block, mesh["model"], plan)
    return measured(fully_shard(model, mesh=mesh["data"]))


def on_a_mesh(lite, device="cpu"):
    with torch.device(device):
        model = FusedLlama(TIED)
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.5))
    if device == "cpu":  # A pass with gradients leaves weights gathered, and those must not come back.
        model(TOKENS)
    found = measured(model)
    step(model, optimizer, lite.backward)
    return {**found, "after a step": distance(model.state_dict(), STEPPED)}


def from_meta(lite):
    return on_a_mesh(lite, "meta")


def error_of(action):
    try:
        action()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return ""


def misfit(lite):
    model, _ = set_up(lite, {**TIED, "intermediate_size": 8})
    before = {key: each.clone() for key, each in model.state_dict().items()}
    message = error_of(lambda: load_hf_weights(model, SOURCE))
    assert distance(model.state_dict(), before) == 0
    return message


def partial(lite):
    model, mesh = FusedLlama(TIED), init_device_mesh("cpu", (lite.world_size,))
    model.model.norm_out.weight = torch.nn.Parameter(DTensor.from_local(torch.ones(12), mesh, [Partial()]))
    return error_of(lambda: load_hf_weights(model, SOURCE))


def sharded_export(lite):
    state = distributed((lite.world_size,), lambda weight: [Shard(0)]).state_dict()
    return error_of(lambda: export_hf_safetensors(CONVERTED, "exported", weights=state))


def on_one_rank(lite):
    model, _ = set_up(lite)
    return error_of(lambda: load_hf_weights(model, SOURCE)) if lite.is_global_zero else ""


def meshed(shape, first, second, embedding):
    layouts = LayoutMap(DeviceMesh(shape, ["data", "model"]))
    layouts.update({r"(w_qkv|w_gate_hidden)\.weight": first, r"(wo|w2)\.weight": second, "embedding_weight": embedding})
    if "model" in first:
        layouts["(w_qkv|w_gate_hidden)/output"] = ("data", None, "model")
    return ModelParallel(layout_map=layouts, batch_dim_name="data")


def strategy_for(name, devices):
    if name == "split":
        return meshed((devices // 2, 2), ("model", None), (None, "model"), ("model", None))
    if name == "over_data":
        return meshed((devices, 1), ("data", None), (None, "data"), ("data", None))
    if name == "both":
        return meshed((devices // 2, 2), ("model", "data"), ("data", "model"), ("data", None))
    if name == "fsdp_blocks":
        return FSDPStrategy(auto_wrap_policy=lambda module, recurse, **_: recurse or hasattr(module, "attention"))
    return ENGINES[name]() if name in ENGINES else name


def outcome(devices, engine, case):
    def on_every_rank(lite):
        values = [None] * lite.world_size
        torch.distributed.all_gather_object(values, globals()[case](lite))
        return values

    return Runner("cpu", strategy_for(engine, devices), devices).run(on_every_rank)


if __name__ == "__main__":
    main(outcome)
