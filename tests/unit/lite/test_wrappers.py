"""Precision, and the wrappers of models, optimizers and loaders on one process."""

import collections
import copy
import dataclasses
import os
import pickle
import random
import types

import numpy as np
import pytest
import torch
from lightning.fabric.plugins import Precision
from lightning.fabric.utilities.exceptions import MisconfigurationException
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

from fabric_compat import Lite, LiteDeprecationWarning, legacy
from support.training import Spy, X, every_release, network, old_releases, on_cpu, order, train, with_optimizer

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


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


@every_release
def test_a_loader_on_one_process_gives_what_it_gave_before(release):
    lite, plain = on_cpu(release), DataLoader(range(7), 3, shuffle=True, drop_last=True)
    loader, stream = lite.setup_dataloaders(plain, DataLoader(Stream()))
    passes = []
    for source in (loader, plain):
        torch.manual_seed(0)
        passes.append([*source, *source])
    assert_close(*passes)
    assert (len(loader), loader.batch_size, loader.dataset, order(stream)) == (2, 3, plain.dataset, [0, 1, 2, 3])
    assert (loader._dataloader is plain) == (release == "2")


def test_the_two_names_of_the_sampler_switch():
    lite = on_cpu("1.7", strategy="ddp", devices=2)
    for name in ("replace_sampler", "use_distributed_sampler"):
        assert [
            len(lite.setup_dataloaders(DataLoader(range(4)), **{name: replaces})) for replaces in (True, False)
        ] == [2, 4]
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
