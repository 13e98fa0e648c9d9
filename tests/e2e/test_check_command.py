"""`check` and `migrate` in a process of their own."""

import sys
from pathlib import Path

import pytest

from support import COMMAND, execute, write
from support.migrating import command

OLD = "# größer\nfrom pytorch_lightning.lite import LightningLite\n\nLightningLite(gpus=1)\n"
NEW = '# größer\nfrom lightning.fabric import Fabric\n\nFabric(accelerator="cuda", devices=1)\n'


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def script():
    return write(Path("train.py"), OLD)


def test_the_diff_changes_nothing_and_can_be_applied(script, tmp_path):
    result = command("migrate", ".")
    assert (result.exit_code, script.read_text()) == (0, OLD)
    assert execute(["patch", "-p1"], tmp_path, stdin=result.stdout).code == 0
    assert script.read_text() == NEW


def test_neither_the_program_nor_torch_is_imported(tmp_path):
    write(Path("train.py"), OLD + "open('ran', 'w')\n")
    finished = execute([sys.executable, "-X", "importtime", *COMMAND[1:], "migrate", "."], tmp_path)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in finished.stderr.splitlines()}
    assert "libcst" in imported
    assert imported.isdisjoint({"torch", "lightning", "pytorch_lightning", "numpy", "train"})
    assert not Path("ran").exists()


def test_removed_classes_are_migrated_when_python_drops_docstrings(tmp_path):
    source = (
        "from pytorch_lightning.lite import LightningLite\n"
        "from pytorch_lightning.plugins import DDPPlugin\n\n"
        "LightningLite(strategy=DDPPlugin(), devices=2)\n"
    )
    write(Path("train.py"), source)
    finished = execute([sys.executable, "-OO", *COMMAND[1:], "migrate", "."], tmp_path)
    assert "+from lightning.fabric.strategies import DDPStrategy\n" in finished.stdout
    assert finished.stdout == command("migrate", ".").stdout
