"""The methods and properties of `Lite` on one process, against plain torch and plain Fabric."""

import inspect
import pickle

import lightning.fabric as fabric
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
    DataLoader,
)

import fabric_compat
from fabric_compat import Lite, legacy
from support.training import OLD, Program, X, every_release, network, on_cpu, order, train, with_optimizer

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


# The class


def test_the_old_name_and_order_of_arguments():
    assert fabric_compat.LightningLite is Lite
    parameters = inspect.signature(Lite).parameters.values()
    assert [param.name for param in parameters if param.kind is param.POSITIONAL_OR_KEYWORD] == [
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
        return trace, model.state_dict(), optimizer.state_dict()["state"], [param.grad for param in model.parameters()]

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
    assert_close([param.grad for param in model.parameters()], [param.grad for param in plain.parameters()])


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
    assert [on_cpu(release)._precision.precision for release in ("1.6", "1.8", "1.9", "2")] == [32, 32, "32", "32-true"]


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
