"""The report of `fabric-compat doctor`."""

import shlex
import sys

import pytest
from click.testing import CliRunner

from fabric_compat.cli import main
from fabric_compat.doctor import report
from fabric_compat.doctor.environment import InstalledPackage
from fabric_compat.runner.failure_advice import write_advice
from support import projects, write

INSTALLED = {
    "fabric-compat": InstalledPackage("0.1.0", ("torch>=2.9", "lightning>=2.6", "click")),
    "torch": InstalledPackage("2.13.0+cpu", ("fsspec[http]", 'optree; extra == "optree"')),
    "fsspec": InstalledPackage("2026.1", ('aiohttp; extra == "http"',)),
    **dict.fromkeys(("lightning", "pytorch-lightning"), InstalledPackage("2.6.6")),
    "torchmetrics": InstalledPackage("1.9.0"),
    "numpy": InstalledPackage("2.4.6"),
    **dict.fromkeys(("aiohttp", "click", "optree", "pandas", "transformers"), InstalledPackage("5.0")),
}
HELD = ["torch==2.13.0+cpu", "lightning==2.6.6", "pytorch-lightning==2.6.6", "torchmetrics==1.9.0", "numpy==2.4.6"]
HELD += ["fabric-compat==0.1.0"]


project = projects.project


@pytest.fixture
def doctor(project, monkeypatch):
    def doctor(files, installed=INSTALLED):
        monkeypatch.setattr(report, "list_installed", lambda: installed)
        monkeypatch.setattr(report, "describe_hardware", lambda: "a laptop")
        for name, text in files.items():
            write(project / name, text)
        result = CliRunner().invoke(main, ["doctor"], catch_exceptions=False)
        assert result.exit_code == 0
        return [" ".join(line.split()) for line in result.output.splitlines()]

    return doctor


def list_wanted(lines):
    """The packages in the last line, which must hold torch and Lightning."""
    if lines[-1] == "There is nothing for pip to install.":
        return []
    words = shlex.split(lines[-1])
    assert (words[:4], words[-len(HELD) :]) == ([sys.executable, "-m", "pip", "install"], HELD)
    return words[4 : -len(HELD)]


def test_the_report_has_the_release_and_each_package_that_is_missing_or_has_moved_on(doctor):
    lines = doctor({"requirements.txt": "pytorch-lightning==1.6.5\ntimm>=0.4,<0.7\noptree==0.9\npandas"})
    assert {"torch 2.13.0+cpu", "torchvision not installed", "Hardware a laptop"} <= set(lines)
    assert "Release Lightning 1.6 behaviour (pinned by ==1.6.5 in requirements.txt:1)" in lines
    assert [line for line in lines if " requirements.txt:" in line][1:] == [
        "optree ==0.9 requirements.txt:3 5.0 install",
        "pytorch-lightning ==1.6.5 requirements.txt:1 2.6.6 kept: `run` gives the program the old behaviour",
        "timm >=0.4,<0.7 requirements.txt:2 missing install",
    ]
    assert lines[-1].endswith(f"install optree==0.9 'timm>=0.4,<0.7' {' '.join(HELD)}")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("torch==1.13.1\nnumpy==1.21\nclick<5\naiohttp==3.8\nlightning-lite==1.8.6", []),
        ("nvidia-cublas-cu11==11.10\ntriton==2.0\ntorchtext==0.14\npytorch3d\ndataclasses==0.6\n-e .", []),
        (
            "torch==1.12.0+cu113 torchvision==0.13.0+cu113 --extra-index-url https://example.org",
            ["torchvision==0.28.*"],
        ),
        ("torchaudio==0.12.0", ["torchaudio"]),
        ("pandas==1.5.3\nscipy<1.10\nh5py>=2\nnumba==0.61", ["h5py>=2", "numba==0.61", "scipy>=1.13"]),
        ("imageio==2.21.1\nscikit-image==0.19.2", ["imageio>=2.33", "scikit-image>=0.23.1"]),
        ("imageio==2.21.1", ["imageio==2.21.1"]),
        ("transformers==4.24.0", ["transformers==4.24.0"]),
        ("Image_IO[ffmpeg] == 2.9 \\\n  --hash=sha256:00  # video", ["image-io[ffmpeg]==2.9"]),
        ("old==1; python_version < '3'\nnew==1; python_version > '3'", ["new==1"]),
        ("timm @ file:///build/timm\nodd==1.six", ["odd", "timm"]),
        ("-e git+https://example.org/a/CLIP.git@main#egg=clip", ["git+https://example.org/a/CLIP.git@main#egg=clip"]),
        ("git+https://example.org/Lightning-AI/lightning.git@1.8.0", []),
        ("Package Version\n------- -------\ntimm    0.6.5", ["timm==0.6.5"]),
    ],
)
def test_what_the_command_installs(doctor, text, wanted):
    assert list_wanted(doctor({"requirements.txt": text})) == wanted


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (
            {
                "environment.yml": """
                    channels:
                      - defaults
                    dependencies:
                      - python=3.8
                      - pytorch=1.11
                      - libgcc-ng=9.1.0=hdf63c60_0
                      - pip:
                          - einops==0.3.0
                      - ffmpeg
                      - kornia=0.6.4=pyhd8ed1ab_0
                      - timm=0.6
                """,
                "train.py": "import timm",
            },
            ["einops==0.3.0", "kornia==0.6.4", "timm==0.6.*"],
        ),
        (
            {
                "pyproject.toml": '[tool.poetry.dependencies]\npython = "^3.8"\ntimm = "^0.6.5"\neinops = "*"',
                "poetry.lock": "".join(
                    f'[[package]]\nname = "{name}"\nversion = "0.4"\n' for name in ("einops", "six")
                ),
            },
            ["einops==0.4", "timm>=0.6.5,==0.6.*"],
        ),
        ({"pyproject.toml": '[project]\ndependencies = [\n "a[b]<2",\n "c",\n]\nkeywords = ["d"]'}, ["a[b]<2", "c"]),
        ({"envs/labels.txt": "cat", "envs/requirements.txt": "a", "requirements/gpu.txt": "b"}, ["a", "b"]),
        ({"setup.py": "setup(name='me', install_requires=['a==1'], packages=['b'])"}, ["a==1"]),
        ({"setup.cfg": "[options]\ninstall_requires =\n  a==1\n  b\npackages =\n  c"}, ["a==1", "b"]),
        ({"Pipfile": '[packages]\na = "==1"\n[dev-packages]\nb = "*"', "requirements-dev.txt": "c"}, ["a==1"]),
        (
            {
                "README.md": "`pip install -r more.txt a==1 b==1`\nSo pip install c and enjoy",
                "requirements.txt": "b==2",
            },
            ["a==1", "b==2"],
        ),
    ],
)
def test_kinds_of_project(doctor, files, wanted):
    assert list_wanted(doctor(files)) == wanted


@pytest.mark.parametrize("torch", [{}, {"torch": InstalledPackage("1.13.1")}])
def test_a_torch_that_is_missing_or_too_old_is_not_held(doctor, torch):
    installed = {name: package for name, package in INSTALLED.items() if name != "torch"} | torch
    lines = doctor({"requirements.txt": "torch==1.12.0"}, installed)
    assert shlex.split(lines[-1])[4:] == ["torch", *HELD[1:]]


def test_pins_that_stop_run_do_not_stop_the_report(doctor):
    lines = doctor({"requirements.txt": "lightning==0.9\ntimm"})
    assert any(line.startswith("Release none, so `run` would stop: No release from 1.0") for line in lines)
    assert list_wanted(lines) == ["timm"]


def test_imported_packages_that_the_project_does_not_list_are_named_but_not_installed(doctor):
    lines = doctor(
        {
            "requirements.txt": "listed-package-headless",
            "train.py": "import os, pytest, listed_package, helpers\nfrom lightning_lite import LightningLite",
            "helpers.py": "from unlisted_package.data import read\nfrom . import sibling\nimport torchtext",
        }
    )
    assert [line for line in lines if " imported in " in line] == [
        "torchtext imported in helpers.py its last release needs torch 2.3, "
        "so the code that uses it has to be replaced",
        "unlisted-package imported in helpers.py",
    ]
    assert list_wanted(lines) == ["listed-package-headless"]


@pytest.mark.parametrize(("file", "wanted"), [("README.md", ["timm"]), ("requirements.txt", ["my-ocr", "timm"])])
def test_a_readme_does_not_install_the_project_over_its_own_checkout(doctor, file, wanted):
    text = "`pip install my_ocr timm`" if file == "README.md" else "my_ocr\ntimm"
    assert list_wanted(doctor({file: text, "train.py": "import my_ocr", "my_ocr/__init__.py": ""})) == wanted


def test_a_save_with_the_content_first_names_the_release_that_had_it(project):
    from lightning.fabric import Fabric

    with pytest.raises(AttributeError) as caught:
        Fabric(accelerator="cpu").save({"step": 1}, "last.pt")
    assert write_advice(caught.value).endswith("Run it with `--lightning 1.9`.")
    with pytest.raises(AttributeError) as caught:
        Fabric(accelerator="cpu").save("last.pt", None)
    assert write_advice(caught.value) is None


def test_an_array_that_numpy_no_longer_turns_into_a_number_names_the_numpy_that_does():
    numpy = pytest.importorskip("numpy", minversion="2.4")
    with pytest.raises(TypeError) as caught:
        float(numpy.ones(1))
    assert "pip install 'numpy<2.4'" in write_advice(caught.value)
