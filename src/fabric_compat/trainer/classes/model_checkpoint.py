"""`ModelCheckpoint` with its old arguments, saving at the moments and under the names of the release."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from fabric_compat.config.releases import Release
from fabric_compat.config.trainer_behaviour import guess_mode
from fabric_compat.config.trainer_names import (
    CHECKPOINT_INTERVALS,
    CHECKPOINT_POSITIONS,
    CHECKPOINT_POSITIONS_WITH_FILEPATH,
)
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer.classes.members import Method, add_members, wrap_methods
from fabric_compat.trainer.hooks.signatures import call_fitting
from fabric_compat.trainer.state import choose_trainer_release, find_state, get_state, replace_helpers
from fabric_compat.utils.types import Kwargs, StateDict

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import ModelCheckpoint


def adapt_model_checkpoint(package: TrainerPackage) -> None:
    cls = package["callbacks:ModelCheckpoint"]
    wrap_methods(
        cls,
        __init__=_initialise,
        setup=_set_up,
        load_state_dict=_load_state_dict,
        _format_checkpoint_name=_format_name,
        _get_metric_interpolated_filepath_name=_choose_path,
        _should_remove_checkpoint=_should_remove,
        on_train_batch_end=_for_old_trainers(_end_batch),
        on_validation_end=_for_old_trainers(_end_validation),
        on_train_epoch_end=_for_old_trainers(_end_epoch),
        on_train_end=_for_old_trainers(_end_training),
    )
    add_members(cls, save_checkpoint=_save, prefix="", period=property(lambda self: self._every_n_epochs))


def _for_old_trainers(hook: Callable[[ModelCheckpoint, Trainer, Release], None]) -> Method:
    def call(today: Method, self: ModelCheckpoint, trainer: Trainer, *args: object, **kwargs: object) -> None:
        if (state := find_state(trainer)) is None:
            today(self, trainer, *args, **kwargs)
        else:
            hook(self, trainer, state.release)

    return call


def _initialise(today: Method, self: ModelCheckpoint, *args: object, **kwargs: Any) -> None:
    release = choose_trainer_release()
    positions = CHECKPOINT_POSITIONS_WITH_FILEPATH if release.takes_checkpoint_filepath else CHECKPOINT_POSITIONS
    if len(args) > len(positions):
        raise TypeError(
            f"ModelCheckpoint() takes the arguments after `{positions[-1]}` by keyword only: the releases disagree."
        )
    given: Kwargs = dict(zip(positions, args, strict=False), **kwargs)
    if path := given.pop("filepath", None):
        given["dirpath"], given["filename"] = (path, None) if os.path.isdir(path) else os.path.split(path)
        given["dirpath"] = given["dirpath"] or "."
    for name in CHECKPOINT_INTERVALS:
        if (interval := given.pop(name, None)) is not None:
            given["every_n_epochs"] = interval
    if given.get("mode", "auto" if release.guesses_monitor_mode else "min") == "auto":
        given["mode"] = guess_mode(given.get("monitor"))
    if given.get("save_top_k") is None:
        given.pop("save_top_k", None)
    prefix = given.pop("prefix", "")
    today(self, **given)
    vars(self)["prefix"] = prefix


def _set_up(today: Method, self: ModelCheckpoint, trainer: Trainer, *args: object, **kwargs: object) -> None:
    if (state := find_state(trainer)) is not None:
        release = state.release
        self.dirpath = self.dirpath or _choose_folder(trainer)
        if release.counts_batches_as_steps and not self._last_checkpoint_saved:
            self._last_global_step_saved = -1
        if release.takes_checkpoint_filepath:
            vars(self)["STARTING_VERSION"] = 0
        if release.names_files_by_epoch:
            self.filename = self.filename or "{epoch}"
    today(self, trainer, *args, **kwargs)
    if (
        state is not None
        and state.release.counts_batches_as_steps
        and trainer.is_global_zero
        and not trainer.fast_dev_run  # type: ignore[attr-defined]
    ):
        self._fs.makedirs(self.dirpath, exist_ok=True)


def _choose_folder(trainer: Trainer) -> str | None:
    """Return the folder of `weights_save_path` or of several loggers, or `None` to leave the choice to Lightning."""
    state, logger = get_state(trainer), trainer.logger
    root = state.removed.get("weights_save_path")
    if root is None and (len(trainer.loggers) < 2 or not state.release.combines_loggers):
        return None
    if logger is None or (root is not None and not state.release.puts_logger_under_weights_path):
        return os.path.join(str(root), "checkpoints")
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(root or trainer.default_root_dir, str(logger.name), version, "checkpoints")


def _load_state_dict(today: Method, self: ModelCheckpoint, state_dict: StateDict) -> None:
    if choose_trainer_release().forgets_best_files:
        state_dict = {name: state_dict[name] for name in ("best_model_score", "best_model_path")}
        vars(self)["_restored_best"] = state_dict["best_model_path"]
    today(self, state_dict)


def _choose_path(
    today: Method, self: ModelCheckpoint, metrics: object, trainer: Trainer, replaced: object = None
) -> object:
    """Without a monitor, never write over the previous file, as Lightning 2 would if the name is the same."""
    state = find_state(trainer)
    avoids_it = state is not None and (self.monitor is None or state.release.never_reuses_file_name)
    return today(self, metrics, trainer, None if avoids_it else replaced)


def _format_name(
    today: Method, self: ModelCheckpoint, filename: object, metrics: object, prefix: object = None, **kwargs: object
) -> object:
    return today(self, filename, metrics, prefix or vars(self).get("prefix") or None, **kwargs)


def _should_remove(today: Method, self: ModelCheckpoint, trainer: Trainer, previous: str, current: str) -> object:
    """Count the file that a run has resumed from like any other. A file in another folder is never removed."""
    if (state := find_state(trainer)) is None:
        return today(self, trainer, previous, current)
    # Until 1.4 a file did not know its own name, and until 1.2 no earlier file was remembered.
    is_resumed = os.path.realpath(previous) == os.path.realpath(str(trainer.ckpt_path))
    if previous == vars(self).get("_restored_best") and (is_resumed or state.release.saves_last_alone):
        return False
    with replace_helpers(trainer._checkpoint_connector, _ckpt_path=None):
        return today(self, trainer, previous, current)


def _end_batch(self: ModelCheckpoint, trainer: Trainer, release: Release) -> None:
    interval, period = self._every_n_train_steps, self._train_time_interval
    if not (interval or period) or self._should_skip_saving_checkpoint(trainer):
        return
    is_due = interval > 0 and (trainer.global_step + release.counts_batches_as_steps) % interval == 0
    if period is not None:
        now = time.monotonic()
        # The ranks' clocks differ, and all of them have to save together.
        is_due = trainer.strategy.broadcast(now - (self._last_time_checked or now) >= period.total_seconds())
        self._last_time_checked = now if is_due else self._last_time_checked
    if is_due:
        _check(self, trainer)


def _saves_at_epoch_end(self: ModelCheckpoint, trainer: Trainer, release: Release) -> bool:
    if self._save_on_train_epoch_end is not None or release.saves_on_epoch_end_without_validation:
        return self._should_save_on_train_epoch_end(trainer)
    validates_every_epoch = trainer.check_val_every_n_epoch == 1 or release.checks_on_every_epoch_end
    return trainer.val_check_interval == 1.0 and validates_every_epoch and not release.checks_on_validation_end


def _end_validation(self: ModelCheckpoint, trainer: Trainer, release: Release) -> None:
    if not _saves_at_epoch_end(self, trainer, release):
        _check_if_due(self, trainer, release)


def _end_epoch(self: ModelCheckpoint, trainer: Trainer, release: Release) -> None:
    if _saves_at_epoch_end(self, trainer, release):
        with _go_back_to_last_batch(trainer, release):
            _check_if_due(self, trainer, release)


def _end_training(self: ModelCheckpoint, trainer: Trainer, release: Release) -> None:
    if release.saves_last_at_train_end and not self._should_skip_saving_checkpoint(trainer):
        with _go_back_to_last_batch(trainer, release):
            _save_last(self, trainer, release)


def _go_back_to_last_batch(trainer: Any, release: Release) -> AbstractContextManager[None]:
    is_counted = release.counts_batches_as_steps and not release.counts_last_step_late
    return trainer.fit_loop.epoch_loop.keep_step(-1) if is_counted else nullcontext()


def _check_if_due(self: ModelCheckpoint, trainer: Trainer, release: Release) -> None:
    if self._should_skip_saving_checkpoint(trainer):
        return
    if self._every_n_epochs >= 1 and (trainer.current_epoch + 1) % self._every_n_epochs == 0:
        _check(self, trainer)
    elif release.saves_last_every_epoch:
        _save_last(self, trainer, release)


def _check(self: Any, trainer: Trainer) -> None:
    """Save through `save_checkpoint`, which old subclasses override."""
    call_fitting(self.save_checkpoint, "save_checkpoint", [((trainer,), {}), ((trainer, trainer.lightning_module), {})])


def _save(self: ModelCheckpoint, trainer: Trainer, pl_module: object = None) -> None:
    release = get_state(trainer).release
    if release.saves_last_alone and self.save_top_k == 0:
        return
    if release.monitors_val_loss and self.monitor is None and "val_loss" in trainer.callback_metrics:
        self.monitor = "val_loss"
    if release.saves_last_alone and self.monitor is None and self.save_last:
        _save_last(self, trainer, release)
        self.best_model_path = self.last_model_path
        return
    self._save_topk_checkpoint(trainer, self._monitor_candidates(trainer))
    if release.saves_last_at_every_check:
        _save_last(self, trainer, release)
    if release.counts_batches_as_steps:
        self._last_global_step_saved = trainer.global_step


def _save_last(self: ModelCheckpoint, trainer: Trainer, release: Release) -> None:
    with replace_helpers(self, _enable_version_counter=self._enable_version_counter and not release.overwrites_last):
        self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
