"""Dry runs, and the mistakes that are found before any process starts."""

import re

import pytest
import torch
from torch import nn

from fabric_compat import Lite
from fabric_compat.distribution import DataParallel, DeviceMesh, FullyShard, LayoutMap, ModelParallel, TensorLayout

COLUMNS, ROWS = ("model", None), (None, "model")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.q_proj, self.o_proj = 6, nn.Linear(24, 24), nn.Linear(24, 24)


def model():
    with torch.device("meta"):
        parts = {"embed": nn.Embedding(10, 24), "attention": Attention(), "head": nn.Linear(24, 10, bias=False)}
        parts["head"].weight = parts["embed"].weight
        return nn.ModuleDict({**parts, "rnn": nn.GRU(2, 2, bias=False).requires_grad_(False)})


def parallel(rules, shape=(2, 4), **options):
    layouts = LayoutMap(DeviceMesh(shape, ["data", "model"]))
    layouts.update(rules)
    return ModelParallel(layout_map=layouts, **options)


def test_a_dry_run_prints_each_rule_placement_and_size(capsys):
    rules = {"embed": ("model", "data"), r"q_proj\.weight": COLUMNS, r"o_proj\.weight": ROWS, "q_proj/output": ROWS}
    report = parallel(rules, (2, 3)).dry_run(model())
    rows = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    assert ["embed.weight = head.weight", "10x24", "model, data", "192 B", "embed"] in rows
    assert ["attention.q_proj.weight", "24x24", "model, -", "768 B", r"q_proj\.weight"] in rows
    assert ["attention.q_proj.bias", "24", "model", "32 B", "as its weight"] in rows
    assert ["attention.o_proj.bias", "24", "replicated", "96 B"] in rows
    assert ["attention.q_proj/output", "stays split: model"] in rows
    assert rows[-1] == ["Per rank: weights 1.9 KiB, gradients 1.8 KiB, optimizer state 3.6 KiB, in all 7.3 KiB"]
    trained, frozen = 192 + 768 + 32 + 768 + 96, 96
    assert (report.weight_bytes, report.gradient_bytes) == (trained + frozen, trained)
    assert (report.optimizer_bytes, report.total_bytes) == (2 * trained, 4 * trained + frozen)
    assert parallel(rules, (2, 3)).dry_run(model(), optimizer_states=0).optimizer_bytes == 0
    assert not torch.distributed.is_initialized()


def test_repeated_layers_share_a_row():
    layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(12)))
    table = str(parallel({r"^1?0\.": COLUMNS}).dry_run(layers))
    assert all(f"\n{name}.weight " in table for name in (0, 1, 10, 11))
    assert "\n{0..11}.weight " in str(parallel({"weight": COLUMNS}).dry_run(layers))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({r"q_porj\.weight": COLUMNS}, r"`q_porj\\.weight` matches nothing.*'q_proj.weight'.*allow_unused_rules"),
        ({"embed": ROWS, r"d\.weight": ROWS}, r"'embed.weight' matches multiple layout rules: `embed`, .*Narrow them"),
        ({"q_proj": COLUMNS}, r"2 dimension\(s\), but attention.q_proj.bias has the shape \(24,\).*narrow the rule"),
        ({r"q_proj\.w": COLUMNS}, r"attention.q_proj.weight \(6 attention heads.*through a head.*divides 6"),
        ({r"o_proj\.w": ROWS}, r"attention.o_proj.weight \(6 attention heads.*through a head"),
        ({"embed": ROWS, "head": COLUMNS}, "embed.weight and head.weight are one tied weight.*same layout"),
        ({"embed": ("model", "model")}, "embed.weight.*names an axis twice"),
        ({"embed": TensorLayout(("x", None), DeviceMesh((8,), ["x"]))}, "embed.weight.*trains on one mesh"),
        ({"rnn.weight_ih": COLUMNS}, "rnn.weight_ih_l0 is part of an RNN"),
        ({"q_proj/output": ROWS}, "q_proj/output.*has its outputs split"),
        ({"embed.w": ROWS, "embed/output": ("model", None)}, "embed/output.*another axis last"),
    ],
)
def test_a_mistake_names_the_parameter_and_the_way_out(rules, message):
    with pytest.raises(ValueError, match=message):
        parallel(rules).dry_run(model())


@pytest.mark.parametrize(
    ("layer", "axes", "message"),
    [
        (nn.Embedding(4, 4, sparse=True), ROWS, "sparse=False"),
        (nn.Embedding(4, 4, max_norm=1), ROWS, "max_norm"),
        (nn.LazyLinear(4), ROWS, "no shape yet"),
        (nn.Linear(3, 4), (None, "data"), "uneven in dimension 0 only"),
    ],
)
def test_a_layer_that_cannot_be_split(layer, axes, message):
    with pytest.raises(ValueError, match=f"weight.*{message}"):
        parallel({"weight": axes}).dry_run(layer)


def test_a_split_output_needs_a_layer_that_takes_it():
    with pytest.raises(ValueError, match="needs a later layer"):
        parallel({"0.weight": COLUMNS, "0/output": ROWS}).dry_run(nn.Sequential(nn.Linear(4, 4)))


def test_unused_rules_can_be_allowed():
    assert parallel({"elsewhere": ROWS}, allow_unused_rules=True).dry_run(nn.Linear(2, 2)).weight_bytes == 24


@pytest.mark.parametrize("chosen", [parallel({}), DataParallel(DeviceMesh((8,), ["data"]))])
def test_a_mesh_has_to_fit_the_job(chosen):
    with pytest.raises(ValueError, match=r"has 8 places, but the job has 3 process\(es\). Make `devices`"):
        Lite("cpu", chosen, devices=3, release="2")


def test_a_lite_takes_its_strategy_from_the_scope_and_its_size_from_the_mesh():
    with (chosen := parallel({})).scope():
        lite, with_its_own = Lite("cpu", release="2"), Lite("cpu", "ddp", 2, release="2")
    assert (lite.strategy.distribution, lite.world_size) == (chosen, 8)
    assert not hasattr(with_its_own.strategy, "distribution")


def test_devices_in_another_order_are_refused():
    mesh = DeviceMesh((2,), ["data"], ["cpu:1", "cpu:0"])
    with pytest.raises(ValueError, match="rising along each axis"):
        ModelParallel(layout_map=LayoutMap(mesh)).as_strategy()


def test_an_option_for_ddps_wrapper_is_not_dropped():
    with pytest.raises(TypeError, match="static_graph"):
        parallel({}).as_strategy(static_graph=True)


def test_a_tp_plan_becomes_rules():
    net, mesh = model(), DeviceMesh((2, 3), ["data", "model"])
    with pytest.raises(ValueError, match="has no `tp_plan`"):
        LayoutMap.from_tp_plan(net, mesh)
    net.tp_plan = {"attention.q_proj": "colwise", "attention.o_proj": "rowwise", "layers.*.absent": "colwise"}
    layouts = LayoutMap.from_tp_plan(net, mesh, data_axis="data")
    found = [layouts[f"attention.{path}"].axes for path in ("q_proj.weight", "o_proj.weight", "q_proj/output")]
    assert (found, len(layouts)) == ([("model", "data"), ("data", "model"), ROWS], 4)
    assert layouts["embed.weight"].axes == ("data", None)
    net.tp_plan["head"] = "packed_colwise"
    with pytest.raises(ValueError, match="'packed_colwise' for head"):
        LayoutMap.from_tp_plan(net, mesh)


def test_a_rule_of_the_user_replaces_one_for_a_weight_outside_the_plan():
    (net := model()).tp_plan = {"attention.q_proj": "colwise_rep"}
    layouts = LayoutMap.from_tp_plan(net, DeviceMesh((2, 2), ["data", "model"]), data_axis="data")
    layouts["head"], layouts[r"o_proj\.w"] = ("model", None), (None, None)
    table = str(ModelParallel(layout_map=layouts).dry_run(net))
    assert re.search(r"head.weight +10x24 +model, -", table) and re.search(r"o_proj.weight +24x24 +replicated", table)


def test_fully_shard_plans_every_weight_that_can_be_sharded():
    table = str(FullyShard(DeviceMesh((4,), ["data"])).dry_run(model()))
    assert [line.split()[0] for line in table.splitlines() if "replicated" in line] == [
        "rnn.weight_ih_l0",
        "rnn.weight_hh_l0",
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FullyShard(DeviceMesh((2, 2), ["data", "model"])), "needs one axis to shard over"),
        (lambda: FullyShard(replicated_axis="replica"), "needs one axis to shard over"),
        (lambda: FullyShard(DeviceMesh((2, 2), ["replica", "data"]), replicated_axis="replicas"), "is no axis"),
        (lambda: FullyShard(blocks="layers"), "blocks is a list"),
        (lambda: FullyShard(blocks=["Atention"]).dry_run(model()), "no module of ModuleDict.*Attention"),
        (lambda: DeviceMesh((2,), ""), "cannot be empty"),
        (lambda: Lite("cpu").all_reduce(1, group="model"), "is no process group"),
    ],
)
def test_a_mistake_with_fully_shard_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
