"""Lock files, environment files, READMEs and spellings as evidence for a release."""

import json
import os

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_compat.cli import main
from fabric_compat.config.releases import choose_release
from fabric_compat.config.sources import MAX_SOURCE_FILES, find_script, read_program
from support import projects, write

LITE = """
from pytorch_lightning.lite import LightningLite

class Job(LightningLite):
    def run(self):
        net, optimizer = self.setup(model, optimizer)
"""
UNWRAPS = f"{LITE}        print(net.module.module)\n"
FABRIC = "import lightning as L\nfabric = L.Fabric()\n"
README = "pip install pytorch-lightning=={}"


def toml_lock(version):
    return f"""
        [[package]]
        name = "lightning-bolts"
        version = "0.5.0"
        dependencies = [
            {{ name = "pytorch-lightning", version = "1.7.0" }},
        ]

        [package.dependencies]
        pytorch-lightning = ">=1.4.0"

        [[package]]
        name = "pytorch-lightning"
        version = "{version}"
    """


CONDA_LOCK = """
    version: 1
    package:
    - name: lightning-bolts
      version: 0.5.0
      dependencies:
        pytorch-lightning: '>=1.7'
    - dependencies:
        name: '1'
      name: pytorch-lightning
      platform: linux-64
      version: '1.6.5'
"""
PIPFILE_LOCK = {"default": {"lightning-bolts": {}, "pytorch-lightning": {"hashes": ["sha256:0"], "version": "==1.6.5"}}}
ARCHIVE = "@EXPLICIT\nhttps://example.org/noarch/pytorch-lightning-1.6.5-pyhd8ed1ab_0"


project = projects.project


@pytest.fixture
def choose(project):
    def choose(files, script="train.py"):
        for name, text in files.items():
            write(project / name, text)
        path = project / script
        choice = choose_release(folders=[path.parent], read_pins=True, scripts=[path])
        return choice.release.name, choice.reason

    return choose


def test_each_kind_of_evidence_outranks_the_one_before_and_is_named(choose):
    assert choose({"train.py": UNWRAPS}) == ("1.6", "implied by `.module.module` in train.py:7")
    assert choose({"README.md": README.format("1.5.10")}) == ("1.5", "suggested by ==1.5.10 in README.md:1")
    assert choose({"Pipfile": '[packages]\nlightning = "==1.8.6"'}) == ("1.8", "pinned by ==1.8.6 in Pipfile:2")
    locked = choose({"train.py": LITE, "uv.lock": toml_lock("1.7.7")})
    assert locked == ("1.7", "locked to ==1.7.7 in uv.lock:14")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *((name, toml_lock("1.6.5")) for name in ("poetry.lock", "uv.lock", "pdm.lock", "pylock.toml")),
        ("Pipfile.lock", json.dumps(PIPFILE_LOCK, indent=4)),
        ("Pipfile.lock", json.dumps(PIPFILE_LOCK)),
        *((name, CONDA_LOCK) for name in ("conda-lock.yml", "gpu.conda-lock.yml", "envs/conda-lock.yml")),
        ("conda-linux-64.lock", f"{ARCHIVE}.tar.bz2#00ff"),
        ("Pipfile", '[packages]\npytorch-lightning = {version = "~=1.6.0", extras = ["extra"]}'),
        ("envs/gpu.yml", "name: gpu\ndependencies:\n  - conda-forge::pytorch-lightning=1.6.5=pyhd8ed1ab_0"),
        ("environments/a.yaml", "dependencies:\n- pip:\n  - pytorch_lightning==1.6.5"),
        ("spec-file.txt", f"{ARCHIVE}.conda"),
        ("package-list.txt", "pytorch-lightning=1.6.5=pypi_0"),
    ],
)
def test_lock_and_environment_files_narrow_a_range(choose, name, text):
    release, reason = choose({"pyproject.toml": '[tool.poetry.dependencies]\npytorch-lightning = "^1.6.5"', name: text})
    assert (release, name in reason) == ("1.6", True)


@pytest.mark.parametrize(
    ("files", "release"),
    [
        ({"poetry.lock": toml_lock("0.9.0")}, "default"),
        ({"poetry.lock": toml_lock("1.4.9"), "train.py": LITE}, "default"),
        ({"poetry.lock": toml_lock("0.9.0"), "requirements.txt": "lightning<1.9"}, "1.8"),
        ({"poetry.lock": toml_lock("1.6.5"), "uv.lock": toml_lock("1.8.6")}, "default"),
        ({"poetry.lock": toml_lock("1.9.5"), "train.py": f"{FABRIC}fabric.save('a.pt', state)"}, "default"),
        ({"uv.lock": toml_lock("2.1.0"), "requirements.txt": "lightning==1.8.6", "train.py": LITE}, "1.8"),
        ({"envs/a.yml": "dependencies: [lightning=0.9]"}, "default"),
        ({"envs/a.yml": "dependencies: [lightning=1.9]", "requirements.txt": "lightning<1.9"}, "1.8"),
        ({"README.md": README.format("0.9.0")}, "default"),
        ({"README.md": README.format("1.6.0"), "Dockerfile": f"RUN {README.format('1.8.0')}"}, "default"),
        ({"README.md": README.format("1.6.0"), "requirements.txt": "lightning>=2"}, "default"),
        ({"README.md": README.format("1.8.0"), "train.py": UNWRAPS}, "1.6"),
        ({"README.md": README.format("1.6.0"), "train.py": FABRIC}, "default"),
    ],
)
def test_evidence_that_cannot_be_right_is_passed_over_with_a_word(choose, files, release):
    name, reason = choose(files)
    assert (name, "; ignoring " in reason) == (release, True)


def test_a_lock_file_above_yields_only_to_nearer_pins_that_contradict_it(choose):
    files = {"uv.lock": toml_lock("1.6.5"), "a/requirements.txt": "lightning<2", "b/requirements.txt": "lightning==1.8"}
    assert [choose(files, script)[0] for script in ("a/train.py", "b/train.py")] == ["1.6", "1.8"]


@pytest.mark.parametrize(
    ("name", "text", "release"),
    [
        ("README.md", "Run `pip install torch pytorch_lightning==1.6.0 timm`.", "1.6"),
        ("README.md", "Then run pip install pytorch-lightning==1.6.0.", "1.6"),
        ("README.md", 'pip install -U -r a.txt "pytorch-lightning[extra]>=1.5,<1.7"  (do not use 2)', "1.6"),
        ("README.rst", "conda install -c conda-forge pytorch-lightning=1.6", "1.6"),
        ("INSTALL.md", "- PyTorch Lightning 1.6.5", "1.6"),
        ("docs/install.md", "| pytorch-lightning | 1.6.5 |", "1.6"),
        ("readme.md", "Tested with [PyTorch Lightning](https://example.org) v1.6.5.", "1.6"),
        ("README.md", "* **pytorch_lightning** == 1.6.5", "1.6"),
        ("Dockerfile", "RUN apt-get update && pip install \\\n  torch \\\n  pytorch-lightning==1.6.5", "1.6"),
        ("docker/Dockerfile.gpu", "ARG PL=1.6.5\nRUN pip install pytorch-lightning==${PL}", "1.6"),
        ("gpu.dockerfile", "FROM pytorchlightning/pytorch_lightning:1.6.5-py3.9-torch1.11", "1.6"),
        ("install.sh", README.format("1.6.5"), "1.6"),
        ("Dockerfile", f"# RUN {README.format('1.6.5')}", "default"),
        ("README.md", "PyTorch Lightning 1.6+", "default"),
        ("README.md", "PyTorch Lightning 1.6.5 or later", "default"),
        ("README.md", "Works with Lightning 1.5 to 1.9. Tested on Lightning 1.6 and 2.0", "default"),
        ("README.md", "Lightning 1.8 introduced a new package", "default"),
        ("README.md", "Python 3.8, PyTorch Lightning 1.6.5", "1.6"),
        ("README.md", "For example, if you have `pytorch-lightning==1.6.4`, check out that tag", "default"),
        ("README.md", "Upcoming fixes: `pip install git+https://example.org/lightning.git@release/1.5.x`", "default"),
        ("README.md", "Do not run `pip install pytorch-lightning==1.6.5`", "default"),
        ("README.md", "If you want to train, run `pip install pytorch-lightning==1.6.5`", "1.6"),
        ("README.md", "pytorch-lightning>=1.6", "default"),
        ("README.md", "This does not work with pytorch-lightning 1.6.5", "default"),
        ("README.md", "We moved from Lightning 1.6", "default"),
        ("README.md", "Lightning 1.5x faster", "default"),
        ("README.md", "pip install lightning-bolts==1.6.0 my-lightning==1.6.0", "default"),
        ("README.md", "pip install lightning>=1.six", "default"),
        pytest.param("README.md", README.format("1.6.0") + " " * 2**20, "default", id="too large"),
        ("CHANGELOG.md", README.format("1.6.0"), "default"),
    ],
)
def test_spellings_of_a_weak_pin(choose, name, text, release):
    assert choose({name: text, "setup.py": 'setup(install_requires=["lightning>=1.5"])'})[0] == release


@pytest.mark.parametrize(
    ("code", "release"),
    [
        ("fabric.save(state, path)", "1.9"),
        ("dist.all_reduce(loss)\n# 'bf16-mixed'", "1.9"),
        ("precision = 'bf16-mixed'", "default"),
        ("fabric.save(path, state)", "default"),
        ("fabric.load(path, state)", "default"),
        ("fabric.all_reduce(loss)", "default"),
        ("with fabric.init_module(): pass", "default"),
        ("fabric.setup_dataloaders(loader, use_distributed_sampler=False)", "default"),
        ("from lightning.fabric.strategies import ModelParallelStrategy", "default"),
        ("import fabric_compat", "default"),
        ("from fabric_compat.bridges import bridge_name", "1.9"),
    ],
)
def test_a_readme_yields_to_spellings_of_2_in_an_imported_module(choose, code, release):
    files = {"README.md": README.format("1.9.5"), "train.py": f"{FABRIC}import loop", "loop.py": code}
    assert choose(files)[0] == release


@pytest.mark.parametrize(
    ("code", "release"),
    [
        (UNWRAPS, "1.6"),
        (UNWRAPS.replace("net", "self.net"), "1.6"),
        (f"{LITE}        print(net.module.module if self.world_size > 1 else net.module)", "1.6"),
        ("from lightning_lite import LightningLite", "1.8"),
        ("import lightning as L\nclass Job(L.LightningLite): pass", "1.8"),
        (f"{FABRIC}fabric.setup_dataloaders(loader, replace_sampler=False)", "1.9"),
        (f"{FABRIC}state = {{'step': 1}}\nfabric.save(state, out)", "1.9"),
        (f"{FABRIC}state = torch.load(old)\nstate = {{}}\nfabric.save(state, os.path.join(out, 'a.pt'))", "1.9"),
        (f"{FABRIC}out = {{}}\nout = args.output\nfabric.save(out, state)", "default"),
        ("from lightning_fabric import Fabric\nFabric('cpu')", "1.9"),
        ("from lightning.fabric import Fabric as F\nF(strategy=None)", "1.9"),
        (LITE, "default"),
        (f"{LITE}        # net.module.module\n        print('net.module.module', other.module.module)", "default"),
        (f"{UNWRAPS}model = torch.nn.DataParallel(model)", "default"),
        (f"{UNWRAPS}class Net:\n    def __init__(self): self.module = 1", "default"),
        (f"{LITE}        print(net.module.module if hasattr(net.module, 'module') else net)", "default"),
        (f"{LITE}        try: net.module.module\n        except AttributeError: pass", "default"),
        (f"{UNWRAPS}import lightning_lite", "default"),
        (f"{UNWRAPS}def broken(:", "default"),
        ("try:\n    import lightning_lite\nexcept ImportError:\n    pass", "default"),
        ("if pl.__version__ < '1.9':\n    import lightning_lite", "default"),
        ("import lightning_lite_extras", "default"),
        (f"{FABRIC}L.Fabric(precision=16)\ntorch.save({{}}, 'a.pt')\nfabric.save(a, b)", "default"),
        (f"{FABRIC}L.Fabric('cpu', precision='16-mixed')", "default"),
        ("from fabric import Fabric\nFabric('host')", "default"),
    ],
)
def test_spellings_select_a_release_only_if_nothing_else_explains_them(choose, code, release):
    assert choose({"train.py": code})[0] == release


def test_only_the_modules_that_the_program_imports_are_read(choose, project, monkeypatch):
    files = {
        "tools/train.py": "import os, app.jobs as jobs",
        "src/app/__init__.py": "",
        "src/app/jobs/__init__.py": "from .. import (\n    absent,  # gone\n    lite,\n)",
        "src/app/lite.py": UNWRAPS,
        "tools/unrelated.py": "import lightning_lite",
        "data/a.py": "import lightning_lite",
    }
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder.name) or listdir(folder))
    assert choose(files, "tools/train.py") == ("1.6", "implied by `.module.module` in src/app/lite.py:7")
    assert set(listed) == {"tools", project.name}
    assert project / "src/app/lite.py" in read_program(find_script("app.jobs", is_module=True))


def test_the_number_of_source_files_is_limited(project):
    for index in range(MAX_SOURCE_FILES + 5):
        write(project / f"m{index}.py", f"import m{index + 1}, m0")
    assert len(read_program([project / "m0.py"])) == MAX_SOURCE_FILES


def test_no_text_in_the_files_beside_the_requirements_is_an_error(project):
    pieces = [*"=<>~^!,.*[]{}()'\"#\\ \n\x00v1692x$@:", "lightning", "==", "1.6", "pip install ", "- ", "name = "]
    starts = ["", "pip install lightning", "lightning ", '[packages]\nlightning = "', "dependencies:\n- lightning"]
    starts += ['\nname = "lightning"\nversion = "', '"lightning": {"version": "==']
    names = ["README.md", "Dockerfile", "uv.lock", "Pipfile", "Pipfile.lock", "envs/a.yml", "spec.txt", "train.py"]

    @settings(max_examples=60, derandomize=True, database=None, deadline=None)
    @given(st.sampled_from(starts), st.lists(st.sampled_from(pieces), max_size=8).map("".join))
    def law(start, rest):
        for name in names:
            write(project / name, start + rest)
        assert choose_release(folders=[project], read_pins=True, scripts=[project / "train.py"]).reason.isprintable()

    law()


@pytest.mark.parametrize(
    ("options", "first_line", "how"),
    [
        ([], "Lightning 1.6 behaviour (implied by `.module.module` in train.py:7)", "[automatic]"),
        (["--lightning", "1.8"], "Lightning 1.8 behaviour (from --lightning)", "[by hand]"),
        (["--lightning", "default"], "default behaviour (from --lightning)", "[by hand]"),
    ],
)
def test_check_chooses_as_run_does_and_always_reports_module_module(project, options, first_line, how):
    write(project / "train.py", UNWRAPS)
    lines = CliRunner().invoke(main, ["check", ".", "--select", "FC520", *options]).output.splitlines()
    assert lines[0] == f"fabric-compat: {first_line}"
    assert lines[1].startswith("train.py:7:15 FC520 `net.module.module`") and lines[1].endswith(how)


def test_check_reports_a_lock_file_that_keeps_lightning_2_out(project):
    write(project / "train.py", LITE)
    write(project / "poetry.lock", toml_lock("1.6.5"))
    assert "poetry.lock:14:1 FC570 `==1.6.5`" in CliRunner().invoke(main, ["check", "."]).output
