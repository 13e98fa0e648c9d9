"""The old methods of `LightningModule`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from fabric_compat.config.trainer_names import REMOVED_HOOKS, SUMMARY_DEPTHS
from fabric_compat.internals.trainer import TrainerPackage, find_package
from fabric_compat.trainer.classes.logging import log, log_dict
from fabric_compat.trainer.classes.members import (
    SHORTENED_HOOKS,
    Method,
    add_members,
    add_removed_hooks,
    ignore_lost_arguments,
    mark_empty_hooks,
    wrap_methods,
)
from fabric_compat.trainer.state import choose_trainer_release, find_state, replace_helpers
from fabric_compat.utils.types import Kwargs, StateDict

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule

_HOOKS_OF_EVERY_STEP = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)


def adapt_module(package: TrainerPackage) -> None:
    cls = package[":LightningModule"]
    add_removed_hooks(cls, REMOVED_HOOKS.keys() - {"get_progress_bar_dict", "log_grad_norm"})
    ignore_lost_arguments(package["core.hooks:ModelHooks"], SHORTENED_HOOKS)
    # Before Python 3.11, `f"{stage}"` was "fit".
    add_members(package["trainer.states:TrainerFn"], __format__=lambda self, spec: format(self.value, spec))
    mark_empty_hooks(package["core.hooks:ModelHooks"], _HOOKS_OF_EVERY_STEP)
    ignore_lost_arguments(cls, ["optimizer_zero_grad"])
    wrap_methods(package["core.hooks:DataHooks"], transfer_batch_to_device=_transfer_batch)
    wrap_methods(
        cls,
        log=log,
        log_dict=log_dict,
        backward=_backward,
        manual_backward=_manual_backward,
        optimizer_step=_optimizer_step,
        toggle_optimizer=_toggle_optimizer,
        untoggle_optimizer=_untoggle_optimizer,
        configure_gradient_clipping=_configure_gradient_clipping,
        lr_scheduler_step=_lr_scheduler_step,
        **{f"{stage}_dataloader": partial(_borrow_loader, stage) for stage in ("train", "val", "test")},
    )
    add_members(
        cls,
        hparams=cls.hparams.setter(_set_hparams),
        trainer=cls.trainer.getter(partial(_get_trainer, cls.trainer.fget)),
        load_from_checkpoint=classmethod(make_loading(cls)),
        get_progress_bar_dict=_get_progress_bar_dict,
        log_grad_norm=_log_grad_norm,
        summarize=_summarize,
        manual_optimizer_step=_manual_optimizer_step,
    )


def _transfer_batch(
    today: Method, self: object, batch: object, device: object = None, dataloader_idx: int = 0
) -> object:
    return today(self, batch, device or getattr(self, "device", None), dataloader_idx)


def _backward(today: Method, self: object, loss: object, *args: object, **kwargs: object) -> None:
    has_old_pair = len(args) > 1 and isinstance(args[0], (Optimizer, type(None))) and not isinstance(args[1], bool)
    today(
        self,
        loss,
        *args[2 * has_old_pair :],
        **{name: value for name, value in kwargs.items() if not name.startswith("optimizer")},
    )


def _manual_backward(
    today: Method,
    self: LightningModule,
    loss: object,
    *args: object,
    optimizer: Optimizer | None = None,
    **kwargs: object,
) -> None:
    if args and isinstance(args[0], Optimizer):
        optimizer, args = args[0], args[1:]
    if find_state(self._trainer) is not None:
        from fabric_compat.trainer.loops.optimization import list_backward_arguments

        args = (*list_backward_arguments(self.trainer, optimizer), *args)
    today(self, loss, *args, **kwargs)


def _manual_optimizer_step(self: LightningModule, optimizer: Optimizer) -> None:
    self.trainer.strategy.optimizer_step(getattr(optimizer, "optimizer", optimizer), lambda: None)
    optimizer.zero_grad()


def _optimizer_step(
    today: Method,
    self: object,
    epoch: object = None,
    batch_idx: object = None,
    optimizer: object = None,
    *args: object,
    **kwargs: object,
) -> None:
    today(self, epoch, batch_idx, optimizer, next(filter(callable, args), kwargs.get("optimizer_closure")))


def _toggle_optimizer(today: Method, self: LightningModule, optimizer: Optimizer, optimizer_idx: object = None) -> None:
    state = find_state(self._trainer)
    if state is None or not state.release.toggles_whole_model or not self.automatic_optimization:
        today(self, optimizer)
        return
    own = {weight for group in optimizer.param_groups for weight in group["params"]}
    for weight in (*self.parameters(), *own):
        weight.requires_grad = weight in own


def _untoggle_optimizer(
    today: Method, self: LightningModule, optimizer: object = None, optimizer_idx: object = None
) -> None:
    chosen = optimizer_idx if optimizer is None else optimizer
    today(self, self.trainer.optimizers[chosen] if isinstance(chosen, int) else chosen)


def _configure_gradient_clipping(
    today: Method, self: object, optimizer: object, *args: object, optimizer_idx: object = None, **kwargs: object
) -> None:
    # The index stood before the limit and the algorithm.
    has_index = len(args) + len(kwargs) > 2 or (len(args) == 2 and isinstance(args[1], (int, float)))
    today(self, optimizer, *args[has_index:], **kwargs)


def _lr_scheduler_step(today: Method, self: object, scheduler: object, *args: object, **kwargs: object) -> None:
    today(self, scheduler, kwargs["metric"] if "metric" in kwargs else args[-1])


def _borrow_loader(stage: str, today: Method, self: LightningModule) -> object:
    trainer = self._trainer
    if trainer is not None and (state := find_state(trainer)) and state.release.lends_loaders_to_the_model:
        source = {"train": trainer.fit_loop, "val": trainer.validate_loop, "test": trainer.test_loop}[
            stage
        ]._data_source  # type: ignore[attr-defined]
        if source.instance is not self:
            return source.dataloader()
    return today(self)


def _set_hparams(self: LightningModule, hparams: Any) -> None:
    """Do what `self.hparams = hparams` did, which includes noting the constructor's argument that it came from."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__setattr__" and frame.f_back is not None:
        frame = frame.f_back
    arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
    if name := next((name for name in arguments if frame.f_locals.get(name) is hparams), None):
        vars(self)["_hparams_name"] = name
    self._set_hparams(hparams)
    self._log_hyperparams = True
    vars(self).setdefault("_hparams_initial", deepcopy(self.hparams))


def _get_trainer(today: Method, self: LightningModule) -> object:
    is_alone = self._trainer is None and self._fabric is None
    return None if is_alone and choose_trainer_release().has_none_for_no_trainer else today(self)


def make_loading(base: type) -> Method:
    """Return a `load_from_checkpoint` that reads under our policy for pickles, and to the CPU by default."""
    today = vars(base)["load_from_checkpoint"].method

    def load_from_checkpoint(
        cls: type, checkpoint_path: object, map_location: object = None, *args: object, **kwargs: object
    ) -> object:
        package = find_package(base)
        with replace_helpers(package["core.saving"], pl_load=partial(_read_checkpoint, package)):
            return today(cls, checkpoint_path, map_location or "cpu", *args, **kwargs)

    return load_from_checkpoint


def _read_checkpoint(
    package: TrainerPackage, source: Any, map_location: object, weights_only: bool | None
) -> StateDict:
    from fabric_compat.serialization.loading import load_file_or_stream
    from fabric_compat.trainer.connectors.checkpoints import prepare_for_migration

    checkpoint: Any = load_file_or_stream(
        source, map_location, weights_only=bool(weights_only), trusted=weights_only is False
    )
    return prepare_for_migration(package, checkpoint)


def _get_progress_bar_dict(self: LightningModule) -> Kwargs:
    state = find_state(self._trainer)
    if state is None:
        return {}
    loss = state.running_loss.mean()
    shown = {"loss": f"{float('nan') if loss is None else loss.item():.3g}"} if self.automatic_optimization else {}
    return shown | dict(state.package["callbacks.progress.progress_bar"].get_standard_metrics(self.trainer))


def _log_grad_norm(self: LightningModule, grad_norm_dict: Mapping[str, float]) -> None:
    self.log_dict(grad_norm_dict, on_step=True, on_epoch=True)


def _summarize(self: LightningModule, mode: str | None = "top", max_depth: int | None = None) -> object:
    depth = max_depth if max_depth is not None else SUMMARY_DEPTHS.get(str(mode), 1)
    return find_package(type(self))["utilities.model_summary:summarize"](self, depth)
