"""Programs that a careless migration would break without a finding."""

import json

import pytest

from support import write
from support.migrating import command, tidy

HEAD = """
import copy, functools
from dataclasses import dataclass
import numpy as np, pytorch_lightning as pl, torch
from pytorch_lightning.lite import LightningLite
from torch.utils.data import DataLoader, TensorDataset
class Net(torch.nn.Module):
    def _encode(self, x): ...
    def act(self, x): ...
"""
DDP = 'accelerator="cpu", strategy="ddp", devices=2'


def in_run(*lines, flags=DDP, argument=""):
    body = "".join(f"        {line}\n" for line in lines)
    return f"class T(LightningLite):\n    def run(self, given=None):\n{body}T({flags}).run({argument})\n"


TRAPS = {
    "a copy of a model": (
        in_run("best = copy.deepcopy(x)", "self.save({'a': best, 'b': y}, p)"),
        "save_on_rank_zero(self",
    ),
    "NumPy data as an argument": (
        in_run("DataLoader(given)", argument="TensorDataset(torch.from_numpy(np.ones(2)))"),
        "plugins=CastToFloat32()",
    ),
    "Python floats": (in_run("DataLoader([(float(t), 1) for t in x])"), "plugins=CastToFloat32()"),
    "a dataclass": ("@dataclass\nclass T(LightningLite):\n    gpus: int\nT(gpus=0)\n", "T(gpus=0)"),
    "a private method": (in_run("self.setup(Net())._encode(x)"), ".module._encode(x)"),
    "a method handed on": (in_run("model = self.setup(Net())", "sample(model.act)"), "sample(model.module.act)"),
    "a comprehension": (in_run("nets = [self.setup(Net()) for _ in x]", "nets[1].act(x)"), "nets[1].module.act(x)"),
    "a dictionary filled later": (
        in_run("nets = {}", "nets['g'] = self.setup(Net())", "nets['g'].act(x)"),
        "nets['g'].module.act(x)",
    ),
    "a list filled later": (
        in_run("nets = []", "nets.append(self.setup(Net()))", "for net in nets: net.act(x)"),
        "net.module.act(x)",
    ),
    "a claimed name in a string": (in_run("self.logger = x", "getattr(self, 'logger')"), 'getattr(self, "own_logger")'),
    "a claimed name out of sight": (
        "def hook(trainer):\n    trainer.logger.add()\n" + in_run("self.logger = x", "notify(self)"),
        "TODO(FC551)",
    ),
    "a registry": (in_run("pass") + "TASKS = {'a': T}\nTASKS.get(name)(gpus=1)\n", 'get(name)(accelerator="cuda"'),
    "a partial": ("functools.partial(LightningLite, gpus=0)\n", "TODO(FC504)"),
    "a sharded name from the command line": (
        "parser.add_argument('--strategy', default='ddp_sharded')\nLightningLite(strategy=args.strategy)\n",
        "TODO(FC555)",
    ),
    "the Trainer's dp": ("pl.Trainer(gpus=2, strategy='dp')\n", "TODO(FC505)"),
    "a Trainer's subclass": ("class Mine(pl.Trainer): ...\nMine(gpus=1)\n", 'Mine(accelerator="cuda", devices=1)'),
    "its constructor": (
        "class Mine(pl.Trainer):\n    def __init__(self, gpus):\n        super().__init__(gpus=1)\nMine(gpus=3)\n",
        'super().__init__(accelerator="cuda", devices=1)\nMine(gpus=3)',
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_it_is_rewritten_or_marked(tmp_path, trap):
    source, expected = TRAPS[trap]
    script = write(tmp_path / "train.py", HEAD + source)
    for _ in range(2):
        assert command("migrate", "--write", "--lightning", "1.8", script).exit_code == ("TODO" in expected)
        assert expected in script.read_text()


def test_a_notebook_forks_and_its_findings_name_the_cell(tmp_path):
    sources = ["from pytorch_lightning.lite import LightningLite", "x = 1\nLightningLite('cpu', devices=2)"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    path = write(tmp_path / "a.ipynb", json.dumps({"cells": cells}))
    assert "(code cell 2, line 2)" in command("check", "--lightning", "1.8", path).stdout
    command("migrate", "--write", "--lightning", "1.8", path)
    assert 'strategy="ddp_notebook"' in json.loads(path.read_text())["cells"][1]["source"]


@pytest.fixture
def project(tmp_path):
    (tmp_path / ".git").mkdir()
    engine = """
        import util
        from pytorch_lightning.lite import LightningLite
        class T(LightningLite):
            def run(self):
                optimizer.zero_grad()
                self.save({}, "a.pt")
    """
    write(tmp_path / "util.py", "")
    write(tmp_path / "engine.py", tidy(engine))
    write(tmp_path / "train.py", "from engine import T\nT(gpus=1).run()\n")
    write(tmp_path / "alone.py", tidy(engine) + "T(gpus=1).run()\n")
    return tmp_path


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (".", ["--select", "FC100"], "is switched off"),
        (".", ["--ignore", "FC510"], "FC510 at"),
        ("engine.py", [], "train.py:2 is outside the paths given"),
    ],
)
def test_half_a_migration_is_refused(project, path, options, message):
    before = {path: path.read_text() for path in project.glob("*.py")}
    result = command("migrate", "--write", "--lightning", "1.8", *options, project / path)
    assert (result.exit_code, message in result.stderr) == (2, True), result.output
    assert {file: file.read_text() for file in before} == before


@pytest.mark.parametrize(("path", "options"), [(".", ["--ignore", "FC524"]), ("alone.py", [])])
def test_what_does_not_break_the_program_may_be_left_out(project, path, options):
    assert command("migrate", "--write", "--lightning", "1.8", *options, project / path).exit_code == 0
    assert "class T(Fabric)" in (project / "alone.py").read_text()


def test_our_own_setting_is_no_pin_and_a_named_requirements_file_is_read(project):
    write(project / "pyproject.toml", '[tool.fabric-compat]\nlightning = "1.7"\n')
    result = command("check", write(project / "requirements.txt", "pytorch-lightning==1.7.7\n"))
    assert (result.exit_code, result.stdout.count("FC570")) == (1, 1)
    assert "requirements.txt:1:1 FC570" in result.stdout


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["verify", ".", ".", "train.py", "--epochs", "1"], "go after `--`"),
        (["run", "--gpus", "0", "train.py"], "go after its name"),
        (["explain", "--strategy", "dpp"], "Did you mean 'ddp'?"),
        (["explain", "--precision", "fp16"], "Did you mean '16'?"),
    ],
)
def test_a_slip_on_the_command_line_gets_the_way_out(words, advice):
    assert advice in command(*words).stderr
