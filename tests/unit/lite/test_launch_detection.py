"""Whether a 1.9 script calls `launch`, and the variables of the old `lightning run` command."""

import os
import sys
import warnings
from types import ModuleType

import pytest
import torch
from lightning.fabric.plugins import DoublePrecision
from torch.utils.data import DataLoader

from fabric_compat import Lite
from support import write

pytestmark = pytest.mark.filterwarnings("ignore::fabric_compat.LiteDeprecationWarning")


def construct_in(tmp_path, source):
    """Return the `lite` that the source makes when it is the main script."""
    script = write(tmp_path / "train.py", source)
    names = {"__name__": "__main__", "Lite": Lite}
    exec(compile(script.read_text(), script, "exec"), names)
    return names["lite"]


@pytest.mark.parametrize(
    ("rest", "world_size"),
    [
        ("", 2),
        ("# There is no need for lite.launch()", 2),
        ("usage = 'python -m torch.distributed.launch'", 2),
        ("def main(): lite.launch()", 1),
        ("def main(): torch.distributed.init_process_group('gloo')", 1),
    ],
)
def test_only_a_script_that_launches_has_no_ranks_until_it_does(tmp_path, rest, world_size):
    assert construct_in(tmp_path, f"lite = Lite(devices=2, release='1.9')\n{rest}\n").world_size == world_size


@pytest.mark.parametrize("statement", ["import starting", "from starting import start"])
@pytest.mark.parametrize(("call", "world_size"), [("lite.launch()", 1), ("dist.init_process_group('gloo')", 2)])
def test_a_launch_in_an_imported_module_counts(tmp_path, monkeypatch, statement, call, world_size):
    path = write(tmp_path / "starting.py", f"def start(lite): {call}\n")
    module = ModuleType("starting")
    module.__file__ = str(path)
    exec(path.read_text(), vars(module))
    monkeypatch.setitem(sys.modules, "starting", module)
    assert construct_in(tmp_path, f"{statement}\nlite = Lite(devices=2, release='1.9')\n").world_size == world_size


def test_a_launch_in_a_main_script_inside_a_package_counts(tmp_path):
    factory = write(tmp_path / "factory.py", "def build(): return Lite(devices=2, release='1.9')\n")
    script = write(tmp_path / "train.py", "lite = [build() for build in builders][0]\ndef main(): lite.launch()\n")
    helpers = {"__name__": "factory", "Lite": Lite}
    exec(compile(factory.read_text(), factory, "exec"), helpers)
    names = {"__name__": "__main__", "__package__": "project", "builders": [helpers["build"]]}
    exec(compile(script.read_text(), script, "exec"), names)
    assert names["lite"].world_size == 1


def test_the_advice_to_a_script_that_launches_too_late_names_launch(tmp_path):
    lite = construct_in(tmp_path, "lite = Lite(devices=2, release='1.9')\ndef main(): lite.launch()\n")
    with pytest.warns(DeprecationWarning, match="FC303.*`launch` before `setup_dataloaders`"):
        lite.setup_dataloaders(DataLoader(range(4)))


def test_the_variables_are_translated_like_arguments_and_stay_set():
    os.environ.update(LT_CLI_USED="1", LT_DEVICES="1", LT_PRECISION="64")
    assert type(Lite(devices=1, release="1.9").strategy.precision) is DoublePrecision
    os.environ["LT_PRECISION"] = "bf16"
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert Lite(precision="bf16", release="1.9").strategy.precision.precision == "bf16-mixed"
    assert os.environ["LT_PRECISION"] == "bf16"
    assert not torch.distributed.is_initialized()


def test_a_variable_that_contradicts_the_script_is_refused():
    os.environ.update(LT_CLI_USED="1", LT_DEVICES="1")
    with pytest.raises(ValueError, match=r"devices=2.*LT_DEVICES=1"):
        Lite(devices=2, release="1.9")
