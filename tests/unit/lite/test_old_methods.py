"""The 1.x methods of strategies, accelerators, optimizers and loaders, as programs call and override them."""

import argparse
import pickle

import lightning.fabric.strategies
import lightning_fabric.strategies
import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fabric_compat import legacy
from support.training import Program, every_release, network, old_releases, on_cpu, train, with_optimizer

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")

SingleDevice = lightning.fabric.strategies.SingleDeviceStrategy
both_copies = pytest.mark.parametrize("base", [SingleDevice, lightning_fabric.strategies.SingleDeviceStrategy])


# Saving and loading


class Stamping(lightning_fabric.strategies.SingleDeviceStrategy):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        super().save_checkpoint({**checkpoint, "saved": True}, filepath, storage_options=storage_options)

    def load_checkpoint(self, checkpoint_path):
        return {**super().load_checkpoint(checkpoint_path), "loaded": True}


class StampingToday(SingleDevice):
    def save_checkpoint(self, path, state, storage_options=None, filter=None):
        super().save_checkpoint(path, {**state, "saved": True}, storage_options, filter)

    def load_checkpoint(self, path, state=None, strict=True, weights_only=None):
        return {**super().load_checkpoint(path, state, strict, weights_only), "loaded": True}


@pytest.mark.parametrize(
    ("kind", "release"), [(Stamping, "1.8"), (Stamping, "1.9"), (StampingToday, "default"), (StampingToday, "2")]
)
@pytest.mark.parametrize("is_spawned", [False, True])
def test_save_and_load_go_through_an_override_and_on_to_the_file(tmp_path, kind, release, is_spawned):
    lite = Program(strategy=kind("cpu"), release=release)
    lite = pickle.loads(pickle.dumps(lite)) if is_spawned else lite
    lite.save({"args": argparse.Namespace(lr=1), "model": nn.PReLU()}, tmp_path / "last.pt")
    loaded = lite.load(tmp_path / "last.pt")
    assert type(loaded.pop("model")) is nn.PReLU
    assert loaded == {"args": argparse.Namespace(lr=1), "saved": True, "loaded": True}


@old_releases
def test_methods_that_are_assigned_to_the_strategy_replace_the_file(tmp_path, release):
    lite, vault = on_cpu(release), {}
    lite.strategy.save_checkpoint = lambda checkpoint, filepath: vault.update({filepath: checkpoint})
    lite.strategy.load_checkpoint = vault.get
    lite.save([3], tmp_path / "last.pt")
    assert (lite.load(tmp_path / "last.pt"), list(tmp_path.iterdir())) == ([3], [])


def test_an_old_override_that_cannot_take_weights_only_says_so():
    with pytest.raises(TypeError, match="weights_only"):
        Program(strategy=Stamping("cpu")).load("last.pt", weights_only=True)


@old_releases
def test_the_strategy_takes_the_old_arguments_and_todays(tmp_path, release):
    strategy, path = on_cpu(release).strategy, tmp_path / "last.pt"
    model, optimizer = with_optimizer()
    train(model, optimizer)
    strategy.save_checkpoint({"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}, path)
    other, other_optimizer = with_optimizer()
    checkpoint = strategy.load_checkpoint(checkpoint_path=path)
    strategy.load_module_state_dict(other, checkpoint)
    strategy.load_optimizer_state_dict(other_optimizer, checkpoint)
    assert_close(train(other, other_optimizer), train(model, optimizer))
    strategy.save_checkpoint(path, {"model": model})
    strategy.load_checkpoint(path, {"model": (fresh := network())})
    assert_close(fresh.state_dict(), model.state_dict())
    strategy.remove_checkpoint(path)
    assert not path.exists()


# Setting up


@both_copies
@pytest.mark.parametrize(("release", "expected"), [("1.8", [1, 0]), ("1.9", [1]), ("default", [1, 0])])
def test_an_old_override_of_the_joint_setup_is_called_when_its_release_called_it(base, release, expected):
    calls = []

    class Counting(base):
        def setup_module_and_optimizers(self, module, optimizers):
            module, optimizers = super().setup_module_and_optimizers(module, optimizers)
            calls.append(len(optimizers))
            return module, optimizers

    lite = Program(strategy=Counting("cpu"), release=release)
    model, optimizer = with_optimizer()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert lite.setup(model, optimizer, scheduler=scheduler)[2] is scheduler
    lite.setup(network())
    assert calls == expected


@every_release
def test_todays_override_of_the_joint_setup_still_gets_three_values(release):
    class Replacing(SingleDevice):
        def setup_module_and_optimizers(self, module, optimizers, scheduler=None):
            module, optimizers, _ = super().setup_module_and_optimizers(module, optimizers)
            return module, optimizers, "own"

    assert Program(strategy=Replacing("cpu"), release=release).setup(*with_optimizer())[2] == "own"


def test_a_strategy_follows_the_release_of_the_lite_that_used_it_last():
    strategy = SingleDevice("cpu")
    model, optimizer = with_optimizer()
    for release, count in (("1.9", 2), ("2", 3), ("1.8", 2)):
        used = Program(strategy=strategy, release=release).strategy
        assert len(used.setup_module_and_optimizers(model, [optimizer])) == count


@both_copies
def test_overrides_of_reduce_and_of_the_sharded_context_stay_in_force(base):
    class Own(base):
        def reduce(self, tensor, *args, **kwargs):
            return super().reduce(tensor, *args, **kwargs) + 1

        def module_sharded_context(self):
            return torch.no_grad()

    lite = Program(strategy=Own("cpu"), release="1.8")
    assert lite.run(lambda self: (self.strategy.reduce(1), torch.is_grad_enabled())) == (2, False)


@old_releases
def test_is_distributed(release):
    lites = [on_cpu(release), on_cpu(release, strategy="ddp", devices=2), on_cpu(release, devices=2)]
    assert [lite._connector.is_distributed for lite in lites] == [False, True, True]


# Accelerators and errors


def test_the_removed_accelerators_answer_on_any_machine():
    assert legacy.GPUAccelerator.is_available() == torch.cuda.is_available()
    assert legacy.GPUAccelerator().auto_device_count() == torch.cuda.device_count()
    assert legacy.GPUAccelerator.get_parallel_devices([1]) == [torch.device("cuda", 1)]
    assert (legacy.CPUAccelerator.is_available(), legacy.CPUAccelerator.parse_devices("2")) == (True, 2)
    assert legacy.TPUAccelerator.is_available() is False
    assert legacy.TPUAccelerator.get_parallel_devices(legacy.TPUAccelerator.parse_devices("8")) == list(range(8))
    with pytest.raises(TypeError, match="devices=4"):
        legacy.TPUAccelerator.parse_devices(4)


@pytest.mark.parametrize(("devices", "builtin"), [(["0"], TypeError), (1.5, TypeError), ([0, 0], ValueError)])
@pytest.mark.parametrize("release", ["1.8", "1.9", "default"])
def test_malformed_devices_raise_both_types(release, devices, builtin):
    with pytest.raises(MisconfigurationException, match="devices=") as raised:
        Program("gpu", devices=devices, release=release)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), builtin)


class Overriding(legacy.DDPStrategy):
    def barrier(self):
        pass


@pytest.mark.parametrize("kind", [legacy.HorovodStrategy, Overriding])
@pytest.mark.parametrize("release", ["1.8", "1.9", "default"])
def test_an_unsupported_strategy_raises_both_types(release, kind):
    with pytest.raises(NotImplementedError, match=kind.__name__) as raised:
        Program(strategy=kind(), release=release)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), TypeError)
    assert isinstance(raised.value, MisconfigurationException) == (release == "default")


# Optimizers


@every_release
@pytest.mark.parametrize("set_to_none", [False, True])
def test_set_to_none_reaches_an_optimizer_that_has_another_name_for_it(release, set_to_none):
    class Foreign(torch.optim.SGD):
        def zero_grad(self, set_grads_to_None=False):
            super().zero_grad(set_grads_to_None)

    model, optimizer = on_cpu(release).setup(*with_optimizer(nn.PReLU(), Foreign))
    model(torch.ones(1)).backward()
    optimizer.zero_grad(set_to_none=set_to_none)
    assert (next(model.parameters()).grad is None) == set_to_none


@every_release
def test_an_optimizer_that_skips_its_base_constructor_steps_and_resumes(release):
    class Wrapping(torch.optim.Optimizer):
        def __init__(self, inner):
            vars(self).update(inner=inner, param_groups=inner.param_groups, defaults=inner.defaults, state=inner.state)

        def step(self, closure=None):
            return self.inner.step(closure)

    lite = on_cpu(release)
    model, inner = with_optimizer()
    model, optimizer = lite.setup(model, Wrapping(inner))
    assert_close(train(model, optimizer, lite.backward), train(*with_optimizer()))
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(optimizer.state_dict()["state"], inner.state_dict()["state"])


# Loaders


class Tagged(DataLoader):
    def __init__(self, split, *args, fold=0, **options):
        super().__init__(*args, **options)


class Inheriting(Tagged):
    pass


@every_release
@pytest.mark.parametrize("kind", [Tagged, Inheriting])
def test_a_loaders_arguments_became_attributes_until_1_6(release, kind):
    def look(lite):
        loader = lite.setup_dataloaders(kind("val", dataset=[1, 2], fold=3, batch_size=2))
        return getattr(loader, "split", None), getattr(loader, "fold", None), [batch.tolist() for batch in loader]

    before = dict(vars(kind))
    assert on_cpu(release).run(look) == (*(("val", 3) if release in ("1.5", "1.6") else (None, None)), [[1, 2]])
    assert dict(vars(kind)) == before
