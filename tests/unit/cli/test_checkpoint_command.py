"""`fabric-compat checkpoint`."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from fabric_compat.checkpoint import Checkpoint, load_state_dict
from fabric_compat.cli import main
from support import SAMPLES
from support.training import train, with_optimizer


@pytest.fixture(autouse=True)
def _run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint, (model, optimizer) = Checkpoint("run", {"seen": [1]}, best_mode="max"), with_optimizer()
    for step, metric in enumerate([0.5, 0.9, float("nan")]):
        train(model, optimizer)
        checkpoint.save({"nets": {"a": model}, "optimizer": optimizer, "step": step, "a\nb": "c"}, metric=metric)


def command(words):
    return CliRunner().invoke(main, ["checkpoint", *words.split()], catch_exceptions=False)


def test_list_gives_the_metrics():
    rows = [line.split() for line in command("list run").stdout.splitlines()[1:]]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("1", "0.5", "kB"),
        ("2", "0.9", "best"),
        ("3", "nan", "latest"),
    ]
    entries = json.loads(command("list run --json --mode min").stdout)["checkpoints"]
    assert [(entry["metric"], entry["best"]) for entry in entries] == [(0.5, True), (0.9, False), ("nan", False)]


def test_show_gives_the_fields_and_tensors():
    fields = {field.pop("place"): field for field in json.loads(command("show run --best --json").stdout)["fields"]}
    assert fields["state['nets']['a']['0.weight']"] == {
        "dtype": "float32",
        "shape": [4, 3],
        "bytes": 48,
        "left_out": False,
    }
    assert fields["state['step']"] == {"value": "1"}
    assert len(command("show run/ckpt-2").stdout.splitlines()) == 1 + len(fields)


def test_verify_names_the_damage(tmp_path):
    assert command("verify run").exit_code == 0
    path = next(tmp_path.glob("run/ckpt-2/*/rank-0.bin"))
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    found = command("verify run --json")
    assert (found.exit_code, [entry["intact"] for entry in json.loads(found.stdout)["checkpoints"]]) == (
        1,
        [True, False, True],
    )
    assert "run/ckpt-2 is damaged: state['optimizer']" in command("verify run --number 2").stdout


@pytest.mark.parametrize(("name", "load"), [("out/a.safetensors", load_file), ("a.pt", torch.load)])
@pytest.mark.parametrize(("options", "number"), [("", 3), ("--best --field nets.a", 2), ("--number 1", 1)])
def test_export_writes_the_model(name, load, options, number):
    assert command(f"export run {name} {options}").exit_code == 0
    assert_close(dict(load(name)), dict(load_state_dict(f"run/ckpt-{number}")["nets"]["a"]), rtol=0, atol=0)


def test_export_joins_the_shards_of_format_1(tmp_path):
    shutil.copytree(SAMPLES / "release-1" / "mesh", "mesh")
    assert command("export mesh a.pt --field model").exit_code == command("verify mesh").exit_code == 0
    assert_close(torch.load("a.pt"), load_state_dict("mesh")["model"])


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"scale": torch.ones(1)}


def test_export_keeps_extra_state_where_the_format_can():
    Checkpoint("extra").save({"model": (model := WithExtraState(1, 1))})
    assert command("export extra a.pt").stderr == ""
    assert_close(torch.load("a.pt"), model.state_dict())
    assert "lacks 1 key, such as '_extra_state'" in command("export extra a.safetensors").stderr


def test_export_warns_of_frozen_weights_that_were_left_out():
    (model := nn.Linear(2, 2)).weight.requires_grad_(False)
    Checkpoint("adapted", skip_frozen=True).save({"model": model})
    assert "lacks 1 key, such as 'weight'" in command("export adapted a.pt").stderr
    assert list(torch.load("a.pt")) == ["bias"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list nothing", "No checkpoint found at nothing"),
        ("show run --number 9", "There is no run/ckpt-9"),
        ("export run a.pt --best --number 1", "not both"),
        ("export run a.pt --field optimizer", "are: 'nets.a', and 'optimizer' is not one of them"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, words, message):
    finished = command(words)
    assert (finished.exit_code, [path.name for path in tmp_path.iterdir()]) == (2, ["run"])
    assert message in finished.stderr
