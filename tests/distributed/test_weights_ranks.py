"""`load_hf_weights` on real ranks, under each engine."""

import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.fabric.strategies import FSDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from fabric_compat.distribution import DeviceMesh, LayoutMap, ModelParallel
from fabric_compat.weights import convert_hf_safetensors_multiprocess, export_hf_safetensors, load_hf_weights
from fabric_compat.weights.live.slices import SliceReader
from support.engines import make_strategy, run_under
from support.errors import describe_error
from support.hf_folders import CONFIG, EMBEDDING, FUSE, FusedLlama, tensors_in, write_folder

pytestmark = [pytest.mark.slow, pytest.mark.deepspeed]

# A mesh keeps heads whole, so there are two KV heads. Nothing else divides by four.
TIED = {**CONFIG, "tie_word_embeddings": True, "num_key_value_heads": 2, "intermediate_size": 6}


TOKENS = torch.arange(10).view(2, 5)


def distance(state, expected):
    assert state.keys() == expected.keys()
    return max(float((tensor - expected[key]).abs().max()) for key, tensor in state.items())


def step(model, optimizer, backward):
    optimizer.zero_grad()
    backward(model(TOKENS).square().mean())
    optimizer.step()


@cache
def reference():
    """This process's folders, the weights in them, and the weights after one step of plain torch."""
    source = write_folder(Path(f"source-{os.getpid()}"), config=TIED)
    converted = convert_hf_safetensors_multiprocess(source, f"converted-{os.getpid()}", "mindformers", FUSE)
    loaded = {**tensors_in(converted), "lm_head.weight": tensors_in(converted)[EMBEDDING]}
    (model := FusedLlama(TIED)).load_state_dict(loaded)
    step(model, torch.optim.SGD(model.parameters(), 0.5), torch.Tensor.backward)
    return SimpleNamespace(source=source, converted=converted, loaded=loaded, stepped=model.state_dict())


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
    return make_strategy(name)


def under(engine, function):
    reference()  # Before `run`, inside which stage 3 partitions every new model.
    return run_under(strategy_for(engine, torch.distributed.get_world_size()), function)


def set_up(lite, config=TIED):
    model = FusedLlama(config)
    return lite.setup(model, torch.optim.SGD(model.parameters(), 0.5))


def trained(lite):
    """The step before the load gives an engine weights of its own, which must not come back."""
    model, optimizer = set_up(lite)
    step(model, optimizer, lite.backward)
    assert load_hf_weights(model, reference().source) == ([], [])
    step(model, optimizer, lite.backward)
    return distance(model.state_dict(), reference().stepped)


@pytest.mark.parametrize("engine", ["ddp", "ddp_sharded", "fsdp", "fsdp_blocks", "zero1", "zero2", "zero3"])
def test_training_goes_on_from_the_loaded_weights(ranks, engine):
    assert ranks(2).run(under, engine, trained) == pytest.approx([0, 0], abs=1e-5)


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
        assert load_hf_weights(model, reference().source) == ([], [])
    named = getattr(model, "module", model).named_parameters(remove_duplicate=False)
    whole = {key: param.full_tensor() if isinstance(param, DTensor) else param for key, param in named}
    return {
        "distance": distance({key: tensor.detach() for key, tensor in whole.items()}, reference().loaded),
        "read": sum(sizes),
        "held": sum(
            (param.to_local() if isinstance(param, DTensor) else param).numel() for param in model.parameters()
        ),
        "whole": sum(param.numel() for param in model.parameters()),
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
    return {**found, "after a step": distance(model.state_dict(), reference().stepped)}


def from_meta(lite):
    return on_a_mesh(lite, "meta")


@pytest.mark.parametrize(
    ("count", "engine", "load"),
    [
        *((2, "ddp", load) for load in (rows, columns, two_axes, three_axes, fully_sharded)),
        *((2, rules, load) for rules in ("split", "over_data") for load in (on_a_mesh, from_meta)),
        *(pytest.param(4, "ddp", load, marks=pytest.mark.full) for load in (two_axes, rows, fully_sharded_columns)),
        *(pytest.param(4, rules, from_meta, marks=pytest.mark.full) for rules in ("split", "both")),
    ],
)
def test_each_rank_reads_its_slice_and_no_more(ranks, count, engine, load):
    for found in ranks(count).run(under, engine, load):
        assert found["distance"] == 0
        assert found["read"] == found["held"] < found["whole"]
        assert found.get("after a step", 0) < 1e-5


def misfit(lite):
    model, _ = set_up(lite, {**TIED, "intermediate_size": 8})
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    message = describe_error(lambda: load_hf_weights(model, reference().source))
    assert distance(model.state_dict(), before) == 0
    return message


def partial(lite):
    model, mesh = FusedLlama(TIED), init_device_mesh("cpu", (lite.world_size,))
    model.model.norm_out.weight = torch.nn.Parameter(DTensor.from_local(torch.ones(12), mesh, [Partial()]))
    return describe_error(lambda: load_hf_weights(model, reference().source))


def sharded_export(lite):
    state = distributed((lite.world_size,), lambda weight: [Shard(0)]).state_dict()
    return describe_error(lambda: export_hf_safetensors(reference().converted, "exported", weights=state))


@pytest.mark.parametrize(
    ("engine", "mistake", "message"),
    [
        ("fsdp", misfit, "in the model and"),
        ("zero3", misfit, "in the model and"),
        ("ddp", partial, "Only Shard and Replicate"),
        ("ddp", sharded_export, "is sharded. Gather it"),
    ],
)
def test_every_rank_refuses(ranks, engine, mistake, message):
    errors = ranks(2).run(under, engine, mistake)
    assert [message in error for error in errors] == [True, True], errors


def on_one_rank(lite):
    model, _ = set_up(lite)
    return describe_error(lambda: load_hf_weights(model, reference().source)) if lite.is_global_zero else ""


def test_loading_on_one_rank_would_part_the_copies(ranks):
    assert "`load_hf_weights` needs every rank" in ranks(2).run(under, "ddp", on_one_rank)[0]
