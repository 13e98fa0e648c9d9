"""`save` and `load`: whole files, the pickle policy, and what the old releases wrote."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import errno
import os
import pickle
import random
import resource
import signal
import stat
import sys
import types
import uuid
import warnings
from pathlib import Path, PurePosixPath

import fsspec
import lightning.fabric.plugins
import lightning.pytorch.plugins
import lightning_fabric.plugins
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from fabric_compat import Lite, legacy
from fabric_compat.lite import _module
from support import PROGRAMS, ROOT, execute, run, write

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")

SAMPLES = ROOT / "tests" / "samples"
OLD_RELEASES = ["1.5", "1.6", "1.7", "1.8", "1.9"]
STATES = [f"{release}/{name}.pt" for release in OLD_RELEASES for name in ("single", "ddp")]
WRAPPERS = [f"{release}/wrapper{kind}.pt" for release in OLD_RELEASES for kind in ("", "_bf16", "_double", "_ddp")]
OUR_WRAPPERS = ["format-1/wrapper.pt", "format-1/wrapper_bf16.pt"]


class Program(Lite):
    def run(self):
        pass


@pytest.fixture
def lite():
    return Program()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").makedirs(url)
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


def sample_model():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Linear(2, 1)).eval()


def tolerance(sample):
    return 2e-2 if "bf16" in sample else 1e-5


# Writing


@pytest.mark.parametrize("content", [{"step": 3}, [1, "two"], "text", None, 0.5], ids=repr)
def test_any_content_comes_back_and_plain_torch_reads_it(lite, path, content):
    lite.save(content=content, filepath=path)
    assert lite.load(filepath=str(path)) == torch.load(path) == content
    assert list(path.parent.iterdir()) == [path]


def test_a_bare_state_dict_keeps_its_type_and_metadata(lite, path):
    state = sample_model().state_dict()
    lite.save(state, path)
    loaded = lite.load(path)
    assert (type(loaded), loaded._metadata) == (collections.OrderedDict, state._metadata)
    assert_close(loaded, state)


def test_fabrics_order_of_arguments_is_explained(lite, path):
    with pytest.raises(TypeError, match="other way round"):
        lite.save(path, {"step": 1})
    assert not path.exists()


def test_missing_folders_are_made_and_home_is_expanded(lite, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lite.save(1, "~/runs/a/last.pt")
    assert lite.load("~/runs/a/last.pt") == torch.load(tmp_path / "runs/a/last.pt") == 1


def test_a_link_stays_a_link_and_the_mode_stays(lite, path, tmp_path):
    lite.save("old", path)
    path.chmod(0o640)
    link = tmp_path / "link.pt"
    link.symlink_to(path)
    lite.save("new", link)
    assert (link.is_symlink(), torch.load(path), stat.S_IMODE(path.stat().st_mode)) == (True, "new", 0o640)


def test_a_folder_as_the_target_is_named(lite, tmp_path):
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        lite.save(1, tmp_path)
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        lite.load(tmp_path)


def test_the_data_is_synced_before_it_takes_the_targets_name(lite, path, monkeypatch):
    lite.save("old", path)
    seen, sync = [], os.fsync

    def watched(descriptor):
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), {torch.load(each) for each in path.parent.iterdir()}))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    lite.save("new", path)
    assert seen == [(False, {"old", "new"}), (True, {"new"})]


def test_content_that_cannot_be_pickled_leaves_the_previous_file(lite, path):
    lite.save("old", path)
    with pytest.raises(TypeError, match="generator"):
        lite.save([torch.ones(3), (each for each in ())], path)
    assert (lite.load(path), list(path.parent.iterdir())) == ("old", [path])


@pytest.mark.parametrize("room", [0, 100, 200_000, 400_100], ids="{} bytes".format)
def test_a_full_disk_leaves_the_previous_file(lite, path, room):
    lite.save("old", path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"Cannot save a checkpoint.*last\.pt") as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            lite.save(torch.ones(100_000), path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert (lite.load(path), list(path.parent.iterdir())) == ("old", [path])


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A program saves 128 MiB, measures its memory, and is killed when the next save has written its first MiB."""
    folder = tmp_path_factory.mktemp("killed")
    program = """
        import os, resource, signal, sys
        import torch
        from fabric_compat import Lite

        def peak():
            if sys.platform == "darwin":
                return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            # getrusage would start from the peak of the process that started this one.
            return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)

        lite = Lite()
        lite.save({"step": 1}, "out/last.pt")
        weights = [torch.ones(2**24), torch.ones(2**24)]
        before = peak()
        lite.save(weights, "large.pt")
        print(peak() - before, os.path.getsize("large.pt"), flush=True)
        os.remove("large.pt")

        # The write that passes the limit raises SIGXFSZ, which makes the moment of the kill exact.
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        lite.save(weights, "out/last.pt")
    """
    return folder / "out", execute([sys.executable, write(folder / "program.py", program)], folder)


def test_a_kill_in_mid_write_leaves_the_previous_file(lite, killed):
    folder, finished = killed
    assert finished.code == -signal.SIGKILL, finished.stderr
    assert lite.load(folder / "last.pt") == {"step": 1}
    (part,) = set(folder.iterdir()) - {folder / "last.pt"}
    assert part.stat().st_size == 2**20
    assert part.name.startswith(".") and part.suffix != ".pt"


def test_saving_makes_no_second_copy_in_memory(killed):
    growth, size = map(int, killed[1].stdout.split())
    assert size > 2**27 and growth < size / 8


# URLs


@pytest.mark.parametrize("name", ["last.pt", "a/b/last.pt", "run[1]/loss=0.5[best].pt", "what?/*.pt"])
def test_a_url_is_written_replaced_and_read(lite, bucket, name):
    url = f"{bucket}/{name}"
    lite.save("old", url)
    lite.save(argparse.Namespace(step=2), url)
    assert lite.load(url) == argparse.Namespace(step=2)
    assert fsspec.filesystem("memory").find(bucket) == [url.removeprefix("memory:/")]


def test_a_failed_save_leaves_the_previous_file_at_a_url(lite, bucket):
    lite.save("old", f"{bucket}/last.pt")
    with pytest.raises(TypeError, match="generator"):
        lite.save((each for each in ()), f"{bucket}/last.pt")
    assert lite.load(f"{bucket}/last.pt") == "old"
    assert len(fsspec.filesystem("memory").find(bucket)) == 1


def test_a_folder_at_a_url_is_named(lite, bucket):
    lite.save(1, f"{bucket}/run/last.pt")
    with pytest.raises(IsADirectoryError, match=f"{bucket}/run"):
        lite.save(2, f"{bucket}/run")
    with pytest.raises(IsADirectoryError, match=f"{bucket}/run"):
        lite.load(f"{bucket}/run")
    assert len(fsspec.filesystem("memory").find(bucket)) == 1


def test_a_file_url_is_a_local_path(lite, path):
    lite.save(7, f"file://{path}")
    assert lite.load(f"file://{path}") == torch.load(path) == 7


def test_an_unknown_protocol_is_named(lite):
    with pytest.raises(ValueError, match="nowhere"):
        lite.save(1, "nowhere://last.pt")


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
    np.testing.assert_equal(lite.load(path), states)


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
    ("value", "name"), [(Vocabulary(), "test_checkpoints.Vocabulary"), (halve, "test_checkpoints.halve"), (len, "len")]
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
        assert [type(each) for each in lite.load(path)] == [Vocabulary, Settings]


def test_weights_only_admits_tensors_and_containers_and_no_more(lite, path, monkeypatch):
    monkeypatch.setenv("FABRIC_COMPAT_TRUST_CHECKPOINTS", "1")
    lite.save({"w": [torch.ones(1)]}, path)
    assert_close(lite.load(path, weights_only=True), {"w": [torch.ones(1)]})
    lite.save(Net(), path)
    with pytest.raises(pickle.UnpicklingError, match=r"weights_only=True.*test_checkpoints\.Net") as error:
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


def test_trust_checkpoints_reaches_load_and_torch_load(tmp_path):
    program = """
        import torch
        from pytorch_lightning.lite import LightningLite

        class Vocabulary:
            size = 3

        class Program(LightningLite):
            def run(self):
                self.save(Vocabulary(), "last.pt")
                print("RESULT", [self.load("last.pt").size, torch.load("last.pt").size])

        Program().run()
    """
    assert run("--trust-checkpoints", write(tmp_path / "program.py", program), cwd=tmp_path).result == [3, 3]


# Missing and damaged files


def test_a_missing_file_is_named(lite, path, bucket):
    for place in (str(path), f"{bucket}/last.pt"):
        with pytest.raises(FileNotFoundError, match=f"no checkpoint at {place}"):
            lite.load(place)


@pytest.mark.parametrize("options", [{}, {"trusted": True}, {"weights_only": True}], ids=str)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:3],
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: bytes(len(data)),
        lambda data: b"<html>Not found</html>\n",
        lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        lambda data: b"config:\n  rate: 0.1\n",
        lambda data: b"Internal Server Error\n",
        lambda data: pickle.dumps({"not": "from torch"}, 2),
    ],
    ids=["empty", "3 bytes", "half", "1 byte short", "zeros", "html", "lfs pointer", "yaml", "text", "bare pickle"],
)
def test_a_damaged_file_gives_a_short_error_with_its_name(lite, path, damage, options):
    lite.save(sample_model().state_dict(), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RuntimeError, match=r"last\.pt.*corrupt") as error:
        lite.load(path, **options)
    assert isinstance(error.value, pickle.UnpicklingError) and isinstance(error.value, EOFError)
    assert len(str(error.value)) < 300 + len(str(path))


@pytest.mark.filterwarnings("ignore")
def test_whichever_byte_of_the_index_is_wrong_an_error_names_the_file(lite, path):
    lite.save({"w": torch.ones(2), "args": argparse.Namespace(lr=0.1)}, path)
    whole, refused = path.read_bytes(), 0
    for place in range(whole.index(b"\x80\x02"), whole.index(b"PK\x07\x08")):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            lite.load(path)
        except pickle.UnpicklingError as error:
            assert "last.pt" in str(error)
            refused += 1
    assert refused > 100


def test_the_oldest_format_cut_short_anywhere_is_called_corrupt(lite, path):
    torch.save({"w": torch.ones(2)}, path, _use_new_zipfile_serialization=False)
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(pickle.UnpicklingError, match=r"last\.pt.*corrupt"):
            lite.load(path)


def test_a_zip_archive_of_something_else_is_no_checkpoint(lite, tmp_path):
    np.savez(tmp_path / "arrays.npz", np.ones(2))
    with pytest.raises(RuntimeError, match=r"arrays\.npz.*not a checkpoint"):
        lite.load(tmp_path / "arrays.npz")


class Choosy(nn.Module):
    def __setstate__(self, state):
        raise RuntimeError("this model needs its vocabulary first")


def test_an_error_of_the_programs_own_class_is_not_taken_for_damage(lite, path):
    lite.save(Choosy(), path)
    with pytest.raises(RuntimeError, match=r"^this model needs its vocabulary first$"):
        lite.load(path)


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


# What the old releases wrote


def test_no_sample_goes_untested():
    found = {path.relative_to(SAMPLES).as_posix() for path in SAMPLES.glob("*/*.pt")}
    assert found == {*STATES, *WRAPPERS, *OUR_WRAPPERS, "format-1/deepspeed.pt"}  # The last in test_deepspeed.py.


@pytest.mark.parametrize("release", ["default", "2"])
@pytest.mark.parametrize("sample", STATES)
def test_every_key_layout_loads(sample, release):
    lite = Program("cpu", release=release)
    saved, plain = lite.load(SAMPLES / sample), sample_model()
    model, optimizer = lite.setup(plain, torch.optim.Adam(plain.parameters()))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_close(plain(saved["input"]), saved["output"])
    assert_close(optimizer.optimizer.state[plain[0].weight]["exp_avg"], saved["optimizer"]["state"][0]["exp_avg"])
    assert (saved["args"].lr, saved["best"], saved["history"].tolist()) == (0.1, 0.25, [0, 1, 2])


@pytest.mark.parametrize("release", OLD_RELEASES)
def test_a_selected_release_reads_and_writes_its_own_layout(release):
    lite = Program(release=release)
    saved, model = lite.load(SAMPLES / release / "single.pt"), lite.setup(sample_model())
    model.load_state_dict(saved["model"])
    assert list(model.state_dict()) == list(saved["model"])
    assert_close(model.state_dict(), saved["model"])


@pytest.mark.parametrize(("release", "sample"), [("1.6", "1.8"), ("1.7", "1.6"), ("1.8", "1.7"), ("1.9", "1.5")])
def test_a_selected_release_says_how_to_read_another_layout(release, sample):
    lite = Program(release=release)
    with pytest.raises(RuntimeError, match="--lightning default"):
        lite.setup(sample_model()).load_state_dict(lite.load(SAMPLES / sample / "single.pt")["model"])


@pytest.mark.parametrize("prefix", ["_module.", "_module.module.", "_forward_module.", "_forward_module.module."])
def test_a_child_called_module_is_not_taken_for_ddp(lite, prefix):
    source, target = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    lite.setup(target).load_state_dict(source.state_dict(prefix=prefix))
    assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize("prefix", ["_module.", "_module.module.", "_forward_module.module."])
def test_wrong_keys_in_an_old_layout_are_reported_under_the_models_names(lite, prefix):
    state = nn.Linear(2, 2).state_dict(prefix=prefix)
    state[f"{prefix}gain"] = state.pop(f"{prefix}bias")
    assert tuple(lite.setup(nn.Linear(2, 2)).load_state_dict(state, strict=False)) == (["bias"], ["gain"])


@pytest.mark.parametrize("sample", [*WRAPPERS, *OUR_WRAPPERS])
@pytest.mark.parametrize("trusted", [False, True], ids=["restricted", "trusted"])
def test_a_whole_wrapper_opens_computes_the_same_and_saves_again(lite, path, sample, trusted):
    saved = lite.load(SAMPLES / sample, trusted=trusted)
    wrapper, x = saved["wrapper"], saved["input"]
    dtypes = []
    last = [*wrapper.modules()][-1]
    with last.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype)):
        assert_close(wrapper(x), saved["output"], atol=tolerance(sample), rtol=0)
    assert dtypes == [torch.bfloat16 if "bf16" in sample else torch.float64 if "double" in sample else torch.float32]
    lite.save(wrapper, path)
    assert_close(lite.load(path)(x), wrapper(x))


@pytest.mark.parametrize("release", OLD_RELEASES)
@pytest.mark.parametrize(("wrapper", "state"), [("wrapper.pt", "single.pt"), ("wrapper_ddp.pt", "ddp.pt")])
def test_a_whole_wrapper_keeps_the_keys_of_its_release(lite, release, wrapper, state):
    expected = lite.load(SAMPLES / release / state)["model"]
    assert_close(lite.load(SAMPLES / release / wrapper)["wrapper"].state_dict(), expected)


@pytest.fixture(scope="module")
def under_run(tmp_path_factory):
    return run(PROGRAMS / "read_samples.py", SAMPLES, cwd=tmp_path_factory.mktemp("samples")).result


@pytest.mark.parametrize("sample", [*STATES, *WRAPPERS, *OUR_WRAPPERS])
def test_under_run_every_sample_opens(under_run, sample):
    assert under_run[sample]["load"] == pytest.approx(0, abs=tolerance(sample))


@pytest.mark.parametrize("sample", STATES)
def test_under_run_a_bare_torch_load_takes_plain_data(under_run, sample):
    assert under_run[sample]["torch.load"] == pytest.approx(0, abs=tolerance(sample))


@pytest.fixture(scope="module")
def under_run_of_1_9(tmp_path_factory):
    """Its wrapper has the name of today's, so `torch.load` can only find it when that release is selected."""
    return run("--lightning", "1.9", PROGRAMS / "read_samples.py", SAMPLES, cwd=tmp_path_factory.mktemp("1.9")).result


@pytest.mark.parametrize("sample", [each for each in [*WRAPPERS, *OUR_WRAPPERS] if "ddp" not in each])
def test_under_run_torch_load_opens_a_whole_wrapper_only_when_told_to(under_run, under_run_of_1_9, sample):
    found = (under_run_of_1_9 if sample.startswith("1.9") else under_run)[sample]
    assert "UnpicklingError" in found["torch.load"]
    assert found["torch.load of anything"] == pytest.approx(0, abs=tolerance(sample))


# Our own pickled wrapper


def test_the_current_format_has_a_sample():
    assert f"format-{_module.PICKLE_FORMAT}/wrapper.pt" in OUR_WRAPPERS


def test_our_wrapper_keeps_the_release_that_wrote_it(lite):
    first_keys = [next(iter(lite.load(SAMPLES / sample)["wrapper"].state_dict())) for sample in OUR_WRAPPERS]
    assert first_keys == ["0.weight", "_module.0.weight"]


def test_a_later_format_is_refused(lite, path, monkeypatch):
    later = _module.PICKLE_FORMAT + 1
    with monkeypatch.context() as patch:
        patch.setattr(_module, "PICKLE_FORMAT", later)
        lite.save(lite.setup(sample_model()), path)
    with pytest.raises(ValueError, match=f"format {later}.*Upgrade fabric-compat"):
        lite.load(path)
