"""The examples of `docs/reference/rules.md`. Blank lines are not compared."""

import json
import re

import pytest
import pytorch_lightning as pl
import torch
from lightning.fabric.wrappers import _FabricModule

from fabric_compat.diagnostics.notes import MESSAGES
from fabric_compat.migrate.report import ADVICE
from fabric_compat.migrate.rules._model import WRAPPER_METHODS
from fabric_compat.migrate.rules._trainer_members import TRAINER_MEMBERS
from support import ROOT
from support.migrating import command

PAGE = (ROOT / "docs" / "reference" / "rules.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"^```diff\n# Lightning (\S+?)(?:, to (\w+))?: (.*?)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def side(example, sign):
    return [line[1:] for line in example.splitlines() if line[:1] in ("", " ", sign)]


def as_shown(text):
    """With a `!` in place of the comments above a line."""
    return re.sub(r"^(?: *# TODO.*\n(?: *#   .*\n)*)+(.*)", r"\1  !", text, flags=re.MULTILINE).splitlines()


@pytest.mark.parametrize(("release", "target", "codes", "example"), EXAMPLES, ids=[example[2] for example in EXAMPLES])
def test_an_example_is_true(tmp_path, release, target, codes, example):
    script = tmp_path / "train.py"
    script.write_text("\n".join(line.removesuffix("  !") for line in side(example, "-")) + "\n")
    options = ["--lightning", release, "--to", target or "fabric", tmp_path]
    (tmp_path / "main.py").write_text("import train\n")  # With a second file, the helpers get a module of their own.
    found = json.loads(command("check", "--format", "json", *options).stdout)
    result = command("migrate", "--write", *options)
    migrated = script.read_text()

    assert [*filter(None, as_shown(migrated))] == [*filter(None, side(example, "+"))]
    assert sorted({finding["code"] for finding in found}) == codes.split(", ")
    assert (
        result.exit_code == ("  !" in example) == any(not (each["fixable"] or each["code"] in ADVICE) for each in found)
    )
    assert command("migrate", "--write", *options).exit_code == result.exit_code
    assert script.read_text() == migrated


def test_every_rule_is_on_the_page():
    assert {code for code in MESSAGES if code.startswith("FC5")} <= set(re.findall(r"FC\d+", PAGE))


def test_the_wrappers_own_methods_are_listed():
    own = {name for name in dir(_FabricModule) if callable(getattr(_FabricModule, name))}
    own.discard("smart_apply")  # transformers adds it to every module, once another test has built a model.
    assert {name for name in own if not name.startswith(("_", "register_"))} <= WRAPPER_METHODS
    assert set(dir(torch.nn.Module)) >= WRAPPER_METHODS - {"mark_forward_method", "module"}


def test_the_trainers_own_members_are_listed():
    trainer = pl.Trainer(accelerator="cpu", logger=False)
    assert {name for name in dir(trainer) if not name.startswith("_")} >= TRAINER_MEMBERS - {"val_check_batch"}
