"""Each method and property of `Lite` and its wrappers on one process, against plain torch and plain Fabric."""

import collections
import copy
import dataclasses
import inspect
import os
import pickle
import random
import types

import lightning.fabric as fabric
import numpy as np
import pytest
import torch
from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.strategies import SingleDeviceStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.exceptions import MisconfigurationException as OtherMisconfigurationException
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
)

import fabric_compat
from fabric_compat import Lite, LiteDeprecationWarning, legacy

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")

OLD = ["1.5", "1.6", "1.7", "1.8", "1.9", "default"]
every_release = pytest.mark.parametrize("release", [*OLD, "2"])
old_releases = pytest.mark.parametrize("release", OLD)

X = torch.linspace(-1, 1, 12).reshape(4, 3)


class Program(Lite):
    def run(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)


def on_cpu(release="default", **arguments):
    return Program("cpu", release=release, **arguments)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def with_optimizer(model=None, kind=torch.optim.Adam, **options):
    model = network() if model is None else model
    return model, kind(model.parameters(), lr=0.1, **options)


def train(model, optimizer, backward=torch.Tensor.backward, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model(X).square().mean())
        optimizer.step()
    return list(model.parameters())


class Spy(nn.Module):
    """Keeps what it is given and returns it."""

    size = 7

    def forward(self, value):
        self.seen = value
        return value


# The class


def test_the_old_name_and_order_of_arguments():
    assert fabric_compat.LightningLite is Lite
    parameters = inspect.signature(Lite).parameters.values()
    assert [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD] == [
        *("accelerator", "strategy", "devices", "num_nodes", "precision", "plugins", "gpus", "tpu_cores")
    ]


def test_every_public_name_of_fabric_is_offered_without_inheriting():
    assert {name for name in dir(fabric.Fabric) if not name.startswith("_")} <= set(dir(Lite))
    assert not issubclass(Lite, fabric.Fabric)


@every_release
def test_run_takes_arguments_returns_its_value_and_can_be_repeated(release):
    lite = on_cpu(release)
    assert [lite.run(lambda self, a, *, b: (self, a, b), a, b=2) for a in (0, 1)] == [(lite, 0, 2), (lite, 1, 2)]


@every_release
def test_run_was_required_until_1_8(release):
    if release in ("1.5", "1.6", "1.7", "1.8"):
        with pytest.raises(TypeError, match="`run`"):
            Lite("cpu", release=release)
    else:
        assert Lite("cpu", release=release).run() is None


def test_a_class_hands_its_release_down_and_the_keyword_wins(monkeypatch):
    class Old(Program, release="1.6"):
        pass

    class Child(Old):
        pass

    monkeypatch.setenv("FABRIC_COMPAT_LIGHTNING", "1.7")
    keys = [next(iter(lite.setup(nn.PReLU()).state_dict())) for lite in (Child(), Child(release="1.8"), Program())]
    assert keys == ["_module.weight", "weight", "_forward_module.weight"]


def test_an_error_in_run_arrives_as_it_is_and_leaves_torch_unpatched():
    def state():
        return dict(vars(DataLoader)), inspect.unwrap(torch.optim.Optimizer.zero_grad).__defaults__

    before = state()
    with pytest.raises(ZeroDivisionError):
        on_cpu().run(lambda self: 1 / 0)
    assert state() == before


@every_release
def test_launch(release):
    lite = on_cpu(release)
    assert lite.launch(lambda self, a, b: (self, a, b), 1, b=2) == (lite, 1, 2)
    assert lite.launch() is None
    with pytest.raises(TypeError, match="this object first"):
        lite.launch(lambda: None)
    with pytest.raises(TypeError, match=r"launch\(function\)"):
        on_cpu(release, strategy="ddp_spawn", devices=2).launch()


@every_release
def test_one_process_knows_its_place(release):
    lite = on_cpu(release)
    assert (lite.device, lite.world_size, lite.is_global_zero) == (torch.device("cpu"), 1, True)
    assert (lite.global_rank, lite.local_rank, lite.node_rank) == (0, 0, 0)


def test_world_size_before_run():
    assert [on_cpu(release, devices=2).world_size for release in [*OLD, "2"]] == [2, 2, 2, 1, 1, 1, 2]


@every_release
def test_the_constructor_reset_cudnn_until_1_7(release, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    on_cpu(release)
    assert torch.backends.cudnn.benchmark == (release not in ("1.5", "1.6", "1.7"))


@every_release
def test_collectives_on_one_process(release, capsys):
    lite = on_cpu(release)
    gathered = lite.all_gather({"x": X, "count": 3})
    assert_close(gathered, {"x": X, "count": torch.tensor(3, dtype=torch.int32)})
    assert_close(lite.all_reduce([X.clone()], reduce_op="sum"), [X])
    assert (lite.broadcast("text", src=0), lite.barrier(name="here")) == ("text", None)
    with lite.rank_zero_first():
        lite.print("a", "b", sep="-", end="!")
    assert capsys.readouterr().out == "a-b!"


def test_to_device_takes_models_tensors_and_collections():
    class Elsewhere(CPUAccelerator):
        def setup_device(self, device):
            pass

    lite, model = Program(Elsewhere()), network()
    lite.strategy._root_device = torch.device("meta")
    assert lite.to_device(model) is model and model[0].weight.is_meta
    moved = lite.to_device({"x": [X], "name": "a"})
    assert (moved["x"][0].is_meta, moved["name"]) == (True, "a")
    assert lite.setup(network()).module[0].weight.is_meta
    assert not lite.setup(network(), move_to_device=False).module[0].weight.is_meta
    assert next(iter(lite.setup_dataloaders(DataLoader(X)))).is_meta
    assert not next(iter(lite.setup_dataloaders(DataLoader(X), move_to_device=False))).is_meta


# Training


@every_release
def test_training_matches_plain_torch(release):
    weights = on_cpu(release).run(lambda self: train(*self.setup(*with_optimizer()), self.backward))
    assert_close(weights, train(*with_optimizer()), rtol=0, atol=0)


@every_release
def test_setting_up_in_two_steps_matches_plain_torch(release):
    lite = on_cpu(release)
    model = lite.setup_module(network())
    optimizer = lite.setup_optimizers(with_optimizer(model)[1])
    assert_close(train(model, optimizer, lite.backward), train(*with_optimizer()), rtol=0, atol=0)
    assert len(lite.setup_optimizers(with_optimizer()[1], with_optimizer()[1])) == 2


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "bf16-true"])
def test_release_2_trains_as_plain_fabric(precision):
    def program(lite):
        lite.seed_everything(3)
        with lite.init_module():
            model = nn.Linear(3, 1)
        model, optimizer = lite.setup(*with_optimizer(model, weight_decay=0.1))
        trace = []
        for batch in lite.setup_dataloaders(DataLoader(X, 2, shuffle=True)):
            with lite.no_backward_sync(model):
                output = model(batch)
                lite.backward(output.sum())
            trace += [output, lite.clip_gradients(model, optimizer, max_norm=0.5)]
            optimizer.step()
            optimizer.zero_grad()
        return trace, model.state_dict(), optimizer.state_dict()["state"], [each.grad for each in model.parameters()]

    expected = fabric.Fabric(accelerator="cpu", precision=precision).launch(program)
    assert_close(on_cpu("2", precision=precision).launch(program), expected, rtol=0, atol=0)


@every_release
def test_what_setup_returns(release):
    lite = on_cpu(release)
    model, first = with_optimizer(kind=torch.optim.SGD)
    result = lite.setup(model, first, second := with_optimizer(model)[1])
    is_fabric = release in ("1.9", "2")
    assert type(result) is (tuple if is_fabric else list)
    assert (result[0].module, result[1].optimizer, result[2].optimizer) == (model, first, second)
    assert type(result[1]).__name__ == ("FabricSGD" if is_fabric else "LiteSGD")
    assert isinstance(result[1], torch.optim.SGD)
    assert lite.setup(model=model).module is lite.setup(module=model).module is model
    assert lite._models_setup == 3


def test_setup_hands_back_a_scheduler():
    model, optimizer = with_optimizer()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert on_cpu("2").setup(model, optimizer, scheduler=scheduler)[2] is scheduler


def test_backward_passes_its_arguments_on():
    lite, weight = on_cpu(), torch.ones(2, requires_grad=True)
    squares = weight**2
    lite.backward(squares, torch.tensor([1.0, 2.0]), retain_graph=True)
    lite.backward(squares.sum(), model=lite.setup(network()))
    assert weight.grad.tolist() == [4, 6]


@every_release
@pytest.mark.parametrize(
    ("options", "clip"),
    [
        ({"max_norm": 0.1, "norm_type": 1}, lambda weights: nn.utils.clip_grad_norm_(weights, 0.1, 1)),
        ({"clip_val": 0.1}, lambda weights: nn.utils.clip_grad_value_(weights, 0.1)),
    ],
    ids=["norm", "value"],
)
def test_clip_gradients_matches_torch(release, options, clip):
    lite, plain = on_cpu(release), network()
    model, optimizer = lite.setup(*with_optimizer())
    lite.backward(model(X).sum())
    plain(X).sum().backward()
    assert_close(lite.clip_gradients(model, optimizer, **options), clip(plain.parameters()))
    assert_close([each.grad for each in model.parameters()], [each.grad for each in plain.parameters()])


@every_release
def test_load_raw(release, tmp_path):
    lite, trained = on_cpu(release), with_optimizer()
    train(*trained)
    model, optimizer = lite.setup(*with_optimizer())
    for source, target in zip(trained, (model, optimizer), strict=True):
        torch.save(source.state_dict(), tmp_path / "raw.pt")
        lite.load_raw(tmp_path / "raw.pt", target)
    assert_close(train(model, optimizer), train(*trained))


def test_contexts_for_creating_layers_and_tensors():
    lite = on_cpu(precision="64-true")
    with lite.init_module():
        assert nn.Linear(1, 1).weight.dtype == torch.float64
    with lite.init_tensor():
        assert torch.zeros(1).dtype == torch.float64
    with lite.sharded_model():
        assert torch.zeros(1).dtype == torch.float32


# Precision


@old_releases
def test_full_precision_casts_floats_in_and_out(release):
    spy = Spy()
    model = on_cpu(release).setup(spy)
    model({"x": X.double(), "labels": torch.arange(2)})
    assert (spy.seen["x"].dtype, spy.seen["labels"].dtype) == (torch.float32, torch.int64)
    with torch.autocast("cpu"):
        assert on_cpu(release).setup(network())(X).dtype == torch.float32


def test_release_2_does_not_cast_at_full_precision():
    assert on_cpu("2").setup(Spy())(X.double()).dtype == torch.float64


Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Both a dataclass and a dictionary, as the outputs of Hugging Face models are."""

    x: torch.Tensor = None

    def __post_init__(self):
        self["x"] = self.x


class Attributes(dict):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


class Stack(list):
    def __init__(self, name, items):
        super().__init__(items)
        self.name = name


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: Attributes(x=x), lambda value: value.x if vars(value) is value else None),
        (lambda x: types.MappingProxyType({"x": x}), lambda value: value["x"]),
        (lambda x: [(x, "a")], lambda value: value[0][0]),
        (lambda x: Pair(x, "a"), lambda value: value.x),
        (Batch, lambda value: value.x),
        (lambda x: collections.OrderedDict(x=x), lambda value: value["x"]),
        (lambda x: collections.defaultdict(list, x=x), lambda value: value["x"] if value["new"] == [] else None),
        (lambda x: collections.UserDict(x=x), lambda value: value["x"]),
        (lambda x: collections.deque([x], 3), lambda value: value[0] if value.maxlen == 3 else None),
        (lambda x: Named("a", x=x), lambda value: value["x"] if value.name == "a" else None),
        (lambda x: Stack("a", [x]), lambda value: value[0] if value.name == "a" else None),
        (Output, lambda value: value.x if value.x is value["x"] else None),
        (lambda x: nn.utils.rnn.pack_sequence([x]), lambda value: value.data),
        (lambda x: x[None].max(0), lambda value: value.values),
    ],
)
def test_casts_reach_into_containers_and_leave_the_callers_alone(pack, unpack):
    spy, given = Spy(), pack(X)
    output = on_cpu(precision=64).setup(spy)(given)
    assert type(spy.seen) is type(output) is type(given)
    assert_close([unpack(spy.seen), unpack(output), unpack(given)], [X.double(), X, X])


@every_release
def test_double_precision_converts_the_model_from_1_8(release):
    lite = on_cpu(release, precision=64)
    weight = next(lite.setup(network()).parameters())
    assert weight.dtype == (torch.float32 if release in ("1.5", "1.6", "1.7") else torch.float64)
    assert_close(lite.setup(network().double())(X), network().double()(X.double()).float(), rtol=0, atol=0)


@every_release
@pytest.mark.parametrize("precision", ["bf16", 16])
def test_mixed_precision_matches_autocast(release, precision):
    model, plain = on_cpu(release, precision=precision).setup(network()), network()
    with torch.autocast("cpu"):
        expected = plain(X)
    assert_close(model(X), expected.float(), rtol=0, atol=0)
    assert next(model.parameters()).dtype == torch.float32


@every_release
def test_a_plain_backward_through_mixed_precision(release):
    model = on_cpu(release, precision="bf16").setup(network())
    if release == "2":
        with pytest.raises(RuntimeError, match="backward"):
            model(X).sum().backward()
    else:
        model(X).sum().backward()
        assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize(("precision", "dtype"), [(32, torch.float32), (64, torch.float64), ("bf16", torch.bfloat16)])
def test_autocast_is_a_context_and_a_decorator(precision, dtype):
    def product():
        return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype

    lite = on_cpu(precision=precision)
    with lite.autocast():
        assert product() == dtype
    decorated = lite.autocast()(product)
    assert [decorated(), decorated(), product()] == [dtype, dtype, torch.float32]


def test_mixed_precision_with_a_scaler_unscales_once():
    lite = on_cpu(plugins=legacy.NativeMixedPrecisionPlugin(16, "cpu", torch.amp.GradScaler("cpu", init_scale=4)))
    model, optimizer = lite.setup(*with_optimizer(nn.PReLU(init=1), torch.optim.SGD))
    lite.backward(model(torch.tensor([-1.0])).sum())
    assert model.weight.grad.item() == -4
    lite._precision_plugin.scaler.unscale_(optimizer)
    with pytest.warns(LiteDeprecationWarning, match="FC405"):
        optimizer.step()
    assert model.weight.item() == pytest.approx(1.1)


def test_a_precision_subclass_converts_inputs_and_outputs():
    class Shifting(Precision):
        def convert_input(self, data):
            return data + 1

        def convert_output(self, data):
            return data * 2

    assert on_cpu(plugins=Shifting()).setup(Spy())(torch.ones(1)).item() == 4


# The model's wrapper


@pytest.mark.parametrize(
    ("release", "keys", "parameter"),
    [
        ("1.5", ["_module.weight"], "_module.weight"),
        ("1.6", ["_module.weight"], "_module.weight"),
        ("1.7", ["_forward_module.weight", "_original_module.weight"], "_forward_module.weight"),
        *((release, ["weight"], "_forward_module.weight") for release in ("1.8", "1.9", "default", "2")),
    ],
)
def test_names_of_weights(release, keys, parameter):
    model = on_cpu(release).setup(nn.PReLU())
    assert (list(model.state_dict()), list(dict(model.named_parameters()))) == (keys, [parameter])


@every_release
def test_attributes_of_the_model_on_its_wrapper(release):
    spy = Spy()
    model = on_cpu(release).setup(spy)
    assert getattr(model, "size", None) == (None if release in ("1.5", "1.6") else 7)
    model.size = 8
    assert (model.size, spy.size) == (8, 8 if release == "2" else 7)
    assert not hasattr(model, "absent")


@every_release
def test_the_wrapper_is_an_ordinary_module(release):
    plain = network()
    model = on_cpu(release).setup(plain)
    assert (model.eval() is model, plain.training, model.device) == (True, False, torch.device("cpu"))
    assert "Tanh" in repr(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(X), model(X))
        assert list(twin.state_dict()) == list(model.state_dict())
        assert twin.module is not plain


@every_release
def test_a_wrapper_inside_a_parent_saves_and_loads(release):
    lite = on_cpu(release)
    source, target = (nn.ModuleDict({"inner": lite.setup(nn.Linear(2, 2))}) for _ in range(2))
    target.load_state_dict(source.state_dict())
    assert_close(list(target.parameters()), list(source.parameters()))


def test_module_module_says_to_select_1_6():
    with pytest.raises(AttributeError, match=r"--lightning 1\.6"):
        on_cpu().run(lambda self: self.setup(network()).module.module)


# The optimizer's wrapper


@every_release
def test_zero_grad_leaves_zeros_as_torch_1_did(release):
    def gradients(lite):
        model, optimizer = lite.setup(*with_optimizer(nn.PReLU()))
        found = []
        for clear in (optimizer.zero_grad, model.zero_grad, model.module.zero_grad, lambda: optimizer.zero_grad(True)):
            lite.backward(model(X).sum())
            clear()
            found.append(None if model.module.weight.grad is None else model.module.weight.grad.item())
        return found

    assert on_cpu(release).run(gradients) == ([None] * 4 if release == "2" else [0, 0, 0, None])


@every_release
def test_step_with_a_closure(release):
    def step(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(X).square().mean()
            loss.backward()
            return loss

        return optimizer.step(closure), list(model.parameters())

    loss, weights = step(*with_optimizer(kind=torch.optim.LBFGS))
    found = step(*on_cpu(release).setup(*with_optimizer(kind=torch.optim.LBFGS)))
    assert_close(found, (None if release == "1.5" else loss, weights))


@every_release
def test_loaded_state_reaches_the_optimizer_that_steps(release):
    trained = with_optimizer()
    train(*trained)
    model, optimizer = on_cpu(release).setup(*with_optimizer(copy.deepcopy(trained[0])))
    optimizer.load_state_dict(copy.deepcopy(trained[1].state_dict()))
    assert_close(train(model, optimizer), train(*trained), rtol=0, atol=0)


@every_release
@pytest.mark.parametrize("built", ["before setup", "after setup"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_scheduler_steers_the_optimizer(release, built):
    def scheduled(setup):
        model, optimizer = with_optimizer()
        if built == "after setup":
            model, optimizer = setup(model, optimizer)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if built == "before setup":
            model, optimizer = setup(model, optimizer)
        for _ in range(3):
            train(model, optimizer, steps=1)
            scheduler.step()
        return list(model.parameters()), optimizer.param_groups[0]["lr"]

    assert_close(scheduled(on_cpu(release).setup), scheduled(lambda *both: both), rtol=0, atol=0)


def test_groups_and_hooks_added_to_the_wrapper_count():
    model, optimizer = on_cpu().setup(*with_optimizer(kind=torch.optim.SGD))
    extra, steps = nn.Parameter(torch.zeros(1)), []
    optimizer.add_param_group({"params": [extra], "lr": 1})
    optimizer.register_step_post_hook(lambda *_: steps.append(extra.item()))
    (model(X).sum() + extra).backward()
    optimizer.step()
    assert steps == [-1]


# Loaders and seeds


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(4))


def order(loader):
    return [int(item) for item in loader]


@every_release
def test_a_loader_on_one_process_gives_what_it_gave_before(release):
    lite, plain = on_cpu(release), DataLoader(range(7), 3, shuffle=True, drop_last=True)
    loader, stream = lite.setup_dataloaders(plain, DataLoader(Stream()))
    passes = []
    for each in (loader, plain):
        torch.manual_seed(0)
        passes.append([*each, *each])
    assert_close(*passes)
    assert (len(loader), loader.batch_size, loader.dataset, order(stream)) == (2, 3, plain.dataset, [0, 1, 2, 3])
    assert (loader._dataloader is plain) == (release == "2")


def test_the_two_names_of_the_sampler_switch():
    lite = on_cpu("1.7", strategy="ddp", devices=2)
    for name in ("replace_sampler", "use_distributed_sampler"):
        assert [len(lite.setup_dataloaders(DataLoader(range(4)), **{name: each})) for each in (True, False)] == [2, 4]
    with pytest.raises(TypeError, match="only one"):
        lite.setup_dataloaders(DataLoader(range(4)), replace_sampler=True, use_distributed_sampler=False)


@pytest.mark.parametrize(
    ("release", "left_alone", "when_called"),
    [
        *((release, [0, 0], 5) for release in ("1.5", "1.6", "1.7", "1.8")),
        ("1.9", [0, 1], 2),
        ("2", [0, 1], 2),
        ("default", [0, 1], 5),
    ],
)
def test_who_sets_the_epoch(release, left_alone, when_called):
    def expected(epoch):
        sampler = DistributedSampler(range(9), 1, 0)
        sampler.set_epoch(epoch)
        return list(sampler)

    loader = on_cpu(release).setup_dataloaders(DataLoader(range(9), sampler=DistributedSampler(range(9), 1, 0)))
    assert [order(loader), order(loader)] == [expected(epoch) for epoch in left_alone]
    loader.sampler.set_epoch(5)
    assert order(loader) == expected(when_called)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_loader_can_be_copied(duplicate):
    loader = on_cpu().setup_dataloaders(DataLoader(range(9), sampler=DistributedSampler(range(9), 1, 0)))
    twin = duplicate(loader)
    assert [order(twin), order(twin)] == [order(loader), order(loader)]


def test_a_sampler_whose_set_epoch_was_replaced_on_the_object_still_gets_the_epoch():
    sampler, epochs = DistributedSampler(range(2), 1, 0), []
    sampler.set_epoch = epochs.append
    loader = on_cpu("2").setup_dataloaders(DataLoader(range(2), sampler=sampler))
    assert (len([*loader, *loader]), epochs) == (4, [0, 1])


def first_rank_of_two(release, loader):
    lite = on_cpu(release, strategy="ddp", devices=2)
    lite.seed_everything(3)
    return lite.setup_dataloaders(loader)


@old_releases
def test_an_unshuffled_loader_was_shuffled_until_1_7(release):
    expected = DistributedSampler(range(9), 2, 0, shuffle=release in ("1.5", "1.6", "1.7"), seed=3)
    assert order(first_rank_of_two(release, DataLoader(range(9)))) == list(expected)


@old_releases
def test_a_random_samplers_length_counted_in_1_7_and_1_8(release):
    loader = DataLoader(range(4), sampler=RandomSampler(range(4), replacement=True, num_samples=10))
    assert len(first_rank_of_two(release, loader)) == (5 if release in ("1.7", "1.8", "default") else 2)


@old_releases
def test_a_custom_sampler_is_split_from_1_7(release):
    loader = DataLoader(range(9), sampler=SubsetRandomSampler([5, 6, 7, 8]))
    if release in ("1.5", "1.6"):
        with pytest.raises(MisconfigurationException, match="replace_sampler=False"):
            first_rank_of_two(release, loader)
    else:
        found = order(first_rank_of_two(release, loader))
        assert len(found) == 2 and set(found) < {5, 6, 7, 8}


def test_the_default_release_keeps_a_batch_samplers_batches():
    loader = DataLoader(range(8), batch_sampler=BatchSampler(range(8), 2, False))
    assert [batch.tolist() for batch in first_rank_of_two("default", loader)] == [[0, 2], [4, 6]]


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@every_release
def test_seed_everything_seeds_all_three_generators(release):
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    expected = draws()
    assert (on_cpu(release).seed_everything(5), draws(), os.environ["PL_SEED_WORKERS"]) == (5, expected, "1")
    assert (Lite.seed_everything(5, workers=False), draws(), os.environ["PL_SEED_WORKERS"]) == (5, expected, "0")
    assert (on_cpu(release).seed_everything(), draws()) == (5, expected)


@old_releases
@pytest.mark.parametrize("seed", [None, -1, 2**32])
def test_a_missing_or_impossible_seed_is_replaced_by_a_random_one(release, seed):
    random.seed(0)
    with pytest.warns(UserWarning, match="seed") as caught:
        picked = on_cpu(release).seed_everything(seed)
    assert (picked, caught[0].filename) == (random.Random(0).randint(0, 2**32 - 1), __file__)


@pytest.mark.filterwarnings("ignore:No seed found")
def test_release_2_seeds_as_fabric():
    assert on_cpu("2").seed_everything() == 0
    with pytest.raises(ValueError, match="-1"):
        on_cpu("2").seed_everything(-1)


# Callbacks and loggers


class Recorder(CSVLogger):
    def __init__(self):
        super().__init__("unused")
        self.events = []

    def log_metrics(self, metrics, step=None):
        self.events.append((metrics, step))

    def on_epoch(self, *args, **kwargs):
        self.events.append((args, kwargs))

    def on_after_setup(self, fabric, module):
        self.events.append("setup")

    def on_after_optimizer_step(self, strategy, optimizer):
        self.events.append("step")


@every_release
@pytest.mark.parametrize("pack", [lambda one: one, lambda one: [one], lambda one: (one,)], ids=["one", "list", "tuple"])
def test_callbacks_and_loggers(release, pack):
    callback, logger = Recorder(), Recorder()
    lite = on_cpu(release, callbacks=pack(callback), loggers=pack(logger))
    lite.log("loss", torch.tensor(0.5), step=1)
    lite.log_dict({"a": 1})
    lite.call("on_epoch", 1, last=True)
    lite.call("on_nothing")
    train(*lite.setup(*with_optimizer()), steps=1)
    assert (lite.logger, lite.loggers, logger.events) == (logger, [logger], [({"loss": 0.5}, 1), ({"a": 1}, None)])
    assert callback.events == [((1,), {"last": True}), *(["setup", "step"] if release == "2" else [])]


def test_without_a_logger_there_is_none():
    assert (hasattr(on_cpu(), "logger"), on_cpu().loggers) == (False, [])


# Private names and subclasses


@every_release
def test_the_private_parts(release):
    lite = on_cpu(release, precision="bf16")
    assert (type(lite._strategy), type(lite._accelerator)) == (SingleDeviceStrategy, CPUAccelerator)
    assert (lite.strategy, lite.accelerator) == (lite._strategy, lite._accelerator)
    assert lite._accelerator_connector.strategy is lite._connector.strategy is lite._strategy
    for plugin in (lite._precision_plugin, lite._precision):
        assert isinstance(plugin, MixedPrecision) and isinstance(plugin, legacy.NativeMixedPrecisionPlugin)
        assert (plugin.scaler, plugin.precision) == (None, "bf16-mixed" if release == "2" else "bf16")


def test_the_spelling_of_precision():
    assert [on_cpu(each)._precision.precision for each in ("1.6", "1.8", "1.9", "2")] == [32, 32, "32", "32-true"]


def test_the_precision_plugin_can_be_copied_and_changed():
    lite = on_cpu(precision="bf16")
    assert pickle.loads(pickle.dumps(lite._precision_plugin)).precision == "bf16"
    lite._precision_plugin.scaler = scaler = torch.amp.GradScaler("cpu")
    assert lite.strategy.precision.scaler is scaler
    assert "scaler" in dir(lite._precision_plugin) and "MixedPrecision" in repr(lite._precision_plugin)


def test_the_private_sampler_hooks_can_be_overridden():
    class Reversed(Program):
        def _get_distributed_sampler(self, dataloader, **kwargs):
            return list(super()._get_distributed_sampler(dataloader, **kwargs))[::-1]

    class Whole(Program):
        def _requires_distributed_sampler(self, dataloader):
            return False

    found = [order(cls("cpu", "ddp", 2).setup_dataloaders(DataLoader(range(4)))) for cls in (Reversed, Whole)]
    assert found == [[2, 0], [0, 1, 2, 3]]


@pytest.mark.parametrize(
    "name", ["logger", "loggers", "strategy", "accelerator", "log", "call", "launch", "setup_module"]
)
@pytest.mark.parametrize("where", ["before __init__", "after __init__", "class", "later base"])
def test_a_subclass_may_own_a_name_that_fabric_took(name, where):
    class Own(Program, type("Mixin", (), {name: "mine"} if where == "later base" else {})):
        def __init__(self):
            if where == "before __init__":
                setattr(self, name, "mine")
            super().__init__()
            if where == "after __init__":
                setattr(self, name, "mine")

    if where == "class":
        setattr(Own, name, "mine")
    lite = Own()
    assert_close(lite.run(lambda self: train(*self.setup(*with_optimizer()), self.backward)), train(*with_optimizer()))
    assert getattr(lite, name) == "mine"


def test_an_override_that_would_never_be_called_is_refused():
    class Own(Program):
        def _move_model_to_device(self, model, optimizers):
            return model

    with pytest.raises(TypeError, match="Own overrides _move_model_to_device"):
        Own()


@pytest.mark.parametrize(("name", "part"), [("_strategy", legacy.DDPPlugin()), ("_precision_plugin", Precision())])
def test_a_part_replaced_after_construction_is_refused(name, part):
    lite = on_cpu()
    setattr(lite, name, part)
    with pytest.raises(TypeError, match=f"{name} was replaced"):
        lite.run(id)


def test_a_part_assigned_to_itself_is_no_replacement():
    lite = on_cpu("2")
    lite._strategy, lite._precision = lite.strategy, lite.strategy.precision
    assert lite.run(id) == id(lite)


# Errors


MISTAKES = {
    "accelerator": (ValueError, lambda release: Program("cdua", release=release)),
    "strategy": (ValueError, lambda release: on_cpu(release, strategy="horovod")),
    "precision": (ValueError, lambda release: on_cpu(release, precision=8)),
    "devices": (TypeError, lambda release: on_cpu(release, devices=[0, 1])),
    "plugins": (TypeError, lambda release: on_cpu(release, plugins=[1])),
    "model": (ValueError, lambda release: on_cpu(release).setup(on_cpu(release).setup(network()))),
    "optimizer": (ValueError, lambda release: on_cpu(release).setup(network(), on_cpu().setup(*with_optimizer())[1])),
    "loader": (
        ValueError,
        lambda release: on_cpu(release).setup_dataloaders(on_cpu().setup_dataloaders(DataLoader(X))),
    ),
    "DataLoaders": (TypeError, lambda release: on_cpu(release).setup_dataloaders([1])),
    "Module": (TypeError, lambda release: on_cpu(release).setup([network()])),
    "outside `run`": (RuntimeError, lambda release: on_cpu(release, strategy="ddp_spawn", devices=2).setup(network())),
}


@every_release
@pytest.mark.parametrize("word", MISTAKES)
def test_a_mistake_raises_what_the_release_raised(release, word):
    builtin, mistake = MISTAKES[word]
    with pytest.raises(Exception, match="launch" if (word, release) == ("outside `run`", "2") else word) as caught:
        mistake(release)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, builtin) == (release not in ("1.5", "1.6", "1.7"))
        for cls in (MisconfigurationException, OtherMisconfigurationException):
            assert isinstance(error, cls) == (release in ("1.5", "1.6", "1.7", "default"))


@pytest.mark.parametrize(("release", "kind"), [("1.6", MisconfigurationException), ("1.8", RuntimeError)])
@pytest.mark.parametrize("arguments", [{"accelerator": "gpu", "devices": 1}, {"gpus": 1}])
def test_missing_hardware_names_the_way_out(monkeypatch, release, kind, arguments):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(fabric.accelerators.MPSAccelerator, "is_available", staticmethod(lambda: False))
    with pytest.raises(kind, match="--accelerator cpu"):
        Program(release=release, **arguments)
