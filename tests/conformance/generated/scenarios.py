"""Short Trainer programs for what the drawn ones do not reach. Each runs on every release that had its spellings.

scenarios.py RELEASE             prints one line of JSON, with each scenario's result
scenarios.py RELEASE --sample    writes the checkpoint that `resume_from_sample` reads
"""

import argparse
import json
import logging
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

MINOR = int(sys.argv[1].partition(".")[2])
SAMPLE = Path(__file__).resolve().parents[2] / "samples" / "trainer" / f"1.{MINOR}.ckpt"
SCENARIOS = {}
ROWS = torch.arange(24.0).view(8, 3).sin()


def scenario(first=0, last=9):
    return lambda function: SCENARIOS.setdefault(function.__name__, function) if first <= MINOR <= last else None


def load(**options):
    return DataLoader(ROWS, batch_size=2, **options)


def make_trainer(**flags):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    quiet = quiet if MINOR >= 5 else {"progress_bar_refresh_rate": 0, "weights_summary": None}
    return pl.Trainer(**{"logger": False, "max_epochs": 2, **quiet, **flags})


def list_files(pattern="*.ckpt"):
    return sorted(path.as_posix() for path in Path().rglob(pattern))


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.other, self.seen = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1), []
        with torch.no_grad():
            for index, weight in enumerate(self.parameters()):
                weight.fill_(0.3 - 0.2 * index)

    def forward(self, rows):
        return (self.layer(rows) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)

    def list_weights(self):
        return [weight.sum().item() for weight in self.parameters()]


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.seen.append(batch[0, 0].item())
        self.log("val_acc", -self(batch))

    def test_step(self, batch, batch_idx):
        self.seen.append(torch.is_inference_mode_enabled())
        self.log("loss", self(batch))
        self.log("hidden", 2.0, logger=False)


@scenario()
def options_and_their_defaults():
    given = argparse.ArgumentParser()
    parser = pl.Trainer.add_argparse_args(given)
    defaults = {name: None if callable(value) else value for name, value in vars(parser.parse_args([])).items()}
    text = "--gpus 0,1 --limit_val_batches 3 --val_check_interval 0.5 --benchmark --logger no --precision 16"
    parsed = {name: value for name, value in vars(parser.parse_args(text.split())).items() if not callable(value)}
    changed = {name: value for name, value in parsed.items() if value != defaults[name]}
    return defaults, changed, parser is given


@scenario()
def attributes():
    torch.backends.cudnn.benchmark = True
    trainer, model = make_trainer(max_epochs=None if MINOR >= 2 else 1000), Model()
    before = [trainer.precision, trainer.max_steps, torch.backends.cudnn.benchmark, pl.__version__[:3]]
    limits = make_trainer(max_steps=3, **({} if MINOR >= 2 else {"max_epochs": 1000}))
    unlimited = pl.Trainer(logger=False, max_steps=3)
    try:
        before.append(model.trainer)
    except RuntimeError:
        before.append("raises")
    limits.fit(model, load())
    wrapped = [hasattr(limits.train_dataloader, "loaders"), limits.min_epochs if MINOR <= 5 else None]
    return before, wrapped, unlimited.max_epochs == 1000, limits.num_gpus if MINOR <= 7 else 0, int(model.precision)


@scenario(last=5)
def deterministic_mode():
    make_trainer(deterministic=True)
    found = [torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic and MINOR <= 4]
    torch.use_deterministic_algorithms(False)
    return found


@scenario()
def interrupt():
    class Interrupted(Model):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise KeyboardInterrupt
            return self(batch)

    model = Interrupted()
    hooks = {"on_keyboard_interrupt": lambda *_: model.seen.append("hook")} if MINOR <= 6 else {}
    trainer = make_trainer(callbacks=[type("Listener", (pl.Callback,), hooks)()])
    trainer.fit(model, load())
    return trainer.interrupted, model.seen, model.list_weights()


@scenario()
def default_logger():
    trainer = make_trainer(logger=True, max_epochs=1)
    trainer.fit(Model(), load())
    trainer.logger.experiment.add_scalar("extra", 1.0, 0)
    return type(trainer.logger).__name__, list_files(), TensorBoardLogger("logs").name, CSVLogger("logs").name


@scenario()
def several_loggers():
    trainer = make_trainer(logger=[TensorBoardLogger("a", "first"), CSVLogger("b", "second")], max_epochs=1)
    trainer.fit(Model(), load())
    return type(trainer.logger).__name__, list_files()


@scenario(last=7)
def weights_save_path():
    make_trainer(logger=CSVLogger("logs", "run"), weights_save_path="weights", max_epochs=1).fit(Model(), load())
    return list_files()


@scenario(last=5)
def test_tube():
    trainer = make_trainer(logger=pl.loggers.TestTubeLogger("logs", "tube"), max_epochs=1)
    trainer.fit(Validated(), load(), load())
    trainer.logger.experiment.add_scalar("extra", 1.0, 0)
    return list_files(), list_files("metrics.csv"), list_files("tf")


@scenario()
def second_run_in_one_folder():
    for _ in range(2):
        saver = ModelCheckpoint(dirpath="saved", monitor="val_acc", save_last=True)
        make_trainer(callbacks=[saver]).fit(Validated(), load(), load())
    return list_files(), saver.mode


@scenario(last=1)
def checkpoint_filepath():
    saver = ModelCheckpoint("saved/{epoch:02d}", "val_acc", save_top_k=-1, prefix="run")
    make_trainer(checkpoint_callback=saver).fit(Validated(), load(), load())
    return list_files()


@scenario(first=3)
def last_between_epochs():
    interval = {"every_n_epochs" if MINOR >= 4 else "every_n_val_epochs": 2}
    saver = ModelCheckpoint(dirpath="saved", save_last=True, **interval)
    make_trainer(callbacks=[saver], max_epochs=3).fit(Validated(), load(), load())
    return torch.load("saved/last.ckpt")["global_step"]


@scenario()
def interval_without_validation():
    make_trainer(val_check_interval=2).fit(Model(), load())
    return list_files()


@scenario()
def saving_and_the_epoch_end():
    class Counting(Model):
        def on_train_epoch_end(self, *outputs):
            self.seen.append(len(list_files()))

    model = Counting()
    make_trainer().fit(model, load())
    return model.seen


@scenario()
def early_stopping():
    class Training(Model):
        def training_step(self, batch, batch_idx):
            self.log("score", float("nan") if self.options else 1.0, on_step=False, on_epoch=True)
            return self(batch)

    found = [EarlyStopping("val_acc").mode]
    for is_nan in (False, True):
        model, trainer = Training(), make_trainer(callbacks=[EarlyStopping("score", patience=2)], max_epochs=6)
        model.options = is_nan
        trainer.fit(model, load())
        found.append(trainer.global_step)
    return found


@scenario()
def testing():
    class Tested(Validated):
        def on_pretrain_routine_end(self):
            self.seen.append("prepared")

    model, trainer = Tested() if MINOR <= 7 else Validated(), make_trainer()
    trainer.fit(model, load())
    with torch.no_grad():
        model.layer.bias += 1
    model.seen.clear()
    given = trainer.test(model, load(), ckpt_path=trainer.checkpoint_callback.best_model_path, verbose=False)
    return [{name: float(value) for name, value in each.items() if MINOR >= 1} for each in given], model.seen


@scenario(last=4)
def testing_without_a_step():
    make_trainer().test(Model(), verbose=False)
    return "went on"


@scenario()
def overfitting():
    model = Validated()
    trainer = make_trainer(overfit_batches=2, num_sanity_val_steps=0, max_epochs=1)
    trainer.fit(model, load(), DataLoader(-ROWS - 1, batch_size=2))
    return model.seen, trainer.global_step


@scenario()
def weights_of_the_mean():
    class Named(Model):
        def validation_step(self, batch, batch_idx):
            self.log("mean", batch[1].sum(), **({"batch_size": 2} if MINOR >= 6 else {}))

    trainer = make_trainer(max_epochs=1)
    trainer.fit(Named(), load(), DataLoader([("a" * (index + 1), row) for index, row in enumerate(ROWS)], 2))
    return float(trainer.callback_metrics["mean"])


@scenario()
def data_module():
    class Data(pl.LightningDataModule):
        calls = ()

        def __init__(self, size: int = 2, shuffled: bool = False, name="rows"):
            super().__init__()
            self.batch = size

        def prepare_data(self):
            self.calls += ("prepare",)

        def setup(self, stage=None):
            super().setup(stage)
            self.calls += (str(getattr(stage, "value", stage)),)

        def train_dataloader(self):
            return DataLoader(ROWS, self.batch)

    class Asking(Model):
        def configure_optimizers(self):
            self.seen.append(len(self.train_dataloader()) if MINOR <= 4 else None)
            return super().configure_optimizers()

    options = Data.add_argparse_args(argparse.ArgumentParser()).parse_args(["--size", "4", "--shuffled"])
    data, model = Data.from_argparse_args(options), Asking()
    for _ in range(2):
        data.prepare_data()
        data.setup()
    make_trainer().fit(model, datamodule=data)
    return data.calls, vars(options), model.seen


@scenario(first=3, last=6)
def loader_hooks():
    class Told(Model):
        def on_train_dataloader(self):
            self.seen.append("told")

        def train_dataloader(self):
            return load()

    model = Told()
    make_trainer().fit(model)
    return model.seen


@scenario()
def epochs_of_samplers():
    seen = []

    class Batches(BatchSampler):
        def set_epoch(self, epoch):
            seen.append(["batches", epoch])

    class Rows(SequentialSampler):
        def set_epoch(self, epoch):
            seen.append(["validation", epoch])

    training = DataLoader(ROWS, batch_sampler=Batches(SequentialSampler(ROWS), 2, False))
    make_trainer(num_sanity_val_steps=0).fit(Validated(), training, load(sampler=Rows(ROWS)))
    return seen


@scenario()
def requests_for_loaders():
    class Reloading(Validated):
        def train_dataloader(self):
            return load()

        def val_dataloader(self):
            requests.append(self.global_step)
            return load()

    found = []
    reloading = {"reload_dataloaders_every_n_epochs": 1} if MINOR >= 4 else {"reload_dataloaders_every_epoch": True}
    for flags in ({"check_val_every_n_epoch": 2}, {"val_check_interval": 2, **reloading}):
        requests = []
        make_trainer(num_sanity_val_steps=0, **flags).fit(Reloading())
        found.append([step for step in requests if step])
    return found


@scenario(last=1)
def returned_dictionaries():
    class Returning(Model):
        def training_step(self, batch, batch_idx):
            loss = self(batch)
            return {"loss": loss, "log": {"train_loss": loss}, "progress_bar": {"shown": loss}}

        def validation_step(self, batch, batch_idx):
            return {"error": self(batch)}

        def validation_epoch_end(self, outputs):
            mean = torch.stack([each["error"] for each in outputs]).mean()
            return {"val_loss": mean, "log": {"val/error": mean}}

    trainer = make_trainer(logger=CSVLogger("logs"))
    trainer.fit(Returning(), load(), load())
    return float(trainer.callback_metrics["val/error"]), float(trainer.checkpoint_callback.best_model_score)


@scenario(last=3)
def logging_anywhere():
    class Logging(Validated):
        def training_step(self, batch, batch_idx):
            self.log("value", 1.0, prog_bar=batch_idx == 0)
            return self(batch)

        def on_train_end(self):
            self.seen.append("ended")

    trainer = make_trainer()
    trainer.fit(Logging(), load())
    return float(trainer.callback_metrics["value"])


@scenario(last=2)
def assigned_hyperparameters():
    class Assigned(Model):
        def __init__(self, options):
            super().__init__()
            self.hparams = options

    trainer = make_trainer()
    trainer.fit(Assigned(argparse.Namespace(rate=0.5)), load())
    return Assigned.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).hparams.rate


@scenario(last=4)
def metric_after_compute():
    metric = pl.metrics.Accuracy()
    found = []
    for labels in ([1, 1], [0, 1], [0, 0]):
        metric.update(torch.tensor([[0.2, 0.8], [0.1, 0.9]]), torch.tensor(labels))
        found.append(metric.compute().item())
    return found


@scenario(last=2)
def manual_optimization():
    class Manual(Model):
        def training_step(self, batch, batch_idx, optimizer_idx):
            for optimizer, loss in zip(self.optimizers(), (self(batch), self.other(batch).square().mean())):
                self.manual_backward(loss, optimizer)
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (self.layer, self.other)]
            return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5)]

    model = Manual()
    make_trainer(automatic_optimization=False).fit(model, load())
    return model.list_weights()


@scenario()
def hooks_that_call_their_base():
    class Overriding(Model):
        def training_step(self, batch, batch_idx, optimizer_idx):
            return {"loss": self(batch) + self.other(batch).square().mean(), "guess": self.layer(batch)}

        def backward(self, loss, optimizer, optimizer_idx, *args, **kwargs):
            super().backward(loss * (optimizer_idx + 1), optimizer, optimizer_idx, *args, **kwargs)

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer, optimizer_idx):
            super().optimizer_zero_grad(epoch, batch_idx, optimizer, optimizer_idx)

        def configure_gradient_clipping(self, optimizer, optimizer_idx, gradient_clip_val, gradient_clip_algorithm):
            if optimizer_idx:
                super().configure_gradient_clipping(
                    optimizer, optimizer_idx, gradient_clip_val, gradient_clip_algorithm
                )

        def on_train_batch_end(self, outputs, *args):
            super().on_train_batch_end(outputs, *args)
            self.seen.append([len(args), outputs[0][0]["minimize"].item() if MINOR <= 2 else outputs[0]["loss"].item()])

        def training_epoch_end(self, outputs):
            super().training_epoch_end(outputs)
            self.seen.append(outputs[0][0]["guess"].requires_grad and MINOR >= 4)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.layer, self.other)]

    if MINOR < 5:
        del Overriding.configure_gradient_clipping
    model = Overriding()
    make_trainer(gradient_clip_val=0.1, max_epochs=1).fit(model, load())
    return model.seen, model.list_weights(), [weight.requires_grad for weight in model.parameters()]


@scenario(last=6)
def progress_bar():
    class Bar(pl.callbacks.ProgressBar):
        def init_validation_tqdm(self):
            return super().init_validation_tqdm()

    class Shown(Validated):
        def get_progress_bar_dict(self):
            items = super().get_progress_bar_dict()
            self.keys = sorted(items)
            return items

    model = Shown()
    pl.Trainer(logger=False, max_epochs=1, callbacks=[Bar(refresh_rate=1)]).fit(model, load(), load())
    return model.keys


@scenario(first=2, last=6)
def weight_averaging():
    class Averaged(Model):
        def train_dataloader(self):
            return load()

    model = Averaged()
    make_trainer(callbacks=[pl.callbacks.StochasticWeightAveraging(2)], max_epochs=4).fit(model)
    return model.list_weights()


@scenario(first=3)
def predicting():
    class Predicting(Model):
        def predict_step(self, batch, batch_idx, dataloader_idx=None):
            return self(batch).item()

        def on_predict_epoch_end(self, results):
            self.seen.append(results)

    model = Predicting()
    return make_trainer().predict(model, load()), model.seen, model.training


@scenario(first=1, last=2)
def missing_checkpoint():
    trainer = make_trainer(resume_from_checkpoint="absent.ckpt")
    trainer.fit(Model(), load())
    return trainer.global_step


@scenario(2)
def frozen_batch_norm():
    class Normed(Model):
        def forward(self, rows):
            return super().forward(self.norm(rows))

        def configure_optimizers(self):
            return torch.optim.SGD(self.layer.parameters(), 0.1)

    model = Normed()
    model.norm = torch.nn.BatchNorm1d(3)
    pl.callbacks.BaseFinetuning.freeze(model.norm, train_bn=False)
    make_trainer().fit(model, load())
    return model.norm.running_mean.tolist()


@scenario(4)
def pruning():
    model = Model()
    torch.nn.init.constant_(model.layer.weight[:, :1], 0.01)
    pruner = pl.callbacks.ModelPruning("l1_unstructured", [(model.layer, "weight")], amount=0.34)
    make_trainer(callbacks=[pruner]).fit(model, load())
    return model.layer.weight.tolist()


@scenario(3)
def written_predictions():
    class Predicting(Model):
        def predict_step(self, batch, batch_idx, dataloader_idx=None):
            return batch_idx

    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, *args):
            pass

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            pl_module.seen.append(predictions)

    model = Predicting()
    make_trainer(callbacks=[Writer("epoch")]).predict(model, load())
    return model.seen


@scenario(3, 3)
def prediction_with_a_required_index():
    class Predicting(Model):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return batch_idx

    return make_trainer().predict(Predicting(), load())


@scenario(5)
def counters_after_testing_a_file():
    first, second = make_trainer(), make_trainer()
    first.fit(Validated(), load())
    second.test(Validated(), load(), ckpt_path=first.checkpoint_callback.best_model_path, verbose=False)
    return second.current_epoch, second.global_step


@scenario()
def stage_in_a_text():
    class Naming(Model):
        def setup(self, stage):
            self.seen.append(f"data/{stage}")

    model = Naming()
    make_trainer().fit(model, load())
    return model.seen


@scenario()
def batches_of_a_progress_bar():
    class Bar(pl.callbacks.TQDMProgressBar if MINOR >= 5 else pl.callbacks.ProgressBar):
        def on_train_end(self, trainer, pl_module):
            pl_module.seen.append(self.train_batch_idx)

    model = Model()
    pl.Trainer(callbacks=[Bar()], logger=False, max_epochs=1).fit(model, load())
    return model.seen


class Pair(Validated):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters("options") if MINOR >= 1 else self.save_hyperparameters()

    def training_step(self, batch, batch_idx, optimizer_idx):
        self.seen.append([self.current_epoch, self.global_step])
        return self(batch) + self.other(batch).square().mean()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.05) for part in (self.layer, self.other)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers]


class Counter(pl.Callback):
    count = 0

    def on_train_epoch_start(self, trainer, pl_module):
        self.count += 1

    if MINOR >= 8:

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    else:

        def on_save_checkpoint(self, trainer, pl_module, *checkpoint):
            return {"count": self.count}

        if MINOR >= 3:

            def on_load_checkpoint(self, trainer, pl_module, callback_state):
                self.count = callback_state["count"]

        else:

            def on_load_checkpoint(self, state):
                self.count = state["count"]


def train_pair(**flags):
    model, counter = Pair(argparse.Namespace(folder=Path("data"))), Counter()
    saver = ModelCheckpoint(dirpath="saved", monitor="val_acc", mode="max", save_last=True)
    make_trainer(callbacks=[counter, saver, EarlyStopping("val_acc", mode="max")], **flags).fit(model, load(), load())
    return [each for each in model.seen if isinstance(each, list)], counter.count, model.list_weights()


@scenario()
def resume_from_own_file():
    train_pair()
    return train_pair(max_epochs=3, resume_from_checkpoint="saved/last.ckpt")


@scenario()
def resume_from_sample():
    if not SAMPLE.exists():
        return None
    loaded = Pair.load_from_checkpoint(str(SAMPLE))
    return train_pair(max_epochs=4, resume_from_checkpoint=str(SAMPLE)), loaded.list_weights()


def run_in_empty_folder(function):
    home = os.getcwd()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        try:
            return function()
        except Exception:
            return {"error": traceback.format_exc()}
        finally:
            os.chdir(home)
            torch.set_grad_enabled(True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if "--sample" in sys.argv:
        run_in_empty_folder(lambda: (train_pair(), shutil.copy("saved/last.ckpt", SAMPLE)))
    else:
        print("\nRESULT", json.dumps({name: run_in_empty_folder(function) for name, function in SCENARIOS.items()}))
