"""What each rank of a mesh holds, sends and gets, and the mistakes that stop it."""

import copy
import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from fabric_compat import Lite
from fabric_compat.distribution import LayoutMap
from mesh_models import COLUMNS, MLP, ROWS, RULES, adam, batch, build, loss_of, shard_of, train
from oracle import distance
from support.errors import describe_error
from support.meshes import (
    PLAIN,
    SPLIT_FSDP,
    SPLIT_MLP,
    on_mesh,
    parallel,
    rules_for,
    seeded,
    started,
)

slow, full = pytest.mark.slow, pytest.mark.full  # The slow tests need transformers, which the oldest torch lacks.


def precision(mesh, name):
    """The dtype, and the distance from one process in fp64 as a fraction of the way that the weights went."""
    lite = started(mesh, SPLIT_FSDP | {"up_proj/output": ROWS}, precision=name)
    net, plain, start = (seeded(lambda: MLP(nn.Tanh()))(0) for _ in range(3))
    train(lite, *lite.setup(net, torch.optim.SGD(net.parameters(), 3.0)), "mlp", "cross_entropy")
    plain.double().register_forward_pre_hook(lambda _, args: args[0].double())
    plain.register_forward_hook(lambda *call: call[-1].float())
    train(PLAIN, plain, torch.optim.SGD(plain.parameters(), 3.0), "mlp", "cross_entropy")
    actual, expected = net.state_dict(), plain.state_dict()
    return [str(actual["up_proj.weight"].dtype), distance(actual, expected) / distance(expected, start.state_dict())]


@pytest.mark.parametrize(
    ("name", "dtype", "least", "most"),
    [("64-true", "float64", 0, 1e-12), ("bf16-mixed", "float32", 1e-5, 0.03), ("bf16-true", "bfloat16", 1e-5, 0.1)],
)
def test_precisions(ranks, name, dtype, least, most):
    for found, error in ranks(4).run(on_mesh, "2x2", precision, name):
        assert found == f"torch.{dtype}"
        assert least <= error < most


def overflow_on_one_rank(mesh):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    lite = started(mesh, RULES["mlp"], plugins=MixedPrecision("16-mixed", "cpu", scaler))
    model, optimizer = lite.setup(net := build("mlp"), adam(net))
    lite.backward(loss_of(model, *batch("mlp", 0, shard_of(lite))))
    if lite.global_rank == 1:
        net.up_proj.weight.grad.to_local()[0] = math.inf
    optimizer.step()
    skipped = distance(model.state_dict(), build("mlp").state_dict())
    actual = train(lite, model, optimizer, "mlp")
    return [skipped, scaler.get_scale(), distance(actual, train(PLAIN, net := build("mlp"), adam(net), "mlp"))]


def test_an_overflow_in_one_shard_makes_all_ranks_skip_the_step(ranks):
    for moved, scale, error in ranks(4).run(on_mesh, "2x2", overflow_on_one_rank):
        assert (moved, scale) == (0, 2)
        assert error < 1e-3


def local_bytes(tensors):
    return sum(
        (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage().nbytes() for tensor in tensors
    )


def shares(mesh, data_axis=None):
    """The fractions of the whole that this rank holds, and whether the dry run said so."""
    chosen = parallel(mesh, LayoutMap.from_tp_plan(net := build("llama", vocab_size=40), mesh, data_axis=data_axis))
    whole, planned = local_bytes(net.parameters()), chosen.dry_run(net)
    (lite := Lite("cpu", chosen, release="2")).launch()
    model, optimizer = lite.setup(net, adam(net))
    lite.backward(model(batch("llama", 0, shard_of(lite))[0]).logits.mean())
    optimizer.step()
    assert net.lm_head.weight is net.model.embed_tokens.weight
    moments = [value for state in optimizer.state.values() for name, value in state.items() if name != "step"]
    gradients = sum(getattr(param.grad, "to_local", param.grad.detach)().nbytes for param in model.parameters())
    held = [local_bytes(model.parameters()), gradients, local_bytes(moments)]
    assert held == [planned.weight_bytes, planned.gradient_bytes, planned.optimizer_bytes], (held, planned)
    return sum(held) / (4 * whole)


@slow
@pytest.mark.parametrize(
    ("mesh", "data_axis", "share"), [("2x2", None, 1 / 2), ("1x4", None, 1 / 4), ("2x2", "data", 1 / 4)]
)
def test_each_rank_holds_its_share_of_weights_gradients_and_optimizer_state(ranks, mesh, data_axis, share):
    assert ranks(4).run(on_mesh, mesh, shares, data_axis) == pytest.approx([share] * 4, abs=0.01)


def collectives(mesh):
    counts = []
    for rules in ({}, {"up_proj/output": ROWS}):
        lite = started(mesh, {r"up_proj\.weight": COLUMNS, r"down_proj\.weight": ROWS, **rules})
        model = lite.setup(MLP(nn.Tanh()))
        for watch in (nullcontext, CommDebugMode):
            with watch() as seen:
                lite.backward(loss_of(model, *batch("mlp", 0, shard_of(lite))))
        counts.append(seen.get_total_counts())
    return counts


def test_a_split_output_saves_a_gather_each_way(ranks):
    assert ranks(4).run(on_mesh, "2x2", collectives) == [[4, 2]] * 4


def peak_from_meta(mesh):
    """How many layers were whole at the same time."""
    counts = []

    class Layer(nn.Linear):
        def reset_parameters(self):
            counts.append(sum(type(layer.weight) is nn.Parameter and not layer.weight.is_meta for layer in layers))
            super().reset_parameters()

    lite, layers = started(mesh, {"weight": ("data", "model")}), []
    with torch.device("meta"):
        layers += [Layer(8, 8) for _ in range(5)]
    lite.setup(nn.Sequential(*[nn.Sequential(layer, nn.ReLU()) for layer in layers]))
    return max(counts)


def test_a_model_from_the_meta_device_is_whole_one_layer_at_a_time(ranks):
    assert ranks(4).run(on_mesh, "2x2", peak_from_meta) == [1] * 4


def generates(mesh):
    lite, prompt = started(mesh, rules_for("llama", mesh, "data"), "default"), torch.tensor([[1, 2, 3]])
    model = lite.setup(build("llama", initializer_range=0.5))
    expected = build("llama", initializer_range=0.5).generate(prompt, max_new_tokens=4)
    return torch.equal(model.generate(prompt, max_new_tokens=4), expected)


@slow
def test_generating_gives_the_tokens_of_one_process(ranks):
    assert ranks(4).run(on_mesh, "2x2", generates) == [True] * 4


class Noisy(Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.tensor([index, random.random() + np.random.rand() + torch.rand(()).item()])


class Stream(IterableDataset):
    def __iter__(self):
        return map(Noisy().__getitem__, range(11))


def batches(mesh, how):
    """For each rank: its data shard, the samples it got, and the random numbers that came with them."""
    chosen = parallel(mesh, {})
    (lite := Lite("cpu", chosen, release="2")).launch()
    lite.seed_everything(0, workers=True, verbose=False)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(lite.global_rank)
    lite.setup(MLP())
    loader = {
        "setup": lambda: DataLoader(Noisy(), 2, shuffle=True),
        "workers": lambda: DataLoader(Noisy(), 2, num_workers=1),
        "loader": lambda: chosen.distribute_dataset(DataLoader(Noisy(), 2, shuffle=True)),
        "dataset": lambda: DataLoader(chosen.distribute_dataset(Noisy()), 2),
        "stream": lambda: chosen.distribute_dataset(DataLoader(Stream(), 2)),
    }[how]()
    seen = lite.all_gather(torch.cat(list(lite.setup_dataloaders(loader))))
    return [lite.all_gather(shard_of(lite)[0]).tolist(), seen[..., 0].tolist(), seen[..., 1].tolist()]


@pytest.mark.parametrize(
    ("mesh", "how"), [("2x2t", "setup"), *(("2x2", how) for how in ("setup", "workers", "loader", "dataset", "stream"))]
)
def test_the_ranks_of_a_data_shard_get_the_same_batches(ranks, mesh, how):
    shards, samples, noise = ranks(4).run(on_mesh, mesh, batches, how)[0]
    assert shards == ([0, 1, 0, 1] if mesh == "2x2t" else [0, 0, 1, 1])
    assert {sample for part in samples for sample in part} == set(range(11))
    for seen in (samples, noise):
        assert [seen.index(values) for values in seen] == [shards.index(shard) for shard in shards]


def dropout_and_batch_norm(mesh):
    """How far apart the ranks' replicated weights and statistics end."""
    lite = started(mesh, RULES["mlp"])
    torch.manual_seed(lite.global_rank)
    net = MLP(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(16)))
    train(lite, *lite.setup(net, adam(net)), "mlp")
    everyone = lite.all_gather(torch.cat([net.between[1].weight, net.between[1].running_var, net.down_proj.bias]))
    return (everyone - everyone[0]).abs().max().item()


def test_replicas_do_not_drift_apart(ranks):
    assert ranks(4).run(on_mesh, "2x2", dropout_and_batch_norm) == [0] * 4


class Mixing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        if self.how == "fixed_width":
            return x.view(-1, 4, 4).softmax(-1).view(len(x), 16)
        return x.softmax(-1) if self.how == "softmax" else x.view(len(x), 4, -1).softmax(-1).flatten(1)


class Gated(MLP):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(7, 1)

    def forward(self, x):
        return self.head(self.down_proj(self.up_proj(x) * self.gate(x)) * self.scale)


def wrong_split_output(mesh, how):
    lite = started(mesh, SPLIT_MLP)
    model = lite.setup(Gated() if how == "whole_gate" else MLP(Mixing(how)))
    return describe_error(lambda: model(batch("mlp", 0)[0]))


def refused(mesh, what):
    lite = started(mesh, RULES["mlp"] if what != "bad_id" else {"weight": COLUMNS})
    actions = {
        "other_model": lambda: lite.setup(MLP(nn.PReLU() if lite.global_rank == 1 else None)),
        "dead_rule": lambda: lite.setup(nn.Linear(2, 2)),
        "own_sampler": lambda: lite.setup_dataloaders(DataLoader(Noisy(), sampler=DistributedSampler(Noisy()))),
        "copy": lambda: copy.deepcopy(lite.setup(MLP()).module),
        "twice": lambda: lite.setup(lite.setup(MLP()).module),
        "assign": lambda: lite.setup(MLP()).load_state_dict(MLP().state_dict(), assign=True),
        "bad_id": lambda: lite.setup(nn.Embedding(9, 2))(torch.tensor([9])),
    }
    return describe_error(actions[what])


def alone(mesh, call):
    lite = started(mesh, RULES["mlp"])
    model = lite.setup(MLP())
    model(x := torch.ones(2, 7))
    calls = {"state_dict": model.state_dict, "norm": model.up_proj.weight.norm}
    message = describe_error(calls[call]) if lite.global_rank == 0 else None
    model(x)
    return lite.broadcast(message)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (wrong_split_output, "softmax", "the input of down_proj changes"),
        (wrong_split_output, "heads", "the input of down_proj changes"),
        (wrong_split_output, "fixed_width", "the model fails"),
        (wrong_split_output, "whole_gate", "also depends on a tensor that is whole"),
        (refused, "other_model", "Rank 1 has another MLP"),
        (refused, "dead_rule", "matches nothing"),
        (refused, "own_sampler", "splits the data 4 ways"),
        (refused, "copy", "cannot be copied"),
        (refused, "twice", "already sharded"),
        (refused, "assign", "assign=True"),
        (refused, "bad_id", "index out of range"),
        (alone, "state_dict", "went past it"),
        (alone, "norm", "went past it"),
    ],
)
def test_a_mistake_is_an_error_on_every_rank(ranks, mistake, kind, message):
    errors = ranks(4).run(on_mesh, "2x2", mistake, kind)
    assert all(message in error for error in errors), errors
