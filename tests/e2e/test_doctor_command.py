"""`doctor` on the real environment, and the line that points to it when a program ends in an import error."""

import sys

import pytest

from fabric_compat.doctor import environment
from support import COMMAND, execute, projects, run, write

project = projects.project


def test_a_broken_torch_is_reported(project, tmp_path):
    write(tmp_path / "site" / "torch.py", "raise OSError('libcudnn.so is missing')")
    write(project / "requirements.txt", "no-such-package==1.0")
    finished = execute([*COMMAND, "doctor", project], tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert (finished.code, finished.stderr) == (0, "")
    assert "torch failed: OSError: libcudnn.so is missing" in finished.stdout
    assert " -m pip install no-such-package==1.0 torch==2." in finished.stdout.splitlines()[-1]


@pytest.mark.full
def test_the_real_torch_describes_the_hardware(project):
    write(project / "torch.py", "raise SystemExit('the project was run')")
    assert "; torch is built with " in environment.describe_hardware()


@pytest.fixture
def fail(project, tmp_path):
    site = tmp_path / "site"
    write(site / "old_models" / "__init__.py", "import errno\nerrno.Removed")
    write(site / "Old.Models-1.0.dist-info" / "METADATA", "Name: Old.Models\nVersion: 1.0")
    write(site / "moved.py", "def fail():\n    raise ValueError")
    write(project / "requirements.txt", "old-models==0.4\nabsent")
    write(project / "mine.py", "")

    def fail(code, *, compare=False):
        write(project / "train.py", code)
        finished = run("train.py", cwd=project, env={"PYTHONPATH": str(site)})
        lines = finished.stderr.splitlines()[1:]
        advice = lines.pop() if lines[-1].startswith("fabric-compat: ") else None
        if compare:
            plain = execute([sys.executable, "train.py"], project, env={"PYTHONPATH": str(site)})
            assert (finished.code, lines) == (plain.code, plain.stderr.splitlines())
        return advice and advice.removeprefix("fabric-compat: ")

    return fail


def test_an_error_while_importing_a_package_names_its_pin_after_the_traceback(fail):
    assert fail("import old_models", compare=True) == (
        "importing from old-models 1.0 failed. The project pins ==0.4 in requirements.txt:1. "
        "Run `fabric-compat doctor train.py` to see what to install."
    )


def test_the_advice_follows_the_program_s_own_hook(fail):
    code = "import sys\nsys.excepthook = lambda *error: print('oh', file=sys.stderr)\nimport absent"
    expected = "absent is not installed. The project lists it without a version in requirements.txt:2."
    assert fail(code, compare=True).startswith(expected)


def test_hydra_is_told_to_let_the_error_through(fail):
    code = "import os\nassert os.environ['HYDRA_FULL_ERROR'] == '1'\nimport absent"
    assert fail(code).startswith("absent is not installed.")


def test_a_name_that_a_package_has_lost_gets_the_advice(fail):
    assert fail("from moved import gone").startswith("importing moved failed. The project's files do not list it.")


def test_a_missing_pkg_resources_has_its_own_way_out(fail):
    assert "setuptools<81" in fail("import sys\nsys.modules['pkg_resources'] = None\nimport pkg_resources")


@pytest.mark.parametrize("use", ["moved.gone", "moved.fail(old=1)", "from moved import fail\nfail(old=1)"])
def test_a_name_or_a_keyword_that_a_package_lacks_names_the_package(fail, use):
    assert fail(f"import moved\n{use}") == (
        "moved may have changed since the program was written. The project's files do not list it. "
        "Install a version that is as old as the program."
    )


@pytest.mark.parametrize(
    "code", ["from mine import typo", "import moved\nmoved.fail()", "import mine\nmine.typo", "import os\nos.typo"]
)
def test_other_errors_get_no_advice(fail, code):
    assert fail(code) is None


@pytest.mark.slow
def test_a_cuda_kernel_that_does_not_compile_is_named(fail, project):
    write(project / "kernel.cu", "not a kernel")
    code = "from torch.utils.cpp_extension import load\nload('kernel', ['kernel.cu'], build_directory='.')"
    assert "compiling a CUDA kernel with torch.utils.cpp_extension. That needs an NVIDIA GPU" in fail(code)
