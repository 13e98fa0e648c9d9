"""The package as users install it: outside the checkout, from a wheel or from a git URL."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import ROOT, execute

pytestmark = pytest.mark.full


def succeed(*command, cwd):
    finished = execute(command, cwd, env={"PYTHONPATH": None})
    assert finished.code == 0, finished.stdout + finished.stderr
    return finished.stdout


def wheel(source):
    # The wheel is built from the source archive, so a file that either leaves out is missed.
    succeed(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "--message", "Start"]):
        succeed("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_trains_the_examples(tmp_path, package):
    source, environment, work = (tmp_path.resolve() / name for name in ("source", "environment", "work"))
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    shutil.copytree(ROOT / "examples", work / "examples")

    # Borrow torch, pip and the build backend. Python does not read the .pth files of a folder that is added this way,
    # so the editable install of the checkout stays out of sight.
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    packages = Path(succeed(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=work).strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--disable-pip-version-check"]
    succeed(python, "-m", "pip", "install", *offline, package(source), cwd=work)
    shutil.rmtree(source)

    found = succeed(python, "-c", "import fabric_compat; print(fabric_compat.__file__)", cwd=work)
    assert Path(found.strip()).parent == packages / "fabric_compat"
    assert (packages / "fabric_compat" / "py.typed").is_file()
    output = succeed(environment / "bin" / "fabric-compat", "run", "examples/train.py", cwd=work)
    assert "world size: 2" in output
    assert "epoch 3: loss 0.54" in output
    assert (work / "runs" / "last.pt").is_file()

    output = succeed(environment / "bin" / "fabric-compat", "run", "examples/trainer.py", cwd=work)
    assert "epoch 2: generator 0.5543, critic 1.3619" in output
    # The templates and the entries of the codes are data files, which a package can lose.
    assert "gpus" in succeed(environment / "bin" / "fabric-compat", "explain", "FC101", cwd=work)
    succeed(environment / "bin" / "fabric-compat", "migrate", "--write", "--update-pins", "examples", cwd=work)
    assert "class PortedTrainer" in "".join(path.read_text() for path in work.glob("examples/*.py"))
