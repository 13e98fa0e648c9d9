"""What happens between `backward` and an optimizer's step: hooks, the norms of `track_grad_norm`, and clipping."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from fabric_compat.trainer.hooks.calling import call_callbacks, call_model, defines
from fabric_compat.trainer.outputs import log_returned
from fabric_compat.trainer.state import get_state

if TYPE_CHECKING:
    from pytorch_lightning import Trainer


def prepare_step(trainer: Trainer, optimizer: object) -> None:
    """Run the hooks and clip, in the release's order. The gradients are complete and unscaled by now."""
    state = get_state(trainer)
    release, is_automatic = state.release, trainer.lightning_module.automatic_optimization
    if release.clips_before_step_hook and is_automatic and state.has_loss:
        _track_norms(trainer)
        _clip(trainer, optimizer)
        if release.reports_only_last_backward:
            call_callbacks(trainer, "on_after_backward")
            call_model(trainer, "on_after_backward")
    if not (is_automatic and announces_step_first(trainer)):
        announce_step(trainer, optimizer)
    if not release.clips_before_step_hook:
        if optimizer is trainer.optimizers[0]:
            _track_norms(trainer)
        if is_automatic:
            _clip(trainer, optimizer)


def announces_step_first(trainer: Trainer) -> bool:
    return get_state(trainer).release.calls_step_hook_first and trainer.scaler is None


def announce_step(trainer: Trainer, optimizer: object) -> None:
    call_callbacks(trainer, "on_before_optimizer_step", optimizer)
    call_model(trainer, "on_before_optimizer_step", optimizer)


def _clip(trainer: Trainer, optimizer: object) -> None:
    model, limit, algorithm = trainer.lightning_module, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
    is_the_programs = defines(model, "configure_gradient_clipping")
    if not (limit or is_the_programs):
        return
    if limit and get_state(trainer).release.clips_whole_model and algorithm != "value" and not is_the_programs:
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
    else:
        call_model(
            trainer,
            "configure_gradient_clipping",
            optimizer,
            gradient_clip_val=limit,
            gradient_clip_algorithm=algorithm,
        )


def _track_norms(trainer: Trainer) -> None:
    state, model = get_state(trainer), trainer.lightning_module
    order = float(state.removed.get("track_grad_norm", -1))
    is_old_form = state.release.names_norms_with_underscore
    if order <= 0 or (is_old_form and (trainer.global_step + 1) % trainer.log_every_n_steps):  # type: ignore[attr-defined]
        return
    separator = "_" if is_old_form else trainer.loggers[0].group_separator if len(trainer.loggers) == 1 else "/"
    norms = state.package["utilities.grads"].grad_norm(model, order, separator)
    rounded = {name: round(float(norm), 4) for name, norm in norms.items()}
    if state.release.logs_norms_by_step:
        log_returned(model, {"log": rounded}, "training_step")
    else:
        call_model(trainer, "log_grad_norm", rounded)


def check_finite(trainer: Trainer, loss: torch.Tensor) -> None:
    """Do what `terminate_on_nan=True` did after `backward`."""
    if not loss.isfinite().all():
        raise ValueError(f"The loss of `training_step` is {loss.detach()}, and terminate_on_nan=True.")
    for name, weight in trainer.lightning_module.named_parameters():
        if not weight.isfinite().all():
            raise ValueError(f"The weight {name} holds nan or inf, and terminate_on_nan=True.")
