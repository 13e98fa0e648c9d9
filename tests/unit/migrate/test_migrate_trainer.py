"""What `migrate` does with Trainer programs. The recorded ones are run by `tests/e2e/test_migrated_conformance.py`."""

import argparse
import ast
import builtins
import itertools
import os
import signal
from functools import cache
from pathlib import Path

import pytest
import torch

from fabric_compat.config.releases import RELEASES
from fabric_compat.migrate.helpers.needs import HelperNeeds
from fabric_compat.migrate.helpers.rendering import format_module, render_helpers
from fabric_compat.translate.trainer import translate_trainer
from support import ROOT, write
from support.migrating import command, list_findings, tidy, without_helpers

pytestmark = pytest.mark.filterwarnings("ignore")
HEAD = "import pytorch_lightning as pl\n"
TEMPLATES = "".join(path.read_text() for path in (ROOT / "src/fabric_compat/migrate/helpers").glob("*.py.in"))
ALL_HELPERS = frozenset(node.name for node in ast.parse(TEMPLATES).body if hasattr(node, "name"))
ALL_FEATURES = frozenset(
    node.attr
    for node in ast.walk(ast.parse(TEMPLATES))
    if getattr(getattr(node, "value", None), "id", "") == "uses" and hasattr(node, "attr")
)


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


def migrate(source, release="1.4"):
    script = write(Path("train.py"), HEAD + tidy(source))
    first = command("migrate", "--write", "--lightning", release, "."), script.read_text()
    assert first[0].exit_code < 2, first[0].output
    assert (command("migrate", "--write", "--lightning", release, ".").exit_code, script.read_text()) == (
        first[0].exit_code,
        first[1],
    )
    return first[1]


@cache
def load_helpers(release, features=ALL_FEATURES):
    text = format_module(render_helpers(HelperNeeds(ALL_HELPERS, features), RELEASES[release]), RELEASES[release])
    exec(text, scope := {"__name__": "helpers"})
    return text, scope


@pytest.mark.exhaustive
@pytest.mark.parametrize("features", [frozenset(), ALL_FEATURES], ids=["plain", "all"])
@pytest.mark.parametrize("release", ["1.0", "1.3", "1.5", "1.9"])
def test_the_helpers_define_every_name_that_they_use(release, features):
    text, scope = load_helpers(release, features)
    nodes = list(ast.walk(ast.parse(text)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)} | {
        getattr(node, "arg", getattr(node, "name", "")) for node in nodes
    }
    assert {node.id for node in names} - own - scope.keys() - vars(builtins).keys() == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize("release", ["1.4", "1.7"])
def test_the_flags_helper_agrees_with_the_translation(release):
    flags = {"gpus": [None, 0, 1, 2, "1", "0,1", [1]], "accelerator": [None, "ddp", "ddp_cpu"], "num_processes": [1, 2]}
    for values in itertools.product(*flags.values()):
        given = dict(zip(flags, values, strict=True))
        expected, found = (
            translate_trainer(given, RELEASES[release]).hardware,
            load_helpers(release)[1]["trainer_flags"](**given),
        )
        assert (found["accelerator"], found["strategy"]) == (expected.accelerator, expected.strategy), given
        devices = str(found["devices"])
        listed = [int(index) for index in devices.strip("[]").split(",")] if "," in devices or "[" in devices else None
        assert (listed or devices) == (expected.devices if listed else str(expected.devices)), given


def model(*lines, base="pl.LightningModule"):
    return f"class M({base}):\n" + "".join(f"    {line}\n" for line in lines) + "pl.Trainer()\n"


def callback(*lines):
    return model(*lines, base="pl.Callback")


REWRITTEN = {
    "a used loader index": (
        model("def on_train_batch_start(self, b, i, n): f(n)"),
        "(self, b, i):\n        n = 0\n        f(n)",
    ),
    "a call of the base": (
        model(
            "def optimizer_zero_grad(self, e, i, o, optimizer_idx): super().optimizer_zero_grad(e, i, o, optimizer_idx)"
        ),
        "def optimizer_zero_grad(self, e, i, o): super().optimizer_zero_grad(e, i, o)",
    ),
    "a successor that exists": (
        callback("def on_batch_end(self, t, m): f()", "def on_train_batch_end(self, t, m, o, b, i): g()"),
        "self._on_batch_end(t, m)\n        g()",
    ),
    "a general epoch hook": (model("def on_epoch_end(self): f()"), "def on_any_epoch_end(self)"),
    "a mixin's hook": (
        "class X:\n    def test_epoch_end(self, o): ...\n" + model("pass", base="X, pl.LightningModule"),
        "def summarize_test",
    ),
    "the step of a Trainer": (callback("def f(self, trainer): g(trainer.global_step)"), "g(old_global_step(trainer))"),
    "a moved attribute": (model("def f(self): g(self.trainer.root_device)"), "g(self.trainer.strategy.root_device)"),
    "a configuration's trainer": (
        "f(cfg.trainer.gpus, cfg.trainer.max_steps)\npl.Trainer()",
        "f(cfg.trainer.gpus, cfg.trainer.max_steps)",
    ),
    "Hydra": (
        "import hydra\nhydra.utils.instantiate(cfg.trainer)\n" + model("pass"),
        "(cfg.trainer, _target_=build_trainer)",
    ),
    "a subclass of the Trainer": (
        "class T(pl.Trainer):\n    def __init__(self, **flags): super().__init__(**flags)\nT(gpus=1)",
        "class T(PortedTrainer):\n    def __init__(self, **flags): super().__init__(**trainer_flags(**flags))",
    ),
    "a path that changes": (
        "p = 1\nt = pl.Trainer(resume_from_checkpoint=p)\np = 2\nt.fit(m)",
        "resume_from_checkpoint=p)\np = 2",
    ),
    "its own optimization": (
        model(
            "automatic_optimization = False",
            "def training_step(self, b, i, optimizer_idx): self.manual_backward(b, opt)",
        ),
        "def training_step(self, b, i): self.manual_backward(b)",
    ),
}
REPORTED = {
    "outputs that are gone": (model("def on_train_epoch_end(self, outputs): f(outputs)"), "FC563"),
    "an attribute that is gone": (model("def f(self): return self.trainer.accelerator_backend"), "FC564"),
    "Slurm's job": (model("def f(self): return self.trainer.slurm_job_id"), "FC564"),
    "the bar's values": (model("def f(self): return self.trainer.progress_bar_dict['loss']"), "FC564"),
    "a lent loader": (model("def f(self): return len(self.train_dataloader())"), "FC564"),
    "tuning": ("trainer = pl.Trainer(auto_lr_find=True)\ntrainer.tune(m)", "FC564"),
    "a lost flag": ("pl.Trainer(truncated_bptt_steps=n)", "FC560"),
    "overfitting": ("pl.Trainer(overfit_batches=2)", "FC566"),
    "several loggers": ("pl.Trainer(logger=[a, b])", "FC566"),
    "a test of the version": ("if pl.__version__ < '1.5': f()\npl.Trainer()", "FC566"),
    "a Trainer elsewhere": ("class M(pl.LightningModule):\n    def training_step(self, b, i): ...", "FC504"),
    "a base from a library": (
        "from bolts import Base\n"
        + model("def training_step(s): ...", "def configure_optimizers(s): ...", base="Base"),
        "FC565",
    ),
}


@pytest.mark.parametrize("case", REWRITTEN)
def test_it_is_rewritten(case):
    source, expected = REWRITTEN[case]
    assert expected in (text := without_helpers(migrate(source)))
    assert "TODO" not in text


@pytest.mark.parametrize("case", REPORTED)
def test_it_is_reported(case):
    source, code = REPORTED[case]
    assert f"TODO({code})" in migrate(source)


@pytest.mark.parametrize(
    ("release", "old", "new"),
    [
        ("1.2", 'EarlyStopping("acc")', 'EarlyStopping("acc", mode="max")'),
        ("1.3", 'EarlyStopping("acc")', 'EarlyStopping("acc")'),
        ("1.0", 'EarlyStopping("val_acc")', 'EarlyStopping("val_acc")'),
        ("1.0", "EarlyStopping(name)", 'EarlyStopping(name, mode="max" if str(name) == "acc" else "min")'),
        (
            "1.2",
            'ModelCheckpoint("d", "f", "acc", False, False, None, True, "min")',
            'monitor="acc", verbose=False, save_last=False, save_weights_only=True, mode="min")',
        ),
    ],
)
def test_a_guessed_mode_is_written_out(release, old, new):
    assert new in migrate(f"saver = pl.callbacks.{old}\npl.Trainer()", release)


def test_options_are_read_from_a_parser(monkeypatch):
    trainer = load_helpers("1.6")[1]["PortedTrainer"]
    monkeypatch.setattr("sys.argv", ["train.py", "--max_epochs", "7"])
    assert trainer.from_argparse_args(trainer.add_argparse_args(argparse.ArgumentParser())).max_epochs == 7


@pytest.mark.parametrize("given", [{"strategy": "dp", "num_processes": 2}, {"amp_backend": "apex"}])
def test_the_flags_helper_takes_what_run_takes(given):
    expected = translate_trainer(given, RELEASES["1.6"]).hardware.strategy
    assert load_helpers("1.6")[1]["trainer_flags"](**given)["strategy"] == expected


@pytest.mark.parametrize(("release", "count"), [("1.2", 2), ("1.4", 1)])
def test_a_second_setup_by_hand_runs_as_it_did(release, count):
    calls = []

    class Data:
        @load_helpers(release)[1]["once_per_stage"]
        def setup(self, stage=None):
            calls.append(stage)

    data = Data()
    data.setup("fit")
    data.setup("fit")
    assert len(calls) == count


@pytest.mark.parametrize("words", [["--select", "FC561", "."], ["model.py"]])
def test_a_model_is_not_migrated_without_its_trainer(words):
    write(Path("main.py"), HEAD + "pl.Trainer().fit(build(config))\n")
    source = write(
        Path("model.py"), HEAD + "class M(pl.LightningModule):\n    def test_epoch_end(self, o): ...\n"
    ).read_text()
    result = command("migrate", "--write", "--lightning", "1.6", *words)
    assert (result.exit_code, Path("model.py").read_text()) == (2, source)


def test_a_program_for_lightning_2_is_clean():
    write(Path("train.py"), HEAD + model("def training_step(self, batch): ...", "def on_train_epoch_end(self): ..."))
    assert list_findings(".") == []


PROGRAM = """
    import torch

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.seen = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), []

        def training_step(self, batch, batch_idx, optimizer_idx):
            self.seen.append((self.current_epoch, self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"]))
            if len(self.seen) == self.stop:
                raise KeyboardInterrupt
            return (self.a, self.b)[optimizer_idx](batch).sum()

        def validation_step(self, batch, batch_idx):
            self.log("flat", 1.0)

        def configure_optimizers(self):
            first, second = (torch.optim.SGD(part.parameters(), lr=1) for part in (self.a, self.b))
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(first, factor=0.5, patience=0)
            return [first, second], [{"scheduler": scheduler, "monitor": "flat"}]

    def train(stop=None, path=None):
        model, loader = Model(), torch.utils.data.DataLoader(torch.ones(2, 1))
        model.stop = stop
        trainer = pl.Trainer(max_epochs=3, logger=False, resume_from_checkpoint=path, progress_bar_refresh_rate=0)
        trainer.fit(model, loader, loader)
        return trainer, model.seen[::2]
"""


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    exec(migrate(PROGRAM, "1.5"), scope := {"__name__": "migrated"})
    return scope["train"]


def test_a_plateau_scheduler_steps_after_each_validation(train):
    assert train()[1] == [(0, 0, 1), (0, 1, 1), (1, 2, 1), (1, 3, 1), (2, 4, 0.5), (2, 5, 0.5)]
    assert os.listdir("checkpoints") == ["epoch=2-step=5.ckpt"]


def test_the_script_goes_on_after_ctrl_c(train):
    handler = signal.getsignal(signal.SIGINT)
    assert train(stop=3)[0].interrupted
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_file_of_1_5_resumes_at_its_epoch(train):
    train()
    stored = torch.load("checkpoints/epoch=2-step=5.ckpt", weights_only=False)
    del stored["loops"]
    torch.save(stored | {"epoch": 2, "global_step": 4, "pytorch-lightning_version": "1.5.10"}, "old.ckpt")
    assert [seen[:2] for seen in train(path="old.ckpt")[1]] == [(2, 4), (2, 5)]


def test_the_old_forms_of_log_give_their_values(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    program = """
        import torch

        class Model(pl.LightningModule):
            def setup(self, stage):
                self.log("too_early", 1.0)

            def test_step(self, batch, batch_idx):
                self.log("twice", batch.sum(), prog_bar=True)
                self.log_dict({"twice": batch.sum()}, tbptt_pad_token=0)
                self.log("parts", {"a": torch.tensor([1.0, 2.0])}, sync_dist=True, sync_dist_op="mean")

        loader = torch.utils.data.DataLoader(torch.tensor([[2.0], [4.0]]))
        results = pl.Trainer(logger=False, progress_bar_refresh_rate=0).test(Model(), loader, verbose=False)
    """
    exec(migrate(program, "1.3"), scope := {"__name__": "migrated"})
    assert scope["results"] == [{"twice": 3, "parts/a": 1.5}]
