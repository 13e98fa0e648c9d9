"""`mesh_cases.py PROCESSES CASE...` runs each case, `mesh:function:argument:...`, in one set of processes."""

import copy
import json
import math
import random
import sys
import traceback
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from mesh_models import COLUMNS, MLP, ROWS, RULES, adam, batch, build, loss_of, shard_of, train
from oracle import STEPS, PlainTorch, distance
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution import DataParallel, DeviceMesh, LayoutMap, ModelParallel, TensorLayout, list_devices
from fabric_compat.translate import translate_strategy

PLAIN = PlainTorch()
SPLIT_MLP = {**RULES["mlp"], "up_proj/output": ("data", "model")}
FSDP_MLP = {r"up_proj\.w": ("data", "model"), r"down_proj\.w": ("model", "data"), r"head\.w": ("data", None)}
FSDP_MLP["scale"] = ("data",)
SPLIT_FSDP = {r"up_proj\.weight": COLUMNS, r"down_proj\.weight": ("data", "model"), "scale": ("data",)}


def mesh_of(name):
    """`2x2` is data by model, `2x2t` model by data, and `1x2x2` has a second model axis."""
    shape = tuple(map(int, name.rstrip("t").split("x")))
    return DeviceMesh(shape, ["model", "data"] if name.endswith("t") else ["data", "model", "other"][: len(shape)])


def parallel(mesh, rules, **options):
    layouts = LayoutMap(mesh)
    layouts.update(rules)
    return ModelParallel(layout_map=layouts, batch_dim_name="data", **options)


class Launched(Lite):
    def run(self):
        """Old releases want one."""


def started(mesh, rules, release="2", **arguments):
    lite = Launched("cpu", parallel(mesh, rules), release=release, **arguments)
    lite.launch()
    return lite


def rules_for(kind, mesh, data_axis=None):
    return RULES.get(kind) or LayoutMap.from_tp_plan(build(kind), mesh, data_axis=data_axis)


def compared(lite, kind, make=None, optimizer=adam, loop=train, **options):
    """The distance from one process. Each rank starts with other weights."""
    make = make or partial(build, kind)
    own, plain = make(seed=lite.global_rank), make(seed=0)
    actual = loop(lite, *lite.setup(own, optimizer(own)), kind, **options)
    expected = loop(PLAIN, plain, optimizer(plain), kind, **options)
    assert distance({key: expected[key] for key in plain.state_dict()}, make(seed=0).state_dict()) > 1e-3
    return distance(actual, expected)


def refusal(action):
    try:
        action()
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        return str(error)
    return "no error"


def seeded(make):
    return lambda seed: (torch.manual_seed(seed), make())[1]


def trains(mesh, kind, loss, data_axis=None):
    return compared(started(mesh, rules_for(kind, mesh, data_axis)), kind, loss=loss)


def with_rules(mesh, name):
    rules = {
        "none": {},
        "split_output": SPLIT_MLP,
        "fsdp": FSDP_MLP,
        "whole_bias": {**SPLIT_MLP, "up_proj.bias": (None,), "down_proj.bias": ("model",)},
        "two_model_axes": {r"up_proj\.w": ("model", "other"), r"down_proj\.w": ("other", "model"), "up_proj/o": ROWS},
        "data_axis_only": {r"\.weight": ("data", None)},
    }[name]
    return compared(started(mesh, rules), "mlp")


def with_optimizer(mesh, name):
    optimizer = {
        "foreach": partial(adam, foreach=True),
        "fused": partial(adam, fused=True),
        "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1, foreach=True),
        "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
        "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1),
    }[name]
    return compared(started(mesh, SPLIT_FSDP), "mlp", optimizer=optimizer)


def unclipped(mesh):
    return compared(started(mesh, SPLIT_FSDP), "mlp", max_norm=None)


def old_release(mesh, release):
    lite = started(mesh, SPLIT_FSDP, release)
    if release == "1.6":
        assert isinstance(lite.setup(MLP()).module.module, MLP)
    return compared(lite, "mlp")


def in_plain_fabric(mesh):
    strategy = translate_strategy(parallel(mesh, SPLIT_FSDP))
    fabric = Fabric(accelerator="cpu", devices=mesh.devices.size, strategy=strategy)
    fabric.launch()
    state = dict(zip(("model", "optimizer"), fabric.setup(net := build("mlp"), adam(net)), strict=True))
    train(fabric, *state.values(), "mlp", steps=range(2))
    fabric.save("fabric.pt", state)
    state = dict(zip(state, fabric.setup(net := build("mlp", 1), adam(net)), strict=True))
    fabric.load("fabric.pt", state)
    train(fabric, *state.values(), "mlp", steps=range(2, STEPS))
    train(PLAIN, plain := build("mlp"), adam(plain), "mlp")
    return distance(state["model"].state_dict(), plain.state_dict())


def data_parallel(mesh, how):
    chosen = DataParallel(mesh) if how == "mesh" else DataParallel()
    with chosen.scope():
        lite = Lite("cpu", release="2")
    lite.launch()
    assert (chosen.process_id, chosen.num_processes) == (lite.global_rank, lite.world_size)
    assert shard_of(lite)[1] == (mesh.shape[0] if how == "mesh" else len(list_devices()))
    return compared(lite, "mlp")


def own_layout(mesh):
    def make(seed):
        model = build("mlp", seed)
        model.up_proj.weight._layout = TensorLayout(ROWS, mesh)
        return model

    lite = started(mesh, {r"up_proj\.weight": COLUMNS})
    assert lite.setup(make(0)).up_proj.weight.to_local().shape[0] == 16
    return compared(lite, "mlp", make)


def loop_with(name):
    """Training loops as programs write them."""

    def loop(lite, model, optimizer, kind):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(STEPS):
            (x, y), halves = batch(kind, step, shard_of(lite)), 1 + (name in ("accumulation", "no_sync"))
            model.zero_grad()
            if name == "thawing":
                model.up_proj.requires_grad_(step > 1)
            for half in range(halves):
                is_local = name == "no_sync" and half == 0 and lite is not PLAIN
                with lite.no_backward_sync(model) if is_local else nullcontext():
                    loss = loss_of(model, x[half::halves], y[half::halves])
                    loss = loss + model.head.bias.square().sum() if name == "weight_in_loss" else loss
                    if name == "penalty":
                        loss = loss + sum(each.square().sum() + each.abs().mean() for each in model.parameters()) / 10
                    loss.backward() if name == "plain_backward" else lite.backward(loss)
            if name == "clip_by_value":
                nn.utils.clip_grad_value_(model.parameters(), 0.05)
            if name.startswith("norm"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.05, float(name[4:]))
            if name == "own_clipping":
                norm = sum(each.grad.norm().item() ** 2 for each in model.parameters()) ** 0.5
                for each in model.parameters():
                    each.grad.mul_(0.05 / norm / (each.grad.norm() + 0.5))
            if name == "forward_without_backward":
                model(x)
            optimizer.step()
            scheduler.step()
            if name == "evaluation":
                with torch.no_grad():
                    model.eval()(x)
                    model.train().down_proj(model.up_proj(x))
        return model.state_dict()

    return loop


def idiom(mesh, name):
    return compared(started(mesh, {**SPLIT_FSDP, "up_proj/output": ROWS}), "mlp", loop=loop_with(name))


def statistics(mesh):
    """The largest relative error of what programs log about their weights."""

    def of(model):
        weights = list(model.parameters())
        total = torch.zeros(())
        for each in weights:
            total += each.abs().sum() + 1
        found = [total.item(), torch.nn.utils.get_total_norm(weights).item()]
        for each in weights:
            found += [float(f"{each.mean():.9f}"), float(each.norm() * -2), each.max().item(), each.min().item()]
            found += [(each > 0).sum().item(), bool((each < each.max()).all()), bool((each == each.min()).any())]
            found += [(each.norm(dim=0) + 1).sum().item()]
        return torch.tensor(found)

    with torch.no_grad():
        actual, expected = of(started(mesh, SPLIT_FSDP).setup(build("mlp"))), of(build("mlp"))
    return ((actual - expected).abs() / expected.abs().clamp(min=1)).max().item()


TERMS = {
    "sum": Tensor.sum,
    "square": lambda weight: weight.square().sum(),
    "largest": lambda weight: weight.abs().amax() + weight.abs().max(),
    "rows": lambda weight: weight.mean(0).square().sum(),
    "spread": lambda weight: weight.var() + weight.std(),
    "distance": lambda weight: nn.functional.mse_loss(weight, torch.ones_like(weight)),
}


def penalised(mesh, term):
    """Over four ranks, the 3 rows of `head` leave one with an empty part."""

    def loop(lite, model, optimizer, kind):
        for step in range(2):
            optimizer.zero_grad()
            loss = loss_of(model, *batch(kind, step, shard_of(lite)))
            lite.backward(loss + sum(map(TERMS[term], model.parameters())) / 10)
            optimizer.step()
        return model.state_dict()

    rules = {**SPLIT_FSDP, r"up_proj\.weight": ROWS, r"head\.weight": COLUMNS}
    return compared(started(mesh, rules), "mlp", loop=loop)


def resumes_factors(mesh, source):
    def loop(lite, model, optimizer, kind):
        train(lite, model, optimizer, kind, steps=range(2))
        if lite is not PLAIN:
            state, ckpt = {"model": model, "optimizer": optimizer}, Checkpoint("factors", {})
            saved = optimizer.state_dict() if source == "file" else ckpt.save(state)
            optimizer.state.clear()
            optimizer.load_state_dict(saved) if source == "file" else ckpt.restore(state)
        return train(lite, model, optimizer, kind, steps=range(2, STEPS))

    lite = started(mesh, SPLIT_FSDP)
    return compared(lite, "mlp", optimizer=lambda model: torch.optim.Adafactor(model.parameters()), loop=loop)


class Recomputed(MLP):
    reentrant = False

    def forward(self, x):
        def inner(hidden):
            return self.down_proj(hidden.tanh()) * self.scale

        hidden = self.up_proj(x)
        return self.head(sum(checkpoint(inner, hidden * n, use_reentrant=self.reentrant) for n in (1, 2)))


def recomputed(mesh, reentrant):
    Recomputed.reentrant = reentrant == "reentrant"
    return compared(started(mesh, RULES["mlp"]), "mlp", seeded(Recomputed))


class Branching(MLP):
    """One layer is used by one sample only, so that some ranks have no gradient for it, and one by none."""

    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(7, 7), nn.Linear(2, 2)

    def forward(self, x):
        chosen = torch.stack([(x == batch("mlp", step)[0][0]).all(1) for step in range(STEPS)]).any(0)
        return super().forward(torch.where(chosen[:, None], self.rare(x), x) if chosen.any() else x)


def unused_weights(mesh):
    return compared(started(mesh, RULES["mlp"]), "mlp", seeded(Branching))


def second_derivative(mesh):
    def loop(lite, model, optimizer, kind):
        x = batch(kind, 0, shard_of(lite))[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        lite.backward(slope.square().mean())
        optimizer.step()
        return model.state_dict()

    return compared(started(mesh, SPLIT_MLP), "mlp", seeded(lambda: MLP(nn.Tanh())), loop=loop)


def optimizer_after_module(mesh, when):
    lite, net = started(mesh, SPLIT_FSDP), build("mlp")
    early = adam(net)
    model = lite.setup_module(net)
    if when == "never_passed":
        return refusal(early.step)
    optimizer = lite.setup_optimizers(early if when == "early" else adam(model))
    return distance(train(lite, model, optimizer, "mlp"), train(PLAIN, net := build("mlp"), adam(net), "mlp"))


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


def local_bytes(tensors):
    return sum((each.to_local() if isinstance(each, DTensor) else each).untyped_storage().nbytes() for each in tensors)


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
    gradients = sum(getattr(each.grad, "to_local", each.grad.detach)().nbytes for each in model.parameters())
    held = [local_bytes(model.parameters()), gradients, local_bytes(moments)]
    assert held == [planned.weight_bytes, planned.gradient_bytes, planned.optimizer_bytes], (held, planned)
    return sum(held) / (4 * whole)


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


def generates(mesh):
    lite, prompt = started(mesh, rules_for("llama", mesh, "data"), "default"), torch.tensor([[1, 2, 3]])
    model = lite.setup(build("llama", initializer_range=0.5))
    expected = build("llama", initializer_range=0.5).generate(prompt, max_new_tokens=4)
    return torch.equal(model.generate(prompt, max_new_tokens=4), expected)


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
    return refusal(lambda: model(batch("mlp", 0)[0]))


def from_meta(mesh, kind):
    """The distance from the same model on a mesh that splits nothing, and for the MLP from plain torch."""
    found = []
    for rules in (FSDP_MLP if kind == "mlp" else rules_for(kind, mesh, "data"), {}):
        lite = started(mesh, rules)
        with lite.init_module(empty_init=True):
            net = build(kind, lite.global_rank)
        assert all(each.is_meta for each in net.parameters())
        model, optimizer = lite.setup(net, adam(net))
        if kind == "mlp":
            assert "scale came from the meta device" in refusal(partial(model, torch.ones(2, 7)))
            model.load_state_dict({"scale": MLP().scale}, strict=False)
        found.append(train(lite, model, optimizer, kind))
    if kind == "mlp":
        found[1] = train(PLAIN, plain := build(kind), adam(plain), kind)
    return distance(*found)


def peak_from_meta(mesh):
    """How many layers were whole at the same time."""
    counts = []

    class Layer(nn.Linear):
        def reset_parameters(self):
            counts.append(sum(type(each.weight) is nn.Parameter and not each.weight.is_meta for each in layers))
            super().reset_parameters()

    lite, layers = started(mesh, {"weight": ("data", "model")}), []
    with torch.device("meta"):
        layers += [Layer(8, 8) for _ in range(5)]
    lite.setup(nn.Sequential(*[nn.Sequential(each, nn.ReLU()) for each in layers]))
    return max(counts)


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


def dropout_and_batch_norm(mesh):
    """How far apart the ranks' replicated weights and statistics end."""
    lite = started(mesh, RULES["mlp"])
    torch.manual_seed(lite.global_rank)
    net = MLP(nn.Sequential(nn.Dropout(), nn.BatchNorm1d(16)))
    train(lite, *lite.setup(net, adam(net)), "mlp")
    everyone = lite.all_gather(torch.cat([net.between[1].weight, net.between[1].running_var, net.down_proj.bias]))
    return (everyone - everyone[0]).abs().max().item()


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
    return refusal(actions[what])


def alone(mesh, call):
    lite = started(mesh, RULES["mlp"])
    model = lite.setup(MLP())
    model(x := torch.ones(2, 7))
    calls = {"state_dict": model.state_dict, "norm": model.up_proj.weight.norm}
    message = refusal(calls[call]) if lite.global_rank == 0 else None
    model(x)
    return lite.broadcast(message)


def resumable(lite, kind):
    net = build(kind, 5)
    return dict(zip(("model", "optimizer"), lite.setup(net, adam(net)), strict=True))


def saves(mesh, kind):
    """Two steps, then a `Checkpoint` and a file."""
    lite = started(mesh, FSDP_MLP if kind == "mlp" else rules_for(kind, mesh, "data"))
    state = resumable(lite, kind)
    state["model"].load_state_dict(build(kind).state_dict())
    train(lite, *state.values(), kind, steps=range(2))
    folder = Checkpoint(f"../{kind}", {}).save(state)
    lite.save({name: each.state_dict() for name, each in state.items()}, f"../{kind}.pt")
    lite.barrier()
    return folder


def resumes(mesh, kind, source):
    lite = started(mesh, rules_for(kind, mesh))
    state = resumable(lite, kind)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if source == "checkpoint":
            Checkpoint(f"../{kind}", {}).restore(state)
        else:
            for name, saved in lite.load(f"../{kind}.pt").items():
                state[name].load_state_dict(saved)
    is_exact = not any("data shard(s)" in str(each.message) for each in caught)
    assert lite.broadcast(is_exact) == (source == "file" or shard_of(lite)[1] == 2)
    train(lite, *state.values(), kind, steps=range(2, STEPS))
    train(PLAIN, plain := build(kind), adam(plain), kind)
    return distance(state["model"].state_dict(), plain.state_dict())


def compiled(mesh):
    def make(seed):
        (model := build("mlp", seed)).compile(backend="aot_eager")
        return model

    return compared(started(mesh, {**SPLIT_FSDP, "up_proj/output": ROWS}), "mlp", make)


def outcome(case):
    mesh, name, *arguments = case.split(":")
    try:
        return globals()[name](mesh_of(mesh), *arguments)
    except Exception:
        return traceback.format_exc()


class Cases(Lite, release="2"):
    def run(self, cases):
        found = [None] * self.world_size
        torch.distributed.all_gather_object(found, {case: outcome(case) for case in cases})
        self.print("RESULT", json.dumps({case: [each[case] for each in found] for case in cases}))


if __name__ == "__main__":
    Cases("cpu", "ddp", int(sys.argv[1])).run(sys.argv[2:])
