"""The checks of released samples that need other processes: a new interpreter, loader workers or two ranks."""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from support.formats import list_keys_of_format_1

SAMPLES = Path(__file__).parent / "samples" / "release-1"

# The restricted loader imports no module for a file, except the old homes of our own classes.
LOAD_WITHOUT_TRUST = """
import sys
from fabric_compat import Lite

lite = Lite("cpu", release="2")
assert "fabric_compat.engines._xla" not in sys.modules
model = lite.load(sys.argv[1])
print(model(sys.modules["torch"].tensor([[1.0, 2.0]])).item())
"""


@pytest.fixture
def program(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    return import_module("sample_program")


def run_python(*arguments):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_the_restricted_loader_opens_an_old_path_that_is_not_imported():
    sample = json.loads((SAMPLES / "pickles.json").read_text())["model-xla"]
    assert sample["opens_without_trust"]
    assert "fabric_compat.engines._xla:XLAPrecision" in sample["globals"]
    assert run_python("-c", LOAD_WITHOUT_TRUST, SAMPLES / "pickles" / "model-xla.pt") == "3.5\n"


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_workers_resume_and_write_the_released_keys(program, tmp_path):
    uninterrupted = program.read_with_workers(tmp_path / "new", seed=0)
    resumed = program.read_with_workers(shutil.copytree(SAMPLES / "workers", tmp_path / "old"), seed=5, resume=True)
    assert len(resumed) == 3
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    assert list_keys_of_format_1(program, tmp_path / "new") == program.list_stored_keys(SAMPLES / "workers")


def test_a_mesh_writes_the_released_keys(program, tmp_path):
    run_python(program.__file__, tmp_path)
    released = program.list_stored_keys(SAMPLES / "mesh")
    assert {"_rows_by_update", "_refusal"} <= {key.rpartition("/")[2] for key in released}
    assert list_keys_of_format_1(program, tmp_path) == released
