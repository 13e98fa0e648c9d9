"""Training on meshes of four CPU processes gives the weights and norms of plain torch in one."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution import DataParallel, TensorLayout, list_devices
from fabric_compat.translate import translate_strategy
from mesh_models import COLUMNS, MLP, ROWS, RULES, adam, batch, build, loss_of, shard_of, train
from oracle import STEPS, distance
from support.errors import describe_error
from support.meshes import (
    FSDP_MLP,
    PLAIN,
    SPLIT_FSDP,
    SPLIT_MLP,
    compared,
    on_mesh,
    parallel,
    rules_for,
    seeded,
    started,
)

slow, full = pytest.mark.slow, pytest.mark.full  # The slow tests need transformers, which the oldest torch lacks.


def assert_like_one_process(ranks, mesh, function, *args):
    assert max(ranks(4).run(on_mesh, mesh, function, *args)) < 1e-6


def trains(mesh, kind, loss, data_axis=None):
    return compared(started(mesh, rules_for(kind, mesh, data_axis)), kind, loss=loss)


@pytest.mark.parametrize("loss", ["mse", "ce"])
@pytest.mark.parametrize("kind", ["mlp", pytest.param("gpt2", marks=slow), pytest.param("llama", marks=slow)])
@pytest.mark.parametrize("mesh", ["4x1", "1x4", "2x2"])
def test_models_train(ranks, mesh, kind, loss):
    assert_like_one_process(ranks, mesh, trains, kind, loss)


@slow
@pytest.mark.parametrize(
    ("kind", "loss", "data_axis"), [("encoder", "ce", None), ("qwen3", "ce", None), ("llama", "mse", "data")]
)
def test_other_models_train(ranks, kind, loss, data_axis):
    assert_like_one_process(ranks, "2x2", trains, kind, loss, data_axis)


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


@pytest.mark.parametrize(
    ("mesh", "rules"),
    [
        *(("2x2", rules) for rules in ("none", "split_output", "fsdp", "whole_bias")),
        ("2x2t", "fsdp"),
        ("4x1", "fsdp"),
        ("1x2x2", "two_model_axes"),
        ("4", "data_axis_only"),
    ],
)
def test_rules(ranks, mesh, rules):
    assert_like_one_process(ranks, mesh, with_rules, rules)


def with_optimizer(mesh, name):
    optimizer = {
        "foreach": partial(adam, foreach=True),
        "fused": partial(adam, fused=True),
        "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1, foreach=True),
        "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
        "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1),
    }[name]
    return compared(started(mesh, SPLIT_FSDP), "mlp", optimizer=optimizer)


@pytest.mark.parametrize(
    ("mesh", "name"),
    [("4x1", "foreach"), *(("2x2", name) for name in ("foreach", "fused", "momentum", "adagrad", "adafactor"))],
)
def test_optimizers(ranks, mesh, name):
    assert_like_one_process(ranks, mesh, with_optimizer, name)


def unclipped(mesh):
    return compared(started(mesh, SPLIT_FSDP), "mlp", max_norm=None)


def test_training_without_clipping(ranks):
    assert_like_one_process(ranks, "2x2", unclipped)


def old_release(mesh, release):
    lite = started(mesh, SPLIT_FSDP, release)
    if release == "1.6":
        assert isinstance(lite.setup(MLP()).module.module, MLP)
    return compared(lite, "mlp")


@pytest.mark.parametrize("release", ["1.6", "default"])
def test_old_releases(ranks, release):
    assert_like_one_process(ranks, "2x2", old_release, release)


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


def test_the_strategy_in_plain_fabric(ranks):
    assert_like_one_process(ranks, "2x2", in_plain_fabric)


def data_parallel(mesh, how):
    chosen = DataParallel(mesh) if how == "mesh" else DataParallel()
    with chosen.scope():
        lite = Lite("cpu", release="2")
    lite.launch()
    assert (chosen.process_id, chosen.num_processes) == (lite.global_rank, lite.world_size)
    assert shard_of(lite)[1] == (mesh.shape[0] if how == "mesh" else len(list_devices()))
    return compared(lite, "mlp")


@pytest.mark.parametrize(("mesh", "how"), [("4", "mesh"), ("2x2", "mesh"), ("4", "any")])
def test_data_parallel(ranks, mesh, how):
    assert_like_one_process(ranks, mesh, data_parallel, how)


def own_layout(mesh):
    def make(seed):
        model = build("mlp", seed)
        model.up_proj.weight._layout = TensorLayout(ROWS, mesh)
        return model

    lite = started(mesh, {r"up_proj\.weight": COLUMNS})
    assert lite.setup(make(0)).up_proj.weight.to_local().shape[0] == 16
    return compared(lite, "mlp", make)


def test_a_parameters_own_layout(ranks):
    assert_like_one_process(ranks, "2x2", own_layout)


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
                        loss = (
                            loss + sum(param.square().sum() + param.abs().mean() for param in model.parameters()) / 10
                        )
                    loss.backward() if name == "plain_backward" else lite.backward(loss)
            if name == "clip_by_value":
                nn.utils.clip_grad_value_(model.parameters(), 0.05)
            if name.startswith("norm"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.05, float(name[4:]))
            if name == "own_clipping":
                norm = sum(param.grad.norm().item() ** 2 for param in model.parameters()) ** 0.5
                for param in model.parameters():
                    param.grad.mul_(0.05 / norm / (param.grad.norm() + 0.5))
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


IDIOMS = (
    *("penalty", "own_clipping", "accumulation", "no_sync", "thawing", "weight_in_loss", "plain_backward"),
    *("clip_by_value", "norm1", "norminf", "forward_without_backward", "evaluation"),
)


@pytest.mark.parametrize(
    ("mesh", "name"), [("4x1", "penalty"), ("1x4", "penalty"), *(("2x2", name) for name in IDIOMS)]
)
def test_idioms_of_training_loops(ranks, mesh, name):
    assert_like_one_process(ranks, mesh, idiom, name)


def statistics(mesh):
    """The largest relative error of what programs log about their weights."""

    def of(model):
        weights = list(model.parameters())
        total = torch.zeros(())
        for weight in weights:
            total += weight.abs().sum() + 1
        found = [total.item(), torch.nn.utils.get_total_norm(weights).item()]
        for weight in weights:
            found += [
                float(f"{weight.mean():.9f}"),
                float(weight.norm() * -2),
                weight.max().item(),
                weight.min().item(),
            ]
            found += [
                (weight > 0).sum().item(),
                bool((weight < weight.max()).all()),
                bool((weight == weight.min()).any()),
            ]
            found += [(weight.norm(dim=0) + 1).sum().item()]
        return torch.tensor(found)

    with torch.no_grad():
        actual, expected = of(started(mesh, SPLIT_FSDP).setup(build("mlp"))), of(build("mlp"))
    return ((actual - expected).abs() / expected.abs().clamp(min=1)).max().item()


@pytest.mark.parametrize("mesh", ["2x2", "1x4"])
def test_statistics_of_weights(ranks, mesh):
    assert_like_one_process(ranks, mesh, statistics)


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


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("mesh", ["2x2", "1x4"])
def test_penalties_on_weights(ranks, mesh, term):
    assert_like_one_process(ranks, mesh, penalised, term)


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


@pytest.mark.parametrize("source", ["file", "checkpoint"])
def test_adafactor_resumes(ranks, source):
    assert_like_one_process(ranks, "2x2", resumes_factors, source)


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


@pytest.mark.parametrize("kind", ["reentrant", "other"])
def test_activation_checkpointing(ranks, kind):
    assert_like_one_process(ranks, "2x2", recomputed, kind)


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


def test_weights_that_some_ranks_do_not_use(ranks):
    assert_like_one_process(ranks, "2x2", unused_weights)


def second_derivative(mesh):
    def loop(lite, model, optimizer, kind):
        x = batch(kind, 0, shard_of(lite))[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        lite.backward(slope.square().mean())
        optimizer.step()
        return model.state_dict()

    return compared(started(mesh, SPLIT_MLP), "mlp", seeded(lambda: MLP(nn.Tanh())), loop=loop)


def test_a_second_derivative(ranks):
    assert_like_one_process(ranks, "2x2", second_derivative)


def optimizer_after_module(mesh, when):
    lite, net = started(mesh, SPLIT_FSDP), build("mlp")
    early = adam(net)
    model = lite.setup_module(net)
    if when == "never_passed":
        return describe_error(early.step)
    optimizer = lite.setup_optimizers(early if when == "early" else adam(model))
    return distance(train(lite, model, optimizer, "mlp"), train(PLAIN, net := build("mlp"), adam(net), "mlp"))


@pytest.mark.parametrize("when", ["early", "late"])
def test_an_optimizer_that_is_set_up_after_its_model(ranks, when):
    assert_like_one_process(ranks, "2x2", optimizer_after_module, when)


def test_an_optimizer_that_is_never_set_up_is_refused(ranks):
    errors = ranks(4).run(on_mesh, "2x2", optimizer_after_module, "never_passed")
    assert all("would train nothing" in error for error in errors), errors


def from_meta(mesh, kind):
    """The distance from the same model on a mesh that splits nothing, and for the MLP from plain torch."""
    found = []
    for rules in (FSDP_MLP if kind == "mlp" else rules_for(kind, mesh, "data"), {}):
        lite = started(mesh, rules)
        with lite.init_module(empty_init=True):
            net = build(kind, lite.global_rank)
        assert all(param.is_meta for param in net.parameters())
        model, optimizer = lite.setup(net, adam(net))
        found.append(train(lite, model, optimizer, kind))
    if kind == "mlp":
        found[1] = train(PLAIN, plain := build(kind), adam(plain), kind)
    return distance(*found)


@pytest.mark.parametrize("kind", ["mlp", pytest.param("llama", marks=slow), pytest.param("gpt2", marks=slow)])
def test_a_model_from_the_meta_device(ranks, kind):
    assert_like_one_process(ranks, "2x2", from_meta, kind)


def compiled(mesh):
    def make(seed):
        (model := build("mlp", seed)).compile(backend="aot_eager")
        return model

    return compared(started(mesh, {**SPLIT_FSDP, "up_proj/output": ROWS}), "mlp", make)


@full
def test_a_compiled_model(ranks):
    assert_like_one_process(ranks, "2x2", compiled)
