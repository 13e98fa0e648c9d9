"""Objects that the first release pickled still open, and work afterwards.

A pickle holds the path of each class and the names of its attributes. If a test here fails after a move, list the old
path in `fabric_compat.utils.moved`. If it fails after an attribute was renamed, translate it in `__setstate__`.
"""

import io
import json
import pickle
import random
from importlib import import_module
from pathlib import Path

import pytest
import torch
from lightning.fabric import strategies
from lightning.fabric.plugins import Precision
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

from fabric_compat import Lite, legacy
from fabric_compat.checkpoint import CheckpointInfo
from fabric_compat.translate import translate

SAMPLES = Path(__file__).parent / "samples" / "release-1"
INDEX = json.loads((SAMPLES / "pickles.json").read_text())
# Attributes that the first release did not set, and that the code does not count on finding.
OPTIONAL_ATTRIBUTES = {"_lite_methods", "is_distributed"}


@pytest.fixture(autouse=True)
def program(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    return import_module("sample_program")


def locate(name):
    return SAMPLES / "pickles" / f"{name}.pt"


def load_with_torch(name):
    return torch.load(locate(name), weights_only=False)


def load_with_lite(name):
    return Lite("cpu", release="2").load(locate(name), trusted=not INDEX[name]["opens_without_trust"])


@pytest.fixture(params=[load_with_torch, load_with_lite])
def load(request):
    return request.param


def list_pickled_attributes(root):
    """Pickle `root`, and return the attributes of the objects of our classes on the way, by class."""
    attributes = {}

    class Recorder(pickle.Pickler):
        def reducer_override(self, value):
            cls = type(value)
            if not isinstance(value, type) and any(base.__module__.startswith("fabric_compat") for base in cls.__mro__):
                attributes.setdefault(cls, {}).update(getattr(value, "__dict__", ()))
            return NotImplemented

    Recorder(io.BytesIO()).dump(root)
    return attributes


def test_the_index_lists_every_sample():
    assert {path.stem for path in (SAMPLES / "pickles").iterdir()} == INDEX.keys()


def test_unpickled_objects_have_the_attributes_of_new_ones(program):
    """Catch the renamed attribute that no other test happens to read. A default on the class counts as present."""
    faults = []
    for name, build in program.BUILDERS.items():
        old, new = list_pickled_attributes(load_with_torch(name)), list_pickled_attributes(build())
        for cls in old.keys() & new.keys():
            known = {*dir(cls), *OPTIONAL_ATTRIBUTES}
            # A method that is put on new objects is a feature that old ones never had.
            missing = [key for key in new[cls].keys() - old[cls].keys() - known if not callable(new[cls][key])]
            unused = old[cls].keys() - new[cls].keys() - known
            faults += [f"{name}: the unpickled {cls.__name__} lacks {key}" for key in missing]
            faults += [f"{name}: a new {cls.__name__} has no {key}" for key in unused]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(("name", "factor"), [("model-custom-precision", 2), ("model-saved-ddp", 1), ("model-xla", 1)])
def test_a_model_runs(load, program, name, factor):
    if name == "model-saved-ddp" and not hasattr(torch.nn.parallel.distributed, "_BucketCapacityConfig"):
        pytest.skip("The sample holds an object of the newer torch that wrote it.")
    model = load(name)
    torch.testing.assert_close(model(program.INPUT), factor * program.OUTPUT)
    assert model.load_state_dict(model.state_dict()).missing_keys == []


@pytest.mark.filterwarnings("ignore:.*prefetch")
@pytest.mark.parametrize("name", ["lite-1.6", "lite-1.9", "lite-2"])
def test_a_lite_trains(load, name):
    assert load(name).run() == -0.5


def test_a_lite_keeps_its_release_and_precision(load, program):
    assert list(load("lite-1.6").setup(program.make_layer()).state_dict()) == ["_module.weight", "_module.bias"]
    assert load("lite-1.6")._precision_plugin.precision == "bf16"
    assert load("lite-1.9")._precision_plugin.precision == "64"


def test_a_lite_saves_through_its_checkpoint_plugin(load, tmp_path):
    lite = load("lite-wrapping-io")
    lite.save({"step": 3}, tmp_path / "state.pt")
    assert lite.load(tmp_path / "state.pt") == {"step": 3}


@pytest.mark.parametrize(
    ("name", "fabric_class"),
    [
        ("lite-sharded", strategies.DDPStrategy),
        ("lite-fsdp", strategies.FSDPStrategy),
        ("lite-deepspeed", strategies.DeepSpeedStrategy),
        ("lite-mesh", strategies.DDPStrategy),
        ("lite-replicated", strategies.DDPStrategy),
    ],
)
def test_a_lite_keeps_its_parallel_strategy(load, name, fabric_class):
    lite = load(name)
    assert isinstance(lite.strategy, fabric_class)
    assert type(lite.strategy).__module__.startswith("fabric_compat")
    assert (lite.device.type, lite.strategy.num_processes, lite.is_global_zero) == ("cpu", 2, True)
    assert lite.strategy.distributed_sampler_kwargs["rank"] == 0


def test_a_lite_keeps_its_layout_map(load):
    assert load("lite-mesh").strategy.distribution.layout_map["weight"].axes == (None, "data")


@pytest.mark.parametrize(
    ("name", "fabric_class"),
    [("lite-xla", strategies.XLAStrategy), ("lite-xla-single", strategies.SingleDeviceXLAStrategy)],
)
def test_a_lite_keeps_its_xla_strategy(load, program, name, fabric_class):
    lite = load(name)
    assert isinstance(lite.strategy, fabric_class)
    assert lite.accelerator.get_parallel_devices(1) == [torch.device("xla", 0)]
    with pytest.raises(ValueError, match="XLA parameters"):
        lite.strategy.setup_optimizer(torch.optim.SGD(program.make_layer().parameters()))


def test_a_lite_keeps_its_cluster_environment(load):
    environment = load("lite-slurm").strategy.cluster_environment
    assert isinstance(environment, SLURMEnvironment)
    assert environment.creates_processes_externally


def test_a_strategy_keeps_its_old_members(load):
    strategy = load("strategy-1.6")
    strategy.setup_environment()
    assert strategy.reduce(torch.tensor(2.0)) == 2
    assert isinstance(strategy.precision_plugin, Precision)
    assert strategy.precision_plugin.precision == "bf16"


@pytest.mark.parametrize("name", ["lightning-module-1.9", "lightning-module-2"])
def test_a_lightning_module_reaches_its_lite(load, program, name):
    task = load(name)
    task.fabric.backward(task(program.INPUT).sum())
    task.optimizers().step()
    assert task.layer.bias.item() == 0.25


@pytest.mark.parametrize("name", ["loader-default", "loader-1.8"])
def test_a_loader_continues_with_its_next_epoch(load, program, name):
    epochs = []
    for loader in (load(name), program.BUILDERS[name]()):
        torch.manual_seed(7)
        epochs.append([list(loader), list(loader)])
    torch.testing.assert_close(*epochs)


def test_a_loader_seeds_its_workers(load, program):
    draws = []
    for loader in (load("loader-default"), program.BUILDERS["loader-default"]()):
        torch.manual_seed(7)
        loader.worker_init_fn(1)
        draws.append(random.random())
    assert draws[0] == draws[1]


def test_the_parts_of_datasets_are_read_and_are_not_split_again(load, program):
    indexed, stream = load("dataset-parts")
    assert (list(indexed), indexed.padded_samples, indexed.any_padded) == ([1, 3, 0], 1, True)
    assert list(stream) == [1, 3, 4]
    loader = program.Program("cpu", "ddp", 2, release="1.9").setup_dataloaders(DataLoader(indexed, 3))
    assert [batch.tolist() for batch in loader] == [[1, 3, 0]]


def test_metrics_go_on_counting(load):
    mean, collection, total = metrics = load("metrics")
    assert [metric(torch.tensor([6.0])) is None for metric in metrics] == [False, False, True]
    assert (mean.compute(), total.compute()) == (3, 9)
    assert {name: value.tolist() for name, value in collection.compute().items()} == {"all": [1, 2, 6], "max": 6}


def test_a_scaler_keeps_its_scale(load):
    assert load("mesh-scaler").scale(torch.tensor(2.0)) == 16


def test_errors_keep_their_types_and_messages(load):
    error = load("error")
    assert isinstance(error, MisconfigurationException)
    assert isinstance(error, ValueError)
    assert "abacus" in str(error)
    for error, builtin in zip(load("other-errors"), (EOFError, ValueError, RuntimeError), strict=True):
        assert isinstance(error, builtin)
        assert str(error) == "the message"


def test_public_classes_and_functions_are_those_of_today(load):
    for (module, name), value in load("public-names").items():
        assert value is getattr(import_module(module), name)


@pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")
def test_the_objects_of_old_import_paths_work(load):
    names = load("old-names")
    assert all(issubclass(names[name], Lite) for name in ("Fabric", "StandaloneLite", "LightningLite"))
    assert names["seed_everything"](3) == 3
    assert list(names["LoggerCollection"]) == []


def test_legacy_objects_are_translated(load, program):
    def translate_objects(strategy, precision, accelerator):
        return str(translate(accelerator, strategy, 2, plugins=[precision], release="1.6").arguments)

    objects = load("legacy-objects")
    assert isinstance(objects[0], legacy.DDPPlugin)
    assert "find_unused_parameters=True" in translate_objects(*objects)
    assert translate_objects(*objects) == translate_objects(*program.make_legacy_objects())


def test_distributions_plan_as_before(load, program):
    model_parallel, data_parallel, layout, dry_run = load("distributions")
    assert model_parallel.dry_run(program.make_layer()).total_bytes == dry_run.total_bytes == 32
    assert "weight" in str(dry_run)
    assert data_parallel.get_data_layout((4, 2)).axes == layout.axes == ("data", None)
    assert (layout.device_mesh.shape, list(layout.device_mesh.axis_names)) == ((2,), ["data"])


def test_weight_rules_equal_new_ones(load, program):
    rules = load("weight-rules")
    assert (rules, rules.name) == (program.make_rules(), "a")


def test_checkpoint_info_keeps_its_fields(load):
    assert load("checkpoint-info") == CheckpointInfo(prefix="run/ckpt", number=3)


def test_checkpoint_objects_save_and_restore(load):
    files = import_module("fsspec").filesystem("memory")
    try:
        for checkpoint in load("checkpoint-objects"):
            path = checkpoint.save({"step": 4}, metric=1.0)
            assert checkpoint.restore({"step": 0}) == {"step": 4}
            assert checkpoint.best_checkpoint == path
    finally:
        if files.exists("/samples"):
            files.rm("/samples", recursive=True)


def test_a_translation_builds_its_strategy(load, program):
    translation, new = load("translation"), program.BUILDERS["translation"]()
    assert str(translation.arguments) == str(new.arguments)
    assert isinstance(translation.arguments.build()["strategy"], strategies.DDPStrategy)
    assert [note.code for note in translation.notes] == [note.code for note in new.notes]
    assert all(note.old in note.message for note in translation.notes)
