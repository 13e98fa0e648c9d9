"""Which release a program gets, and the readers of its project's files."""

import re
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from fabric_compat.config import project as _project
from fabric_compat.config.project import MAX_FILE_BYTES, MAX_INCLUDE_DEPTH
from fabric_compat.config.releases import choose_release, release_named
from support import projects, write
from support.projects import VARIABLE, configure, pin

project = projects.project
LAST_PATCH = {"1.0": 8, "1.1": 8, "1.2": 10, "1.3": 8, "1.4": 9, "1.5": 10, "1.6": 5, "1.7": 7, "1.8": 6, "1.9": 5}
quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)


def chosen(*folders):
    return choose_release(folders=folders, read_pins=True).release.name


def test_outside_the_commands_the_table_is_read_and_pins_are_not(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=project / "code" / "train.py"))
    pin(project, "1.5")
    assert choose_release().release.name == "default"
    configure(project / "code", "1.7")
    assert choose_release().release.name == "1.7"


def test_a_later_source_is_not_read(project, monkeypatch):
    write(project / "pyproject.toml", "[tool.fabric-compat")
    monkeypatch.setenv(VARIABLE, "1.7")
    assert chosen(project) == "1.7"


@pytest.mark.parametrize(
    ("value", "name"), [(1.6, "1.6"), ("v1.8.6.post0", "1.8"), (2, "2"), ("2.6.6", "2"), (" Default ", "default")]
)
def test_names_of_releases(value, name):
    assert release_named(value).name == name


@pytest.mark.parametrize("value", ["0.9", "1.60", "16", "3", "latest"])
def test_a_bad_name_is_refused_with_its_place(project, monkeypatch, value):
    configure(project, value)
    with pytest.raises(ValueError, match=rf"in pyproject.toml: '{value}' is not a release .* Choose from 1.0"):
        chosen(project)
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"{VARIABLE}: '{value}'"):
        chosen(project)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("pytorch-lightning==1.6.5", "1.6"),
        ("PyTorch_Lightning == 1.5.10  # not pytorch-lightning==1.9", "1.5"),
        ("pytorch.lightning[extra, cli]===1.7.7", "1.7"),
        ("pytorch-lightning\t==\N{NO-BREAK SPACE}1.7.7", "1.7"),
        ("pytorch-lightning (>=1.6,<1.7)", "1.6"),
        ("pytorch-lightning>=1.5, <2", "1.9"),
        ("pytorch-lightning>1.6.3,<=1.7.0", "1.7"),
        ("pytorch-lightning<2,!=1.9.*", "1.8"),
        ("pytorch-lightning~=1.6.0", "1.6"),
        ("pytorch-lightning~=1.6", "1.9"),
        ("pytorch-lightning==1.*", "1.9"),
        ("pytorch-lightning==1.7.*", "1.7"),
        ("pytorch-lightning==1.6.0rc1", "1.6"),
        ("lightning==1.8.5.post0", "1.8"),
        ("lightning-lite==1.8.6", "1.8"),
        ("lightning_fabric==1.9.5", "1.9"),
        ('pytorch-lightning==1.6.5 ; python_version >= "3.7"', "1.6"),
        ("pytorch-lightning==1.6.5 \\\n    --hash=sha256:00ff \\", "1.6"),
        ("pytorch-lightning>=1.5,\\\n    <1.7", "1.6"),
        ("pytorch-lightning=1.6.5=pyhd8ed1ab_0", "1.6"),
        ("pytorch-lightning      1.6.5", "1.6"),
        ("pytorch-lightning      1.6.5    pyhd8ed1ab_0    conda-forge", "1.6"),
        ("-e git+https://example.org/PyTorchLightning/pytorch-lightning.git@1.5.4#egg=pytorch_lightning", "1.5"),
        ("pytorch-lightning @ git+https://example.org/Lightning-AI/lightning@release/1.7.x", "1.7"),
        ("https://example.org/Lightning-AI/lightning/archive/refs/tags/1.8.0.zip", "1.8"),
        ("wheels/pytorch_lightning-1.6.5-py3-none-any.whl", "1.6"),
        ("pytorch-lightning", "default"),
        ("pytorch-lightning>=1.5", "default"),
        ("lightning==2.0.1", "default"),
        ("# pytorch-lightning==1.6.5", "default"),
        ("lightning-bolts==1.5.0", "default"),
        ("my-pytorch-lightning==1.6.5", "default"),
        ("pytorch-lightning-spells==1.6", "default"),
        ("git+https://example.org/Lightning-AI/lightning.git@master", "default"),
    ],
)
def test_spellings_of_a_requirement(project, line, name):
    write(project / "requirements.txt", f"torch==1.7.1\n{line}")
    assert chosen(project) == name


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            (name, "pytorch-lightning==1.6.5")
            for name in (
                *("requirements-dev.txt", "gpu_requirements.txt", "Requirements.txt", "requirement.txt", "reqs.txt"),
                *("requirements.in", "constraints.txt", "requirements/base.txt", "requirements/base.in"),
            )
        ),
        ("environment.yml", "dependencies:\n  - python=3.8\n  - pytorch-lightning=1.6.5=pyhd8ed1ab_0"),
        ("environment.yaml", "dependencies:\n  - pip:\n    - pytorch-lightning==1.6.5"),
        ("env_gpu.yml", "dependencies:\n- conda-forge::pytorch-lightning=1.6"),
        ("paper_env.yml", "dependencies:\n  - conda-forge::pytorch-lightning 1.6.*"),
        ("conda.yaml", "dependencies:\n  - 'pytorch-lightning >=1.5,<1.7'"),
        ("environment.yml", "dependencies: [python=3.8, pytorch-lightning=1.6.5, numpy=1.9]"),
        ("pyproject.toml", '[project]\ndependencies = ["torch", "pytorch-lightning>=1.6,<1.7"]'),
        ("pyproject.toml", '[project]\ndependencies = [\n  "fabric-compat",\n  "pytorch-lightning==1.6.5",\n]'),
        ("pyproject.toml", '[tool.poetry.dependencies]\npytorch-lightning = "1.6.5"'),
        ("pyproject.toml", '[tool.poetry.dependencies]\npytorch-lightning = "~1.6"'),
        ("pyproject.toml", '[tool.poetry.dependencies]\npytorch-lightning = ">=1.5 <1.7"'),
        ("pyproject.toml", '[tool.poetry.dependencies]\npytorch-lightning = "^1.5, <1.7"'),
        ("pyproject.toml", 'pytorch-lightning = {extras = ["extra"], version = "1.6.*"}'),
        ("pyproject.toml", 'pytorch-lightning = {git = "https://example.org/lightning.git", tag = "1.6.5"}'),
        ("setup.cfg", "[options]\ninstall_requires =\n    pytorch-lightning==1.6.5"),
        ("setup.cfg", "[metadata]\nsummary = Lightning 1.9\n[options]\ninstall_requires = pytorch-lightning==1.6.5"),
        ("setup.py", "raise SystemExit\nsetup(install_requires=['torch', 'pytorch_lightning==1.6.5'])"),
        ("setup.py", 'REQUIRED = (\n    ["fabric-compat"]\n    + ["pytorch-lightning==1.6.5"]\n)'),
    ],
)
def test_kinds_of_pin_file(project, name, text):
    write(project / name, text)
    assert chosen(project) == "1.6"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_saved_on_other_systems(project, encoding, newline):
    (project / "requirements.txt").write_bytes(f"pytorch-lightning==1.6.5{newline}# José{newline}".encode(encoding))
    assert chosen(project) == "1.6"
    text = f"[tool.fabric-compat]{newline}lightning = '1.7'  # José{newline}"
    (project / "pyproject.toml").write_bytes(text.encode(encoding))
    assert chosen(project) == "1.7"


def test_the_pins_of_one_folder_hold_together(project):
    write(project / "setup.py", 'setup(install_requires=["pytorch-lightning>=1.5"])')
    write(project / "requirements.txt", "torch\n\npytorch-lightning<1.8")
    write(project / "requirements_gpu.txt", "pytorch-lightning<1.8")
    choice = choose_release(folders=[project], read_pins=True)
    assert (choice.release.name, choice.reason) == ("1.7", "pinned by <1.8 in requirements.txt:3, >=1.5 in setup.py:1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pytorch-lightning==0.9.0", "satisfies ==0.9.0 in requirements.txt:1. Choose one with --lightning"),
        ("lightning==1.8.6\npytorch-lightning==1.6.5", "==1.8.6 in requirements.txt:1, ==1.6.5 in requirements.txt:2"),
        ("pytorch-lightning>=1.six", "Cannot read the Lightning version >=1.six in requirements.txt:1"),
    ],
)
def test_pins_that_name_no_release_are_refused(project, text, message):
    write(project / "requirements.txt", text)
    with pytest.raises(ValueError, match=re.escape(message)):
        chosen(project)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.fabric-compat]\nlightning = ", "is not valid TOML"),
        ('[tool.fabric-compat]\nlighting = "1.6"', "no setting 'lighting'. Did you mean 'lightning'?"),
        ('[tool]\nfabric-compat = "1.6"', "must be a table"),
    ],
)
def test_a_bad_table_is_refused(project, text, message):
    write(project / "pyproject.toml", text)
    with pytest.raises(ValueError, match=re.escape(message)):
        chosen(project)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("[tool.fabric_compat]\nlightning = 1.7", "1.7"),
        ('tool.fabric-compat = {lightning = "2"}', "2"),
        ("[tool.fabric-compat]", "default"),
        ("tool = 3  # fabric-compat", "default"),
        ("[broken, and none of our business", "default"),
    ],
)
def test_spellings_of_the_table(project, text, name):
    write(project / "pyproject.toml", text)
    assert chosen(project) == name


def test_the_nearest_folder_with_a_pin_wins_within_the_checkout(project):
    code = project / "experiments" / "vision"
    write(code / "requirements.txt", "torchvision")
    pin(project.parent, "1.5")
    assert chosen(code) == "default"
    pin(project, "1.6")
    assert chosen(code) == "1.6"
    pin(code.parent, "1.7")
    assert chosen(code, project) == "1.7"
    configure(project, "1.8")
    assert chosen(code) == "1.8"


def test_a_stray_pin_in_the_home_folder_is_not_the_project_s(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    pin(project, "1.6")
    assert (chosen(project / "unzipped"), chosen(project)) == ("default", "1.6")


@pytest.mark.parametrize(
    "line",
    ["-r {}", "-r{}", "-c {}  # shared", "--requirement={}", '--constraint "{}"', "- -r file:{}", "-r .\\{}"],
)
def test_includes_are_followed_from_the_including_file(project, line):
    write(project / "requirements.txt", f"-r missing.txt\n-r {'x' * 5000}\n{line.format('lists/all.txt')}")
    write(project / "lists" / "all.txt", "-r ../requirements.txt\n-r base.txt")
    write(project / "lists" / "base.txt", "pytorch-lightning==1.6.5")
    assert chosen(project) == "1.6"


def test_the_depth_of_includes_is_limited(project):
    write(project / "requirements.txt", "-r 1.txt")
    for depth in range(1, MAX_INCLUDE_DEPTH + 1):
        last = write(project / f"{depth}.txt", f"-r {depth + 1}.txt")
    last.write_text(f"{last.read_text()}\npytorch-lightning==1.6.5")
    assert chosen(project) == "1.6"
    write(project / f"{MAX_INCLUDE_DEPTH + 1}.txt", "")
    with pytest.raises(ValueError, match=f"more than {MAX_INCLUDE_DEPTH} files. Pass --lightning"):
        chosen(project)


def test_the_size_of_a_file_is_limited(project):
    path = project / "requirements.txt"
    path.write_bytes(b"lightning".ljust(MAX_FILE_BYTES - 9) + b"==1.8.6\r\n")
    assert chosen(project) == "1.8"
    path.write_bytes(b" " * (MAX_FILE_BYTES + 1))
    with pytest.raises(ValueError, match=r"requirements\.txt is larger than 10 MiB\. Pass --lightning"):
        chosen(project)


def test_what_is_not_a_file_is_skipped(project):
    (project / "requirements.txt").mkdir()
    (project / "setup.py").symlink_to("nowhere")
    assert chosen(project) == "default"


def test_the_release_is_the_one_that_pip_would_install(project):
    published = [f"{series}.{patch}" for series, last in LAST_PATCH.items() for patch in range(last + 1)]
    clauses = st.tuples(st.sampled_from(["<", "<=", ">=", "~="]), st.sampled_from(published)).map("".join)

    @quick
    @given(st.lists(clauses, min_size=1, max_size=3).map(",".join))
    def law(specifier):
        write(project / "requirements.txt", f"pytorch-lightning{specifier}")
        newest = list(SpecifierSet(specifier).filter([*published, "2.6.0"]))[-1:]
        if newest:
            assert chosen(project) == ("default" if newest == ["2.6.0"] else newest[0][:3])
        else:
            with pytest.raises(ValueError, match=r"No release from 1\.0 to 1\.9"):
                chosen(project)

    law()


def test_any_text_gives_pins_that_can_be_read_or_an_error_with_the_way_out(project):
    pieces = st.sampled_from([*"=<>~^!,.*[]()'\"#\\ \n\x00v1692x", "-r ", "==", "1.6"])

    @quick
    @given(st.lists(pieces, max_size=8).map("".join), st.sampled_from(["", "==1", ">=1.", "~=1", " 1.", ' = "1']))
    def law(rest, start):
        write(project / "requirements.txt", f"lightning{start}{rest}")
        try:
            assert {found.admits("1.6.5") for found in _project.find_nearest_pins(project)} <= {True, False}
        except ValueError as error:
            assert "--lightning" in str(error)

    law()
