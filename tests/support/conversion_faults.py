"""A folder to convert, and the check that a failed conversion changed nothing."""

import pytest

from fabric_compat.weights import convert_hf_safetensors_multiprocess as convert
from support.hf_folders import (
    contents,
    shard_name,
    write_folder,
)

SECOND = shard_name(2)


@pytest.fixture
def src(tmp_path):
    return write_folder(tmp_path / "src")


@pytest.fixture
def dst(tmp_path, src):
    return convert(src, tmp_path / "dst", "mindformers")


def refused(root, message, action, error=ValueError):
    before, names = contents(root), sorted(root.rglob("*"))
    with pytest.raises(error, match=message):
        action()
    assert (contents(root), sorted(root.rglob("*"))) == (before, names)


def cut(size):
    return lambda src: (src / SECOND).write_bytes((src / SECOND).read_bytes()[:size])
