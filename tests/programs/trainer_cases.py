"""Uses of the Trainer that no real release can record: `trainer_cases.py PACKAGE`.

Prints each case's value or error, the codes of its warnings, and whether a step was taken.
"""

import json
import os
import pickle
import re
import sys
import tempfile
import warnings
from argparse import Namespace
from importlib import import_module
from pathlib import Path

import torch
from torch.utils.data import DataLoader

pl = import_module(sys.argv[1])
ROWS = torch.arange(24.0).view(8, 3).sin()
CASES, STEPS = [], []


def case(function):
    CASES.append(function)


class Model(pl.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(3, 1), lr

    def training_step(self, batch, batch_idx):
        STEPS.append(batch_idx)
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return DataLoader(ROWS, batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def make_trainer(**flags):
    return pl.Trainer(**{"logger": False, "max_epochs": 1, "enable_progress_bar": False, **flags})


def fit(model=None, **flags):
    trainer = make_trainer(**flags)
    trainer.fit(model or Model())
    return trainer


@case
def todays_spellings():
    class Current(Model):
        def on_before_optimizer_step(self, optimizer):
            seen.add("on_before_optimizer_step")

        def on_train_batch_end(self, outputs, batch, batch_idx):
            seen.add("on_train_batch_end")

        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            seen.add("optimizer_step")
            optimizer.step(closure=optimizer_closure)

        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            seen.add("configure_gradient_clipping")
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    seen = set()
    flags = {"accelerator": "cpu", "devices": 1, "strategy": "auto", "precision": "bf16-mixed", "gradient_clip_val": 1}
    first = fit(Current(), **flags, use_distributed_sampler=False, inference_mode=True)
    make_trainer(max_epochs=2).fit(Model(), ckpt_path=first.checkpoint_callback.best_model_path)
    return [sorted(seen), len(STEPS)]


@case
def todays_objects():
    strategy = pl.strategies.SingleDeviceStrategy("cpu")
    trainer = fit(strategy=strategy, plugins=[pl.plugins.DoublePrecision()])
    return [trainer.strategy is strategy, str(trainer.lightning_module.layer.weight.dtype)]


@case
def todays_tuner():
    trainer, model = make_trainer(max_epochs=3), Model()
    finder = (
        import_module(f"{pl.__name__}.tuner")
        .Tuner(trainer)
        .lr_find(model, num_training=5, early_stop_threshold=None, update_attr=False)
    )
    STEPS.clear()
    trainer.fit(model)
    return [sum(loss > 0 for loss in finder.results["loss"]), len(STEPS), trainer.global_step]


@case
def subclass_and_pickle():
    class Own(pl.Trainer):
        def __init__(self, tag, **flags):
            super().__init__(**flags)
            self.tag = tag

    trainer = Own("mine", max_epochs=1, logger=False, gpus=0, progress_bar_refresh_rate=0)
    trainer.fit(Model())
    copy = pickle.loads(pickle.dumps(make_trainer(checkpoint_callback=False)))
    copy.fit(Model())
    return [trainer.tag, isinstance(trainer, pl.Trainer), trainer.global_step, copy.global_step]


@case
def checkpoint_with_objects():
    class Keeping(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["options"] = Namespace(root=Path("data"))

    path = fit(Keeping()).checkpoint_callback.best_model_path
    Keeping.load_from_checkpoint(path)
    return fit(Keeping(), resume_from_checkpoint=path, max_epochs=2).global_step


@case
def old_configuration_file():
    trainer = {"gpus": None, "max_epochs": 2, "logger": False, "progress_bar_refresh_rate": 0, "amp_level": "O2"}
    trainer["callbacks"] = [{"class_path": f"{pl.__name__}.callbacks.ModelCheckpoint", "init_args": {"dirpath": "c"}}]
    Path("old.yaml").write_text(json.dumps({"seed_everything": 3, "trainer": trainer, "model": {"lr": 0.25}}))
    sys.argv[1:] = ["--config", "old.yaml"]
    cli = import_module(f"{pl.__name__}.utilities.cli").LightningCLI(Model, save_config_overwrite=True)
    return [cli.model.lr, cli.trainer.global_step, os.listdir("c")]


@case
def one_name_logged_with_two_sets_of_options():
    class Repeating(Model):
        def training_step(self, batch, batch_idx):
            self.log("size", 2.0, prog_bar=True, sync_dist=True)
            self.log_dict({"size": 2.0})
            return super().training_step(batch, batch_idx)

    return fit(Repeating()).callback_metrics["size"].item()


@case
def logging_under_accumulation():
    fit(logger=pl.loggers.CSVLogger("logs"), accumulate_grad_batches=2)


@case
def second_fit():
    fit().fit(Model())


@case
def checkpoint_beside_model():
    class Tested(Model):
        def test_step(self, batch, batch_idx):
            pass

    make_trainer().test(Tested(), DataLoader(ROWS), ckpt_path="other.ckpt")


@case
def hook_that_is_never_called():
    fit(type("Splitting", (Model,), {"tbptt_split_batch": lambda self, batch, size: [batch]})())


@case
def truncated_bptt_on_the_model():
    model = Model()
    model.truncated_bptt_steps = 2
    fit(model)


@case
def custom_loop():
    class Own(import_module(f"{pl.__name__}.loops").TrainingEpochLoop):
        pass

    trainer = make_trainer()
    trainer.fit_loop.connect(epoch_loop=Own())
    trainer.fit(Model())


@case
def overridden_step_of_the_trainer():
    type("Own", (pl.Trainer,), {"run_evaluation": lambda self: None})().fit(Model())


@case
def overridden_step_of_a_strategy():
    own = type("Own", (pl.strategies.SingleDeviceStrategy,), {"pre_dispatch": lambda self: None})
    fit(strategy=own("cpu"))


@case
def tuning_flag():
    make_trainer(auto_lr_find=True).tune(Model())


@case
def result_object():
    pl.TrainResult()


@case
def two_optimizers_without_an_index():
    class Two(Model):
        def configure_optimizers(self):
            return [torch.optim.SGD([weight], 0.1) for weight in self.parameters()]

    fit(Two())


def try_case(function):
    STEPS.clear()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        os.chdir(folder)
        try:
            found = {"value": function()}
        except (Exception, SystemExit) as error:
            found = {"error": f"{type(error).__name__}: {error}"}
        os.chdir("/")
    codes = re.findall(r"FC\d+", " ".join(str(warning.message) for warning in caught))
    return {**found, "codes": codes, "has_trained": bool(STEPS)}


print("\nRESULT", json.dumps({function.__name__: try_case(function) for function in CASES}))
