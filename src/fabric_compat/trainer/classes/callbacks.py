"""The old hooks of `Callback`, and the old arguments and behaviour of Lightning's smaller callbacks."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from fabric_compat.config.trainer_names import REMOVED_HOOKS
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer.classes.early_stopping import adapt_early_stopping
from fabric_compat.trainer.classes.members import (
    SHORTENED_HOOKS,
    Method,
    add_members,
    add_removed_hooks,
    ignore_lost_arguments,
    mark_empty_hooks,
    wrap_methods,
)
from fabric_compat.trainer.classes.model_checkpoint import adapt_model_checkpoint
from fabric_compat.trainer.hooks.signatures import accepts
from fabric_compat.trainer.state import choose_trainer_release, find_state, replace_helpers

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.callbacks import BaseFinetuning

# The loop whose finished batches each of a progress bar's old attributes counted.
_BATCH_COUNTS = {
    "train_batch_idx": "fit_loop.epoch_loop",
    "val_batch_idx": "_evaluation_loop",
    "test_batch_idx": "test_loop",
    "predict_batch_idx": "predict_loop",
}


def adapt_callbacks(package: TrainerPackage) -> None:
    stock = package["callbacks"]
    adapt_model_checkpoint(package)
    for cls in {
        base for name in stock.__all__ for base in getattr(stock, name).__mro__ if issubclass(base, stock.Callback)
    }:
        ignore_lost_arguments(cls, SHORTENED_HOOKS)
    add_removed_hooks(stock.Callback, [name for name in REMOVED_HOOKS if name.startswith("on_")])
    wrap_methods(stock.Callback, on_save_checkpoint=lambda *_, **__: None, on_load_checkpoint=lambda *_, **__: None)
    hooks = [name for name, hook in vars(stock.Callback).items() if name.startswith("on_") and inspect.isfunction(hook)]
    mark_empty_hooks(stock.Callback, hooks)
    adapt_early_stopping(package)
    wrap_methods(stock.LambdaCallback, __init__=_initialise_lambda)
    wrap_methods(stock.BaseFinetuning, on_train_epoch_start=_finetune)
    wrap_methods(
        stock.StochasticWeightAveraging,
        __init__=_initialise_averaging,
        on_train_epoch_start=_start_averaging,
        on_train_end=_end_averaging,
    )
    for name in ("freeze_module", "make_trainable"):
        today = getattr(stock.BaseFinetuning, name)
        add_members(stock.BaseFinetuning, **{name: staticmethod(partial(_keep_tracking, stock.BaseFinetuning, today))})
    add_members(stock.ModelPruning, _copy_param=staticmethod(partial(_copy_weight, stock.ModelPruning._copy_param)))
    wrap_methods(stock.BasePredictionWriter, on_predict_epoch_end=_write_predictions)
    wrap_methods(stock.ProgressBar, get_metrics=_get_bar_metrics)
    add_members(stock.ProgressBar, **{name: property(partial(_count_batches, name)) for name in _BATCH_COUNTS})
    add_members(stock.TQDMProgressBar, main_progress_bar=stock.TQDMProgressBar.train_progress_bar)


def _initialise_lambda(today: Method, self: object, *args: object, **kwargs: object) -> None:
    removed = {name: kwargs.pop(name) for name in REMOVED_HOOKS if name in kwargs}
    today(self, *args, **kwargs)
    vars(self).update({name: hook for name, hook in removed.items() if hook is not None})


def _finetune(today: Method, self: BaseFinetuning, trainer: Trainer, pl_module: LightningModule) -> None:
    own: Method = self.finetune_function

    def pass_index(model: object, epoch: int, optimizer: Any) -> None:
        index = [] if accepts(own, model, epoch, optimizer) else [trainer.optimizers.index(optimizer)]
        own(model, epoch, optimizer, *index)

    with replace_helpers(self, finetune_function=pass_index):
        today(self, trainer, pl_module)


def _keep_tracking(cls: type[BaseFinetuning], today: Method, modules: Any) -> None:
    """Freeze or unfreeze, and leave each batch norm's `track_running_stats` alone if the release did."""
    modules = list(modules) if isinstance(modules, Iterator) else modules
    layers = cls.flatten_modules(modules) if choose_trainer_release().tracks_frozen_batch_norm else []
    tracking = {layer: layer.track_running_stats for layer in layers if hasattr(layer, "track_running_stats")}
    today(modules)
    for layer, tracks in tracking.items():
        layer.track_running_stats = tracks


def _copy_weight(today: Method, new: object, old: object, name: str) -> None:
    """Make `ModelPruning` reset only the masked weight, as in 1.x. The next forward pass overwrites that weight."""
    if choose_trainer_release().keeps_weights_after_pruning:
        new = SimpleNamespace(**{name: getattr(new, name)})
    today(new, old, name)


def _write_predictions(today: Method, self: Any, trainer: Trainer, pl_module: object, *outputs: object) -> None:
    state, loop = find_state(trainer), trainer.predict_loop
    if state is None or not state.release.nests_written_predictions:
        today(self, trainer, pl_module)
    elif self.interval.on_epoch:
        self.write_on_epoch_end(trainer, pl_module, loop._predictions, loop.epoch_batch_indices)


def _initialise_averaging(today: Method, self: Any, *args: object, **kwargs: object) -> None:
    """Accept the old arguments of `StochasticWeightAveraging`: `swa_epoch_start` first, and no `swa_lrs`."""
    if choose_trainer_release().takes_averaging_start_first:
        kwargs |= dict(zip(("swa_epoch_start", "swa_lrs"), args, strict=False))
        args = ()
    keeps_rate = not args and kwargs.get("swa_lrs") is None
    today(self, *args, **(kwargs | {"swa_lrs": 1.0} if keeps_rate else kwargs))
    if keeps_rate:
        self._swa_lrs = None


def _start_averaging(today: Method, self: Any, trainer: Trainer, pl_module: object) -> None:
    if self._swa_lrs is None and trainer.current_epoch >= self.swa_start:
        self._swa_lrs = [group["lr"] for group in trainer.optimizers[0].param_groups]
    today(self, trainer, pl_module)


def _end_averaging(today: Method, self: object, trainer: Trainer, pl_module: object) -> None:
    """Show the callback today's `current_epoch`, without which it would not put the average into the model."""
    epochs, state = trainer.fit_loop.epoch_progress.current, find_state(trainer)
    with replace_helpers(epochs, completed=epochs.completed + bool(state and state.release.stays_in_last_epoch)):
        today(self, trainer, pl_module)


def _get_bar_metrics(today: Method, self: object, trainer: Any, pl_module: object) -> object:
    return today(self, trainer, pl_module) if find_state(trainer) is None else trainer.progress_bar_dict


def _count_batches(name: str, bar: Any) -> int:
    count: int = attrgetter(_BATCH_COUNTS[name])(bar.trainer).batch_progress.current.processed
    return count
