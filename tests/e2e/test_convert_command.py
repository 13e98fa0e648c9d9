"""What `fabric-compat convert` imports."""

import sys

import pytest

from support import execute
from support.hf_folders import write_folder


@pytest.fixture(autouse=True)
def src(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_folder(tmp_path / "src")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "unwanted"), [("--help", {"torch", "numpy", "rich"}), ("src dst --rules litgpt", {"torch", "lightning"})]
)
def test_torch_is_not_imported(tmp_path, words, unwanted):
    finished = execute([sys.executable, "-X", "importtime", "-m", "fabric_compat", "convert", *words.split()], tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert (finished.code, "click" in imported, imported & unwanted) == (0, True, set())
