"""`FullyShard`, and what sharding over the data axis has to survive, against plain torch in one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from branching_models import KINDS, WIDTH, Branching, compute_loss, make_block, measure_error
from fabric_compat import Lite
from fabric_compat.checkpoint import Checkpoint
from fabric_compat.distribution import DeviceMesh, FullyShard
from fabric_compat.distribution.dtensor import lockstep
from mesh_models import COLUMNS, MLP, ROWS, RULES, adam, batch, build, train
from oracle import distance
from support.errors import describe_error
from support.meshes import PLAIN, SPLIT_FSDP, compared, mesh_of, parallel, seeded


def launch(name, precision="32-true", **options):
    hybrid = DeviceMesh((2, 2), ["replica", "data"])
    both = {r"layers\.\d\.0\.weight": ("model", "data"), r"(heads|experts|stem).*weight": ("data", None)}
    strategy = {
        "full": lambda: FullyShard(**options),
        "hybrid": lambda: FullyShard(hybrid, replicated_axis="replica", **options),
        "hybrid_last": lambda: FullyShard(hybrid, replicated_axis="data"),
        "both_axes": lambda: parallel(mesh_of("2x2"), both, **options),
        "mlp_split": lambda: parallel(mesh_of("1x4"), RULES["mlp"]),
        "mlp_both_axes": lambda: parallel(mesh_of("2x2"), SPLIT_FSDP),
    }[name]()
    (lite := Lite("cpu", strategy, dist.get_world_size(), precision=precision, release="2")).launch()
    return lite


def assert_exact(ranks, function, *args, **kwargs):
    assert max(ranks(4).run(function, *args, **kwargs)) < 1e-6


def trains(name, kind):
    return compared(launch(name), kind)


@pytest.mark.parametrize("kind", ["mlp", "encoder"])
@pytest.mark.parametrize("name", ["full", "hybrid", "hybrid_last"])
def test_models_train(ranks, name, kind):
    assert_exact(ranks, trains, name, kind)


class Odd(nn.Module):
    """Has the weights that cannot be sharded."""

    def __init__(self):
        super().__init__()
        self.rnn, self.scale = nn.GRU(7, 4), nn.Parameter(torch.tensor(2.0))
        self.exact = nn.Parameter(torch.ones(4, dtype=torch.float64))
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
        self.trunk = nn.Linear(7, 7)

    def forward(self, x):
        return self.head(self.rnn(self.trunk(x)[None])[0][0] * self.scale * self.exact.float())


def trains_odd_weights():
    return compared(launch("full"), "mlp", seeded(Odd))


def test_weights_that_cannot_be_sharded_are_replicated(ranks):
    assert_exact(ranks, trains_odd_weights)


def trains_with_a_scripted_layer():
    return compared(launch("full"), "mlp", seeded(lambda: MLP(torch.jit.script(nn.Tanh()))))


def test_a_model_may_contain_a_scripted_layer(ranks):
    assert_exact(ranks, trains_with_a_scripted_layer)


def describe_layout(name, **options):
    lite = launch(name, **options)
    net = lite.setup(Branching("same")).module
    weights = [weight for weight in net.parameters() if weight.ndim]
    assert all(isinstance(weight, DTensor) for weight in weights)
    units = [path for path, module in net.named_modules() if isinstance(module, FSDPModule)]
    samples = [int(sample) for sample in lite.setup_dataloaders(DataLoader(range(8)))]
    return units, net.stem.weight.to_local().shape[0], samples, (lite.data_rank, lite.data_world_size)


@pytest.mark.parametrize(("name", "rows"), [("full", [2, 2, 2, 0]), ("hybrid", [3] * 4)])
def test_each_rank_has_its_shard_and_its_own_samples(ranks, name, rows):
    blocks = ["", "layers.0", "layers.1", "layers.2", "mixtures.0", "heads.0", "heads.1", "heads.2"]
    blocks.append("constrained.0")
    expected = [(blocks, rows[rank], [rank, rank + 4], (rank, 4)) for rank in range(4)]
    assert ranks(4).run(describe_layout, name) == expected


@pytest.mark.parametrize(
    ("blocks", "units"),
    [
        ([], []),
        (["layers"], ["layers.0", "layers.1", "layers.2"]),
        (["Experts", "heads.[1]"], ["mixtures.0", "heads.1"]),
    ],
)
def test_blocks_can_be_chosen(ranks, blocks, units):
    assert ranks(4).run(describe_layout, "full", blocks=blocks)[0][0] == ["", *units]


def branches(name, how, **options):
    return measure_error(launch(name), how, **options)


@pytest.mark.parametrize("calm_steps", [0, 4])
@pytest.mark.parametrize("how", KINDS)
def test_data_shards_may_take_different_branches(ranks, how, calm_steps):
    assert_exact(ranks, branches, "full", how, calm_steps=calm_steps, steps=3)


@pytest.mark.parametrize(
    "how", [how if how in ("layerdrop", "bare_weights") else pytest.param(how, marks=pytest.mark.full) for how in KINDS]
)
@pytest.mark.parametrize(("name", "accumulates"), [("hybrid", False), ("both_axes", False), ("full", True)])
def test_branches_on_other_meshes_and_with_accumulation(ranks, name, accumulates, how):
    assert_exact(ranks, branches, name, how, calm_steps=8 if accumulates else 4, accumulates=accumulates)


def two_models():
    """Each rank uses one of two models, and then a third."""
    lite = launch("full")
    plains = [seeded(make_block)(seed) for seed in range(3)]
    models = [lite.setup(copy.deepcopy(plain)) for plain in plains]
    inputs = torch.randn(4, 2, WIDTH, generator=torch.Generator().manual_seed(0))
    for step in range(6):
        for rank in range(4):
            choice = rank % 2 if step > 3 else 0
            (plains[2](plains[choice](inputs[rank])).sum() / 4).backward()
            if rank == lite.global_rank:
                lite.backward(models[2](models[choice](inputs[rank])).sum())
    pairs = zip(nn.ModuleList(models).parameters(), nn.ModuleList(plains).parameters(), strict=True)
    return max((own.grad.full_tensor() - plain.grad).abs().max().item() for own, plain in pairs) / 10


def test_data_shards_may_use_different_models(ranks):
    assert_exact(ranks, two_models)


def accumulates_in_one_root():
    lite, x = launch("full"), torch.ones(2, WIDTH)
    plain = seeded(lambda: nn.ModuleDict({"first": make_block(), "second": make_block()}))(0)
    model = lite.setup(copy.deepcopy(plain))
    for name in plain:
        plain[name](x).sum().backward()
        with lite.no_backward_sync(model, name == "first"):
            lite.backward(model.module[name](x).sum())
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return max((own.grad.full_tensor() - other.grad).abs().max().item() for own, other in pairs)


def test_gradients_are_reduced_for_a_part_that_only_ran_without_syncing(ranks):
    assert_exact(ranks, accumulates_in_one_root)


def count_traffic():
    """The collectives and the meetings in the store of one step, once the steps have settled."""
    lite = launch("full")
    model = lite.setup(nn.Sequential(*(make_block() for _ in range(3))))
    for _ in range(5):
        before = dist.group.WORLD._get_sequence_number_for_group()
        with mock.patch.object(lockstep, "sum_over_ranks", wraps=lockstep.sum_over_ranks) as meet:
            lite.backward(model(torch.ones(2, WIDTH)).sum())
    return dist.group.WORLD._get_sequence_number_for_group() - before, meet.call_count


def test_a_settled_step_has_no_more_collectives_than_fully_shard(ranks):
    assert ranks(4).run(count_traffic) == [(3 * 3, 2)] * 4


def call_alone():
    lite = launch("full")
    model = lite.setup(Branching("same"))
    message = describe_error(lambda: compute_loss(model, 0, 0, 0)) if lite.global_rank == 0 else None
    message = lite.broadcast(message)
    lite.backward(compute_loss(model, 0, 0, 0))
    return message


def test_a_forward_pass_on_one_rank_is_an_error(ranks):
    assert "A forward pass needs every rank" in ranks(4).run(call_alone)[0]


def compute_penalty(model, shard, with_scores):
    x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(shard)).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean() + (model(2 * x).mean() if with_scores else 0)


def penalizes(name, is_linear, with_scores):
    lite = launch(name)
    torch.manual_seed(0)
    plain = nn.Linear(WIDTH, 1) if is_linear else nn.Sequential(nn.Linear(WIDTH, WIDTH), make_block(), make_block())
    model = lite.setup(copy.deepcopy(plain))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, weight_decay=0.1) for each in (model, plain)]
    for _ in range(5):
        lite.backward(compute_penalty(model, lite.data_rank, with_scores))
        sum(compute_penalty(plain, shard, with_scores) / 4 for shard in range(4)).backward()
        assert all(isinstance(weight, DTensor) for weight in model.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return distance(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "case", [("full", False, False), ("full", False, True), ("full", True, False), ("hybrid", False, True)]
)
def test_a_gradient_penalty(ranks, case):
    assert_exact(ranks, penalizes, *case)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, WIDTH)
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(WIDTH), make_block()) for _ in range(2))
        self.router = nn.Linear(WIDTH, 1)

    def forward(self, tokens, skips):
        x = self.embedding(tokens)
        with torch.autocast("cpu", enabled=False):
            x = x * self.router(x).sigmoid()
        for layer in self.layers[skips:]:
            x = x + layer(x)
        return x


def mixes_precision():
    lite = launch("full", "bf16-mixed")
    plain, seen = seeded(Normed)(0), set()
    model = lite.setup(copy.deepcopy(plain))
    for layer in model.module.layers[1].modules():
        if hasattr(layer, "weight"):
            layer.register_forward_pre_hook(lambda layer, _: seen.add((type(layer).__name__, layer.weight.dtype)))
    for rank in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            output = plain(torch.arange(rank, 9), rank % 2)
        (output.square().mean() / 4).backward()
    lite.backward(model(torch.arange(lite.global_rank, 9), lite.global_rank % 2).square().mean())
    assert seen == {("LayerNorm", torch.float32), ("Linear", torch.bfloat16)}
    assert {weight.grad.dtype for weight in model.parameters()} == {torch.float32}
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return max((own.grad.full_tensor() - other.grad).abs().max().item() for own, other in pairs)


def test_mixed_precision_gathers_in_bf16_and_changes_no_number(ranks):
    assert_exact(ranks, mixes_precision)


def averages_statistics():
    lite = launch("hybrid")
    model = lite.setup(nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4)))
    lite.backward(model(torch.arange(6.0).view(3, 2) * lite.global_rank).sum())
    return model.module[1].running_mean.tolist()


def test_running_statistics_are_the_same_on_all_ranks(ranks):
    first, *others = ranks(4).run(averages_statistics)
    assert others == [first] * 3


def resumes(folder, first, second):
    for name, steps in ((first, range(2)), (second, range(2, 4))):
        lite = launch(name)
        state = dict(zip(("model", "optimizer"), lite.setup(net := build("mlp"), adam(net)), strict=True))
        (checkpoint := Checkpoint(folder)).restore_or_initialize(state)
        train(lite, *state.values(), "mlp", steps=steps)
        checkpoint.save(state)
    train(PLAIN, plain := build("mlp"), adam(plain), "mlp")
    return distance(state["model"].state_dict(), plain.state_dict())


@pytest.mark.parametrize("names", [("hybrid", "full"), ("full", "hybrid")])
def test_checkpoints_move_between_full_and_hybrid_sharding(ranks, tmp_path, names):
    assert_exact(ranks, resumes, tmp_path, *names)


def assigns(name, how):
    """Give the model other weights and then its own again, without copying those."""
    lite, x = launch(name), batch("mlp", 0)[0]
    own, other = build("mlp", 0), build("mlp", 1)
    model, second = lite.setup(copy.deepcopy(own)), lite.setup(copy.deepcopy(other))
    lite.backward(model(x).sum())
    kept, errors = [weight.data for weight in model.parameters()], []
    for weight, whole, sharded in zip(model.parameters(), other.parameters(), second.parameters(), strict=True):
        if how == "swap":
            weight.data, sharded.data = sharded.data, weight.data
        elif how == "whole":
            weight.data = whole.data
        else:
            weight.data = weight.data.clone()
            weight.data.copy_(whole.data)
    with torch.no_grad():
        errors.append(model(x) - other(x))
        errors.append(second(x) - (own if how == "swap" else other)(x))
        for weight, value in zip(model.parameters(), kept, strict=True):
            weight.data = value
    actual = train(lite, model, adam_for(lite, model), "mlp")
    return max(distance(actual, train(PLAIN, own, adam(own), "mlp")), torch.stack(errors).abs().max().item())


def adam_for(lite, model):
    return lite.setup_optimizers(adam(model))


@pytest.mark.parametrize("how", ["swap", "whole", "copy"])
@pytest.mark.parametrize("name", ["full", "mlp_split", "mlp_both_axes"])
def test_assigning_to_data(ranks, name, how):
    assert_exact(ranks, assigns, name, how)


def assigns_wrongly(how):
    model = launch("full").setup(MLP())

    def assign():
        if how == "gathered":
            model(torch.ones(2, 7))
        model.head.weight.data = torch.ones(3, 8 if how == "gathered" else 9)
        model(torch.ones(2, 7))

    return describe_error(assign)


@pytest.mark.parametrize(("how", "message"), [("shape", "cannot become one"), ("gathered", "head.weight was assigned")])
def test_an_assignment_that_cannot_hold_is_an_error(ranks, how, message):
    assert all(message in error for error in ranks(4).run(assigns_wrongly, how))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, x):
        return x + self.inner(x)


def make_stack():
    return nn.Sequential(nn.Linear(7, 8), *(Residual() for _ in range(3)), nn.Linear(8, 3))


def compiles_blocks(data_axis, is_late):
    rules = {r"inner\.0\.weight": (COLUMNS[0], data_axis), r"inner\.2\.weight": (data_axis, ROWS[1]), "inner.0/o": ROWS}
    (lite := Lite("cpu", parallel(mesh_of("2x2"), rules, blocks=[Residual]), release="2")).launch()
    graphs, net, plain = [], seeded(make_stack)(0), seeded(make_stack)(0)
    torch.compiler.reset()

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    prepared = lite.setup(net, adam(net)) if is_late else None
    for block in list(net)[1:-1]:
        block.compile(backend=count, fullgraph=True)
    actual = train(lite, *(prepared or lite.setup(net, adam(net))), "mlp")
    assert len(graphs) == 1
    return distance(actual, train(PLAIN, plain, adam(plain), "mlp"))


@pytest.mark.slow
@pytest.mark.parametrize(("data_axis", "is_late"), [(None, False), ("data", True)])
def test_compiled_blocks_share_one_whole_graph(ranks, data_axis, is_late):
    assert_exact(ranks, compiles_blocks, data_axis, is_late)
