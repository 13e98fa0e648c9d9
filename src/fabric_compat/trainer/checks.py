"""Refuse by name, before training starts, what an old Trainer cannot do here, and warn of the hooks that it calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fabric_compat.config.trainer_names import REMOVED_HOOKS, list_releases_calling
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.trainer.hooks.calling import defines, list_callbacks
from fabric_compat.trainer.hooks.signatures import Hook, has_parameter
from fabric_compat.trainer.state import get_state, replace_helpers
from fabric_compat.utils.classes import has_base_named
from fabric_compat.utils.overriding import is_overridden

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

# Steps of the old implementation. An override would never be called.
OLD_STEPS = """
    auto_add_sampler call_hook call_setup_hook configure_schedulers init_optimizers prepare_dataloader
    process_dict_result replace_sampler request_dataloader reset_predict_dataloader run_evaluate run_evaluation
    run_predict run_sanity_check run_stage run_test run_train train _run_evaluate _run_predict _run_train
""".split()  # noqa: SIM905
_OLD_CHECKPOINT_STEPS = ("_save_model", "_del_model", "_do_save", "_save_top_k_checkpoint", "_save_top_k_checkpoints")


def refuse_old_steps(cls: type, names: tuple[str, ...] | list[str]) -> None:
    if lost := [name for name in names if is_overridden(cls, name)]:
        raise TypeError(
            f"{cls.__name__} overrides {', '.join(lost)}, which Lightning 2 never calls. Move that code into a hook."
        )


def check_program(trainer: Trainer) -> None:
    """Look at the model and the callbacks once they are known."""
    model, release = trainer.lightning_module, get_state(trainer).release
    if getattr(model, "truncated_bptt_steps", 0):
        raise ValueError(
            f"{type(model).__name__}.truncated_bptt_steps was removed from the Trainer, and fabric-compat does not "
            "provide it. Use manual optimization, and split each batch yourself."
        )
    if defines(model, "on_post_move_to_device") and type(trainer.accelerator).__name__ == "XLAAccelerator":
        raise TypeError(
            f"{type(model).__name__}.on_post_move_to_device is no longer called. Tie weights in `__init__`."
        )
    for saver in trainer.checkpoint_callbacks:
        refuse_old_steps(type(saver), _OLD_CHECKPOINT_STEPS)
    for owner in (model, *list_callbacks(trainer)):
        for hook, successor in REMOVED_HOOKS.items():
            if defines(owner, hook) and (owner is not model or not hook.startswith("on_batch_")):
                is_called = release.name in list_releases_calling(hook) and hook not in _NEVER_CALLED
                warn(Note("FC322" if is_called else "FC561", f"{type(owner).__name__}.{hook}", successor))
    if trainer.training:
        _warn_of_differences(trainer)


def _warn_of_differences(trainer: Trainer) -> None:
    state = get_state(trainer)
    release, accumulates = (
        state.release,
        trainer.accumulate_grad_batches > 1 or "accumulate_grad_batches" in state.removed,
    )
    if release.logged_accumulated_batches and accumulates and trainer.loggers:
        warn(Note("FC326", "accumulate_grad_batches", "only the batch that steps is logged. Training is the same"))
    if release.reused_optimizers_of_first_fit and trainer.optimizers:
        warn(Note("FC411", "a second fit", "one `fit`, or `resume_from_checkpoint`"))
    if trainer.gradient_clip_val and trainer.scaler is not None and release.clipped_scaled_gradients:
        warn(Note("FC410", f"gradient_clip_val={trainer.gradient_clip_val}", "a limit for the true gradients"))


_NEVER_CALLED = ("tbptt_split_batch", "on_post_move_to_device")


@contextmanager
def accept_old_models(trainer: Trainer) -> Iterator[None]:
    """Replace the checks with which Lightning 2 refuses epoch-end hooks, several optimizers and other schedulers."""
    package = get_state(trainer).package
    verify = package["trainer.trainer"]._verify_loop_configurations
    with (
        replace_helpers(package["trainer.trainer"], _verify_loop_configurations=lambda own: _verify(verify, own)),
        replace_helpers(
            package["core.optimizer"],
            _validate_multiple_optimizers_support=_check_optimizers,
            _validate_scheduler_api=lambda *_: None,
        ),
    ):
        yield


def _verify(today: Hook, trainer: Trainer) -> None:
    model = trainer.lightning_module
    check_program(trainer)
    with replace_helpers(model, training_epoch_end=None, validation_epoch_end=None, test_epoch_end=None):
        today(trainer)


def _check_optimizers(optimizers: list[object], model: LightningModule) -> None:
    if len(optimizers) == 1 or not model.automatic_optimization:
        return
    strategy = type(model.trainer.strategy)
    if any(has_base_named(strategy, "lightning", name) for name in ("DeepSpeedStrategy", "FSDPStrategy")):
        raise ValueError(
            f"`configure_optimizers` returns {len(optimizers)} optimizers, but {strategy.__name__} takes one. "
            'Use strategy="ddp".'
        )
    if not has_parameter(model.training_step, "optimizer_idx"):
        raise ValueError(
            f"`configure_optimizers` returns {len(optimizers)} optimizers, so `training_step` needs an `optimizer_idx`."
        )
