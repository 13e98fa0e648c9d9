"""Trainer programs that are drawn from a seed. The same file runs on a real 1.x release and under `fabric-compat run`.

    program.py RELEASE FIRST COUNT [--trace]

prints one line of JSON, with a digest of each program's hooks and files and a sample of its numbers. With `--trace` it
has every call instead, which shows where two runs part. A program that raises an error has only that error.
"""

import hashlib
import json
import logging
import os
import random
import sys
import tempfile
import traceback
import warnings

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

MINOR = int(sys.argv[1].partition(".")[2])
TRACE = []


def draw_options(seed):
    rng = random.Random(f"{MINOR} {seed}")

    def pick(*values):
        return values[int(rng.random() * len(values))]

    options = dict(
        optimizers=pick(1, 1, 2, 2, 3),
        frequency=pick(False, False, True),
        is_manual=pick(*[False] * 7, MINOR >= 2),
        accumulate=pick(1, 1, 2, 3, {1: 2}),
        clip=pick(0, 0.05),
        scheduler=pick(None, "step", "epoch", "epoch", "plateau"),
        is_paired=pick(False, True),
        skips=pick(None, None, None, 0, 1),
        rows=pick(4, 10, 12, 14),
        train_loaders=pick("one", "one", "one", "one", "stream", *["list", "dict"] * (MINOR >= 2)),
        val_loaders=pick(0, 1, 1, 1, 2),
        is_noisy=pick(False, True),
        sanity=pick(0, 2),
        limit_train=pick(1.0, 1.0, 1.0, 3),
        limit_val=pick(1.0, 1.0, 1),
        val_interval=pick(1.0, 1.0, 1.0, 2),
        val_every=pick(1, 1, 1, 2),
        max_steps=pick(None, None, None, 5),
        reloads=pick(False, False, True),
        has_epoch_end=pick(False, True),
        has_step_end=pick(False, False, True),
        has_datamodule=pick(False, True),
        stop=pick(None, None, None, None, "batch", "patience", "skip"),
        min_epochs=pick(None, None, 2),
        saver=pick("default", "last", "best", "all", "steps" if MINOR >= 3 else "period"),
        tracks_norm=pick(False, False, False, True),
        then=pick(None, "resume", "resume", "test", "fit"),
    )
    if options["optimizers"] == 1 or options["is_manual"]:
        options["frequency"] = False
    if options["is_manual"]:
        options.update(accumulate=1, clip=0, tracks_norm=False, skips=None)
    if MINOR <= 1 and options["then"] == "fit":  # A second `fit` kept the first one's optimizers, or ignored max_steps.
        options["then"] = "resume"
    if MINOR == 3 and options["optimizers"] > 1:  # The release itself fails there.
        options["accumulate"] = 1
    if options["val_interval"] == 2 and options["rows"] == 4:
        options["rows"] = 10
    return options


def describe(value):
    if isinstance(value, dict):
        return {key: describe(value[key]) for key in sorted(value) if key in ("loss", "minimize", "size", "error")}
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    return value.item() if isinstance(value, torch.Tensor) else value


def note(trainer, name, *details):
    TRACE.append([name, trainer.current_epoch, trainer.global_step, *map(describe, details)])


class Rows(Dataset):
    def __init__(self, count, is_noisy):
        self.x = torch.tensor(np.random.RandomState(count).uniform(-1, 1, (count, 3)), dtype=torch.float32)
        self.noise = 0.2 * is_noisy

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + (self.noise * torch.rand(3) if self.noise else 0)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def make_loader_hooks(options):
    def load(count, **kwargs):
        return DataLoader(Rows(count, options["is_noisy"]), batch_size=3, **kwargs)

    def train_dataloader(self):
        first, second = load(options["rows"], shuffle=True), load(5, shuffle=True)
        stream = DataLoader(Stream(first.dataset), batch_size=3)
        return {"one": first, "stream": stream, "list": [first, second], "dict": {"a": first, "b": second}}[
            options["train_loaders"]
        ]

    hooks = {"train_dataloader": train_dataloader, "test_dataloader": lambda self: load(5)}
    if options["val_loaders"]:
        hooks["val_dataloader"] = lambda self: load(8) if options["val_loaders"] == 1 else [load(8), load(4)]
    return hooks


def make_recorder(name, is_model):
    def hook(self, *args, **kwargs):
        trainer, model = (self.trainer, self) if is_model else args[:2]
        rest = args if is_model else args[2:]
        shown = [rest[0]] if name == "on_train_batch_end" and MINOR >= 3 else []
        note(trainer, ("model " if is_model else "callback ") + name, model.parts[0].training, *shown)

    return hook


HOOKS = [
    *("on_fit_start", "on_fit_end", "on_train_start", "on_train_end", "on_train_epoch_start", "on_train_epoch_end"),
    *("on_train_batch_start", "on_train_batch_end", "on_validation_epoch_start", "on_validation_epoch_end"),
    *("on_validation_batch_end", "on_test_epoch_end"),
    *["on_epoch_start", "on_epoch_end", "on_pretrain_routine_start"] * (MINOR <= 7),
    *["on_before_optimizer_step"] * (MINOR >= 4),
]
MODEL_HOOKS = [*HOOKS, "on_after_backward", "on_before_zero_grad"]
CALLBACK_HOOKS = [
    *HOOKS,
    "on_validation_start",
    "on_validation_end",
    "on_sanity_check_start",
    *["on_batch_start", "on_batch_end"] * (MINOR <= 7),
]


class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3)).eval()
        with torch.no_grad():
            for index, weight in enumerate(self.parameters()):
                weight.copy_(torch.arange(weight.numel()).add(index).sin().view_as(weight))

    def measure(self, batch):
        x = (
            torch.cat(list(batch.values() if isinstance(batch, dict) else batch))
            if not torch.is_tensor(batch)
            else batch
        )
        y = x + 0.1 * torch.rand_like(x)
        for part in self.parts:
            y = part(y)
        return (y - x).square().mean()

    def take_step(self, batch, batch_idx, index):
        loss, optimizers = self.measure(batch), self.trainer.optimizers
        note(
            self.trainer,
            "training_step",
            batch_idx,
            int(index),
            loss,
            [each.param_groups[0]["lr"] for each in optimizers],
        )
        self.log(f"loss{index}", loss, on_step=True, on_epoch=True)
        if self.options["stop"] == "batch" and batch_idx == 1:
            self.trainer.should_stop = True
        if self.options["is_manual"]:
            for optimizer in optimizers:
                optimizer.zero_grad()
            self.manual_backward(loss)
            for optimizer in self.optimizers() if len(optimizers) > 1 else [self.optimizers()]:
                optimizer.step()
        elif self.options["skips"] == index and batch_idx % 3 == 1:
            return None
        return {"loss": loss, "size": batch_idx}

    def configure_optimizers(self):
        count, kind = self.options["optimizers"], self.options["scheduler"]
        optimizers = [
            torch.optim.SGD(self.parts[index::count].parameters(), 0.1 * (index + 1), momentum=0.5)
            for index in range(count)
        ]
        monitor = "val_loss" if self.options["val_loaders"] == 1 and self.options["val_every"] == 1 else "loss0"
        schedulers = [
            {"scheduler": lr_scheduler.ReduceLROnPlateau(each, "max", 0.5, 0), "monitor": monitor, "strict": False}
            if kind == "plateau"
            else {"scheduler": lr_scheduler.ExponentialLR(each, 0.9), "interval": kind}
            for each in optimizers
            if kind
        ]
        if not (self.options["frequency"] or self.options["is_paired"]):
            return optimizers, schedulers
        entries = [{"optimizer": each} for each in optimizers]
        for index, entry in enumerate(entries):
            entry.update({"frequency": 2 - index % 2} if self.options["frequency"] else {})
            entry.update({"lr_scheduler": schedulers[index]} if kind else {})
        return entries

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.measure(batch))


def make_model(options):
    members = {name: make_recorder(name, True) for name in MODEL_HOOKS}
    members["options"] = options
    if options["optimizers"] > 1 and not options["is_manual"]:
        members["training_step"] = lambda self, batch, batch_idx, optimizer_idx: self.take_step(
            batch, batch_idx, optimizer_idx
        )
    else:
        members["training_step"] = lambda self, batch, batch_idx: self.take_step(batch, batch_idx, 0)
    if options["stop"] == "skip":
        members["on_train_batch_start"] = lambda self, batch, batch_idx, *_: -1 if batch_idx == 2 else None

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        error = self.measure(batch)
        note(self.trainer, "validation_step", batch_idx, dataloader_idx, error)
        self.log("val_loss", error)
        return {"error": error}

    members.update({"validation_step": validation_step} if options["val_loaders"] else {})
    for name in ("training", "validation") if options["has_epoch_end"] else ():
        members[f"{name}_epoch_end"] = lambda self, outputs, name=name: (
            note(self.trainer, f"{name}_epoch_end", outputs) if outputs else None
        )
    for name in ("training", "validation") if options["has_step_end"] else ():
        members[f"{name}_step_end"] = lambda self, output, name=name: note(self.trainer, f"{name}_step_end") or output
    members.update({} if options["has_datamodule"] else make_loader_hooks(options))
    model = type("Model", (Base,), members)()
    if options["is_manual"]:
        model.automatic_optimization = False
    return model


class Memory(pl.loggers.Logger if MINOR >= 7 else pl.loggers.LightningLoggerBase):
    name, version, experiment = "memory", 0, None

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            if name != "epoch" and "parts" not in name:
                self.values.setdefault(name, []).append([step, float(value)])


def make_trainer(options, epochs, **extra):
    monitor = "val_loss" if options["val_loaders"] == 1 else None
    saver = {
        "default": {},
        "last": {"save_last": True},
        "best": {"monitor": monitor, "save_last": True, "mode": "max"},
        "all": {"save_top_k": -1},
        "steps": {"every_n_train_steps": 2, "save_top_k": -1},
        "period": {"period": 2},
    }[options["saver"]]
    callbacks = [type("Recorder", (pl.Callback,), {name: make_recorder(name, False) for name in CALLBACK_HOOKS})()]
    callbacks.append(pl.callbacks.ModelCheckpoint(dirpath="saved", **saver))
    if options["stop"] == "patience" and monitor:
        callbacks.append(pl.callbacks.EarlyStopping(monitor, patience=1, mode="max"))
    flags = dict(
        max_epochs=epochs,
        accumulate_grad_batches=options["accumulate"]
        if isinstance(options["accumulate"], int)
        else dict(options["accumulate"]),
        gradient_clip_val=options["clip"],
        num_sanity_val_steps=options["sanity"],
        limit_train_batches=options["limit_train"],
        limit_val_batches=options["limit_val"],
        val_check_interval=options["val_interval"],
        check_val_every_n_epoch=options["val_every"],
        track_grad_norm=2 if options["tracks_norm"] else -1,
        log_every_n_steps=2,
    )
    flags.update({name: options[name] for name in ("max_steps", "min_epochs") if options[name]})
    flags.update(
        {"enable_progress_bar": False, "enable_model_summary": False}
        if MINOR >= 5
        else {"progress_bar_refresh_rate": 0, "weights_summary": None}
    )
    if options["reloads"]:
        flags.update(
            {"reload_dataloaders_every_n_epochs": 1} if MINOR >= 4 else {"reload_dataloaders_every_epoch": True}
        )
    return pl.Trainer(logger=Memory(), callbacks=callbacks, **{**flags, **extra})


def fit(trainer, model, options, is_resumed=False):
    data = type("Data", (pl.LightningDataModule,), make_loader_hooks(options))() if options["has_datamodule"] else None
    trainer.fit(model, datamodule=data)
    files = sorted(os.listdir("saved")) if os.path.isdir("saved") else []
    note(trainer, "weights", [weight.norm() for weight in model.parameters()], torch.rand(()))
    note(trainer, "files", files, os.path.basename(trainer.checkpoint_callback.best_model_path))
    for file in files:
        stored = torch.load(os.path.join("saved", file))
        note(trainer, "stored", stored["epoch"], stored["global_step"], stored["state_dict"]["parts.0.0.bias"].sum())
    for name, values in sorted(trainer.logger.values.items()):
        # Two differences in what is logged are not reproduced, and get the warning FC326.
        if MINOR >= 1 and not (MINOR >= 6 and is_resumed):
            note(trainer, f"logged {name}", values)
    return data, files


def run(options):
    pl.seed_everything(7)
    trainer, model = make_trainer(options, 3), make_model(options)
    data, files = fit(trainer, model, options)
    if options["then"] == "test":
        (result,) = trainer.test(model, verbose=False, datamodule=data)
        note(trainer, "tested", float(result["test_loss"]), model.training)
    elif options["then"] == "fit":
        fit(trainer, model, options)
    elif options["then"] == "resume" and files:
        limits = {"max_steps": 9} if options["max_steps"] else {}
        trainer = make_trainer(
            options, 5, resume_from_checkpoint=os.path.join("saved", files[len(files) // 2]), **limits
        )
        fit(trainer, make_model(options), options, is_resumed=True)


def split_floats(value, floats):
    if isinstance(value, float):
        floats.append(value)
        return "float"
    if isinstance(value, dict):
        return {key: split_floats(item, floats) for key, item in value.items()}
    return [split_floats(item, floats) for item in value] if isinstance(value, list) else value


def summarize(trace):
    floats = []
    order = json.dumps(split_floats(trace, floats))
    weights = [entry for entry in trace if entry[0] == "weights"][-1]
    return [hashlib.sha256(order.encode()).hexdigest()[:12], sum(map(abs, floats)), sum(weights[3])]


def try_seed(seed, is_traced):
    TRACE.clear()
    options, home = draw_options(seed), os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            run(options)
        except Exception as error:
            return {"error": traceback.format_exc() if is_traced else type(error).__name__}
        finally:
            os.chdir(home)
            torch.set_grad_enabled(True)
    return {"options": options, "trace": list(TRACE)} if is_traced else summarize(TRACE)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    first, count = int(sys.argv[2]), int(sys.argv[3])
    print("RESULT", json.dumps({seed: try_seed(seed, "--trace" in sys.argv) for seed in range(first, first + count)}))
