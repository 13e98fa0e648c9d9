"""What `load` admits from a pickle, also through a `CheckpointIO`."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import os
import pickle
import random
import sys
import types
import warnings
from pathlib import Path, PurePosixPath

import lightning.fabric.plugins
import lightning.pytorch.plugins
import lightning_fabric.plugins
import numpy as np
import pytest
import torch
from numpy.testing import assert_equal
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from fabric_compat import legacy
from support import saving, write
from support.saving import Program

lite, path = saving.lite, saving.path
pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


# The pickle policy


@dataclasses.dataclass
class Settings:
    rate: float


class Stage(enum.Enum):
    TRAIN = 1


Pair = collections.namedtuple("Pair", "left right")


class Net(nn.Module):
    class Head(nn.Linear):
        pass

    def __init__(self, activation=torch.relu):
        super().__init__()
        self.head, self.activation = self.Head(2, 2), activation

    def forward(self, x):
        return self.activation(self.head(x))


class Vocabulary:
    pass


class Call:
    """Unpickling it calls the function."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def halve(epoch):
    return 0.5**epoch


ADMITTED = [
    argparse.Namespace(lr=0.1, out=Path("runs")),
    types.SimpleNamespace(a=1),
    PurePosixPath("a/b"),
    datetime.datetime(2022, 5, 1, tzinfo=datetime.timezone.utc),
    datetime.date(2022, 5, 1),
    datetime.timedelta(days=1),
    decimal.Decimal("0.1"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1], maxlen=2),
    collections.Counter("aab"),
    {1},
    frozenset({1}),
    range(3),
    b"\xff",
    b"",
    1 + 2j,
    2**100,
    np.float32(0.5),
    np.int64(3),
    np.bool_(True),
    np.str_("a"),
    np.datetime64("2022-05-01"),
    np.dtype("int16"),
    torch.float16,
    torch.device("cpu"),
    torch.Size([2]),
    Settings(0.1),
    Stage.TRAIN,
    Pair(1, 2),
]


@pytest.mark.parametrize("value", ADMITTED, ids=lambda value: type(value).__name__)
def test_plain_data_and_the_programs_own_records_are_admitted(lite, path, value):
    lite.save({"value": value}, path)
    loaded = lite.load(path)["value"]
    assert (type(loaded), loaded) == (type(value), value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.array(["a", "bc"]),
        np.array([None, 1]),
        np.zeros(2, "i4,f8"),
        np.zeros(0),
        np.ma.masked_less([1, 2], 2),
        np.rec.fromarrays([[1, 2]], names="a"),
    ],
    ids=["transposed", "text", "objects", "structured", "empty", "masked", "records"],
)
def test_arrays_are_admitted(lite, path, array):
    lite.save(array, path)
    loaded = lite.load(path)
    assert (type(loaded), loaded.dtype, loaded.tolist()) == (type(array), array.dtype, array.tolist())


def test_the_states_of_generators_are_admitted(lite, path):
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    lite.save(states, path)
    assert_equal(lite.load(path), states)


@pytest.mark.parametrize(
    "build",
    [
        Net,
        lambda: Net(torch.tanh),
        lambda: Net(nn.functional.gelu),
        lambda: Net(nn.functional.silu),
        lambda: Net(nn.functional.logsigmoid),
        lambda: nn.TransformerEncoderLayer(2, 1, 4),
        lambda: nn.LSTM(2, 2),
        lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
        lambda: nn.Sequential(nn.LazyLinear(2), nn.LayerNorm(2)),
    ],
    ids=["relu", "tanh", "gelu", "silu", "logsigmoid", "transformer", "lstm", "spectral", "weight norm", "lazy"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_whole_models_are_admitted(lite, path, build):
    model, x = build().eval(), torch.rand(3, 2)
    expected = model(x)
    lite.save(model, path)
    assert_close(lite.load(path)(x), expected)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2]),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1),
        lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(optimizer, 0.5)]),
    ],
    ids=["steps", "one cycle", "cyclic", "chained"],
)
@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
def test_a_whole_model_optimizer_and_scheduler_carry_on_together(lite, path, schedule, wrapped):
    def step(model, optimizer, scheduler):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        scheduler.step()
        return list(model.parameters()), scheduler.get_last_lr()

    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if wrapped:
        model, optimizer = lite.setup(model, optimizer)
    parts = model, optimizer, schedule(optimizer)
    step(*parts)
    lite.save(parts, path)
    assert_close(step(*lite.load(path)), step(*parts))


@pytest.mark.parametrize(
    ("value", "name"),
    [(Vocabulary(), "test_pickle_policy.Vocabulary"), (halve, "test_pickle_policy.halve"), (len, "len")],
)
def test_anything_else_is_refused_by_name_until_it_is_trusted(lite, path, value, name):
    lite.save({"value": value}, path)
    with pytest.raises(pickle.UnpicklingError, match=rf"last\.pt.*{name}.*trusted=True.*--trust-checkpoints"):
        lite.load(path)
    assert type(lite.load(path, trusted=True)["value"]) is type(value)
    assert type(lite.load(path, weights_only=False)["value"]) is type(value)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "oldest format"])
def test_a_refused_function_is_not_called(lite, path, tmp_path, zipped):
    torch.save(Call(os.mkdir, str(tmp_path / "made")), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        lite.load(path)
    assert not (tmp_path / "made").exists()


def test_methods_of_admitted_classes_are_refused(lite, path):
    lite.save(Call(getattr, Net, "forward"), path)
    with pytest.raises(pickle.UnpicklingError, match="forward of Net"):
        lite.load(path)


def test_a_module_that_the_program_has_not_imported_is_not_imported_for_it(lite, path, tmp_path, monkeypatch):
    write(tmp_path / "far_away.py", "import torch\nclass Far(torch.nn.Identity): pass")
    monkeypatch.syspath_prepend(tmp_path)
    lite.save(__import__("far_away").Far(), path)
    del sys.modules["far_away"]
    with pytest.raises(pickle.UnpicklingError, match=r"far_away\.Far.*not imported"):
        lite.load(path)
    assert "far_away" not in sys.modules
    assert type(lite.load(path, trusted=True)) is sys.modules.pop("far_away").Far


def test_a_class_that_the_program_no_longer_defines_is_named(lite, path, monkeypatch):
    lite.save(Settings(0.1), path)
    monkeypatch.delattr(sys.modules[__name__], "Settings")
    with pytest.raises(pickle.UnpicklingError, match=r"Settings.*does not define"):
        lite.load(path)
    with pytest.raises(AttributeError, match="Settings"):
        lite.load(path, trusted=True)


def test_torchs_own_allow_list_counts(lite, path):
    lite.save([Vocabulary(), Settings(0.1)], path)
    with torch.serialization.safe_globals([Vocabulary]):
        assert [type(value) for value in lite.load(path)] == [Vocabulary, Settings]


def test_weights_only_admits_tensors_and_containers_and_no_more(lite, path, monkeypatch):
    monkeypatch.setenv("FABRIC_COMPAT_TRUST_CHECKPOINTS", "1")
    lite.save({"w": [torch.ones(1)]}, path)
    assert_close(lite.load(path, weights_only=True), {"w": [torch.ones(1)]})
    lite.save(Net(), path)
    with pytest.raises(pickle.UnpicklingError, match=r"weights_only=True.*test_pickle_policy\.Net") as error:
        lite.load(path, weights_only=True)
    assert len(str(error.value)) < 300 + len(str(path))
    with pytest.raises(ValueError, match="contradict"):
        lite.load(path, weights_only=True, trusted=True)


@pytest.mark.parametrize("options", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}], ids=str)
def test_torchs_other_formats_open_without_a_warning(lite, path, options):
    torch.save({"w": torch.ones(2), "args": Settings(0.1), "head": Net().head}, path, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded = lite.load(path)
    assert (loaded["w"].tolist(), loaded["args"], type(loaded["head"])) == ([1, 1], Settings(0.1), Net.Head)


@pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit)")
def test_torchscript_is_code_and_needs_trust(lite, path):
    torch.jit.trace(nn.ReLU(), torch.ones(1)).save(str(path))
    with pytest.raises(pickle.UnpicklingError, match=r"TorchScript.*trusted=True"):
        lite.load(path)
    assert lite.load(path, trusted=True)(torch.tensor([-1.0])).item() == 0


# CheckpointIO

COPIES = [lightning.fabric.plugins, lightning_fabric.plugins]


@pytest.mark.parametrize("plugins", COPIES, ids=lambda module: module.__name__)
@pytest.mark.parametrize("inside_strategy", [False, True])
def test_an_old_checkpoint_io_gets_the_content_and_the_path(plugins, inside_strategy):
    class Shelf(plugins.CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            self.files = {path: checkpoint}

        def load_checkpoint(self, path, storage_options=None):
            return self.files[path]

        def remove_checkpoint(self, path):
            del self.files[path]

    shelf, content = Shelf(), [Vocabulary()]
    strategy = legacy.SingleDeviceStrategy("cpu", checkpoint_io=shelf)
    lite = Program(strategy=strategy) if inside_strategy else Program(plugins=shelf)
    lite.save(content, "key")
    assert shelf.files["key"] is lite.load("key") is content
    with pytest.raises(TypeError, match="weights_only"):
        lite.load("key", weights_only=True)


@pytest.mark.parametrize("plugins", COPIES, ids=lambda module: module.__name__)
def test_a_subclass_of_the_stock_io_keeps_its_behaviour_and_the_policy(plugins, path):
    class Stamping(plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint({**checkpoint, "stamp": Settings(1)}, path, storage_options)

        def load_checkpoint(self, path, map_location=lambda storage, location: storage):
            return {**super().load_checkpoint(path, map_location), "read": True}

    lite = Program(plugins=[Stamping()])
    lite.save({"w": torch.tensor(2)}, path)
    assert lite.load(path) == {"w": 2, "stamp": Settings(1), "read": True}
    lite.save({"words": Vocabulary()}, path)
    with pytest.raises(pickle.UnpicklingError, match="Vocabulary"):
        lite.load(path)


@pytest.mark.parametrize("inner", [None, lightning.fabric.plugins.TorchCheckpointIO()], ids=["alone", "around stock"])
def test_the_asynchronous_io_writes_and_reads_by_the_policy(path, inner):
    plugin = lightning.pytorch.plugins.AsyncCheckpointIO(inner)
    lite = Program(plugins=plugin)
    lite.save({"args": Settings(0.1)}, path)
    plugin.teardown()
    assert lite.load(path) == {"args": Settings(0.1)}
