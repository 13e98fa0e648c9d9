"""`check` and `migrate` in a process of their own."""

import sys
from pathlib import Path

import pytest

from support import COMMAND, execute, write
from support.migrating import command, list_findings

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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_git_applies_the_diff_whatever_the_names_and_encodings(tmp_path, encoding):
    (tmp_path / ".git").rmdir()
    execute(["git", "init"], tmp_path)
    paths = [write(Path("my models", name), "") for name in ("a b.py", 'größer "x".py')]
    for path in paths:
        path.write_text(OLD.partition("\n")[2] + "LightningLite().save(x, 'ä')", encoding, newline="\r\n")
    Path("changes").write_bytes(command("migrate", ".").stdout_bytes)
    assert execute(["git", "apply", "changes"], tmp_path).code == 0
    applied = {path: path.read_bytes() for path in Path("my models").iterdir()}
    execute(["git", "apply", "--reverse", "changes"], tmp_path)
    assert command("migrate", "--write", ".").exit_code == 0
    assert {path: path.read_bytes() for path in Path("my models").iterdir()} == applied
    assert len(applied) == 3


def test_a_tracked_file_is_read_although_gitignore_matches_it(tmp_path):
    (tmp_path / ".git").rmdir()
    for name in ("models/tracked.py", "models/untracked.py"):
        write(Path(name), OLD)
    write(Path(".gitignore"), "models/\n")
    execute(["sh", "-c", "git init && git add --force models/tracked.py"], tmp_path)
    assert {found["file"] for found in list_findings(".")} == {"models/tracked.py"}


def test_several_processes_migrate_as_one_does(tmp_path):
    for number in range(4):
        write(Path(f"train{number}.py"), f"{OLD}LightningLite().save(x, '{number}')\n# {'.' * 60_000}\n")
    one, two = (execute([*COMMAND, "migrate", "--jobs", jobs, "."], tmp_path).stdout for jobs in ("1", "2"))
    assert (one, one.count("+++ ")) == (two, 5)
