"""`save` and `load`: intact files, URLs and damage."""

import argparse
import collections
import contextlib
import errno
import os
import pickle
import resource
import stat
import tempfile
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fabric_compat.lite import _module
from support import saving
from support.saving import OUR_WRAPPERS, sample_model

lite, path = saving.lite, saving.path
pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").makedirs(url)
    yield url
    fsspec.filesystem("memory").rm(url, recursive=True)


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
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), {torch.load(path) for path in path.parent.iterdir()}))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    lite.save("new", path)
    assert seen == [(False, {"old", "new"}), (True, {"new"})]


def test_content_that_cannot_be_pickled_leaves_the_previous_file(lite, path):
    lite.save("old", path)
    with pytest.raises(TypeError, match="generator"):
        lite.save([torch.ones(3), (item for item in ())], path)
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
        lite.save((item for item in ()), f"{bucket}/last.pt")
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


# Our own pickled wrapper


def test_the_current_format_has_a_sample():
    assert f"format-{_module.PICKLE_FORMAT}/wrapper.pt" in OUR_WRAPPERS


def test_a_later_format_is_refused(lite, path, monkeypatch):
    later = _module.PICKLE_FORMAT + 1
    with monkeypatch.context() as patch:
        patch.setattr(_module, "PICKLE_FORMAT", later)
        lite.save(lite.setup(sample_model()), path)
    with pytest.raises(ValueError, match=f"format {later}.*Upgrade fabric-compat"):
        lite.load(path)


@pytest.mark.parametrize(("read_only", "expected"), [("file", "old"), ("folder", "new")])
def test_permissions_count_as_they_do_for_torch_save(lite, read_only, expected):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:
        lite.save("old", path := Path(name, "last.pt"))
        path.chmod(0o444 if read_only == "file" else 0o666)
        path.parent.chmod(0o777 if read_only == "file" else 0o555)
        os.seteuid(user or 65534)  # Root may write anything.
        try:
            with pytest.raises(PermissionError) if read_only == "file" else contextlib.nullcontext():
                lite.save("new", path)
        finally:
            os.seteuid(user)
        assert torch.load(path) == expected
