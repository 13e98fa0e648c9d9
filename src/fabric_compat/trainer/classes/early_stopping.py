"""`EarlyStopping` with its old arguments, checking at the old moments, and with the old agreement of the ranks."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from fabric_compat.config.trainer_behaviour import guess_stopping_mode
from fabric_compat.config.trainer_names import STOPPING_POSITIONS
from fabric_compat.internals.trainer import TrainerPackage
from fabric_compat.trainer.classes.members import (
    Method,
    wrap_methods,
)
from fabric_compat.trainer.state import choose_trainer_release, find_state, replace_helpers
from fabric_compat.utils.types import Kwargs

if TYPE_CHECKING:
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import EarlyStopping


def adapt_early_stopping(package: TrainerPackage) -> None:
    wrap_methods(
        package["callbacks:EarlyStopping"],
        __init__=_initialise_stopping,
        setup=_set_up_stopping,
        on_train_epoch_end=_stop_at_epoch_end,
        _run_early_stopping_check=_check_stopping,
    )


def _initialise_stopping(today: Method, self: EarlyStopping, *args: object, **kwargs: Any) -> None:
    release = choose_trainer_release()
    given: Kwargs = dict(zip(STOPPING_POSITIONS, args, strict=False), **kwargs)
    given["monitor"] = given.get("monitor") or "early_stop_on"
    if given.get("mode", "auto" if release.guesses_monitor_mode else "min") == "auto":
        given["mode"] = guess_stopping_mode(given["monitor"], release)
    if release.trains_on_after_nan:
        given.setdefault("check_finite", False)
    names = list(inspect.signature(today).parameters)[1:]
    today(self, **dict(zip(names, args, strict=False)) | given)


def _set_up_stopping(today: Method, self: EarlyStopping, trainer: Trainer, *args: object, **kwargs: object) -> None:
    release = state.release if (state := find_state(trainer)) else None
    has_own_moment = release and (release.checks_on_validation_end or release.checks_on_every_epoch_end)
    if release and has_own_moment and self._check_on_train_epoch_end is None:
        self._check_on_train_epoch_end = release.checks_on_every_epoch_end
    today(self, trainer, *args, **kwargs)


def _stop_at_epoch_end(today: Method, self: EarlyStopping, trainer: Trainer, *args: object, **kwargs: object) -> None:
    state = find_state(trainer)
    acts_now = (
        state is not None
        and state.release.stops_early_without_validation
        and not state.release.validates_after_epoch_hooks
    )
    if acts_now and not trainer.enable_validation and self.monitor in trainer.callback_metrics:
        self._run_early_stopping_check(trainer)
    else:
        today(self, trainer, *args, **kwargs)


def _check_stopping(today: Method, self: EarlyStopping, trainer: Trainer, pl_module: object = None) -> None:
    if self.monitor == "early_stop_on" and self.monitor not in trainer.callback_metrics:
        self.monitor = "val_loss"
    state, decide = find_state(trainer), trainer.strategy.reduce_boolean_decision
    if state is None or not state.release.stops_when_all_ranks_agree:
        today(self, trainer)
        return
    with replace_helpers(trainer.strategy, reduce_boolean_decision=lambda stops, **_: decide(stops, all=True)):
        today(self, trainer)
